"""Haar features, with a few reads of shared memory for each value.

A block copies the integral images of a run of samples to shared memory, with the samples of one cell side by side.
Each warp then takes features in turn, with its lanes along the samples. Tables too large for that are transposed in
global memory.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.ops.expr import Expr, cast, clamp, select
from tvm_vision.ops.haar import CORNERS, HaarFeatures

from .. import ir
from ..haar import Term, Terms, runs_of
from .threads import WARP, Block, each, kernel, shuffle

if TYPE_CHECKING:
    from . import CudaSchedule

_CELL_BITS, _FACTOR_BITS = 12, 4
"""Two terms fit a word."""


@attrs.frozen
class HaarConfig:
    samples: tuple[int, ...] = (4, 2, 1)
    """For each lane. The first that fits shared memory is used."""
    warps: int = 32
    blocks: int = 132
    """They get equal shares of the work."""
    alignment: int = 16
    """Each row's run starts at a multiple of this many values, so that no two blocks write parts of one sector."""

    candidates: ClassVar = {
        "samples": ((4, 2, 1), (2, 1)),
        "warps": (16, 24, 32),
        "blocks": (110, 132, 264, 396),
        "alignment": (2, 8, 16),
    }


def haar_features(request: HaarFeatures, schedule: "CudaSchedule") -> te.Tensor:
    config, (features, samples) = schedule.config(HaarConfig), request.shape
    rooms = {each_lane: schedule.shared_bytes // 4 // _pitch(each_lane, config) - 1 for each_lane in config.samples}
    with ir.Program("haar_features") as program:
        values = program.array("values", request.shape, request.dtype)
        spilled = select(request.cells > max(rooms.values()), request.cells, 0)
        transposed = program.array("transposed", (spilled, samples), "uint32")
        terms = Terms(program, request, schedule)
        with ir.when(features > 0, samples > 0), ir.cases() as case:
            for each_lane, room in rooms.items():
                with case(request.cells <= room):
                    _staged(request, terms, values, each_lane, room, config)
            with case():
                _unstaged(request, terms, values, transposed)
    return values.tensor


def _pitch(each_lane: int, config: HaarConfig) -> int:
    """Odd, so that transposing meets no bank twice."""
    return each_lane * WARP + config.alignment - 1


def _staged(
    request: HaarFeatures, terms: Terms, values: ir.Array, each_lane: int, room: int, config: HaarConfig
) -> None:
    """Each warp has a slice of the features. A step is the next feature of every slice, on one run of samples."""
    (features, samples), pitch, slack = request.shape, _pitch(each_lane, config), config.alignment - 1
    length = tirx.ceildiv(features, config.warps)
    steps = ir.host_let(tirx.ceildiv(samples + slack, each_lane * WARP) * length)
    share = ir.host_let(tirx.max(tirx.ceildiv(steps, config.blocks), 1))
    with kernel(tirx.ceildiv(steps, share), config.warps * WARP) as block:
        tile, totals = block.shared("tile", (room, pitch), "uint32"), ir.local("totals", each_lane, "uint32")
        length, start = ir.let(length), ir.let(block.index * share)
        stop = ir.let(tirx.min(start + share, steps))
        for run in ir.loop(start // length, tirx.ceildiv(stop, length)):
            first = ir.let(run * each_lane * WARP - slack)
            block.sync()  # The run before has been read.
            _transpose(request, block, tile, first)
            block.sync()
            begin, end = (block.warp * length + clamp(step - run * length, 0, length) for step in (start, stop))
            for feature, read in _fetched(terms, block, begin, ir.let(tirx.min(end, features))):
                own = ir.let(slack - feature * samples % config.alignment + block.lane)
                for i in ir.unroll(each_lane):
                    totals[i] = 0
                for some in runs_of(read):
                    for i in ir.unroll(each_lane):
                        totals[i] += sum(term.times(tile[term.cell, own + i * WARP]) for term in some)
                for i in ir.unroll(each_lane):
                    sample = first + own + i * WARP
                    with ir.when(tirx.all(sample >= 0, sample < samples)):
                        values[feature, sample] = request.value(totals[i], sample)


def _transpose(request: HaarFeatures, block: Block, tile: ir.Array, first: Expr) -> None:
    pitch = tile.shape[1]
    loads = -(-pitch // block.warps)
    entries = ir.local("entries", loads, "uint32")
    for cell in ir.loop(block.lane, request.cells, WARP):
        for i in ir.unroll(loads):
            sample = tirx.min(tirx.max(first + i * block.warps + block.warp, 0), request.shape[1] - 1)
            entries[i] = request.entry(sample, cell)
        for i in ir.unroll(loads):
            with ir.when(i * block.warps + block.warp < pitch):
                tile[cell, i * block.warps + block.warp] = entries[i]


def _fetched(terms: Terms, block: Block, start: Expr, stop: Expr) -> Iterator[tuple[Expr, Callable[[int], Term]]]:
    """A warp's features, each with a reader of its terms, which takes them in order.

    A load would wait behind the stores, so each lane fetches one feature ahead of time and hands its terms round.
    """
    bits, words = _CELL_BITS + _FACTOR_BITS, ir.local("words", CORNERS // 2, "uint32")
    for first in ir.loop(start, stop, WARP):
        for i in ir.unroll(CORNERS // 2):
            pair = [terms.read(tirx.min(first + block.lane, stop - 1), 2 * i + half) for half in range(2)]
            low, high = (cast((factor & 2**_FACTOR_BITS - 1) << _CELL_BITS | cell, "uint32") for cell, factor in pair)
            words[i] = high << bits | low
        for lane in ir.loop(tirx.min(stop - first, WARP)):
            word = ir.Variable("uint32")

            def read(i: int) -> Term:
                if i % 2 == 0:
                    word.value = shuffle(words[i // 2], lane)
                # Without the `let`, TVM takes it that a cast from an unsigned type is never negative.
                on_top = ir.let(cast(word.value if i % 2 else word.value << bits, "int32"))
                cell = (word.value >> i % 2 * bits) & 2**_CELL_BITS - 1
                return Term(ir.let(cast(cell, "int32")), ir.let(on_top >> 32 - _FACTOR_BITS))

            yield ir.let(first + lane), read


def _unstaged(request: HaarFeatures, terms: Terms, values: ir.Array, transposed: ir.Array) -> None:
    features, samples = request.shape
    for job in each(request.cells * samples):
        transposed[job // samples, job % samples] = request.entry(job % samples, job // samples)
    for job in each(features * samples):
        feature, sample, total = ir.let(job // samples), ir.let(job % samples), ir.variable(0, "uint32")
        for some in runs_of(lambda i: terms.read(feature, i)):
            total.value += sum(term.times(transposed[term.cell, sample]) for term in some)
        values[feature, sample] = request.value(total.value, sample)
