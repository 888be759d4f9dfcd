"""Multi-scale cascade detection: from frames, or from a bit mask of hits, to grouped boxes."""

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Results, Schedule, register
from tvm_vision.language.expr import STORED, Expr, cast
from tvm_vision.language.table_checks import CheckTables
from tvm_vision.language.tabulate import Tabulate
from tvm_vision.tables import TILE, Grid, Tile

from ..images.gray import to_gray
from ..images.pyramid import Pyramid
from ..sliding_window.grids import Grids
from ..sliding_window.hit_groups import GroupHits
from ..sliding_window.integral import integrate
from .hits import MAX_STEP, CascadeHits, Stages, tile_or_default


@register
def cascade_detect_batch(
    inputs: Inputs, schedule: Schedule, *, channels: int = 1, tilted: bool = False, lbp: bool = False
) -> Results:
    frames = inputs.tensor("frames", ["batch", "height", "width", channels], "uint8")
    batch, height, width, _ = frames.shape

    def gray(b: Expr, y: Expr, x: Expr, _: Expr) -> Expr:
        return to_gray([frames[b, y, x, channel] for channel in range(3)])

    grays = te.compute((batch, height, width, 1), gray, "grays", STORED) if channels > 1 else frames
    pyramid = Pyramid.declare(inputs, grays, 1)
    grids = Grids.declare(inputs, "float32")
    tile_count = inputs.count("tile_count")
    stages = Stages.declare(inputs, tilted, lbp)
    _require_tiles(inputs, grids, tile_count)
    _require_windows_in_levels(inputs, pyramid, grids, stages)
    stages.require_window_within(inputs, tile_count, pyramid.width, pyramid.height)
    is_valid, (levels, table, starts) = schedule(
        CheckTables(inputs.row_requirements, [pyramid.levels, grids.table, stages.starts])
    )
    pyramid = attrs.evolve(pyramid, levels=levels)
    grids = attrs.evolve(grids, table=table)
    tiles = _tiles(schedule, pyramid, grids, tile_count, is_valid)
    atlases = schedule(pyramid)
    pixels = te.compute(atlases.shape[:3], lambda b, y, x: atlases[b, y, x, 0], "pixels")
    tables = (
        integrate(schedule, pixels, "int32"),
        None if lbp else integrate(schedule, pixels, "int32", squared=True),
        integrate(schedule, pixels, "int32", tilted=True) if tilted else None,
    )
    hits = schedule(CascadeHits(*tables, tiles, attrs.evolve(stages, starts=starts)))
    return _group(inputs, schedule, (batch, width, height), grids, hits, tiles.shape[0], is_valid)


@register
def group_cascade_hits(inputs: Inputs, schedule: Schedule) -> Results:
    """The last step of `cascade_detect_batch`, on what `cascade_hits` gives for one image."""
    hits = inputs.tensor("hits", ["tile_count", TILE], "int32")
    size = inputs.count("width"), inputs.count("height")
    grids = Grids.declare(inputs, "float32")
    _require_tiles(inputs, grids, hits.shape[0])
    is_valid, (table,) = schedule(CheckTables(inputs.row_requirements, [grids.table]))
    return _group(inputs, schedule, (1, *size), attrs.evolve(grids, table=table), hits, hits.shape[0], is_valid)


def _require_tiles(inputs: Inputs, grids: Grids, count: Expr) -> None:
    """Requires that the grids' tiles are numbered from 0 to `count`."""

    def tiles_of(grid: Grid) -> Expr:
        return tirx.ceildiv(grid.columns, TILE) * tirx.ceildiv(grid.rows, TILE)

    def has_valid_step(level: Expr) -> Expr:
        return tirx.all(grids[level].step_x == grids[level].step_y, grids[level].step_x <= MAX_STEP)

    inputs.require(tirx.any(grids.count > 0, count == 0), "tile_count: expected 0 without grids, got {}", count)
    inputs.require_rows(grids.count, has_valid_step, f"grids: row {{}} does not have one step of at most {MAX_STEP}")
    message = "grids: expected consecutive tiles that add up to tile_count, but not at row {}"
    grids.require_consecutive(inputs, lambda grid: grid.start, tiles_of, count, message)


def _require_windows_in_levels(inputs: Inputs, pyramid: Pyramid, grids: Grids, stages: Stages) -> None:
    def holds(number: Expr) -> Expr:
        level = pyramid.level(number)
        grid = grids.unchecked(number)
        fits = stages.are_within(grid.step_x, grid.columns, grid.rows, level.width, level.height)
        return tirx.all(grid.x == 0, grid.y == 0, fits)

    inputs.require_rows(grids.count, holds, "grids: row {} has windows outside its level")
    grids.require_planned_for(inputs, pyramid, (stages.width, stages.height))


def _tiles(schedule: Schedule, pyramid: Pyramid, grids: Grids, count: Expr, is_valid: Expr) -> te.Tensor:
    """Each level's tiles in row-major order, computed on the device: they are too many to upload with every call."""

    def fields(_: object, number: Expr) -> dict[str, Expr]:
        level = grids.level_of(number, lambda grid: grid.start)
        grid = grids.read(level)
        region = pyramid.level(level)
        across = ir.let(tirx.max(tirx.ceildiv(grid.columns, TILE), 1))
        in_level = ir.let(number - grid.start)
        column, row = ir.let(in_level % across * TILE), ir.let(in_level // across * TILE)
        corner = region.x + column * grid.step_x, region.y + row * grid.step_y
        extent = tirx.min(grid.columns - column, TILE), tirx.min(grid.rows - row, TILE)
        tile = Tile(*corner, grid.step_x, *extent, cast(column > 0, "int32"))
        return {"tiles": tile_or_default(tile, is_valid)}

    return schedule(Tabulate([count], fields))["tiles"]


def _group(
    inputs: Inputs,
    schedule: Schedule,
    sizes: tuple[Expr, Expr, Expr],
    grids: Grids,
    hits: te.Tensor,
    tiles: Expr,
    is_valid: Expr,
) -> Results:
    """`sizes` is (batch, width, height), and `tiles` is the number of tiles in each image."""

    def word(b: Expr, grid: Grid, row: Expr, k: Expr) -> Expr:
        tile = grid.start + row // TILE * tirx.ceildiv(grid.columns, TILE) + k
        return cast(hits[b * tiles + tile, row % TILE], "uint32")

    min_neighbors, max_hits, max_output = map(inputs.count, ("min_neighbors", "max_hits", "max_output"))
    return schedule(GroupHits(*sizes, grids, word, None, min_neighbors, max_hits, max_output, is_valid))
