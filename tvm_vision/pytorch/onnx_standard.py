"""The operators that standard ONNX can express, so that any runtime takes them.

A translation has the arguments and structural options of the operator's definition, and gives its results. It gives
None for a call that ONNX has no exact form for.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tvm_vision.compiler.lower import defaults
from tvm_vision.compiler.variant import Variant
from tvm_vision.options import ROTATED, compute_type

Results = list[Tensor] | None

_LOWEST = torch.finfo(torch.float32).min


def translate(variant: Variant, arguments: Sequence[Any]) -> Results:
    if variant.operator not in _TRANSLATIONS:
        return None
    return _TRANSLATIONS[variant.operator](*arguments, **defaults(variant.operator) | variant.options)


def leading(padded: Tensor, count: Tensor) -> Tensor:
    """A list [1, N], cut to the length in `count` [1]."""
    return first_items(padded, _size_from(count))


def first_items(padded: Tensor, length: Any) -> Tensor:
    """As a node, because PyTorch's own slice would have to prove that the length is within the list."""
    items = padded.squeeze(0)
    return _node("Slice", [items, _single(0), _single(length)], [length], items.dtype)


def _node(op_type: str, inputs: list[Tensor], shape: Sequence[Any], dtype: torch.dtype, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(op_type, inputs, attributes, dtype=dtype, shape=shape).to(inputs[0].device)


def _single(value: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.full((1,), value, dtype=dtype)


def _size_from(count: Tensor) -> Any:
    size = count.long().item()
    torch._check(size >= 0)
    return size


# Sorting


def _widened(x: Tensor) -> Tensor:
    """Runtimes sort and compare only the wider types, which hold the others exactly."""
    if x.dtype in (torch.float64, torch.int64, torch.int32):
        return x
    return x.float() if x.is_floating_point() else x.long()


def _top_k(x: Tensor, k: Any, axis: int = 0, *, largest: bool) -> list[Tensor]:
    """ONNX's TopK is stable, as ours is."""
    x = _widened(x)
    shape = [k if i == axis else size for i, size in enumerate(x.shape)]
    attributes = {"axis": axis, "largest": int(largest), "sorted": 1}
    results = torch.onnx.ops.symbolic_multi_out(
        "TopK", [x, _single(k)], attributes, dtypes=[x.dtype, torch.int64], shapes=[shape, shape]
    )
    return [result.to(x.device) for result in results]


def _topk(x: Tensor, k: Any, largest: bool, *, dtype: str, index_dtype: str, rank: int) -> Results:
    """A `k` of None is the whole axis."""
    if dtype == "uint64":
        return None
    axis = min(rank - 1, 1)
    k = x.shape[axis] if k is None else k if isinstance(k, int) else torch.sym_min(k, x.shape[axis])
    values, indices = _top_k(x, k, axis, largest=largest)
    return [values.to(x.dtype), indices.to(getattr(torch, index_dtype))]


def _sort(x: Tensor, descending: bool, **options: Any) -> Results:
    return _topk(x, None, descending, **options)


def _argsort(x: Tensor, descending: bool, **options: Any) -> Results:
    results = _sort(x, descending, **options)
    return results and results[1:]


# Boxes


def _corners(boxes: Tensor, box_format: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The top left and the bottom right corners, each [N, 2]."""
    boxes = boxes.to(dtype)
    first, second = boxes.narrow(1, 0, 2), boxes.narrow(1, 2, 2)
    if box_format == "cxcywh":
        return first - second * 0.5, first + second * 0.5
    return first, (first + second if box_format == "xywh" else second)


def _box_iou(
    boxes1: Tensor, boxes2: Tensor, *, boxes1_dtype: str, boxes2_dtype: str, box_format: str, offset: int
) -> Results:
    if box_format == ROTATED:
        return None
    dtype = getattr(torch, compute_type(boxes1_dtype, boxes2_dtype))
    low1, high1 = (corner.unsqueeze(1) for corner in _corners(boxes1, box_format, dtype))
    low2, high2 = (corner.unsqueeze(0) for corner in _corners(boxes2, box_format, dtype))

    def sides(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        size = high - low + offset if offset else high - low
        return size.select(2, 0), size.select(2, 1)

    width, height = sides(torch.maximum(low1, low2), torch.minimum(high1, high2))
    intersection = width * height
    iou = intersection / (torch.mul(*sides(low1, high1)) + torch.mul(*sides(low2, high2)) - intersection)
    return [torch.where((width > 0) & (height > 0) & (iou > 0), iou, 0)]


def _nms(
    boxes: Tensor,
    scores: Tensor,
    *rest: Any,
    box_dtype: str,
    score_dtype: str,
    box_format: str,
    offset: int,
    idx_dtype: str | None = None,
) -> Results:
    """Also `batched_nms`, with a class for each label: shifting the labels' boxes apart would cost precision."""
    if offset or box_format == ROTATED or compute_type(box_dtype, score_dtype) == "float64":
        return None
    *labels, iou_threshold, score_threshold, max_output = rest
    scores = scores.float()
    if isinstance(score_threshold, float) and math.isnan(score_threshold):
        # With this threshold NaN is dropped, and -inf has to be raised to take part.
        score_threshold = -math.inf
        scores = torch.where(scores < _LOWEST, _LOWEST, scores)
    table = torch.where(_one_hot(labels[0]), scores, -math.inf) if labels else scores.unsqueeze(0)
    kept = _suppress(_regular_boxes(boxes, box_format), table, max_output, iou_threshold, score_threshold)
    if labels:
        kept = _top_k(kept, kept.shape[0], largest=False)[0]
        kept = kept.index_select(0, _top_k(scores.index_select(0, kept), kept.shape[0], largest=True)[1])
    return [kept.unsqueeze(0), torch.minimum(_single(kept.shape[0]), _single(max_output))]


def _regular_boxes(boxes: Tensor, box_format: str) -> Tensor:
    """ONNX would put the corners of a flipped box in order. Emptied, it overlaps nothing, as our rule has it."""
    low, high = _corners(boxes, box_format, torch.float32)
    has_side = high > low
    return torch.where(has_side.narrow(1, 0, 1) & has_side.narrow(1, 1, 1), torch.cat([low, high], 1), 0)


def _one_hot(labels: Tensor) -> Tensor:
    """bool [C, N], with a row for each of the C distinct labels. Few runtimes have Unique."""
    labels = _widened(labels)
    ordered = _top_k(labels, labels.shape[0], largest=False)[0]
    positions = torch.arange(labels.shape[0], device=labels.device)
    is_first = (positions == 0) | (ordered != ordered.index_select(0, (positions - 1).clamp(min=0)))
    return ordered.index_select(0, is_first.nonzero().squeeze(1)).unsqueeze(1) == labels.unsqueeze(0)


def _suppress(boxes: Tensor, table: Tensor, limit: Any, iou_threshold: Any, score_threshold: Any) -> Tensor:
    """The indices that NonMaxSuppression keeps, class by class, from scores [C, N]."""
    thresholds = _single(iou_threshold, torch.float32).clamp(max=1), _single(score_threshold, torch.float32)
    inputs = [boxes.unsqueeze(0), table.unsqueeze(0), _single(limit), *thresholds]
    # A node's shape has to be declared before the node exists. This size only names the axis, and is never computed.
    placeholder = _size_from(torch.empty(1, dtype=torch.int64))
    rows = _node("NonMaxSuppression", inputs, [placeholder, 3], torch.int64)
    count = _size_from(_node("Shape", [rows], [1], torch.int64, end=1))
    return _node("Gather", [rows, torch.scalar_tensor(2, dtype=torch.int64)], [count], torch.int64, axis=1)


# RoIAlign


def _roi_align(features: Tensor, *rest: Any, dtype: str, box_dtype: str, lists: int, padded: bool) -> Results:
    *given, scale, height, width, sampling_ratio, aligned = rest
    wide = compute_type(dtype)
    if not all(isinstance(value, int | float) for value in (scale, height, width, sampling_ratio)):
        return None  # They are attributes, so they cannot be computed.
    if wide == "float64" and float(np.float32(scale)) != scale:
        return None
    boxes, images = _boxes_and_images(given, lists, padded)
    inputs = [features.to(getattr(torch, wide)), boxes.to(getattr(torch, wide)), images]
    pooled = _node(
        "RoiAlign",
        inputs,
        [boxes.shape[0], features.shape[1], height, width],
        inputs[0].dtype,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=float(scale),
    )
    return [pooled.to(features.dtype)]


def _boxes_and_images(given: list[Any], lists: int, padded: bool) -> tuple[Tensor, Tensor]:
    """Corners [K, 4] and each box's image [K], from any of the forms that `roi_align` takes."""
    first = given[0]
    if lists:
        parts = given[: given[-1]]
        images = [first.new_full(part.shape[:1], i, dtype=torch.int64) for i, part in enumerate(parts)]
        return torch.cat(parts), torch.cat(images)
    if padded:
        images_of_rows = torch.arange(first.shape[0], device=first.device).unsqueeze(1).expand(first.shape[:2])
        return first.flatten(0, 1), images_of_rows.flatten()
    return first.narrow(1, 1, 4), first.select(1, 0).long()


_TRANSLATIONS: dict[str, Callable[..., Results]] = {
    "argsort": _argsort,
    "batched_nms": _nms,
    "box_iou": _box_iou,
    "nms": _nms,
    "roi_align": _roi_align,
    "sort": _sort,
    "topk": _topk,
}
