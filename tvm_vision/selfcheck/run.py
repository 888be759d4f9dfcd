"""Running the samples on a device."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import sched_getaffinity
from typing import Any

import numpy as np

import tvm_vision
from tvm_vision import reference
from tvm_vision.runtime.place import ArrayPlace

from .compare import assert_same
from .samples import SAMPLES, Sample


def check(place: ArrayPlace, operators: Sequence[str] = ()) -> Iterator[tuple[str, str | None]]:
    """Each operator's name, and what is wrong with it, if anything."""
    if unknown := set(operators) - set(SAMPLES):
        raise ValueError(f"unknown operator {min(unknown)!r}: expected one of {', '.join(SAMPLES)}")
    names = operators or list(SAMPLES)
    # Threads let the modules compile in parallel.
    with ThreadPoolExecutor(len(sched_getaffinity(0))) as pool:
        yield from zip(names, pool.map(lambda name: problem(place, name, SAMPLES[name]), names), strict=True)


def problem(place: ArrayPlace, operator: str, make: Callable[[np.random.Generator], Sample]) -> str | None:
    """How the result of a seeded call differs from the reference's, if it does."""
    arguments, options, tolerance = make(np.random.default_rng(0))
    found = getattr(tvm_vision, operator)(*_moved(arguments, place.from_numpy), **options)
    found = tuple(map(place.to_numpy, found)) if isinstance(found, tuple) else place.to_numpy(found)
    try:
        assert_same(found, getattr(reference, operator)(*arguments, **options), tolerance)
    except AssertionError as error:
        return " ".join(str(error).split())[:300]
    return None


def _moved(value: Any, move: Callable[[np.ndarray], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_moved(item, move) for item in value)
    return move(value) if isinstance(value, np.ndarray) else value
