"""Keypoint R-CNN's heatmap decoding: the argmax of each heatmap after bicubic upsampling to the size of its box.

The upsampled map is never stored. Its pixels are divided among partial argmaxes, and a second stage reduces those.
"""

import math

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, select
from tvm_vision.language.tabulate import Tabulate

from ..boxes.boxes import Box
from ..images.sampling import Span
from ..sort.keys import ascending_key, precedes

_SEARCHES = 128
"""A heuristic: how many partial argmaxes share a heatmap's columns, on a target with no program of its own."""
_MAX_PIXELS = 4096
"""The limit on one side of a box, which bounds the time that a huge box can take."""
_CUBIC_A = -0.75
"""The free parameter of the cubic kernel, as PyTorch and OpenCV set it."""


class Axis:
    """One side of a box, divided into whole pixels, and the number of heatmap `cells` along it."""

    def __init__(self, start: Expr, stop: Expr, cells: Expr, dtype: str) -> None:
        self._start = start
        self._cells = cells
        self.dtype = dtype
        length = ir.let(select(stop - start > 1, stop - start, 1))
        pixels = ir.let(tirx.ceil(tirx.min(length, _MAX_PIXELS)))
        self.pixels = ir.let(cast(pixels, "int32"))
        self._pitch = ir.let(length / pixels)
        self._scale = ir.let(cast(cells, dtype) / pixels)

    def center(self, pixel: Expr) -> Expr:
        return (cast(pixel, self.dtype) + 0.5) * self._pitch + self._start

    def taps(self, pixel: Expr) -> tuple[Expr, list[Expr]]:
        """The first of the four cells around a pixel, which may lie outside, and their weights."""
        source = ir.let(self._scale * (cast(pixel, self.dtype) + 0.5) - 0.5)
        whole = ir.let(tirx.floor(source))
        before = ir.let(source - whole)
        a = _CUBIC_A
        after = ir.let(1 - before)
        near = [((a + 2) * t - (a + 3)) * t * t + 1 for t in (before, after)]
        far = [((a * t - 5 * a) * t + 8 * a) * t - 4 * a for t in (ir.let(before + 1), ir.let(after + 1))]
        return ir.let(cast(whole, "int32") - 1), [ir.let(weight) for weight in (far[0], *near, far[1])]

    def clamped(self, cell: Expr) -> Expr:
        return tirx.min(tirx.max(cell, 0), self._cells - 1)


class Peak:
    """A running argmax. Ties go to the lowest position."""

    def __init__(self, dtype: str) -> None:
        self.value = ir.variable(-math.inf, dtype)
        self.position = ir.variable(_MAX_PIXELS**2)
        self._key = ir.variable(ascending_key(self.value.value))

    def update(self, value: Expr, position: Expr) -> None:
        key = ir.let(ascending_key(value))
        with ir.when(precedes(self._key.value, position, key, self.position.value)):
            self._key.value = key
            self.value.value = value
            self.position.value = position


class UpsampledMap:
    """In a program: one heatmap at the size of its box. Positions count its pixels in row-major order."""

    def __init__(self, request: "HeatmapPeaks", i: Expr, point: Expr) -> None:
        *_, height, width = request.heatmaps.shape
        box = Box(*(ir.let(cast(corner, request.dtype)) for corner in Box.at(request.boxes, i)))
        self.across = Axis(box.x1, box.x2, width, request.dtype)
        self.down = Axis(box.y1, box.y2, height, request.dtype)
        self._cell = lambda y, x: cast(request.heatmaps[i, point, y, x], request.dtype)

    def search_column(self, x: Expr, rows: Span, peak: Peak) -> None:
        """Caches four heatmap rows, interpolated at x, for as long as the pixels lie between the same rows."""
        across, down = self.across, self.down
        left, column_weights = across.taps(x)
        columns = [ir.let(across.clamped(left + k)) for k in range(4)]
        cached = ir.local("cached", 4, across.dtype)
        cached_top = ir.variable(-3)
        for y in ir.loop(*rows):
            top, row_weights = down.taps(y)
            with ir.when(top != cached_top.value):
                cached_top.value = top
                for k in ir.unroll(4):
                    row = ir.let(down.clamped(top + k))
                    cached[k] = _dot([self._cell(row, column) for column in columns], column_weights)
            peak.update(ir.let(_dot([cached[k] for k in range(4)], row_weights)), y * across.pixels + x)

    def keypoint(self, peak: Peak) -> tuple[Expr, Expr, Expr]:
        """The peak's x and y in the image, and its value."""
        y, x = peak.position.value // self.across.pixels, peak.position.value % self.across.pixels
        return self.across.center(x), self.down.center(y), peak.value.value


@attrs.frozen(eq=False)
class HeatmapPeaks(Request[te.Tensor]):
    """[K, P, 3]: the `keypoint` of each heatmap."""

    heatmaps: te.Tensor
    """[K, P, H, W]"""
    boxes: te.Tensor
    """[K, 4]"""

    @property
    def dtype(self) -> str:
        return compute_type(dtype_of(self.heatmaps), dtype_of(self.boxes))

    def compute(self, schedule: Schedule) -> te.Tensor:
        n, points, *_ = self.heatmaps.shape

        def search(_: Let, i: Expr, point: Expr, first: Expr) -> dict[str, Expr]:
            heatmap = UpsampledMap(self, i, point)
            peak = Peak(self.dtype)
            for x in ir.loop(first, heatmap.across.pixels, _SEARCHES):
                heatmap.search_column(x, Span(0, heatmap.down.pixels), peak)
            return {"maxima": peak.value.value, "positions": peak.position.value}

        maxima, positions = schedule(Tabulate((n, points, _SEARCHES), search)).values()

        def reduce(_: Let, i: Expr, point: Expr) -> dict[str, Expr]:
            heatmap = UpsampledMap(self, i, point)
            peak = Peak(self.dtype)
            for number in ir.loop(tirx.min(heatmap.across.pixels, _SEARCHES)):
                peak.update(ir.let(maxima[i, point, number]), ir.let(positions[i, point, number]))
            return {"keypoints": heatmap.keypoint(peak)}

        return schedule(Tabulate((n, points), reduce))["keypoints"]


@register
def heatmap_keypoints(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", box_dtype: str = "float32"
) -> Results:
    heatmaps = inputs.tensor("heatmaps", ["n", "points", "height", "width"], dtype)
    n, _, height, width = heatmaps.shape
    boxes = inputs.tensor("boxes", [n, 4], box_dtype)
    inputs.require(height * width > 0, "heatmaps: expected at least 1 x 1 values, got {} x {}", height, width)
    return {"keypoints": schedule(HeatmapPeaks(heatmaps, boxes))}


def _dot(values: list[Expr], weights: list[Expr]) -> Expr:
    first, *others = (value * weight for value, weight in zip(values, weights, strict=True))
    return sum(others, first)
