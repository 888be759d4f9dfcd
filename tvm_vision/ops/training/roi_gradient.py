"""RoIAlign's backward pass. Each cell sums its terms in the order of the boxes, so every run gives the same bytes."""

import functools
import math
from collections.abc import Sequence

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, select, unravel

from ..rcnn.roi_align import BoxSource, Level, Pyramid, Strides, declare_boxes
from ..rcnn.roi_bins import Bins
from .cell_weights import COLUMNS, ROWS, CellWeights, PlacedBox


@attrs.frozen(eq=False)
class RoiGradient(Request[list[te.Tensor]]):
    """The gradient of each level's features, in the type of `gradient`."""

    gradient: te.Tensor
    """That of the pooled boxes, [K, C, height, width]."""
    pyramid: Pyramid
    """Its features only give the levels' shapes, and are never read."""
    boxes: BoxSource
    sampling_ratio: Expr
    is_aligned: Expr
    layout: str

    @property
    def batch(self) -> Expr:
        return self.pyramid.levels[0].features.shape[0]

    @property
    def sizes(self) -> list[tuple[Expr, Expr]]:
        """Each level's height and width."""
        return [tuple(level.features.shape[2:]) for level in self.pyramid.levels]

    @property
    def longest(self) -> tuple[Expr, Expr]:
        """The largest height and the largest width."""
        height, width = (functools.reduce(tirx.max, sides) for sides in zip(*self.sizes, strict=True))
        return height, width

    @property
    def compute_dtype(self) -> str:
        return compute_type(dtype_of(self.gradient))

    def feature_map(self, image: Expr, level: Expr) -> Expr:
        return image * len(self.sizes) + level

    def in_layout(self, image: Expr, channel: Expr, y: Expr, x: Expr) -> tuple[Expr, ...]:
        """The index or the shape of a result."""
        return (image, channel, y, x) if self.layout == "NCHW" else (image, y, x, channel)

    def bin_gradient(self, offset: Expr) -> Expr:
        """An element of `gradient`, by its position in row-major order."""
        return cast(self.gradient[0, 0, 0, offset], self.compute_dtype)

    def declare_results(self, program: ir.Program) -> list[ir.Array]:
        shapes = [self.in_layout(*level.features.shape) for level in self.pyramid.levels]
        return [program.array(f"gradient{i}", shape, dtype_of(self.gradient)) for i, shape in enumerate(shapes)]

    def cell_weights(self, program: ir.Program, schedule: Schedule) -> CellWeights:
        count, _, height, width = self.gradient.shape
        return CellWeights(program, schedule, self._place, count, (height, width), self.longest, self.compute_dtype)

    def _place(self, k: Expr) -> PlacedBox:
        image, box = self.boxes.read(k, self.batch, self.compute_dtype)
        level = self.pyramid.level_of(box)
        scale, *lengths = ir.choose(level, [(own.scale, *own.features.shape[2:]) for own in self.pyramid.levels])
        axes = zip((box.y1, box.x1), (box.y2, box.x2), self.gradient.shape[2:], lengths, strict=True)
        rows, columns = (
            Bins.across(low * scale, high * scale, count, length, self.sampling_ratio, self.is_aligned)
            for low, high, count, length in axes
        )
        is_pooled = tirx.all(tirx.min(image, level) >= 0, rows.samples > 0, columns.samples > 0)
        return PlacedBox(ir.let(select(is_pooled, self.feature_map(image, level), -1)), rows, columns)

    def compute(self, schedule: Schedule) -> list[te.Tensor]:
        count, channels, height, width = self.gradient.shape
        with ir.Program("roi_align_backward") as program:
            results = self.declare_results(program)
            weights = self.cell_weights(program, schedule)
            for level, result in enumerate(results):
                shape = self.batch, channels, *self.sizes[level]
                for task in schedule.each(math.prod(shape)):
                    image, c, y, x = map(ir.let, unravel(task, shape))
                    total = ir.variable(0, self.compute_dtype)
                    for k in ir.loop(count):
                        with ir.when(weights.feature_maps[k] == self.feature_map(image, level)):
                            readers = weights.readers(k, ROWS, y), weights.readers(k, COLUMNS, x)
                            for position, weight in weights.terms(k, *readers):
                                total.value += weight * self.bin_gradient(
                                    (k * channels + c) * height * width + position
                                )
                    result[self.in_layout(image, c, y, x)] = total.value
        return [result.tensor for result in results]


@register
def roi_align_backward(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    box_dtype: str = "float32",
    lists: int = 0,
    padded: bool = False,
    levels: int = 4,
    layout: str = "NCHW",
) -> Results:
    """The boxes and the levels are those of `multiscale_roi_align`, with sizes in place of the features."""
    gradient = inputs.tensor("gradient", ["rois", "channels", "output_height", "output_width"], dtype)
    count, channels, height, width = gradient.shape
    inputs.require(tirx.min(height, width) > 0, "gradient: expected at least one bin, got {} x {}", height, width)
    batch = inputs.count("batch_size")
    boxes = declare_boxes(inputs, batch, box_dtype, lists, padded)
    inputs.require(count == boxes.count, "gradient: expected a row for each of {} boxes, got {}", boxes.count, count)
    if padded and not lists:
        images = boxes.arrays[0].shape[0]
        inputs.require(images == batch, "boxes: expected those of {} images, got {}", batch, images)
    heights, widths = ([inputs.count(f"{name}{i}", least=1) for i in range(levels)] for name in ("heights", "widths"))
    shapes = [(batch, channels, *size) for size in zip(heights, widths, strict=True)]
    pyramid = _declare_pyramid(inputs, shapes, dtype)
    ratio = inputs.scalar("sampling_ratio", "int32", -1024, 1024)
    is_aligned = inputs.scalar("aligned", "int32") != 0
    results = schedule(RoiGradient(gradient, pyramid, boxes, ratio, is_aligned, layout))
    return {f"gradient{i}": result for i, result in enumerate(results)}


def _declare_pyramid(inputs: Inputs, shapes: Sequence[Sequence[Expr]], dtype: str) -> Pyramid:
    scales = [inputs.scalar(f"scale{i}", compute_type(dtype)) for i in range(len(shapes))]
    unread = Strides(0, 0, 0, 0)
    levels = [Level(te.placeholder(shape, dtype), unread, scale) for shape, scale in zip(shapes, scales, strict=True)]
    return Pyramid(levels, inputs.scalar("second_area", compute_type(dtype)), inputs.count("last_level"))
