"""torchvision's `MultiScaleRoIAlign`, which fixes its scales and levels at its first call and keeps them after that."""

import functools
import itertools
import math
from collections.abc import Container, MutableMapping, Sequence
from typing import Any, Self

import attrs
import torch

from tvm_vision.api.rcnn.rois import multiscale_roi_align, roi_align, roi_align_backward
from tvm_vision.api.untraced import untraced
from tvm_vision.pytorch.cuda_graphs import Tensors

from .parts import recognize

_MOST_LEVELS = 8
_EPS = 1e-6
"""These two are the limit and the margin of `multiscale_roi_align`. The margin is torchvision's too."""


@attrs.frozen
class Levels:
    """A pooler's `scales`, and its `LevelMapper`."""

    scales: tuple[float, ...]
    first: int
    last: int
    canonical_scale: float
    canonical_level: float
    eps: float = _EPS

    @classmethod
    def of(cls, path: str, pooler: Any) -> Self:
        mapper = pooler.map_levels
        recognize(f"{path}.map_levels", mapper, "LevelMapper")
        return cls(tuple(map(float, pooler.scales)), mapper.k_min, mapper.k_max, mapper.s0, mapper.lvl0, mapper.eps)

    @classmethod
    def spanning(cls, scales: tuple[float, ...], canonical_scale: float, canonical_level: float) -> Self:
        return cls(scales, int(-math.log2(scales[0])), int(-math.log2(scales[-1])), canonical_scale, canonical_level)

    def index_of(self, boxes: torch.Tensor) -> torch.Tensor:
        """Each box's position in `scales`. There may be no such position."""
        sides = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt()
        levels = torch.floor(self.canonical_level + torch.log2(sides / self.canonical_scale) + self.eps)
        return levels.clamp(self.first, self.last) - self.first


class InferredLevels:
    """The levels that a pooler would have fixed, had the model itself been called. The model is never changed."""

    levels: Levels | None = None

    def settle(self, pooler: Any, features: Sequence[torch.Tensor], tallest: int) -> Levels:
        """A level's scale is the power of two nearest to its height over that of the first call's tallest image."""
        if self.levels is None:
            scales = tuple(2.0 ** round(math.log2(level.shape[-2] / tallest)) for level in features)
            vars(self).setdefault("levels", Levels.spanning(scales, pooler.canonical_scale, pooler.canonical_level))
        assert self.levels
        return self.levels


Inferred = MutableMapping[torch.nn.Module, InferredLevels]
"""For each pooler that has no levels of its own."""


@attrs.frozen
class Pooler:
    path: str
    module: Any
    names: Container[str]
    output_size: Any
    sampling_ratio: int
    levels: Levels | InferredLevels

    @classmethod
    def of(cls, path: str, module: Any, inferred: Inferred) -> Self:
        recognize(path, module, "MultiScaleRoIAlign")
        levels: Levels | InferredLevels
        if module.scales is None or module.map_levels is None:
            levels = inferred.get(module) or inferred.setdefault(module, InferredLevels())
        else:
            inferred.pop(module, None)
            levels = Levels.of(path, module)
        names = module.featmap_names if isinstance(module.featmap_names, str) else tuple(module.featmap_names)
        size = module.output_size if isinstance(module.output_size, int) else tuple(module.output_size)
        return cls(path, module, names, size, max(module.sampling_ratio, 0), levels)

    def __call__(self, maps: Tensors, rois: torch.Tensor, tallest: int) -> torch.Tensor:
        features = [level for name, level in maps.items() if name in self.names]
        if not features:
            raise ValueError(f"{self.path}.featmap_names: expected some of {list(maps)}, got {self.names}")
        levels = self.levels if isinstance(self.levels, Levels) else self.levels.settle(self.module, features, tallest)
        features = [level if level.dtype == features[0].dtype else level.to(features[0].dtype) for level in features]
        if len(features) > 1 and not _is_regular(levels, len(features)):
            return self._level_by_level(features, rois, levels)
        canonical = {"canonical_scale": levels.canonical_scale, "canonical_level": int(levels.canonical_level)}
        return self._pool(features, rois, levels.scales[: len(features)], **canonical)

    def _level_by_level(self, features: Sequence[torch.Tensor], rois: torch.Tensor, levels: Levels) -> torch.Tensor:
        """As in torchvision, a box whose position has no feature map pools to zeros."""
        positions = levels.index_of(rois[:, 1:])

        def pooled(position: int) -> torch.Tensor:
            own = rois.clone()
            own[:, 0].masked_fill_(positions != position, -1)  # Boxes of no image pool to zeros.
            return self._pool([features[position]], own, [levels.scales[position]])

        return functools.reduce(torch.Tensor.add_, map(pooled, range(min(len(features), len(levels.scales)))))

    def _pool(
        self, features: Sequence[torch.Tensor], rois: torch.Tensor, scales: Sequence[float], **canonical: Any
    ) -> torch.Tensor:
        options = {"scales": scales, "sampling_ratio": self.sampling_ratio, **canonical}
        if torch.is_grad_enabled():
            return _RoiAlign.apply(rois, self.output_size, options, *features)
        return _roi_align(features, rois, self.output_size, options)


def _roi_align(
    features: Sequence[torch.Tensor], rois: torch.Tensor, size: Any, options: dict[str, Any]
) -> torch.Tensor:
    if len(features) == 1:
        return roi_align(features[0], rois, size, options["scales"][0], options["sampling_ratio"])
    return multiscale_roi_align(features, rois, size, **options)


class _RoiAlign(torch.autograd.Function):
    """It is for eager mode alone, where it takes a fraction of the host's time that `torch.ops` would."""

    @staticmethod
    def forward(ctx: Any, rois: torch.Tensor, size: Any, options: dict[str, Any], *features: torch.Tensor) -> Any:
        """The gradients get the features' layout, which the layers before them expect."""
        finest = features[0]
        is_channels_last = not finest.is_contiguous() and finest.is_contiguous(memory_format=torch.channels_last)
        ctx.sizes = finest.shape[0], *([level.shape[axis] for level in features] for axis in (2, 3))
        ctx.options = options | {"layout": "NHWC" if is_channels_last else "NCHW"}
        ctx.save_for_backward(rois)
        return _roi_align(features, rois, size, options)

    @staticmethod
    @untraced
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        levels = roi_align_backward(gradient, *ctx.saved_tensors, *ctx.sizes, **ctx.options)
        if ctx.options["layout"] == "NHWC":
            levels = tuple(level.permute(0, 3, 1, 2) for level in levels)
        return None, None, None, *levels


@functools.lru_cache(maxsize=64)
def _is_regular(levels: Levels, maps: int) -> bool:
    """Whether `multiscale_roi_align` takes them: from the finest to the coarsest, with no level skipped."""
    return (
        len(levels.scales) == maps <= _MOST_LEVELS
        and all(finer >= coarser > 0 for finer, coarser in itertools.pairwise(levels.scales))
        and levels == Levels.spanning(levels.scales, levels.canonical_scale, int(levels.canonical_level))
        and levels.last - levels.first < maps
    )
