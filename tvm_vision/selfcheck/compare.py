"""Comparing a result with the expected one."""

from typing import Any

import numpy as np


def assert_same(found: Any, expected: Any, tolerance: float = 0.0, name: str = "result") -> None:
    """Types, shapes and integers must be equal. Floats may differ by `tolerance` times their scale, at least 1."""
    if isinstance(expected, tuple):
        fields = getattr(expected, "_fields", range(len(expected)))
        for field, part, wanted in zip(fields, found, expected, strict=True):
            assert_same(part, wanted, tolerance, f"{name}.{field}")
        return
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        raise AssertionError(f"{name} is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}")
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(found, expected, name)
        return
    with np.errstate(invalid="ignore"):
        found, expected = found.astype("float64"), expected.astype("float64")
    # A row's values come from sums of one another, so they share the error of the largest.
    scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(-1, keepdims=True, initial=1)
    is_close = np.isclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    np.testing.assert_array_equal(np.where(is_close, expected, found), expected, name)
