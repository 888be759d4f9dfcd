"""Which windows of an image pass a cascade, with OpenCV's arithmetic."""

import math
from collections.abc import Sequence

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, as_int64, cast, pick, select
from tvm_vision.language.table_checks import CheckTables
from tvm_vision.tables import TILE, Tile

from .trees import CODE_WORDS, RECTANGLES, HaarNodes, LbpNodes, Node, Nodes, Windows, area_sum

MAX_STEP = 2
_MIN_SIDE = 3
"""Variance normalization leaves out a window's outermost pixels."""


@attrs.frozen(eq=False)
class Stages:
    """A cascade's window size and tables."""

    width: Expr
    height: Expr
    starts: te.Tensor
    """[stages + 1]: the index of each stage's first tree."""
    thresholds: te.Tensor
    any_order: te.Tensor
    """[stages]: 1 where the float64 sum of the leaves is exact in any order. Other stages add them in tree order."""
    nodes: Nodes

    @classmethod
    def declare(cls, inputs: Inputs, tilted: bool, lbp: bool) -> "Stages":
        """Declares the window and the tables of a `PackedCascade` as the operator's next arguments."""
        if tilted and lbp:
            raise ValueError("expected at most one of tilted and lbp: only Haar features can be tilted")

        def table(name: str, dtype: str, *shape: str | int) -> te.Tensor:
            return inputs.tensor(name, shape, dtype, "constant")

        def branches() -> tuple[te.Tensor, te.Tensor]:
            return table("children", "int32", 2, "nodes"), table("leaves", "float32", 2, "nodes")

        window = declare_window(inputs)
        starts = table("stage_starts", "int32", "stage_bounds")
        thresholds = table("stage_thresholds", "float32", "stages")
        any_order = table("any_order", "int32", "stages")
        rectangles = table("rectangles", "int32", 1 if lbp else RECTANGLES, "nodes")
        nodes: Nodes
        if lbp:
            codes = table("codes", "int32", "nodes", CODE_WORDS)
            nodes = LbpNodes(rectangles, *branches(), codes)
        else:
            weights = table("weights", "float32", RECTANGLES, "nodes")
            is_tilted = table("is_tilted", "int32", "nodes")
            node_thresholds = table("thresholds", "float32", "nodes")
            nodes = HaarNodes(rectangles, *branches(), weights, is_tilted, node_thresholds, tilted)
        stages = cls(*window, starts, thresholds, any_order, nodes)
        stages._require_valid_tables(inputs)
        return stages

    @property
    def count(self) -> Expr:
        return self.thresholds.shape[0]

    def passes(self, stage: Expr, total: Expr) -> Expr:
        return total >= cast(self.thresholds[stage], "float64")

    def require_window_within(self, inputs: Inputs, tile_count: Expr, width: Expr, height: Expr) -> None:
        """Requires that an image with any tiles holds a window, for `tile_or_default` to fall back on."""
        fits = tirx.any(tile_count == 0, tirx.all(self.width <= width, self.height <= height))
        message = "tile_count: expected 0, since a window of {} x {} does not fit {} x {} pixels"
        inputs.require(fits, message, self.width, self.height, width, height)

    def are_within(self, step: Expr, columns: Expr, rows: Expr, width: Expr, height: Expr) -> Expr:
        """Whether a grid of windows, `step` pixels apart, fits `width` x `height` pixels."""
        fits_across = (columns - 1) * step + self.width <= width
        fits_down = (rows - 1) * step + self.height <= height
        return tirx.all(step >= 1, step <= MAX_STEP, fits_across, fits_down)

    def _require_valid_tables(self, inputs: Inputs) -> None:
        nodes = self.nodes
        bounds = self.starts.shape[0]
        inputs.require(self.count > 0, "stage_thresholds: expected at least one stage, got {}", self.count)
        inputs.require(bounds == self.count + 1, "stage_starts: expected {} values, got {}", self.count + 1, bounds)

        def has_trees(stage: Expr) -> Expr:
            start, stop = self.starts[stage], self.starts[stage + 1]
            return tirx.all(start >= 0, start < stop, stop <= nodes.count)

        inputs.require_rows(self.count, has_trees, "stage_starts: stage {} is not a range of the nodes")
        inputs.require_rows(nodes.count, nodes.has_later_children, "children: those of node {} are not later nodes")
        message = "rectangles: node {} reaches outside the window, or is tilted in a module without that option"
        inputs.require_rows(nodes.count, lambda node: nodes.is_inside(node, self.width, self.height), message)


