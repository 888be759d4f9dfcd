"""Mask pasting by direct bilinear interpolation, in one launch and with no scratch memory.

Nearly all of the result is zeros, so a block clears a band of one mask's rows at the speed of a memset. Where the band
meets the box, each thread then goes down a column and overwrites the zeros, which are still in the cache.
"""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.ops.images.sampling import Span
from tvm_vision.ops.rcnn.paste import PasteMasks

from ..primitives.launch import kernel
from ..primitives.memory import clear
from ..schedule import CudaSchedule


@attrs.frozen
class PasteConfig:
    threads: int = 256
    rows_per_block: int = 8
    """The rows of a block."""

    search_space: ClassVar = {"threads": (128, 256, 512), "rows_per_block": (4, 8, 16, 32)}


@CudaSchedule.program(PasteMasks)
def paste_masks(request: PasteMasks, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(PasteConfig)
    count, height, width = request.shape
    with ir.Program("paste_masks") as program:
        pasted = program.array("pasted", request.shape, request.dtype)
        bands = ir.host_let(tirx.ceildiv(height, config.rows_per_block))
        with kernel(count * bands, config.threads, resident=1024 // config.threads) as block:
            k, top = ir.let(block.index // bands), ir.let(block.index % bands * config.rows_per_block)
            bottom = ir.let(tirx.min(top + config.rows_per_block, height))
            clear(block, pasted[k, top, 0], ir.let((bottom - top) * width))
            columns, rows = request.axes(k)
            box_rows = Span(ir.let(tirx.max(rows.pixels.first, top)), ir.let(tirx.min(rows.pixels.stop, bottom)))
            with ir.when(box_rows.size > 0):
                block.sync()  # Other threads have cleared these pixels.
                for x in block.strided(*columns.pixels):
                    column = columns.tap(x)
                    for y in ir.loop(*box_rows):
                        pasted[k, y, x] = request.pixel(k, rows.tap(y), column)
    return pasted.tensor
