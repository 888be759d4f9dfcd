"""Preprocessing images for a network, and the way back for boxes."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ..precision import widened
from ..registry import register


@register
def letterbox(
    images: Any,
    input_wh: Sequence[int],
    *,
    letterbox: str = "ultralytics",
    pad: float = 114,
    swap_rb: bool = True,
    scale: float = 1 / 255,
    dtype: Any = "float32",
    mean: Any = None,
    std: Any = None,
    antialias: bool = False,
    channels: int = 3,
) -> np.ndarray:
    images = [images] if getattr(images, "ndim", 4) < 4 else images
    compute_dtype = np.float64 if np.dtype(dtype) == "float64" else np.float32
    result = np.full((len(images), *input_wh[::-1], channels), pad, compute_dtype)
    resized = _antialiased if antialias else _resized
    for canvas, image in zip(result, images, strict=True):
        (left, width), (top, height) = covered(letterbox, input_wh, image.shape[1::-1])
        canvas[top : top + height, left : left + width] = resized(_colors(image, swap_rb, channels), width, height)
    result = (result * compute_dtype(scale) - compute_dtype(0 if mean is None else mean)) / compute_dtype(
        1 if std is None else std
    )
    return result.transpose(0, 3, 1, 2).astype(dtype, "C")


def _colors(image: np.ndarray, swap_rb: bool, channels: int) -> np.ndarray:
    """[H, W, 1 or 3]"""
    colors = np.atleast_3d(image)[..., :3][..., :: -1 if swap_rb else 1]
    if channels == 1 and colors.shape[2] == 3:
        return (colors @ np.array([[9798], [19235], [3735]]) + 2**14) // 2**15
    return colors


def covered(letterbox: str, input_wh: Sequence[int], image_wh: Sequence[int]) -> list[tuple[int, int]]:
    """For x and for y: where an image begins in the input, and how many pixels it takes."""
    gain, spans = min(Fraction(int(available), int(n)) for available, n in zip(input_wh, image_wh, strict=True)), []
    for available, n in zip(input_wh, image_wh, strict=True):
        sizes = {"darknet": int(n * gain), "ultralytics": round(n * float(gain)), "top_left": int(n * float(gain))}
        size = max(sizes.get(letterbox, available), 1)
        spans.append((0 if letterbox == "top_left" else (available - size) // 2, size))
    return spans


def _resized(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """With OpenCV's weights of 11 bits, and its rounding."""
    (left, right, across), (top, bottom, down) = _taps(image.shape[1], width), _taps(image.shape[0], height)
    lines = [(image[y][:, left] * (2048 - across) + image[y][:, right] * across) // 16 for y in (top, bottom)]
    return (lines[0] * (2048 - down[:, None]) // 65536 + lines[1] * down[:, None] // 65536 + 2) // 4


def _antialiased(image: np.ndarray, width: int, height: int) -> np.ndarray:
    down, across = _triangles(image.shape[0], height), _triangles(image.shape[1], width)
    return (down @ image.transpose(2, 0, 1) @ across.T).transpose(1, 2, 0)


def _triangles(length: int, size: int) -> np.ndarray:
    """[size, length]: what each pixel contributes to each resized one."""
    centers = (np.arange(size) + 0.5) * length / size
    weights = np.maximum(1 - np.abs(np.arange(length) + 0.5 - centers[:, None]) / max(length / size, 1), 0)
    return weights / weights.sum(1, keepdims=True)


def _taps(length: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Positions have 32 bits after the point."""
    positions = np.maximum((2 * np.arange(size) + 1) * (length * 2**32 // size) // 2 - 2**31, 0)
    low, fraction = np.divmod(positions, 2**32)
    return low, np.minimum(low + 1, length - 1), (fraction[:, None] + 2**20) // 2**21


@register
def unletterbox(
    boxes: np.ndarray, input_wh: Sequence[int], image_wh: Any, *, clip: bool = True, letterbox: str = "ultralytics"
) -> np.ndarray:
    result = to_image(boxes, input_wh, image_wh, clip, letterbox)
    result[(boxes == 0).all(-1)] = 0
    return result


def to_image(boxes: np.ndarray, input_wh: Sequence[int], image_wh: Any, clip: bool, letterbox: str) -> np.ndarray:
    """For [B, ...] whose last axis holds x and y by turns."""
    (result,) = widened(boxes)
    for b, size in enumerate(np.broadcast_to(image_wh, (len(boxes), 2)).astype("int64").tolist()):
        gain = min(Fraction(int(available), length) for available, length in zip(input_wh, size, strict=True))
        for axis, (available, length) in enumerate(zip(input_wh, size, strict=True)):
            if letterbox == "darknet":
                scaled = max(int(length * gain), 1)
                pad, scale = (available - scaled) / 2, scaled / length
            elif letterbox == "ultralytics":
                pad, scale = round((available - round(length * float(gain))) / 2 - 0.1), float(gain)
            else:
                pad, scale = 0, float(gain) if letterbox == "top_left" else available / length
            moved = (boxes[b, ..., axis::2].astype("float64") - pad) / scale
            result[b, ..., axis::2] = moved.clip(0, length) if clip else moved
    return result
