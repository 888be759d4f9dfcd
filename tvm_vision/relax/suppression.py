"""ONNX's form of NMS in a Relax graph, for the importer and for the pass."""

from typing import Any

from tvm_vision.api import checks
from tvm_vision.api.call import call
from tvm_vision.api.graph import GraphArray

from .calls import constant_value
from .place import RelaxPlace

_MOST_FIXED_CAPACITY = 4096
"""Relax allocates for the upper bound of a size. With `min(limit, N)` that is the limit, which may be billions."""


def all_class_nms(place: RelaxPlace, inputs: list[Any], **options: bool) -> list[GraphArray]:
    """The padded results, from boxes, scores, and tensors of one value for the limit and the two thresholds."""
    boxes, dtype = checks.tensor(place, "boxes", place.array(inputs[0]), checks.FLOATS, "B", "N", 4)
    scores, _ = checks.tensor(place, "scores", place.array(inputs[1]), [dtype], boxes.shape[0], "C", boxes.shape[1])
    limit = place.single(inputs[2], "int64")
    thresholds = [place.single(value, checks.compute_type(dtype)) for value in inputs[3:]]
    if (known := constant_value(thresholds[0].value)) is not None:
        checks.real("iou_threshold", known, 0)
    capacity = place.count(limit)
    if isinstance(capacity, int) and capacity > _MOST_FIXED_CAPACITY:
        capacity = boxes.shape[1]
    return call(place, "all_class_nms", boxes, scores, limit, *thresholds, capacity, dtype=dtype, **options)
