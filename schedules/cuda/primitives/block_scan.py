"""Prefix sums over a block."""

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast

from .launch import WARP, Block
from .warp import shuffle, warp_scan


class BlockScan:
    """Sums over the threads of a block. Every thread has to call it. The caller needs no barrier between calls."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._totals = block.shared("warp_totals", block.warps, "int32")

    def __call__(self, value: Expr) -> tuple[Expr, Expr]:
        """The sum over the threads before this one, and the sum over all."""
        block, value = self._block, ir.let(cast(value, "int32"))
        within = warp_scan(block, value)
        with ir.when(block.lane == WARP - 1):
            self._totals[block.warp] = within
        block.sync()
        totals = ir.let(self._totals[block.lane % block.warps])
        block.sync()
        through = warp_scan(block, totals, block.warps)
        return ir.let(shuffle(through - totals, block.warp) + within - value), shuffle(through, block.warps - 1)
