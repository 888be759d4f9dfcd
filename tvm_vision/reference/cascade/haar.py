"""Haar features and decision stumps."""

import itertools
from typing import Any

import numpy as np

from tvm_vision.results import Stumps

from ..registry import register


@register
def haar_feature_set(width: int, height: int) -> np.ndarray:
    features = []
    for across, down in ((2, 1), (1, 2), (3, 1), (1, 3), (2, 2)):
        for y, x in itertools.product(range(height), range(width)):
            for h, w in itertools.product(range(1, (height - y) // down + 1), range(1, (width - x) // across + 1)):
                cells = [(i, j) for j in range(down) for i in range(across)]
                signs = [[(x + i * w, y + j * h, w, h) for i, j in cells if (i + j) % 2 == odd] for odd in (1, 0)]
                features.append([[*rectangles, (0, 0, 0, 0)][:2] for rectangles in signs])
    return np.array(features, "int32").reshape(-1, 2, 2, 4)


@register
def haar_features(integral: np.ndarray, features: Any) -> np.ndarray:
    table = np.moveaxis(integral, 0, -1).astype("int64")
    x, y, w, h = np.moveaxis(np.asarray(features, "int64"), -1, 0)
    sums = table[y + h, x + w] - table[y + h, x] - table[y, x + w] + table[y, x]
    return (sums[:, 0].sum(1) - sums[:, 1].sum(1)).astype("int32")


@register
def best_stumps(values: np.ndarray, order: np.ndarray, labels: Any, weights: Any) -> Stumps:
    """Weights are rounded to integer units, scaled so that the greatest weight has 2^60 // N of them."""
    labels = np.asarray(labels) != 0
    weights = np.asarray(weights, "float64")
    stumps = Stumps(np.zeros(len(values)), np.ones(len(values), "int32"), np.zeros(len(values)))
    if not len(weights):
        return stumps
    max_weight = weights.max()
    max_units = float(2**60 // len(weights))
    units = (weights / (max_weight or 1) * max_units).astype("int64")
    for feature, (row, indices) in enumerate(zip(values.astype("float64"), order, strict=True)):
        row = row[indices]
        ones, zeros = (units * labels)[indices], (units * ~labels)[indices]
        ones_left, zeros_left = ones.cumsum() - ones, zeros.cumsum() - zeros
        errors = np.stack([zeros_left + ones.sum() - ones_left, ones_left + zeros.sum() - zeros_left], 1)
        splits = np.flatnonzero(np.concatenate([[True], row[1:] > row[:-1]]))
        best, flipped = divmod(errors[splits].argmin(), 2)
        rank = splits[best]
        below, above = row[rank - 1], row[rank]
        if rank == 0:
            threshold = above - max(abs(above), 1)
        elif not below < (threshold := below / 2 + above / 2) < above:
            threshold = below if flipped else above
        stumps.threshold[feature] = threshold
        stumps.polarity[feature] = -1 if flipped else 1
        stumps.error[feature] = errors[rank, flipped] / max_units * max_weight
    return stumps
