"""ONNX's operators that index a tensor by the values of another. TVM's would read and write out of bounds.

An index that is out of range is an error on the CPU, as in onnxruntime. A CUDA kernel cannot raise one, and clamps it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax, te, tirx

from tvm_vision.api.graph import GraphArray
from tvm_vision.api.sort import sorting
from tvm_vision.language import ir
from tvm_vision.language.expr import cast, clamp, select

from .attributes import Attributes
from .calls import refusal
from .dynamic import int64s, never_empty, reshaped
from .place import RelaxPlace


def in_range(
    place: RelaxPlace, indices: GraphArray, sizes: Sequence[Any], fault: str, *, may_be_negative: bool = True
) -> GraphArray:
    """int64 indices from 0 to below their size. With several `sizes`, the last axis of `indices` runs over them."""

    def resolved(index: Any, size: Any) -> Any:
        index = cast(index, "int64")
        return select(index < 0, index + size, index) if may_be_negative else index

    def clamped_indices(rows: te.Tensor, sizes: list[Any]) -> te.Tensor:
        def element(i: Any, j: Any) -> Any:
            size = sizes[0]
            for column, other in enumerate(sizes[1:], 1):
                size = select(j == column, other, size)
            return clamp(resolved(rows[i, j], size), 0, size - 1)

        return te.compute(rows.shape, element, "indices")

    def checked_indices(rows: te.Tensor, sizes: list[Any]) -> te.Tensor:
        def body(given: list[tirx.Buffer], results: list[tirx.Buffer]) -> tirx.Stmt:
            with ir.aside() as statements:
                for i in ir.host_loop(rows.shape[0]):
                    for j, size in enumerate(sizes):
                        index = resolved(given[0][i, j], size)
                        ir.include(refusal(tirx.any(index < 0, index >= size), fault))
                        ir.include(tirx.BufferStore(results[0], index, [i, j]))
            return statements.get()

        return te.extern([rows.shape], [rows], body, dtype="int64", name="indices")

    count = math.prod(indices.shape if len(sizes) == 1 else indices.shape[:-1])
    rows = place.builder.emit(reshaped(indices.value, [count, len(sizes)]))
    kernel = clamped_indices if place.is_cuda else checked_indices
    return place.array(reshaped(place.builder.emit_te(kernel, rows, int64s(sizes)), indices.shape))


def _positions(place: RelaxPlace, attrs: Attributes, indices: GraphArray, sizes: Sequence[Any]) -> relax.Expr:
    """A node's indices, counted from the front. Constants are checked at once where the sizes are known."""
    fault = f"{attrs.described}: an index is out of range"
    if not (isinstance(indices.value, tvm.ir.GenericConst) and all(isinstance(size, int) for size in sizes)):
        return in_range(place, indices, sizes, fault).value
    values, bounds = indices.value.value.numpy().astype("int64"), sizes if len(sizes) > 1 else sizes[0]
    if ((values >= bounds) | (~values >= bounds)).any():
        raise ValueError(f"an index is out of range for the sizes {list(sizes)}")
    return relax.const(values + (values < 0) * bounds, "int64")


def _coordinate_sizes(x: GraphArray, indices: GraphArray, first: int = 0) -> Sequence[Any]:
    if not isinstance(depth := indices.shape[-1], int):
        raise ValueError("the last size of its indices is known only at run time")
    return x.shape[first : first + depth]


def _gather(place: RelaxPlace, attrs: Attributes, x: GraphArray, indices: GraphArray) -> relax.Expr:
    axis = attrs.get("axis", 0) % len(x.shape)
    return _take(place, x, _positions(place, attrs, indices, [x.shape[axis]]), axis)


def _take(place: RelaxPlace, x: GraphArray, positions: relax.Expr, axis: int) -> relax.Expr:
    """TVM's `take` prints a warning for each node."""

    def gathered(data: te.Tensor, chosen: te.Tensor) -> te.Tensor:
        shape, end = [*data.shape[:axis], *chosen.shape, *data.shape[axis + 1 :]], axis + len(chosen.shape)
        return te.compute(shape, lambda *at: data(*at[:axis], chosen(*at[axis:end]), *at[end:]), "gathered")

    return place.builder.emit_te(gathered, x.value, positions)


