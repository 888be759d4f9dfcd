"""The best split of each feature on the CPU, by branch and bound, with a feature for each thread.

A branch-free pass finds the largest absolute edge in each chunk of ranks, which bounds the splits there. Only the
chunks that can hold the best split are then searched, and only that search reads the feature's values.
"""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, select
from tvm_vision.ops.cascade.stumps import FIELDS, BestSplits, Totals, is_better, magnitude

from ..schedule import CpuSchedule

_CHUNKS = 32


@CpuSchedule.program(BestSplits)
def best_splits(request: BestSplits, schedule: CpuSchedule) -> Results:
    features, samples = request.order.shape
    with ir.Program("best_splits") as program:
        results = {name: program.array(name, (features,), dtype) for name, dtype in FIELDS.items()}
        increments = program.array("increments", (samples,), "int64")
        totals = request.totals(increments)
        for feature in ir.parallel(features):
            rank, best = _search(request, feature, increments, totals)
            for name, value in request.describe(feature, rank, best, totals).items():
                results[name][feature] = value
    return {name: array.tensor for name, array in results.items()}


def _search(request: BestSplits, feature: Expr, increments: ir.Array, totals: Totals) -> tuple[Expr, Expr]:
    """The rank and the balance of the best split."""
    samples = increments.shape[0]
    length = ir.let(tirx.ceildiv(samples, _CHUNKS))
    starts = ir.local("starts", _CHUNKS, "int64")
    bounds = ir.local("bounds", _CHUNKS, "int64")
    edge = ir.variable(-totals.signed)
    for chunk in ir.loop(_CHUNKS):
        starts[chunk] = edge.value
        low, high = ir.variable(edge.value), ir.variable(edge.value)
        for rank in ir.loop(chunk * length, tirx.min((chunk + 1) * length, samples)):
            edge.value += increments[request.sample(feature, rank)]
            low.value, high.value = tirx.min(low.value, edge.value), tirx.max(high.value, edge.value)
        bounds[chunk] = tirx.max(high.value, -low.value)

    best_rank, best = ir.variable(0), ir.variable(starts[0])
    chunk = ir.variable(_argmax(bounds))
    with ir.repeat(bounds[chunk.value] >= magnitude(best.value)):
        edge.value = starts[chunk.value]
        for rank in ir.loop(chunk.value * length, tirx.min((chunk.value + 1) * length, samples)):
            gain = ir.let(magnitude(edge.value) - magnitude(best.value))
            with ir.when(is_better(gain, rank, best_rank.value), request.separates(feature, rank)):
                best_rank.value, best.value = rank, edge.value
            edge.value += increments[request.sample(feature, rank)]
        bounds[chunk.value] = -1
        chunk.value = _argmax(bounds)
    return best_rank.value, best.value


def _argmax(bounds: ir.Array) -> Expr:
    index = ir.variable(0)
    maximum = ir.variable(bounds[0])
    for i in ir.loop(1, _CHUNKS):
        index.value = select(bounds[i] > maximum.value, i, index.value)
        maximum.value = tirx.max(maximum.value, bounds[i])
    return index.value
