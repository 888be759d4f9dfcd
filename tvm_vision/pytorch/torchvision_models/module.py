"""The module that `accelerate` returns for a torchvision model."""

import functools
import weakref
from typing import Any

import torch

from tvm_vision.api.untraced import untraced
from tvm_vision.pytorch.cuda_graphs import Graphs, Tensors

from .anchors import Anchors
from .context import Context
from .dense import Dense
from .images import Constants, Images, checked
from .parts import kind_of, recognize
from .pooling import Inferred
from .two_stage import TwoStage

_MOST_ANCHOR_SHAPES = 16


def accelerate_torchvision(model: torch.nn.Module, max_graphs: int) -> torch.nn.Module:
    """With `max_graphs` of 0, there are no CUDA graphs."""
    _detector_of(model, {})
    return Accelerated(model, max_graphs)


class Accelerated(torch.nn.Module):
    """All that it caches is its own, and is freed with it."""

    def __init__(self, model: torch.nn.Module, max_graphs: int, inferred: Inferred | None = None) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._max_graphs = max_graphs
        self._graphs = Graphs(max_graphs)
        self._inferred: Inferred = weakref.WeakKeyDictionary(inferred or {})
        self._anchors = functools.lru_cache(_MOST_ANCHOR_SHAPES)(Anchors)
        self._constants = Constants()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy keeps the poolers' levels, as a copy of the model would, and starts with empty caches."""
        return Accelerated, (self.model, self._max_graphs, dict(self._inferred))

    @untraced
    def forward(self, images: Any, targets: Any = None) -> list[Tensors]:
        """`targets` are ignored, as they are by the model in evaluation mode."""
        detector = _detector_of(self.model, self._inferred)
        images = checked(images)
        with torch.no_grad():
            inputs = Images(self.model.transform, images, self._constants)
            batch = inputs.batch
            if self._max_graphs and not batch.is_cuda:
                raise ValueError(f"images: expected tensors on a CUDA device with cuda_graph, got {batch.device}")
            context = Context(self._anchors, inputs.tallest, is_padded=batch.is_cuda and detector.can_pad)
            detect = functools.partial(detector, context)
            if self._max_graphs and context.is_padded:
                return inputs.restore(self._graphs.run(detector, detect, (batch, inputs.sizes), detector.layers))
            return inputs.restore(detect(batch, inputs.sizes))


def _detector_of(model: Any, inferred: Inferred) -> TwoStage | Dense:
    kind = recognize("model", model, "GeneralizedRCNN", "RetinaNet", "FCOS", "SSD")
    kind_of("model.transform", model.transform, "GeneralizedRCNNTransform")
    return TwoStage.of(model, inferred) if kind == "GeneralizedRCNN" else Dense.of(model, kind)
