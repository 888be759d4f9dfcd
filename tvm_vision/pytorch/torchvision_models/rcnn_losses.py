"""A training step of Faster, Mask and Keypoint R-CNN, from the batch to torchvision's losses.

Sampling has results of a fixed shape, and the losses mask their padding. So the host needs no count, except for heads
that run on the real boxes alone: the mask and keypoint heads, and a box head that might mix its boxes.
"""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import torch

from tvm_vision.api.training.steps import SampledRois, box_head_losses, rpn_losses, sample_anchors, sample_rois
from tvm_vision.pytorch.cuda_graphs import Tensors

from .assignment import Matcher, Sampler
from .fused_losses import fused_losses
from .instance_losses import Positives, keypoint_loss, mask_loss
from .parts import is_stock, require_stock, require_unpatched
from .pooling import Inferred
from .readback import Readback
from .sampled_cells import outputs_at
from .step import Step
from .targets import Targets
from .two_stage import Outputs, TwoStage, mixes_boxes

_RPN_STEPS = "assign_targets_to_anchors", "compute_loss"
_HEAD_STEPS = "select_training_samples", "add_gt_proposals", "assign_targets_to_proposals", "subsample"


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
        outputs = proposer.outputs(features)
        anchors = step.anchors(proposer.generator, features)
        with torch.no_grad():
            sampled = self._sample(step.targets, *proposer.propose(*outputs, anchors, step.sizes))
        # The counts start for the host now, and as much work as possible is queued before they are needed.
        can_pad, has_instances = self._can_pad, self.model.masks or self.model.keypoints
        counts = Readback(sampled.counts) if has_instances or not can_pad else None
        rpn = self._rpn_losses(self.rpn, features, outputs, anchors, step.targets) if self.rpn else {}
        if counts and not can_pad:
            sampled = _first_rows(sampled, int(counts.wait()[0].sum()))
        losses = self._box_losses(step, maps, sampled)
        if counts and has_instances:
            losses |= self._instance_losses(step, maps, sampled, counts.wait()[0][0].tolist())
        return losses | rpn

    @property
    def _can_pad(self) -> bool:
        """Whether the proposals can fill the sample, and the box head is known to treat each box on its own."""
        layers = self.model.boxes.head, self.model.boxes.predictor
        return self.heads.sampler.size <= self.model.proposer.selection.limit and all(map(_is_row_wise, layers))

    def _sample(self, targets: Targets, proposals: torch.Tensor, count: torch.Tensor) -> SampledRois:
        images, rows, _ = proposals.shape
        matching = self.heads.matcher.against(targets)
        sampling = self.heads.sampler.draw(images, rows + targets.boxes.shape[1], proposals.device)
        return sample_rois(proposals, count, targets.boxes, targets.labels, matching, sampling, self.model.weights)

    def _rpn_losses(
        self,
        assigner: Assigner,
        features: list[torch.Tensor],
        outputs: Outputs,
        anchors: torch.Tensor,
        targets: Targets,
    ) -> Tensors:
        proposer = self.model.proposer
        images, per_cell, _, _ = outputs[0][0].shape
        matching = assigner.matcher.against(targets)
        sampling = assigner.sampler.draw(images, anchors.shape[0], anchors.device)
        sampled = sample_anchors(anchors, per_cell, targets.boxes, matching, sampling, proposer.weights)
        logits, deltas = outputs_at(sampled.cells, proposer.head, features, outputs)
        losses = fused_losses(rpn_losses, logits, deltas, sampled)
        return dict(zip(("loss_objectness", "loss_rpn_box_reg"), losses, strict=True))

    def _box_losses(self, step: Step, maps: Tensors, sampled: SampledRois) -> Tensors:
        logits, deltas = self.model.boxes(maps, sampled.rois, step.tallest)
        losses = fused_losses(box_head_losses, logits, deltas.flatten(1), sampled)
        step.targets.check(logits.shape[1])
        return dict(zip(("loss_classifier", "loss_box_reg"), losses, strict=True))

    def _instance_losses(self, step: Step, maps: Tensors, sampled: SampledRois, counts: list[int]) -> Tensors:
        total = sum(counts)
        positives = Positives(counts, sampled.rois[:total], sampled.labels[:total], sampled.matches[:total])
        losses = {}
        if masks := self.model.masks:
            losses["loss_mask"] = mask_loss(masks(maps, positives.rois, step.tallest), positives, step)
        if keypoints := self.model.keypoints:
            losses["loss_keypoint"] = keypoint_loss(keypoints(maps, positives.rois, step.tallest), positives, step)
        return losses


def _first_rows(sampled: SampledRois, rows: int) -> SampledRois:
    *fields, counts = sampled
    return SampledRois._make([*(field[:rows] for field in fields), counts])


def _is_row_wise(layer: Any) -> bool:
    """Nothing is assumed about layers that come from neither PyTorch nor torchvision."""
    is_known = isinstance(layer, torch.nn.Module) and all(
        type(module).__module__.startswith(("torch.nn.", "torchvision.")) for module in layer.modules()
    )
    return is_known and not mixes_boxes(layer)
