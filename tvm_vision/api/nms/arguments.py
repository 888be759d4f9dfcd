"""The thresholds, limits and class filter that every function with NMS takes."""

import math
import reprlib
from typing import Any

from tvm_vision.runtime.place import Place
from tvm_vision.runtime.signature import MAX_ELEMENTS

from .. import checks

NO_THRESHOLD = math.nan
"""The score threshold that every number passes. -inf would exclude a score of -inf."""


def selection(iou: Any, score: Any, max_per_class: Any, max_output: Any) -> tuple[float, float, int, int]:
    """The run-time arguments of every operator that returns `Detections`."""
    is_plain = type(iou) is type(score) is float and type(max_output) is int and max_per_class is None
    if is_plain and iou >= 0 and score == score and 0 <= max_output <= MAX_ELEMENTS:
        return iou, score, MAX_ELEMENTS, max_output
    return (
        checks.real("iou_threshold", iou, 0.0),
        NO_THRESHOLD if score is None else checks.real("score_threshold", score),
        checks.limit("max_per_class", max_per_class),
        checks.integer("max_output", max_output),
    )


def class_list(place: Place, classes: Any) -> tuple[tuple[Any, ...], str | None]:
    """The argument that lists the classes to keep, if there is one, and its type."""
    if classes is None:
        return (), None
    if not checks.is_host_value(classes):
        if not getattr(classes, "shape", ()):
            raise TypeError(f"classes: expected a list of class numbers, got {reprlib.repr(classes)}")
        listed, dtype = checks.tensor(place, "classes", classes, checks.NUMBERS)
        return (listed,), dtype
    values = checks.host_array("classes", classes, None)
    if values.ndim != 1 or not all(type(c) is int and 0 <= c <= MAX_ELEMENTS for c in values.tolist()):
        raise ValueError(f"classes: expected a list of class numbers from 0 up, got {reprlib.repr(classes)}")
    return (values.astype("int32"),), "int32"
