"""Boxes in registers and in shared memory, for kernels that test many pairs for overlap."""

from typing import Any, NamedTuple

from tvm import te

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, select
from tvm_vision.ops.boxes.boxes import Box, Overlap, columns_at, touch

from ..primitives.bits import bit, first_bits, pop_bit
from ..primitives.launch import WARP, Block


class Candidate(NamedTuple):
    """A box that takes part in suppression, with its core and its group, in registers."""

    box: Any
    """Of the overlap's `kind`."""
    core: Box
    group: Expr

    @classmethod
    def read(cls, overlap: Overlap, boxes: te.Tensor | ir.Array, *index: Expr, group: Expr = None) -> "Candidate":
        box, group = overlap.read(boxes, *index), None if group is None else ir.let(group)
        return cls(box, overlap.core(box), group)


class BoxTile:
    """Boxes in shared memory, to be tested 32 at a time."""

    def __init__(self, block: Block, size: int, overlap: Overlap, dtype: str, group_type: str | None = None) -> None:
        self._block, self._overlap = block, overlap
        self._boxes = block.shared("boxes", (size, len(overlap.kind._fields)), dtype)
        self._cores = block.shared("cores", (size, 4), dtype)
        self._groups = block.shared("groups", size, group_type) if group_type else None

    def __getitem__(self, slot: Expr) -> Candidate:
        group = ir.let(self._groups[slot]) if self._groups else None
        return Candidate(self.box(slot), self.core(slot), group)

    def box(self, slot: Expr) -> Any:
        return self._overlap.kind(*map(ir.let, columns_at(self._boxes, slot)))

    def core(self, slot: Expr) -> Box:
        return Box(*map(ir.let, columns_at(self._cores, slot)))

    def put(self, own: Candidate, slot: Expr = None) -> None:
        """Stores a box, by default in the slot with this thread's number."""
        slot = self._block.thread if slot is None else slot
        for array, box in ((self._boxes, own.box), (self._cores, own.core)):
            for corner, value in enumerate(box):
                array[slot, corner] = value
        if self._groups:
            self._groups[slot] = own.group

    def touching(self, own: Candidate, word: Expr) -> ir.Variable:
        """Which of the 32 boxes from slot `32 * word` have a core that touches that of `own`, as bits."""
        bits = ir.variable(0, "uint32")
        for i in ir.unroll(WARP):
            bits.value |= select(touch(own.core, self.core(word * WARP + i)), bit(i), 0)
        return bits

    def suppressors(self, own: Candidate, word: Expr, among: Expr, all_of_them: bool = True) -> Expr:
        """Which of the 32 boxes from slot `32 * word` suppress `own`, as bits. Only those set in `among` count.

        All 32 cores are tested without a branch, and the few that touch get the IoU test. Without `all_of_them`, the
        search stops at the first that it finds.
        """
        touching, found = self.touching(own, word), ir.variable(0, "uint32")
        touching.value &= among
        with ir.repeat(touching.value != 0, True if all_of_them else found.value == 0):
            i = pop_bit(touching)
            with ir.when(self._groups[word * WARP + i] == own.group if self._groups else True):
                found.value |= select(self._overlap.exceeds(own.box, self.box(word * WARP + i)), bit(i), 0)
        return ir.let(found.value)

    def suppresses(self, own: Candidate, count: Expr, part: Expr = 0, parts: int = 1) -> Expr:
        """Whether any of the tile's first `count` boxes suppresses `own`. Threads may each take a part of the words."""
        found, start = ir.variable(0, "uint32"), ir.variable(part * WARP)
        with ir.repeat(start.value < count, found.value == 0):
            among = first_bits(count - start.value)
            found.value = self.suppressors(own, ir.let(start.value // WARP), among, all_of_them=False)
            start.value += parts * WARP
        return ir.let(found.value != 0)
