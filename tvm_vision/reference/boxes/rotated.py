"""The IoU of rotated boxes. Each step is rounded as the operators round it, so that they suppress the same boxes."""

import math

import numpy as np


def rotated_iou(a: np.ndarray, b: np.ndarray, offset: int) -> np.ndarray:
    """The intersection is the integral of x dy around b, with x and y clamped to a, in a's coordinate frame."""
    ax, ay, aw, ah, a_cos, a_sin = _reduce_angle(a, offset)
    bx, by, bw, bh, b_cos, b_sin = _reduce_angle(b, offset)
    relative_sin = b_cos * a_sin - b_sin * a_cos
    cos, sin = np.where(relative_sin == 0, 1, abs(b_cos * a_cos + b_sin * a_sin)), abs(relative_sin)
    x, y = (bx - ax) * a_cos - (by - ay) * a_sin, (bx - ax) * a_sin + (by - ay) * a_cos
    y = np.where(relative_sin < 0, -y, y)

    def edge(x: np.ndarray, y: np.ndarray, half: np.ndarray, dx: np.ndarray, dy: np.ndarray) -> np.ndarray:
        start, stop = (np.clip((end - y) * (1 / np.maximum(dy, 2**-60)), -half, half) for end in (-ah, ah))
        enters, leaves = (np.clip((end - x) * (1 / np.maximum(dx, 2**-60)), start, stop) for end in (-aw, aw))
        return aw * ((stop - leaves) - (enters - start)) + (leaves - enters) * (x + dx * ((enters + leaves) / 2))

    lower, upper = (edge(x + way * bh * sin, y - way * bh * cos, bw, cos, sin) for way in (1, -1))
    right, left = (edge(x + way * bw * cos, -y - way * bw * sin, bh, sin, cos) for way in (1, -1))
    meets = (abs(x) < aw + (bw * cos + bh * sin)) & (abs(y) < ah + (bw * sin + bh * cos)) & (np.minimum(aw, ah) > 0)
    meets &= (abs(x * cos + y * sin) < bw + (aw * cos + ah * sin)) & (np.minimum(bw, bh) > 0)
    meets &= abs(y * cos - x * sin) < bh + (aw * sin + ah * cos)
    a_area, b_area = aw * ah * 4, bw * bh * 4
    common = np.where(meets, np.minimum(sin * (lower - upper) + cos * (right - left), np.minimum(a_area, b_area)), 0)
    return common / (a_area + b_area - common)


def _reduce_angle(boxes: np.ndarray, offset: int) -> tuple[np.ndarray, ...]:
    """The center, the half sides, and the cosine and sine of an angle within 45 degrees."""
    x, y, width, height, degrees = np.moveaxis(boxes, -1, 0)
    quarters = np.floor((degrees + 45) / 90)
    rest = degrees - quarters * 90
    angle = np.where(abs(rest) > 46, 0, rest) * (math.pi / 180)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(9 if boxes.dtype == "float64" else 5)]
    sin = angle * np.polyval(np.array(series[::-1], boxes.dtype), angle * angle)
    sides = np.where(quarters % 2 == 1, (height, width), (width, height))
    return x, y, *(sides + offset) / 2, np.sqrt(1 - sin * sin), sin
