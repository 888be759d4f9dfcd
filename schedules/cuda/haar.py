"""Haar features, at the speed of writing them.

A block copies the integral images of a run of samples to shared memory, with the samples of one cell side by side.
Each warp then takes features in turn, with its lanes along the samples. Tables too large for that are transposed in
global memory.
"""

from typing import TYPE_CHECKING, ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.ops.expr import select
from tvm_vision.ops.haar import HaarFeatures

from .. import ir
from ..haar import Terms
from .threads import WARP, each, kernel

if TYPE_CHECKING:
    from . import CudaSchedule


@attrs.frozen
class HaarConfig:
    samples: tuple[int, ...] = (4, 2, 1)
    """For each lane. The first that fits shared memory is used."""
    warps: int = 32
    blocks: int = 396
    alignment: int = 8
    """Each row's run starts at a multiple of this many values, so that no two blocks write parts of one sector."""

    candidates: ClassVar = {
        "samples": ((4, 2, 1), (2, 1)),
        "warps": (16, 24, 32),
        "blocks": (132, 264, 396, 660),
        "alignment": (2, 8, 16, 32),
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
    (features, samples), pitch, slack = request.shape, _pitch(each_lane, config), config.alignment - 1
    runs = tirx.ceildiv(samples + slack, each_lane * WARP)
    groups = tirx.max(tirx.min(config.blocks // runs, features // config.warps), 1)
    with kernel(runs * groups, config.warps * WARP) as block:
        tile = block.shared("tile", (room, pitch), "uint32")
        runs, groups = ir.let(runs), ir.let(groups)
        first, group = ir.let(block.index % runs * each_lane * WARP - slack), ir.let(block.index // runs)
        loads = -(-pitch // block.warps)
        entries = ir.local("entries", loads, "uint32")
        for cell in ir.loop(block.lane, request.cells, WARP):
            for i in ir.unroll(loads):
                sample = tirx.min(tirx.max(first + i * block.warps + block.warp, 0), samples - 1)
                entries[i] = request.entry(sample, cell)
            for i in ir.unroll(loads):
                with ir.when(i * block.warps + block.warp < pitch):
                    tile[cell, i * block.warps + block.warp] = entries[i]
        block.sync()
        totals = ir.local("totals", each_lane, "uint32")
        for feature in ir.loop(group * block.warps + block.warp, features, groups * block.warps):
            own = ir.let(slack - feature * samples % config.alignment + block.lane)
            for i in ir.unroll(each_lane):
                totals[i] = 0
            for some in terms.of(feature):
                for i in ir.unroll(each_lane):
                    totals[i] += sum(factor * tile[cell, own + i * WARP] for cell, factor in some)
            for i in ir.unroll(each_lane):
                sample = ir.let(first + own + i * WARP)
                with ir.when(tirx.all(sample >= 0, sample < samples)):
                    values[feature, sample] = request.value(totals[i], sample)


def _unstaged(request: HaarFeatures, terms: Terms, values: ir.Array, transposed: ir.Array) -> None:
    features, samples = request.shape
    for job in each(request.cells * samples):
        transposed[job // samples, job % samples] = request.entry(job % samples, job // samples)
    for job in each(features * samples):
        feature, sample, total = ir.let(job // samples), ir.let(job % samples), ir.variable(0, "uint32")
        for some in terms.of(feature):
            total.value += sum(factor * transposed[cell, sample] for cell, factor in some)
        values[feature, sample] = request.value(total.value, sample)
