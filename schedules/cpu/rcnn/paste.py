"""Mask pasting on the CPU, as a separable bilinear resize.

A task zero-fills a band of one mask's rows, and then goes down vertical strips of the box. Many rows of pixels lie
between the same two rows of cells, so those two are resized horizontally once, and cached.
"""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import unravel
from tvm_vision.ops.rcnn.paste import PasteMasks

from ..schedule import CpuSchedule

_BAND_ROWS = 32
_STRIP_COLUMNS = 128


@CpuSchedule.program(PasteMasks)
def paste_masks(request: PasteMasks, schedule: CpuSchedule) -> te.Tensor:
    count, height, width = request.shape
    with ir.Program("paste_masks") as program:
        pasted = program.array("pasted", request.shape, request.dtype)
        bands = tirx.ceildiv(height, _BAND_ROWS)
        for task in schedule.each(count * bands):
            k, band = map(ir.let, unravel(task, (count, bands)))
            top, bottom = band * _BAND_ROWS, ir.let(tirx.min(band * _BAND_ROWS + _BAND_ROWS, height))
            for y in ir.loop(top, bottom):
                for x in ir.loop(width):
                    pasted[k, y, x] = 0
            columns, rows = request.axes(k)
            upper, lower = (ir.local(name, _STRIP_COLUMNS, request.compute_dtype) for name in ("upper", "lower"))
            for left in ir.loop(*columns.pixels, _STRIP_COLUMNS):
                strip = ir.let(tirx.min(columns.pixels.stop - left, _STRIP_COLUMNS))
                cached = ir.variable(-1)
                for y in ir.loop(tirx.max(rows.pixels.first, top), tirx.min(rows.pixels.stop, bottom)):
                    row = rows.tap(y)
                    with ir.when(row.low + row.high != cached.value):
                        cached.value = row.low + row.high
                        for i in ir.loop(strip):
                            column = columns.tap(left + i)
                            upper[i], lower[i] = (request.across(k, cell, column) for cell in (row.low, row.high))
                    for i in ir.loop(strip):
                        pasted[k, y, left + i] = request.finished(row.mix(upper[i], lower[i]))
    return pasted.tensor
