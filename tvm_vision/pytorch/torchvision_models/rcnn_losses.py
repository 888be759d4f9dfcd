"""A training step of Faster, Mask and Keypoint R-CNN, from the batch to torchvision's losses.

Sampling has results of a fixed shape, and the losses mask their padding. So the host needs no count, except for heads
that run on the real boxes alone: the mask and keypoint heads, and a box head that might mix its boxes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import attrs
import torch
from torch.nn import functional

from tvm_vision.api.training.matching import encode_boxes
from tvm_vision.pytorch.cuda_graphs import Tensors

from .assignment import BACKGROUND, Matcher, Sampler, gather_rows
from .instance_losses import Positives, keypoint_loss, mask_loss
from .parts import is_stock, require_stock, require_unpatched
from .pooling import Inferred
from .readback import Readback
from .regions import are_below, as_rois
from .step import Step
from .targets import Targets
from .two_stage import Branch, TwoStage, mixes_boxes

_RPN_STEPS = "assign_targets_to_anchors", "compute_loss"
_HEAD_STEPS = "select_training_samples", "add_gt_proposals", "assign_targets_to_proposals", "subsample"
_BETA = 1 / 9
"""Where torchvision's smooth L1 losses turn from quadratic to linear."""
_PADDING = -1
"""The label of a row that counts in no loss."""


@attrs.frozen
class Assigner:
    """How the RPN or the RoI heads choose the boxes that they learn from."""

    matcher: Matcher
    sampler: Sampler

    @classmethod
    def of(cls, path: str, part: Any, kind: str, steps: Sequence[str]) -> Self:
        require_stock(path, part, kind, *steps)
        require_stock(f"{path}.box_coder", part.box_coder, "BoxCoder", "encode", "encode_single")
        matcher = Matcher.of(f"{path}.proposal_matcher", part.proposal_matcher)
        return cls(matcher, Sampler.of(f"{path}.fg_bg_sampler", part.fg_bg_sampler))


class Sampled(NamedTuple):
    """The RoIs that the heads learn from, each field [B, S, ...] in the order of a `Sample`."""

    rois: torch.Tensor
    labels: torch.Tensor
    matches: torch.Tensor
    deltas: torch.Tensor


@attrs.frozen
class RcnnLosses:
    model: TwoStage
    rpn: Assigner | None
    """None if the RPN is in evaluation mode, and so has no losses."""
    heads: Assigner

    @classmethod
    def of(cls, model: Any, inferred: Inferred) -> Self:
        two_stage = TwoStage.of(model, inferred)
        if not model.roi_heads.training:
            raise ValueError("model.roi_heads: is in evaluation mode, but the model is not; call model.train()")
        require_unpatched("roi_heads", "fastrcnn_loss")
        if two_stage.masks:
            require_unpatched("roi_heads", "maskrcnn_loss", "project_masks_on_boxes")
        if two_stage.keypoints:
            require_unpatched("roi_heads", "keypointrcnn_loss", "keypoints_to_heatmap")
        heads = Assigner.of("model.roi_heads", model.roi_heads, "RoIHeads", _HEAD_STEPS)
        if not model.rpn.training:
            return cls(two_stage, None, heads)
        if not (is_stock(model.rpn, "box_similarity") and model.rpn.box_similarity.__name__ == "box_iou"):
            raise TypeError("model.rpn.box_similarity: expected torchvision's box_iou")
        return cls(two_stage, Assigner.of("model.rpn", model.rpn, "RegionProposalNetwork", _RPN_STEPS), heads)

    @property
    def fields(self) -> list[str]:
        """What each target has to hold."""
        return ["boxes", "labels", *(name for name in ("masks", "keypoints") if getattr(self.model, name))]

    def __call__(self, step: Step) -> Tensors:
        proposer = self.model.proposer
        maps = step.features(self.model.backbone)
        features = list(maps.values())
        logits, deltas = proposer.outputs(features)
        anchors = step.anchors(proposer.generator, features)
        with torch.no_grad():
            sampled = self._sample(step.targets, *proposer.propose(logits, deltas, anchors, step.sizes))
        # The counts start for the host now, and as much work as possible is queued before they are needed.
        real = None if self._can_pad else Readback((sampled.labels >= 0).sum(1))
        positive = Readback((sampled.labels > 0).sum(1)) if self.model.masks or self.model.keypoints else None
        rpn_losses = _rpn_losses(self.rpn, logits, deltas, anchors, step.targets, proposer.weights) if self.rpn else {}
        losses = _box_losses(self.model.boxes, step, maps, sampled, real.tolist() if real else None)
        if positive:
            losses |= self._instance_losses(step, maps, sampled, positive.tolist())
        return losses | rpn_losses

    @property
    def _can_pad(self) -> bool:
        """Whether the proposals can fill the sample, and the box head is known to treat each box on its own."""
        layers = self.model.boxes.head, self.model.boxes.predictor
        return self.heads.sampler.size <= self.model.proposer.selection.limit and all(map(_is_row_wise, layers))

    def _sample(self, targets: Targets, proposals: torch.Tensor, count: torch.Tensor) -> Sampled:
        """The targets' own boxes are candidates too."""
        boxes = torch.cat([proposals[..., 1:], targets.boxes], 1)
        is_real = torch.cat([are_below(count, proposals.shape[1]), are_below(targets.count, targets.boxes.shape[1])], 1)
        if self.heads.matcher.allow_low_quality:
            boxes.masked_fill_(~is_real[..., None], 0)  # Padding may be no target's best match.
        matches = self.heads.matcher(boxes, targets)
        own = matches.clamp(min=0)
        # Of the boxes with no target, `BACKGROUND` becomes class 0 and `IGNORED` becomes `_PADDING`.
        labels = targets.labels.gather(1, own).where(matches >= 0, matches + 1).where(is_real, _PADDING)
        sample = self.heads.sampler(labels > 0, labels == 0)
        boxes = gather_rows(boxes, sample.indices)
        own = own.gather(1, sample.indices)
        return Sampled(
            as_rois(boxes),
            labels.gather(1, sample.indices).where(sample.is_real, _PADDING),
            own,
            encode_boxes(gather_rows(targets.boxes, own), boxes, weights=self.model.weights),
        )

    def _instance_losses(self, step: Step, maps: Tensors, sampled: Sampled, counts: list[int]) -> Tensors:
        fields = sampled.rois, sampled.labels, sampled.matches
        positives = Positives(counts, *(_first_rows(field, counts) for field in fields))
        losses = {}
        if masks := self.model.masks:
            losses["loss_mask"] = mask_loss(masks(maps, positives.rois, step.tallest), positives, step)
        if keypoints := self.model.keypoints:
            losses["loss_keypoint"] = keypoint_loss(keypoints(maps, positives.rois, step.tallest), positives, step)
        return losses


