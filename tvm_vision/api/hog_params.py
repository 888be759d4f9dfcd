"""The settings of a HOG descriptor."""

import functools
import math
from collections.abc import Callable
from typing import Any

import attrs

from . import checks

Size = tuple[int, int]

MAX_SIDE = 4096
"""Of a window, a block, a cell or a stride."""
_MAX_BLOCK_VALUES = 1 << 24


def side_pair(name: str, value: Any, least: int = 1) -> Size:
    width, height = checks.size_pair(name, value, least)
    if max(width, height) > MAX_SIDE:
        raise ValueError(f"{name}: expected at most {MAX_SIDE} each way, got {(width, height)}")
    return width, height


def _positive(name: str, value: Any) -> float:
    if not 0 < (number := checks.real(name, value)) < math.inf:
        raise ValueError(f"{name}: expected a positive number, got {number}")
    return number


def _named(check: Callable[..., Any], **limits: int) -> Any:
    """A check as a converter, which gives it the field's name."""
    return attrs.Converter(lambda value, field: check(field.name, value, **limits), takes_field=True)


def _sigma(name: str, value: Any) -> float | None:
    return None if value in (None, -1) else _positive(name, value)


@attrs.frozen(cache_hash=True)
class HogParams:
    """The geometry and options of a descriptor. The defaults are those of OpenCV's people detector.

    Sizes are (width, height) in pixels. A window is covered by blocks `block_stride` apart, and a block by cells, each
    with a histogram of `nbins` directions.
    """

    win_size: Size = attrs.field(default=(64, 128), converter=_named(side_pair))
    block_size: Size = attrs.field(default=(16, 16), converter=_named(side_pair))
    block_stride: Size = attrs.field(default=(8, 8), converter=_named(side_pair))
    cell_size: Size = attrs.field(default=(8, 8), converter=_named(side_pair))
    nbins: int = attrs.field(default=9, converter=_named(checks.integer, least=1, most=256))
    gamma: bool = attrs.field(default=True, converter=bool)
    """Whether gradients are taken of the pixels' square roots."""
    signed_gradient: bool = attrs.field(default=False, converter=bool, kw_only=True)
    """Whether the bins cover 360 degrees, and not 180."""
    win_sigma: float | None = attrs.field(default=None, converter=_named(_sigma), kw_only=True)
    """The width of the Gaussian over a block. None, or OpenCV's -1, means (block width + block height) / 8."""
    l2hys_threshold: float = attrs.field(default=0.2, converter=_named(_positive), kw_only=True)
    """Where a block's values are clipped between its two normalisations."""
    nlevels: int = attrs.field(default=64, converter=_named(checks.integer, least=1, most=1024), kw_only=True)
    """The most scales that `hog_detect` tries."""

    def __attrs_post_init__(self) -> None:
        sizes = zip(self.win_size, self.block_size, self.block_stride, self.cell_size, strict=True)
        for side, (window, block, stride, cell) in zip(("width", "height"), sizes, strict=True):
            if block % cell:
                raise ValueError(f"block_size: expected a {side} that is a multiple of the cell's {cell}, got {block}")
            if window < block or (window - block) % stride:
                below = block + max(window - block, 0) // stride * stride
                raise ValueError(
                    f"win_size: expected a {side} of the block's {block} plus a multiple of the block stride {stride}, "
                    f"such as {below} or {below + stride}, got {window}"
                )
        if (values := self.block_size[0] * self.block_size[1] * self.nbins) > _MAX_BLOCK_VALUES:
            raise ValueError(f"block_size: expected at most {_MAX_BLOCK_VALUES:,} for pixels x nbins, got {values:,}")

    @functools.cached_property
    def descriptor_size(self) -> int:
        """D: the values in one window's descriptor."""
        sizes = zip(self.win_size, self.block_size, self.block_stride, self.cell_size, strict=True)
        return self.nbins * math.prod(((w - block) // stride + 1) * (block // cell) for w, block, stride, cell in sizes)
