"""Soft-NMS on one core, with a two-level argmax: each chunk caches its best box, and is rescanned when that changes."""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, dtype_of, select
from tvm_vision.ops.nms.soft import SELECTED, SelectedList, SoftSuppress

from ..boxes.box_list import CHUNK, BoxLists
from ..schedule import CpuSchedule


@CpuSchedule.program(SoftSuppress)
def soft_suppress(request: SoftSuppress, schedule: CpuSchedule) -> Results:
    (n,) = request.scores.shape
    overlap = request.overlap
    dtype = dtype_of(request.scores)
    chunks = tirx.ceildiv(n, CHUNK)
    with ir.Program("soft_suppress") as program:
        selected = SelectedList(program, request)
        boxes = BoxLists(program, overlap, 1, n, dtype)
        scores = program.array("scores_left", (n,), dtype)
        chunk_scores = program.array("chunk_scores", (chunks,), dtype)
        chunk_bests = program.array("chunk_bests", (chunks,), "int32")

        def bounds(chunk: Expr) -> tuple[Expr, Expr]:
            return ir.let(chunk * CHUNK), ir.let(tirx.min(chunk * CHUNK + CHUNK, n))

        def argmax(values: ir.Array, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
            """The first best value and its position. If none is over the threshold, that and -1."""
            best = ir.variable(request.threshold)
            position = ir.variable(-1)
            for i in ir.loop(start, stop):
                position.value = select(values[i] > best.value, i, position.value)
                best.value = select(values[i] > best.value, values[i], best.value)
            return best.value, position.value

        for _ in schedule.each(1):
            for i in ir.loop(n):
                box = overlap.read(request.boxes, i)
                scores[i] = request.scores[i]
                boxes.put(0, i, box, overlap.shrunk(box))
            for chunk in ir.loop(chunks):
                chunk_scores[chunk], chunk_bests[chunk] = argmax(scores, *bounds(chunk))
            count = ir.variable(0)
            is_done = ir.variable(False)
            with ir.repeat(count.value < request.limit, tirx.Not(is_done.value)):
                score, best_chunk = argmax(chunk_scores, 0, chunks)
                is_done.value = best_chunk < 0
                with ir.when(best_chunk >= 0):
                    best = ir.let(chunk_bests[best_chunk])
                    selected.write(count.value, score, best)
                    count.value = count.value + 1
                    scores[best] = SELECTED
                    box = boxes.box(0, best)
                    shrunk = boxes.shrunk(0, best)
                    for chunk in ir.loop(chunks):
                        is_stale = ir.variable(chunk == best_chunk)
                        start, stop = bounds(chunk)
                        for i in boxes.touching(0, shrunk, start, stop):
                            with ir.when(request.may_pass(scores[i]), request.compete(i, best)):
                                scores[i] *= request.weight(boxes.box(0, i), box)
                                is_stale.value = tirx.any(is_stale.value, i == chunk_bests[chunk], scores[i] <= 0)
                        with ir.when(is_stale.value):
                            chunk_scores[chunk], chunk_bests[chunk] = argmax(scores, start, stop)
            selected.finish(count.value)
    return selected.results()
