"""The module that `accelerate` returns."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from tvm_vision.api import checks
from tvm_vision.api.untraced import untraced

from .families import detector_of
from .graphs import Graphs
from .images import Fields, Images, checked
from .layout import Layout

_MOST_LAYOUTS = 16


def accelerate(model: torch.nn.Module, *, cuda_graph: bool = False, max_graphs: int = 8) -> torch.nn.Module:
    """A torchvision detector whose layers are its own, and whose other steps are ours. It waits for the GPU once.

    Args:
        model: Faster, Mask or Keypoint R-CNN, RetinaNet, FCOS, SSD or SSDlite, in evaluation mode. It is not changed.
        cuda_graph: Whether everything between the resized batch and its detections runs as one CUDA graph, which is
            captured when a shape of batch first comes.
        max_graphs: How many graphs are kept. The one that has gone unused the longest makes way.

    Returns:
        A module with the model's inputs and outputs, which shares its weights and follows its thresholds and limits.
    """
    detector_of(model)
    most = checks.integer("max_graphs", max_graphs, 1)
    return Accelerated(model, most if checks.flag("cuda_graph", cuda_graph) else 0)


class Accelerated(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, max_graphs: int) -> None:
        super().__init__()
        self.model, self.training, self._max_graphs = model, False, max_graphs
        self._graphs = Graphs(model, max_graphs) if max_graphs else None
        self._layouts: dict[Hashable, Layout] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no graphs."""
        return Accelerated, (self.model, self._max_graphs)

    @untraced
    def forward(self, images: Any, targets: Any = None) -> list[Fields]:
        """`targets` are ignored, as they are by the model in evaluation mode."""
        detector, images = detector_of(self.model), checked(images)
        if self._graphs and not images[0].is_cuda:
            raise ValueError(f"images: expected tensors on a CUDA device with cuda_graph, got {images[0].device}")
        with torch.no_grad():
            inputs = Images(self.model.transform, images)
            batch, device = inputs.batch, inputs.batch.device
            casting = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
            key = detector, batch.shape, batch.dtype, device, casting
            if self._graphs:
                function = functools.partial(detector, Layout(inputs.tallest))
                return inputs.restore(self._graphs.run(key, function, (batch, inputs.sizes)))
            layout = self._layouts.get(key) or Layout(inputs.tallest)
            results = inputs.restore(detector(layout, batch, inputs.sizes))
        # After the wait, the anchors are ready for any stream. A new table needs no lock.
        others = [item for item in self._layouts.items() if item[1] is not layout]
        self._layouts = dict([*others[1 - _MOST_LAYOUTS :], (key, layout)])
        return results
