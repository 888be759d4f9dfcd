"""The per-box operators of two-stage detectors: RoIAlign, its backward pass, and mask pasting."""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from tvm_vision.options import Layout
from tvm_vision.runtime.place import Place
from tvm_vision.runtime.places import place_of

from .. import checks
from ..boxes.arguments import list_of_boxes
from ..call import runner
from ..kinds import Array, Detached, Differentiable, Size
from ..registry import operator

_LIST_LENGTHS = (1, 4, 16, 64)
"""A list of boxes is padded to the next of these lengths, so that a few variants serve all lengths."""
_MAX_LEVELS = 8
_PLAIN_NUMBERS = frozenset((int, float))
_MAX_SAMPLES = 1024
_LEVEL_MARGIN = 1e-6
"""torchvision's `eps`, in levels: rounding must not move a box of exactly a level's size to the one below."""


@operator
def roi_align(
    input: Differentiable,
    boxes: Array | Sequence[Array],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Array:
    """Pools each box to a fixed grid of bins, as torchvision's `roi_align` does. A bin is a mean of bilinear samples.

    Args:
        input: Floats [B, C, H, W], read through their strides, so channels-last is not copied.
        boxes: [K, 5] as the image's index and x1, y1, x2, y2. Or the corners alone: [B, K, 4], or a list of up to 64
            arrays [K, 4], one for each image from the first on. One such array may stand for a list of one.
        output_size: The (height, width) of the grid, or one number for both.
        spatial_scale: What a box is multiplied by, to be in the cells of `input`.
        sampling_ratio: The samples along each side of a bin, up to 1024. With 0 or less, it is the bin's size in
            cells, rounded up.
        aligned: Whether boxes shift by half a cell, so that cell i covers i to i + 1. If not, a box is made at least
            one cell wide and high.

    Returns:
        [K, C, height, width] in the type of `input`, where K counts the boxes of all images. It is 0 for a box that
        is not finite, or whose index is not in the batch. In PyTorch it is differentiable in `input`.
    """
    place = place_of(input, "input")
    checks.detached("input", input)
    input, dtype = checks.tensor(place, "input", input, checks.FLOATS)
    given, options = _boxes(place, boxes)
    scalars = checks.real("spatial_scale", spatial_scale), *_grid(output_size, sampling_ratio, aligned)
    return runner(place, "roi_align", {"dtype": dtype, **options}).run((input, *given, *scalars))[0]


@operator
def multiscale_roi_align(
    features: Sequence[Differentiable],
    boxes: Array | Sequence[Array],
    output_size: int | Sequence[int],
    scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Array:
    """`roi_align` of each box on the level that suits its size, as torchvision's `MultiScaleRoIAlign` does.

    A box's level is `floor(canonical_level + log2(sqrt(area) / canonical_scale))`, or the nearest that there is. The
    first of `features` is level `-log2(scales[0])`.

    Args:
        features: Up to 8 arrays [B, C, H, W] of one type of float, from the finest to the coarsest.
        boxes, output_size, sampling_ratio, aligned: As in `roi_align`.
        scales: Each level's `spatial_scale`, such as 1/4, 1/8, 1/16 and 1/32. They may not skip a level.
        canonical_scale: The side of the smallest square box on the canonical level.
        canonical_level: That level.

    Returns:
        As `roi_align` does. Among several levels, a box whose area is negative has none, and gives 0.
    """
    if not isinstance(features, (list, tuple)):
        raise TypeError(f"features: expected a list of arrays, got {type(features).__name__}")
    if not 0 < (levels := len(features)) <= _MAX_LEVELS:
        raise ValueError(f"features: expected a list of 1 to {_MAX_LEVELS} arrays, got {levels}")
    place = place_of(features[0], "features[0]")
    checks.detached("features", features)
    maps, dtype = checks.tensors(place, "features", features, checks.FLOATS)
    given, options = _boxes(place, boxes)
    _check_length("scales", scales, levels, "features")
    scalars = *_level_rule(*scales, canonical_scale, canonical_level), *_grid(output_size, sampling_ratio, aligned)
    options = {"dtype": dtype, **options, "levels": levels}
    return runner(place, "multiscale_roi_align", options).run((*maps, *given, *scalars))[0]


@operator
def roi_align_backward(
    gradient: Detached,
    boxes: Array | Sequence[Array],
    batch_size: int,
    heights: Sequence[int],
    widths: Sequence[int],
    scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    layout: Layout = "NCHW",
) -> tuple[Array, ...]:
    """The backward pass of `multiscale_roi_align`, and with one level of `roi_align`. PyTorch's autograd calls it.

    Args:
        gradient: Floats [K, C, height, width]: the gradient of the pooled boxes.
        boxes, sampling_ratio, aligned: As in `roi_align`.
        batch_size: The number of images.
        heights: The height of each level's features.
        widths: The width of each level's features.
        scales, canonical_scale, canonical_level: As in `multiscale_roi_align`.
        layout: The order of the results' axes.

    Returns:
        The gradient of each level's features, in the type of `gradient`. Every run gives the same bytes.
    """
    place = place_of(gradient, "gradient")
    checks.detached("gradient", gradient)
    gradient, dtype = checks.tensor(place, "gradient", gradient, checks.FLOATS)
    given, options = _boxes(place, boxes)
    if not (checks.is_host_value(heights) and 0 < (levels := len(heights)) <= _MAX_LEVELS):
        raise ValueError(f"heights: expected a list of 1 to {_MAX_LEVELS} numbers, got {heights!r}")
    _check_length("widths", widths, levels, "heights")
    _check_length("scales", scales, levels, "heights")
    sizes = [checks.integer(name, n, 1) for name, sides in (("heights", heights), ("widths", widths)) for n in sides]
    # As in `roi_align`, a single level may have any scale.
    rule = (
        _level_rule(*scales, canonical_scale, canonical_level) if levels > 1 else (checks.real("scales", *scales), 0, 0)
    )
    arguments = gradient, checks.integer("batch_size", batch_size), *given, *sizes, *rule
    options = {"dtype": dtype, **options, "levels": levels, "layout": layout}
    return tuple(runner(place, "roi_align_backward", options).run((*arguments, *_sampling(sampling_ratio, aligned))))


@operator
def paste_masks(masks: Detached, boxes: Array, image_wh: Size, *, threshold: float | None = None) -> Array:
    """Resizes each small mask to its box in an image of zeros, as torchvision's `paste_masks_in_image` does.

    Args:
        masks: Floats [K, h, w].
        boxes: [K, 4] as x1, y1, x2, y2 in the image's pixels. One that is inverted or not finite covers nothing.
        image_wh: The (width, height) of the image.
        threshold: If it is given, the result says where a mask is `>` this. It may not be negative.

    Returns:
        [K, height, width]: bool with a threshold, and otherwise float32, or float64 if `masks` is.
    """
    place = place_of(masks, "masks")
    checks.detached("masks", masks)
    masks, dtype = checks.tensor(place, "masks", masks, checks.FLOATS)
    boxes, box_dtype = list_of_boxes(place, "boxes", boxes, "xyxy")
    thresholds = () if threshold is None else (checks.real("threshold", threshold, 0),)
    options = {"dtype": dtype, "box_dtype": box_dtype, "has_threshold": bool(thresholds)}
    if len(masks.shape) == 3 and masks.shape[1] != masks.shape[2]:
        options["square"] = False
    return runner(place, "paste_masks", options).run(
        (masks, boxes, *checks.size_pair("image_wh", image_wh), *thresholds)
    )[0]


def _boxes(place: Place, boxes: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    """A module's arguments for boxes in any of their forms, and its options."""
    if not (isinstance(boxes, (list, tuple)) and boxes and hasattr(boxes[0], "shape")):
        boxes, dtype = checks.tensor(place, "boxes", boxes, checks.NUMBERS)
        shape = boxes.shape
        if len(shape) == 2 and type(shape[1]) is int and shape[1] == 4:
            return (boxes, 1), {"box_dtype": dtype, "lists": 1, "padded": False}
        boxes = place.reshape(boxes, (0, 5)) if shape == (0,) else boxes
        return (boxes,), {"box_dtype": dtype, "lists": 0, "padded": len(shape) == 3}
    if (count := len(boxes)) > _LIST_LENGTHS[-1]:
        raise ValueError(f"boxes: expected a list of at most {_LIST_LENGTHS[-1]} arrays, or one [K, 5], got {count}")
    given, dtype = checks.tensors(place, "boxes", boxes, checks.NUMBERS)
    length = _LIST_LENGTHS[bisect.bisect_left(_LIST_LENGTHS, count)]
    return (*given, *[given[0]] * (length - count), count), {"box_dtype": dtype, "lists": length, "padded": False}


def _grid(size: Any, sampling_ratio: Any, aligned: Any) -> tuple[int, int, int, bool]:
    sides = size if checks.is_host_value(size) else (size, size)
    if len(sides) != 2:
        raise TypeError(f"output_size: expected (height, width) or one number, got {size!r}")
    height, width = checks.integer("output_size", sides[0], 1), checks.integer("output_size", sides[1], 1)
    return height, width, *_sampling(sampling_ratio, aligned)


def _sampling(ratio: Any, aligned: Any) -> tuple[int, bool]:
    return checks.integer("sampling_ratio", ratio, -_MAX_SAMPLES, _MAX_SAMPLES), checks.flag("aligned", aligned)


def _check_length(name: str, numbers: Any, levels: int, other: str) -> None:
    if not checks.is_host_value(numbers) or len(numbers) != levels:
        raise ValueError(f"{name}: expected a list of {levels} numbers, one for each of {other}, got {numbers!r}")


def _level_rule(*rule: Any) -> tuple[Any, ...]:
    """`_levels`, from a cache unless a number is traced or is an array."""
    return (_cached_levels if _PLAIN_NUMBERS.issuperset(map(type, rule)) else _levels)(*rule)


def _levels(*rule: Any) -> tuple[Any, ...]:
    """A module's scales, `second_area` and `last_level`, from the scales and the canonical scale and level."""
    scales = [checks.real("scales", scale) for scale in rule[:-2]]
    side = checks.real("canonical_scale", rule[-2])
    level = checks.integer("canonical_level", rule[-1], -64, 64)
    if not all(2.0**64 > finer >= coarser > 2.0**-64 for finer, coarser in itertools.pairwise((scales[0], *scales))):
        raise ValueError(f"scales: expected positive numbers from the largest to the smallest, got {scales}")
    if not (checks.is_traced(side) or 0 < side < 2.0**64):
        raise ValueError(f"canonical_scale: expected a positive number, got {side}")
    first, last = int(-math.log2(scales[0])), int(-math.log2(scales[-1]))
    if last - first >= len(scales):
        raise ValueError(f"scales: expected one for each level from {first} to {last}, got {scales}")
    side *= 2.0 ** (first + 1 - level - _LEVEL_MARGIN)
    return *scales, side * side, last - first


_cached_levels = functools.lru_cache(maxsize=64, typed=True)(_levels)
