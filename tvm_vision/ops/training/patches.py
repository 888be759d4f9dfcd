"""The 3 x 3 patches around chosen cells of a feature pyramid, as a convolution with zero padding reads them.

Patches overlap. In the backward pass, those that cover a cell form a linked list, which the first of them adds up. So
there are no atomics, and the order of the sum is fixed.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, select, unravel
from tvm_vision.language.tabulate import Fields, Tabulate

from .anchors import LevelRanges

_SIDE = 3
_TAPS = _SIDE * _SIDE


class _Cell(NamedTuple):
    level: Expr
    y: Expr
    x: Expr

    @classmethod
    def at(cls, corners: te.Tensor, b: Expr, slot: Expr, tap: Expr) -> "_Cell":
        level, top, left = (corners[b, slot, k] for k in range(3))
        return cls(ir.let(level), ir.let(top + tap // _SIDE), ir.let(left + tap % _SIDE))

    def is_inside(self, shape: Sequence[Expr]) -> Expr:
        *_, height, width = shape
        return tirx.all(self.y >= 0, self.y < height, self.x >= 0, self.x < width)

    def is_in_patch(self, corners: te.Tensor, b: Expr, slot: Expr) -> Expr:
        level, down, across = (ir.let(own - corners[b, slot, k]) for k, own in enumerate(self))
        return tirx.all(level == 0, tirx.min(down, across) >= 0, tirx.max(down, across) < _SIDE)

    def tap_in_patch(self, corners: te.Tensor, b: Expr, slot: Expr) -> Expr:
        return (self.y - corners[b, slot, 1]) * _SIDE + (self.x - corners[b, slot, 2])


@register
def gather_patches(inputs: Inputs, schedule: Schedule, *, levels: int = 5, dtype: str = "float32") -> Results:
    """[B, S, 9C], by channel, row and column, for cells [B, S] that are numbered by level, row and column."""
    shapes = [["batch", "channels", f"height{i}", f"width{i}"] for i in range(levels)]
    features = [inputs.tensor(f"features{i}", shape, dtype, "strided") for i, shape in enumerate(shapes)]
    batch, channels, _, _ = features[0].shape
    cells = inputs.tensor("cells", [batch, "slots"], "int64")
    corners = _corners(schedule, cells, [level.shape[2:] for level in features])

    def element(_: Let, b: Expr, slot: Expr, column: Expr) -> Fields:
        cell = _Cell.at(corners, b, slot, column % _TAPS)
        value = ir.variable(0, compute_type(dtype))
        for number, level in enumerate(features):
            with ir.when(cell.level == number, cell.is_inside(level.shape)):
                value.value = level[b, column // _TAPS, cell.y, cell.x]
        return {"patches": cast(value.value, dtype)}

    return schedule(Tabulate((*cells.shape, channels * _TAPS), element))


@register
def gather_patches_backward(inputs: Inputs, schedule: Schedule, *, levels: int = 5, dtype: str = "float32") -> Results:
    """Each level's gradient [B, C, H, W]. Its time is quadratic in the number of an image's patches."""
    gradient = inputs.tensor("gradient", ["batch", "slots", "channels", _TAPS], dtype)
    batch, slots, channels, _ = gradient.shape
    cells = inputs.tensor("cells", [batch, slots], "int64")
    grids = [(inputs.count(f"height{i}", least=1), inputs.count(f"width{i}", least=1)) for i in range(levels)]
    corners = _corners(schedule, cells, grids)

    def link(_: Let, b: Expr, slot: Expr, tap: Expr) -> Fields:
        cell = _Cell.at(corners, b, slot, tap)
        first, following = ir.variable(slot), ir.variable(slots)
        for other in ir.loop(slots):
            covers = cell.is_in_patch(corners, b, other)
            first.value = tirx.min(first.value, select(covers, other, slots))
            following.value = tirx.min(following.value, select(tirx.all(covers, other > slot), other, slots))
        return {"first_slots": first.value, "next_slots": following.value}

    first_slots, next_slots = schedule(Tabulate((batch, slots, _TAPS), link)).values()

    def total(cell: _Cell, b: Expr, first: Expr, channel: Expr) -> Expr:
        slot, result = ir.variable(first), ir.variable(0, compute_type(dtype))
        with ir.repeat(slot.value < slots):
            tap = ir.let(cell.tap_in_patch(corners, b, slot.value))
            result.value += cast(gradient[b, slot.value, channel, tap], compute_type(dtype))
            slot.value = next_slots[b, slot.value, tap]
        return result.value

    with ir.Program("patch_gradients") as program:
        arrays = [program.array(f"gradient{i}", (batch, channels, *grid), dtype) for i, grid in enumerate(grids)]
        for position in schedule.each(functools.reduce(tirx.max, (math.prod(array.shape) for array in arrays))):
            for array in arrays:
                with ir.when(position < math.prod(array.shape)):
                    array[0, 0, 0, position] = 0
        for task in schedule.each(math.prod(gradient.shape)):
            b, slot, channel, tap = map(ir.let, unravel(task, gradient.shape))
            with ir.when(first_slots[b, slot, tap] == slot):
                cell = _Cell.at(corners, b, slot, tap)
                value = total(cell, b, slot, channel)
                for number, array in enumerate(arrays):
                    with ir.when(cell.level == number, cell.is_inside(array.shape)):
                        array[b, channel, cell.y, cell.x] = value
    return {f"gradient{i}": array.tensor for i, array in enumerate(arrays)}


def _corners(schedule: Schedule, cells: te.Tensor, grids: Sequence[Sequence[Expr]]) -> te.Tensor:
    """int32 [B, S, 3]: each patch's level, and its first row and column."""
    ranges = LevelRanges([(height, width, cast(1, "int32")) for height, width in grids])

    def corner(let: Let, b: Expr, slot: Expr) -> Fields:
        level, y, x, _ = ranges.locate(let(cast(cells[b, slot], "int32")))
        return {"corners": (level, y - _SIDE // 2, x - _SIDE // 2)}

    return schedule(Tabulate(cells.shape, corner))["corners"]