def _gather_elements(place: RelaxPlace, attrs: Attributes, x: GraphArray, indices: GraphArray) -> relax.Expr:
    axis = attrs.get("axis", 0) % len(x.shape)
    return relax.op.gather_elements(x.value, _positions(place, attrs, indices, [x.shape[axis]]), axis)


def _gather_nd(place: RelaxPlace, attrs: Attributes, x: GraphArray, indices: GraphArray) -> relax.Expr:
    batch_dims = attrs.get("batch_dims", 0)
    positions = _positions(place, attrs, indices, _coordinate_sizes(x, indices, batch_dims))
    return relax.op.gather_nd(x.value, positions, batch_dims)


def _scatter_elements(
    place: RelaxPlace, attrs: Attributes, x: GraphArray, indices: GraphArray, updates: GraphArray
) -> relax.Expr:
    """As a ScatterND, because TVM's `scatter_elements` is wrong where `indices` is smaller than `x`."""
    axis, rank = attrs.get("axis", 0) % len(x.shape), len(x.shape)

    def coordinates(positions: te.Tensor) -> te.Tensor:
        def element(*at: Any) -> Any:
            coordinate = positions(*at[:-1])
            for other in set(range(rank)) - {axis}:
                coordinate = select(at[-1] == other, at[other], coordinate)
            return coordinate

        return te.compute([*positions.shape, rank], element, "coordinates")

    targets = place.builder.emit_te(coordinates, _positions(place, attrs, indices, [x.shape[axis]]))
    return relax.op.scatter_nd(x.value, targets, updates.value, _reduction(attrs))


def _scatter_nd(
    place: RelaxPlace, attrs: Attributes, x: GraphArray, indices: GraphArray, updates: GraphArray
) -> relax.Expr:
    positions = _positions(place, attrs, indices, _coordinate_sizes(x, indices))
    return relax.op.scatter_nd(x.value, positions, updates.value, _reduction(attrs))


def _reduction(attrs: Attributes) -> str:
    if (name := attrs.get("reduction", b"none").decode()) not in ("none", "add", "mul", "min", "max"):
        raise ValueError(f"the reduction {name} is not supported")
    return "update" if name == "none" else name


def _non_zero(place: RelaxPlace, attrs: Attributes, x: GraphArray) -> relax.Expr:
    """By a stable sort, which puts the zeros last. TVM would call NumPy, and give a tensor on the CPU."""
    shape, emit = x.shape or (1,), place.builder.emit
    flat = emit(reshaped(x.value, [math.prod(shape)]))
    flags = emit(relax.op.astype(relax.op.astype(flat, "bool"), "int32"))
    terms = relax.op.astype(never_empty(place, place.array(flags), [0], 0), "int64")
    count = place.number(place.array(relax.op.sum(terms, keepdims=True)))
    order = sorting.argsort(place.array(flags), descending=True)

    def coordinates(positions: te.Tensor, shape: list[Any], count: Any) -> te.Tensor:
        def element(axis: Any, i: Any) -> Any:
            rest = chosen = cast(positions[i], "int64")
            for own in range(len(shape) - 1, 0, -1):
                chosen = select(axis <= own, rest % shape[own], chosen)
                rest = rest // shape[own]
            return select(axis == 0, rest, chosen)

        return te.compute([len(shape), count], element, "coordinates")

    return place.builder.emit_te(coordinates, order.value, int64s(shape), count)


def _compress(place: RelaxPlace, attrs: Attributes, x: GraphArray, condition: GraphArray) -> relax.Expr:
    if attrs.get("axis") is None:
        x = place.array(reshaped(x.value, [math.prod(x.shape)]))
    return _gather(place, attrs, x, place.array(relax.op.squeeze(_non_zero(place, attrs, condition), [0])))


CONVERTERS: dict[str, Callable[..., relax.Expr]] = {
    "Compress": _compress,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "NonZero": _non_zero,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
}
