"""Pickles of release 0.1.0 name this module's `Found`, which was a tuple of three with further attributes."""

from typing import Any, NamedTuple

from ..models import found


class _Tuple(NamedTuple):
    boxes: Any
    scores: Any
    labels: Any


class Found(_Tuple):
    """Unpickling gives today's class. Protocols 0 and 1 bypass `__new__`, and give the tuple as it was."""

    classes = masks = keypoints = turned_boxes = None

    def __new__(cls, boxes: Any, scores: Any, labels: Any) -> Any:
        return found.Found(boxes, scores, None, labels)  # type: ignore[arg-type]
