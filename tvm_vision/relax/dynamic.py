"""ONNX's operators that take sizes, which around an NMS are symbols. TVM's converters lose or refuse such sizes.

A converter takes tensors as `GraphArray`s, and the inputs that give sizes as lists of integers and expressions. It
returns None for a case that it leaves to TVM.
"""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax, s_tir, te, tirx

from tvm_vision.api.graph import GraphArray
from tvm_vision.language.expr import cast, select

from .attributes import Attributes
from .calls import OPAQUE, constant_value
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

    return place.builder.emit_te(sizes_tensor, int64s(sizes.ravel().tolist()))


def read(place: RelaxPlace, sizes: relax.Expr) -> np.ndarray:
    """The reverse of `tensor_of`. It synchronizes. A size may be negative and a symbol may not, so they are shifted."""
    array = place.array(sizes)
    if not isinstance(length := math.prod(array.shape), int):
        raise ValueError("the number of its sizes is known only at run time")
    if "int" not in array.dtype:
        raise ValueError("its scales are known only at run time")
    wide = place.astype(place.reshape(array, [length]), "int64").value
    least, most = relax.const(-_SHIFT, "int64"), relax.const(_SHIFT, "int64")
    shifted = place.array(relax.op.add(relax.op.minimum(relax.op.maximum(wide, least), most), most))
    return known([symbol - _SHIFT for symbol in place.numbers(shifted, length)])


def reshaped(tensor: relax.Expr, shape: Sequence[Any]) -> relax.Expr:
    """Relax's `reshape` would take a 0 for the input's own size."""
    return (relax.op.memory.view if is_empty(shape) else relax.op.reshape)(tensor, int64s(shape))


def is_empty(shape: Sequence[Any]) -> bool:
    """Whatever its symbols stand for."""
    return any(isinstance(size, int) and size == 0 for size in shape)


def empty(place: RelaxPlace, shape: Sequence[Any], dtype: str) -> relax.Expr:
    """A tensor with no elements, from a function that does nothing: TVM cannot schedule its kernel for CUDA."""
    sizes = [size if isinstance(size, int) else tirx.Var("size", "int64") for size in shape]
    body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", tirx.Evaluate(0)))
    nothing = tirx.PrimFunc([tirx.decl_buffer(int64s(sizes), dtype, "empty")], body)
    function = place.builder.add_func(nothing.with_attrs({"tirx.is_scheduled": True, "op_pattern": OPAQUE}), "empty")
    return place.builder.emit(relax.call_tir(function, [], relax.TensorType(int64s(shape), dtype)))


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
    if all(are_equal(a, b) for a, b in zip(x.shape, shape, strict=True)):
        return x
    # A cast tells TVM to replace the new symbols by the old sizes, and it recurses forever if those contain them.
    unsized = relax.TensorType(ndim=len(shape), dtype=x.dtype)
    same = place.builder.emit(relax.call_pure_packed("vm.builtin.copy", x.value, ty_args=unsized))
    return place.array(place.builder.match_cast(same, relax.TensorType(shape, x.dtype)))


