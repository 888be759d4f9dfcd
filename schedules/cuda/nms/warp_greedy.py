"""Greedy NMS within a warp, with a box in each lane, as a fixed-point iteration on ballots."""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr

from ..primitives.bits import has_bit
from ..primitives.launch import Block
from ..primitives.warp import ballot


def decide_in_warp(
    block: Block, suppressors: Expr, is_undecided: ir.Variable, is_clear: Expr, kept: ir.Variable
) -> None:
    """Decides as many of a warp's undecided boxes as it can, and sets the survivors' bits in `kept`.

    `suppressors` is the bit mask of the earlier lanes that would suppress this one. A box `is_clear` once all its
    suppressors in other warps have been suppressed.
    """
    survivors = ir.variable(1, "uint32")
    with ir.repeat(survivors.value != 0):
        is_undecided.value = tirx.all(is_undecided.value, (suppressors & kept.value) == 0)
        undecided = ballot(is_undecided.value)
        survivors.value = ballot(tirx.all(is_undecided.value, is_clear, (suppressors & undecided) == 0))
        kept.value |= survivors.value
        is_undecided.value = tirx.all(is_undecided.value, tirx.Not(has_bit(survivors.value, block.lane)))
