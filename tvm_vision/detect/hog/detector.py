"""Scoring every window of a pyramid, and grouping the hits."""

import functools
from typing import Any

from tvm_vision.api import checks
from tvm_vision.api.hog.detect import prepare
from tvm_vision.api.hog.params import PEOPLE, HogParams
from tvm_vision.api.hog.plan import Plan, plan_windows
from tvm_vision.api.hog.windows import structural_options
from tvm_vision.api.kinds import Array, Constant, Size
from tvm_vision.api.untraced import untraced
from tvm_vision.detect.grouping import all_groups
from tvm_vision.runtime.place import Place
from tvm_vision.runtime.places import place_of


@untraced
def hog_detect(
    image: Array,
    svm: Constant,
    params: HogParams = PEOPLE,
    *,
    scale: float = 1.05,
    win_stride: Size | None = None,
    padding: Size = (0, 0),
    hit_threshold: float = 0.0,
    group_threshold: int = 2,
) -> tuple[Array, Array]:
    """The boxes and scores of OpenCV's `HOGDescriptor.detectMultiScale`. The call synchronizes with the GPU.

    Args:
        image: One image: uint8 [H, W], or [H, W, C] in gray, BGR or BGRA.
        scale: The ratio between pyramid levels, which go on while a window fits. With 1, only the image itself is
            scanned.
        padding: How far each level of the pyramid is reflected outwards, as (x, y). It is rounded up to a multiple of
            gcd(window stride, block stride).
        hit_threshold: A window that scores at least this is a hit.
        group_threshold: A group of more than this many similar hits gives their mean box and their best score. With 0,
            the hits themselves are returned.
        svm, params, win_stride: As in `hog_scores`.

    Returns:
        Boxes, int32 [K, 4] as (x, y, w, h), and scores, float32 [K]. Boxes are clipped to the image, and come in the
        order of their first hits: by level, row and column.
    """
    place = place_of(image, "image")
    group_threshold = checks.integer("group_threshold", group_threshold)
    image, _ = checks.tensor(place, "image", image, ("uint8",))
    if len(image.shape) not in (2, 3):
        raise ValueError(f"image: expected one image, of shape [H, W] or [H, W, C], got {list(image.shape)}")
    height, width, channels = (*image.shape, 1)[:3]
    frames = place.reshape(image, (1, height, width, channels))
    options = structural_options(params, win_stride, channels)
    search = (scale, padding, hit_threshold, group_threshold)
    plan = functools.partial(_plan, place)
    module, arguments, windows = prepare(place, frames, (width, height), svm, params, options, search, plan)
    return all_groups(place, lambda _, rows: module.run_counted((*arguments, rows)), windows, group_threshold)


@functools.lru_cache(maxsize=64)
def _plan(place: Place, *geometry: Any) -> Plan:
    """A plan whose tables are on a place's device. Not for CUDA graphs: the cache may free them before a replay."""
    atlas, grids, windows = plan_windows(*geometry)
    move = place.from_numpy
    grids = grids._replace(table=move(grids.table), scales=move(grids.scales))
    return Plan(atlas._replace(levels=move(atlas.levels)), grids, windows)
