"""Each of Relay's operators that the pass replaces, in terms of ours.

A converter gets the original call and its arguments, and returns an expression of the same type. Where ours would not
give Relay's result it raises a `ValueError` or a `TypeError`, as the public functions do.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from tvm import relay

from tvm_vision.api import checks
from tvm_vision.api.call import call
from tvm_vision.api.graph import GraphArray
from tvm_vision.api.rcnn import proposal, rois
from tvm_vision.api.sort import sorting
from tvm_vision.runtime.signature import MAX_ELEMENTS

from .library import RelayPlace
from .shapes import TensorType

Convert = Callable[..., relay.Expr]
IsFaster = Callable[[relay.Call, bool], bool]


class Converter(NamedTuple):
    operator: str
    """Ours, which the folder has to have."""
    convert: Convert
    is_faster: IsFaster
    """Than Relay's, given the call and whether it is for CUDA. scripts/benchmark_relay.py measures that."""


CONVERTERS: dict[str, Converter] = {}
"""By the name of Relay's operator."""

_VALID_COUNTS = "vision.get_valid_counts"
_MULTIBOX = "vision.multibox_transform_loc"
_MIN_ROI_ALIGN_CHANNELS = 32
"""The gain over Relay shrinks with the channels. On an H100, for 300 boxes, it is 2.7x in 128 and 1.5x in 32."""


def _replaces(name: str, *, by: str, is_faster: IsFaster = lambda *_: True) -> Callable[[Convert], Convert]:
    return lambda convert: CONVERTERS.setdefault(name, Converter(by, convert, is_faster)).convert


@_replaces("vision.proposal", by="proposal")
def _proposal(place: RelayPlace, node: relay.Call, *arrays: GraphArray) -> relay.Expr:
    numbers = ("feature_stride", "threshold", "rpn_post_nms_top_n", "rpn_min_size", "iou_loss")
    options = {name: getattr(node.attrs, name) for name in numbers}
    options |= {name: [number.value for number in getattr(node.attrs, name)] for name in ("scales", "ratios")}
    return proposal.proposal(*arrays, rpn_pre_nms_top_n=max(node.attrs.rpn_pre_nms_top_n, -1), **options).rois.value


def _roi_align_is_faster(node: relay.Call, is_for_cuda: bool) -> bool:
    """NHWC needs a transpose on either side, which on CUDA costs about as much as ours saves."""
    layout = node.attrs.layout
    channels = TensorType.of(node.args[0].checked_type).shape[layout.index("C")]
    return (channels is None or channels >= _MIN_ROI_ALIGN_CHANNELS) and not (is_for_cuda and layout == "NHWC")


@_replaces("vision.roi_align", by="roi_align", is_faster=_roi_align_is_faster)
def _roi_align(place: RelayPlace, node: relay.Call, features: GraphArray, boxes: GraphArray) -> relay.Expr:
    if node.attrs.mode != "avg":
        raise ValueError(f"expected the mode 'avg', got {node.attrs.mode!r}")
    layout = node.attrs.layout
    features = place.transpose(features, [layout.index(axis) for axis in "NCHW"])
    size = [int(side) for side in node.attrs.pooled_size]
    pooled = rois.roi_align(features, boxes, size, node.attrs.spatial_scale, max(node.attrs.sample_ratio, -1))
    return place.transpose(pooled, ["NCHW".index(axis) for axis in layout]).value


@_replaces(_MULTIBOX, by="relay_multibox", is_faster=lambda node, is_for_cuda: is_for_cuda)
def _multibox(place: RelayPlace, node: relay.Call, *arrays: GraphArray) -> relay.Expr:
    variances = [variance.value for variance in node.attrs.variances]
    scalars = node.attrs.threshold, *variances, node.attrs.clip, node.attrs.keep_background
    (rows,) = call(place, "relay_multibox", *arrays, *scalars)
    count, rows = _without_negative_rows(place, rows)
    return relay.Tuple([rows.value, count.value])


@_replaces("sort", by="sort")
def _sort(place: RelayPlace, node: relay.Call, x: GraphArray) -> relay.Expr:
    descending = not node.attrs.is_ascend
    values, _ = _along_axis(place, x, node.attrs.axis, lambda rows: sorting.sort(rows, descending=descending))
    return values.value


@_replaces("argsort", by="argsort")
def _argsort(place: RelayPlace, node: relay.Call, x: GraphArray) -> relay.Expr:
    descending = not node.attrs.is_ascend
    (indices,) = _along_axis(place, x, node.attrs.axis, lambda rows: [sorting.argsort(rows, descending=descending)])
    return place.cast(indices, node.attrs.dtype).value


@_replaces("topk", by="topk")
def _topk(place: RelayPlace, node: relay.Call, x: GraphArray) -> relay.Expr:
    length = x.shape[node.attrs.axis]
    if length is None:  # It might turn out to be less than k, and Relay's result has k columns even then.
        raise ValueError(f"expected a static size along axis {node.attrs.axis}, got the shape {list(x.shape)}")
    k = int(node.attrs.k) if int(node.attrs.k) > 0 else length
    largest = not node.attrs.is_ascend
    values, indices = _along_axis(place, x, node.attrs.axis, lambda rows: sorting.topk(rows, k, largest=largest))
    results = {"values": values.value, "indices": place.cast(indices, node.attrs.dtype).value}
    return relay.Tuple(list(results.values())) if node.attrs.ret_type == "both" else results[node.attrs.ret_type]


