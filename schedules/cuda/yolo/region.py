"""The region layer as one fused elementwise kernel, which reads and writes each value once.

A warp decodes eight boxes, with its lanes along the channels, so that the stores coalesce. In NCHW a box's channels are
far apart, so the block first transposes its boxes through shared memory, with the lanes along the cells.
"""

import operator
from collections.abc import Callable
from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select
from tvm_vision.ops.sort.keys import last_key
from tvm_vision.ops.yolo.region import FIRST_CLASS, OBJECTNESS, Region, softmax

from ..primitives.launch import WARP, Block, kernel
from ..primitives.warp import shuffle, warp_reduce
from ..schedule import CudaSchedule

_LARGE_TILE_BYTES = 47_000
"""With its padding, within CUDA's default of 48 KiB for a block. Still larger boxes are read from global memory."""


@attrs.frozen
class RegionConfig:
    boxes: int = 8
    """How many boxes a warp decodes. At most 8, because a lane decodes one of a box's four coordinates."""
    softmax_boxes: int = 2
    warps: int = 4
    small_tile_channels: int = 96
    """The capacity of the small NCHW tile, which holds COCO's 85 channels. Larger boxes use one of nearly 48 KiB."""
    flat_threads: int = 256
    flat_items: int = 8
    """How many values each thread of `_flat` takes."""

    search_space: ClassVar = {
        "flat_items": (4, 8, 12, 16),
        "flat_threads": (128, 256, 512),
        "boxes": (4, 8),
        "softmax_boxes": (1, 2, 4),
    }


