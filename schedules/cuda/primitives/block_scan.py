"""A block-wide prefix sum: a Kogge-Stone scan in each warp, and then one over the warps' totals."""

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast

from .launch import WARP, Block
from .warp import shuffle, warp_scan


class BlockScan:
    """Every thread of the block has to call it. The caller needs no barrier between calls."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._totals = block.shared("warp_totals", block.warps, "int32")

    def __call__(self, value: Expr) -> tuple[Expr, Expr]:
        """The exclusive prefix sum, and the total."""
        block = self._block
        value = ir.let(cast(value, "int32"))
        within = warp_scan(block, value)
        with ir.when(block.lane == WARP - 1):
            self._totals[block.warp] = within
        block.sync()
        totals = ir.let(self._totals[block.lane % block.warps])
        block.sync()
        inclusive = warp_scan(block, totals, block.warps)
        return ir.let(shuffle(inclusive - totals, block.warp) + within - value), shuffle(inclusive, block.warps - 1)
