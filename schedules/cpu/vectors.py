"""Loops that become vector instructions.

LLVM will not vectorise a loop with a float product in it, because of the fence that keeps the product unfused.
"""

import math
from collections.abc import Iterator

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from tvm_vision.language import ir
from tvm_vision.language.definition import Let
from tvm_vision.language.expr import Expr, dtype_of

_WIDEST = 32


def lanes(count: int) -> Iterator[Expr]:
    """A loop whose iterations are the lanes of vectors. Its body may hold only stores: no `let` and no branch."""
    width = count if count <= _WIDEST else math.gcd(count, _WIDEST)
    for first in ir.loop(0, count, width) if width < count else [0]:
        with T.vectorized(0, width) as lane:
            yield first + lane


def lanes_with_let(count: int) -> Iterator[tuple[Expr, Let]]:
    """As `lanes`, with a stand-in for `ir.let` that keeps a number for each lane."""
    buffers = []

    def let(value: Expr) -> Expr:
        buffers.append(tirx.decl_buffer([count], dtype_of(value), "vector", scope="local", layout=None))
        vector = ir.Array(buffers[-1], (count,))
        vector[lane] = value
        return vector[lane]

    with ir.aside() as loop:
        for lane in lanes(count):
            yield lane, let
    for buffer in buffers:
        ir.include(tirx.AllocBuffer(buffer))
    ir.include(loop.get())
