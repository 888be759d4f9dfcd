"""A pyramid on the CPU. A job is a band of rows of one level, which share the taps of their columns."""

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.ops.images.pyramid import Pyramid, Tap

from ..schedule import CpuSchedule


@attrs.frozen
class PyramidConfig:
    bands: int = 16
    """How many bands each level is cut into."""
    columns: int = 240
    """How many taps are kept at a time."""


@CpuSchedule.program(Pyramid)
def pyramid(request: Pyramid, schedule: CpuSchedule) -> te.Tensor:
    config, levels = schedule.config(PyramidConfig), request.jobs
    with ir.Program("pyramid") as program:
        atlas = program.array("atlas", request.shape, request.dtype)
        for job in ir.parallel(config.bands * levels):
            image, level = request.job(ir.let(job % levels))
            band = ir.let(tirx.ceildiv(level.bottom - level.top, config.bands))
            top = ir.let(level.top + job // levels * band)
            taps = [ir.local(name, config.columns, "int32") for name in Tap._fields]
            for left in ir.loop(level.left, level.right, config.columns):
                count = ir.let(tirx.min(level.right - left, config.columns))
                for i in ir.loop(count):
                    for kept, part in zip(taps, request.column_tap(level, left + i, ir.let), strict=True):
                        kept[i] = part
                for y in ir.loop(top, tirx.min(top + band, level.bottom)):
                    row = request.row_tap(level, y, ir.let)
                    for i in ir.loop(count):
                        column = Tap(*(ir.let(kept[i]) for kept in taps))
                        for channel, value in enumerate(request.pixel(row, column, request.reader(image))):
                            atlas[*image, y, left + i, channel] = value
    return atlas.tensor
