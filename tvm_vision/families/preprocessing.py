"""What a network expects of its input."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import attrs

from tvm_vision.api import checks
from tvm_vision.api.images.letterbox import letterbox, normalization
from tvm_vision.options import Letterbox
from tvm_vision.runtime.place import Array

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Rows(NamedTuple):
    """Of every `period` rows of an image, `length` rows from `first` on."""

    first: int = 0
    length: int = 1
    period: int = 1


def _hashable(values: Any) -> Any:
    values = values.tolist() if hasattr(values, "tolist") else values
    return tuple(values) if isinstance(values, list) else values


@attrs.frozen
class Preprocessing:
    """How a `Detector` makes its network's input from an image: `(pixel * scale - mean) / std`.

    Args:
        letterbox: As in `unletterbox`.
        channel_order: The order that the network expects, or "gray" for one channel.
        pad, scale, mean, std, antialias: As in `letterbox`.
    """

    letterbox: Letterbox = "ultralytics"
    pad: float = 114
    channel_order: Literal["rgb", "bgr", "gray"] = "rgb"
    scale: float = 1 / 255
    mean: float | Sequence[float] | None = attrs.field(default=None, converter=_hashable)
    std: float | Sequence[float] | None = attrs.field(default=None, converter=_hashable)
    antialias: bool = False

    def __attrs_post_init__(self) -> None:
        checks.choice("letterbox", self.letterbox)
        checks.choice("channel_order", self.channel_order, ("rgb", "bgr", "gray"))
        checks.real("pad", self.pad)
        checks.real("scale", self.scale)
        checks.flag("antialias", self.antialias)
        normalization(self.mean, self.std, self.channels)

    @property
    def channels(self) -> int:
        return 1 if self.channel_order == "gray" else 3


def preprocess(
    images: Array | Sequence[Array],
    input_wh: Sequence[int],
    how: Preprocessing,
    channel_order: str,
    dtype: Any = "float32",
) -> Array:
    """The network's input, from images in `channel_order` as `letterbox` takes them."""
    is_gray = how.channel_order == "gray"
    return letterbox(
        images,
        input_wh,
        letterbox=how.letterbox,
        pad=how.pad,
        swap_rb=channel_order != ("rgb" if is_gray else how.channel_order),
        scale=how.scale,
        dtype=dtype,
        mean=how.mean,
        std=how.std,
        antialias=how.antialias,
        channels=1 if is_gray else 3,
    )


def rows_read(input_wh: Sequence[int], how: Preprocessing, image_wh: Sequence[int]) -> Rows:
    """Rows of an image that include all those that `preprocess` reads.

    Where the height shrinks by a whole factor, linear interpolation reads only the middle one or two of so many rows.
    """
    (input_width, input_height), (width, height) = input_wh, image_wh
    is_wide = how.letterbox != "stretch" and input_width * height < input_height * width
    filled, longest = (input_width, width) if is_wide else (input_height, height)
    factor, remainder = divmod(longest, filled)
    if how.antialias or remainder or height % factor:
        return Rows()
    # The "top_left" convention truncates a product of floats, which may fall just short of a whole number.
    if how.letterbox == "top_left" and int(height * (filled / longest)) != height // factor:
        return Rows()
    return Rows((factor - 1) // 2, 2 - factor % 2, factor)
