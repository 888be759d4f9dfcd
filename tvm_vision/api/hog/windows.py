"""Histograms of oriented gradients, and their scores under a linear SVM."""

import functools
from typing import Any

from tvm_vision.options import Order
from tvm_vision.runtime.place import Place
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import call
from ..kinds import Array, Constant, Size
from ..registry import operator
from .params import PEOPLE, HogParams, side_pair


@operator
def hog(image: Array, params: HogParams = PEOPLE, *, win_stride: Size | None = None, order: Order = "columns") -> Array:
    """The descriptor of every window, equal to those of OpenCV's `HOGDescriptor.compute`.

    Args:
        image: uint8 [H, W], or [H, W, C] in gray, BGR or BGRA, or a batch [B, H, W, C].
        params: The descriptor's geometry. The default is that of OpenCV's people detector.
        win_stride: The pixels from one window to the next, as (x, y). None means the block stride.
        order: With "columns", as in OpenCV, a descriptor runs over `[block x][block y][cell x][cell y][bin]`. With
            "rows", the first two axes are swapped.

    Returns:
        float32 [windows, D], or [B, windows, D] for a batch. Windows come row by row. D is `params.descriptor_size`.
    """
    place = place_of(image, "image")
    batch, is_batch = _as_batch(place, image)
    options = structural_options(params, win_stride, batch.shape[3])
    (descriptors,) = call(place, "hog", batch, params.l2hys_threshold, order=order, **options)
    return descriptors if is_batch else place.reshape(descriptors, tuple(descriptors.shape)[1:])


@operator
def hog_scores(image: Array, svm: Constant, params: HogParams = PEOPLE, *, win_stride: Size | None = None) -> Array:
    """Every window's score under a linear SVM.

    Args:
        svm: [D + 1]: a weight for each value of a descriptor in "columns" order, and then the bias.
        image, params, win_stride: As in `hog`.

    Returns:
        float32 [rows, columns] of windows, or [B, rows, columns] for a batch.
    """
    place = place_of(image, "image")
    batch, is_batch = _as_batch(place, image)
    options = structural_options(params, win_stride, batch.shape[3])
    svm, svm_dtype = take_svm(place, svm, params)
    (scores,) = call(place, "hog_scores", batch, params.l2hys_threshold, svm, svm_dtype=svm_dtype, **options)
    return scores if is_batch else place.reshape(scores, tuple(scores.shape)[1:])


def _as_batch(place: Place, image: Array) -> tuple[Array, bool]:
    """The images as [B, H, W, C], and whether they were given as a batch."""
    image, _ = checks.tensor(place, "image", image, ("uint8",))
    shape = tuple(image.shape)
    if len(shape) not in (2, 3, 4):
        raise ValueError(f"image: expected shape [H, W], [H, W, C] or [B, H, W, C], got {list(shape)}")
    return (image, True) if len(shape) == 4 else (place.reshape(image, (1, *shape, 1)[:4]), False)


def structural_options(params: HogParams, win_stride: Size | None, channels: int) -> dict[str, Any]:
    """Checks the settings that HOG's modules are compiled for, and returns them as options for `call`."""
    if not isinstance(params, HogParams):
        raise TypeError(f"params: expected HogParams, got {type(params).__name__}")
    if channels not in (1, 3, 4):
        raise ValueError(f"image: expected 1, 3 or 4 channels last, got {channels}; a gray batch is [B, H, W, 1]")
    return _structure(
        params, params.block_stride if win_stride is None else side_pair("win_stride", win_stride), int(channels)
    )


@functools.lru_cache(maxsize=256)
def _structure(params: HogParams, win_stride: tuple[int, int], channels: int) -> dict[str, Any]:
    names = "win_size", "block_size", "block_stride", "cell_size", "nbins", "gamma", "signed_gradient"
    fields = {name: getattr(params, name) for name in names}
    return fields | {"win_sigma": params.win_sigma or 0.0, "win_stride": win_stride, "channels": channels}


def take_svm(place: Place, svm: Any, params: HogParams) -> tuple[Array, str]:
    """Checks an SVM, and returns it as [D + 1] with the name of its type."""
    svm, dtype = checks.constant(place, "svm", svm, "float32", checks.FLOATS)
    shape = tuple(svm.shape)
    size = params.descriptor_size
    # Some versions of OpenCV return their detectors as a column.
    if shape in ((size + 1, 1), (1, size + 1)):
        return checks.reshaped(place, svm, (size + 1,)), dtype
    if len(shape) != 1 or checks.differ(shape[0], size + 1):
        raise ValueError(f"svm: expected {size + 1} values, {size} weights and the bias, got shape {list(shape)}")
    return svm, dtype
