"""The best split of each feature on the CPU: a feature to a thread.

A quick pass finds the greatest `abs(balance)` in each run of ranks, which bounds the splits there. Only the runs that
can hold the best split are then searched. That search has the branches, and reads the feature's values.
"""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, select
from tvm_vision.ops.cascade.stumps import FIELDS, BestSplits, Totals, is_better, magnitude

from ..schedule import CpuSchedule

_RUNS = 32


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
    length = ir.let(tirx.ceildiv(samples, _RUNS))
    starts, bounds = ir.local("starts", _RUNS, "int64"), ir.local("bounds", _RUNS, "int64")
    balance = ir.variable(-totals.signed)
    for run in ir.loop(_RUNS):
        starts[run] = balance.value
        low, high = ir.variable(balance.value), ir.variable(balance.value)
        for rank in ir.loop(run * length, tirx.min((run + 1) * length, samples)):
            balance.value += increments[request.sample(feature, rank)]
            low.value, high.value = tirx.min(low.value, balance.value), tirx.max(high.value, balance.value)
        bounds[run] = tirx.max(high.value, -low.value)

    best_rank, best, run = ir.variable(0), ir.variable(starts[0]), ir.variable(_greatest(bounds))
    with ir.repeat(bounds[run.value] >= magnitude(best.value)):
        balance.value = starts[run.value]
        for rank in ir.loop(run.value * length, tirx.min((run.value + 1) * length, samples)):
            gain = ir.let(magnitude(balance.value) - magnitude(best.value))
            with ir.when(is_better(gain, rank, best_rank.value), request.separates(feature, rank)):
                best_rank.value, best.value = rank, balance.value
            balance.value += increments[request.sample(feature, rank)]
        bounds[run.value] = -1
        run.value = _greatest(bounds)
    return best_rank.value, best.value


def _greatest(bounds: ir.Array) -> Expr:
    index, most = ir.variable(0), ir.variable(bounds[0])
    for i in ir.loop(1, _RUNS):
        index.value = select(bounds[i] > most.value, i, index.value)
        most.value = tirx.max(most.value, bounds[i])
    return index.value
