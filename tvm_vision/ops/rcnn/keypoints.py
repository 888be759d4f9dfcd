"""Keypoint R-CNN's heatmap decoding: the argmax of each heatmap after bicubic upsampling to the size of its box.

The upsampled map is never stored. Its columns are interleaved among `_SEARCHES` partial argmaxes, and a second stage
reduces those.
"""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import Expr, bits_of, cast, compute_type, select
from tvm_vision.language.tabulate import Tabulate

from ..boxes.boxes import Box
from ..sort.keys import ascending_key, precedes

_SEARCHES = 128
"""A heuristic: four warps for each heatmap."""
_MAX_PIXELS = 4096
"""The limit on one side of a box, which bounds the time that a huge box can take."""
_CUBIC_A = -0.75
"""The free parameter of the cubic kernel, as PyTorch and OpenCV set it."""


@register
def heatmap_keypoints(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", box_dtype: str = "float32"
) -> Results:
    compute_dtype = compute_type(dtype, box_dtype)
    heatmaps = inputs.tensor("heatmaps", ["n", "points", "height", "width"], dtype)
    n, points, height, width = heatmaps.shape
    boxes = inputs.tensor("boxes", [n, 4], box_dtype)
    inputs.require(height * width > 0, "heatmaps: expected at least 1 x 1 values, got {} x {}", height, width)

    def axes(i: Expr) -> tuple[_Axis, _Axis]:
        box = Box(*(ir.let(cast(corner, compute_dtype)) for corner in Box.at(boxes, i)))
        return _Axis(box.x1, box.x2, width, compute_dtype), _Axis(box.y1, box.y2, height, compute_dtype)

    def search(_: Let, i: Expr, point: Expr, first: Expr) -> dict[str, Expr]:
        across, down = axes(i)
        peak = _Peak(compute_dtype)
        for x in ir.loop(first, across.pixels, _SEARCHES):
            _search_column(heatmaps, (i, point), across, down, x, peak)
        return {"heights": peak.value.value, "places": peak.position.value}

    maxima, positions = schedule(Tabulate((n, points, _SEARCHES), search)).values()

    def keypoint(_: Let, i: Expr, point: Expr) -> dict[str, Expr]:
        across, down = axes(i)
        peak = _Peak(compute_dtype)
        for number in ir.loop(tirx.min(across.pixels, _SEARCHES)):
            peak.update(ir.let(maxima[i, point, number]), ir.let(positions[i, point, number]))
        y, x = peak.position.value // across.pixels, peak.position.value % across.pixels
        return {"keypoints": (across.center(x), down.center(y), peak.value.value)}

    return schedule(Tabulate((n, points), keypoint))


class _Axis:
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


class _Peak:
    """A running argmax. Ties go to the lowest position."""

    def __init__(self, dtype: str) -> None:
        self.value = ir.variable(0, dtype)
        self.position = ir.variable(0)
        self._key = ir.variable(0, f"uint{bits_of(dtype)}")

    def update(self, value: Expr, position: Expr) -> None:
        key = ir.let(ascending_key(value))
        with ir.when(precedes(self._key.value, position, key, self.position.value)):
            self._key.value = key
            self.value.value = value
            self.position.value = position


def _search_column(
    heatmaps: te.Tensor, which: tuple[Expr, Expr], across: _Axis, down: _Axis, x: Expr, peak: _Peak
) -> None:
    """Caches four heatmap rows, interpolated at x, for as long as the pixels lie between the same rows."""
    left, column_weights = across.taps(x)
    columns = [ir.let(across.clamped(left + k)) for k in range(4)]
    cached = ir.local("held", 4, across.dtype)
    cached_top = ir.variable(-3)
    for y in ir.loop(down.pixels):
        top, row_weights = down.taps(y)
        with ir.when(top != cached_top.value):
            cached_top.value = top
            for k in ir.unroll(4):
                row = ir.let(down.clamped(top + k))
                cached[k] = _dot([cast(heatmaps[*which, row, c], across.dtype) for c in columns], column_weights)
        peak.update(ir.let(_dot([cached[k] for k in range(4)], row_weights)), y * across.pixels + x)


def _dot(values: list[Expr], weights: list[Expr]) -> Expr:
    first, *others = (value * weight for value, weight in zip(values, weights, strict=True))
    return sum(others, first)
