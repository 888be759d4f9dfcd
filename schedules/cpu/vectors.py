"""Explicitly vectorized loops.

LLVM does not auto-vectorize a loop that holds a float product, because of the fence that prevents FMA contraction.
"""

import math
from collections.abc import Iterator

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from tvm_vision.language import ir
from tvm_vision.language.definition import Let
from tvm_vision.language.expr import Expr, dtype_of

_MAX_LANES = 32


def lanes(count: int) -> Iterator[Expr]:
    """A loop whose iterations are the lanes of vectors. Its body may hold only stores: no `let` and no branch."""
    width = count if count <= _MAX_LANES else math.gcd(count, _MAX_LANES)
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
