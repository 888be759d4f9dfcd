"""Complete IoU (CIoU): the IoU, less penalties for the distance of the centers and for unlike aspect ratios."""

import math

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, dtype_of

from .boxes import Box

_EPSILON = 1e-7
"""Added to heights and to denominators, as in Ultralytics."""


def complete_iou(a: Box, b: Box) -> Expr:
    dtype = dtype_of(a.x1)
    epsilon = cast(_EPSILON, dtype)
    (a_width, a_height), (b_width, b_height) = (
        (ir.let(box.x2 - box.x1), ir.let(box.y2 - box.y1 + epsilon)) for box in (a, b)
    )
    common_width = tirx.max(tirx.min(a.x2, b.x2) - tirx.max(a.x1, b.x1), 0)
    common_height = tirx.max(tirx.min(a.y2, b.y2) - tirx.max(a.y1, b.y1), 0)
    common = ir.let(common_width * common_height)
    iou = ir.let(common / (a_width * a_height + b_width * b_height - common + epsilon))
    diagonal = _square(tirx.max(a.x2, b.x2) - tirx.min(a.x1, b.x1)) + _square(
        tirx.max(a.y2, b.y2) - tirx.min(a.y1, b.y1)
    )
    distance = (_square(b.x1 + b.x2 - a.x1 - a.x2) + _square(b.y1 + b.y2 - a.y1 - a.y2)) * 0.25
    angle = tirx.atan(b_width / b_height) - tirx.atan(a_width / a_height)
    aspect = ir.let(cast(4 / math.pi**2, dtype) * _square(angle))
    return iou - (distance / (diagonal + epsilon) + aspect * (aspect / (1 - iou + aspect + epsilon)))


def _square(value: Expr) -> Expr:
    value = ir.let(value)
    return value * value
