"""Each family of detectors, from a batch to results of a fixed shape. On a GPU, nothing here waits.

A detector is a value: a model's layers and settings at the time of one call. Equal ones do the same work, so they
may share a CUDA graph.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import attrs
import torch

from tvm_vision.api.rcnn.heads import dense_detect, fpn_proposal, heatmap_keypoints, rcnn_detect
from tvm_vision.api.rcnn.rois import multiscale_roi_align

from .images import Fields
from .layout import Layout
from .parts import coding_of, recognise

Layers = Callable[..., Any]
_GENERATORS = "AnchorGenerator", "DefaultBoxGenerator"


def detector_of(model: Any) -> "TwoStage | Dense":
    kind = recognise("model", model, "GeneralizedRCNN", "RetinaNet", "FCOS", "SSD")
    recognise("model.transform", model.transform, "GeneralizedRCNNTransform")
    return TwoStage.of(model) if kind == "GeneralizedRCNN" else Dense.of(model, kind)


@attrs.frozen
class Limits:
    weights: Sequence[float]
    score_threshold: float
    iou_threshold: float
    max_output: int

    def within(self, candidates: int) -> dict[str, Any]:
        """As an operator's options. Rows that no box could fill are left out."""
        return attrs.asdict(self, recurse=False) | {"max_output": min(self.max_output, candidates)}


