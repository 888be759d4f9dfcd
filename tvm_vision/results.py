"""The named tuples that operators return."""

from typing import Any, NamedTuple

INVALID_TABLES = -(2**31)
"""The count of a frame whose plan or cascade has failed its check on the device."""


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

    def trimmed(self) -> list["Detections"]:
        """Each image's rows without the padding, as views. `count` becomes an int. On a GPU this synchronizes."""
        return _trimmed(self)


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

    def trimmed(self) -> list["Segments"]:
        """Each image's rows without the padding, as views. `count` becomes an int. On a GPU this synchronizes."""
        return _trimmed(self)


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

    def trimmed(self) -> list["Poses"]:
        """Each image's rows without the padding, as views. `count` becomes an int. On a GPU this synchronizes."""
        return _trimmed(self)


class Assignment(NamedTuple):
    """Each anchor's training target, in the order of Ultralytics' assigner. As there, background has target 0."""

    labels: Any
    """int64 [B, N]: its target's class, or C if `targets` is empty."""
    boxes: Any
    """[B, N, 4]: its target's box."""
    scores: Any
    """[B, N, C]: its normalized metric in its target's class, and otherwise 0."""
    foreground: Any
    """bool [B, N]: whether it has a target."""
    indices: Any
    """int64 [B, N]: which of the image's targets that is."""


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

    def trimmed(self) -> list["Proposals"]:
        """Each image's rows without the repeats, as views. `count` becomes an int. On a GPU this synchronizes."""
        rois, scores, count = map(_sliceable, self)
        rows = len(scores) // max(len(count), 1)
        spans = [slice(b * rows, b * rows + n) for b, n in enumerate(count.tolist())]
        return [Proposals(rois[span], scores[span], span.stop - span.start) for span in spans]


class CascadeBoxes(NamedTuple):
    """What a cascade finds in each frame, in the order of `Cascade.detect`. Rows past `count` hold 0."""

    boxes: Any
    """int32 [B, M, 4] as x, y, w, h."""
    neighbors: Any
    """int32 [B, M]: how many windows found each."""
    count: Any
    """int32 [B]. For a frame with more than `max_hits` hits it is minus their number, and there are no boxes."""

    def trimmed(self) -> list["CascadeBoxes"]:
        """Each image's rows without the padding, as views. `count` becomes an int. On a GPU this synchronizes."""
        return _trimmed(self)


class HogBoxes(NamedTuple):
    """What a HOG detector finds in each frame, in the order of `hog_detect`. Rows past `count` hold 0."""

    boxes: Any
    """int32 [B, M, 4] as x, y, w, h."""
    scores: Any
    """float32 [B, M]"""
    count: Any
    """int32 [B]"""

    def trimmed(self) -> list["HogBoxes"]:
        """Each image's rows without the padding, as views. `count` becomes an int. On a GPU this synchronizes."""
        return _trimmed(self)


def _trimmed(result: Any) -> list[Any]:
    fields = {name: _sliceable(array) for name, array in result._asdict().items()}
    counts = fields.pop("count").tolist()
    if INVALID_TABLES in counts:
        raise ValueError("the plan or the cascade's tables are not valid for these frames")
    if (hits := -min(counts, default=0)) > 0:
        raise ValueError(f"frame {counts.index(-hits)} has {hits} hits, which is more than max_hits")
    return [
        type(result)(count=n, **{name: array[b, :n] for name, array in fields.items()}) for b, n in enumerate(counts)
    ]


def _sliceable(array: Any) -> Any:
    """TVM's tensors have no views, so they become NumPy arrays."""
    return array if hasattr(array, "tolist") else array.numpy()
