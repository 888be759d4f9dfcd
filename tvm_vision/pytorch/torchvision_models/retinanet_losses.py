"""A training step of RetinaNet, from the batch to torchvision's losses. Anchors are weighted, so no shape varies."""

from typing import Any, ClassVar, Self

import attrs
import torch

from tvm_vision.api.training.matching import match_boxes
from tvm_vision.api.training.steps import retinanet_losses
from tvm_vision.pytorch.cuda_graphs import Tensors

from .anchors import Generator
from .assignment import Matcher
from .fused_losses import fused_losses
from .parts import coding_of, kind_of, require_stock, require_unpatched
from .step import Step

_BETAS = {"l1": 0.0, "smooth_l1": 1.0}
"""The box losses that are fused, as smooth L1 losses."""
_EPS = 1e-7
"""What torchvision adds to the denominators of generalized IoU."""


@attrs.frozen
class RetinaNetLosses:
    backbone: torch.nn.Module
    head: Any
    generator: Generator
    matcher: Matcher
    weights: tuple[float, ...]

    fields: ClassVar = "boxes", "labels"
    """What each target has to hold."""

    @classmethod
    def of(cls, model: Any) -> Self:
        require_stock("model", model, "RetinaNet", "compute_loss")
        _require_stock_loss("model.head", model.head, "RetinaNetHead")
        _require_stock_loss(
            "model.head.classification_head", model.head.classification_head, "RetinaNetClassificationHead"
        )
        _require_stock_loss("model.head.regression_head", model.head.regression_head, "RetinaNetRegressionHead")
        require_unpatched("retinanet", "sigmoid_focal_loss", "_box_loss")
        path, coder = "model.head.regression_head.box_coder", model.head.regression_head.box_coder
        _, weights = coding_of(path, coder, "BoxCoder")
        require_stock(path, coder, "BoxCoder", "encode_single")
        generator = Generator.of("model.anchor_generator", model.anchor_generator)
        matcher = Matcher.of("model.proposal_matcher", model.proposal_matcher)
        return cls(model.backbone, model.head, generator, matcher, weights)

    def __call__(self, step: Step) -> Tensors:
        features = list(step.features(self.backbone).values())
        outputs = self.head(features)
        anchors = step.anchors(self.generator, features)
        targets, matcher = step.targets, self.matcher
        rule = targets.count, matcher.high, matcher.low
        matches = match_boxes(anchors, targets.boxes, *rule, allow_low_quality=matcher.allow_low_quality)
        logits, deltas = outputs["cls_logits"], outputs["bbox_regression"]
        targets.check(logits.shape[2], least=0)
        beta = _BETAS.get(self.head.regression_head._loss_type)
        # The large loss comes last, so that the backward pass starts with it, and the GPU has work at once.
        iou_loss = self._iou_loss(step, outputs, anchors, matches) if beta is None else None
        arguments = anchors, matches, targets.boxes, targets.labels, self.weights, beta or 0.0
        classification, l1_loss = fused_losses(retinanet_losses, logits, deltas, *arguments)
        return {"classification": classification, "bbox_regression": l1_loss if iou_loss is None else iou_loss}

    def _iou_loss(self, step: Step, outputs: Tensors, anchors: torch.Tensor, matches: torch.Tensor) -> torch.Tensor:
        head, targets = self.head.regression_head, step.targets
        if head._loss_type != "giou":
            own = [{"boxes": boxes[:length]} for boxes, length in zip(targets.boxes, targets.lengths, strict=True)]
            return head.compute_loss(own, outputs, [anchors] * len(own), matches)
        # Any other anchor has itself as its target, and deltas of 0, so that its loss is finite.
        is_positive = (matches >= 0)[..., None]
        boxes = targets.boxes.gather(1, matches.clamp(min=0)[..., None].expand(-1, -1, 4)).where(is_positive, anchors)
        deltas = outputs["bbox_regression"].to(step.dtype).where(is_positive, 0)
        scaled = deltas / step.constant(self.weights, step.dtype)
        losses = _giou_loss(*_decoded(scaled, anchors, head.box_coder.bbox_xform_clip), boxes)
        return (losses.where(is_positive, 0).sum(1) / is_positive.sum(1).clamp(min=1)).mean()


def _require_stock_loss(path: str, head: Any, kind: str) -> None:
    require_stock(path, head, kind_of(path, head, kind), "compute_loss")


def _decoded(deltas: torch.Tensor, anchors: torch.Tensor, clip: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The top left and bottom right corners that `decode_boxes` gives, but differentiable."""
    sides = anchors[:, 2:] - anchors[:, :2]
    shifts, growth = deltas.split(2, -1)
    centers = shifts * sides + (anchors[:, :2] + 0.5 * sides)
    halves = growth.clamp(max=clip).exp() * (0.5 * sides)
    return centers - halves, centers + halves


def _giou_loss(near: torch.Tensor, far: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    """[..., 1]: one minus the generalized IoU."""
    box_near, box_far = boxes.split(2, -1)
    overlap = _area((far.minimum(box_far) - near.maximum(box_near)).relu())
    union = _area(far - near) + _area(box_far - box_near) - overlap
    hull = _area(far.maximum(box_far) - near.minimum(box_near))
    return 1 - (overlap / (union + _EPS) - (hull - union) / (hull + _EPS))


def _area(sides: torch.Tensor) -> torch.Tensor:
    """The backward pass of `prod` would synchronize."""
    width, height = sides.split(1, -1)
    return width * height