def _reshape(place: RelaxPlace, attrs: Attributes, x: GraphArray, shape: Sizes) -> relax.Expr:
    copies_zeros = not attrs.get("allowzero")
    shape = [x.shape[i] if _is(size, 0) and copies_zeros else size for i, size in enumerate(shape)]
    given = [size for size in shape if not _is(size, -1)]
    if not all(_is(size >= 0, 1) for size in given):  # Which size is 0 or -1 is known only at run time.
        copied = x.shape if copies_zeros else ()
        shape = [select(n == 0, copied[i], n) if i < len(copied) else n for i, n in enumerate(int64s(shape))]
        rest = math.prod(x.shape) // tirx.max(-math.prod(shape), 1)
        resolved = tensor_of(place, known([select(size < 0, rest, size) for size in shape]))
        shape = place.numbers(place.array(resolved), len(shape))
    elif len(given) < len(shape):
        # Sizes on both sides cancel, since they may be 0.
        left = list(x.shape)
        for size in list(given):
            if (same := next((i for i, own in enumerate(left) if are_equal(own, size)), None)) is not None:
                del left[same], given[next(i for i, other in enumerate(given) if other is size)]
        rest = simplified(math.prod(left) // tirx.max(cast(math.prod(given), "int64"), 1))
        shape = [rest if _is(size, -1) else size for size in shape]
    return reshaped(x.value, shape)


def _squeeze(place: RelaxPlace, attrs: Attributes, x: GraphArray, axes: Sizes | None = None) -> relax.Expr | None:
    if not axes:
        return None
    gone = {axis % len(x.shape) for axis in constants(axes, "axes")}
    return relax.op.squeeze(_checked(place, x, [1 if i in gone else n for i, n in enumerate(x.shape)]).value, [*gone])


def _expand(place: RelaxPlace, attrs: Attributes, x: GraphArray, shape: Sizes) -> relax.Expr:
    shape = [1] * (len(x.shape) - len(shape)) + shape
    for axis, own in enumerate(x.shape, len(shape) - len(x.shape)):
        if _is(shape[axis], 1) or (isinstance(own, int) and own != 1):
            shape[axis] = own
    ends = zip(x.shape, shape[len(shape) - len(x.shape) :], strict=True)
    x = _checked(place, x, [1 if _is(own, 1) else size for own, size in ends])
    return relax.op.broadcast_to(x.value, int64s(shape))


def _constant_of_shape(place: RelaxPlace, attrs: Attributes, shape: Sizes) -> relax.Expr:
    value = onnx.numpy_helper.to_array(attrs["value"]) if "value" in attrs else np.zeros((), "float32")
    return relax.op.broadcast_to(relax.const(value.reshape(()), value.dtype.name), int64s(shape))


def _range(place: RelaxPlace, attrs: Attributes, start: Sizes, limit: Sizes, step: Sizes) -> relax.Expr | None:
    def steps(first: Any, length: Any) -> te.Tensor:
        return te.compute([length], lambda i: first + i * step[0], "steps")

    if not isinstance(step[0], int):
        return None
    return place.builder.emit_te(steps, *int64s([start[0], _length(start[0], limit[0], step[0])]))


def _slice(
    place: RelaxPlace,
    attrs: Attributes,
    x: GraphArray,
    starts: Sizes,
    ends: Sizes,
    axes: Sequence[Any] | None = None,
    steps: Sequence[Any] | None = None,
) -> relax.Expr:
    axes = constants(axes or range(len(ends)), "axes")
    steps = constants(steps or [1] * len(ends), "steps")
    shape = list(x.shape)
    firsts, strides = [0] * len(shape), [1] * len(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        back = int(step < 0)
        firsts[axis] = _position(start, size, 0, size - back)
        strides[axis] = step
        shape[axis] = _length(firsts[axis], _position(end, size, -back, size - back), step)

    def sliced(data: te.Tensor, firsts: Sizes, shape: Sizes) -> te.Tensor:
        return te.compute(shape, lambda *at: data(*(f + i * s for f, i, s in zip(firsts, at, strides, strict=True))))

    return place.builder.emit_te(sliced, x.value, int64s(firsts), int64s(shape))


def _split(place: RelaxPlace, attrs: Attributes, x: GraphArray, lengths: Sizes | None = None) -> relax.Expr:
    axis = attrs.get("axis", 0)
    if not lengths:
        count = attrs.get("num_outputs", attrs["tvm_custom"]["num_outputs"])
        lengths = [simplified((x.shape[axis] + (count - 1)) // count)] * count  # The slice cuts the last one short.
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return relax.Tuple([_slice(place, attrs, x, [start], [end], [axis]) for start, end in bounds])


def _pad(
    place: RelaxPlace,
    attrs: Attributes,
    x: GraphArray,
    pads: Sizes,
    value: GraphArray | None = None,
    axes: Sizes | None = None,
) -> relax.Expr | None:
    fill = 0 if value is None else constant_value(value.value)
    if attrs.get("mode", b"constant") != b"constant":
        return None
    if fill is None:
        raise ValueError("its constant_value is known only at run time")
    count = len(pads) // 2
    return _padded(place, x, constants(axes or range(count), "axes"), pads[:count], pads[count:], fill)


def never_empty(place: RelaxPlace, x: GraphArray, axes: Sequence[int], fill: Any) -> relax.Expr:
    """With one more element along each of `axes` that may be empty."""
    axes = [axis for axis in axes if not (isinstance(x.shape[axis], int) and x.shape[axis])]
    return _padded(place, x, axes, [0] * len(axes), [1] * len(axes), fill) if axes else x.value


def _padded(
    place: RelaxPlace, x: GraphArray, axes: Sequence[int], firsts: Sizes, lasts: Sizes, fill: Any
) -> relax.Expr:
    before, shape = [0] * len(x.shape), list(x.shape)
    for axis, first, last in zip(axes, firsts, lasts, strict=True):
        before[axis] = first
        shape[axis] = simplified(shape[axis] + first + last)

    def padded(data: te.Tensor, before: Sizes, shape: Sizes) -> te.Tensor:
        def element(*index: Any) -> Any:
            at = [i - offset for i, offset in zip(index, before, strict=True)]
            is_inside = tirx.all(*(tirx.all(i >= 0, i < size) for i, size in zip(at, data.shape, strict=True)))
            return tirx.if_then_else(is_inside, data(*at), tirx.const(fill, x.dtype))

        return te.compute(shape, element, "padded")

    return place.builder.emit_te(padded, x.value, int64s(before), int64s(shape))


def _tile(place: RelaxPlace, attrs: Attributes, x: GraphArray, repeats: Sizes) -> relax.Expr:
    def tiled(data: te.Tensor, shape: Sizes) -> te.Tensor:
        return te.compute(shape, lambda *at: data(*(i % size for i, size in zip(at, data.shape, strict=True))))

    shape = [simplified(size * count) for size, count in zip(x.shape, repeats, strict=True)]
    return place.builder.emit_te(tiled, x.value, int64s(shape))


def _flatten(place: RelaxPlace, attrs: Attributes, x: GraphArray) -> relax.Expr:
    axis = attrs.get("axis", 1)
    return reshaped(x.value, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


def constants(numbers: Sequence[Any], name: str) -> Sequence[int]:
    if not all(isinstance(number, int) for number in numbers):
        raise ValueError(f"its {name} are known only at run time")
    return numbers


def _position(index: Any, size: Any, least: Any, most: Any) -> Any:
    """An end of a slice, counted from the front and clamped to its range."""
    index = cast(min(max(index, -_FAR), _FAR) if isinstance(index, int) else index, "int64")
    return simplified(tirx.min(tirx.max(select(index < 0, index + size, index), least), most))


def _length(start: Any, end: Any, step: int) -> Any:
    distance = cast(end - start if step > 0 else start - end, "int64")
    return simplified(tirx.max((distance + (abs(step) - 1)) // abs(step), 0))


def are_equal(a: Any, b: Any) -> bool:
    """Whatever their symbols stand for."""
    return _is(a - b, 0)


def _is(size: Any, number: int) -> bool:
    return isinstance(size := simplified(size), int) and size == number


def int64s(sizes: Any) -> Sizes:
    return [cast(size, "int64") for size in sizes]


CONVERTERS: dict[str, Callable[..., relax.Expr | None]] = {
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
}
SIZE_INPUTS: dict[str, Container[int]] = {
    **dict.fromkeys(("Expand", "Reshape", "Split", "Squeeze", "Tile"), (1,)),
    **{"ConstantOfShape": (0,), "Pad": (1, 3), "Range": (0, 1, 2), "Slice": (1, 2, 3, 4)},
}
"""The positions of the inputs that give sizes or axes."""
