"""Faster R-CNN's proposal layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_vision.results import Proposals

from ..nms.suppression import nms
from ..precision import widened
from ..registry import register


@register
def proposal(
    cls_prob: np.ndarray,
    bbox_pred: np.ndarray,
    im_info: Any,
    *,
    scales: Sequence[float] = (4, 8, 16, 32),
    ratios: Sequence[float] = (0.5, 1, 2),
    feature_stride: int = 16,
    threshold: float = 0.7,
    rpn_pre_nms_top_n: int = 6000,
    rpn_post_nms_top_n: int = 300,
    rpn_min_size: float = 16,
    iou_loss: bool = False,
) -> Proposals:
    cls_prob, bbox_pred = widened(cls_prob, bbox_pred)
    batch, channels, height, width = cls_prob.shape
    dtype = cls_prob.dtype
    post = rpn_post_nms_top_n
    aspect = np.array(ratios, "float32")
    widths = np.floor(np.sqrt(np.floor(feature_stride**2 / aspect)) + 0.5)
    sizes = np.stack([np.outer(side, scales).ravel() for side in (widths, np.floor(widths * aspect + 0.5))], -1)
    y, x, anchor = np.indices((height, width, channels // 2)).reshape(3, -1)
    cells = np.stack([x, y], -1)
    size = sizes[anchor].astype(dtype)
    center = (cells * feature_stride + (feature_stride - 1) / 2).astype(dtype)

    result = Proposals(np.zeros((batch, post, 5), dtype), np.zeros((batch, post), dtype), np.zeros(batch, "int32"))
    for b, (image_height, image_width, scale) in enumerate(np.asarray(im_info, dtype)):
        deltas = bbox_pred[b].transpose(1, 2, 0).reshape(-1, 4)
        image = np.array([image_width, image_height])
        if iou_loss:
            corners = center - (size - 1) / 2 + deltas[:, :2], center + (size - 1) / 2 + deltas[:, 2:]
        else:
            middle = deltas[:, :2] * size + center
            half_size = (np.exp(deltas[:, 2:]) * size - 1) / 2
            corners = middle - half_size, middle + half_size
        low, high = (np.maximum(np.minimum(corner, image - 1), 0) for corner in corners)
        is_small = (high - low + 1 < rpn_min_size * scale).any(-1)
        margin = is_small[:, None] * (rpn_min_size * scale / 2)
        boxes = np.hstack([low - margin, high + margin])
        is_padding = (cells >= np.floor(image / feature_stride)).any(-1)
        scores = np.where(is_small | is_padding, -1, cls_prob[b, channels // 2 + anchor, y, x])
        best = np.argsort(-scores, kind="stable")[: None if rpn_pre_nms_top_n in (-1, 0) else rpn_pre_nms_top_n]
        kept = best[nms(boxes[best], scores[best], threshold, max_output=post, offset=1)]
        result.rois[b, :, 0] = b
        result.count[b] = len(kept)
        if len(kept):
            result.rois[b, :, 1:] = boxes[np.resize(kept, post)]
            result.scores[b] = scores[np.resize(kept, post)]
    return Proposals(result.rois.reshape(-1, 5), result.scores.ravel(), result.count)
