"""Haar features on the CPU. The tables are transposed in runs of samples, so that each term is a vector operation."""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.ops.cascade.haar import HaarFeatures
from tvm_vision.schedules.common.haar_terms import Terms, runs_of

from ..schedule import CpuSchedule


@attrs.frozen
class HaarConfig:
    samples: int = 128
    features: int = 1024
    """A job is this many features on one run of samples."""

    search_space: ClassVar = {"samples": (64, 128, 256, 512), "features": (256, 1024, 4096)}


@CpuSchedule.program(HaarFeatures)
def haar_features(request: HaarFeatures, schedule: CpuSchedule) -> te.Tensor:
    config, (features, samples) = schedule.config(HaarConfig), request.shape
    runs, feature_runs = tirx.ceildiv(samples, config.samples), tirx.ceildiv(features, config.features)
    with ir.Program("haar_features") as program:
        values = program.array("values", request.shape, request.dtype)
        transposed = program.array("transposed", (runs, request.cells, tirx.min(samples, config.samples)), "uint32")
        terms = Terms(program, request, schedule)
        for run in ir.parallel(runs):
            for cell in ir.loop(request.cells):
                for i in ir.loop(tirx.min(samples - run * config.samples, config.samples)):
                    transposed[run, cell, i] = request.entry(run * config.samples + i, cell)
        for job in ir.parallel(feature_runs * runs):
            run, start = ir.let(job % runs), ir.let(job // runs * config.features)
            count = ir.let(tirx.min(samples - run * config.samples, config.samples))
            totals = ir.local("totals", config.samples, "uint32")
            for feature in ir.loop(start, tirx.min(start + config.features, features)):
                for i in ir.loop(config.samples):
                    totals[i] = 0
                for some in runs_of(lambda i: terms.read(feature, i)):
                    for i in ir.loop(count):
                        totals[i] += sum(term.times(transposed[run, term.cell, i]) for term in some)
                for i in ir.loop(count):
                    values[feature, run * config.samples + i] = request.value(totals[i], run * config.samples + i)
    return values.tensor
