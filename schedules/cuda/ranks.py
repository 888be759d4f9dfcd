"""Ranking by counting: an item's place is the number of items before it, which a whole GPU can add up at once."""

from collections.abc import Callable

from tvm import tirx

from tvm_vision.ops.expr import Expr, select

from .. import ir
from .threads import WARP, Block


def count_leading(length: Expr, comes_first: Callable[[Expr], Expr]) -> Expr:
    """How many of a sorted list's items `comes_first` holds for, by bisection."""
    found, left = ir.variable(0), ir.variable(length)
    with ir.repeat(left.value > 0):
        half = ir.let(left.value // 2)
        found.value += select(comes_first(found.value + half), left.value - half, 0)
        left.value = half
    return ir.let(found.value)


class LaneSums:
    """Adds up, lane by lane, what the warps of a block have counted. It has barriers inside."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._parts = block.shared("parts", (block.warps, WARP), "int32")

    def __call__(self, part: Expr, everywhere: bool = False) -> Expr:
        """The sum, in warp 0 or `everywhere`. Only the second form may be used again without another barrier."""
        block, total = self._block, ir.variable(0)
        self._parts[block.warp, block.lane] = part
        block.sync()
        with ir.when(tirx.any(everywhere, block.warp == 0)):
            for warp in ir.unroll(block.warps):
                total.value += self._parts[warp, block.lane]
        if everywhere:
            block.sync()
        return ir.let(total.value)
