"""Checks of arguments. Each error names the argument, what was expected and what came."""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from tvm_vision.options import CHOICES
from tvm_vision.options import FLOATS as FLOATS
from tvm_vision.options import INTEGERS as INTEGERS
from tvm_vision.options import NUMBERS as NUMBERS
from tvm_vision.options import compute_type as compute_type
from tvm_vision.runtime.places import Array, Place
from tvm_vision.runtime.signature import MAX_ELEMENTS

T = TypeVar("T")

_HOST_VALUES = (np.ndarray, list, tuple)


def tensor(place: Place, name: str, array: Array, dtypes: Collection[str], *shape: Any) -> tuple[Array, str]:
    """An array of one of `dtypes`, ready for a kernel, and its type. In `shape`, a string stands for any size."""
    array, dtype = place.take(name, array)
    if dtype not in dtypes:
        raise TypeError(f"{name}: expected one of {', '.join(dtypes)}, got {dtype}")
    if shape:
        check_shape(name, array.shape, shape)
    return array, dtype


def check_shape(name: str, found: Sequence[Any], expected: Sequence[Any]) -> None:
    if len(found) == len(expected):
        for size, wanted in zip(found, expected, strict=True):
            if differ(size, wanted):
                break
        else:
            return
    raise ValueError(f"{name}: expected shape [{', '.join(map(str, expected))}], got {list(found)}")


def differ(size: Any, wanted: Any) -> bool:
    """Sizes in a graph may be symbols. Those are compared when the graph runs."""
    return type(size) is int and type(wanted) is int and size != wanted


def is_symbol(value: Any) -> bool:
    """Whether a scalar is a TVM expression, whose value is known only when its graph runs."""
    return hasattr(value, "ty")


def is_host_value(value: Any) -> bool:
    return isinstance(value, _HOST_VALUES)


def host_array(name: str, values: Any, dtype: str) -> np.ndarray:
    try:
        return np.ascontiguousarray(values, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise TypeError(f"{name}: expected an array of numbers, got {values!r}") from error


def constant(place: Place, name: str, values: Any, dtype: str, *shape: Any) -> tuple[Array, str]:
    """A small array of numbers: one that lives with the data, or a list or NumPy array, which becomes `dtype`."""
    if not is_host_value(values):
        return tensor(place, name, values, NUMBERS, *shape)
    values = host_array(name, values, dtype)
    check_shape(name, values.shape, shape)
    return place.constant(values), dtype


def choice(name: str, value: T, allowed: Sequence[Any] = ()) -> T:
    """One of the `allowed` values, which for a structural option are known from its name."""
    allowed = allowed or CHOICES[name]
    try:
        return cast(T, allowed[allowed.index(value)])
    except ValueError:
        raise ValueError(f"{name}: expected one of {', '.join(map(repr, allowed))}, got {value!r}") from None


def real(name: str, value: Any, least: float = -math.inf) -> float:
    if type(value) is not float:
        if not hasattr(value, "__float__"):
            if is_symbol(value):
                return value
            raise TypeError(f"{name}: expected a number, got {value!r}")
        value = float(value)
    if not value >= least:
        raise ValueError(f"{name}: expected a number{f' of at least {least}' * (least > -math.inf)}, got {value}")
    return value


def integer(name: str, value: Any, least: int = 0, most: float = MAX_ELEMENTS) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        if is_symbol(value):
            return value
        raise TypeError(f"{name}: expected an integer, got {value!r}") from None
    if not least <= number <= most:
        bounds = f"from {least} to {most:,}" if most < math.inf else f"of at least {least}"
        raise ValueError(f"{name}: expected an integer {bounds}, got {number}")
    return number


def limit(name: str, value: Any) -> int:
    """An upper bound that sizes nothing, so it may be None or as large as the caller likes."""
    number = MAX_ELEMENTS if value is None else integer(name, value, most=math.inf)
    return min(number, MAX_ELEMENTS) if type(number) is int else number


def size_pair(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    try:
        width, height = value
    except (TypeError, ValueError):
        raise TypeError(f"{name}: expected (width, height), got {value!r}") from None
    return integer(name, width, least), integer(name, height, least)


def dtype_choice(name: str, value: Any, allowed: Sequence[str] = ()) -> str:
    """A type given by name, or as NumPy or PyTorch spell it."""
    if type(value) is not str:
        value = getattr(value, "__name__", None) or str(value).removeprefix("torch.")
    return choice(name, value, allowed)
