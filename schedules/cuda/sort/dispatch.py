"""Segmented sort and top-k of rows of any length. The host picks an algorithm from the sizes:

- A very small k in short rows: repeated warp-wide argmin (`warp_topk.py`).
- Other top-k: threshold filtering, in one launch (`block_topk.py`) or in three for long rows (`long_topk.py`).
- A few rows of moderate length, or a k in the thousands: sorted runs and a k-way merge (`merge_sort.py`).
- Very short rows: a rank sort, with a thread for each item.
- Rows that fit a block's shared memory: a block-wide radix sort, in one launch.
- Longer rows: a device-wide LSD radix sort (`radix_sort.py`).

The limits of the block-wide sort follow from shared memory. The other cutoffs are heuristics, which `scripts/sweep.py`
checks against PyTorch on rows of 16 to 3,000,000 items.
"""

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, product, select
from tvm_vision.ops.sort.sorting import Sort

from ..device import Device
from ..primitives.block_radix_sort import DIGITS, Tile, TileShape
from ..primitives.comparison_rank import count_before
from ..primitives.launch import each, kernel
from ..schedule import CudaSchedule
from .block_topk import block_topk, fits_block_topk
from .config import SortConfig
from .long_topk import LongTopk
from .merge_sort import MergeSort
from .radix_sort import radix_sort
from .segments import Segments
from .warp_topk import warp_topk

_MAX_RANK_SORT_LENGTH = 48
"""Up to this length, a thread's loop over its row costs less than the 256-bin passes of a radix sort."""
_MAX_RANK_SORT_ROWS = 16
"""With a block for each, this many rows would leave most of a GPU idle, so they are rank-sorted by many blocks."""
_MAX_MERGED_RUNS = 32
"""The merge searches every other run for each item, so its work grows with the square of this."""
_MAX_WARP_LENGTH = 1024
"""Longer rows have an item for every thread of `block_topk`."""
_MAX_WARP_K = 5
"""`warp_topk` takes k passes over a row, so its time grows with k where that of a sort does not."""


@CudaSchedule.program(Sort)
def sort(request: Sort, schedule: CudaSchedule) -> list[te.Tensor]:
    with ir.Program("sort") as program:
        results = [program.array(f"sorted_{p.name}", request.result_shape, dtype_of(p)) for p in request.payloads]

        def emit(row: Expr, rank: Expr, index: Expr) -> None:
            for result, payload in zip(results, request.payloads, strict=True):
                result[request.position(row, rank)] = payload[request.position(row, index)]

        def key_at(row: Expr, index: Expr) -> Expr:
            return request.keys[request.position(row, index)]

        bits = bits_of(dtype_of(request.keys))
        rows = Segments(request.rows, request.length, key_at, bits, emit, request.top_k)
        long_topk = LongTopk(program, rows, schedule) if request.top_k is not None and bits <= 32 else None
        with ir.cases() as case:
            if request.top_k is not None:
                with case(ir.host_let(_suits_a_warp(rows))):
                    warp_topk(rows.evaluated(), schedule.arch)
            if long_topk:
                with case(ir.host_let(long_topk.fits)):
                    long_topk.run()
            with case():
                sort_rows(program, rows, schedule)
    return [result.tensor for result in results]


