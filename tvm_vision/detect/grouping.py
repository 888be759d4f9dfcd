"""OpenCV's groupRectangles: merging the windows that found one object. Boxes are integer (x, y, w, h)."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

_EPS = 0.2
_AT_ONCE = 1024
"""How many boxes are compared with the rest in one step, which bounds the memory."""


class Groups(NamedTuple):
    boxes: np.ndarray
    """int32 [K, 4]"""
    members: np.ndarray
    """int32 [K]: how many boxes went into each."""
    scores: np.ndarray
    """[K]: the best of their scores."""

    def where(self, kept: np.ndarray) -> "Groups":
        return Groups(*(field[kept] for field in self))


def group(boxes: np.ndarray, threshold: int, *, mean_dtype: str, scores: np.ndarray | None = None) -> Groups:
    """The mean of each group of more than `threshold` similar boxes, in the order of the groups' first boxes.

    A threshold of 0 leaves the boxes as they are. OpenCV takes means in float64 for HOG, and in float32 for cascades.
    """
    scores = np.zeros(len(boxes), "float32") if scores is None else scores
    if threshold <= 0 or not len(boxes):
        return Groups(boxes.astype("int32"), np.ones(len(boxes), "int32"), scores)
    labels = _label(boxes.astype("int64"))
    members = np.bincount(labels)
    sums = np.stack([np.bincount(labels, column) for column in boxes.T], 1)
    means = np.rint(sums.astype(mean_dtype) * (1 / members.astype(mean_dtype))[:, None])
    best = np.full(len(members), -np.inf, scores.dtype)
    np.maximum.at(best, labels, scores)
    groups = Groups(means.astype("int32"), members.astype("int32"), best).where(members > threshold)
    return groups.where(~_is_swallowed(groups))


def clip(groups: Groups, width: int, height: int) -> Groups:
    """The parts that lie within a picture. A box with no such part goes."""
    starts = np.maximum(groups.boxes[:, :2], 0)
    sizes = np.minimum(groups.boxes[:, :2] + groups.boxes[:, 2:], np.int32([width, height])) - starts
    return groups._replace(boxes=np.concatenate([starts, sizes], 1)).where(np.minimum(*sizes.T) > 0)


def _label(boxes: np.ndarray) -> np.ndarray:
    """Numbers the connected sets of similar boxes: those whose four edges are all near, for the smaller one's size."""
    count, (x, y, w, h) = len(boxes), boxes.T
    corners = np.stack([x, y, x + w, y + h], 1)
    tree, labels, by_size = cKDTree(corners), np.arange(count), np.argsort(w + h, kind="stable")
    for start in range(0, count, _AT_ONCE):
        part = by_size[start : start + _AT_ONCE]
        reach = _EPS * (w + h)[part[-1]] * 0.5
        near = cKDTree(corners[part]).sparse_distance_matrix(tree, reach, p=np.inf, output_type="ndarray")
        i, j = part[near["i"]], near["j"]
        similar = near["v"] <= _EPS * (np.minimum(w[i], w[j]) + np.minimum(h[i], h[j])) * 0.5
        links = labels[i[similar]], labels[j[similar]]
        graph = coo_array((np.ones(len(links[0]), bool), links), shape=(count, count))
        labels = connected_components(graph, directed=False)[1][labels]
    return np.unique(labels, return_inverse=True)[1]


def _is_swallowed(groups: Groups) -> np.ndarray:
    """Which groups lie inside a slightly widened other one, and are weak beside it."""
    starts, sizes, members = groups.boxes[:, :2], groups.boxes[:, 2:], groups.members
    slack = np.rint(sizes * _EPS)
    swallowed = np.empty(len(members), bool)
    for start in range(0, len(members), _AT_ONCE):
        i = np.arange(start, min(start + _AT_ONCE, len(members)))[:, None]
        inside = ((starts[i] >= starts - slack) & (starts[i] + sizes[i] <= starts + sizes + slack)).all(-1)
        weaker = (members > np.maximum(members[i], 3)) | (members[i] < 3)
        swallowed[i[:, 0]] = (inside & weaker & (i != np.arange(len(members)))).any(1)
    return swallowed
