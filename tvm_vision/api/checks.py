"""Argument checks. Each error names the argument, what was expected and what was received."""

import math
import operator
import reprlib
import sys
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np

from tvm_vision.options import CHOICES
from tvm_vision.options import FLOATS as FLOATS
from tvm_vision.options import INTEGERS as INTEGERS
from tvm_vision.options import NUMBERS as NUMBERS
from tvm_vision.options import ORDERED as ORDERED
from tvm_vision.options import compute_type as compute_type
from tvm_vision.runtime.place import Array, Place
from tvm_vision.runtime.place import dtype_name as dtype_of
from tvm_vision.runtime.signature import MAX_ELEMENTS
from tvm_vision.runtime.signature import check_shape as check_shape
from tvm_vision.runtime.signature import differ as differ

T = TypeVar("T")

_HOST_VALUES = (np.ndarray, list, tuple)


def tensor(place: Place, name: str, array: Array, dtypes: Collection[str], *shape: Any) -> tuple[Array, str]:
    """An array of one of `dtypes`, and its type.

    The module checks shapes, so `shape` is for a function that reads sizes itself. A string in it is any size.
    """
    if (
        type(array) is place.torch_tensor
        and (dtype := dtype_of(array.dtype)) in dtypes
        and not (shape or array.is_neg())
    ):
        return array, dtype
    if type(array) is list or type(array) is tuple:
        values = host_array(name, array, None)
        is_widened = values.dtype.kind in "iub" and values.dtype.name not in dtypes and "float64" in dtypes
        array = place.send(values.astype("float64") if is_widened else values)
    array, dtype = place.take(name, array)
    if dtype not in dtypes:
        raise TypeError(f"{name}: expected one of {', '.join(dtypes)}, got {dtype}")
    if shape:
        check_shape(name, array.shape, shape)
    return array, dtype


def tensors(place: Place, name: str, arrays: Sequence[Array], dtypes: Collection[str]) -> tuple[Sequence[Array], str]:
    """At least one array, all of the same one of `dtypes`, and that type."""
    first = arrays[0]
    for array in arrays:
        if type(array) is not place.torch_tensor or array.dtype is not first.dtype or array.is_neg():
            break
    else:
        if (dtype := dtype_of(first.dtype)) in dtypes:
            return arrays, dtype
    first, dtype = tensor(place, f"{name}[0]", first, dtypes)
    return [first, *(tensor(place, f"{name}[{i}]", arrays[i], (dtype,))[0] for i in range(1, len(arrays)))], dtype


def needs_gradient(array: Array) -> bool:
    """Whether autograd is on and tracks an array, or any array of a list."""
    for item in array if isinstance(array, (list, tuple)) else (array,):
        if getattr(item, "requires_grad", False):
            return sys.modules["torch"].is_grad_enabled()
    return False


def detached(name: str, array: Array) -> None:
    """Refuses an input that requires a gradient, for an operator that is not differentiable. It also takes lists."""
    if needs_gradient(array):
        raise ValueError(f"{name}: requires a gradient, but this is not differentiable; detach it or use no_grad()")


def is_symbol(value: Any) -> bool:
    """Whether a scalar is a TVM expression, whose value is known only when its graph runs."""
    return hasattr(value, "ty")


def is_traced(value: Any) -> bool:
    """Whether a scalar is a symbol of TVM's or of PyTorch's."""
    return hasattr(value, "ty") or hasattr(value, "node")


def is_host_value(value: Any) -> bool:
    return isinstance(value, _HOST_VALUES)


def host_array(name: str, values: Any, dtype: str | None) -> np.ndarray:
    """A compact copy. NumPy reads None as NaN, which the module refuses in a constant."""
    try:
        array = np.array(values, dtype, order="C")
    except (ValueError, TypeError, OverflowError) as error:
        raise TypeError(f"{name}: expected an array of numbers, got {reprlib.repr(values)}") from error
    if dtype is None and array.dtype.kind not in "biuf":
        raise TypeError(f"{name}: expected an array of numbers, got {reprlib.repr(values)}")
    return array


def constant(place: Place, name: str, values: Any, dtype: str, dtypes: Collection[str] = NUMBERS) -> tuple[Array, str]:
    """A small array of numbers: one of `dtypes` that lives with the data, or host values, which become `dtype`."""
    if isinstance(values, _HOST_VALUES):
        return host_array(name, values, dtype), dtype
    return tensor(place, name, values, dtypes)


def reshaped(place: Place, values: Array, shape: Sequence[Any]) -> Array:
    """Reshapes a result of `constant`."""
    return values.reshape(shape) if type(values) is np.ndarray else place.reshape(values, shape)


def flag(name: str, value: Any) -> bool:
    """A truth value, which an array of one element has too."""
    if value is True or value is False:
        return value
    try:
        if not isinstance(value, (str, list, tuple)):
            return bool(value)
    except (ValueError, TypeError, RuntimeError):
        pass
    raise TypeError(f"{name}: expected True or False, got {_brief(value)}")


def choice(name: str, value: T, allowed: Sequence[Any] = ()) -> T:
    """One of the `allowed` values, which for a structural option are known from its name."""
    values: Sequence[T] = allowed or CHOICES[name]  # type: ignore[assignment]
    try:
        return values[values.index(value)]
    except (ValueError, RuntimeError):
        raise ValueError(f"{name}: expected one of {', '.join(map(repr, values))}, got {value!r}") from None


def real(name: str, value: Any, least: float = -math.inf) -> float:
    if type(value) is not float:
        if is_traced(value):
            return value
        try:
            value = value.__float__()
        except (AttributeError, ValueError, TypeError, RuntimeError, OverflowError):
            raise TypeError(f"{name}: expected a number, got {_brief(value)}") from None
    if not value >= least:
        raise ValueError(f"{name}: expected a number{f' of at least {least:g}' * (least > -math.inf)}, got {value}")
    return value


def integer(name: str, value: Any, least: int = 0, most: float = MAX_ELEMENTS) -> int:
    if type(value) is not int:
        if is_traced(value):
            return value
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name}: expected an integer, got {_brief(value)}") from None
    if not least <= value <= most:
        bounds = f"from {least} to {most:,}" if most < math.inf else f"of at least {least}"
        raise ValueError(f"{name}: expected an integer {bounds}, got {value}")
    return value


def limit(name: str, value: Any) -> int:
    """An upper limit that does not size any result, so it may be None or arbitrarily large."""
    if value is None:
        return MAX_ELEMENTS
    number = integer(name, value, most=math.inf)
    return min(number, MAX_ELEMENTS) if type(number) is int else number


def size_pair(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    try:
        width, height = value
    except (TypeError, ValueError):
        raise TypeError(f"{name}: expected (width, height), got {value!r}") from None
    if type(width) is type(height) is int and least <= width <= MAX_ELEMENTS >= height >= least:
        return width, height
    return integer(name, width, least), integer(name, height, least)


def dtype_name(value: Any) -> str:
    """The name of a dtype that is given as a string, or as a NumPy or PyTorch type."""
    if isinstance(value, str):
        return value
    return value.__name__ if isinstance(value, type) else str(value).removeprefix("torch.")


def _brief(value: Any) -> str:
    return f"an array of shape {list(value.shape)}" if getattr(value, "shape", ()) else reprlib.repr(value)