def sort_rows(program: ir.Program, rows: Segments, schedule: CudaSchedule, single_row: bool = False) -> None:
    """Adds a sort to a program. Where there is always one row, `single_row` leaves out the kernels for many."""
    config = _fitted(schedule.config(SortConfig), rows.key_type, schedule.device)
    tiles = () if single_row else config.tiles
    evaluated = rows.evaluated()
    count = evaluated.count
    length = evaluated.length
    items = product(evaluated.count, evaluated.length)
    is_rank_sorted = ir.host_let(tirx.all(count <= _MAX_RANK_SORT_ROWS, items <= config.rank_sort_items))
    is_long = length > config.radix_sort_run
    is_radix_sorted = ir.host_let(
        tirx.all(is_long, length <= _MAX_MERGED_RUNS * config.radix_sort_run, items <= config.radix_sort_items)
    )
    chunk = cast(config.radix_sort_run, "int32")
    if evaluated.top_k is not None:
        # Each chunk is several times longer than its run, so that a block writes much less than it reads.
        max_chunks = length // tirx.max(evaluated.top_k, 512) // 8
        chunks = ir.host_let(tirx.min(max_chunks, config.blocks // tirx.max(count, 1)))
        chunk = select(is_radix_sorted, chunk, tirx.ceildiv(length, tirx.max(chunks, 1)))
        is_radix_sorted = tirx.any(is_radix_sorted, _selects_first(evaluated, config))

    with ir.when(count > 0, evaluated.k > 0), ir.cases() as case:
        if rows.top_k is not None:
            with case(ir.host_let(fits_block_topk(evaluated, schedule.device))):
                block_topk(evaluated)
        with case(ir.host_let(tirx.any(is_rank_sorted, is_radix_sorted))):
            may_merge = tirx.all(
                rows.length > min(config.max_rank_sort_run, config.radix_sort_run),
                tirx.Not(fits_block_topk(rows, schedule.device)),
            )
            rank_sorted_run = select(length <= config.max_rank_sort_run, config.max_rank_sort_run, config.rank_sort_run)
            runs = MergeSort(program, rows, config, select(is_rank_sorted, rank_sorted_run, chunk), may_merge)
            with ir.when(is_rank_sorted):
                runs.rank_sort_runs()
            with ir.when(tirx.Not(is_rank_sorted)):
                runs.radix_sort_runs()
            runs.merge()
        if not single_row:
            with case(length <= _MAX_RANK_SORT_LENGTH):
                _rank_sort(evaluated)
        for tile in tiles:
            with case(length <= tile.size):
                _sort_in_block(evaluated, tile)
        with case():
            may_be_used = tirx.all(
                rows.length > (tiles[-1].size if tiles else 0), tirx.Not(_selects_first(rows, config))
            )
            radix_sort(program, rows, config.pass_tile, may_be_used)


def _suits_a_warp(rows: Segments) -> Expr:
    """`warp_topk` takes k passes. A rank sort costs about two for few rows, and less for very short rows."""
    max_k = select(rows.count <= _MAX_RANK_SORT_ROWS, 1, select(rows.length <= _MAX_RANK_SORT_LENGTH, 0, _MAX_WARP_K))
    return tirx.all(rows.length <= _MAX_WARP_LENGTH, rows.k <= max_k)


def _selects_first(rows: Segments, config: SortConfig) -> Expr:
    """Whether k is small enough that selecting the top k before sorting them is faster."""
    if rows.top_k is None:
        return tirx.const(False)
    return tirx.all(
        rows.length > config.radix_sort_run, rows.top_k <= tirx.min(config.chunk_tile.size, rows.length // 2)
    )


def _fitted(config: SortConfig, key_type: str, device: Device) -> SortConfig:
    """The settings for one GPU, with tiles that fit its shared memory and keep a thread for each digit."""
    capacity = device.shared_bytes
    config = attrs.evolve(config, blocks=device.scaled(config.blocks))

    def halved(tile: TileShape) -> TileShape:
        while tile.shared_bytes(key_type, tagged=True) + 8192 > capacity:
            threads = tile.threads
            items = tile.items
            tile = TileShape(threads // 2, items) if threads > DIGITS else TileShape(threads, items // 2)
        return tile

    chunk_tile = halved(config.chunk_tile)
    pass_tile = halved(config.pass_tile)
    tiles = tuple(tile for tile in config.tiles if tile.shared_bytes(key_type) <= capacity)
    radix_sort_run = min(config.radix_sort_run, chunk_tile.size)
    return attrs.evolve(config, tiles=tiles, chunk_tile=chunk_tile, pass_tile=pass_tile, radix_sort_run=radix_sort_run)


def _rank_sort(rows: Segments) -> None:
    for item in each(rows.count * rows.length):
        row, index = item // rows.length, item % rows.length
        rows.emit_if_in_top_k(row, count_before(lambda i: rows.key(row, i), rows.length, index), index)


def _sort_in_block(rows: Segments, shape: TileShape) -> None:
    with kernel(rows.count, shape.threads, resident=min(1024 // shape.threads, 16)) as block:
        tile = Tile(block, shape.items, rows.key_type)
        tile.fill(tile.keys, rows.length, lambda index: rows.key(block.index, index))
        tile.sort(rows.length)
        for rank in block.strided(rows.k):
            rows.emit(block.index, rank, ir.let(cast(tile.order[rank], "int32")))
