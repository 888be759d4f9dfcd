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
    """The boxes and scores of OpenCV's `HOGDescriptor.detectMultiScale`. The call waits for the GPU.

    Args:
        image: One image: uint8 [H, W], or [H, W, C] in grey, BGR or BGRA.
        scale: The image is shrunk by this again and again, while it holds a window. With 1, only the image itself
            is scanned.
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
    place, group_threshold = place_of(image, "image"), checks.integer("group_threshold", group_threshold)
    image, _ = checks.tensor(place, "image", image, ("uint8",))
    if len(image.shape) not in (2, 3):
        raise ValueError(f"image: expected one image, of shape [H, W] or [H, W, C], got {list(image.shape)}")
    height, width, channels = (*image.shape, 1)[:3]
    frames, options = (
        place.reshape(image, (1, height, width, channels)),
        structural_options(params, win_stride, channels),
    )
    search, plan = (scale, padding, hit_threshold, group_threshold), functools.partial(_plan, place)
    module, arguments, windows = prepare(place, frames, (width, height), svm, params, options, search, plan)
    return all_groups(place, lambda _, rows: module.run_counted((*arguments, rows)), windows, group_threshold)


@functools.lru_cache(maxsize=64)
def _plan(place: Place, *geometry: Any) -> Plan:
    """With its tables at a place. Only a call that waits can use those: the cache may free them before a graph runs."""
    (atlas, grids, windows), move = plan_windows(*geometry), place.from_numpy
    grids = grids._replace(table=move(grids.table), scales=move(grids.scales))
    return Plan(atlas._replace(levels=move(atlas.levels)), grids, windows)
