"""Boxes in structure-of-arrays layout, for the CPU's SIMD prefilter."""

from collections.abc import Iterator
from typing import Any

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr
from tvm_vision.ops.boxes.boxes import Box, Overlap, touch

CHUNK = 64
"""The most boxes that one call of `touching` tests."""


class BoxLists:
    """Lists of boxes and their shrunk boxes in scratch memory, with a row for each coordinate."""

    def __init__(self, program: ir.Program, overlap: Overlap, lists: Expr, length: Expr, dtype: str) -> None:
        self._kind = overlap.kind
        self._boxes, self._shrunk = (
            program.array(name, (lists, len(kind._fields), length), dtype)
            for name, kind in (("listed_boxes", overlap.kind), ("listed_shrunk", Box))
        )

    def put(self, which: Expr, i: Expr, box: Any, shrunk: Box) -> None:
        for array, coordinates in ((self._boxes, box), (self._shrunk, shrunk)):
            for column, number in enumerate(coordinates):
                array[which, column, i] = number

    def box(self, which: Expr, i: Expr) -> Any:
        return self._kind(*(ir.let(self._boxes[which, column, i]) for column in range(len(self._kind._fields))))

    def shrunk(self, which: Expr, i: Expr) -> Box:
        return Box(*(ir.let(self._shrunk[which, column, i]) for column in range(4)))

    def touching(self, which: Expr, shrunk: Box, start: Expr, stop: Expr) -> Iterator[Expr]:
        """A loop over the boxes in [start, stop) that pass the prefilter against `shrunk`."""
        flags = ir.local("touching", CHUNK, "int32")
        is_any = ir.variable(0)
        # This loop is branch-free, so LLVM vectorizes it. Few chunks need the second loop.
        for i in ir.loop(stop - start):
            flags[i] = touch(shrunk, self.shrunk(which, start + i))
            is_any.value |= flags[i]
        with ir.when(is_any.value != 0):
            for i in ir.loop(stop - start):
                with ir.when(flags[i] != 0):
                    yield start + i