@CudaSchedule.program(Region)
def region(request: Region, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(RegionConfig)
    boxes = config.softmax_boxes if request.is_softmax else config.boxes
    channels = request.shape[2]
    with ir.Program("region") as program:
        rows = program.array("rows", request.shape, dtype_of(request.x))
        with ir.cases() as case:
            if request.layout == "NCHW":
                for capacity in (
                    config.small_tile_channels,
                    _LARGE_TILE_BYTES // WARP // (bits_of(request.dtype) // 8),
                ):
                    with case(channels <= capacity):
                        _transposing(request, rows, boxes, capacity)
            elif not request.is_softmax:
                with case(channels <= config.flat_threads * config.flat_items):
                    _flat(request, rows, config)
            with case():
                _direct(request, rows, boxes, config.warps)
    return rows.tensor


def _flat(request: Region, rows: ir.Array, config: RegionConfig) -> None:
    """In NHWC the input is in the output's order, so a block takes several whole rows as one contiguous range."""
    batch, length, channels = request.shape
    anchors = request.anchors.shape[0]
    threads = config.flat_threads
    items = config.flat_items
    rows_per_block = tirx.min(threads * items // tirx.max(channels, 1), threads // 4)
    with kernel(tirx.ceildiv(batch * length, rows_per_block), threads) as block:
        decoded = block.shared("decoded", (threads // 4, FIRST_CLASS), request.dtype)
        channels = ir.let(channels)
        first = ir.let(block.index * rows_per_block)
        count = ir.let(tirx.min(batch * length - first, rows_per_block))
        start = ir.let(first * channels)
        size = ir.let(count * channels)

        def read(offset: Expr) -> Expr:
            return request.logit(0, 0, 0, start + offset)

        logits = ir.local("logits", items, request.dtype)
        for i in ir.unroll(items):
            logits[i] = read(tirx.min(i * threads + block.thread, size - 1))
        box, corner = block.thread // 4, block.thread % 4
        with ir.when(box < count):
            logit, objectness = (ir.let(read(box * channels + k)) for k in (corner, OBJECTNESS))
            cell = ir.let((first + box) // anchors % request.cells)
            anchor = ir.let((first + box) % anchors)
            decoded[box, corner] = request.coordinate(logit, cell, anchor, corner)
            with ir.when(corner == 0):
                decoded[box, OBJECTNESS] = tirx.sigmoid(objectness)
        block.sync()
        # A multiplication stands in for the division, and is exact for offsets within a block.
        inverse = ir.let(last_key("uint32") // cast(channels, "uint32") + cast(1, "uint32"))
        for i in ir.unroll(items):
            offset = ir.let(tirx.min(i * threads + block.thread, size - 1))
            box = ir.let(cast(cast(cast(offset, "uint32"), "uint64") * cast(inverse, "uint64") >> 32, "int32"))
            channel = ir.let(offset - box * channels)
            ready = ir.let(decoded[box, tirx.min(channel, OBJECTNESS)])
            score = ir.let(request.class_score(ready, ir.let(tirx.sigmoid(logits[i]))))
            logits[i] = select(channel < FIRST_CLASS, ready, score)
        for i in ir.unroll(items):
            with ir.when(i * threads + block.thread < size):
                rows[0, 0, start + i * threads + block.thread] = logits[i]


def _direct(request: Region, rows: ir.Array, boxes: int, warps: int) -> None:
    batch = request.shape[0]
    anchors = request.anchors.shape[0]
    chunks = tirx.ceildiv(request.cells, boxes)
    with kernel(tirx.ceildiv(batch * chunks * anchors, warps), warps * WARP) as block:
        task = block.index * warps + block.warp
        with ir.when(task < batch * chunks * anchors):
            b, anchor = ir.let(task // anchors // chunks), ir.let(task % anchors)
            first = ir.let(task // anchors % chunks * boxes)

            def read(box: Expr, channel: Expr) -> Expr:
                return request.logit(b, tirx.min(first + box, request.cells - 1), anchor, channel)

            _decode(request, block, rows, (b, first, anchor), boxes, read)


def _transposing(request: Region, rows: ir.Array, boxes: int, capacity: int) -> None:
    batch, _, channels = request.shape
    anchors = request.anchors.shape[0]
    chunks = tirx.ceildiv(request.cells, WARP)
    in_flight = 8
    with kernel(batch * chunks * anchors, WARP // boxes * WARP) as block:
        tile = block.shared("tile", (capacity, WARP + 1), request.dtype)
        b, anchor = ir.let(block.index // anchors // chunks), ir.let(block.index % anchors)
        first = ir.let(block.index // anchors % chunks * WARP)
        cell = tirx.min(first + block.lane, request.cells - 1)
        logits = ir.local("logits", in_flight, request.dtype)
        for base in ir.loop(block.warp, channels, block.warps * in_flight):
            for i in ir.unroll(in_flight):
                logits[i] = request.logit(b, cell, anchor, tirx.min(base + i * block.warps, channels - 1))
            for i in ir.unroll(in_flight):
                with ir.when(base + i * block.warps < channels):
                    tile[base + i * block.warps, block.lane] = logits[i]
        block.sync()
        own = block.warp * boxes
        _decode(request, block, rows, (b, first + own, anchor), boxes, lambda box, channel: tile[channel, own + box])


def _decode(
    request: Region,
    block: Block,
    rows: ir.Array,
    origin: tuple[Expr, Expr, Expr],
    boxes: int,
    read: Callable[[Expr, Expr], Expr],
) -> None:
    """Decodes a warp's boxes: consecutive cells from `origin` (image, cell, anchor). `read` gives a logit."""
    b, first, anchor = origin
    channels = request.shape[2]

    def write(box: Expr, channel: Expr, value: Expr) -> None:
        with ir.when(first + box < request.cells):
            rows[b, (first + box) * request.anchors.shape[0] + anchor, channel] = value

    box, channel = block.lane // 4 % boxes, block.lane % 4
    logit = ir.let(read(box, channel))
    own_objectness = ir.let(tirx.sigmoid(read(box, OBJECTNESS)))
    with ir.when(block.lane < 4 * boxes):
        write(box, channel, request.coordinate(logit, first + box, anchor, channel))
    objectness = [shuffle(own_objectness, 4 * i) for i in range(boxes)]
    terms = _softmax_terms(request, block, boxes, read) if request.is_softmax else None
    for channel in ir.loop(OBJECTNESS + block.lane, channels, WARP):
        for i, logit in enumerate([ir.let(read(i, channel)) for i in range(boxes)]):
            probability = softmax(logit, *terms[i]) if terms else tirx.sigmoid(logit)
            score = ir.let(request.class_score(objectness[i], probability))
            write(i, channel, select(channel == OBJECTNESS, objectness[i], score))


def _softmax_terms(
    request: Region, block: Block, boxes: int, read: Callable[[Expr, Expr], Expr]
) -> list[tuple[Expr, Expr]]:
    def reduce(start: float, combine: Callable[[Expr, Expr], Expr], term: Callable[[int, Expr], Expr]) -> list[Expr]:
        parts = [ir.variable(cast(start, request.dtype)) for _ in range(boxes)]
        for channel in ir.loop(FIRST_CLASS + block.lane, request.shape[2], WARP):
            for i, part in enumerate(parts):
                part.value = combine(part.value, term(i, read(i, channel)))
        return [warp_reduce(part.value, combine) for part in parts]

    peaks = reduce(float("-inf"), tirx.max, lambda _, logit: logit)
    totals = reduce(0, operator.add, lambda i, logit: tirx.exp(logit - peaks[i]))
    return list(zip(peaks, totals, strict=True))
