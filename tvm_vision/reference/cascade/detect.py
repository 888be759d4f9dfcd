"""OpenCV's cascade detector."""

import functools
import math
from collections.abc import Set
from types import SimpleNamespace
from typing import Any

import numpy as np

from tvm_vision.results import CascadeBoxes

from ..images.pyramid import resize
from ..registry import register
from ..sliding_window.grouping import group_rectangles, in_rows
from ..sliding_window.integral import integral_image

Size = tuple[int, int]


@register
def cascade_detect(
    image: np.ndarray,
    cascade: Any,
    *,
    scale: float = 1.1,
    min_neighbors: int = 3,
    min_size: Size | None = None,
    max_size: Size | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    if image.ndim == 3:
        is_color = image.shape[2] > 1
        image = ((image[..., :3] @ [3735, 19235, 9798] + 16384) // 32768 if is_color else image[..., 0]).astype("uint8")
    size = (image.shape[1], image.shape[0])
    boxes = []
    stripes = None
    for factor in _scales(size, cascade.window, scale, min_size or (0, 0), max_size):
        width, height = (round(np.float32(side) / factor) for side in size)
        across, down = width + 1 - cascade.window[0], height + 1 - cascade.window[1]
        step = 2 if factor < 2 else 1
        stripes = stripes or max(math.ceil(across / 32), 1)
        down = min(down, stripes * max(math.ceil(down // step / stripes), 1) * step)
        ys, xs = np.mgrid[0 : max(down, 0) : step, 0 : max(across, 0) : step]
        passed = stages_passed(resize(image, (width, height)), cascade, xs.ravel(), ys.ravel()).reshape(xs.shape)
        for row, counts in enumerate(passed.tolist()):
            column = 0
            while column < len(counts):
                if counts[column] == len(cascade.stages):
                    boxes.append(np.rint(np.array([column * step, row * step, *cascade.window], "float32") * factor))
                column += 2 if counts[column] == 0 else 1
    grouped, members = group_rectangles(np.array(boxes, "int32").reshape(-1, 4), min_neighbors, "float32", size)
    return grouped, np.array([len(group) for group in members], "int32")


@register
def cascade_detect_batch(
    frames: np.ndarray, cascade: Any, *, max_output: int = 100, max_hits: int = 100_000, **options: Any
) -> CascadeBoxes:
    whole = _unpacked(cascade)
    ungrouped = {**options}
    ungrouped["min_neighbors"] = 0
    hits = np.array([len(cascade_detect(frame, whole, **ungrouped)[0]) for frame in frames], "int32")
    boxes, neighbors, count = in_rows(
        [cascade_detect(frame, whole, **options) for frame in frames], max_output, "int32"
    )
    boxes[hits > max_hits] = 0
    neighbors[hits > max_hits] = 0
    return CascadeBoxes(boxes, neighbors, np.where(hits > max_hits, -hits, count))


def _unpacked(cascade: Any) -> SimpleNamespace:
    """A `PackedCascade` with the window and the stages of a `Cascade`."""
    starts, least_totals, _, packed, *tests, children, leaves = cascade.tables
    rectangles = packed[..., None] >> np.array([0, 8, 16, 24]) & 255

    def node(i: int) -> tuple[Any, ...]:
        sides = [node(child) if child else leaf for child, leaf in zip(children[:, i], leaves[:, i], strict=True)]
        if cascade.lbp:
            return rectangles[0, i], set(np.flatnonzero(tests[0][i, :, None] >> np.arange(32) & 1)), *sides
        weights, is_tilted, threshold = (table[..., i] for table in tests)
        return (
            ([(*box, weight) for box, weight in zip(rectangles[:, i], weights, strict=True)], is_tilted),
            threshold,
            *sides,
        )

    stages = [
        SimpleNamespace(trees=list(map(node, range(start, stop))), least_total=least)
        for start, stop, least in zip(starts, starts[1:], least_totals, strict=False)
    ]
    return SimpleNamespace(window=cascade.window, stages=stages)


def _scales(size: Size, window: Size, scale: float, least: Size, most: Size | None) -> list[np.float32]:
    boxes = {}
    factor = 1.0
    most = most if most and all(most) else size
    while round(window[0] * factor) <= size[0] and round(window[1] * factor) <= size[1]:
        boxes[np.float32(factor)] = [round(np.float32(factor) * np.float32(side)) for side in window]
        factor *= scale
    wanted = [s for s, (w, h) in boxes.items() if least[0] <= w <= most[0] and least[1] <= h <= most[1]]
    return wanted or sorted(boxes, key=lambda s: math.dist(boxes[s], least))[:1]


def stages_passed(image: np.ndarray, cascade: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For the window at each (x, y) of a gray image, how many stages it passes, or -1 if its contrast is too low."""
    sums = integral_image(image, dtype="int64")
    squares = integral_image(image, squared=True, dtype="int64")
    tilted_table = functools.cache(lambda: integral_image(image, tilted=True, dtype="int64"))

    def upright(table: np.ndarray, x: np.ndarray, y: np.ndarray, w: int, h: int) -> np.ndarray:
        return table[y + h, x + w] - table[y + h, x] - table[y, x + w] + table[y, x]

    def diamond(x: np.ndarray, y: np.ndarray, w: int, h: int) -> np.ndarray:
        tilted = tilted_table()
        return tilted[y, x] - tilted[y + h, x - h] - tilted[y + w, x + w] + tilted[y + w + h, x + w - h]

    def is_below(feature: Any, threshold: float, at: np.ndarray) -> np.ndarray:
        rectangles, is_tilted = feature
        total = np.zeros(len(at), "float32")
        for dx, dy, w, h, weight in rectangles:
            corner = x[at] + dx, y[at] + dy
            area_sum = diamond(*corner, w, h) if is_tilted else upright(sums, *corner, w, h)
            total += np.float32(weight) * area_sum.astype("float32")
        return total * norm_factors[at] < np.float32(threshold)

    def has_pattern(block: Any, codes: Any, at: np.ndarray) -> np.ndarray:
        dx, dy, w, h = block
        blocks = np.array(
            [[upright(sums, x[at] + dx + i * w, y[at] + dy + j * h, w, h) for i in range(3)] for j in range(3)]
        )
        return np.isin(np.tensordot([[128, 64, 32], [1, 0, 16], [2, 4, 8]], blocks >= blocks[1, 1]), list(codes))

    def leaves(node: Any, at: np.ndarray) -> Any:
        if not isinstance(node, tuple):
            return np.float32(node)
        feature, test, left, right = node
        return np.where((has_pattern if is_lbp else is_below)(feature, test, at), leaves(left, at), leaves(right, at))

    is_lbp = isinstance(cascade.stages[0].trees[0][1], Set)
    width, height = cascade.window[0] - 2, cascade.window[1] - 2
    total, square_total = (upright(table, x + 1, y + 1, width, height) for table in (sums, squares))
    with np.errstate(divide="ignore"):
        norm_factors = (1 / np.sqrt(width * height * square_total - total**2)).astype("float32")
    passed = np.where(is_lbp | (width * height * norm_factors.astype("float64") < 0.1), 0, -1)
    for number, stage in enumerate(cascade.stages):
        if not len(at := np.flatnonzero(passed == number)):
            break
        totals = sum(leaves(tree, at).astype("float64") for tree in stage.trees)
        passed[at] += totals >= stage.least_total
    return passed
