"""The steps of greedy suppression that a warp takes, with a box in each lane."""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr

from ..primitives.bits import has_bit
from ..primitives.launch import Block
from ..primitives.warp import ballot


def settle(block: Block, suppressors: Expr, is_open: ir.Variable, is_clear: Expr, kept: ir.Variable) -> None:
    """Decides as many of a warp's open (undecided) boxes as it can, and sets the survivors' bits in `kept`.

    `suppressors` are the earlier lanes that would suppress this one. A box `is_clear` once it has no suppressor left in
    other warps.
    """
    survivors = ir.variable(1, "uint32")
    with ir.repeat(survivors.value != 0):
        is_open.value = tirx.all(is_open.value, (suppressors & kept.value) == 0)
        undecided = ballot(is_open.value)
        survivors.value = ballot(tirx.all(is_open.value, is_clear, (suppressors & undecided) == 0))
        kept.value |= survivors.value
        is_open.value = tirx.all(is_open.value, tirx.Not(has_bit(survivors.value, block.lane)))
