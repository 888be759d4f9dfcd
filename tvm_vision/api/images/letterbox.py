"""From images to a network's input."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm_vision.options import CHOICES, InputChannels, Letterbox
from tvm_vision.runtime.place import Place
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import call, runner
from ..kinds import Array, Constant, DType, Size
from ..registry import operator
from .placement import placement

MAX_LISTED_IMAGES = 64

_UINT8 = ("uint8",)
_LIST_LENGTHS = (1, 4, 16, MAX_LISTED_IMAGES)
"""A list is filled up to the next of these, so that few variants serve all lengths."""
_COLORS = 3


@operator
def letterbox(
    images: Array | Sequence[Array],
    input_wh: Size,
    *,
    letterbox: Letterbox = "ultralytics",
    pad: float = 114.0,
    swap_rb: bool = True,
    scale: float = 1 / 255,
    dtype: DType = "float32",
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    antialias: bool = False,
    channels: InputChannels = 3,
) -> Array:
    """Preprocesses images for a network: resizes and pads them, and gives `(pixel * scale - mean) / std`.

    Args:
        images: uint8 [B, H, W, C], or one image [H, W, C] or [H, W], or a list of up to 64 images of any sizes. C is 1
            for gray, 3, or 4 with an alpha channel that is ignored, and is the same for all.
        input_wh: The (width, height) of the network's input.
        letterbox: As in `unletterbox`.
        pad: The gray level around an image. It is scaled and normalized like a pixel.
        swap_rb: Whether the first and third colors change places, which makes RGB from BGR.
        scale: What every pixel is multiplied by.
        dtype: The type of float to return.
        mean: One number, or one for each channel of the result. None is 0.
        std: One number, or one for each channel of the result. None is 1.
        antialias: With False, the result is within one gray level of OpenCV's linear resize. With True, it is that of
            PyTorch's bilinear `interpolate` with `antialias=True`, and is not rounded to whole levels.
        channels: How many the result has. With 3, a gray image fills all of them. With 1, colors become gray as in
            OpenCV's `cvtColor`: from BGR with `swap_rb`, and from RGB without.

    Returns:
        [B, channels, height, width]. `unletterbox`, and the `image_wh` of the YOLO functions, lead back to the images.
    """
    width, height = checks.size_pair("input_wh", input_wh)
    scalars = width, height, checks.real("pad", pad), checks.flag("swap_rb", swap_rb), checks.real("scale", scale)
    if dtype not in checks.FLOATS:
        dtype = checks.choice("dtype", checks.dtype_name(dtype), checks.FLOATS)
    place, given, length, image_channels = (_list if isinstance(images, (list, tuple)) else _batch)(images)
    arguments = given + scalars
    options = {"dtype": dtype, "letterbox": letterbox, "list_length": length}
    is_normalized = mean is not None or std is not None
    # An ordinary call is spared the time for these options, and keeps the variant that earlier releases compiled.
    if is_normalized or antialias is not False or not image_channels == channels == _COLORS:
        channels = checks.choice("channels", channels, CHOICES["input_channels"])
        options |= {"image_channels": image_channels, "input_channels": channels, "normalized": is_normalized}
        options["antialias"] = checks.flag("antialias", antialias)
        arguments += normalization(mean, std, channels) if is_normalized else ()
    return runner(place, "letterbox", options).run(arguments)[0]


def color_letterbox(
    place: Place, count: int, input_wh: Size, letterbox: Letterbox, pad: float, swap_rb: bool, scale: float, dtype: str
) -> Callable[[Sequence[Array]], Array]:
    """`letterbox` for lists of `count` images [H, W, 3] of a place, which only the module checks."""
    length = _list_length(count)
    variant = runner(place, "letterbox", {"dtype": dtype, "letterbox": letterbox, "list_length": length})
    scalars = count, *input_wh, float(pad), swap_rb, float(scale)
    return lambda images: variant.run((*images, *(images[0],) * (length - count), *scalars))[0]


_Images = tuple[Place, tuple[Any, ...], int, int]
"""Where the images are, the arguments that hold them, the variant's `list_length`, and an image's channels."""


def _batch(images: Array) -> _Images:
    place = place_of(images, "images")
    batch = checks.tensor(place, "images", images, _UINT8)[0]
    if len(shape := batch.shape) == 2:
        return place, (place.reshape(batch, (*shape, 1)), 1), 1, 1
    channels = _channel_count("images", shape)
    return (place, (batch, 1), 1, channels) if len(shape) == 3 else (place, (batch,), 0, channels)


def _list(images: Sequence[Array]) -> _Images:
    if not 0 < (count := len(images)) <= MAX_LISTED_IMAGES:
        raise ValueError(f"images: expected a list of 1 to {MAX_LISTED_IMAGES} images, got {count}")
    place = place_of(images[0], "images[0]")
    given = [checks.tensor(place, f"images[{i}]", image, _UINT8)[0] for i, image in enumerate(images)]
    channels = 1 if len(shape := given[0].shape) == 2 else _channel_count("images[0]", shape)
    if channels == 1:
        given = [place.reshape(image, (*image.shape, 1)) if len(image.shape) == 2 else image for image in given]
    length = _list_length(count)
    return place, (*given, *given[:1] * (length - count), count), length, channels


def _list_length(count: int) -> int:
    return next(n for n in _LIST_LENGTHS if n >= count)


def _channel_count(name: str, shape: Sequence[Any]) -> int:
    """A size that is known only when a graph runs is taken for 3, which the module then checks."""
    if not shape or checks.is_symbol(shape[-1]) or shape[-1] == _COLORS:
        return _COLORS
    if shape[-1] not in CHOICES["image_channels"]:
        raise ValueError(f"{name}: expected 1, 3 or 4 channels on the last axis, got shape {list(shape)}")
    return int(shape[-1])


def normalization(mean: Any, std: Any, channels: int) -> tuple[float, ...]:
    """A mean for each channel, and then a standard deviation for each."""
    means = _for_each_channel("mean", 0.0 if mean is None else mean, channels)
    deviations = _for_each_channel("std", 1.0 if std is None else std, channels)
    if any(type(value) is float and value == 0 for value in deviations):
        raise ValueError(f"std: expected numbers other than 0, got {std}")
    return *means, *deviations


def _for_each_channel(name: str, values: Any, channels: int) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    values = values if isinstance(values, (list, tuple)) else [values]
    if len(values) not in (1, channels):
        raise ValueError(f"{name}: expected one number, or one for each of {channels} channels, got {len(values)}")
    return [checks.real(name, value) for value in values] * (channels // len(values))


@operator
def unletterbox(
    boxes: Array, input_wh: Size, image_wh: Constant, *, clip: bool = True, letterbox: Letterbox = "ultralytics"
) -> Array:
    """Takes boxes from the network's input pixels to those of the original images.

    Args:
        boxes: Floats [B, M, 4] as x1, y1, x2, y2. Rows of zeros, which pad `Detections`, stay zero.
        input_wh: The (width, height) of the network's input.
        image_wh: The (width, height) of the images, or [B, 2] with one for each.
        clip: Whether boxes are clipped to their image.
        letterbox: How an image was fitted into the input: centered, with the rounding of Darknet or of Ultralytics; in
            the top left corner, as in YOLOX; or stretched to fill it.

    Returns:
        [B, M, 4]: float64 if `boxes` is, and otherwise float32.
    """
    place = place_of(boxes, "boxes")
    boxes, dtype = checks.tensor(place, "boxes", boxes, checks.FLOATS)
    if image_wh is None:
        raise TypeError("image_wh: expected (width, height) or shape [B, 2], got None")
    sizes, options = placement(place, input_wh, image_wh, letterbox, clip)
    return call(place, "unletterbox", boxes, *sizes, dtype=dtype, **options)[0]
