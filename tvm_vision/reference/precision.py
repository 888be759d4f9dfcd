"""The type that floats are computed in."""

import numpy as np


def widened(*arrays: np.ndarray) -> list[np.ndarray]:
    """The arrays in the type that they are computed in."""
    dtype = "float64" if any(array.dtype == "float64" for array in arrays) else "float32"
    return [array.astype(dtype) for array in arrays]
