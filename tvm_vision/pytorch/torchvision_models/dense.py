"""RetinaNet, FCOS, SSD and SSDlite, from a batch to results of a fixed shape."""

from typing import Any, ClassVar, Self

import attrs
import torch

from tvm_vision.api.rcnn.heads import dense_detect
from tvm_vision.pytorch.cuda_graphs import Tensors

from .anchors import Generator
from .context import Context, by_name
from .parts import coding_of
from .selection import Selection, limit_of, of_one_type


@attrs.frozen
class Dense:
    """A model's layers and settings at the time of one call. Equal ones do the same work, and share a CUDA graph."""

    kind: str
    backbone: torch.nn.Module
    head: torch.nn.Module
    generator: Generator
    coding: Any
    weights: tuple[float, ...]
    top_k: int
    selection: Selection

    can_pad: ClassVar = True

    @classmethod
    def of(cls, model: Any, kind: str) -> Self:
        generator = Generator.of("model.anchor_generator", model.anchor_generator)
        coding, weights = coding_of("model.box_coder", model.box_coder, "BoxCoder", "BoxLinearCoder")
        top_k = limit_of("model.topk_candidates", model.topk_candidates, 0)
        selection = Selection.of("model", model, limit_of("model.detections_per_img", model.detections_per_img))
        return cls(kind, model.backbone, model.head, generator, coding, weights, top_k, selection)

    @property
    def layers(self) -> list[torch.nn.Module]:
        return [self.backbone, self.head]

    def __call__(self, context: Context, batch: torch.Tensor, sizes: torch.Tensor) -> Tensors:
        features = list(by_name(self.backbone(batch)).values())
        outputs = self.head(features)
        names = ["cls_logits", "bbox_regression", *(["bbox_ctrness"] if self.kind == "FCOS" else [])]
        logits, deltas, *centerness = of_one_type([outputs[name] for name in names])
        _, anchors, classes = logits.shape
        if self.kind == "SSD":
            level_sizes = None
            candidates = min(anchors, self.top_k) * classes
        else:
            cells = [level.shape[-2:].numel() for level in features]
            level_sizes = [count * (anchors // sum(cells)) for count in cells]
            candidates = sum(min(size * classes, self.top_k) for size in level_sizes)
        found = dense_detect(
            logits,
            deltas,
            context.anchors(self.generator, batch, features),
            sizes,
            centerness[0] if centerness else None,
            level_sizes=level_sizes,
            activation="softmax" if self.kind == "SSD" else "sigmoid",
            coding=self.coding,
            weights=self.weights,
            top_k=self.top_k,
            **self.selection.options(candidates),
        )
        count = self.selection.kept(found.count)
        return {"boxes": found.boxes, "scores": found.scores, "labels": found.classes, "count": count}
