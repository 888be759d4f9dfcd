"""From images to the network's input, as Ultralytics sizes and pads it."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from tvm_vision import families
from tvm_vision.families import Preprocessing
from tvm_vision.families.preprocessing import Rows
from tvm_vision.runtime.place import Array, ArrayPlace

from .geometry import Size

_LISTED_IMAGES = 16
"""`letterbox` would compile another variant for a longer list."""


def network_input(images: Sequence[Array], input_wh: Size, how: Preprocessing, place: ArrayPlace, dtype: str) -> Array:
    if len(images) > _LISTED_IMAGES:
        parts = images[:_LISTED_IMAGES], images[_LISTED_IMAGES:]
        return torch.cat([network_input(part, input_wh, how, place, dtype) for part in parts])
    rows = functools.partial(families.rows_read, input_wh, how)
    if place.gpu is not None and all(map(_is_shareable, images)) and torch.get_num_threads() > 1:
        images = [uploaded(image, rows(image.shape[1::-1]), place.gpu) for image in images]
    else:
        images = families.to_place(images, place, rows)
    return families.preprocess(images if len(images) > 1 else images[0], input_wh, how, "bgr", dtype)


@functools.cache
def preprocessing(channels: int, is_filled: bool) -> Preprocessing:
    """An image that fills its input is stretched. Letterboxed, it might shrink by a pixel to fit a rounded side."""
    return Preprocessing("stretch" if is_filled else "ultralytics", channel_order="gray" if channels == 1 else "rgb")


def uploaded(image: np.ndarray, rows: Rows, gpu: int) -> torch.Tensor:
    """As `families.to_place`, with PyTorch's threads for the copy to pinned memory. They start sooner than Python's."""
    periods = image.reshape(len(image) // rows.period, rows.period, -1)
    runs = torch.from_numpy(periods[:, rows.first : rows.first + rows.length])
    pinned = torch.empty(runs.shape, dtype=torch.uint8, device="cpu", pin_memory=True).copy_(runs)
    sent = pinned.to(gpu, non_blocking=True)
    if rows.length == rows.period:
        return sent.view(image.shape)
    whole = sent.new_empty(image.shape)
    whole.as_strided(runs.shape, runs.stride(), rows.first * runs.shape[2]).copy_(sent)
    return whole


def _is_shareable(image: Array) -> bool:
    """Whether PyTorch can view it."""
    return isinstance(image, np.ndarray) and image.flags.carray
