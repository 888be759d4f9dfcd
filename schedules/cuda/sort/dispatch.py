"""Sorting rows of any length. The host picks a method from the sizes:

- The first few items of a short row: a warp picks them one by one.
- Those of other rows: only the items within a bound are ranked, in one launch, or in three for long rows.
- A few rows of moderate length, or the first thousands of long rows: sorted runs, which are then merged.
- Very short rows: a thread for each item counts the items before it.
- Rows that fit a block: one launch, sorting in shared memory.
- Longer rows: radix passes.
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

_SHORT = 48
_COUNTED_ROWS = 16
_MERGED_RUNS = 32
_WARP_LENGTH, _WARP_WANTED = 1024, 5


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
    tiles, evaluated = () if single_row else config.tiles, rows.evaluated()
    count, length, items = evaluated.count, evaluated.length, product(evaluated.count, evaluated.length)
    is_counted = ir.host_let(tirx.all(count <= _COUNTED_ROWS, items <= config.counted_items))
    is_long = length > config.sorted_run
    is_sorted = ir.host_let(tirx.all(is_long, length <= _MERGED_RUNS * config.sorted_run, items <= config.merged_items))
    span = cast(config.sorted_run, "int32")
    if evaluated.top_k is not None:
        # Each span is several times longer than its run, so that a block writes much less than it reads.
        most_spans = length // tirx.max(evaluated.top_k, 512) // 8
        spans = ir.host_let(tirx.min(most_spans, config.blocks // tirx.max(count, 1)))
        span = select(is_sorted, span, tirx.ceildiv(length, tirx.max(spans, 1)))
        is_sorted = tirx.any(is_sorted, _is_sparse(evaluated, config))

    with ir.when(count > 0, evaluated.wanted > 0), ir.cases() as case:
        if rows.top_k is not None:
            with case(ir.host_let(fits_block_topk(evaluated, schedule.device))):
                block_topk(evaluated)
        with case(ir.host_let(tirx.any(is_counted, is_sorted))):
            may_merge = tirx.all(
                rows.length > min(config.longest_counted_run, config.sorted_run),
                tirx.Not(fits_block_topk(rows, schedule.device)),
            )
            counted = select(length <= config.longest_counted_run, config.longest_counted_run, config.counted_run)
            runs = MergeSort(program, rows, config, select(is_counted, counted, span), may_merge)
            with ir.when(is_counted):
                runs.make_by_counting()
            with ir.when(tirx.Not(is_counted)):
                runs.make_by_sorting()
            runs.merge()
        if not single_row:
            with case(length <= _SHORT):
                _rank_short(evaluated)
        for tile in tiles:
            with case(length <= tile.size):
                _sort_in_block(evaluated, tile)
        with case():
            may_be_used = tirx.all(rows.length > (tiles[-1].size if tiles else 0), tirx.Not(_is_sparse(rows, config)))
            radix_sort(program, rows, config.pass_tile, may_be_used)


def _suits_a_warp(rows: Segments) -> Expr:
    """Each wanted item costs `warp_topk` a pass. Counting ranks few rows in about two, and very short rows in less."""
    most = select(rows.count <= _COUNTED_ROWS, 1, select(rows.length <= _SHORT, 0, _WARP_WANTED))
    return tirx.all(rows.length <= _WARP_LENGTH, rows.wanted <= most)


def _is_sparse(rows: Segments, config: SortConfig) -> Expr:
    """Whether it pays to select the wanted items before sorting them."""
    if rows.top_k is None:
        return tirx.const(False)
    return tirx.all(rows.length > config.sorted_run, rows.top_k <= tirx.min(config.span_tile.size, rows.length // 2))


def _fitted(config: SortConfig, key_type: str, device: Device) -> SortConfig:
    """The settings for one GPU, with tiles that fit its shared memory and keep a thread for each digit."""
    room, config = device.shared_bytes, attrs.evolve(config, blocks=device.scaled(config.blocks))

    def halved(tile: TileShape) -> TileShape:
        while tile.shared_bytes(key_type, tagged=True) + 8192 > room:
            threads, items = tile.threads, tile.items
            tile = TileShape(threads // 2, items) if threads > DIGITS else TileShape(threads, items // 2)
        return tile

    span_tile, pass_tile = halved(config.span_tile), halved(config.pass_tile)
    tiles = tuple(tile for tile in config.tiles if tile.shared_bytes(key_type) <= room)
    sorted_run = min(config.sorted_run, span_tile.size)
    return attrs.evolve(config, tiles=tiles, span_tile=span_tile, pass_tile=pass_tile, sorted_run=sorted_run)


def _rank_short(rows: Segments) -> None:
    for item in each(rows.count * rows.length):
        row, index = item // rows.length, item % rows.length
        rows.emit_if_wanted(row, count_before(lambda i: rows.key(row, i), rows.length, index), index)


def _sort_in_block(rows: Segments, shape: TileShape) -> None:
    with kernel(rows.count, shape.threads, resident=min(1024 // shape.threads, 16)) as block:
        tile = Tile(block, shape.items, rows.key_type)
        tile.fill(tile.keys, rows.length, lambda index: rows.key(block.index, index))
        tile.sort(rows.length)
        for rank in block.share(rows.wanted):
            rows.emit(block.index, rank, ir.let(cast(tile.order[rank], "int32")))
