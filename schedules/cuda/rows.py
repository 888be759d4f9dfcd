"""A sort as its kernels see it, and their settings."""

from collections.abc import Callable
from typing import ClassVar

import attrs

from tvm_vision.ops.expr import Expr, cast

from .. import ir
from .radix import TileShape

_SMALL_TILES = TileShape(64, 4), TileShape(128, 8), TileShape(256, 16)


@attrs.frozen
class SortConfig:
    tiles: tuple[TileShape, ...] = (*_SMALL_TILES, TileShape(512, 16), TileShape(1024, 16))
    """For rows that fit a block, smallest first."""
    span_tile: TileShape = TileShape(1024, 8)
    """For a block that has a span of a longer row."""
    blocks: int = 132
    """How many blocks the spans are spread over, all together."""
    pass_tile: TileShape = TileShape(512, 16)
    """For radix passes."""
    counted_items: int = 65536
    """Up to this many items, in at most 16 rows, are put into runs of `counted_run` by counting."""
    counted_run: int = 1024
    count_threads: int = 512
    merged_items: int = 262144
    """Up to this many are put into runs of `sorted_run` by radix sort."""
    sorted_run: int = 4096
    merge_threads: int = 256
    merge_ways: int = 4

    candidates: ClassVar = {
        "tiles": (
            (*_SMALL_TILES, TileShape(512, 16), TileShape(1024, 16)),
            (TileShape(64, 4), TileShape(64, 16), TileShape(256, 16), TileShape(256, 32), TileShape(512, 32)),
        ),
        "span_tile": (TileShape(1024, 8), TileShape(512, 16), TileShape(512, 8)),
        "blocks": (132, 264),
        "pass_tile": (TileShape(512, 16), TileShape(512, 8)),
        "counted_run": (512, 1024, 2048),
        "count_threads": (256, 512),
        "sorted_run": (2048, 4096),
        "merge_threads": (128, 256, 512),
        "merge_ways": (2, 4),
    }


@attrs.frozen(eq=False)
class Rows:
    """`emit(row, rank, index)` is called once for each rank that is wanted."""

    count: Expr
    length: Expr
    key_at: Callable[[Expr, Expr], Expr]
    key_bits: int
    emit: Callable[[Expr, Expr, Expr], None]
    first: Expr | None = None

    @property
    def key_type(self) -> str:
        return f"uint{max(self.key_bits, 32)}"

    @property
    def wanted(self) -> Expr:
        return self.length if self.first is None else self.first

    def pinned(self) -> "Rows":
        """The same rows, with sizes that are quick to compile but cannot size an array."""
        first = None if self.first is None else ir.host_let(self.first)
        return attrs.evolve(self, count=ir.host_let(self.count), length=ir.host_let(self.length), first=first)

    def key(self, row: Expr, index: Expr) -> Expr:
        return cast(self.key_at(row, ir.let(index)), self.key_type)

    def place(self, row: Expr, rank: Expr, index: Expr) -> None:
        with ir.when(True if self.first is None else rank < self.first):
            self.emit(row, rank, index)
