"""The named tuples that operators return."""

from typing import Any, NamedTuple


class Sorted(NamedTuple):
    """Values in order along an axis, and where along it each one was."""

    values: Any
    """In the type of the input."""
    indices: Any
    """Of the same shape, in `index_dtype`."""


class Detections(NamedTuple):
    """Each image's detections, best first. Rows past `count` hold 0, and -1 in `classes` and `indices`."""

    boxes: Any
    """[B, M, 4] as x1, y1, x2, y2. Rotated boxes are [B, M, 5] as cx, cy, w, h, degrees."""
    scores: Any
    """[B, M]"""
    classes: Any
    """int32 [B, M]"""
    indices: Any
    """int32 [B, M]: which of the input's boxes each one is."""
    count: Any
    """int32 [B]"""


class Rescored(NamedTuple):
    """The boxes that soft NMS takes, in that order. Their number depends on the data."""

    scores: Any
    """[K]: each one's score when it was taken."""
    indices: Any
    """int64 [K]"""


class Segments(NamedTuple):
    """The fields of `Detections`, and a mask for each row."""

    boxes: Any
    """[B, M, 4] as x1, y1, x2, y2."""
    scores: Any
    """[B, M]"""
    classes: Any
    """int32 [B, M]"""
    indices: Any
    """int32 [B, M]: which of the input's boxes each one is."""
    count: Any
    """int32 [B]"""
    masks: Any
    """bool [B, M, H, W], in the same pixels as the boxes. Rows past `count` are False."""


class Poses(NamedTuple):
    """The fields of `Detections`, and keypoints for each row."""

    boxes: Any
    """[B, M, 4] as x1, y1, x2, y2."""
    scores: Any
    """[B, M]"""
    classes: Any
    """int32 [B, M]"""
    indices: Any
    """int32 [B, M]: which of the input's boxes each one is."""
    count: Any
    """int32 [B]"""
    keypoints: Any
    """[B, M, K, D]: x and y in the same pixels as the boxes, and then any confidence. Rows past `count` hold 0."""


class Stumps(NamedTuple):
    """For each feature, the stump that says 1 where `polarity * value < polarity * threshold`."""

    threshold: Any
    """float64 [F]"""
    polarity: Any
    """int32 [F]: 1 or -1."""
    error: Any
    """float64 [F]: the weight that it gets wrong."""


class Proposals(NamedTuple):
    """The same number of rows for each image. An image with fewer proposals repeats them, in order."""

    rois: Any
    """[B * rows, 5] as image number, x1, y1, x2, y2."""
    scores: Any
    """[B * rows]"""
    count: Any
    """int32 [B]: how many of each image's rows come before the first repeat."""


class CascadeBoxes(NamedTuple):
    """What a cascade finds in each frame, in the order of `Cascade.detect`. Rows past `count` hold 0."""

    boxes: Any
    """int32 [B, M, 4] as x, y, w, h."""
    neighbors: Any
    """int32 [B, M]: how many windows found each."""
    count: Any
    """int32 [B]. For a frame with more than `max_hits` hits it is minus their number, and there are no boxes."""


class HogBoxes(NamedTuple):
    """What a HOG detector finds in each frame, in the order of `hog_detect`. Rows past `count` hold 0."""

    boxes: Any
    """int32 [B, M, 4] as x, y, w, h."""
    scores: Any
    """float32 [B, M]"""
    count: Any
    """int32 [B]"""
