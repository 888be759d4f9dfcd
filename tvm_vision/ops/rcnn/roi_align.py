"""RoIAlign: each box is pooled to a fixed grid of bins, from one feature map or from the FPN level for its size."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, bits_of, cast, compute_type, dtype_of, select, unravel

from ..boxes.boxes import Box
from ..images.placement import Pair
from .roi_bins import Bins


class Strides(NamedTuple):
    image: Expr
    channel: Expr
    row: Expr
    column: Expr


class Level(NamedTuple):
    features: te.Tensor
    """[B, C, H, W]."""
    strides: Strides
    scale: Expr
    """torchvision's `spatial_scale`: feature cells per image pixel."""


class Pyramid(NamedTuple):
    levels: Sequence[Level]
    second_area: Expr = 0
    """The minimum area of a box on the second level. Each further level's is four times as large."""
    last: Expr = 0
    """The index of the highest level in use."""

    def level_of(self, box: Box) -> Expr:
        """The level of a box. With several levels, a box whose area is negative or NaN gets -1."""
        if len(self.levels) == 1:
            return 0
        area = ir.let((box.x2 - box.x1) * (box.y2 - box.y1))
        passed = sum(cast(area >= self.second_area * 4**i, "int32") for i in range(len(self.levels) - 1))
        return ir.let(select(area >= 0, tirx.min(passed, self.last), -1))


class BoxSource(NamedTuple):
    arrays: Sequence[te.Tensor]
    """One [K, 5] whose first column is the image, or one [B, K, 4], or a [K, 4] for each image."""
    count: Expr
    """The total number of boxes."""

    def read(self, k: Expr, batch: Expr, dtype: str) -> tuple[Expr, Box]:
        """Loads box k: the index of its image, or -1 if that is outside the batch, and its corners."""
        first = self.arrays[0]
        if first.ndim == 3:
            image, row = map(ir.let, unravel(k, first.shape[:2]))
            return image, Box(*(ir.let(cast(corner, dtype)) for corner in Box.at(first, image, row)))
        if first.shape[1] == 5:
            index, *corners = (ir.let(cast(first[k, column], dtype)) for column in range(5))
            index = ir.let(select(tirx.all(index > -1, index < cast(batch, dtype)), index, -1))
            return ir.let(tirx.min(cast(index, "int32"), batch - 1)), Box(*corners)
        owner = ir.variable(-1)
        rest = ir.variable(k)
        found = [ir.variable(0, dtype) for _ in Box._fields]
        for number, boxes in enumerate(self.arrays):
            with ir.when(owner.value < 0):
                with ir.when(rest.value < boxes.shape[0]):
                    owner.value = number
                    for variable, corner in zip(found, Box.at(boxes, rest.value), strict=True):
                        variable.value = corner
                rest.value -= boxes.shape[0]
        return owner.value, Box(*(variable.value for variable in found))


class Roi(NamedTuple):
    """One box on its feature map, as a program reads it."""

    rows: Bins
    columns: Bins
    strides: Strides
    address: Expr
    """The address of its image's features."""


