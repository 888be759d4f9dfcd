"""Keypoints from heatmaps, as in Keypoint R-CNN: where each heatmap peaks once it is enlarged to its box's pixels.

The enlarged map is never stored. Its columns are dealt out to searches, each of which walks down its own. A second
stage takes the best of the searches.
"""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import Expr, bits_of, cast, compute_type, select
from tvm_vision.language.tabulate import Tabulate

from ..boxes.boxes import Box
from ..sort.keys import ascending_key, precedes

_SEARCHES = 128
_MOST_PIXELS = 4096
"""Along one side of a box. It bounds the time that a wild box can take."""
_SHARPNESS = -0.75
"""The free parameter of the cubic kernel, as PyTorch and OpenCV set it."""


@register
def heatmap_keypoints(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", box_dtype: str = "float32"
) -> Results:
    wide = compute_type(dtype, box_dtype)
    heatmaps = inputs.tensor("heatmaps", ["n", "points", "height", "width"], dtype)
    n, points, height, width = heatmaps.shape
    boxes = inputs.tensor("boxes", [n, 4], box_dtype)
    inputs.require(height * width > 0, "heatmaps: expected at least 1 x 1 values, got {} x {}", height, width)

    def axes(i: Expr) -> tuple[_Axis, _Axis]:
        box = Box(*(ir.let(cast(corner, wide)) for corner in Box.at(boxes, i)))
        return _Axis(box.x1, box.x2, width, wide), _Axis(box.y1, box.y2, height, wide)

    def search(_: Let, i: Expr, point: Expr, first: Expr) -> dict[str, Expr]:
        (across, down), peak = axes(i), _Peak(wide)
        for x in ir.loop(first, across.pixels, _SEARCHES):
            _search_column(heatmaps, (i, point), across, down, x, peak)
        return {"heights": peak.value.value, "places": peak.place.value}

    heights, places = schedule(Tabulate((n, points, _SEARCHES), search)).values()

    def keypoint(_: Let, i: Expr, point: Expr) -> dict[str, Expr]:
        (across, down), peak = axes(i), _Peak(wide)
        for number in ir.loop(tirx.min(across.pixels, _SEARCHES)):
            peak.offer(ir.let(heights[i, point, number]), ir.let(places[i, point, number]))
        y, x = peak.place.value // across.pixels, peak.place.value % across.pixels
        return {"keypoints": (across.centre(x), down.centre(y), peak.value.value)}

    return schedule(Tabulate((n, points), keypoint))


class _Axis:
    """One side of a box, cut into whole pixels, and the `cells` of a heatmap that lie along it."""

    def __init__(self, start: Expr, stop: Expr, cells: Expr, dtype: str) -> None:
        self._start, self._cells, self.dtype = start, cells, dtype
        length = ir.let(select(stop - start > 1, stop - start, 1))
        pixels = ir.let(tirx.ceil(tirx.min(length, _MOST_PIXELS)))
        self.pixels = ir.let(cast(pixels, "int32"))
        self._pitch, self._scale = ir.let(length / pixels), ir.let(cast(cells, dtype) / pixels)

    def centre(self, pixel: Expr) -> Expr:
        return (cast(pixel, self.dtype) + 0.5) * self._pitch + self._start

    def taps(self, pixel: Expr) -> tuple[Expr, list[Expr]]:
        """The first of the four cells around a pixel, which may lie outside, and their weights."""
        source = ir.let(self._scale * (cast(pixel, self.dtype) + 0.5) - 0.5)
        whole = ir.let(tirx.floor(source))
        before, a = ir.let(source - whole), _SHARPNESS
        after = ir.let(1 - before)
        near = [((a + 2) * t - (a + 3)) * t * t + 1 for t in (before, after)]
        far = [((a * t - 5 * a) * t + 8 * a) * t - 4 * a for t in (ir.let(before + 1), ir.let(after + 1))]
        return ir.let(cast(whole, "int32") - 1), [ir.let(weight) for weight in (far[0], *near, far[1])]

    def inside(self, cell: Expr) -> Expr:
        return tirx.min(tirx.max(cell, 0), self._cells - 1)


class _Peak:
    """The greatest of the values that have been offered, and among equals the one with the lowest place."""

    def __init__(self, dtype: str) -> None:
        self.value, self.place = ir.variable(0, dtype), ir.variable(0)
        self._key = ir.variable(0, f"uint{bits_of(dtype)}")

    def offer(self, value: Expr, place: Expr) -> None:
        key = ir.let(ascending_key(value))
        with ir.when(precedes(self._key.value, place, key, self.place.value)):
            self._key.value, self.value.value, self.place.value = key, value, place


def _search_column(
    heatmaps: te.Tensor, which: tuple[Expr, Expr], across: _Axis, down: _Axis, x: Expr, peak: _Peak
) -> None:
    """Four rows of the heatmap are held, interpolated at x, for as long as the pixels lie between the same ones."""
    left, column_weights = across.taps(x)
    columns = [ir.let(across.inside(left + k)) for k in range(4)]
    held, held_top = ir.local("held", 4, across.dtype), ir.variable(-3)
    for y in ir.loop(down.pixels):
        top, row_weights = down.taps(y)
        with ir.when(top != held_top.value):
            held_top.value = top
            for k in ir.unroll(4):
                row = ir.let(down.inside(top + k))
                held[k] = _dot([cast(heatmaps[*which, row, c], across.dtype) for c in columns], column_weights)
        peak.offer(ir.let(_dot([held[k] for k in range(4)], row_weights)), y * across.pixels + x)


def _dot(values: list[Expr], weights: list[Expr]) -> Expr:
    first, *others = (value * weight for value, weight in zip(values, weights, strict=True))
    return sum(others, first)
