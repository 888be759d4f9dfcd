"""Listing the windows that a HOG detector fires on, on any target."""

from collections.abc import Callable, Iterator

from tvm import te

from tvm_vision.ops.expr import Expr, unravel
from tvm_vision.ops.hog import Hits

from . import ir


def list_hits(
    request: Hits, each: Callable[[Expr], Iterator[Expr]], increment: Callable[[ir.Array], Expr]
) -> te.Tensor:
    """`increment(hits)` adds one to the count, whatever the other iterations of `each` do, and returns its new value."""
    _, rows, columns = request.scores.shape
    with ir.Program("hits") as program:
        hits = program.array("hits", request.shape, "int32")
        for field in each(request.shape[2]):
            hits[0, 0, field] = 0
        for window in each(rows * columns):
            row, column = map(ir.let, unravel(window, (rows, columns)))
            # Hits are rare, so only they look for their level.
            with ir.when(request.passes(row, column)):
                for number in ir.loop(request.pyramid.levels.shape[0]):
                    with ir.when(request.lies_in(request.pyramid.level(number), row, column)):
                        slot = increment(hits)
                        for field, value in enumerate(request.record(number, row, column)):
                            hits[0, slot, field] = value
    return hits.tensor
