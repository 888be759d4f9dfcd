"""The settings of a HOG descriptor."""

import functools
import math
from collections.abc import Callable
from typing import Any

import attrs

from tvm_vision.runtime.signature import check_size

from .. import checks
from ..kinds import Size
from ..untraced import refuse_frozen

MAX_SIDE = 4096
"""The limit on each side of a window, a block, a cell or a stride."""


def side_pair(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    width, height = map(int, checks.size_pair(name, value, least))
    if max(width, height) > MAX_SIDE:
        raise ValueError(f"{name}: expected at most {MAX_SIDE} each way, got {(width, height)}")
    return width, height


def _positive(name: str, value: Any) -> float:
    if not 1e-9 <= (number := checks.real(name, value)) <= 1e9:
        raise ValueError(f"{name}: expected a positive number, from 1e-9 to 1e9, got {number}")
    return number


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("win_size", "block_size", "block_stride", "cell_size"), side_pair),
    **dict.fromkeys(("gamma", "signed_gradient"), checks.flag),
    "nbins": lambda name, value: checks.integer(name, value, 1, 256),
    "win_sigma": lambda name, value: None if value in (None, -1) else _positive(name, value),
    "l2hys_threshold": _positive,
    "nlevels": functools.partial(checks.integer, least=1, most=1024),
}


@attrs.frozen(cache_hash=True)
class HogParams:
    """The geometry and options of a HOG descriptor. The defaults are those of OpenCV's people detector.

    A window is covered by blocks, and a block by cells, each with a histogram of orientations. Sizes are
    (width, height) in pixels, up to 4096. The value is frozen and hashable.

    Args:
        win_size: The block size plus a multiple of the block stride.
        block_size: A multiple of the cell size.
        block_stride: The distance from one block of a window to the next.
        cell_size: The pixels that share a histogram.
        nbins: The orientation bins in a histogram, from 1 to 256.
        gamma: Whether to apply gamma correction, by taking each pixel's square root.
        signed_gradient: Whether the bins cover 360 degrees, and not 180.
        win_sigma: The width of the Gaussian over a block. None, or OpenCV's -1, means (block width + block height) / 8.
        l2hys_threshold: Where a block's values are clipped between its two normalizations.
        nlevels: The most levels in the pyramid of `hog_detect`, up to 1024.
    """

    win_size: Size = (64, 128)
    block_size: Size = (16, 16)
    block_stride: Size = (8, 8)
    cell_size: Size = (8, 8)
    nbins: int = 9
    gamma: bool = True
    signed_gradient: bool = attrs.field(default=False, kw_only=True)
    win_sigma: float | None = attrs.field(default=None, kw_only=True)
    l2hys_threshold: float = attrs.field(default=0.2, kw_only=True)
    nlevels: int = attrs.field(default=64, kw_only=True)

    def __attrs_post_init__(self) -> None:
        for name, check in _CHECKS.items():
            refuse_frozen(name, getattr(self, name))
            object.__setattr__(self, name, check(name, getattr(self, name)))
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
        check_size("a descriptor", [self.descriptor_size])

    @functools.cached_property
    def descriptor_size(self) -> int:
        """D: the values in one window's descriptor."""
        sizes = zip(self.win_size, self.block_size, self.block_stride, self.cell_size, strict=True)
        return self.nbins * math.prod(((w - block) // stride + 1) * (block // cell) for w, block, stride, cell in sizes)


PEOPLE = HogParams()
