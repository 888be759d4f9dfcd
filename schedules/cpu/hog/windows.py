"""HOG descriptors as a gather, and SVM scores as a register-tiled direct convolution, on the CPU."""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, unravel
from tvm_vision.ops.hog.windows import Descriptors, Scores

from ..schedule import CpuSchedule
from ..vectors import lanes


@attrs.frozen
class HogScoresConfig:
    """A tile of windows, whose sums stay in vector registers."""

    rows: int = 4
    columns: int = 16

    search_space: ClassVar = {"rows": (2, 4, 6, 8), "columns": (8, 16, 32)}


@CpuSchedule.program(Descriptors)
def descriptors(request: Descriptors, schedule: CpuSchedule) -> te.Tensor:
    batch, rows, columns = request.grid
    geometry = request.geometry
    with ir.Program("hog_descriptors") as program:
        result = program.array("descriptors", request.shape, "float32")
        for window in ir.parallel(batch * rows * columns):
            b, row, column = map(ir.let, unravel(window, request.grid))
            for block in ir.loop(geometry.x.blocks * geometry.y.blocks):
                for k in ir.loop(geometry.block_length):
                    d = block * geometry.block_length + k
                    result[b, row * columns + column, d] = request.value(b, row, column, block, k)
    return result.tensor


@CpuSchedule.program(Scores)
def scores(request: Scores, schedule: CpuSchedule) -> te.Tensor:
    config = schedule.config(HogScoresConfig)
    batch, rows, columns = request.grid
    bands = tirx.ceildiv(rows, config.rows)
    with ir.Program("hog_scores") as program:
        result = program.array("scores", request.grid, "float32")
        for task in ir.parallel(batch * bands):
            b, top = ir.let(task // bands), ir.let(task % bands * config.rows)
            width = ir.let(columns)
            with ir.cases() as case:
                # A tile that would extend past the edge is shifted back, or repeats the last row.
                with case(width >= config.columns):
                    band = [ir.let(tirx.min(top + r, rows - 1)) for r in range(config.rows)]
                    for left in ir.loop(0, width, config.columns):
                        _score_tile(request, result, b, band, tirx.min(left, width - config.columns), config.columns)
                with case():
                    for row in ir.loop(top, tirx.min(top + config.rows, rows)):
                        for column in ir.loop(width):
                            _score_tile(request, result, b, [row], column, 1)
    return result.tensor


def _score_tile(request: Scores, result: ir.Array, b: Expr, rows: list[Expr], left: Expr, width: int) -> None:
    x, y = request.geometry.x, request.geometry.y
    left = ir.let(left)
    totals, parts = ([ir.local(name, width, "float32") for _ in rows] for name in ("total", "part"))
    for lane in lanes(width):
        for total in totals:
            total[lane] = request.bias
    # A separate sum for each k keeps the rounding error small.
    for k in ir.loop(request.geometry.block_length):
        for lane in lanes(width):
            for part in parts:
                part[lane] = 0
        for j in ir.loop(y.blocks):
            for i in ir.loop(x.blocks):
                weight = ir.let(request.weight(i, j, k))
                for lane in lanes(width):
                    for row, part in zip(rows, parts, strict=True):
                        part[lane] = request.add_product(part[lane], weight, b, row, left + lane, i, j, k)
        for lane in lanes(width):
            for total, part in zip(totals, parts, strict=True):
                total[lane] += part[lane]
    for lane in lanes(width):
        for row, total in zip(rows, totals, strict=True):
            result[b, row, left + lane] = total[lane]
