"""RoIAlign's backward pass on the CPU. A task sums a band of rows of one feature map, in a chunk of channels.

The channels are SIMD lanes. So a box's gradient is transposed on the way in, and the band on the way out.
"""

import math

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, unravel
from tvm_vision.ops.images.sampling import Span
from tvm_vision.ops.training.cell_weights import COLUMNS, ROWS
from tvm_vision.ops.training.roi_gradient import RoiGradient

from ..schedule import CpuSchedule
from ..vectors import lanes
from ..workers import Workers

_BAND = 16
_CHUNK = 16


@CpuSchedule.program(RoiGradient)
def roi_gradient(request: RoiGradient, schedule: CpuSchedule) -> list[te.Tensor]:
    count, channels, *_ = request.gradient.shape
    grid = len(request.sizes), request.batch, tirx.ceildiv(request.longest[ROWS], _BAND), tirx.ceildiv(channels, _CHUNK)
    workers = Workers(math.prod(grid))
    with ir.Program("roi_align_backward") as program:
        bands = _Bands(program, request, schedule, workers.count)
        for worker, task in workers:
            level, image, band, chunk = map(ir.let, unravel(task, grid))
            height, width = ir.choose(level, request.sizes)
            rows = Span(band * _BAND, ir.let(tirx.min(band * _BAND + _BAND, height)))
            own = Span(chunk * _CHUNK, ir.let(tirx.min(chunk * _CHUNK + _CHUNK, channels)))
            with ir.when(rows.size > 0):
                bands.clear(worker, rows, width)
                for k in ir.loop(count):
                    with ir.when(bands.weights.feature_maps[k] == request.feature_map(image, level)):
                        bands.add(worker, k, rows, own)
                bands.write(worker, level, image, rows, own)
    return [result.tensor for result in bands.results]


class _Bands:
    """Each worker's sums."""

    def __init__(self, program: ir.Program, request: RoiGradient, schedule: CpuSchedule, workers: Expr) -> None:
        self._request = request
        self._area = math.prod(request.gradient.shape[2:])
        self.results = request.declare_results(program)
        self.weights = request.cell_weights(program, schedule)
        self._sums = program.array("sums", (workers, _BAND, request.longest[COLUMNS], _CHUNK), request.compute_dtype)
        self._bins = program.array("bins", (workers, self._area, _CHUNK), request.compute_dtype)

    def clear(self, worker: Expr, rows: Span, width: Expr) -> None:
        for y in ir.loop(rows.size):
            for x in ir.loop(width):
                for c in lanes(_CHUNK):
                    self._sums[worker, y, x, c] = 0

    def add(self, worker: Expr, k: Expr, rows: Span, channels: Span) -> None:
        down, across = self.weights.extent(k, ROWS), self.weights.extent(k, COLUMNS)
        first, stop = ir.let(tirx.max(down.first, rows.first)), ir.let(tirx.min(down.stop, rows.stop))
        with ir.when(first < stop):
            self._transpose(worker, k, channels)
            for y in ir.loop(first, stop):
                row_readers = self.weights.readers(k, ROWS, y)
                for x in ir.loop(*across):
                    for position, weight in self.weights.terms(k, row_readers, self.weights.readers(k, COLUMNS, x)):
                        for c in lanes(_CHUNK):
                            self._sums[worker, y - rows.first, x, c] += weight * self._bins[worker, position, c]

    def write(self, worker: Expr, level: Expr, image: Expr, rows: Span, channels: Span) -> None:
        request = self._request
        for number, (result, (_, width)) in enumerate(zip(self.results, request.sizes, strict=True)):
            with ir.when(level == number):
                for y in ir.loop(rows.size):
                    for c in ir.loop(channels.size):
                        for x in ir.loop(width):
                            index = request.in_layout(image, channels.first + c, rows.first + y, x)
                            result[index] = self._sums[worker, y, x, c]

    def _transpose(self, worker: Expr, k: Expr, channels: Span) -> None:
        """Past the last channel, that one is read again."""
        depth = self._request.gradient.shape[1]
        for c in ir.loop(_CHUNK):
            first = ir.let((k * depth + tirx.min(channels.first + c, channels.stop - 1)) * self._area)
            for position in ir.loop(self._area):
                self._bins[worker, position, c] = self._request.bin_gradient(first + position)
