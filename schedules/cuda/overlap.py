"""The steps of greedy suppression that a warp takes, with a box in each lane."""

from tvm import tirx

from tvm_vision.ops.boxes import Box, Overlap
from tvm_vision.ops.expr import Expr, cast, select

from .. import ir
from .threads import WARP, Block, ballot, bit, has_bit, pop_bit


class BoxTile:
    """A box for each of the block's first `size` threads, in shared memory, to be tested 32 at a time."""

    def __init__(self, block: Block, size: int, overlap: Overlap, dtype: str, group_type: str | None = None) -> None:
        self._block, self._overlap = block, overlap
        self._boxes = block.shared("boxes", (size, 4), dtype)
        self._groups = block.shared("groups", size, group_type) if group_type else None

    def put(self, box: Box, group: Expr = None) -> None:
        for corner, value in enumerate(box):
            self._boxes[self._block.thread, corner] = value
        if self._groups:
            self._groups[self._block.thread] = group

    def suppressors(self, box: Box, word: Expr, among: Expr, group: Expr = None, all_of_them: bool = True) -> Expr:
        """A bit for each of the tile's `word`-th 32 boxes that is `among` those asked about and suppresses `box`.

        All 32 get the cheap test without a branch. The few that pass it get the exact one.
        """
        touching, found = ir.variable(0, "uint32"), ir.variable(0, "uint32")
        for i in ir.unroll(WARP):
            touches = self._overlap.touch(box, self._box(word * WARP + i))
            touching.value |= select(touches, bit(i), 0)
        touching.value &= among
        with ir.repeat(touching.value != 0, True if all_of_them else found.value == 0):
            i = pop_bit(touching)
            with ir.when(self._groups[word * WARP + i] == group if self._groups else True):
                found.value |= select(self._overlap.exceeds(box, self._box(word * WARP + i)), bit(i), 0)
        return ir.let(found.value)

    def suppresses(self, box: Box, count: Expr, group: Expr = None, part: Expr = 0, parts: int = 1) -> Expr:
        """Whether any of the tile's first `count` boxes suppresses `box`. Threads may each take a part of the words."""
        found, start = ir.variable(0, "uint32"), ir.variable(part * WARP)
        with ir.repeat(start.value < count, found.value == 0):
            among = first_bits(count - start.value)
            found.value = self.suppressors(box, ir.let(start.value // WARP), among, group, all_of_them=False)
            start.value += parts * WARP
        return ir.let(found.value != 0)

    def _box(self, slot: Expr) -> Box:
        return held(Box.at(self._boxes, slot))


def held(box: Box) -> Box:
    """A box read once, into registers."""
    return Box(*map(ir.let, box))


def first_bits(count: Expr) -> Expr:
    """A word with its lowest `count` bits set: none if that is negative, and all from 32 up."""
    return cast((cast(1, "uint64") << tirx.min(tirx.max(count, 0), WARP)) - cast(1, "uint64"), "uint32")


def settle(block: Block, rivals: Expr, is_open: ir.Variable, is_clear: Expr, kept: ir.Variable) -> None:
    """Decides as many of a warp's open boxes as can be decided, and adds the winners to the bits of `kept`.

    `rivals` are the earlier lanes that would suppress this one. A box `is_clear` when no other warp's box can.
    """
    winners = ir.variable(1, "uint32")
    with ir.repeat(winners.value != 0):
        is_open.value = tirx.all(is_open.value, (rivals & kept.value) == 0)
        undecided = ballot(is_open.value)
        winners.value = ballot(tirx.all(is_open.value, is_clear, (rivals & undecided) == 0))
        kept.value |= winners.value
        is_open.value = tirx.all(is_open.value, tirx.Not(has_bit(winners.value, block.lane)))
