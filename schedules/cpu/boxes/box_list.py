"""Boxes laid out for the CPU's vectors."""

from collections.abc import Iterator
from typing import Any

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr
from tvm_vision.ops.boxes.boxes import Box, Overlap, touch

RUN = 64
"""How many boxes to give `touching` at a time."""


class BoxLists:
    """Lists of boxes with their cores, in scratch memory. Each of a box's numbers has a row of its own."""

    def __init__(self, program: ir.Program, overlap: Overlap, lists: Expr, length: Expr, dtype: str) -> None:
        self._kind = overlap.kind
        self._boxes, self._cores = (
            program.array(name, (lists, len(kind._fields), length), dtype)
            for name, kind in (("listed_boxes", overlap.kind), ("listed_cores", Box))
        )

    def put(self, which: Expr, i: Expr, box: Any, core: Box) -> None:
        for array, numbers in ((self._boxes, box), (self._cores, core)):
            for column, number in enumerate(numbers):
                array[which, column, i] = number

    def box(self, which: Expr, i: Expr) -> Any:
        return self._kind(*(ir.let(self._boxes[which, column, i]) for column in range(len(self._kind._fields))))

    def core(self, which: Expr, i: Expr) -> Box:
        return Box(*(ir.let(self._cores[which, column, i]) for column in range(4)))

    def touching(self, which: Expr, core: Box, start: Expr, stop: Expr) -> Iterator[Expr]:
        """A loop over the boxes of a run whose cores touch this one."""
        flags, is_any = ir.local("touching", RUN, "int32"), ir.variable(0)
        # This loop has no branch in it, so LLVM vectorises it. Few runs need the next one.
        for i in ir.loop(stop - start):
            flags[i] = touch(core, self.core(which, start + i))
            is_any.value |= flags[i]
        with ir.when(is_any.value != 0):
            for i in ir.loop(stop - start):
                with ir.when(flags[i] != 0):
                    yield start + i
