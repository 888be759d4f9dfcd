"""Haar features on the CPU, as SIMD operations on integral images that are transposed in chunks of samples."""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.ops.cascade.haar import HaarFeatures
from tvm_vision.schedules.common.haar_terms import Terms, term_groups

from ..schedule import CpuSchedule


@attrs.frozen
class HaarConfig:
    samples: int = 128
    features: int = 1024
    """A task computes this many features on one chunk of samples."""

    search_space: ClassVar = {"samples": (64, 128, 256, 512), "features": (256, 1024, 4096)}


@CpuSchedule.program(HaarFeatures)
def haar_features(request: HaarFeatures, schedule: CpuSchedule) -> te.Tensor:
    config = schedule.config(HaarConfig)
    features, samples = request.shape
    chunks = tirx.ceildiv(samples, config.samples)
    feature_chunks = tirx.ceildiv(features, config.features)
    with ir.Program("haar_features") as program:
        values = program.array("values", request.shape, request.dtype)
        transposed = program.array("transposed", (chunks, request.cells, tirx.min(samples, config.samples)), "uint32")
        terms = Terms(program, request, schedule)
        for chunk in ir.parallel(chunks):
            for cell in ir.loop(request.cells):
                for i in ir.loop(tirx.min(samples - chunk * config.samples, config.samples)):
                    transposed[chunk, cell, i] = request.entry(chunk * config.samples + i, cell)
        for task in ir.parallel(feature_chunks * chunks):
            chunk = ir.let(task % chunks)
            start = ir.let(task // chunks * config.features)
            count = ir.let(tirx.min(samples - chunk * config.samples, config.samples))
            totals = ir.local("totals", config.samples, "uint32")
            for feature in ir.loop(start, tirx.min(start + config.features, features)):
                for i in ir.loop(config.samples):
                    totals[i] = 0
                for group in term_groups(lambda i: terms.read(feature, i)):
                    for i in ir.loop(count):
                        totals[i] += sum(term.times(transposed[chunk, term.cell, i]) for term in group)
                for i in ir.loop(count):
                    values[feature, chunk * config.samples + i] = request.value(totals[i], chunk * config.samples + i)
    return values.tensor
