"""Faster, Mask and Keypoint R-CNN, from a batch to results with the same number of rows for each image."""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import torch

from tvm_vision.api.rcnn.heads import fpn_proposal, heatmap_keypoints, rcnn_detect
from tvm_vision.pytorch.cuda_graphs import Tensors

from .anchors import Generator
from .context import Context, by_name
from .parts import coding_of, recognize
from .pooling import Inferred, Pooler
from .regions import Regions
from .selection import Selection, limit_of, of_one_type

_MOST_PADDED_PROPOSALS = 10_000
_MOST_PADDED_DETECTIONS = 1_000
"""Ten times torchvision's default limits. At these, one image's pooled features take 500 MB and 200 MB."""

Outputs = tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]
"""Of an RPN's head: each level's logits [B, A, H, W], and each level's deltas [B, 4A, H, W]."""


@attrs.frozen
class Proposer:
    """A region proposal network."""

    head: torch.nn.Module
    generator: Generator
    weights: tuple[float, ...]
    top_k: int
    min_size: float
    selection: Selection

    @classmethod
    def of(cls, rpn: Any) -> Self:
        recognize("model.rpn", rpn, "RegionProposalNetwork")
        generator = Generator.of("model.rpn.anchor_generator", rpn.anchor_generator)
        _, weights = coding_of("model.rpn.box_coder", rpn.box_coder, "BoxCoder")
        top_k = limit_of("model.rpn.pre_nms_top_n()", rpn.pre_nms_top_n(), 0)
        selection = Selection.of("model.rpn", rpn, limit_of("model.rpn.post_nms_top_n()", rpn.post_nms_top_n()))
        return cls(rpn.head, generator, weights, top_k, float(rpn.min_size), selection)

    def __call__(self, context: Context, batch: torch.Tensor, sizes: torch.Tensor, maps: Tensors) -> Regions:
        features = list(maps.values())
        logits, deltas = self.outputs(features)
        anchors = context.anchors(self.generator, batch, features)
        return Regions(*self.propose(logits, deltas, anchors, sizes), context.is_padded)

    def outputs(self, features: list[torch.Tensor]) -> Outputs:
        return _uniform_levels(*self.head(features))

    def propose(
        self, logits: Sequence[torch.Tensor], deltas: Sequence[torch.Tensor], anchors: torch.Tensor, sizes: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """RoIs [B, M, 5], and how many of each image's are real."""
        options = self.selection.options(sum(min(level.shape[1:].numel(), self.top_k) for level in logits))
        rois, _, count = fpn_proposal(
            logits, deltas, anchors, sizes, weights=self.weights, top_k=self.top_k, min_size=self.min_size, **options
        )
        return rois.view(len(sizes), -1, 5), self.selection.kept(count)


@attrs.frozen
class Branch:
    """The layers that run on each box, with the pooling before them."""

    pooler: Pooler
    head: torch.nn.Module
    predictor: torch.nn.Module

    @classmethod
    def of(cls, heads: Any, name: str, inferred: Inferred) -> Self:
        pooler = Pooler.of(f"model.roi_heads.{name}_roi_pool", getattr(heads, f"{name}_roi_pool"), inferred)
        return cls(pooler, getattr(heads, f"{name}_head"), getattr(heads, f"{name}_predictor"))

    def __call__(self, maps: Tensors, rois: torch.Tensor, tallest: int) -> Any:
        return self.predictor(self.head(self.pooler(maps, rois, tallest)))


@attrs.frozen
class TwoStage:
    """A model's layers and settings at the time of one call. Equal ones do the same work, and share a CUDA graph."""

    backbone: torch.nn.Module
    proposer: Proposer
    boxes: Branch
    masks: Branch | None
    keypoints: Branch | None
    weights: tuple[float, ...]
    selection: Selection

    @classmethod
    def of(cls, model: Any, inferred: Inferred) -> Self:
        heads = model.roi_heads
        recognize("model.roi_heads", heads, "RoIHeads")
        _, weights = coding_of("model.roi_heads.box_coder", heads.box_coder, "BoxCoder")
        limit = limit_of("model.roi_heads.detections_per_img", heads.detections_per_img)
        return cls(
            model.backbone,
            Proposer.of(model.rpn),
            Branch.of(heads, "box", inferred),
            Branch.of(heads, "mask", inferred) if heads.has_mask() else None,
            Branch.of(heads, "keypoint", inferred) if heads.has_keypoint() else None,
            weights,
            Selection.of("model.roi_heads", heads, limit),
        )

    @property
    def layers(self) -> list[torch.nn.Module]:
        return [self.backbone, self.proposer.head, *self._box_layers]

    @property
    def can_pad(self) -> bool:
        """Whether the heads can run on as many boxes as the limits allow, however few are found."""
        return (
            self.proposer.selection.capacity() <= _MOST_PADDED_PROPOSALS
            and (not (self.masks or self.keypoints) or self.selection.capacity() <= _MOST_PADDED_DETECTIONS)
            and not any(map(mixes_boxes, self._box_layers))
        )

    @property
    def _box_layers(self) -> list[torch.nn.Module]:
        branches = filter(None, (self.boxes, self.masks, self.keypoints))
        return [layer for branch in branches for layer in (branch.head, branch.predictor)]

    def __call__(self, context: Context, batch: torch.Tensor, sizes: torch.Tensor) -> Tensors:
        maps = by_name(self.backbone(batch))
        fields = self._detect(context, maps, self.proposer(context, batch, sizes, maps), sizes)
        if self.masks or self.keypoints:
            regions = Regions.around(fields["boxes"], fields["count"], context.is_padded)
        if self.masks:
            labels = regions.flattened(fields["labels"])
            logits = self.masks(maps, regions.rois, context.tallest)
            own_class = logits[torch.arange(len(labels), device=labels.device), labels]
            fields["masks"] = regions.by_image(own_class.to(fields["scores"].dtype).sigmoid())
        if self.keypoints:
            heatmaps = self.keypoints(maps, regions.rois, context.tallest)
            fields["keypoints"] = regions.by_image(heatmap_keypoints(heatmaps, regions.rois[:, 1:].contiguous()))
        return fields

    def _detect(self, context: Context, maps: Tensors, proposals: Regions, sizes: torch.Tensor) -> Tensors:
        outputs = of_one_type(self.boxes(maps, proposals.rois, context.tallest))
        logits, deltas = (proposals.by_image(rows.flatten(1)).flatten(0, 1) for rows in outputs)
        options = self.selection.options(logits.numel() // len(sizes))
        found = rcnn_detect(logits, deltas, proposals.boxes, sizes, proposals.count, weights=self.weights, **options)
        count = self.selection.kept(found.count)
        return {"boxes": found.boxes, "labels": found.classes, "scores": found.scores, "count": count}


def _uniform_levels(logits: Sequence[torch.Tensor], deltas: Sequence[torch.Tensor]) -> Outputs:
    """An RPN head's outputs in one type, and with one number of anchors for each cell, as `fpn_proposal` takes them."""
    outputs = of_one_type([*logits, *deltas])
    logits, deltas = outputs[: len(logits)], outputs[len(logits) :]
    if len({level.shape[1] for level in logits}) == 1:
        return logits, deltas
    return [_one_anchor_a_cell(level, 1) for level in logits], [_one_anchor_a_cell(level, 4) for level in deltas]


def _one_anchor_a_cell(level: torch.Tensor, fields: int) -> torch.Tensor:
    """From [B, A * fields, H, W] to [B, fields, H * W, A], which keeps the order of the anchors."""
    return level.flatten(2).unflatten(1, (-1, fields)).permute(0, 2, 3, 1).contiguous()


def mixes_boxes(layer: Any) -> bool:
    """Whether one box's output depends on the other boxes, so that padding would change it."""
    if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
        return layer.training or layer.running_mean is None
    children = getattr(layer, "_modules", {}).values()
    return isinstance(layer, torch.nn.MultiheadAttention) or any(map(mixes_boxes, children))
