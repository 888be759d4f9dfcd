"""`accelerate`, which hands a model to the package for its library."""

import torch

from tvm_vision.api import checks

from .torchvision_models import accelerate_torchvision


def accelerate(model: torch.nn.Module, *, cuda_graph: bool = False, max_graphs: int = 8) -> torch.nn.Module:
    """A torchvision detector with our operators for its post-processing, proposals and RoIAlign. It synchronizes once.

    Args:
        model: Faster, Mask or Keypoint R-CNN, RetinaNet, FCOS, SSD or SSDlite, in evaluation mode. It is not changed.
        cuda_graph: Whether everything from the resized batch to its detections runs as one CUDA graph, which is
            captured at the first batch of each shape.
        max_graphs: How many graphs are kept. The least recently used one is dropped first.

    Returns:
        A module with the model's inputs and outputs, which shares its weights and follows its settings.
    """
    max_graphs = checks.integer("max_graphs", max_graphs, 1)
    return accelerate_torchvision(model, max_graphs if checks.flag("cuda_graph", cuda_graph) else 0)