@attrs.frozen(eq=False)
class PoolRois(Request[te.Tensor]):
    """[K, C, height, width], in the type of the features. A target may add up a bin's terms in any fixed order."""

    pyramid: Pyramid
    boxes: BoxSource
    size: Pair
    sampling_ratio: Expr
    is_aligned: Expr

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.boxes.count, self.pyramid.levels[0].features.shape[1], self.size.height, self.size.width

    @property
    def dtype(self) -> str:
        return dtype_of(self.pyramid.levels[0].features)

    def roi(self, k: Expr) -> Roi:
        """Loads box k, and places it on its level."""
        levels = self.pyramid.levels
        image, box = self.boxes.read(k, levels[0].features.shape[0], compute_type(self.dtype))
        number = self.pyramid.level_of(box)
        choices = [(ir.address(x[0, 0, 0, 0]), scale, *x.shape[2:], *strides) for x, strides, scale in levels]
        address, scale, height, width, *strides = ir.choose(number, choices)

        def bins(low: Expr, high: Expr, count: Expr, length: Expr) -> Bins:
            found = Bins.across(low * scale, high * scale, count, length, self.sampling_ratio, self.is_aligned)
            return found._replace(samples=ir.let(select(tirx.min(image, number) >= 0, found.samples, 0)))

        rows, columns = bins(box.y1, box.y2, self.size.height, height), bins(box.x1, box.x2, self.size.width, width)
        return Roi(rows, columns, Strides(*strides), self.advance(address, tirx.max(image, 0) * strides[0]))

    def cells(self, address: Expr, offset: Expr) -> ir.Array:
        """A view of the features from an offset on. Pass loads to `widened`, since TVM has no bfloat16 pointers."""
        dtype = "uint16" if self.dtype == "bfloat16" else self.dtype
        return ir.at_address("cells", self.advance(address, offset), dtype)

    def widened(self, cell: Expr) -> Expr:
        if self.dtype == "bfloat16":
            return tirx.reinterpret("float32", cast(cell, "uint32") << 16)
        return cast(cell, compute_type(self.dtype))

    def advance(self, address: Expr, elements: Expr) -> Expr:
        return ir.let(address + cast(ir.let(elements), "uint64") * (bits_of(self.dtype) // 8))

    def compute(self, schedule: Schedule) -> te.Tensor:
        count, channels, height, width = self.shape
        compute_dtype = compute_type(self.dtype)
        with ir.Program("roi_align") as program:
            pooled = program.array("pooled", self.shape, self.dtype)
            for task in schedule.each(count * height * width):
                k, i, j = map(ir.let, unravel(task, (count, height, width)))
                roi = self.roi(k)
                down, across = roi.rows.on_map(i), roi.columns.on_map(j)
                samples = ir.let(
                    tirx.max(cast(roi.rows.samples, compute_dtype) * cast(roi.columns.samples, compute_dtype), 1)
                )
                for c in ir.loop(channels):
                    plane = self.cells(roi.address, c * roi.strides.channel)
                    total = ir.variable(0, compute_dtype)

                    def cell(y: Expr, x: Expr) -> Expr:
                        return self.widened(plane[y * roi.strides.row + x * roi.strides.column])

                    for y in ir.loop(*down):
                        for x in ir.loop(*across):
                            row, column = roi.rows.tap(i, y), roi.columns.tap(j, x)
                            total.value += row.blend(lambda y: column.blend(lambda x: cell(y, x)))
                    pooled[k, c, i, j] = total.value / samples
        return pooled.tensor


def declare_features(
    inputs: Inputs, name: str, dtype: str, suffix: str = "", label: str = ""
) -> tuple[te.Tensor, Strides]:
    shape = ["batch", "channels", f"height{suffix}", f"width{suffix}"]
    features = inputs.tensor(name + suffix, shape, dtype, "strided", label=label)
    *_, height, width = features.shape
    message = f"{label or name}: expected at least one cell, got {{}} x {{}}"
    inputs.require(tirx.min(width, height) > 0, message, width, height)
    return features, Strides(*inputs.strides[name + suffix])


def declare_boxes(inputs: Inputs, batch: Expr, dtype: str, lists: int, padded: bool) -> BoxSource:
    if not lists:
        boxes = inputs.tensor("boxes", ["batch", "k", 4] if padded else ["k", 5], dtype, "strided")
        return BoxSource([boxes], boxes.shape[0] * boxes.shape[1] if padded else boxes.shape[0])
    arrays = [inputs.tensor(f"boxes{i}", [f"k{i}", 4], dtype, "strided", label=f"boxes[{i}]") for i in range(lists)]
    used = inputs.count("lists_used", at_most=lists)
    inputs.require(used <= batch, "boxes: expected a list for at most {} images, got {}", batch, used)
    return BoxSource(arrays, sum(select(used > i, boxes.shape[0], 0) for i, boxes in enumerate(arrays)))


def pool_rois(inputs: Inputs, schedule: Schedule, pyramid: Pyramid, boxes: BoxSource) -> Results:
    height, width = inputs.count("output_height", least=1), inputs.count("output_width", least=1)
    ratio = inputs.scalar("sampling_ratio", "int32", -1024, 1024)
    aligned = inputs.scalar("aligned", "int32")
    return {"pooled": schedule(PoolRois(pyramid, boxes, Pair(width, height), ratio, aligned != 0))}


@register
def roi_align(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    box_dtype: str = "float32",
    lists: int = 0,
    padded: bool = False,
) -> Results:
    """Boxes are [K, 5], or [B, K, 4] if `padded`, or `lists` arrays [K, 4], of which `lists_used` are read."""
    features, strides = declare_features(inputs, "input", dtype)
    boxes = declare_boxes(inputs, features.shape[0], box_dtype, lists, padded)
    level = Level(features, strides, inputs.scalar("spatial_scale", compute_type(dtype)))
    return pool_rois(inputs, schedule, Pyramid([level]), boxes)


@register
def multiscale_roi_align(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    box_dtype: str = "float32",
    lists: int = 0,
    padded: bool = False,
    levels: int = 4,
) -> Results:
    """Boxes are as in `roi_align`. `second_area` and `last_level` are those of a `Pyramid`."""
    maps = [declare_features(inputs, "features", dtype, str(i), f"features[{i}]") for i in range(levels)]
    boxes = declare_boxes(inputs, maps[0][0].shape[0], box_dtype, lists, padded)
    compute_dtype = compute_type(dtype)
    scaled = [Level(*features, inputs.scalar(f"scale{i}", compute_dtype)) for i, features in enumerate(maps)]
    pyramid = Pyramid(scaled, inputs.scalar("second_area", compute_dtype), inputs.count("last_level"))
    return pool_rois(inputs, schedule, pyramid, boxes)
