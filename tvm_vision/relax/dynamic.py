"""ONNX's operators where sizes are symbols, as they are around an NMS. TVM's converters lose or refuse such sizes.

A converter takes tensors as `GraphArray`s, and the inputs that give sizes as lists of integers and expressions. It
returns None for a case that it leaves to TVM.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax, te, tirx

from tvm_vision.api.graph import GraphArray
from tvm_vision.api.sort import sorting
from tvm_vision.language.expr import cast, clamp, select

from .calls import constant_value
from .folding import known, simplified
from .place import RelaxPlace

Sizes = list[Any]
_FAR = 1 << 40
"""Exporters write the ends of int64 for "all the way", and sums of those would overflow."""
_SHIFT = 1 << 31


def tensor_of(place: RelaxPlace, sizes: np.ndarray) -> relax.Expr:
    def sizes_tensor(values: Sizes) -> te.Tensor:
        def element(*index: Any) -> Any:
            flat = sum(i * math.prod(sizes.shape[axis + 1 :]) for axis, i in enumerate(index))
            chosen = values[0]
            for i, value in enumerate(values[1:], 1):
                chosen = select(flat == i, value, chosen)
            return chosen

        return te.compute(sizes.shape, element, "sizes")

    return place.builder.emit_te(sizes_tensor, _int64(sizes.flat))


def read(place: RelaxPlace, sizes: relax.Expr) -> np.ndarray:
    """The reverse of `tensor_of`, which waits for the GPU. A size may be negative, and a symbol may not."""
    if not isinstance(length := place.array(sizes).shape[0], int):
        raise ValueError("the number of its sizes is known only at run time")
    shifted = place.array(relax.op.add(sizes, relax.const(_SHIFT, "int64")))
    return known([symbol - _SHIFT for symbol in place.numbers(shifted, length)])


def agree(place: RelaxPlace, arrays: Sequence[GraphArray], but: int | None = None) -> list[GraphArray]:
    """Arrays that are broadcast together, or joined along the axis `but`, with the same symbol for each shared size.

    So a symbolic size is never broadcast, and the graph checks that it is equal when it runs.
    """
    shapes = [list(array.shape) for array in arrays]
    for axis in range(-max(map(len, shapes)), 0):
        sharing = [s for s in shapes if len(s) >= -axis and not _is(s[axis], 1) and axis != but]
        sharing.sort(key=lambda shape: not isinstance(shape[axis], int))
        for shape in sharing[1:]:
            if not isinstance(shape[axis], int):
                shape[axis] = sharing[0][axis]
    return [_checked(place, array, shape) for array, shape in zip(arrays, shapes, strict=True)]


def _checked(place: RelaxPlace, x: GraphArray, shape: Sizes) -> GraphArray:
    if all(_is(a - b, 0) for a, b in zip(x.shape, shape, strict=True)):
        return x
    return place.array(place.builder.match_cast(x.value, relax.TensorType(shape, x.dtype)))


def _reshape(place: RelaxPlace, attrs: dict[str, Any], x: GraphArray, shape: Sizes) -> relax.Expr:
    shape = [x.shape[i] if _is(size, 0) and not attrs.get("allowzero") else size for i, size in enumerate(shape)]
    given = [size for size in shape if not _is(size, -1)]
    if not all(_is(size >= 0, 1) for size in given):  # Which size is 0 or -1 is known only at run time.
        copied = () if attrs.get("allowzero") else x.shape
        shape = [select(n == 0, copied[i], n) if i < len(copied) else n for i, n in enumerate(_int64(shape))]
        rest = math.prod(x.shape) // tirx.max(-math.prod(shape), 1)
        resolved = tensor_of(place, known([select(size < 0, rest, size) for size in shape]))
        shape = place.numbers(place.array(resolved), len(shape))
    elif len(given) < len(shape):
        # Sizes on both sides cancel, since they may be 0.
        left = list(x.shape)
        for size in list(given):
            if (same := next((i for i, own in enumerate(left) if _is(own - size, 0)), None)) is not None:
                del left[same], given[next(i for i, other in enumerate(given) if other is size)]
        rest = simplified(math.prod(left) // tirx.max(cast(math.prod(given), "int64"), 1))
        shape = [rest if _is(size, -1) else size for size in shape]
    return relax.op.reshape(x.value, _int64(shape))


def _squeeze(place: RelaxPlace, attrs: dict[str, Any], x: GraphArray, axes: Sizes | None = None) -> relax.Expr | None:
    if not (axes := attrs.get("axes", axes)):
        return None
    gone = {axis % len(x.shape) for axis in axes}
    return relax.op.squeeze(_checked(place, x, [1 if i in gone else n for i, n in enumerate(x.shape)]).value, [*gone])


def _expand(place: RelaxPlace, attrs: dict[str, Any], x: GraphArray, shape: Sizes) -> relax.Expr:
    shape = [1] * (len(x.shape) - len(shape)) + shape
    for axis, own in enumerate(x.shape, len(shape) - len(x.shape)):
        if _is(shape[axis], 1) or (isinstance(own, int) and own != 1):
            shape[axis] = own
    ends = zip(x.shape, shape[len(shape) - len(x.shape) :], strict=True)
    x = _checked(place, x, [1 if _is(own, 1) else size for own, size in ends])
    return relax.op.broadcast_to(x.value, _int64(shape))


def _constant_of_shape(place: RelaxPlace, attrs: dict[str, Any], shape: Sizes) -> relax.Expr:
    value = onnx.numpy_helper.to_array(attrs["value"]) if "value" in attrs else np.zeros((), "float32")
    return relax.op.broadcast_to(relax.const(value.reshape(()), value.dtype.name), _int64(shape))


def _range(place: RelaxPlace, attrs: dict[str, Any], start: Sizes, limit: Sizes, step: Sizes) -> relax.Expr | None:
    def steps(first: Any, length: Any) -> te.Tensor:
        return te.compute([length], lambda i: first + i * step[0], "steps")

    if not isinstance(step[0], int):
        return None
    return place.builder.emit_te(steps, *_int64([start[0], _length(start[0], limit[0], step[0])]))


def _slice(place: RelaxPlace, attrs: dict[str, Any], x: GraphArray, *bounds: Sizes | None) -> relax.Expr | None:
    starts, ends, axes, steps = (*bounds, None, None, None, None)[:4]
    if starts is None or ends is None or not all(isinstance(n, int) for n in (axes or []) + (steps or [])):
        return None
    firsts, strides, shape = [0] * len(x.shape), [1] * len(x.shape), list(x.shape)
    for axis, start, end, step in zip(axes or range(len(ends)), starts, ends, steps or [1] * len(ends), strict=True):
        size, back = shape[axis], int(step < 0)
        firsts[axis], strides[axis] = _position(start, size, 0, size - back), step
        shape[axis] = _length(firsts[axis], _position(end, size, -back, size - back), step)

    def sliced(data: te.Tensor, firsts: Sizes, shape: Sizes) -> te.Tensor:
        return te.compute(shape, lambda *at: data(*(f + i * s for f, i, s in zip(firsts, at, strides, strict=True))))

    return place.builder.emit_te(sliced, x.value, _int64(firsts), _int64(shape))


def _pad(
    place: RelaxPlace, attrs: dict[str, Any], x: GraphArray, pads: Sizes | None = None, *others: GraphArray | None
) -> relax.Expr | None:
    value, axes = (*others, None, None)[:2]
    fill = 0 if value is None else constant_value(value.value)
    if pads is None or fill is None or axes is not None or attrs.get("mode", b"constant") != b"constant":
        return None
    rank = len(x.shape)

    def padded(data: te.Tensor, before: Sizes, shape: Sizes) -> te.Tensor:
        def element(*index: Any) -> Any:
            at = [i - offset for i, offset in zip(index, before, strict=True)]
            is_inside = tirx.all(*(tirx.all(i >= 0, i < size) for i, size in zip(at, data.shape, strict=True)))
            return tirx.if_then_else(is_inside, data(*at), tirx.const(fill, x.dtype))

        return te.compute(shape, element, "padded")

    shape = [simplified(size + pads[i] + pads[rank + i]) for i, size in enumerate(x.shape)]
    return place.builder.emit_te(padded, x.value, _int64(pads[:rank]), _int64(shape))


def non_zero(place: RelaxPlace, x: GraphArray) -> relax.Expr:
    """By a stable sort, which puts the places of zeros last. TVM would call NumPy, and give a tensor on the CPU."""
    shape, emit = x.shape or (1,), place.builder.emit
    flat = emit(relax.op.reshape(x.value, _int64([math.prod(shape)])))
    flags = emit(relax.op.astype(relax.op.astype(flat, "bool"), "int32"))
    count = place.number(place.array(relax.op.sum(relax.op.astype(flags, "int64"), keepdims=True)))
    order = sorting.argsort(place.array(flags), descending=True)

    def coordinates(places: te.Tensor, shape: Sizes, count: Any) -> te.Tensor:
        def element(axis: Any, i: Any) -> Any:
            rest = chosen = cast(places[i], "int64")
            for own in range(len(shape) - 1, 0, -1):
                chosen, rest = select(axis <= own, rest % shape[own], chosen), rest // shape[own]
            return select(axis == 0, rest, chosen)

        return te.compute([len(shape), count], element, "coordinates")

    return place.builder.emit_te(coordinates, order.value, _int64(shape), count)


def gather(place: RelaxPlace, x: GraphArray, indices: GraphArray, axis: int) -> relax.Expr:
    """An index out of range is held to it. TVM would read out of bounds, and prints a warning for each node."""
    first = axis % len(x.shape)
    last = first + len(indices.shape)

    def gathered(data: te.Tensor, chosen: te.Tensor) -> te.Tensor:
        def element(*at: Any) -> Any:
            index, size = cast(chosen(*at[first:last]), "int64"), data.shape[first]
            return data(*at[:first], clamp(select(index < 0, index + size, index), 0, size - 1), *at[last:])

        return te.compute([*data.shape[:first], *chosen.shape, *data.shape[first + 1 :]], element, "gathered")

    return place.builder.emit_te(gathered, x.value, indices.value)


def compress(place: RelaxPlace, x: GraphArray, condition: GraphArray, axis: int | None) -> relax.Expr:
    data = x if axis is not None else place.array(relax.op.reshape(x.value, _int64([math.prod(x.shape)])))
    return gather(place, data, place.array(relax.op.squeeze(non_zero(place, condition), [0])), axis or 0)


def _position(index: Any, size: Any, least: Any, most: Any) -> Any:
    """An end of a slice, counted from the front and held to its range."""
    index = cast(min(max(index, -_FAR), _FAR) if isinstance(index, int) else index, "int64")
    return simplified(tirx.min(tirx.max(select(index < 0, index + size, index), least), most))


def _length(start: Any, end: Any, step: int) -> Any:
    distance = cast(end - start if step > 0 else start - end, "int64")
    return simplified(tirx.max((distance + (abs(step) - 1)) // abs(step), 0))


def _is(size: Any, number: int) -> bool:
    return isinstance(size := simplified(size), int) and size == number


def _int64(sizes: Any) -> Sizes:
    return [cast(size, "int64") for size in sizes]


CONVERTERS: dict[str, tuple[Callable[..., relax.Expr | None], range]] = {
    "ConstantOfShape": (_constant_of_shape, range(1)),
    "Expand": (_expand, range(1, 2)),
    "Pad": (_pad, range(1, 2)),
    "Range": (_range, range(3)),
    "Reshape": (_reshape, range(1, 2)),
    "Slice": (_slice, range(1, 5)),
    "Squeeze": (_squeeze, range(1, 2)),
}
"""With the places of the inputs that give sizes."""
