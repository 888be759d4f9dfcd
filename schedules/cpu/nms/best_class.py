"""The argmax over classes on the CPU. A task takes a chunk of boxes, class by class, in loops that LLVM vectorizes."""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import bits_of, select
from tvm_vision.ops.nms.labels import BestClass, mask_unless_listed, no_score
from tvm_vision.ops.sort.keys import last_key, score_key

from ..schedule import CpuSchedule

_CHUNK = 96


@CpuSchedule.program(BestClass)
def best_class(request: BestClass, schedule: CpuSchedule) -> tuple[te.Tensor, te.Tensor]:
    if request.score_bound is not None:  # Then few boxes are read at all.
        return request.compute(schedule)
    batch, n, classes = request.scores.shape
    chunks = tirx.ceildiv(request.scores.shape[1], _CHUNK)
    with ir.Program("best_class") as program:
        best, labels = request.arrays(program)
        for task in ir.parallel(batch * chunks):
            b, first = ir.let(task // chunks), ir.let(task % chunks * _CHUNK)
            count = ir.let(tirx.min(n - first, _CHUNK))
            keys = ir.local("keys", _CHUNK, f"uint{bits_of(best.dtype)}")
            chosen = ir.local("chosen", _CHUNK, "int32")
            for i in ir.loop(count):
                keys[i] = last_key(keys.dtype)
                chosen[i] = -1
            for c in ir.loop(classes):
                for i in ir.loop(count):
                    key = ir.let(score_key(ir.let(request.scores[b, first + i, c])))
                    earlier = ir.let(chosen[i])
                    keys[i], chosen[i] = tirx.min(key, keys[i]), ir.let(select(key < keys[i], c, earlier))
            for i in ir.loop(count):
                score = tirx.if_then_else(chosen[i] < 0, no_score(best.dtype), request.scores[b, first + i, chosen[i]])
                best[b, first + i] = mask_unless_listed(ir.let(score), chosen[i], request.classes_kept)
                labels[b, first + i] = tirx.max(chosen[i], 0)
    return best.tensor, labels.tensor
