"""Haar features, with a few reads of shared memory for each value.

A block copies the integral images of a run of samples to shared memory, with the samples of one cell side by side.
Each warp then takes features in turn, with its lanes along the samples. Tables too large for that are transposed in
global memory.
"""

import functools
from collections.abc import Callable, Iterator
from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, select
from tvm_vision.ops.cascade.haar import CORNERS, HaarFeatures
from tvm_vision.schedules.common.haar_terms import Term, Terms, runs_of

from ..primitives.launch import WARP, Block, each, kernel
from ..primitives.memory import stream_out
from ..primitives.warp import shuffle
from ..schedule import CudaSchedule

_CELL_BITS = 12
"""Enough for a table that fits shared memory. With its factor, a term then takes half a word."""


@attrs.frozen
class HaarConfig:
    samples: tuple[int, ...] = (4, 2, 1)
    """Choices for how many samples a lane takes. The first that fits shared memory is used."""
    warps: int = 32
    blocks: int = 132
    """The blocks of one wave, before `Device.scaled`. Neighbours take the same features, to keep stores close."""
    alignment: int = 8
    """Each row's run starts at a multiple of this many values, so that no two blocks write parts of one sector."""

    search_space: ClassVar = {
        "samples": ((4, 2, 1), (2, 1)),
        "warps": (16, 24, 32),
        "blocks": (132, 264, 396, 660),
        "alignment": (2, 8, 16),
    }


@CudaSchedule.program(HaarFeatures)
def haar_features(request: HaarFeatures, schedule: CudaSchedule) -> te.Tensor:
    config, (features, samples) = schedule.config(HaarConfig), request.shape
    config = attrs.evolve(config, blocks=schedule.device.scaled(config.blocks))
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
    """The values in shared memory for one cell. It is odd, so that transposing has no bank conflicts."""
    return each_lane * WARP + config.alignment - 1


def _sharers(runs: Expr, wave: int) -> Expr:
    """How many blocks share the features for one run of samples.

    Each has to copy the run, so this is the fewest that keep nearly all of the GPU busy.
    """
    runs = ir.host_let(runs)
    sharers = 4 * wave // runs
    for blocks in (3 * wave, 2 * wave, wave):
        sharers = select(blocks % runs <= blocks // 5, blocks // runs, sharers)
    return ir.host_let(sharers)


def _staged(
    request: HaarFeatures, terms: Terms, values: ir.Array, each_lane: int, room: int, config: HaarConfig
) -> None:
    (features, samples), pitch, slack = request.shape, _pitch(each_lane, config), config.alignment - 1
    runs = tirx.ceildiv(samples + slack, each_lane * WARP)
    sharers = tirx.max(tirx.min(_sharers(runs, config.blocks), features // config.warps), 1)
    with kernel(runs * sharers, config.warps * WARP) as block:
        tile, runs = block.shared("tile", room * pitch, "uint32"), ir.let(runs)
        first = ir.let(block.index % runs * each_lane * WARP - slack)
        _transpose(request, block, tile, first, pitch)
        block.sync()
        share = ir.let(tirx.ceildiv(features, ir.let(sharers) * block.warps))
        start = ir.let((block.index // runs * block.warps + block.warp) * share)
        stop, totals = ir.let(tirx.min(start + share, features)), ir.local("totals", each_lane, "uint32")
        for feature, read in _prefetched(terms, block, start, stop, pitch):
            own = ir.let(slack - feature * samples % config.alignment + block.lane)
            for i in ir.unroll(each_lane):
                totals[i] = 0
            for some in runs_of(read):
                for i in ir.unroll(each_lane):
                    totals[i] += sum(term.times(tile[term.cell + own + i * WARP]) for term in some)
            for i in ir.unroll(each_lane):
                sample = first + own + i * WARP
                with ir.when(tirx.all(sample >= 0, sample < samples)):
                    stream_out(values[feature, sample], request.value(totals[i], sample))


def _transpose(request: HaarFeatures, block: Block, tile: ir.Array, first: Expr, pitch: int) -> None:
    """Copies a run of samples to the tile. A thread issues many loads before it stores any."""
    loads, cells = -(-pitch // block.warps), 4
    entries = ir.local("entries", (cells, loads), "uint32")
    for base in ir.loop(block.lane, request.cells, WARP * cells):
        for k in ir.unroll(cells):
            for i in ir.unroll(loads):
                sample = tirx.min(tirx.max(first + i * block.warps + block.warp, 0), request.shape[1] - 1)
                entries[k, i] = request.entry(sample, tirx.min(base + k * WARP, request.cells - 1))
        for k in ir.unroll(cells):
            for i in ir.unroll(loads):
                cell, sample = base + k * WARP, i * block.warps + block.warp
                with ir.when(tirx.all(cell < request.cells, sample < pitch)):
                    tile[cell * pitch + sample] = entries[k, i]


def _prefetched(
    terms: Terms, block: Block, start: Expr, stop: Expr, pitch: int
) -> Iterator[tuple[Expr, Callable[[int], Term]]]:
    """A warp's features, with their cells multiplied by `pitch`.

    A load would queue behind the stores, so each lane loads one feature ahead of time and passes it by shuffles.
    """
    words = ir.local("words", CORNERS // 2, "int32")

    def packed(feature: Expr, i: Expr) -> Expr:
        term = terms.read(feature, i)
        return term.factor * (1 << _CELL_BITS) | term.cell

    def unpacked(word: Expr) -> Term:
        """The term in the high half of a word."""
        return Term(ir.let((word >> 16 & (1 << _CELL_BITS) - 1) * pitch), ir.let(word >> 16 + _CELL_BITS))

    for first in ir.loop(start, stop, WARP):
        own = ir.let(tirx.min(first + block.lane, stop - 1))
        for i in ir.unroll(CORNERS // 2):
            words[i] = packed(own, 2 * i + 1) * (1 << 16) | packed(own, 2 * i) & 0xFFFF
        for lane in ir.loop(tirx.min(stop - first, WARP)):
            pair = functools.cache(lambda i: shuffle(words[i], lane))
            yield ir.let(first + lane), lambda i: unpacked(pair(i // 2) << 16 * (1 - i % 2))


def _unstaged(request: HaarFeatures, terms: Terms, values: ir.Array, transposed: ir.Array) -> None:
    features, samples = request.shape
    for job in each(request.cells * samples):
        transposed[job // samples, job % samples] = request.entry(job % samples, job // samples)
    for job in each(features * samples):
        feature, sample, total = ir.let(job // samples), ir.let(job % samples), ir.variable(0, "uint32")
        for some in runs_of(lambda i: terms.read(feature, i)):
            total.value += sum(term.times(transposed[term.cell, sample]) for term in some)
        values[feature, sample] = request.value(total.value, sample)
