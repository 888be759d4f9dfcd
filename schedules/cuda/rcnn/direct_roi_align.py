"""RoIAlign of NCHW features with 2 x 2 samples in a bin, as in an FPN's heads, in one launch.

Such a bin reads at most four rows and four columns, so a tile of 8 x 8 bins has a column for each lane of a warp. One
warp of the block finds them. Then each warp pools a few channels, in two passes over a band of four rows of bins: a
lane sums its column over the rows of each bin into shared memory, and then adds up the four columns of one bin.

Many boxes read the same cells, so blocks are ordered by channel first, and concurrent ones hit in the L2 cache.
"""

import math
from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, compute_type, select, unravel
from tvm_vision.ops.images.sampling import Span
from tvm_vision.ops.rcnn.roi_align import PoolRois
from tvm_vision.ops.rcnn.roi_bins import Bins

from ..primitives.bits import count_bits
from ..primitives.launch import WARP, Block, kernel
from ..primitives.memory import load_readonly
from ..primitives.warp import ballot, shuffle_xor, sync_warp
from ..schedule import CudaSchedule

_SAMPLES = 2
_TAPS = 2 * _SAMPLES
_SIDE = WARP // _TAPS
_BAND = WARP // _SIDE


@attrs.frozen
class DirectRoiAlignConfig:
    channels: int = 8
    """How many channels a warp reads together."""
    warps: int = 4
    resident_warps: int = 32

    search_space: ClassVar = {"channels": (8, 16), "warps": (1, 2, 4), "resident_warps": (20, 24, 32, 40)}


def suits_direct(request: PoolRois, schedule: CudaSchedule) -> Expr:
    channels = request.shape[1]
    return tirx.all(request.sampling_ratio == _SAMPLES, channels >= schedule.config(DirectRoiAlignConfig).channels)


