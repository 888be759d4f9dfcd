"""Separable RoIAlign over all levels. One short launch computes the boxes' `Terms`, and a second pools.

Bins are processed in tiles of up to 8 x 8, which are summed in shared memory and then written in the result's order.
The lanes of a warp lie along whichever axis of the features is contiguous, so that a load touches few cache lines:

- With NCHW features, a warp pools a tile in a few channels. Its lanes are the column terms of a row of bins.
- With channels-last features, a block pools a tile, with a row for each warp. Its lanes are channels.

Either way, a thread has the loads of four row terms in flight, in several channels that share offsets and weights. Many
boxes read the same cells, so blocks are ordered by channel first, and concurrent ones hit in the cache.

With few channels, or with terms that would take too much scratch memory, `fused_roi_align.py` does the work instead.
NCHW features with a sampling ratio of 2 go to `direct_roi_align.py`.
"""

from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, compute_type, product, select, unravel
from tvm_vision.ops.images.sampling import Span
from tvm_vision.ops.rcnn.roi_align import PoolRois
from tvm_vision.schedules.common.roi_terms import COLUMNS, ROWS, Terms, allowed_terms, slots_per_box

from ..primitives.bits import count_bits
from ..primitives.launch import WARP, Block, kernel
from ..primitives.memory import load_readonly
from ..primitives.warp import ballot, shuffle_xor, sync_warp
from ..schedule import CudaSchedule
from .direct_roi_align import pool_direct, suits_direct
from .fused_roi_align import pool_fused

_QUAD = 4
"""A quad is four lanes that hold one bin's terms along an axis. Bins with more terms take several rounds."""
_SIDE = WARP // _QUAD


class ThreadBudget(NamedTuple):
    channels: int
    """How many channels a thread reads together."""
    resident_warps: int
    """More of them leave a thread fewer registers, and the compiler then keeps fewer of its loads in flight."""


_CHANNELS_FIRST = (
    ThreadBudget(8, 24),
    ThreadBudget(8, 32),
    ThreadBudget(8, 16),
    ThreadBudget(4, 32),
    ThreadBudget(4, 40),
    ThreadBudget(16, 16),
)
_CHANNELS_LAST = ThreadBudget(4, 24), ThreadBudget(4, 32), ThreadBudget(2, 32)


@attrs.frozen
class RoiAlignConfig:
    channels_first: ThreadBudget = _CHANNELS_FIRST[0]
    warps: int = 4
    """The warps of a block, for NCHW features."""
    channels_last: ThreadBudget = _CHANNELS_LAST[0]
    max_fused_channels: int = 4
    """The fused kernel takes up to this many channels, or twice as many channels-last. On an H100 it loses beyond."""

    search_space: ClassVar = {
        "channels_first": _CHANNELS_FIRST,
        "warps": (2, 4, 8),
        "channels_last": _CHANNELS_LAST,
        "max_fused_channels": (4, 8),
    }


