"""Listing the windows that a HOG detector fires on, on any target."""

from collections.abc import Callable, Iterator

from tvm import te

from tvm_vision.ops.expr import Expr, select, unravel
from tvm_vision.ops.hog import Hits
from tvm_vision.ops.pyramid import Level

from . import ir


def list_hits(
    request: Hits, each: Callable[[Expr], Iterator[Expr]], increment: Callable[[ir.Array], Expr]
) -> te.Tensor:
    """`increment(hits)` adds one to the count, whatever other iterations of `each` do, and returns the new count."""
    _, rows, columns = request.scores.shape
    with ir.Program("hits") as program:
        hits = program.array("hits", request.shape, "int32")
        for field in each(request.shape[2]):
            hits[0, 0, field] = 0
        for window in each(rows * columns):
            row, column = map(ir.let, unravel(window, (rows, columns)))
            with ir.when(request.passes(row, column)):
                # Hits are rare, so only they look for their level. With no branch, the loads overlap.
                found = ir.variable(-1)
                for number in ir.loop(request.pyramid.levels.shape[0]):
                    level = Level(*map(ir.let, request.pyramid.level(number)))
                    found.value = select(request.lies_in(level, row, column), number, found.value)
                with ir.when(found.value >= 0):
                    slot = increment(hits)
                    for field, value in enumerate(request.record(found.value, row, column)):
                        hits[0, slot, field] = value
    return hits.tensor
