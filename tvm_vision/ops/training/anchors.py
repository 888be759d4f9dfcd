"""The anchors of a feature pyramid, ordered as by torchvision's `AnchorGenerator`: by level, row, column and shape."""

import itertools

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, pick, unravel
from tvm_vision.language.tabulate import Fields, Tabulate


class LevelRanges:
    """Where each level's anchors are among all."""

    def __init__(self, shapes: list[tuple[Expr, Expr, Expr]]) -> None:
        """A shape is a level's height, its width, and the number of anchors in each cell."""
        sizes = (height * width * per_cell for height, width, per_cell in shapes)
        *self._starts, self.total = itertools.accumulate(sizes, initial=cast(0, "int32"))
        self._shapes = shapes

    def locate(self, anchor: Expr) -> list[Expr]:
        """An anchor's level, row, column and number in its cell."""
        level = ir.let(sum(cast(anchor >= start, "int32") for start in self._starts[1:]))
        start, *shape = ir.choose(level, [(s, *own) for s, own in zip(self._starts, self._shapes, strict=True)])
        return [level, *map(ir.let, unravel(anchor - start, shape))]


@register
def grid_anchors(inputs: Inputs, schedule: Schedule, *, levels: int = 5, dtype: str = "float32") -> Results:
    """Each level has the anchors of its first cell, a height and a width in cells, and a stride along x and y."""
    cells, shapes, strides = [], [], []
    for i in range(levels):
        cells.append(inputs.tensor(f"cells{i}", [f"per_cell{i}", 4], dtype))
        shapes.append((inputs.count(f"height{i}"), inputs.count(f"width{i}"), cells[i].shape[0]))
        strides.append([inputs.scalar(f"stride_{axis}{i}", "int32") for axis in "xy"])
    ranges = LevelRanges(shapes)

    def anchor(_: Let, i: Expr) -> Fields:
        level, y, x, number = ranges.locate(i)
        shift = [cast(cell * stride, dtype) for cell, stride in zip((x, y), ir.choose(level, strides), strict=True)]
        return {"anchors": tuple(pick(level, [own[number, k] for own in cells]) + shift[k % 2] for k in range(4))}

    return schedule(Tabulate((ranges.total,), anchor))