@CudaSchedule.program(PoolRois)
def pool_rois(request: PoolRois, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(RoiAlignConfig)
    strides = request.pyramid.levels[0].strides
    boxes, channels, *_ = request.shape
    has_few_channels = channels <= config.max_fused_channels
    is_channels_last = strides.channel < strides.column
    is_direct = tirx.all(suits_direct(request, schedule), tirx.Not(tirx.any(is_channels_last, has_few_channels)))
    max_slots = select(has_few_channels, 0, allowed_terms(request))
    is_fused = tirx.any(
        product(boxes, slots_per_box(request)) > product(max_slots),
        tirx.all(is_channels_last, channels <= 2 * config.max_fused_channels),
    )
    with ir.Program("roi_align") as program:
        pooled = program.array("pooled", request.shape, request.dtype)
        with ir.cases() as case:
            with case(ir.host_let(is_direct)):
                pool_direct(request, pooled, schedule)
            with case(ir.host_let(is_fused)):
                pool_fused(request, pooled, schedule)
            with case():
                pooling = _Pooling(request, pooled, Terms(program, request, schedule, Span(0, boxes), max_slots))
                with ir.cases() as layout:
                    with layout(is_channels_last):
                        _pool_channels_last(pooling, config.channels_last)
                    with layout():
                        _pool_channels_first(pooling, config.channels_first, config.warps)
    return pooled.tensor


class _Term(NamedTuple):
    offset: Expr
    weight: Expr


class _Round(NamedTuple):
    is_first: Expr
    rows: Expr
    """The bit mask of the lanes that loaded a row term."""
    columns: Expr


class _Pooling(NamedTuple):
    request: PoolRois
    result: ir.Array
    terms: Terms

    def tiles(self, channels: int, warps: int, resident_warps: int) -> Iterator["_Tile"]:
        """A kernel with a block for each tile of each box, in each chunk of `channels` channels."""
        boxes, depth, *extents = self.request.shape
        boxes = ir.host_let(boxes)
        down, across = (ir.host_let(tirx.ceildiv(n, _SIDE)) for n in extents)
        sides = [ir.host_let(tirx.ceildiv(n, tirx.max(m, 1))) for n, m in zip(extents, (down, across), strict=True)]
        blocks = tirx.ceildiv(depth, channels) * boxes * down * across
        with kernel(blocks, warps * WARP, resident_warps // warps) as block:
            task = ir.variable(block.index)
            y, x = ir.variable(0), ir.variable(0)
            with ir.when(down * across > 1):  # Most calls skip these divisions.
                task.value, y.value, x.value = map(ir.let, unravel(block.index, (0, down, across)))
            parts = zip((task.value // boxes, y.value, x.value), (channels, *sides), (depth, *extents), strict=True)
            spans = [Span(ir.let(i * size), ir.let(tirx.min(i * size + size, end))) for i, size, end in parts]
            yield _Tile(self, block, channels, ir.let(task.value % boxes), *spans)


class _Tile:
    """A block's bins, in up to `capacity` channels. Each warp has its own copy of the terms, so needs no barrier."""

    def __init__(
        self, pooling: _Pooling, block: Block, capacity: int, box: Expr, channels: Span, rows: Span, columns: Span
    ) -> None:
        self.block = block
        self.channels = channels
        self.rows, self.columns = rows, columns
        self.quad, self.quad_lane = block.lane // _QUAD, block.lane % _QUAD
        self.compute_dtype = compute_type(pooling.request.dtype)
        self._pooling = pooling
        self._box = box
        self._offsets = block.shared("term_offsets", (block.warps, 2, WARP), "int32")
        self._weights = block.shared("term_weights", (block.warps, 2, WARP), self.compute_dtype)
        # With an odd pitch, neighboring channels lie in different banks.
        self._sums = block.shared("sums", capacity * (_SIDE * _SIDE + 1), self.compute_dtype)
        self._pitch = ir.let(rows.size * columns.size | 1)

    def planes(self, channels: Sequence[Expr]) -> list[ir.Array]:
        """The feature planes of some channels, numbered within the block. Indices past its last are clamped."""
        request, _, terms = self._pooling
        own = self.channels
        address = ir.let(terms.addresses[self._box])
        stride = ir.let(terms.channel_strides[self._box])
        return [request.cells(address, tirx.min(own.first + c, own.stop - 1) * stride) for c in channels]

    def rounds(self) -> Iterator[_Round]:
        """In each round, a quad loads four row terms of one row of bins, and four column terms of one column."""
        down, across = self._lane_slots(ROWS, self.rows), self._lane_slots(COLUMNS, self.columns)
        row, column, is_first, has_more = map(ir.variable, (down.first, across.first, True, True))
        with ir.repeat(has_more.value):
            terms = self._fetch(row.value, down.stop), self._fetch(column.value, across.stop)
            sync_warp()  # All lanes have finished reading the last round's terms.
            for axis, term in enumerate(terms):
                index = self.block.warp, axis, self.block.lane
                self._offsets[index], self._weights[index] = term
            sync_warp()
            yield _Round(is_first.value, ballot(row.value < down.stop), ballot(column.value < across.stop))
            column.value = column.value + _QUAD
            is_first.value = False
            with ir.when(ballot(column.value < across.stop) == 0):
                row.value, column.value = row.value + _QUAD, across.first
                has_more.value = ballot(row.value < down.stop) != 0

    def term(self, axis: int, lane: Expr) -> _Term:
        """The term that a lane loaded in this round."""
        return _Term(*(ir.let(table[self.block.warp, axis, lane]) for table in (self._offsets, self._weights)))

    def row_terms(self, row: Expr) -> list[_Term]:
        return [self.term(ROWS, row * _QUAD + quad_lane) for quad_lane in range(_QUAD)]

    def add_column(
        self,
        totals: Sequence[ir.Variable],
        planes: Sequence[ir.Array],
        column: _Term,
        rows: Sequence[_Term],
        count: Expr,
    ) -> None:
        """Adds a column term times the first `count` row terms. Each count has code of its own, with no branch."""
        with ir.cases() as case:
            for used in range(len(rows), 0, -1):
                with case(count == used):
                    offsets = [ir.let(row.offset + column.offset) for row in rows[:used]]
                    loaded = [[ir.let(load_readonly(plane[offset])) for plane in planes] for offset in offsets]
                    for row, cells in zip(rows, loaded, strict=False):
                        weight = ir.let(row.weight * column.weight)
                        for total, cell in zip(totals, cells, strict=True):
                            total.value = tirx.op.fma(weight, self._pooling.request.widened(cell), total.value)

    def accumulate(self, total: Expr, channel: Expr, row: Expr, column: Expr, is_first: Expr) -> None:
        """Adds a round's total to a bin."""
        index = ir.let(channel * self._pitch + row * self.columns.size + column)
        kept = ir.variable(total)
        with ir.when(tirx.Not(is_first)):
            kept.value += self._sums[index]
        self._sums[index] = kept.value

    def write(self, first: Expr, count: int) -> None:
        """A warp writes out `count` of the block's channels. A tile that is the whole grid goes in whole sectors."""
        lane = self.block.lane
        result = self._pooling.result
        rows, columns = self.rows, self.columns
        _, depth, height, width = result.shape
        own = ir.let(tirx.min(self.channels.size - first, count))
        area = ir.let(height * width)
        source, target = ir.let(first * self._pitch), ir.let((self._box * depth + self.channels.first + first) * area)
        # The result gets one flat index, since the compiler would multiply four out again for each element.
        with ir.cases() as case:
            with case(tirx.all(self._pitch == area, rows.size * columns.size == area)):
                for i in ir.loop(lane, own * area, WARP):
                    result[0, 0, 0, target + i] = self._sums[source + i]
            with case():
                for y in ir.loop(lane // _SIDE, select(lane % _SIDE < columns.size, rows.size, 0), WARP // _SIDE):
                    here = ir.let(source + y * columns.size + lane % _SIDE)
                    there = ir.let(target + (rows.first + y) * width + columns.first + lane % _SIDE)
                    for c in ir.loop(own):
                        result[0, 0, 0, there + c * area] = self._sums[here + c * self._pitch]

    def _lane_slots(self, axis: int, bins: Span) -> Span:
        """A lane takes every fourth term of its quad's bin."""
        slots = self._pooling.terms.slots(self._box, axis, tirx.min(bins.first + self.quad, bins.stop - 1))
        return Span(ir.let(slots.first + self.quad_lane), ir.let(select(self.quad < bins.size, slots.stop, 0)))

    def _fetch(self, slot: Expr, stop: Expr) -> _Term:
        terms = self._pooling.terms
        offset, weight = ir.variable(0), ir.variable(0, self.compute_dtype)
        with ir.when(slot < stop):
            offset.value, weight.value = terms.offsets[self._box, slot], terms.weights[self._box, slot]
        return _Term(offset.value, weight.value)


def _pool_channels_first(pooling: _Pooling, budget: ThreadBudget, warps: int) -> None:
    count = budget.channels
    for tile in pooling.tiles(count * warps, warps, budget.resident_warps):
        lane = tile.block.lane
        first = tile.block.warp * count
        planes = tile.planes([first + c for c in range(count)])
        with ir.when(first < tile.channels.size):
            for is_first, rows, columns in tile.rounds():
                column = tile.term(COLUMNS, lane)
                rows = ir.let(select(columns >> lane & 1 != 0, rows, 0))
                for row in ir.loop(tile.rows.size):
                    totals = [ir.variable(0, tile.compute_dtype) for _ in planes]
                    tile.add_column(totals, planes, column, tile.row_terms(row), _count(rows, row))
                    sums = _reduce_scatter([total.value for total in totals], tile.quad_lane)
                    with ir.when(tile.quad < tile.columns.size):
                        for i, total in enumerate(sums):
                            tile.accumulate(total, first + i * _QUAD + tile.quad_lane, row, tile.quad, is_first)
            sync_warp()
            tile.write(first, count)


def _pool_channels_last(pooling: _Pooling, budget: ThreadBudget) -> None:
    # The sums of float64 would not fit every GPU's shared memory.
    count = budget.channels * WARP // (2 if pooling.request.dtype == "float64" else 1)
    for tile in pooling.tiles(count, _SIDE, budget.resident_warps):
        row = tile.block.warp
        channels = [first + tile.block.lane for first in range(0, count, WARP)]
        planes = tile.planes(channels)
        with ir.when(row < tile.rows.size):
            for is_first, rows, columns in tile.rounds():
                terms = tile.row_terms(row)
                used = _count(rows, row)
                for column in ir.loop(tile.columns.size):
                    totals = [ir.variable(0, tile.compute_dtype) for _ in planes]
                    for i in ir.loop(_count(columns, column)):
                        tile.add_column(totals, planes, tile.term(COLUMNS, column * _QUAD + i), terms, used)
                    for c, total in zip(channels, totals, strict=True):
                        tile.accumulate(total.value, c, row, column, is_first)
        tile.block.sync()
        tile.write(tile.block.warp * (count // _SIDE), count // _SIDE)


def _count(lanes: Expr, quad: Expr) -> Expr:
    """How many of a quad's bits are set."""
    return ir.let(count_bits(lanes >> quad * _QUAD & (1 << _QUAD) - 1))


def _reduce_scatter(values: list[Expr], quad_lane: Expr) -> list[Expr]:
    """A reduce-scatter over a quad: its lane m gets sums m, m + 4 and so on. Each step exchanges half the values."""
    for distance in (1, 2):
        is_odd = ir.let(quad_lane & distance != 0)
        values = [
            ir.let(select(is_odd, odd, even) + shuffle_xor(select(is_odd, even, odd), distance))
            for even, odd in zip(values[::2], values[1::2], strict=True)
        ]
    return values