def _rpn_losses(
    assigner: Assigner,
    logits: Sequence[torch.Tensor],
    deltas: Sequence[torch.Tensor],
    anchors: torch.Tensor,
    targets: Targets,
    weights: tuple[float, ...],
) -> Tensors:
    """Only the sampled anchors are encoded."""
    matches = assigner.matcher(anchors, targets)
    indices, is_positive, is_real = assigner.sampler(matches >= 0, matches == BACKGROUND)
    matched = gather_rows(targets.boxes, matches.gather(1, indices).clamp(min=0))
    expected = encode_boxes(matched, anchors[indices], weights=weights)
    objectness = gather_rows(_by_anchor(logits, 1), indices)[..., 0].to(anchors.dtype)
    predicted = gather_rows(_by_anchor(deltas, 4), indices).to(anchors.dtype)
    entropy = functional.binary_cross_entropy_with_logits(
        objectness, is_positive.to(anchors.dtype), is_real.to(anchors.dtype), reduction="sum"
    )
    total = is_real.sum()
    return {
        "loss_objectness": entropy / total,
        "loss_rpn_box_reg": _smooth_l1(predicted, expected, is_positive) / total,
    }


def _box_losses(branch: Branch, step: Step, maps: Tensors, sampled: Sampled, counts: list[int] | None) -> Tensors:
    """With `counts`, the layers run on each image's real RoIs alone."""
    rois, labels, expected = (_first_rows(field, counts) for field in (sampled.rois, sampled.labels, sampled.deltas))
    logits, deltas = branch(maps, rois, step.tallest)
    step.targets.check_labels(logits.shape[1])
    predicted = gather_rows(deltas.flatten(1).unflatten(1, (-1, 4)), labels.clamp(min=0)[:, None])[:, 0]
    return {
        "loss_classifier": functional.cross_entropy(logits.to(step.dtype), labels, ignore_index=_PADDING),
        "loss_box_reg": _smooth_l1(predicted.to(step.dtype), expected, labels > 0) / (labels >= 0).sum(),
    }


def _smooth_l1(predicted: torch.Tensor, expected: torch.Tensor, is_positive: torch.Tensor) -> torch.Tensor:
    """The sum over the positives. The other rows of `expected` need not be finite."""
    expected = expected.where(is_positive[..., None], predicted.detach())
    return functional.smooth_l1_loss(predicted, expected, beta=_BETA, reduction="sum")


def _by_anchor(levels: Sequence[torch.Tensor], fields: int) -> torch.Tensor:
    """From each level's [B, A * fields, H, W] to [B, N, fields], in the order of the anchors."""
    return torch.cat([level.flatten(2) for level in levels], 2).transpose(1, 2).reshape(len(levels[0]), -1, fields)


def _first_rows(rows: torch.Tensor, counts: list[int] | None) -> torch.Tensor:
    """Each image's first rows, or all of them, in one list."""
    if counts is None:
        return rows.flatten(0, 1)
    return torch.cat([rows[image, :count] for image, count in enumerate(counts)])


def _is_row_wise(layer: Any) -> bool:
    """Nothing is assumed about layers that come from neither PyTorch nor torchvision."""
    is_known = isinstance(layer, torch.nn.Module) and all(
        type(module).__module__.startswith(("torch.nn.", "torchvision.")) for module in layer.modules()
    )
    return is_known and not mixes_boxes(layer)
