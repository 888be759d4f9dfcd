"""The tunable parameters of the sorting kernels."""

from typing import ClassVar

import attrs

from ..primitives.block_radix_sort import TileShape

_SMALL_TILES = TileShape(64, 4), TileShape(128, 8), TileShape(256, 16)


@attrs.frozen
class SortConfig:
    tiles: tuple[TileShape, ...] = (*_SMALL_TILES, TileShape(512, 16), TileShape(1024, 16))
    """The tiles for rows that fit a block, smallest first."""
    chunk_tile: TileShape = TileShape(1024, 8)
    """The tile of a block that sorts one chunk of a longer row."""
    blocks: int = 132
    """How many blocks the chunks of all rows are spread over, before `Device.scaled`."""
    pass_tile: TileShape = TileShape(512, 16)
    """The tile of a block in a radix pass."""
    rank_sort_items: int = 65536
    """A heuristic: up to this many items, in at most 16 rows, are rank-sorted into runs of `rank_sort_run`."""
    rank_sort_run: int = 1024
    rank_sort_threads: int = 512
    radix_sort_items: int = 262144
    """A heuristic: up to this many items are radix-sorted into runs of `radix_sort_run`, and then merged."""
    radix_sort_run: int = 4096
    merge_threads: int = 256
    merge_ways: int = 4

    @property
    def max_rank_sort_run(self) -> int:
        """A row up to this long is one run, because a merge would cost more than the extra comparisons."""
        return max(self.rank_sort_run, 2048)

    search_space: ClassVar = {
        "tiles": (
            (*_SMALL_TILES, TileShape(512, 16), TileShape(1024, 16)),
            (TileShape(64, 4), TileShape(64, 16), TileShape(256, 16), TileShape(256, 32), TileShape(512, 32)),
        ),
        "chunk_tile": (TileShape(1024, 8), TileShape(512, 16), TileShape(512, 8)),
        "blocks": (132, 264),
        "pass_tile": (TileShape(512, 16), TileShape(512, 8)),
        "rank_sort_run": (512, 1024, 2048),
        "rank_sort_threads": (256, 512),
        "radix_sort_run": (2048, 4096),
        "merge_threads": (128, 256, 512),
        "merge_ways": (2, 4),
    }