@attrs.frozen(eq=False)
class CascadeHits(Request[te.Tensor]):
    """int32 [tiles, TILE]: for each row of each tile, a bit mask of the windows that are hits.

    A window is a hit if it has enough contrast (see `norm_factor`), passes every stage, and is not skipped. As in
    OpenCV, the scan of a row skips the window after one that fails stage 0. A low-contrast or skipped window does not
    count as failing.

    The integral images are [rows, columns], or a batch of those. The result then has each image's tiles in turn.
    """

    sums: te.Tensor
    squares: te.Tensor | None
    """None for LBP cascades, which have no variance normalization."""
    tilted_sums: te.Tensor | None
    tiles: te.Tensor
    stages: Stages

    @property
    def shape(self) -> tuple[Expr, int]:
        return math.prod(self.sums.shape[:-2], start=self.tiles.shape[0]), TILE

    @property
    def pitch(self) -> Expr:
        return self.sums.shape[-1]

    def tile(self, number: Expr) -> Tile:
        """The integral images of a batch are addressed as one, stacked vertically."""
        if len(self.sums.shape) == 2:
            return _tile_at(self.tiles, number)
        each = self.tiles.shape[0]
        tile = _tile_at(self.tiles, number % each)
        return tile._replace(y=tile.y + number // each * self.sums.shape[1])

    def origin(self, tile: Tile, column: Expr, row: Expr) -> Expr:
        """The flat index of a window's top left corner."""
        return (tile.y + row * tile.step) * self.pitch + tile.x + column * tile.step

    def node(self, number: Expr) -> Node:
        """A node with offsets for `entry`. Offsets into the tilted table are bitwise inverted, and so negative."""
        nodes = self.stages.nodes
        return nodes.node(number, nodes.cells(number, lambda tilted, x, y: (y * self.pitch + x) ^ -tilted))

    def entry(self, origin: Expr, cell: Expr) -> Expr:
        upright = entry_at(self.sums, origin + cell)
        if self.tilted_sums is None:
            return upright
        return tirx.if_then_else(cell < 0, entry_at(self.tilted_sums, origin - 1 - cell), upright)

    def norm_factor(self, origin: Expr, let: Let) -> Expr:
        if self.squares is None:
            return cast(1, "float32")
        width, height = self.stages.width, self.stages.height
        cells = [origin + corner for corner in inner_corners(width, height, self.pitch)]
        sums, squares = ([entry_at(table, cell) for cell in cells] for table in (self.sums, self.squares))
        return norm_factor((width - 2) * (height - 2), sums, squares, let)

    @staticmethod
    def is_visited(failures: Expr) -> Expr:
        """Whether the scan visits a window, given how many consecutive windows just before it would fail stage 0.

        A failure skips the next window, so the first of them skips the second, the third skips the fourth, and so on.
        This window is skipped if their number is odd.
        """
        return failures % 2 == 0

    def compute(self, schedule: Schedule) -> te.Tensor:
        with ir.Program("cascade") as program:
            hits = program.array("hits", self.shape, "int32")
            for row in schedule.each(TILE):
                failures = ir.variable(0)
                for number in ir.loop(self.shape[0]):
                    tile = Tile(*map(ir.let, self.tile(number)))
                    bits = ir.variable(0, "uint32")
                    failures.value *= tile.continues
                    for column in ir.loop(select(row < tile.rows, tile.columns, 0)):
                        origin = ir.let(self.origin(tile, column, row))
                        factor = ir.let(self.norm_factor(origin, ir.let))
                        passed = self._stages_passed(origin, factor)
                        has_contrast = factor > 0
                        with ir.when(has_contrast, self.is_visited(failures.value), passed == self.stages.count):
                            bits.value |= cast(1, "uint32") << cast(column, "uint32")
                        failures.value = select(tirx.all(has_contrast, passed == 0), failures.value + 1, 0)
                    hits[number, row] = bits.value
        return hits.tensor

    def _stages_passed(self, origin: Expr, factor: Expr) -> Expr:
        """How many stages come before the first that a window fails."""
        stages = self.stages
        passed = ir.variable(0)
        tried = ir.variable(0)
        window = Windows(1, lambda: iter([0]), lambda _, cell: self.entry(origin, cell), lambda _: factor)
        with ir.repeat(tried.value < stages.count, passed.value == tried.value):
            totals = ir.local("totals", 1, "float64")
            totals[0] = 0
            for tree in ir.loop(stages.starts[tried.value], stages.starts[tried.value + 1]):
                stages.nodes.add_leaves(tree, self.node, window, totals)
            passed.value += cast(stages.passes(tried.value, totals[0]), "int32")
            tried.value += 1
        return passed.value


def declare_window(inputs: Inputs) -> tuple[Expr, Expr]:
    return inputs.count("window_width", least=_MIN_SIDE), inputs.count("window_height", least=_MIN_SIDE)


def tile_or_default(tile: Tile, is_valid: Expr) -> Tile:
    """Without valid tables, a tile of just the first window. The kernels cannot take an empty one."""
    first_window = Tile(x=0, y=0, step=1, columns=1, rows=1, continues=0)
    return Tile(*(select(is_valid, field, default) for field, default in zip(tile, first_window, strict=True)))


def entry_at(table: te.Tensor, cell: Expr) -> Expr:
    """An element of an integral image, by its flat index."""
    return table[*[0] * (len(table.shape) - 1), cell]


def inner_corners(width: Expr, height: Expr, pitch: Expr) -> list[Expr]:
    """The offsets of the four corners of a window without its outermost pixels, which OpenCV normalizes by."""
    return [y * pitch + x for y in (1, height - 1) for x in (1, width - 1)]


def norm_factor(area: Expr, sums: Sequence[Expr], squares: Sequence[Expr], let: Let = lambda value: value) -> Expr:
    """The variance normalization factor: float32 1 / (area x standard deviation), or 0 if the deviation is <= 10."""
    area = cast(area, "float64")
    total = let(cast(cast(area_sum(sums), "int32"), "float64"))
    variance = let(area * cast(area_sum(squares), "float64") - total * total)
    factor = let(cast(1 / tirx.sqrt(tirx.max(variance, 1)), "float32"))
    return select(area * cast(factor, "float64") < cast(0.1, "float64"), factor, 0)


@register
def cascade_hits(inputs: Inputs, schedule: Schedule, *, tilted: bool = False, lbp: bool = False) -> Results:
    def table(name: str) -> te.Tensor:
        return inputs.tensor(name, ["rows", "columns"], "int32")

    tables = table("sums"), None if lbp else table("squares"), table("tilted_sums") if tilted else None
    tiles = inputs.tensor("tiles", ["tile_count", len(Tile._fields)], "int32")
    stages = Stages.declare(inputs, tilted, lbp)
    _require_tiles_within(inputs, tiles, stages, tables[0])
    is_valid, (starts,) = schedule(CheckTables(inputs.row_requirements, [stages.starts]))

    def checked_field(number: Expr, field: Expr) -> Expr:
        return pick(field, tile_or_default(_tile_at(tiles, number), is_valid))

    checked_tiles = te.compute(tiles.shape, checked_field, "checked_tiles")
    return {"hits": schedule(CascadeHits(*tables, checked_tiles, attrs.evolve(stages, starts=starts)))}


def _require_tiles_within(inputs: Inputs, tiles: te.Tensor, stages: Stages, sums: te.Tensor) -> None:
    height, width = (size - 1 for size in sums.shape)
    stages.require_window_within(inputs, tiles.shape[0], width, height)

    def holds(number: Expr) -> Expr:
        x, y, step, columns, rows, continues = as_int64(_tile_at(tiles, number))
        has_windows = tirx.all(columns > 0, columns <= TILE, rows > 0, rows <= TILE)
        is_inside = tirx.all(x >= 0, y >= 0, stages.are_within(step, columns, rows, width - x, height - y))
        return tirx.all(has_windows, is_inside, continues >= 0, continues <= tirx.min(number, 1))

    inputs.require_rows(tiles.shape[0], holds, "tiles: row {} is not a tile of windows inside the image")


def _tile_at(tiles: te.Tensor, number: Expr) -> Tile:
    return Tile(*(tiles[number, field] for field in range(len(Tile._fields))))
