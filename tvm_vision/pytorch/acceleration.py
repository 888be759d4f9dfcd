"""`accelerate`, which hands a model to the package for its library."""

import sys
from typing import Any

import torch

from tvm_vision.api import checks

from .torchvision_models import accelerate_torchvision


def accelerate(model: torch.nn.Module, *, cuda_graph: bool = False, max_graphs: int = 8) -> Any:
    """A detector of torchvision or Ultralytics, with our operators around its layers. It synchronizes at the end.

    Args:
        model: Faster, Mask or Keypoint R-CNN, RetinaNet, FCOS, SSD or SSDlite, in evaluation mode. Or an
            [Ultralytics `YOLO`](ultralytics.md). It is not changed.
        cuda_graph: Whether the layers run as one CUDA graph, which is captured at the first batch of each shape. For
            torchvision, it holds everything from the resized batch to its detections.
        max_graphs: How many graphs are kept. The least recently used one is dropped first.

    Returns:
        A module with the model's inputs and outputs, which shares its weights and follows its settings. For a `YOLO`,
        a `YOLO` with a copy of both.
    """
    max_graphs = checks.integer("max_graphs", max_graphs, 1)
    max_graphs = max_graphs if checks.flag("cuda_graph", cuda_graph) else 0
    if (engine := sys.modules.get("ultralytics.engine.model")) and isinstance(model, engine.Model):
        from .ultralytics_models import AcceleratedYOLO

        return AcceleratedYOLO(model, max_graphs)
    return accelerate_torchvision(model, max_graphs)