def pool_direct(request: PoolRois, pooled: ir.Array, schedule: CudaSchedule) -> None:
    config = schedule.config(DirectRoiAlignConfig)
    boxes, channels, *extents = request.shape
    boxes = ir.host_let(boxes)
    tiles = [ir.host_let(tirx.ceildiv(n, _SIDE)) for n in extents]
    sides = [ir.host_let(tirx.ceildiv(n, tirx.max(m, 1))) for n, m in zip(extents, tiles, strict=True)]
    blocks = tirx.ceildiv(channels, config.channels * config.warps) * boxes * math.prod(tiles)
    with kernel(blocks, config.warps * WARP, config.resident_warps // config.warps) as block:
        task, y, x = ir.variable(block.index), ir.variable(0), ir.variable(0)
        with ir.when(math.prod(tiles) > 1):  # Most calls skip these divisions.
            task.value, y.value, x.value = map(ir.let, unravel(block.index, (0, *tiles)))
        parts = zip((y.value, x.value), sides, extents, strict=True)
        rows, columns = (Span(ir.let(i * side), ir.let(tirx.min(i * side + side, end))) for i, side, end in parts)
        first = ir.let((task.value // boxes * config.warps + block.warp) * config.channels)
        tile = _Tile(block, request, config.channels, ir.let(task.value % boxes), rows, columns)
        with ir.when(block.warp == block.index % config.warps):  # That spreads the work over the warp schedulers.
            tile.locate()
        block.sync()
        with ir.when(first < channels):
            # The last warp's channels may overlap its neighbor's. Both then write the same values.
            tile.pool(ir.let(tirx.min(first, channels - config.channels)), pooled)


class _Tile:
    """A block's bins of box k. Offsets are within a channel, and a column that is not read has the offset -1."""

    def __init__(self, block: Block, request: PoolRois, channels: int, k: Expr, rows: Span, columns: Span) -> None:
        self._block = block
        self._request = request
        self._channels = channels
        self._box = k
        self._rows, self._columns = rows, columns
        dtype = compute_type(request.dtype)
        self._address = block.shared("address", 1, "uint64")
        self._channel_stride = block.shared("channel_stride", 1, "int32")
        self._listed = block.shared("listed", 1, "uint32")
        """A bit for each lane that listed a row."""
        self._row_offsets = block.shared("row_offsets", (_SIDE, _TAPS), "int32")
        self._row_weights = block.shared("row_weights", (_SIDE, _TAPS), dtype)
        self._column_offsets = block.shared("column_offsets", WARP, "int32")
        self._column_weights = block.shared("column_weights", WARP, dtype)
        self._sums = block.shared("column_sums", (block.warps, channels, _BAND, WARP), dtype)

    def locate(self) -> None:
        """Each lane of a warp finds a row and a column. A row that both samples of a bin read is listed once."""
        lane = self._block.lane
        roi = self._request.roi(self._box)
        is_pooled = tirx.min(roi.rows.samples, roi.columns.samples) > 0
        row, weight = _tap(lane, roi.rows, self._rows, is_pooled)
        column, self._column_weights[lane] = _tap(lane, roi.columns, self._columns, is_pooled)
        self._column_offsets[lane] = select(column >= 0, column * roi.strides.column, -1)
        total, is_listed = weight, row >= 0
        for distance in range(1, _TAPS):
            is_same = ir.let(shuffle_xor(row, distance) == row)
            total += select(is_same, shuffle_xor(weight, distance), 0)
            is_listed = ir.let(select(is_same, tirx.all(is_listed, lane < lane ^ distance), is_listed))
        listed = ballot(is_listed)
        with ir.when(is_listed):
            slot = lane // _TAPS, _count(listed, lane // _TAPS, lane % _TAPS)
            self._row_offsets[slot], self._row_weights[slot] = row * roi.strides.row, total
        with ir.when(lane == 0):
            self._address[0], self._channel_stride[0] = roi.address, roi.strides.channel
            self._listed[0] = listed

    def pool(self, first: Expr, pooled: ir.Array) -> None:
        """A warp pools its channels, from `first` on."""
        warp, lane = self._block.warp, self._block.lane
        stride = ir.let(self._channel_stride[0])
        offset, weight = ir.let(self._column_offsets[lane]), ir.let(self._column_weights[lane])
        column = self._request.advance(self._address[0], first * stride + offset)
        listed = ir.let(select(offset >= 0, self._listed[0], 0))
        for top in ir.loop(0, self._rows.size, _BAND):
            for i in ir.loop(tirx.min(self._rows.size - top, _BAND)):
                for c, total in enumerate(self._sum_rows(column, stride, weight, top + i, _count(listed, top + i))):
                    self._sums[warp, c, i, lane] = total
            sync_warp()
            self._sum_columns(first, top, pooled)
            sync_warp()  # All lanes have finished reading this band's sums.

    def _sum_rows(self, column: Expr, stride: Expr, column_weight: Expr, y: Expr, count: Expr) -> list[Expr]:
        """A column's sum over the `count` rows of bin y, in each channel. Each count has code of its own."""
        request = self._request
        totals = [ir.variable(0, self._sums.dtype) for _ in range(self._channels)]
        offsets = [ir.let(self._row_offsets[y, i]) for i in range(_TAPS)]
        with ir.cases() as case:
            for used in (3, 4, 2, 1):  # The commonest come first.
                with case(count == used):
                    loaded = [self._load(request.advance(column, offset), stride) for offset in offsets[:used]]
                    for i, cells in enumerate(loaded):
                        weight = ir.let(self._row_weights[y, i] * column_weight)
                        for total, cell in zip(totals, cells, strict=True):
                            total.value = tirx.op.fma(weight, request.widened(cell), total.value)
        return [total.value for total in totals]

    def _load(self, address: Expr, stride: Expr) -> list[Expr]:
        """A cell in each channel. Each address comes from the last, which leaves the registers to loads in flight."""
        cells = []
        for _ in range(self._channels):
            cells.append(ir.let(load_readonly(self._request.cells(address, 0)[0])))
            address = self._request.advance(address, stride)
        return cells

    def _sum_columns(self, first: Expr, top: Expr, pooled: ir.Array) -> None:
        warp, lane = self._block.warp, self._block.lane
        _, channels, height, width = pooled.shape
        y, x = self._rows.first + top + lane // _SIDE, self._columns.first + lane % _SIDE
        with ir.when(tirx.all(y < self._rows.stop, x < self._columns.stop)):
            # The result gets one flat index, since the compiler would multiply four out again for each element.
            area = ir.let(height * width)
            target = ir.let((self._box * channels + first) * area + y * width + x)
            for c in range(self._channels):
                pooled[0, 0, 0, target + c * area] = sum(self._sums[warp, c, 0, lane * _TAPS + i] for i in range(_TAPS))


def _tap(lane: Expr, bins: Bins, own: Span, is_pooled: Expr) -> tuple[Expr, Expr]:
    """Four lanes take a bin. Each gets one cell of one sample, or -1 if that sample is not read, and its weight."""
    bins = bins._replace(samples=_SAMPLES)
    number, sample = ir.let(own.first + lane // _TAPS), lane // 2 % _SAMPLES
    is_read = tirx.all(is_pooled, number < own.stop, bins.is_on_map(number, sample))
    tap = bins.tap(number, sample)
    is_high = lane % 2 == 1
    cell = select(is_read, select(is_high, tap.high, tap.low), -1)
    return ir.let(cell), ir.let(select(is_high, tap.weight, 1 - tap.weight) * (1 / _SAMPLES))


def _count(lanes: Expr, number: Expr, first: Expr = _TAPS) -> Expr:
    """How many bits are set among the `first` lanes of a bin."""
    own = lanes >> cast(number * _TAPS, "uint32") & cast((1 << first) - 1, "uint32")
    return ir.let(count_bits(own))
