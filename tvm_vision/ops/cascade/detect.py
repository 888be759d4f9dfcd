"""Multi-scale cascade detection: from frames, or from a bit mask of hits, to grouped boxes."""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Results, Schedule, register
from tvm_vision.language.expr import STORED, Expr, cast
from tvm_vision.language.tabulate import Tabulate
from tvm_vision.tables import TILE, Grid, Tile

from ..images.pyramid import Pyramid
from ..sliding_window.grids import Grids
from ..sliding_window.hit_groups import GroupHits
from ..sliding_window.integral import integrate
from .hits import CascadeHits, Stages, to_gray


@register
def cascade_detect_batch(
    inputs: Inputs, schedule: Schedule, *, channels: int = 1, tilted: bool = False, lbp: bool = False
) -> Results:
    frames = inputs.tensor("frames", ["batch", "height", "width", channels], "uint8")
    batch, height, width, _ = frames.shape

    def gray(b: Expr, y: Expr, x: Expr, _: Expr) -> Expr:
        return to_gray([frames[b, y, x, channel] for channel in range(3)])

    grays = te.compute((batch, height, width, 1), gray, "greys", STORED) if channels > 1 else frames
    pyramid = Pyramid.declare(inputs, grays, 1)
    grids = Grids.declare(inputs, "float32")
    tiles = _tiles(schedule, pyramid, grids, inputs.count("tile_count"))
    atlases = schedule(pyramid)
    pixels = te.compute(atlases.shape[:3], lambda b, y, x: atlases[b, y, x, 0], "pixels")
    tables = (
        integrate(schedule, pixels, "int32"),
        None if lbp else integrate(schedule, pixels, "int32", squared=True),
        integrate(schedule, pixels, "int32", tilted=True) if tilted else None,
    )
    hits = schedule(CascadeHits(*tables, tiles, Stages.declare(inputs, tilted, lbp)))
    return _group(inputs, schedule, (batch, width, height), grids, hits, tiles.shape[0])


@register
def group_cascade_hits(inputs: Inputs, schedule: Schedule) -> Results:
    """The last step of `cascade_detect_batch`, on what `cascade_hits` gives for one image."""
    hits = inputs.tensor("hits", ["tile_count", TILE], "int32")
    size = inputs.count("width"), inputs.count("height")
    return _group(inputs, schedule, (1, *size), Grids.declare(inputs, "float32"), hits, hits.shape[0])


def _tiles(schedule: Schedule, pyramid: Pyramid, grids: Grids, count: Expr) -> te.Tensor:
    """Each level's tiles in row-major order, computed on the device: they are too many to upload with every call."""

    def fields(_: object, number: Expr) -> dict[str, Expr]:
        level = grids.level_of(number, lambda grid: grid.start)
        grid = grids.read(level)
        frame = pyramid.level(level)
        across = ir.let(tirx.ceildiv(grid.columns, TILE))
        own = ir.let(number - grid.start)
        column, row = ir.let(own % across * TILE), ir.let(own // across * TILE)
        corner = frame.x + column * grid.step_x, frame.y + row * grid.step_y
        extent = tirx.min(grid.columns - column, TILE), tirx.min(grid.rows - row, TILE)
        return {"tiles": Tile(*corner, grid.step_x, *extent, cast(column > 0, "int32"))}

    return schedule(Tabulate([count], fields))["tiles"]


def _group(
    inputs: Inputs, schedule: Schedule, sizes: tuple[Expr, Expr, Expr], grids: Grids, hits: te.Tensor, tiles: Expr
) -> Results:
    """`sizes` is (batch, width, height), and `tiles` is the number of tiles in each image."""

    def word(b: Expr, grid: Grid, row: Expr, k: Expr) -> Expr:
        tile = grid.start + row // TILE * tirx.ceildiv(grid.columns, TILE) + k
        return cast(hits[b * tiles + tile, row % TILE], "uint32")

    limits = map(inputs.count, ("min_neighbors", "max_hits", "max_output"))
    return schedule(GroupHits(*sizes, grids, word, None, *limits))
