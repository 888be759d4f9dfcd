"""From images to the network's input, as Ultralytics sizes and pads it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tvm_vision import families
from tvm_vision.api.images.letterbox import color_letterbox
from tvm_vision.families import Preprocessing
from tvm_vision.families.preprocessing import Rows
from tvm_vision.runtime.place import Array, ArrayPlace

from .geometry import Size

_LISTED_IMAGES = 16
"""`letterbox` would compile another variant for a longer list."""


class Letterboxing(NamedTuple):
    input_wh: Size
    how: Preprocessing
    place: ArrayPlace
    dtype: str

    def __call__(self, images: Sequence[Array]) -> torch.Tensor:
        if len(images) > _LISTED_IMAGES:
            return torch.cat([self(images[:_LISTED_IMAGES]), self(images[_LISTED_IMAGES:])])
        images = families.to_place(images, self.place, self._rows)
        return families.preprocess(images if len(images) > 1 else images[0], self.input_wh, self.how, "bgr", self.dtype)

    def prepared(self, count: int) -> Callable[[Sequence[Array]], torch.Tensor]:
        """The same for so many frames that `frames_of` has checked, with less to do before the launch."""
        how, place, rows = self.how, self.place, self._rows
        if count > _LISTED_IMAGES or how.channels == 1:
            return self.__call__
        letterbox = color_letterbox(place, count, self.input_wh, how.letterbox, how.pad, True, how.scale, self.dtype)
        return lambda frames: letterbox(families.to_place(frames, place, rows))

    def _rows(self, image_wh: Size) -> Rows:
        return families.rows_read(self.input_wh, self.how, image_wh)


@functools.cache
def preprocessing(channels: int, is_filled: bool) -> Preprocessing:
    """An image that fills its input is stretched. Letterboxed, it might shrink by a pixel to fit a rounded side."""
    return Preprocessing("stretch" if is_filled else "ultralytics", channel_order="gray" if channels == 1 else "rgb")
