"""RoIAlign in one launch with no scratch memory, for features with few channels, such as images and masks.

A warp pools a tile of up to 8 x 8 bins in up to four channels. Sixteen lanes each merge the samples of one row or
column of bins into separable terms, in shared memory. Then each lane sums two bins. Large bins take several rounds.

A tile with only a few bins along an axis splits each into parts, which are summed like bins and then added up.
"""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, select, unravel
from tvm_vision.ops.images.sampling import Span
from tvm_vision.ops.rcnn.roi_align import PoolRois, Roi
from tvm_vision.ops.rcnn.roi_bins import Bins
from tvm_vision.schedules.common.roi_terms import merge_samples

from ..primitives.launch import WARP, Block, kernel
from ..primitives.memory import load_readonly
from ..primitives.warp import shuffle, shuffle_xor, sync_warp, warp_min
from ..schedule import CudaSchedule

_SIDE = 8
_LANE_ROWS = WARP // _SIDE
_BINS_PER_LANE = _SIDE // _LANE_ROWS
_CHANNELS = 4
_WARPS = 4


@attrs.frozen
class FusedRoiAlignConfig:
    samples: int = 8
    """How many samples of a bin a round takes along each axis."""
    rows_in_flight: int = 3
    resident_warps: int = 24

    search_space: ClassVar = {"samples": (8, 16), "rows_in_flight": (2, 3, 4), "resident_warps": (24, 32, 40)}


class _Tiling(NamedTuple):
    """How the host cuts one axis of `bins` into `tiles` of `side` bins. Each bin has `1 << part_bits` parts."""

    bins: Expr
    tiles: Expr
    side: Expr
    part_bits: Expr

    @classmethod
    def of(cls, bins: Expr, max_parts: int) -> "_Tiling":
        tiles = ir.host_let(tirx.ceildiv(bins, _SIDE))
        side = ir.host_let(tirx.ceildiv(bins, tirx.max(tiles, 1)))
        part_bits = sum(cast(side <= _SIDE >> bits, "int32") for bits in range(1, max_parts.bit_length()))
        return cls(bins, tiles, side, ir.host_let(part_bits))

    def bin(self, tile: Expr, entry: Expr) -> tuple[Expr, Expr]:
        """The bin of one of a tile's eight entries, and whether there is such a bin."""
        own = entry >> self.part_bits
        number = ir.let(tile * self.side + own)
        return number, ir.let(tirx.all(own < self.side, number < self.bins))

    @property
    def part_mask(self) -> Expr:
        return (1 << self.part_bits) - 1