@attrs.frozen
class Dense:
    """RetinaNet, FCOS, SSD and SSDlite."""

    kind: str
    backbone: Layers
    head: Layers
    generator: Any
    coding: Any
    top_k: int
    limits: Limits

    @classmethod
    def of(cls, model: Any, kind: str) -> Self:
        recognise("model.anchor_generator", model.anchor_generator, *_GENERATORS)
        coding, weights = coding_of("model.box_coder", model.box_coder, "BoxCoder", "BoxLinearCoder")
        limits = Limits(weights, model.score_thresh, model.nms_thresh, model.detections_per_img)
        return cls(kind, model.backbone, model.head, model.anchor_generator, coding, model.topk_candidates, limits)

    def __call__(self, layout: Layout, batch: torch.Tensor, sizes: torch.Tensor) -> Fields:
        features = list(_by_name(self.backbone(batch)).values())
        outputs, cells = self.head(features), [level.shape[-2:].numel() for level in features]
        logits = outputs["cls_logits"]
        found = dense_detect(
            logits,
            outputs["bbox_regression"],
            layout.anchors(self.generator, batch, features),
            sizes,
            outputs["bbox_ctrness"] if self.kind == "FCOS" else None,
            level_sizes=None if self.kind == "SSD" else [n * (logits.shape[1] // sum(cells)) for n in cells],
            activation="softmax" if self.kind == "SSD" else "sigmoid",
            coding=self.coding,
            top_k=self.top_k,
            **self.limits.within(logits.shape[1:].numel()),
        )
        return {"boxes": found.boxes, "scores": found.scores, "labels": found.classes, "count": found.count}


@attrs.frozen
class Proposer:
    """A region proposal network."""

    head: Layers
    generator: Any
    top_k: int
    min_size: float
    limits: Limits

    @classmethod
    def of(cls, rpn: Any) -> Self:
        recognise("model.rpn", rpn, "RegionProposalNetwork")
        recognise("model.rpn.anchor_generator", rpn.anchor_generator, *_GENERATORS)
        _, weights = coding_of("model.rpn.box_coder", rpn.box_coder, "BoxCoder")
        limits = Limits(weights, rpn.score_thresh, rpn.nms_thresh, rpn.post_nms_top_n())
        return cls(rpn.head, rpn.anchor_generator, rpn.pre_nms_top_n(), rpn.min_size, limits)

    def __call__(self, layout: Layout, batch: torch.Tensor, sizes: torch.Tensor, maps: Fields) -> "Regions":
        features = list(maps.values())
        logits, deltas = self.head(features)
        anchors = layout.anchors(self.generator, batch, features)
        limits = self.limits.within(sum(min(level.shape[1:].numel(), self.top_k) for level in logits))
        rois, _, count = fpn_proposal(
            logits, deltas, anchors, sizes, top_k=self.top_k, min_size=self.min_size, **limits
        )
        return Regions(rois.view(len(batch), limits["max_output"], 5), count)


class Regions:
    """Boxes with a fixed number of rows for each image. The CPU, which can read `count` at once, skips the padding."""

    def __init__(self, rois: torch.Tensor, count: torch.Tensor) -> None:
        self.boxes, self.count, self._shape = rois[..., 1:], count, rois.shape[:2]
        self._is_live = torch.arange(rois.shape[1], device="cpu") < count[:, None] if count.is_cpu else None
        self.rois = self.live(rois)
        """[K, 5], as `roi_align` takes them."""

    @classmethod
    def around(cls, boxes: torch.Tensor, count: torch.Tensor) -> Self:
        images = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
        return cls(torch.cat([images[:, None, None].expand(*boxes.shape[:2], 1), boxes], 2), count)

    def live(self, values: torch.Tensor) -> torch.Tensor:
        """From [B, M, ...], the rows [K, ...] that are worked on."""
        return values.flatten(0, 1) if self._is_live is None else values[self._is_live]

    def padded(self, rows: torch.Tensor) -> torch.Tensor:
        """The inverse of `live`."""
        shape = *self._shape, *rows.shape[1:]
        return (
            rows.reshape(shape) if self._is_live is None else rows.new_zeros(shape).index_put_((self._is_live,), rows)
        )


@attrs.frozen
class Branch:
    """The layers that run on each box, with the pooling before them."""

    head: Layers
    predictor: Layers
    levels: tuple[str, ...]
    scales: tuple[float, ...]
    """Empty until the model itself has run, and fixed them."""
    output_size: tuple[int, ...]
    sampling_ratio: int
    canonical_scale: float
    canonical_level: int

    @classmethod
    def of(cls, heads: Any, name: str) -> Self:
        pool, head, predictor = (getattr(heads, f"{name}_{part}") for part in ("roi_pool", "head", "predictor"))
        recognise(f"model.roi_heads.{name}_roi_pool", pool, "MultiScaleRoIAlign")
        levels, scales, size = map(tuple, (pool.featmap_names, pool.scales or (), pool.output_size))
        return cls(
            head, predictor, levels, scales, size, pool.sampling_ratio, pool.canonical_scale, pool.canonical_level
        )

    def __call__(self, layout: Layout, maps: Fields, regions: Regions) -> Any:
        features = [level for name, level in maps.items() if name in self.levels]
        pooled = multiscale_roi_align(
            features,
            regions.rois,
            self.output_size,
            self.scales or layout.scales(features),
            self.sampling_ratio,
            canonical_scale=self.canonical_scale,
            canonical_level=self.canonical_level,
        )
        return self.predictor(self.head(pooled))


@attrs.frozen
class TwoStage:
    """Faster, Mask and Keypoint R-CNN."""

    backbone: Layers
    proposer: Proposer
    boxes: Branch
    masks: Branch | None
    keypoints: Branch | None
    limits: Limits

    @classmethod
    def of(cls, model: Any) -> Self:
        recognise("model.roi_heads", heads := model.roi_heads, "RoIHeads")
        _, weights = coding_of("model.roi_heads.box_coder", heads.box_coder, "BoxCoder")
        return cls(
            model.backbone,
            Proposer.of(model.rpn),
            Branch.of(heads, "box"),
            Branch.of(heads, "mask") if heads.has_mask() else None,
            Branch.of(heads, "keypoint") if heads.has_keypoint() else None,
            Limits(weights, heads.score_thresh, heads.nms_thresh, heads.detections_per_img),
        )

    def __call__(self, layout: Layout, batch: torch.Tensor, sizes: torch.Tensor) -> Fields:
        maps = _by_name(self.backbone(batch))
        proposals = self.proposer(layout, batch, sizes, maps)
        logits, deltas = (proposals.padded(rows).flatten(0, 1) for rows in self.boxes(layout, maps, proposals))
        limits = self.limits.within(logits.numel() // len(batch))
        found = rcnn_detect(logits, deltas, proposals.boxes, sizes, proposals.count, **limits)
        fields = {"boxes": found.boxes, "labels": found.classes, "scores": found.scores, "count": found.count}
        if self.masks or self.keypoints:
            regions = Regions.around(found.boxes, found.count)
        if self.masks:
            masks, labels = self.masks(layout, maps, regions), regions.live(found.classes)
            own_class = masks[torch.arange(len(labels), device=labels.device), labels]
            fields["masks"] = regions.padded(own_class.to(found.scores.dtype).sigmoid())
        if self.keypoints:
            heatmaps = self.keypoints(layout, maps, regions)
            fields["keypoints"] = regions.padded(heatmap_keypoints(heatmaps, regions.rois[:, 1:].contiguous()))
        return fields


def _by_name(features: torch.Tensor | Fields) -> Fields:
    return {"0": features} if isinstance(features, torch.Tensor) else features
