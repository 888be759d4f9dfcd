"""The region layer in one launch, reading and writing each value once.

A warp decodes eight boxes, with its lanes along the channels, so that the rows are written in order. In NCHW a box's
channels lie far apart, so the block first copies its boxes to shared memory, with the lanes along the cells.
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


@attrs.frozen
class RegionConfig:
    boxes: int = 8
    """How many boxes a warp decodes. At most 8, because a lane decodes one of a box's four coordinates."""
    softmax_boxes: int = 2
    warps: int = 4
    staged_channels: int = 96
    """NCHW boxes with more channels use a larger tile, or are read from global memory if that is too small too."""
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
    boxes, channels = config.softmax_boxes if request.is_softmax else config.boxes, request.shape[2]
    with ir.Program("region") as program:
        rows = program.array("rows", request.shape, dtype_of(request.x))
        with ir.cases() as case:
            if request.layout == "NCHW":
                for room in (config.staged_channels, 47_000 // WARP // (bits_of(request.dtype) // 8)):
                    with case(channels <= room):
                        _transposing(request, rows, boxes, room)
            elif not request.is_softmax:
                with case(channels <= config.flat_threads * config.flat_items):
                    _flat(request, rows, config)
            with case():
                _direct(request, rows, boxes, config.warps)
    return rows.tensor


def _flat(request: Region, rows: ir.Array, config: RegionConfig) -> None:
    """In NHWC the input has the order of the rows, so a block takes some whole rows as one stretch of memory."""
    (batch, length, channels), anchors = request.shape, request.anchors.shape[0]
    threads, items = config.flat_threads, config.flat_items
    taken = tirx.min(threads * items // tirx.max(channels, 1), threads // 4)
    with kernel(tirx.ceildiv(batch * length, taken), threads) as block:
        decoded = block.shared("decoded", (threads // 4, FIRST_CLASS), request.dtype)
        channels, first = ir.let(channels), ir.let(block.index * taken)
        count = ir.let(tirx.min(batch * length - first, taken))
        start, size = ir.let(first * channels), ir.let(count * channels)

        def read(offset: Expr) -> Expr:
            return request.logit(0, 0, 0, start + offset)

        logits = ir.local("logits", items, request.dtype)
        for i in ir.unroll(items):
            logits[i] = read(tirx.min(i * threads + block.thread, size - 1))
        box, corner = block.thread // 4, block.thread % 4
        with ir.when(box < count):
            logit, objectness = (ir.let(read(box * channels + k)) for k in (corner, OBJECTNESS))
            cell, anchor = ir.let((first + box) // anchors % request.cells), ir.let((first + box) % anchors)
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
    anchors, runs = request.anchors.shape[0], tirx.ceildiv(request.cells, boxes)
    with kernel(tirx.ceildiv(batch * runs * anchors, warps), warps * WARP) as block:
        job = block.index * warps + block.warp
        with ir.when(job < batch * runs * anchors):
            b, anchor = ir.let(job // anchors // runs), ir.let(job % anchors)
            first = ir.let(job // anchors % runs * boxes)

            def read(box: Expr, channel: Expr) -> Expr:
                return request.logit(b, tirx.min(first + box, request.cells - 1), anchor, channel)

            _decode(request, block, rows, (b, first, anchor), boxes, read)


def _transposing(request: Region, rows: ir.Array, boxes: int, room: int) -> None:
    batch, _, channels = request.shape
    anchors, runs, in_flight = request.anchors.shape[0], tirx.ceildiv(request.cells, WARP), 8
    with kernel(batch * runs * anchors, WARP // boxes * WARP) as block:
        tile = block.shared("tile", (room, WARP + 1), request.dtype)
        b, anchor = ir.let(block.index // anchors // runs), ir.let(block.index % anchors)
        first = ir.let(block.index // anchors % runs * WARP)
        cell, logits = tirx.min(first + block.lane, request.cells - 1), ir.local("logits", in_flight, request.dtype)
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
    (b, first, anchor), channels = origin, request.shape[2]

    def write(box: Expr, channel: Expr, value: Expr) -> None:
        with ir.when(first + box < request.cells):
            rows[b, (first + box) * request.anchors.shape[0] + anchor, channel] = value

    box, channel = block.lane // 4 % boxes, block.lane % 4
    logit, own_objectness = ir.let(read(box, channel)), ir.let(tirx.sigmoid(read(box, OBJECTNESS)))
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
