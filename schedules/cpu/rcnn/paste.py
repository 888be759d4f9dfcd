"""Pasting masks on the CPU.

A job clears a band of one mask's rows, and then walks down strips of the box. Many rows of pixels lie between the same
two rows of cells, so those are stretched once and kept.
"""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import unravel
from tvm_vision.ops.rcnn.paste import PasteMasks

from ..schedule import CpuSchedule

_BAND, _STRIP = 32, 128


@CpuSchedule.program(PasteMasks)
def paste_masks(request: PasteMasks, schedule: CpuSchedule) -> te.Tensor:
    count, height, width = request.shape
    with ir.Program("paste_masks") as program:
        pasted, bands = program.array("pasted", request.shape, request.dtype), tirx.ceildiv(height, _BAND)
        for job in schedule.each(count * bands):
            k, band = map(ir.let, unravel(job, (count, bands)))
            top, bottom = band * _BAND, ir.let(tirx.min(band * _BAND + _BAND, height))
            for y in ir.loop(top, bottom):
                for x in ir.loop(width):
                    pasted[k, y, x] = 0
            columns, rows = request.axes(k)
            upper, lower = (ir.local(name, _STRIP, request.wide) for name in ("upper", "lower"))
            for left in ir.loop(*columns.pixels, _STRIP):
                strip, kept = ir.let(tirx.min(columns.pixels.stop - left, _STRIP)), ir.variable(-1)
                for y in ir.loop(tirx.max(rows.pixels.first, top), tirx.min(rows.pixels.stop, bottom)):
                    row = rows.tap(y)
                    with ir.when(row.low + row.high != kept.value):
                        kept.value = row.low + row.high
                        for i in ir.loop(strip):
                            column = columns.tap(left + i)
                            upper[i], lower[i] = (request.across(k, cell, column) for cell in (row.low, row.high))
                    for i in ir.loop(strip):
                        pasted[k, y, left + i] = request.finished(row.mix(upper[i], lower[i]))
    return pasted.tensor
