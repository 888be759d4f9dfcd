"""HOG detection on a batch of frames, with results of a fixed shape."""

from collections.abc import Callable
from typing import Any

from tvm_vision.results import HogBoxes
from tvm_vision.runtime.place import Place, Runner
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import runner
from ..kinds import Array, Constant, Size
from ..registry import operator
from ..sliding_window.frames import take_frames
from .params import PEOPLE, HogParams, side_pair
from .plan import Plan, plan_windows
from .windows import structural_options, take_svm


@operator
def hog_detect_batch(
    frames: Array,
    svm: Constant,
    params: HogParams = PEOPLE,
    *,
    scale: float = 1.05,
    win_stride: Size | None = None,
    padding: Size = (0, 0),
    hit_threshold: float = 0.0,
    group_threshold: int = 2,
    max_output: int = 100,
) -> HogBoxes:
    """The boxes of `hog_detect` for each frame of a batch. Shapes are fixed, and the call never synchronizes.

    Args:
        frames, max_output: As in `cascade_detect_batch`.
        svm, params, scale, win_stride, padding, hit_threshold, group_threshold: As in `hog_detect`.

    Returns:
        The boxes of each frame.
    """
    place = place_of(frames, "frames")
    frames, size, channels = take_frames(place, frames)
    options = structural_options(params, win_stride, channels)
    search = scale, padding, hit_threshold, group_threshold
    module, arguments, _ = prepare(place, frames, size, svm, params, options, search)
    return HogBoxes(*module.run((*arguments, checks.integer("max_output", max_output))))


def prepare(
    place: Place,
    frames: Array,
    size: tuple[int, int],
    svm: Constant,
    params: HogParams,
    options: dict[str, Any],
    search: tuple[float, Size, float, int],
    plan: Callable[..., Plan] = plan_windows,
) -> tuple[Runner, tuple[Any, ...], int]:
    """For checked frames: the module, its arguments except `max_output`, and the number of windows in a frame.

    `search` is the scale, the padding, and the thresholds for a hit and for a group.
    """
    scale, padding, hit_threshold, group_threshold = search
    svm, svm_dtype = take_svm(place, svm, params)
    thresholds = checks.real("hit_threshold", hit_threshold), checks.integer("group_threshold", group_threshold)
    levels = side_pair("padding", padding, 0), float(checks.real("scale", scale, 1)), int(params.nlevels)
    atlas, grids, windows = plan(size, params.win_size, options["win_stride"], params.block_stride, *levels)
    arguments = frames, *atlas, *grids, params.l2hys_threshold, svm, *thresholds
    return runner(place, "hog_detect_batch", {"svm_dtype": svm_dtype, **options}), arguments, windows