def _along_axis(
    place: RelayPlace, x: GraphArray, axis: int, sort_rows: Callable[[GraphArray], Sequence[GraphArray]]
) -> list[GraphArray]:
    """Sorts any rank and axis as the rows of a matrix, which is the variant that is compiled by default."""
    order = list(range(len(x.shape)))
    order.append(order.pop(axis))
    moved = place.transpose(x, order)
    *leading, length = moved.shape
    rows = place.reshape(moved, (None if None in leading else math.prod(leading), length))
    inverse = [order.index(i) for i in range(len(order))]
    return [place.transpose(place.reshape(result, (*leading, result.shape[1])), inverse) for result in sort_rows(rows)]


@_replaces("vision.all_class_non_max_suppression", by="all_class_nms")
def _all_class_nms(
    place: RelayPlace,
    node: relay.Call,
    boxes: GraphArray,
    scores: GraphArray,
    limit: GraphArray,
    *thresholds: GraphArray,
) -> relay.Expr:
    is_static = None not in scores.shape
    known = _constant_value(limit)
    capacity = min(known, MAX_ELEMENTS) if is_static and known is not None and known > 0 else MAX_ELEMENTS
    scalars = [_as_vector(place, threshold, checks.compute_type(boxes.dtype)) for threshold in thresholds]
    per_image = node.attrs.output_format == "tensorflow"
    arguments = boxes, scores, _per_class_limit(place, limit), *scalars, capacity
    results = call(place, "all_class_nms", *arguments, dtype=boxes.dtype, centred=False, per_image=per_image)
    rows, *others = (result.value for result in results)
    # Relay's result has a row for every score, whatever the limit.
    if is_static and not per_image and (missing := math.prod(scores.shape) - results[0].shape[0]):
        rows = relay.nn.pad(rows, [(0, missing), (0, 0)], relay.const(0, "int64"))
    return relay.Tuple([rows, *others])


def _per_class_limit(place: RelayPlace, limit: GraphArray) -> GraphArray:
    """To Relay, a limit below 1 is no limit."""
    if (known := _constant_value(limit)) is not None:
        return place.from_numpy(np.array([known if known > 0 else MAX_ELEMENTS], "int64"))
    given = _as_vector(place, limit, "int64")
    is_limit = relay.greater(given.value, relay.const(0, "int64"))
    return attrs.evolve(given, value=relay.where(is_limit, given.value, relay.const([MAX_ELEMENTS], "int64")))


@_replaces(_VALID_COUNTS, by="relay_valid_counts")
def _valid_counts(place: RelayPlace, node: relay.Call, data: GraphArray, threshold: GraphArray) -> relay.Expr:
    arguments = data, _as_vector(place, threshold, "float32"), node.attrs.score_index, node.attrs.id_index
    return relay.Tuple([result.value for result in call(place, "relay_valid_counts", *arguments)])


@_replaces("vision.non_max_suppression", by="relay_nms")
def _nms(place: RelayPlace, node: relay.Call, data: GraphArray, *others: GraphArray) -> relay.Expr:
    count, indices, limit, iou = others
    options = node.attrs
    if options.force_suppress and options.id_index >= 0 and not _has_no_negative_class(node):
        raise ValueError(
            "with force_suppress, ours needs rows from get_valid_counts with the same id_index, or id_index=-1"
        )
    indices = place.cast(indices, "int32") if options.return_indices else _unused_indices(place, data)
    tensors = (
        data,
        place.cast(count, "int32"),
        indices,
        _as_vector(place, limit, "int32"),
        _as_vector(place, iou, "float32"),
    )
    columns = options.coord_start, options.score_index, -1 if options.force_suppress else options.id_index
    top_k = options.top_k if options.top_k > 0 else MAX_ELEMENTS
    known = _constant_value(limit)
    capacity = MAX_ELEMENTS if known is None or known < 0 else min(known, MAX_ELEMENTS)
    kept, total, rows = call(place, "relay_nms", *tensors, *columns, top_k, capacity)
    if options.return_indices:
        return relay.Tuple([kept.value, total.value])
    if options.invalid_to_bottom:
        # Relay moves down each row that starts with a negative number, whatever that column holds.
        _, rows = _without_negative_rows(place, rows)
    return rows.value


def _has_no_negative_class(nms: relay.Call) -> bool:
    """Such a row could be suppressed and yet suppress nothing, and our suppression is symmetric."""
    rows, count = (getattr(argument, "tuple_value", None) for argument in nms.args[:2])
    if not isinstance(rows, relay.Call) or not rows.same_as(count):
        return False
    name = getattr(rows.op, "name", "")
    if name == _VALID_COUNTS:
        return rows.attrs.id_index == nms.attrs.id_index
    return name == _MULTIBOX and nms.attrs.id_index == 0


def _unused_indices(place: RelayPlace, data: GraphArray) -> GraphArray:
    """int32 [B, N]. A front end that wants no indices passes a tensor of any shape for them."""
    if None not in data.shape:
        return place.from_numpy(np.zeros(data.shape[:2], "int32"))
    column = relay.take(data.value, relay.const(0), axis=2)
    return GraphArray(place, relay.cast(column, "int32"), data.shape[:2], "int32")


def _without_negative_rows(place: RelayPlace, rows: GraphArray) -> tuple[GraphArray, GraphArray]:
    """Each image's count of rows whose first column is not negative, and those rows, padded with -1."""
    count, rows, _ = call(place, "relay_valid_counts", rows, place.from_numpy(np.array([-1], "float32")), 0, 0)
    return count, rows


def _constant_value(array: GraphArray) -> Any:
    """The number in a constant, or None if the graph computes it."""
    return array.value.data.numpy().item() if isinstance(array.value, relay.Constant) else None


def _as_vector(place: RelayPlace, number: GraphArray, dtype: str) -> GraphArray:
    """A tensor of one element, with the shape [1]."""
    if (known := _constant_value(number)) is not None:
        return place.from_numpy(np.array([known]).astype(dtype))
    return place.cast(place.reshape(number, [1]), dtype)
