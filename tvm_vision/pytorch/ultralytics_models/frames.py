"""Frames that are already on the GPU. Ultralytics itself takes tensors only as a network's finished input."""

from typing import Any

import numpy as np
from ultralytics.data.loaders import LoadPilAndNumpy, SourceTypes
from ultralytics.engine.results import Results

from tvm_vision.families import item
from tvm_vision.runtime.place import Array, dtype_name
from tvm_vision.runtime.places import place_of

_MOST_CHANNELS = 4


class Frames(LoadPilAndNumpy):
    """A source of one batch."""

    mode = "image"
    source_type = SourceTypes(from_img=True)

    def __init__(self, frames: list[Array]) -> None:
        self.im0 = frames
        self.bs = len(frames)
        self.paths = [f"image{number}.jpg" for number in range(self.bs)]


def as_source(source: Any, channels: int) -> Any:
    """`Frames` for the uint8 images of another library than NumPy, and any other source as it is."""
    is_list = isinstance(source, list | tuple)
    if not any(map(_is_frame, source)) if is_list else not _is_frame(source):
        return source
    if not is_list:
        source = [item(source, i) for i in range(source.shape[0])] if len(source.shape) == 4 else [source]
    for frame in source or [None]:
        shape = tuple(getattr(frame, "shape", ()))
        if shape[2:] != (channels,) or 0 in shape or dtype_name(frame.dtype) != "uint8":
            raise ValueError(f"source: expected uint8 frames [H, W, {channels}], got one of shape {list(shape)}")
    return Frames(list(source))


def _is_frame(value: Any) -> bool:
    """The last axis of a network's input is a multiple of the stride, so it is never as short as that of the colors."""
    if isinstance(value, np.ndarray) or not hasattr(value, "dtype"):
        return False
    return dtype_name(value.dtype) == "uint8" and len(shape := value.shape) >= 3 and shape[-1] <= _MOST_CHANNELS


class FrameResults(Results):
    """`Results` of such a frame. It comes to the host when `orig_img` is first read, as for drawing or tracking."""

    _frame: Array

    @property
    def orig_img(self) -> np.ndarray:
        if not isinstance(self._frame, np.ndarray):
            self._frame = place_of(self._frame, "orig_img").to_numpy(self._frame)
        return self._frame

    @orig_img.setter
    def orig_img(self, frame: Array) -> None:
        self._frame = frame

    def new(self) -> Results:
        return FrameResults(self._frame, self.path, self.names, speed=self.speed)
