"""Images with their detections drawn."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from tvm_vision.detect.onnx_model.found import corners

from .detectors import Detection
from .folders import result_names
from .videos import write_video

_GREEN = 0, 224, 96
_HUES = 146, 137.5
"""The first, and the step to the next: the golden angle, which keeps any few of them far apart."""
_MASK_OPACITY = 110
_SEEN = 0.5
"""A keypoint with less confidence is not drawn."""
_BODY_POINTS = 17
_LIMBS = (3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12)
"""Chains of COCO's points: the face, the arms, the legs and the sides."""


class Gallery:
    """A folder of drawn images and videos. None replaces an input, or another of the same run."""

    def __init__(self, folder: Path, inputs: Sequence[Path]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._taken = folder, {_identity(path) for path in inputs if os.path.exists(path)}

    def add(self, source: Path, image: np.ndarray, found: Sequence[Detection]) -> Path:
        try:
            with self._new_path(source) as path:
                draw(image, found).save(path, quality=92)
        except OSError as error:
            raise ValueError(f"cannot write its copy to {self._folder}: {error.strerror or error}") from error
        return path

    @contextlib.contextmanager
    def video(self, source: Path, rate: float) -> Iterator[Callable[[np.ndarray, Sequence[Detection]], Path]]:
        """A function that does for each frame what `add` does for an image."""
        with self._new_path(source) as path, write_video(path, rate) as write:

            def add(frame: np.ndarray, found: Sequence[Detection]) -> Path:
                write(np.asarray(draw(frame, found)))
                return path

            yield add

    @contextlib.contextmanager
    def _new_path(self, source: Path) -> Iterator[Path]:
        paths = (self._folder / name for name in result_names(source))
        path = next(path for path in paths if not path.exists() or _identity(path) not in self._taken)
        try:
            yield path
        finally:
            if path.exists():
                self._taken.add(_identity(path))


def draw(pixels: np.ndarray, found: Sequence[Detection]) -> Image.Image:
    image = Image.fromarray(pixels)
    line = max(round(max(image.size) / 400), 2)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(7 * line)
    for detection in reversed(found):
        if detection.mask is not None:
            image.paste(_colour(detection), mask=Image.fromarray(detection.mask * np.uint8(_MASK_OPACITY)))
    for detection in reversed(found):
        (x1, y1, x2, y2), colour = detection.box, _colour(detection)
        if detection.rotated_box is None:
            pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=line)
        else:
            points = corners(np.array([detection.rotated_box]))[0].tolist()
            pen.line([*points, *points[:2]], colour, line, joint="curve")
        _draw_pose(pen, detection.keypoints or [], colour, line)
        corner, text = (x1, max(y1 - 8 * line, 0)), f"{detection.label} {detection.score:.3g}"
        pen.rectangle(pen.textbbox(corner, text, font, stroke_width=line), fill=colour)
        pen.text(corner, text, "black", font)
    return image


def _draw_pose(pen: ImageDraw.ImageDraw, keypoints: list[list[float]], colour: tuple[int, ...], line: int) -> None:
    seen = {i: (x, y) for i, (x, y, *confidence) in enumerate(keypoints) if min(confidence, default=1) >= _SEEN}
    for chain in _LIMBS if len(keypoints) == _BODY_POINTS else ():
        for a, b in itertools.pairwise(chain):
            if a in seen and b in seen:
                pen.line([seen[a], seen[b]], colour, line)
    for point in seen.values():
        pen.circle(point, 1.5 * line, "white", colour)


def _colour(detection: Detection) -> tuple[int, ...]:
    hue = (_HUES[0] + _HUES[1] * (detection.number or 0)) % 360
    return ImageColor.getrgb(f"hsv({hue:.0f}, 70%, 100%)") if detection.number else _GREEN


def _identity(path: Path) -> tuple[int, int]:
    """A value that is the same for every name of one file."""
    status = path.stat()
    return status.st_dev, status.st_ino
