"""Drawing bounding boxes, rotated boxes, masks and poses on an image."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from .detectors import Detection
from .records import is_finite

Color = tuple[int, ...]

_GREEN = 0, 224, 96
_FIRST_HUE = 146
_HUE_STEP = 137.5
"""The golden angle, which keeps the hues of any few classes far apart."""
_MASK_OPACITY = 110
_MIN_KEYPOINT_CONFIDENCE = 0.5
_COCO_KEYPOINTS = 17
_SKELETON = (3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12)
"""Chains of COCO's keypoints: the face, the arms, the legs and the sides."""
_MAX_COORDINATE = 1 << 20
"""Pillow's coordinates are C ints."""


def draw(pixels: np.ndarray, found: Sequence[Detection]) -> Image.Image:
    """The best detection is drawn last, on top."""
    image = Image.fromarray(pixels)
    detections = [detection for detection in reversed(found) if is_finite(detection)]
    for detection in detections:
        if detection.mask is not None:
            image.paste(_color(detection), mask=Image.fromarray(detection.mask * np.uint8(_MASK_OPACITY)))
    pen = _Pen(image)
    for detection in detections:
        pen.outline(detection)
        pen.pose(detection)
        pen.caption(detection)
    return image


class _Pen:
    def __init__(self, image: Image.Image) -> None:
        self._canvas = ImageDraw.Draw(image)
        self._width = max(round(max(image.size) / 400), 2)
        self._font = ImageFont.load_default(7 * self._width)

    def outline(self, detection: Detection) -> None:
        if detection.rotated_box is None:
            x1, y1, x2, y2 = _clamped(*detection.box)
            self._canvas.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=_color(detection), width=self._width)
        else:
            points = _corners(*detection.rotated_box)
            self._canvas.line([*points, *points[:2]], _color(detection), self._width, joint="curve")

    def pose(self, detection: Detection) -> None:
        keypoints = detection.keypoints or []
        visible = {
            index: _clamped(x, y)
            for index, (x, y, *confidence) in enumerate(keypoints)
            if min(confidence, default=1) >= _MIN_KEYPOINT_CONFIDENCE and math.isfinite(x + y)
        }
        for chain in _SKELETON if len(keypoints) == _COCO_KEYPOINTS else ():
            for a, b in itertools.pairwise(chain):
                if a in visible and b in visible:
                    self._canvas.line([visible[a], visible[b]], _color(detection), self._width)
        for point in visible.values():
            self._canvas.circle(point, 1.5 * self._width, "white", _color(detection))

    def caption(self, detection: Detection) -> None:
        x, y = _clamped(*detection.box[:2])
        corner = x, max(y - 8 * self._width, 0)
        text = f"{detection.label} {detection.score:.3g}"
        background = self._canvas.textbbox(corner, text, self._font, stroke_width=self._width)
        self._canvas.rectangle(background, fill=_color(detection))
        self._canvas.text(corner, text, "black", self._font)


def _corners(x: float, y: float, width: float, height: float, degrees: float) -> list[tuple[float, ...]]:
    """Those of a rotated box, in order round it."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(i * width / 2, j * height / 2) for i, j in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return [_clamped(x + dx * cos + dy * sin, y - dx * sin + dy * cos) for dx, dy in offsets]


def _clamped(*coordinates: float) -> tuple[float, ...]:
    return tuple(min(max(value, -_MAX_COORDINATE), _MAX_COORDINATE) for value in coordinates)


def _color(detection: Detection) -> Color:
    if not detection.number:
        return _GREEN
    return ImageColor.getrgb(f"hsv({(_FIRST_HUE + _HUE_STEP * detection.number) % 360:.0f}, 70%, 100%)")
