"""Anchors, from the model's own generator. They are cached for each shape of batch and each state of the generator."""

import copy
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, Self

import attrs
import numpy as np
import torch

from tvm_vision.api.training.steps import grid_anchors

from .parts import is_stock, recognize

_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"_parameters", "_buffers"}
_PLAIN = frozenset((int, float, bool, str, type(None)))


@attrs.frozen
class Generator:
    """An anchor generator as it is at the time of one call."""

    module: Any
    kind: str
    state: Hashable

    @classmethod
    def of(cls, path: str, module: Any) -> Self:
        kind = recognize(path, module, "AnchorGenerator", "DefaultBoxGenerator")
        state = [value for name, value in vars(module).items() if name not in _BOOKKEEPING]
        return cls(module, kind, _frozen(state))

    @property
    def shifts_cells(self) -> bool:
        """Whether its anchors are `cell_anchors`, shifted to each cell of each level."""
        return (
            self.kind == "AnchorGenerator"
            and is_stock(self.module, "grid_anchors")
            and is_stock(self.module, "set_cell_anchors")
        )

    def has_cells_on(self, device: torch.device) -> bool:
        """Whether it shifts cells, and a call of the model has moved those to this GPU."""
        return self.shifts_cells and any(cells.is_cuda and cells.device == device for cells in self.module.cell_anchors)


class Anchors:
    """A generator's anchors for one size of batch, ready for use on any stream.

    Cell anchors on the GPU can change in place, and only synchronizing would tell. So they are added at every call.
    """

    def __init__(
        self,
        generator: Generator,
        batch_hw: Sequence[int],
        grids: Sequence[torch.Size],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        module = copy.copy(generator.module)  # It converts its cell anchors, and the model's have to stay as they are.
        self._cells: list[torch.Tensor] = []
        if generator.has_cells_on(device):
            self._cells = [cells.detach().to(device) for cells in module.cell_anchors]
            module.cell_anchors = [torch.zeros_like(cells) for cells in self._cells]
        one_image = SimpleNamespace(tensors=torch.empty(1, 0, *batch_hw, device=device), image_sizes=[batch_hw])
        features = [torch.empty(1, 0, *grid, dtype=dtype, device=device) for grid in grids]
        self._fixed = module.forward(one_image, features)[0].to(dtype)
        lengths = [grid.numel() * len(cells) for grid, cells in zip(grids, self._cells, strict=False)]
        self._shifts = self._fixed.split(lengths) if lengths else ()
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()

    def __call__(self) -> torch.Tensor:
        """[N, 4]."""
        if not self._cells:
            return self._fixed
        levels = zip(self._shifts, self._cells, strict=True)
        return torch.cat([(shifts.view(-1, *cells.shape) + cells.to(shifts)).view(-1, 4) for shifts, cells in levels])


def shifted_cells(
    generator: Generator,
    batch: torch.Tensor,
    features: Sequence[torch.Tensor],
    constant: Callable[..., torch.Tensor],
    dtype: torch.dtype,
) -> torch.Tensor:
    """The anchors [N, 4] of a generator that shifts cells, in one launch and with no synchronization.

    This is for training, where the shape of the batch changes too often for a cache.
    """
    levels = []
    for cells, level in zip(generator.module.cell_anchors, features, strict=True):
        height, width = level.shape[-2:]
        cells = constant(tuple(map(tuple, cells.tolist())), dtype) if cells.is_cpu else cells.to(batch.device, dtype)
        levels.append((cells, height, width, batch.shape[-1] // width, batch.shape[-2] // height))
    return grid_anchors(levels)


def _frozen(value: Any) -> Hashable:
    """A value that differs once this one has changed, in place or not."""
    if isinstance(value, (list, tuple)):
        return tuple([item if type(item) in _PLAIN else _frozen(item) for item in value])
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        # It is held so that its id stays its own. Unequal ids end a comparison before it reaches the tensors.
        return id(value), value, value.data_ptr(), None if value.is_inference() else value._version
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.shape, *value.flatten().tolist()
    if isinstance(value, dict):
        return _frozen(list(value.items()))
    return value if isinstance(value, Hashable) else repr(value)
