"""Boxes in registers and in shared memory, for kernels that test many pairs for overlap."""

from typing import Any, NamedTuple

from tvm import te

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, select
from tvm_vision.ops.boxes.boxes import Box, Overlap, columns_at, touch

from ..primitives.bits import bit, first_bits, pop_bit
from ..primitives.launch import WARP, Block


class Candidate(NamedTuple):
    """An NMS candidate in registers: its box, its shrunk box for the prefilter, and its group."""

    box: Any
    """A `Box` or a `RotatedBox`, as `Overlap.kind` says."""
    shrunk: Box
    group: Expr

    @classmethod
    def read(cls, overlap: Overlap, boxes: te.Tensor | ir.Array, *index: Expr, group: Expr = None) -> "Candidate":
        box = overlap.read(boxes, *index)
        group = None if group is None else ir.let(group)
        return cls(box, overlap.shrunk(box), group)


class BoxTile:
    """Boxes in shared memory, to be tested 32 at a time."""

    def __init__(self, block: Block, size: int, overlap: Overlap, dtype: str, group_type: str | None = None) -> None:
        self._block = block
        self._overlap = overlap
        self._boxes = block.shared("boxes", (size, len(overlap.kind._fields)), dtype)
        self._shrunk = block.shared("shrunk_boxes", (size, 4), dtype)
        self._groups = block.shared("groups", size, group_type) if group_type else None

    def __getitem__(self, slot: Expr) -> Candidate:
        group = ir.let(self._groups[slot]) if self._groups else None
        return Candidate(self.box(slot), self.shrunk(slot), group)

    def box(self, slot: Expr) -> Any:
        return self._overlap.kind(*map(ir.let, columns_at(self._boxes, slot)))

    def shrunk(self, slot: Expr) -> Box:
        return Box(*map(ir.let, columns_at(self._shrunk, slot)))

    def put(self, candidate: Candidate, slot: Expr = None) -> None:
        """Stores a box, by default in the slot with this thread's number."""
        slot = self._block.thread if slot is None else slot
        for array, box in ((self._boxes, candidate.box), (self._shrunk, candidate.shrunk)):
            for corner, value in enumerate(box):
                array[slot, corner] = value
        if self._groups:
            self._groups[slot] = candidate.group

    def touching(self, candidate: Candidate, word: Expr) -> ir.Variable:
        """The bit mask of the 32 boxes from slot `32 * word` that pass the prefilter against `candidate`."""
        bits = ir.variable(0, "uint32")
        for i in ir.unroll(WARP):
            bits.value |= select(touch(candidate.shrunk, self.shrunk(word * WARP + i)), bit(i), 0)
        return bits

    def suppressors(self, candidate: Candidate, word: Expr, among: Expr, find_all: bool = True) -> Expr:
        """The bit mask of the 32 boxes from slot `32 * word` that are set in `among` and suppress `candidate`.

        All 32 are prefiltered without a branch, and the few that pass get the IoU test. Without `find_all`, the search
        stops at the first suppressor.
        """
        touching = self.touching(candidate, word)
        found = ir.variable(0, "uint32")
        touching.value &= among
        with ir.repeat(touching.value != 0, True if find_all else found.value == 0):
            i = pop_bit(touching)
            with ir.when(self._groups[word * WARP + i] == candidate.group if self._groups else True):
                found.value |= select(self._overlap.exceeds(candidate.box, self.box(word * WARP + i)), bit(i), 0)
        return ir.let(found.value)

    def suppresses(self, candidate: Candidate, count: Expr, part: Expr = 0, parts: int = 1) -> Expr:
        """Whether any of the first `count` boxes suppresses `candidate`. `parts` threads may split the boxes."""
        found = ir.variable(0, "uint32")
        start = ir.variable(part * WARP)
        with ir.repeat(start.value < count, found.value == 0):
            among = first_bits(count - start.value)
            found.value = self.suppressors(candidate, ir.let(start.value // WARP), among, find_all=False)
            start.value += parts * WARP
        return ir.let(found.value != 0)
