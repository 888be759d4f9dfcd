"""Histograms of oriented gradients: descriptors, their scores under a linear SVM, and the hits in a pyramid.

Windows overlap, so each operator first computes every block once. A descriptor is then a gather from those, and the
scores are a convolution over them.
"""

import functools
import inspect
from typing import Any

import attrs
from tvm import te, tirx
from tvm.tirx.op import fma

from tvm_vision.language import ir
from tvm_vision.language.definition import Definition, Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import STORED, Expr, as_int64, cast, select
from tvm_vision.language.table_checks import CheckTables
from tvm_vision.tables import HOG_MARGIN, Grid, Level

from ..images.pyramid import Pyramid
from ..sliding_window.grids import Grids
from ..sliding_window.hit_groups import WORD, GroupHits
from .blocks import Blocks
from .geometry import Geometry


@attrs.frozen(eq=False)
class _Windows(Request[te.Tensor]):
    """A computation for each sliding window of a batch. `blocks` is the result of the request `source`."""

    source: Blocks
    blocks: te.Tensor

    @property
    def geometry(self) -> Geometry:
        return self.source.geometry

    @property
    def grid(self) -> tuple[Expr, Expr, Expr]:
        """The number of images, and of rows and columns of windows in each."""
        batch, height, width, _ = self.source.image.shape
        margins = 2 * self.source.margin
        return batch, self.geometry.y.windows_in(height - margins), self.geometry.x.windows_in(width - margins)

    def block_value(self, b: Expr, row: Expr, column: Expr, i: Expr, j: Expr, k: Expr) -> Expr:
        """Value `k` of the block in column `i` and row `j` of a window."""
        x, y = self.geometry.x, self.geometry.y
        return self.blocks[self.source.index(b, y.block_index(row, j), x.block_index(column, i), k)]


