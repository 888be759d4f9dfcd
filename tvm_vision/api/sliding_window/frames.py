"""Checking a batch of frames for the sliding-window detectors."""

from tvm_vision.runtime.place import Place

from .. import checks
from ..kinds import Array
from .atlas import Size


def take_frames(place: Place, frames: Array) -> tuple[Array, Size, int]:
    """Checks the frames, and returns them with their (width, height) and their number of channels.

    A pyramid is planned for one size, so PyTorch specializes a graph to it, and in other graphs it has to be static.
    """
    frames, _ = checks.tensor(place, "frames", frames, ("uint8",), "B", "H", "W", "C")
    _, height, width, channels = frames.shape
    if any(map(checks.is_symbol, (height, width, channels))):
        raise ValueError(f"frames: expected known sizes on every axis but the first, got {list(frames.shape)}")
    if channels not in (1, 3, 4):
        raise ValueError(f"frames: expected 1, 3 or 4 channels last, got {channels}; a gray batch is [B, H, W, 1]")
    return frames, (int(width), int(height)), int(channels)
