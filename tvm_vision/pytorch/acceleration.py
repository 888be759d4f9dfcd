"""`accelerate`, which hands a model to the package for its library."""

import sys
from typing import Any

import torch

from tvm_vision.api import checks

from .torchvision_models import accelerate_torchvision

_TORCHVISION_GRAPHS = 8
_YOLO_GRAPHS = 40
"""At a size of 640, Ultralytics pads images to one of 39 shapes."""


def accelerate(model: torch.nn.Module, *, cuda_graph: bool = False, max_graphs: int | None = None) -> Any:
    """A detector of torchvision or Ultralytics, with our operators around its layers. It synchronizes at the end.

    Args:
        model: Faster, Mask or Keypoint R-CNN, RetinaNet, FCOS, SSD or SSDlite. The R-CNNs and RetinaNet also train. Or
            an [Ultralytics `YOLO`](ultralytics.md). It is not changed.
        cuda_graph: Whether inference runs the layers as one CUDA graph, which is captured at the first batch of each
            shape. For torchvision, it holds everything from the resized batch to its detections.
        max_graphs: How many graphs are kept. The least recently used one is dropped first. None is 8, or 40 for a
            `YOLO`.

    Returns:
        A module with the model's inputs and outputs, which shares its weights and follows its settings. For a `YOLO`,
        a `YOLO` with a copy of both.
    """
    engine = sys.modules.get("ultralytics.engine.model")
    is_ultralytics = engine is not None and isinstance(model, engine.Model)
    if max_graphs is None:
        max_graphs = _YOLO_GRAPHS if is_ultralytics else _TORCHVISION_GRAPHS
    max_graphs = checks.integer("max_graphs", max_graphs, 1)
    max_graphs = max_graphs if checks.flag("cuda_graph", cuda_graph) else 0
    if is_ultralytics:
        from .ultralytics_models import AcceleratedYOLO

        return AcceleratedYOLO(model, max_graphs)
    return accelerate_torchvision(model, max_graphs)