@attrs.frozen(eq=False)
class Descriptors(_Windows):
    """float32 [B, windows, D]"""

    order: str

    @property
    def shape(self) -> tuple[Expr, Expr, int]:
        batch, rows, columns = self.grid
        return batch, rows * columns, self.geometry.descriptor_length

    def value(self, b: Expr, row: Expr, column: Expr, block: Expr, k: Expr) -> Expr:
        """Value `k` of a window's block, which is numbered as in the descriptor."""
        x, y = self.geometry.x, self.geometry.y
        i, j = (
            (block // y.blocks, block % y.blocks) if self.order == "columns" else (block % x.blocks, block // x.blocks)
        )
        return self.block_value(b, row, column, i, j, k)

    def compute(self, schedule: Schedule) -> te.Tensor:
        columns = self.grid[2]
        length = self.geometry.block_length

        def element(b: Expr, window: Expr, d: Expr) -> Expr:
            return self.value(b, window // columns, window % columns, d // length, d % length)

        return te.compute(self.shape, element, "descriptors", STORED)


@attrs.frozen(eq=False)
class Scores(_Windows):
    """float32 [B, rows, columns]: the bias, plus each value of the window times its weight. The blocks are planar."""

    svm: te.Tensor

    @property
    def bias(self) -> Expr:
        return cast(self.svm[self.geometry.descriptor_length], "float32")

    def weight(self, i: Expr, j: Expr, k: Expr) -> Expr:
        """The SVM's weight for value `k` of the block in column `i` and row `j`."""
        return cast(self.svm[(i * self.geometry.y.blocks + j) * self.geometry.block_length + k], "float32")

    def add_product(self, total: Expr, weight: Expr, *at: Expr) -> Expr:
        """One step of the dot product: `total + weight * block_value(*at)`, where the caller has loaded the weight."""
        return fma(self.block_value(*at), weight, total)

    def compute(self, schedule: Schedule) -> te.Tensor:
        x, y = self.geometry.x, self.geometry.y
        length = self.geometry.block_length
        i, j, k = (te.reduce_axis((0, n), name) for n, name in ((x.blocks, "i"), (y.blocks, "j"), (length, "k")))

        def over_blocks(b: Expr, row: Expr, column: Expr, value: Expr) -> Expr:
            return te.sum(self.weight(i, j, value) * self.block_value(b, row, column, i, j, value), [i, j])

        # Two short sums have a smaller rounding error than one long one.
        parts = te.compute((*self.grid, length), over_blocks, "partial_scores")
        totals = te.compute(self.grid, lambda *window: te.sum(parts[*window, k], k), "dot_products")
        return te.compute(self.grid, lambda *window: totals[window] + self.bias, "scores", STORED)


def _padding(level: Level) -> tuple[Expr, Expr]:
    return level.x - level.left - HOG_MARGIN, level.y - level.top - HOG_MARGIN


def _with_geometry(definition: Definition) -> Definition:
    """Turns a definition's `geometry` parameter into one structural option for each field."""

    @functools.wraps(definition)
    def wrapper(inputs: Inputs, schedule: Schedule, **options: Any) -> Results:
        geometry = Geometry(**{name: options.pop(name) for name in Geometry._fields if name in options})
        return definition(inputs, schedule, geometry, **options)

    own = [p for p in inspect.signature(definition).parameters.values() if p.name != "geometry"]
    fields = [p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(Geometry).parameters.values()]
    wrapper.__signature__ = inspect.Signature([*own, *fields])  # type: ignore[attr-defined]
    return wrapper


def _blocks_of_batch(inputs: Inputs, geometry: Geometry, channels: int, planar: bool) -> Blocks:
    image = inputs.tensor("image", ["batch", "height", "width", channels], "uint8")
    threshold = inputs.scalar("l2hys_threshold", "float32", least=0)
    return Blocks(image, geometry, threshold, planar, 0, lambda _, x: x >= image.shape[2] // 4 * 4)


def _blocks_of_atlas(pyramid: Pyramid, atlases: te.Tensor, geometry: Geometry, l2hys_threshold: Expr) -> Blocks:
    stride_x, stride_y = geometry.win_stride
    number = te.reduce_axis((0, pyramid.levels.shape[0]), "level")

    def tail_start(row: Expr, column: Expr) -> Expr:
        level = pyramid.level(number)
        x, y = column * stride_x, row * stride_y
        is_inside = tirx.all(x >= level.left, x < level.right, y >= level.top, y < level.bottom)
        return te.max(select(is_inside, level.left + (level.width + 2 * _padding(level)[0]) // 4 * 4, 0), number)

    # Each level's region begins at a multiple of the stride. This stage is computed only if it is read.
    rows, columns = pyramid.height // stride_y, pyramid.width // stride_x
    starts = te.compute((rows, columns), tail_start, "tail_starts")

    def is_in_tail(y: Expr, x: Expr) -> Expr:
        return x >= starts[tirx.min(y // stride_y, rows - 1), tirx.min(tirx.max(x, 0) // stride_x, columns - 1)]

    return Blocks(atlases, geometry, l2hys_threshold, True, HOG_MARGIN, is_in_tail)


def _require_windows_in_atlas(inputs: Inputs, geometry: Geometry, pyramid: Pyramid, grids: Grids) -> None:
    """Requires that each grid addresses the scores of its own level's region."""
    stride_x, stride_y = geometry.win_stride
    is_aligned = tirx.all(pyramid.width % stride_x == 0, pyramid.height % stride_y == 0)
    message = f"atlas_width, atlas_height: expected multiples of win_stride {stride_x} x {stride_y}, got {{}} x {{}}"
    inputs.require(is_aligned, message, pyramid.width, pyramid.height)
    columns = geometry.x.windows_in(pyramid.width - 2 * HOG_MARGIN)
    rows = geometry.y.windows_in(pyramid.height - 2 * HOG_MARGIN)

    def holds(number: Expr) -> Expr:
        level = Level(*as_int64(pyramid.level(number)))
        grid = grids.unchecked(number)
        column, row = level.left // stride_x, level.top // stride_y
        fits = tirx.all(column + grid.columns <= columns, row + grid.rows <= rows)
        return tirx.all(fits, grid.start == row * columns + column, grid.step_x == stride_x, grid.step_y == stride_y)

    inputs.require_rows(grids.count, holds, "grids: row {} does not match its level, the atlas or win_stride")
    grids.require_planned_for(inputs, pyramid, geometry.win_size)


def _scores(inputs: Inputs, schedule: Schedule, blocks: Blocks, svm_dtype: str) -> te.Tensor:
    svm = inputs.tensor("svm", [blocks.geometry.descriptor_length + 1], svm_dtype, "constant")
    return schedule(Scores(blocks, schedule(blocks), svm))


@register
@_with_geometry
def hog(
    inputs: Inputs, schedule: Schedule, geometry: Geometry, *, channels: int = 1, order: str = "columns"
) -> Results:
    blocks = _blocks_of_batch(inputs, geometry, channels, planar=False)
    return {"descriptors": schedule(Descriptors(blocks, schedule(blocks), order))}


@register
@_with_geometry
def hog_scores(
    inputs: Inputs, schedule: Schedule, geometry: Geometry, *, channels: int = 1, svm_dtype: str = "float32"
) -> Results:
    return {"scores": _scores(inputs, schedule, _blocks_of_batch(inputs, geometry, channels, planar=True), svm_dtype)}


@register
@_with_geometry
def hog_detect_batch(
    inputs: Inputs, schedule: Schedule, geometry: Geometry, *, channels: int = 1, svm_dtype: str = "float32"
) -> Results:
    frames = inputs.tensor("frames", ["batch", "height", "width", channels], "uint8")
    batch, height, width, _ = frames.shape
    pyramid = Pyramid.declare(inputs, frames, min(channels, 3), packed=channels > 1)
    grids = Grids.declare(inputs, "float64")
    _require_windows_in_atlas(inputs, geometry, pyramid, grids)
    is_valid, (levels, table) = schedule(CheckTables(inputs.row_requirements, [pyramid.levels, grids.table]))
    pyramid = attrs.evolve(pyramid, levels=levels)
    grids = attrs.evolve(grids, table=table)
    blocks = _blocks_of_atlas(
        pyramid, schedule(pyramid), geometry, inputs.scalar("l2hys_threshold", "float32", least=0)
    )
    scores = _scores(inputs, schedule, blocks, svm_dtype)
    threshold = inputs.scalar("hit_threshold", "float32")

    def score(b: Expr, grid: Grid, row: Expr, column: Expr) -> Expr:
        return scores[b, row, grid.start + column]

    def word(b: Expr, grid: Grid, row: Expr, k: Expr) -> Expr:
        bits = ir.variable(0, "uint32")
        for i in ir.loop(WORD):
            column = k * WORD + i
            is_hit = tirx.all(
                column < grid.columns, score(b, grid, row, tirx.min(column, grid.columns - 1)) >= threshold
            )
            bits.value |= cast(is_hit, "uint32") << cast(i, "uint32")
        return bits.value

    limits = inputs.count("group_threshold"), scores.shape[1] * scores.shape[2], inputs.count("max_output")
    return schedule(GroupHits(batch, width, height, grids, word, score, *limits, is_valid))
