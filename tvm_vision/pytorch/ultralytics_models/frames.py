"""Frames in memory, which may be on the GPU. Ultralytics itself takes a tensor only as a network's finished input."""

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
        self.paths = paths_of(frames)


def paths_of(frames: list[Array]) -> list[str]:
    """What Ultralytics calls images that have no file."""
    return [f"image{number}.jpg" for number in range(len(frames))]


def frames_of(source: Any, channels: int) -> list[Array] | None:
    """None unless the source is uint8 images [H, W, channels], which need no loading or conversion."""
    if not isinstance(source, list | tuple):
        is_batch = getattr(source, "ndim", 0) == 4 and _is_frame(source)
        source = [item(source, i) for i in range(source.shape[0])] if is_batch else [source]
    for frame in source:
        if getattr(frame, "ndim", 0) != 3 or dtype_name(frame.dtype) != "uint8":
            return None
        height, width, colors = frame.shape
        if colors != channels or not (height and width):
            return None
    return list(source) or None


def as_source(source: Any, channels: int) -> Any:
    """`Frames` for the uint8 images of another library than NumPy, and any other source as it is."""
    listed = source if isinstance(source, list | tuple) else [source]
    if not any(map(_is_frame, listed)):
        return source
    if frames := frames_of(source, channels):
        return Frames(frames)
    kinds = dict.fromkeys(f"{x.dtype} {list(x.shape)}" if hasattr(x, "dtype") else type(x).__name__ for x in listed)
    raise ValueError(f"source: expected uint8 frames [H, W, {channels}], got {', '.join(kinds)}")


def _is_frame(value: Any) -> bool:
    """The last axis of a network's input is a multiple of the stride, so it is never as short as that of the colors."""
    if isinstance(value, np.ndarray) or not hasattr(value, "dtype"):
        return False
    return dtype_name(value.dtype) == "uint8" and len(shape := value.shape) >= 3 and shape[-1] <= _MOST_CHANNELS


class FrameResults(Results):
    """`Results` of a frame on the GPU. It comes to the host when `orig_img` is first read, as to draw or track."""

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
