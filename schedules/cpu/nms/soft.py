"""Soft NMS on one core. Each run of boxes remembers its best, and looks for it again only when that one has changed."""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, dtype_of, select
from tvm_vision.ops.nms.soft import TAKEN, SoftSuppress, TakenList

from ..boxes.box_list import RUN, BoxLists
from ..schedule import CpuSchedule


@CpuSchedule.program(SoftSuppress)
def soft_suppress(request: SoftSuppress, schedule: CpuSchedule) -> Results:
    (n,), overlap, dtype = request.scores.shape, request.overlap, dtype_of(request.scores)
    runs = tirx.ceildiv(n, RUN)
    with ir.Program("soft_suppress") as program:
        taken, boxes = TakenList(program, request), BoxLists(program, overlap, 1, n, dtype)
        scores, run_scores = program.array("scores_left", (n,), dtype), program.array("run_scores", (runs,), dtype)
        run_bests = program.array("run_bests", (runs,), "int32")

        def bounds(run: Expr) -> tuple[Expr, Expr]:
            return ir.let(run * RUN), ir.let(tirx.min(run * RUN + RUN, n))

        def best_of(values: ir.Array, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
            """The first best value and its position. If none is over the threshold, that and -1."""
            best, position = ir.variable(request.threshold), ir.variable(-1)
            for i in ir.loop(start, stop):
                position.value = select(values[i] > best.value, i, position.value)
                best.value = select(values[i] > best.value, values[i], best.value)
            return best.value, position.value

        for _ in schedule.each(1):
            for i in ir.loop(n):
                box, scores[i] = overlap.read(request.boxes, i), request.scores[i]
                boxes.put(0, i, box, overlap.core(box))
            for run in ir.loop(runs):
                run_scores[run], run_bests[run] = best_of(scores, *bounds(run))
            count, is_done = ir.variable(0), ir.variable(False)
            with ir.repeat(count.value < request.limit, tirx.Not(is_done.value)):
                score, best_run = best_of(run_scores, 0, runs)
                is_done.value = best_run < 0
                with ir.when(best_run >= 0):
                    best = ir.let(run_bests[best_run])
                    taken.write(count.value, score, best)
                    count.value, scores[best] = count.value + 1, TAKEN
                    box, core = boxes.box(0, best), boxes.core(0, best)
                    for run in ir.loop(runs):
                        is_stale, (start, stop) = ir.variable(run == best_run), bounds(run)
                        for i in boxes.touching(0, core, start, stop):
                            with ir.when(request.may_pass(scores[i]), request.compete(i, best)):
                                scores[i] *= request.weight(boxes.box(0, i), box)
                                is_stale.value = tirx.any(is_stale.value, i == run_bests[run], scores[i] <= 0)
                        with ir.when(is_stale.value):
                            run_scores[run], run_bests[run] = best_of(scores, start, stop)
            taken.finish(count.value)
    return taken.results()
