"""Haar features on CUDA, as a gather from integral images transposed into shared memory.

A block copies the integral images of a chunk of samples to shared memory, with the samples contiguous for each cell.
Each warp then takes features in turn, with its lanes along the samples. Integral images too large for shared memory are
transposed in global memory.
"""

import functools
from collections.abc import Callable, Iterator
from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, select
from tvm_vision.ops.cascade.haar import CORNERS, HaarFeatures
from tvm_vision.schedules.common.haar_terms import Term, Terms, term_groups

from ..primitives.launch import WARP, Block, each, kernel
from ..primitives.memory import store_streaming
from ..primitives.warp import shuffle
from ..schedule import CudaSchedule

_CELL_BITS = 12
"""Enough to index a table that fits shared memory. A term and its factor then take 16 bits."""


@attrs.frozen
class HaarConfig:
    samples: tuple[int, ...] = (4, 2, 1)
    """Choices for how many samples a lane takes. The first that fits shared memory is used."""
    warps: int = 32
    blocks: int = 132
    """The blocks of one wave, before `Device.scaled`. Neighbors take the same features, to keep stores close."""
    alignment: int = 8
    """Each row's chunk starts at a multiple of this many values, so that no two blocks write to one sector."""

    search_space: ClassVar = {
        "samples": ((4, 2, 1), (2, 1)),
        "warps": (16, 24, 32),
        "blocks": (132, 264, 396, 660),
        "alignment": (2, 8, 16),
    }


@CudaSchedule.program(HaarFeatures)
def haar_features(request: HaarFeatures, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(HaarConfig)
    features, samples = request.shape
    config = attrs.evolve(config, blocks=schedule.device.scaled(config.blocks))
    capacities = {per_lane: schedule.shared_bytes // 4 // _pitch(per_lane, config) - 1 for per_lane in config.samples}
    with ir.Program("haar_features") as program:
        values = program.array("values", request.shape, request.dtype)
        spilled = select(request.cells > max(capacities.values()), request.cells, 0)
        transposed = program.array("transposed", (spilled, samples), "uint32")
        terms = Terms(program, request, schedule)
        with ir.when(features > 0, samples > 0), ir.cases() as case:
            for per_lane, capacity in capacities.items():
                with case(request.cells <= capacity):
                    _from_shared_memory(request, terms, values, per_lane, capacity, config)
            with case():
                _from_global_memory(request, terms, values, transposed)
    return values.tensor


def _pitch(per_lane: int, config: HaarConfig) -> int:
    """The values in shared memory for one cell. It is odd, so that transposing has no bank conflicts."""
    return per_lane * WARP + config.alignment - 1


def _blocks_per_chunk(chunks: Expr, wave: int) -> Expr:
    """How many blocks split the features of one chunk of samples.

    Each has to copy the chunk, so this is the fewest that keep nearly all of the GPU busy.
    """
    chunks = ir.host_let(chunks)
    splits = 4 * wave // chunks
    for blocks in (3 * wave, 2 * wave, wave):
        splits = select(blocks % chunks <= blocks // 5, blocks // chunks, splits)
    return ir.host_let(splits)


def _from_shared_memory(
    request: HaarFeatures, terms: Terms, values: ir.Array, per_lane: int, capacity: int, config: HaarConfig
) -> None:
    features, samples = request.shape
    pitch = _pitch(per_lane, config)
    slack = config.alignment - 1
    chunks = tirx.ceildiv(samples + slack, per_lane * WARP)
    splits = tirx.max(tirx.min(_blocks_per_chunk(chunks, config.blocks), features // config.warps), 1)
    with kernel(chunks * splits, config.warps * WARP) as block:
        tile = block.shared("tile", capacity * pitch, "uint32")
        chunks = ir.let(chunks)
        first = ir.let(block.index % chunks * per_lane * WARP - slack)
        _transpose(request, block, tile, first, pitch)
        block.sync()
        per_warp = ir.let(tirx.ceildiv(features, ir.let(splits) * block.warps))
        start = ir.let((block.index // chunks * block.warps + block.warp) * per_warp)
        stop = ir.let(tirx.min(start + per_warp, features))
        totals = ir.local("totals", per_lane, "uint32")
        for feature, read in _prefetched(terms, block, start, stop, pitch):
            index = ir.let(slack - feature * samples % config.alignment + block.lane)
            for i in ir.unroll(per_lane):
                totals[i] = 0
            for group in term_groups(read):
                for i in ir.unroll(per_lane):
                    totals[i] += sum(term.times(tile[term.cell + index + i * WARP]) for term in group)
            for i in ir.unroll(per_lane):
                sample = first + index + i * WARP
                with ir.when(tirx.all(sample >= 0, sample < samples)):
                    store_streaming(values[feature, sample], request.value(totals[i], sample))


def _transpose(request: HaarFeatures, block: Block, tile: ir.Array, first: Expr, pitch: int) -> None:
    """Copies a chunk of samples to the tile. A thread issues many loads before it stores any."""
    loads = -(-pitch // block.warps)
    cells = 4
    entries = ir.local("entries", (cells, loads), "uint32")
    for base in ir.loop(block.lane, request.cells, WARP * cells):
        for k in ir.unroll(cells):
            for i in ir.unroll(loads):
                sample = tirx.min(tirx.max(first + i * block.warps + block.warp, 0), request.shape[1] - 1)
                entries[k, i] = request.entry(sample, tirx.min(base + k * WARP, request.cells - 1))
        for k in ir.unroll(cells):
            for i in ir.unroll(loads):
                cell = base + k * WARP
                sample = i * block.warps + block.warp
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
        index = ir.let(tirx.min(first + block.lane, stop - 1))
        for i in ir.unroll(CORNERS // 2):
            words[i] = packed(index, 2 * i + 1) * (1 << 16) | packed(index, 2 * i) & 0xFFFF
        for lane in ir.loop(tirx.min(stop - first, WARP)):
            pair = functools.cache(lambda i: shuffle(words[i], lane))
            yield ir.let(first + lane), lambda i: unpacked(pair(i // 2) << 16 * (1 - i % 2))


def _from_global_memory(request: HaarFeatures, terms: Terms, values: ir.Array, transposed: ir.Array) -> None:
    features, samples = request.shape
    for task in each(request.cells * samples):
        transposed[task // samples, task % samples] = request.entry(task % samples, task // samples)
    for task in each(features * samples):
        feature, sample = ir.let(task // samples), ir.let(task % samples)
        total = ir.variable(0, "uint32")
        for group in term_groups(lambda i: terms.read(feature, i)):
            total.value += sum(term.times(transposed[term.cell, sample]) for term in group)
        values[feature, sample] = request.value(total.value, sample)
