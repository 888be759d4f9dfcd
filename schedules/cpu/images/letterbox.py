"""Letterboxing color images on the CPU, with linear interpolation. A task makes one row.

The columns' taps are tabulated once for each image. A run of pixels fetches each of its four neighbors as one 32-bit
word, and is then blended in vectors. That takes a quarter of the time of making one pixel at a time.
"""

import functools
import operator
from typing import NamedTuple

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast
from tvm_vision.ops.images.letterbox import Letterbox
from tvm_vision.ops.images.resize import Linear, Neighbors, Source

from ..schedule import CpuSchedule
from ..vectors import lanes

_RUN = 16
_LOW, _HIGH, _WEIGHT = range(3)


class _Fetched(NamedTuple):
    """A `Source` of 2 x 2 pixels: the neighbors of one pixel of a run."""

    words: ir.Array
    lane: Expr

    def level(self, y: Expr, x: Expr, color: Expr) -> Expr:
        return self.words[y, x, self.lane] >> 8 * color & 0xFF


@CpuSchedule.program(Letterbox)
def letterbox(request: Letterbox, schedule: CpuSchedule) -> te.Tensor:
    if not isinstance(request.filter, Linear) or min(request.channels, request.planes) == 1:
        return request.compute(schedule)
    width, height = request.size
    with ir.Program("letterbox") as program:
        result = program.array("input", request.shape, request.dtype)
        taps = program.array("column_taps", (request.count, 3, width), "int32")
        for b in ir.loop(request.count):
            columns = request.source(b, None).columns
            for x in ir.loop(width):
                taps[b, _LOW, x], taps[b, _HIGH, x], taps[b, _WEIGHT, x] = request.filter.taps(columns, x)
        for task in schedule.each(request.count * height):
            b, y = ir.let(task // height), ir.let(task % height)
            source = request.source(b, None)
            request.pad_row(result, source, b, y)
            with ir.when(source.rows.covers(y)):
                _resize_row(request, result, taps, source, b, y)
    return result.tensor


def _resize_row(request: Letterbox, result: ir.Array, taps: ir.Array, source: Source, b: Expr, y: Expr) -> None:
    columns, row = source.columns, request.filter.taps(source.rows, y)
    with ir.cases() as case:
        # In the image's last row, a word could reach past its memory.
        with case(tirx.any(columns.size < _RUN, row.high == source.rows.length - 1)):
            request.resize_row(result, source, b, y)
        with case():
            words = ir.local("words", (2, 2, _RUN), "int32")
            for run in ir.loop(0, columns.size, _RUN):
                first = ir.let(columns.start + tirx.min(run, columns.size - _RUN))
                _fetch(words, source, row, taps, b, first)
                for color in range(request.planes):
                    for lane in lanes(_RUN):
                        across = Neighbors(0, 1, taps[b, _WEIGHT, first + lane])
                        levels = request.filter.levels(_Fetched(words, lane), Neighbors(0, 1, row.weight), across, 3)
                        request.store(result, b, color, y, first + lane, levels[color])


def _fetch(words: ir.Array, source: Source, row: Neighbors, taps: ir.Array, b: Expr, first: Expr) -> None:
    """LLVM joins the four bytes of a word into one unaligned load."""
    for i, y in enumerate((row.low, row.high)):
        line = ir.let(ir.address(source.bytes[y * source.columns.length * source.channels]))
        for lane in ir.loop(_RUN):
            for j in (_LOW, _HIGH):
                address = line + cast(taps[b, j, first + lane] * source.channels, "uint64")
                pixel = ir.at_address("pixel", address, "uint8")
                words[i, j, lane] = functools.reduce(operator.or_, (cast(pixel[k], "int32") << 8 * k for k in range(4)))