def pool_fused(request: PoolRois, pooled: ir.Array, schedule: CudaSchedule) -> None:
    config = schedule.config(FusedRoiAlignConfig)
    boxes, channels, height, width = request.shape
    down, across = _Tiling.of(height, _LANE_ROWS), _Tiling.of(width, _SIDE)
    grid = boxes, down.tiles, across.tiles, ir.host_let(tirx.ceildiv(channels, _CHANNELS))
    tasks = ir.host_let(math.prod(grid))
    with kernel(tirx.ceildiv(tasks, _WARPS), _WARPS * WARP, config.resident_warps // _WARPS) as block:
        task = ir.let(block.index * _WARPS + block.warp)
        with ir.when(task < tasks):
            k, y, x, chunk = _unravel(task, grid)
            roi = request.roi(k)
            terms = _TileTerms(block, config.samples, roi, (down, y), (across, x))
            own = Span(ir.let(chunk * _CHANNELS), ir.let(tirx.min(chunk * _CHANNELS + _CHANNELS, channels)))
            sums = _Sums(block, request, roi, own)
            for _ in terms.rounds(schedule.arch):
                sums.add(terms, config.rows_in_flight)
            sums.write(pooled, k, (down, y), (across, x))


def _unravel(task: Expr, grid: Sequence[Expr]) -> list[Expr]:
    """Where a box is a single task, the divisions are skipped. They would be a tenth of the work."""
    index = [ir.variable(task), *(ir.variable(0) for _ in grid[1:])]
    with ir.when(math.prod(grid[1:]) > 1):
        for variable, i in zip(index, unravel(task, grid), strict=True):
            variable.value = i
    return [variable.value for variable in index]


class _TileTerms:
    """A round's terms. Entries 0 to 7 are the tile's rows and 8 to 15 its columns, each computed by that lane."""

    def __init__(
        self, block: Block, per_round: int, roi: Roi, rows: tuple[_Tiling, Expr], columns: tuple[_Tiling, Expr]
    ) -> None:
        self._block = block
        self._per_round = per_round
        shape = block.warps, 2 * per_round, 2 * _SIDE
        self._offsets = block.shared("term_offsets", shape, "int32")
        self._weights = block.shared("term_weights", shape, dtype_of(roi.rows.size))
        self._count = ir.variable(0)
        self._is_row = block.lane < _SIDE
        choices = (
            (roi.strides.row, rows[1], *rows[0], *roi.rows),
            (roi.strides.column, columns[1], *columns[0], *roi.columns),
        )
        self._stride, tile, *fields = ir.choose(block.lane // _SIDE, choices)
        tiling = _Tiling(*fields[: len(_Tiling._fields)])
        self._bins = Bins(*fields[len(_Tiling._fields) :])
        self._number, exists = tiling.bin(tile, block.lane % _SIDE)
        first, stop = ir.variable(0), ir.variable(0)
        with ir.when(tirx.all(exists, block.lane < 2 * _SIDE)):
            whole = self._bins.on_map(self._number)
            share = ir.let(whole.size + tiling.part_mask >> tiling.part_bits)
            first.value = tirx.min(whole.first + (block.lane & tiling.part_mask) * share, whole.stop)
            stop.value = first.value + tirx.min(share, whole.stop - first.value)
        self._samples = Span(first.value, stop.value)

    def rounds(self, arch: str) -> Iterator[None]:
        """A round pairs some samples of each row with some of each column."""
        down = -warp_min(select(self._is_row, -self._samples.size, 0), arch)
        across = -warp_min(select(self._is_row, 0, -self._samples.size), arch)
        for row_start in ir.loop(0, down, self._per_round):
            for column_start in ir.loop(0, across, self._per_round):
                first = ir.let(self._samples.first + select(self._is_row, row_start, column_start))
                samples = Span(first, ir.let(tirx.min(first + self._per_round, self._samples.stop)))
                self._count.value = 0
                merge_samples(self._bins, self._number, samples, self._append)
                sync_warp()
                yield
                sync_warp()  # All lanes have finished reading this round's terms.

    def count(self, entry: Expr) -> Expr:
        """How many terms an entry has. Every lane has to call it."""
        return shuffle(self._count.value, entry)

    def term(self, entry: Expr, slot: Expr) -> tuple[Expr, Expr]:
        """The offset of its row or column within a channel, and its weight."""
        index = self._block.warp, slot, entry
        return ir.let(self._offsets[index]), ir.let(self._weights[index])

    def _append(self, cell: Expr, weight: Expr) -> None:
        index = self._block.warp, self._count.value, self._block.lane
        self._offsets[index], self._weights[index] = cell * self._stride, weight
        self._count.value += 1


class _Sums:
    """A lane's bins: two rows of one column, in each of the warp's channels."""

    def __init__(self, block: Block, request: PoolRois, roi: Roi, channels: Span) -> None:
        self._lane = block.lane
        self._request = request
        self._channels = channels
        numbers = (tirx.min(channels.first + c, channels.stop - 1) for c in range(_CHANNELS))
        self._planes = [request.cells(roi.address, c * roi.strides.channel) for c in numbers]
        self._totals = ir.local("totals", (_BINS_PER_LANE, _CHANNELS), compute_type(request.dtype))
        for i in ir.unroll(_BINS_PER_LANE * _CHANNELS):
            self._totals[i // _CHANNELS, i % _CHANNELS] = 0

    def add(self, terms: _TileTerms, rows_in_flight: int) -> None:
        """Adds a round's terms. Masks and color images have code of their own, with no repeated loads."""
        column = _SIDE + self._lane % _SIDE
        column_count = terms.count(column)
        for own in ir.unroll(_BINS_PER_LANE):
            row = own * _LANE_ROWS + self._lane // _SIDE
            row_count = terms.count(row)
            for first in ir.loop(0, row_count, rows_in_flight):
                rows = [
                    (ir.let(first + i < row_count), *terms.term(row, tirx.min(first + i, row_count - 1)))
                    for i in range(rows_in_flight)
                ]
                with ir.cases() as case:
                    for channels in (1, 3, _CHANNELS):
                        with case(self._channels.size <= channels if channels < _CHANNELS else None):
                            for slot in ir.loop(column_count):
                                self._add_column(own, channels, rows, *terms.term(column, slot))

    def _add_column(
        self, own: Expr, channels: int, rows: list[tuple[Expr, Expr, Expr]], offset: Expr, weight: Expr
    ) -> None:
        """Each row is (exists, offset, weight). One that does not exist repeats the last, so no load needs a branch."""
        planes = self._planes[:channels]
        offsets = [ir.let(row_offset + offset) for _, row_offset, _ in rows]
        loaded = [[ir.let(load_readonly(plane[at])) for plane in planes] for at in offsets]
        for (exists, _, row_weight), cells in zip(rows, loaded, strict=True):
            both = ir.let(row_weight * weight)
            for c, cell in enumerate(cells):
                total = self._totals[own, c]
                self._totals[own, c] = select(exists, tirx.op.fma(both, self._request.widened(cell), total), total)

    def write(self, pooled: ir.Array, k: Expr, rows: tuple[_Tiling, Expr], columns: tuple[_Tiling, Expr]) -> None:
        (down, tile_row), (across, tile_column) = rows, columns
        part_lanes = ir.let(down.part_mask * _SIDE | across.part_mask)
        self._add_parts(part_lanes)
        x, has_column = across.bin(tile_column, self._lane % _SIDE)
        for own in ir.unroll(_BINS_PER_LANE):
            y, has_row = down.bin(tile_row, own * _LANE_ROWS + self._lane // _SIDE)
            with ir.when(tirx.all(has_row, has_column, self._lane & part_lanes == 0)):
                for c in ir.unroll(_CHANNELS):
                    with ir.when(c < self._channels.size):
                        pooled[k, self._channels.first + c, y, x] = self._totals[own, c]

    def _add_parts(self, part_lanes: Expr) -> None:
        """A butterfly all-reduce among the lanes whose numbers differ only in these bits."""
        remaining = ir.variable(part_lanes)
        with ir.repeat(remaining.value != 0):
            distance = ir.let(remaining.value & -remaining.value)
            remaining.value -= distance
            for i in ir.unroll(_BINS_PER_LANE * _CHANNELS):
                index = i // _CHANNELS, i % _CHANNELS
                self._totals[index] += shuffle_xor(self._totals[index], distance)
