"""Each box's best class on the CPU. A job takes a run of boxes a class at a time, in loops that LLVM vectorises."""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import bits_of, select
from tvm_vision.ops.nms.labels import BestClass, if_wanted, no_score
from tvm_vision.ops.sort.keys import last_key, score_key

from ..schedule import CpuSchedule

_RUN = 96


@CpuSchedule.program(BestClass)
def best_class(request: BestClass, schedule: CpuSchedule) -> tuple[te.Tensor, te.Tensor]:
    if request.ceiling is not None:  # Then few boxes are read at all.
        return request.compute(schedule)
    (batch, n, classes), runs = request.scores.shape, tirx.ceildiv(request.scores.shape[1], _RUN)
    with ir.Program("best_class") as program:
        best, labels = request.arrays(program)
        for job in ir.parallel(batch * runs):
            b, first = ir.let(job // runs), ir.let(job % runs * _RUN)
            count, keys = ir.let(tirx.min(n - first, _RUN)), ir.local("keys", _RUN, f"uint{bits_of(best.dtype)}")
            chosen = ir.local("chosen", _RUN, "int32")
            for i in ir.loop(count):
                keys[i], chosen[i] = last_key(keys.dtype), -1
            for c in ir.loop(classes):
                for i in ir.loop(count):
                    key, earlier = ir.let(score_key(ir.let(request.scores[b, first + i, c]))), ir.let(chosen[i])
                    keys[i], chosen[i] = tirx.min(key, keys[i]), ir.let(select(key < keys[i], c, earlier))
            for i in ir.loop(count):
                score = tirx.if_then_else(chosen[i] < 0, no_score(best.dtype), request.scores[b, first + i, chosen[i]])
                best[b, first + i] = if_wanted(ir.let(score), chosen[i], request.wanted)
                labels[b, first + i] = tirx.max(chosen[i], 0)
    return best.tensor, labels.tensor
