"""Haar features, and the decision stumps that boosting picks among them."""

from typing import Any

import numpy as np

from tvm_vision.results import Stumps
from tvm_vision.runtime.place import Place
from tvm_vision.runtime.places import place_of
from tvm_vision.runtime.signature import check_size

from .. import checks
from ..call import call
from ..kinds import Array, Constant
from ..registry import operator

_PATTERNS = (
    ((2, 1), [(1, 0)], [(0, 0)]),
    ((1, 2), [(0, 1)], [(0, 0)]),
    ((3, 1), [(1, 0)], [(0, 0), (2, 0)]),
    ((1, 3), [(0, 1)], [(0, 0), (0, 2)]),
    ((2, 2), [(1, 0), (0, 1)], [(0, 0), (1, 1)]),
)
"""For each type of feature: its grid of equal cells, its positive cells and its negative ones."""
_MAX_VALUE = {dtype: np.iinfo(dtype).max for dtype in checks.INTEGERS}


def haar_feature_set(width: int, height: int) -> np.ndarray:
    """Every feature of scikit-image's five types that fits a window, in its order.

    Args:
        width, height: The window's size in pixels.

    Returns:
        int32 [F, 2, 2, 4]. The axes are the feature, positive or negative, two rectangles, and (x, y, w, h). Unused
        rectangles are zero. F is 162,336 for 24 x 24.
    """
    width, height = checks.integer("width", width), checks.integer("height", height)
    counts = [_placements(width, across) * _placements(height, down) for (across, down), *_ in _PATTERNS]
    check_size(f"the features of a {width} x {height} window", (sum(counts), 2, 2, 4))
    features = np.zeros((sum(counts), 2, 2, 4), "int32")
    for part, ((across, down), *signs) in zip(np.split(features, np.cumsum(counts)[:-1]), _PATTERNS, strict=True):
        if not len(part):
            continue
        y, x, h, w = np.ogrid[:height, :width, : height // down + 1, : width // across + 1]
        y, x, h, w = np.nonzero(((h > 0) & (y + down * h <= height)) & ((w > 0) & (x + across * w <= width)))
        for sign, cells in enumerate(signs):
            for rectangle, (column, row) in enumerate(cells):
                part[:, sign, rectangle] = np.stack([x + column * w, y + row * h, w, h], 1)
    return features


def _placements(length: int, cells: int) -> int:
    """The number of positions and sizes at which a row of `cells` equal cells fits a length."""
    sizes = length // cells
    return sizes * (length + 1) - cells * sizes * (sizes + 1) // 2


@operator
def haar_features(integral: Array, features: Constant) -> Array:
    """The value of each Haar feature in each image: the sum over its positive rectangles minus that over the others.

    Args:
        integral: Integers [N, H + 1, W + 1], from `integral_image`.
        features: Integers [F, 2, 2, 4], as from `haar_feature_set`. A rectangle outside the image is an error, unless
            `features` is on a GPU, where it is clipped at the edge.

    Returns:
        int32 [F, N]. A value that does not fit, as 64-bit sums allow, is an error on the CPU and wraps on a GPU.
    """
    place = place_of(integral, "integral")
    integral, dtype = checks.tensor(place, "integral", integral, checks.INTEGERS, "N", "H + 1", "W + 1")
    _, rows, columns = integral.shape
    if checks.is_host_value(features):
        host = place_of(features := np.asarray(features), "features")
        features, _ = checks.tensor(host, "features", features, checks.INTEGERS, "F", 2, 2, 4)
        _check_rectangles(features, columns - 1, rows - 1)
        features, feature_dtype = checks.constant(place, "features", features, "int32")
    else:
        features, feature_dtype = checks.tensor(place, "features", features, checks.INTEGERS, "F", 2, 2, 4)
        if place.is_host:
            _check_rectangles(place.to_numpy(features), columns - 1, rows - 1)
    if place.is_host and dtype in ("int64", "uint64"):
        on_host = features if isinstance(features, np.ndarray) else place.to_numpy(features)
        _check_values(place.to_numpy(integral), on_host)
    return call(place, "haar_features", integral, features, dtype=dtype, feature_dtype=feature_dtype)[0]


def _check_rectangles(features: np.ndarray, width: Any, height: Any) -> None:
    for axis, length in enumerate((width, height)):
        start, size = (features[..., i].astype("int64") for i in (axis, axis + 2))
        if (
            type(length) is int
            and length >= 0
            and (outside := (start < 0) | (size < 0) | (size > length - start)).any()
        ):
            index = np.unravel_index(outside.argmax(), outside.shape)
            raise ValueError(
                f"features: expected rectangles within {width} x {height} pixels, "
                f"got (x, y, w, h) = {tuple(features[index].tolist())} in feature {index[0]}"
            )


def _check_values(integral: np.ndarray, features: np.ndarray) -> None:
    """Only the features that are large enough to overflow are computed."""
    tables = integral.astype("int64", copy=False)
    largest_pixel = np.abs(np.diff(np.diff(tables, axis=1), axis=2)).max(initial=0)
    areas = features[..., 2:].prod(-1, "float64").sum((1, 2))
    x, y, w, h = np.moveaxis(features[areas * largest_pixel > _MAX_VALUE["int32"]].astype("int64"), -1, 0)
    for table in tables if len(x) else ():
        sums = (table[y + h, x + w] - table[y + h, x] - table[y, x + w] + table[y, x]).sum(2)
        values = sums[:, 0] - sums[:, 1]
        _require("integral", values, values == values.astype("int32"), "features whose values fit int32")


@operator
def best_stumps(values: Array, order: Array, labels: Constant, weights: Constant) -> Stumps:
    """For each feature, the threshold and polarity with the least weighted error.

    A threshold lies midway between two values, or below them all. Of equally good stumps, the one with the lowest
    threshold is returned. The numbers in arrays on a GPU are not checked.

    Args:
        values: Finite numbers [F, N]: each feature's value on each sample.
        order: [F, N]: `argsort(values)`, in any integer type. A narrower type is faster to read.
        labels: [N]: 0 or 1 for each sample.
        weights: [N]: a finite number of at least 0 for each sample.

    Returns:
        A stump for each of the F features.
    """
    place = place_of(values, "values")
    values, dtype = checks.tensor(place, "values", values, checks.NUMBERS)
    order, order_dtype = checks.tensor(place, "order", order, checks.INTEGERS)
    if len(shape := values.shape) != 2 or place.is_host:
        checks.check_shape("values", shape, ("F", "N"))
        checks.check_shape("order", order.shape, shape)
    if type(samples := shape[1]) is int and samples - 1 > _MAX_VALUE[order_dtype]:
        raise TypeError(f"order: expected a type that holds {samples - 1}, got {order_dtype}")
    if (found := _visible(place, "labels", labels)) is not None:
        _require("labels", found, (found == 0) | (found == 1), "0 or 1")
    if (found := _visible(place, "weights", weights)) is not None:
        _require("weights", found, (found >= 0) & (found < np.inf), "finite numbers of at least 0")
    if place.is_host:
        _check_matrices(place, values, order, dtype)
    labels, label_dtype = checks.constant(place, "labels", labels, "uint8", checks.ORDERED)
    weights, weight_dtype = checks.constant(place, "weights", weights, "float64")
    types = {"dtype": dtype, "order_dtype": order_dtype, "label_dtype": label_dtype, "weight_dtype": weight_dtype}
    return Stumps(*call(place, "best_stumps", values, order, labels, weights, **types))


def _visible(place: Place, name: str, values: Any) -> np.ndarray | None:
    """An argument's values on the host, or None if reading them would synchronize with a GPU."""
    if checks.is_host_value(values):
        return checks.host_array(name, values, "float64")
    return _on_host(place, *place.take(name, values)) if place.is_host else None


def _on_host(place: Place, array: Array, dtype: str) -> np.ndarray | None:
    """NumPy has no bfloat16 of its own, so such an array goes unchecked."""
    return None if dtype == "bfloat16" else place.to_numpy(array)


def _check_matrices(place: Place, values: Array, order: Array, dtype: str) -> None:
    indices = place.to_numpy(order)
    samples = order.shape[1]
    if indices.size and indices.view(f"u{indices.itemsize}").max() >= samples:
        _require("order", indices, (indices >= 0) & (indices < samples), f"indices from 0 to {samples - 1}")
    if dtype in checks.FLOATS and (found := _on_host(place, values, dtype)) is not None:
        _require("values", found, np.isfinite(found), "finite numbers")


def _require(name: str, values: np.ndarray, is_valid: np.ndarray, expected: str) -> None:
    if not is_valid.all():
        raise ValueError(f"{name}: expected {expected}, got {values[~is_valid][0]}")
