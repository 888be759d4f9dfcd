"""A bilinear image pyramid on the CPU. A task is a band of rows of one level, which share their column taps."""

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
    """How many columns' interpolation taps are cached at a time."""


@CpuSchedule.program(Pyramid)
def pyramid(request: Pyramid, schedule: CpuSchedule) -> te.Tensor:
    config = schedule.config(PyramidConfig)
    levels = request.tasks
    with ir.Program("pyramid") as program:
        atlas = program.array("atlas", request.shape, request.dtype)
        for task in ir.parallel(config.bands * levels):
            image, level = request.task(ir.let(task % levels))
            band = ir.let(tirx.ceildiv(level.bottom - level.top, config.bands))
            top = ir.let(level.top + task // levels * band)
            taps = [ir.local(name, config.columns, "int32") for name in Tap._fields]
            for left in ir.loop(level.left, level.right, config.columns):
                count = ir.let(tirx.min(level.right - left, config.columns))
                for i in ir.loop(count):
                    for cached, part in zip(taps, request.column_tap(level, left + i, ir.let), strict=True):
                        cached[i] = part
                for y in ir.loop(top, tirx.min(top + band, level.bottom)):
                    row = request.row_tap(level, y, ir.let)
                    for i in ir.loop(count):
                        column = Tap(*(ir.let(cached[i]) for cached in taps))
                        for channel, value in enumerate(request.pixel(row, column, request.reader(image))):
                            atlas[*image, y, left + i, channel] = value
    return atlas.tensor
