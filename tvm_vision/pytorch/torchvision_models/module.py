"""The module that `accelerate` returns for a torchvision model."""

import functools
import weakref
from typing import Any, Self

import torch

from tvm_vision.api import checks
from tvm_vision.api.untraced import untraced
from tvm_vision.pytorch.cuda_graphs import Graphs, Tensors

from .anchors import Anchors
from .context import Context
from .dense import Dense
from .images import Constants, Images, checked
from .parts import kind_of, recognize
from .pooling import Inferred
from .rcnn_losses import RcnnLosses
from .retinanet_losses import RetinaNetLosses
from .step import Step
from .two_stage import TwoStage

_MOST_ANCHOR_SHAPES = 16
_SHARED = "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"


def accelerate_torchvision(model: torch.nn.Module, max_graphs: int) -> torch.nn.Module:
    """With `max_graphs` of 0, there are no CUDA graphs."""
    (_losses_of if getattr(model, "training", False) else _detector_of)(model, {})
    return Accelerated(model, max_graphs)


class Accelerated(torch.nn.Module):
    """It has the model's own submodules, parameter names and mode. All that it caches is freed with it."""

    model: Any

    def __init__(self, model: torch.nn.Module, max_graphs: int, inferred: Inferred | None = None) -> None:
        super().__init__()
        # As a submodule, the model would put "model." before every name in a checkpoint.
        self.__dict__.update({name: vars(model)[name] for name in _SHARED}, model=model)
        self._max_graphs = max_graphs
        self._graphs = Graphs(max_graphs)
        self._inferred: Inferred = weakref.WeakKeyDictionary(inferred or {})
        self._anchors = functools.lru_cache(_MOST_ANCHOR_SHAPES)(Anchors)
        self._constants = Constants()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy keeps the poolers' levels, as a copy of the model would, and starts with empty caches."""
        return Accelerated, (self.model, self._max_graphs, dict(self._inferred))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name) if self._is_setting(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_setting(name):
            setattr(self.model, name, value)
        else:
            super().__setattr__(name, value)

    def _is_setting(self, name: str) -> bool:
        """Whether it is a plain attribute of the model, such as `score_thresh`."""
        return not name.startswith("_") and "model" in vars(self) and name in vars(self.model)

    @property
    def training(self) -> bool:
        return self.model.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "model" in vars(self):  # `Module.__init__` sets it too.
            self.model.training = mode

    def train(self, mode: bool = True) -> Self:
        self.model.train(mode)
        return self

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.model.state_dict(*arguments, **options)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """It also loads the checkpoints of earlier releases, whose names begin with "model."."""
        old = f"{prefix}model."
        if "model" not in self._modules:
            for name in [name for name in state_dict if name.startswith(old)]:
                state_dict[prefix + name.removeprefix(old)] = state_dict.pop(name)
        self.model._load_from_state_dict(state_dict, prefix, *arguments)

    @untraced
    def forward(self, images: Any, targets: Any = None) -> Tensors | list[Tensors]:
        """The losses in training mode. In evaluation mode the detections, and `targets` are ignored."""
        if not self.training:
            return self._detect(images)
        losses = _losses_of(self.model, self._inferred)
        step = Step(self.model.transform, checked(images), targets, losses.fields, self._constants, self._anchors)
        return losses(step)

    def _detect(self, images: Any) -> list[Tensors]:
        detector = _detector_of(self.model, self._inferred)
        images = checked(images)
        for i, image in enumerate(images):
            checks.detached(f"images[{i}]", image)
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
    kind = _family_of(model)
    for name in ("transform", "rpn", "roi_heads") if kind == "GeneralizedRCNN" else ("transform",):
        if getattr(getattr(model, name), "training", False):
            raise ValueError(f"model.{name}: is in training mode, but the model is not; call model.eval()")
    return TwoStage.of(model, inferred) if kind == "GeneralizedRCNN" else Dense.of(model, kind)


def _losses_of(model: Any, inferred: Inferred) -> RcnnLosses | RetinaNetLosses:
    kind = _family_of(model)
    if kind in ("FCOS", "SSD"):
        raise ValueError(f"model: is in training mode, and {kind} is accelerated only for inference; call model.eval()")
    return RcnnLosses.of(model, inferred) if kind == "GeneralizedRCNN" else RetinaNetLosses.of(model)


def _family_of(model: Any) -> str:
    kind = recognize("model", model, "GeneralizedRCNN", "RetinaNet", "FCOS", "SSD")
    kind_of("model.transform", model.transform, "GeneralizedRCNNTransform")
    return kind
