"""COCO's compressed run-length encoding of a mask, which `pycocotools.mask.decode` reads."""

from collections.abc import Iterator
from typing import Any

import numpy as np

_BITS = 5
_MORE = 1 << _BITS


def encode_mask(mask: np.ndarray) -> dict[str, Any]:
    """Runs go down each column in turn, and the first is of background."""
    changes = np.flatnonzero(np.diff(mask.ravel(order="F").astype(bool), prepend=False))
    runs = np.diff(changes, prepend=0, append=mask.size)
    runs[3:] = runs[3:] - runs[1:-2]  # From the fourth on, each is stored as its change from the last of its kind.
    return {"size": list(mask.shape), "counts": "".join(letter for run in runs.tolist() for letter in _letters(run))}


def _letters(value: int) -> Iterator[str]:
    """Signed LEB128 with five bits to a letter, counted from "0"."""
    while not -_MORE // 2 <= value < _MORE // 2:
        yield chr(ord("0") + _MORE + value % _MORE)
        value >>= _BITS
    yield chr(ord("0") + value % _MORE)
