"""Cascade detection on a batch of frames, with results of a fixed shape."""

from typing import Any, NamedTuple

from tvm_vision.results import CascadeBoxes
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import call
from ..kinds import Array, Constants, Size
from ..registry import operator
from ..sliding_window.frames import take_frames
from .plan import plan_windows

_STAGE_TYPES = "int32", "float32", "int32"
_TABLE_TYPES = {
    False: (*_STAGE_TYPES, "int32", "float32", "int32", "float32", "int32", "float32"),
    True: (*_STAGE_TYPES, "int32", "int32", "int32", "float32"),
}
"""By whether the features are local binary patterns."""


class PackedCascade(NamedTuple):
    """A cascade as the arrays that the kernels read, from `Cascade.pack`."""

    window: Size
    """(width, height)"""
    tilted: bool
    """Whether any Haar feature is rotated by 45 degrees."""
    lbp: bool
    """Whether the features are local binary patterns."""
    tables: Constants
    """The stages and their trees."""


@operator
def cascade_detect_batch(
    frames: Array,
    cascade: PackedCascade,
    *,
    scale: float = 1.1,
    min_neighbors: int = 3,
    min_size: Size | None = None,
    max_size: Size | None = None,
    max_output: int = 100,
    max_hits: int = 100_000,
) -> CascadeBoxes:
    """The boxes of `Cascade.detect` for each frame of a batch. Shapes are fixed, and the call never synchronizes.

    Args:
        frames: uint8 [B, H, W, C] in gray, BGR or BGRA. In a graph, only B may be symbolic.
        cascade: From `Cascade.pack`.
        max_output: M, the rows for each frame. Boxes after the first M are left out.
        max_hits: The most windows of a frame that may pass the cascade, before grouping. Each takes 62 bytes.
        scale, min_neighbors, min_size, max_size: As in `Cascade.detect`.

    Returns:
        The boxes of each frame.
    """
    place = place_of(frames, "frames")
    frames, size, channels = take_frames(place, frames)
    if not isinstance(cascade, PackedCascade):
        raise TypeError(f"cascade: expected the result of Cascade.pack(), got {type(cascade).__name__}")
    window = _fixed_pair("window", cascade.window, 3)
    kind = {"tilted": cascade.tilted, "lbp": cascade.lbp}
    if len(cascade.tables) != len(dtypes := _TABLE_TYPES[cascade.lbp]):
        raise ValueError(f"cascade: expected {len(dtypes)} tables, got {len(cascade.tables)}")
    tables = [
        checks.constant(place, "cascade", t, dtype, (dtype,))[0]
        for t, dtype in zip(cascade.tables, dtypes, strict=True)
    ]
    ((atlas, tiles),), grids, windows = plan_windows(size, window, *check_levels(scale, min_size, max_size))
    limits = (
        checks.integer("min_neighbors", min_neighbors),
        min(int(checks.integer("max_hits", max_hits)), windows),
        checks.integer("max_output", max_output),
    )
    arguments = frames, *atlas, *grids, len(tiles), *window, *tables, *limits
    return CascadeBoxes(*call(place, "cascade_detect_batch", *arguments, channels=channels, **kind))


def check_levels(scale: float, min_size: Any, max_size: Any) -> tuple[float, tuple[int, int], tuple[int, int] | None]:
    """Checks the arguments that select a pyramid's levels, and returns them as `plan_windows` takes them."""
    if (scale := float(checks.real("scale", scale))) <= 1:
        raise ValueError(f"scale: expected a number above 1, got {scale}")
    smallest = (0, 0) if min_size is None else _fixed_pair("min_size", min_size, 0)
    largest = (0, 0) if max_size is None else _fixed_pair("max_size", max_size, 0)
    return scale, smallest, largest if all(largest) else None


def _fixed_pair(name: str, value: Any, smallest: int) -> tuple[int, int]:
    width, height = checks.size_pair(name, value, smallest)
    return int(width), int(height)
