"""The settings of a HOG descriptor."""

import functools
import math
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


def _field(default: Any, check: Any, **options: Any) -> Any:
    converter = attrs.Converter(lambda value, field: check(field.name, value), takes_field=True)
    return attrs.field(default=default, converter=converter, **options)


@attrs.frozen(cache_hash=True)
class HogParams:
    """The geometry and options of a descriptor. The defaults are those of OpenCV's people detector.

    Sizes are (width, height) in pixels. A window is covered by blocks `block_stride` apart, and a block by cells, each
    with a histogram of `nbins` directions.
    """

    win_size: Size = _field((64, 128), side_pair)
    block_size: Size = _field((16, 16), side_pair)
    block_stride: Size = _field((8, 8), side_pair)
    cell_size: Size = _field((8, 8), side_pair)
    nbins: int = _field(9, functools.partial(checks.integer, least=1, most=256))
    gamma: bool = attrs.field(default=True, converter=bool)
    """Whether gradients are taken of the pixels' square roots."""
    signed_gradient: bool = attrs.field(default=False, converter=bool, kw_only=True)
    """Whether the bins cover 360 degrees, and not 180."""
    win_sigma: float | None = _field(
        None, lambda name, s: None if s in (None, -1) else _positive(name, s), kw_only=True
    )
    """The width of the Gaussian over a block. None, or OpenCV's -1, means (block width + block height) / 8."""
    l2hys_threshold: float = _field(0.2, _positive, kw_only=True)
    """Where a block's values are clipped between its two normalisations."""
    nlevels: int = _field(64, functools.partial(checks.integer, least=1, most=1024), kw_only=True)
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
