"""Running a compiled module on the arrays of one place."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

from . import shutdown
from .bare_call import raised_error
from .place import NEEDS_COMPACT_COPIES, Array, ArrayPlace
from .python_call import PythonCall
from .signature import Signature


class NativeRunner:
    """Tries the module's own Python function, and else allocates the results and leaves the rest to its `call`.

    Python checks only what the module has refused.
    """

    def __init__(
        self, place: ArrayPlace, signature: Signature, call: Callable[..., int], python_call: PythonCall | None
    ) -> None:
        self._place = place
        self._signature = signature
        self._native = call
        self._call = place.enter(call)
        self._python_call = python_call
        allocators = [place.allocator(result.dtype) for result in signature.results]
        self._allocate = signature.allocation(allocators)
        self._allocate_list = signature.allocation([*allocators[:-1], None])

    def run(self, arguments: Sequence[Any], returns_length: bool = False) -> list[Any]:
        """With `returns_length`, the module has no array for its last result, so it synchronizes and returns that."""
        shutdown.calls.append(None)
        try:
            if shutdown.has_begun:
                shutdown.leave()
            if self._python_call and (results := self._python_call(arguments, returns_length)) is not None:
                if not results:
                    raise raised_error()
                return results
            results = self._allocate_list(arguments) if returns_length else self._allocate(arguments)
            if (outcome := self._call(*arguments, *results)) < 0:
                outcome = self._try_again(outcome, arguments, results)
        except Exception:
            explain(self._place, self._signature, arguments)
            raise
        finally:
            shutdown.calls.pop()
        if returns_length:
            results[-1] = ctypes.c_int32(outcome).value
        return results

    def run_trimmed(self, arguments: Sequence[Any]) -> Array:
        results = self.run(arguments, True)
        if len(results) == 2:
            return self._place.trim(results[0], results[1])
        return [self._place.trim(result, results[-1]) for result in results[:-1]]

    def run_counted(self, arguments: Sequence[Any]) -> list[Any]:
        return self.run(arguments, True)

    def _try_again(self, outcome: int, arguments: Sequence[Any], results: Sequence[Any]) -> int:
        if outcome == NEEDS_COMPACT_COPIES:
            arguments = compacted(self._place, self._signature, arguments)
        if outcome <= NEEDS_COMPACT_COPIES:
            outcome = self._place.call(self._native, *arguments, *results)
        if outcome < 0:
            raise ValueError(f"the module has refused its arguments, {', '.join(map(_brief, arguments))}")
        return outcome


def explain(place: ArrayPlace, signature: Signature, arguments: Sequence[Any]) -> None:
    """Raises the error that names what is wrong with a call, if anything is."""
    for parameter, argument in zip(signature.arguments, arguments, strict=True):
        if parameter.shape is None:
            continue
        is_constant = parameter.access == "constant"
        if not (is_constant and str(argument.device) == "cpu") and not place.holds(argument):
            raise place.refuse(parameter.called, argument) from None
        if is_constant and str(argument.device).startswith("cpu") and parameter.dtype in ("float32", "float64"):
            check_finite(parameter.called, argument if _is_numpy(argument) else place.to_numpy(argument))
    try:
        signature.check(arguments)
    except ValueError as error:
        raise error from None


def check_finite(name: str, values: Any) -> None:
    if len(wrong := values[~sys.modules["numpy"].isfinite(values)]):
        raise ValueError(f"{name}: expected finite numbers, got {wrong[0]}") from None


def compacted(place: ArrayPlace, signature: Signature, arguments: Sequence[Any]) -> list[Any]:
    """Constants from the host are compact already."""
    return [
        value if parameter.shape is None or (_is_numpy(value) and place.library != "NumPy")
        else place.compact(parameter.called, value)
        for parameter, value in zip(signature.arguments, arguments, strict=True)
    ]  # fmt: skip


def _is_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy"


def _brief(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else repr(value)
