"""RoIAlign's backward pass as a gather, with no atomics and no memset.

A warp takes a tile of 32 cells in a chunk of channels, and each thread keeps its cell's sums in registers. The lanes
read neighboring bins of one box and channel, so a load touches one or two cache lines, and a thread has one in flight
for each channel.

Bit masks tell which boxes lie on each feature map, and which reach into each row and each column of tiles. The AND of
three of them lists a tile's boxes in order, 1,024 at a time.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, select, unravel
from tvm_vision.ops.training.cell_weights import COLUMNS, ROWS, CellWeights
from tvm_vision.ops.training.roi_gradient import RoiGradient

from ..primitives.bits import pop_bit
from ..primitives.launch import WARP, Block, kernel
from ..primitives.warp import ballot, shuffle, sync_warp
from ..schedule import CudaSchedule

_MASK_THREADS = 256
_BUDGETS = (16, 32), (16, 24), (32, 16), (32, 24), (8, 48)


@attrs.frozen
class RoiGradientConfig:
    budget: tuple[int, int] = _BUDGETS[0]
    """The channels of a thread, and the resident warps of a multiprocessor, which limit its registers."""
    tile_width: int = 8
    warps: int = 4

    search_space: ClassVar = {"budget": _BUDGETS, "tile_width": (8, 16), "warps": (2, 4, 8)}

    @property
    def tile_sides(self) -> tuple[int, int]:
        return WARP // self.tile_width, self.tile_width


@CudaSchedule.program(RoiGradient)
def roi_gradient(request: RoiGradient, schedule: CudaSchedule) -> list[te.Tensor]:
    config = schedule.config(RoiGradientConfig)
    chunk = config.budget[0] // (2 if request.compute_dtype == "float64" else 1)
    with ir.Program("roi_align_backward") as program:
        results = request.declare_results(program)
        weights = request.cell_weights(program, schedule)
        gather = _Gather(request, config, weights, _BoxMasks(program, request, weights, config.tile_sides), results)
        with ir.cases() as case:
            with case(request.gradient.shape[1] >= chunk):
                gather.launch(chunk)
            with case():
                gather.launch(1)
    return [result.tensor for result in results]


class _Tile(NamedTuple):
    level: Expr
    height: Expr
    width: Expr
    """With `height`, the size of the level."""
    image: Expr
    channel: Expr
    """The first of its chunk."""
    row: Expr
    column: Expr
    """With `row`, its position in tiles."""


class _BoxMasks:
    """A mask for each row of tiles, then for each column, then for each feature map. The constructor fills them."""

    def __init__(self, program: ir.Program, request: RoiGradient, weights: CellWeights, sides: Sequence[int]) -> None:
        count = request.gradient.shape[0]
        down, across = map(tirx.ceildiv, request.longest, sides)
        self._request = request
        self._first_column = ir.host_let(down)
        self._first_map = ir.host_let(down + across)
        self._words = ir.host_let(tirx.ceildiv(count, WARP))
        lines = down + across + request.batch * len(request.sizes)
        self._masks = program.array("box_masks", (lines, tirx.ceildiv(count, WARP)), "uint32")
        parts = ir.host_let(tirx.ceildiv(count, _MASK_THREADS))
        with kernel(lines * parts, _MASK_THREADS) as block:
            line, part = map(ir.let, unravel(block.index, (lines, parts)))
            k = ir.let(part * _MASK_THREADS + block.thread)
            is_set = ir.variable(False)
            with ir.when(k < count):
                is_set.value = self._has_box(weights, sides, line, k)
            word = ballot(is_set.value)
            with ir.when(block.lane == 0, k < count):
                self._masks[line, k // WARP] = word

    def _has_box(self, weights: CellWeights, sides: Sequence[int], line: Expr, k: Expr) -> Expr:
        is_row = line < self._first_column
        extent = weights.extent(k, select(is_row, ROWS, COLUMNS))
        side = select(is_row, *(cast(side, "int32") for side in sides))
        first = ir.let(select(is_row, line, line - self._first_column) * side)
        reaches = tirx.all(extent.first < first + side, first < extent.stop)
        return select(line < self._first_map, reaches, weights.feature_maps[k] == line - self._first_map)

    def boxes(self, tile: _Tile, lane: Expr) -> Iterator[Expr]:
        """A warp's loop over the boxes that reach into a tile, in ascending order."""
        feature_map = self._first_map + self._request.feature_map(tile.image, tile.level)
        for first in ir.loop(0, self._words, WARP):
            own = ir.variable(0, "uint32")
            with ir.when(first + lane < self._words):
                rows, columns, on_map = (
                    self._masks[line, first + lane]
                    for line in (tile.row, self._first_column + tile.column, feature_map)
                )
                own.value = rows & columns & on_map
            words = ir.variable(ballot(own.value != 0))
            with ir.repeat(words.value != 0):
                word = pop_bit(words)
                bits = ir.variable(shuffle(own.value, word))
                with ir.repeat(bits.value != 0):
                    yield ir.let((first + word) * WARP + pop_bit(bits))


@attrs.frozen(eq=False)
class _Gather:
    request: RoiGradient
    config: RoiGradientConfig
    weights: CellWeights
    masks: _BoxMasks
    results: Sequence[ir.Array]

    def launch(self, chunk: int) -> None:
        _, channels, height, width = self.request.gradient.shape
        area = ir.host_let(height * width)
        for block, tile in self._tiles(chunk):
            y, x = self._cell(tile, block.lane)
            y, x = ir.let(tirx.min(y, tile.height - 1)), ir.let(tirx.min(x, tile.width - 1))
            sums = ir.local("sums", chunk, self.request.compute_dtype)
            for c in ir.unroll(chunk):
                sums[c] = 0
            for k in self.masks.boxes(tile, block.lane):
                readers = self.weights.readers(k, ROWS, y), self.weights.readers(k, COLUMNS, x)
                first = ir.let((k * channels + tile.channel) * area)
                for position, weight in self.weights.terms(k, *readers):
                    offset = ir.let(first + position)
                    for c in ir.unroll(chunk):
                        sums[c] = tirx.op.fma(weight, self.request.bin_gradient(offset + c * area), sums[c])
            (self._write_planes if self.request.layout == "NCHW" else self._write_channels_last)(block, tile, sums)

    def _tiles(self, chunk: int) -> Iterator[tuple[Block, _Tile]]:
        """A kernel with a warp for each tile. The coarsest level starts first, since its tiles have the most boxes.

        The last chunk is moved back to end at the last channel. What it shares with the one before gets equal values.
        """
        channels = self.request.gradient.shape[1]
        outer = self.request.batch, ir.host_let(tirx.ceildiv(channels, chunk))
        sizes = [[ir.host_let(side) for side in size] for size in self.request.sizes]
        grids = [list(map(tirx.ceildiv, size, self.config.tile_sides)) for size in sizes]
        counts = [outer[0] * outer[1] * down * across for down, across in reversed(grids)]
        *starts, total = map(ir.host_let, itertools.accumulate(counts, initial=cast(0, "int32")))
        warps = self.config.warps
        with kernel(tirx.ceildiv(total, warps), warps * WARP, self.config.budget[1] // warps) as block:
            task = ir.let(block.index * warps + block.warp)
            with ir.when(task < total):
                level = ir.let(sum(cast(task < start, "int32") for start in starts))
                choices = [(start, *size) for start, size in zip(reversed(starts), sizes, strict=True)]
                start, *size = ir.choose(level, choices)
                grid = [ir.let(count) for count in map(tirx.ceildiv, size, self.config.tile_sides)]
                image, part, row, column = map(ir.let, unravel(task - start, (*outer, *grid)))
                channel = ir.let(tirx.min(part * chunk, channels - chunk))
                yield block, _Tile(level, size[0], size[1], image, channel, row, column)

    def _cell(self, tile: _Tile, number: Expr) -> tuple[Expr, Expr]:
        height, width = self.config.tile_sides
        return ir.let(tile.row * height + number // width), ir.let(tile.column * width + number % width)

    def _result(self, tile: _Tile) -> Iterator[ir.Array]:
        """The body runs once, on the result of the tile's level."""
        for level, result in enumerate(self.results):
            with ir.when(tile.level == level):
                yield result

    def _write_planes(self, block: Block, tile: _Tile, sums: ir.Array) -> None:
        y, x = self._cell(tile, block.lane)
        plane = ir.let(tile.height * tile.width)
        with ir.when(y < tile.height, x < tile.width):
            first = ir.let((tile.image * self.request.gradient.shape[1] + tile.channel) * plane + y * tile.width + x)
            for result in self._result(tile):
                for c in ir.unroll(sums.shape[0]):
                    result[0, 0, 0, first + c * plane] = sums[c]

    def _write_channels_last(self, block: Block, tile: _Tile, sums: ir.Array) -> None:
        """The sums are transposed in shared memory, whose odd pitch avoids bank conflicts."""
        (chunk,) = sums.shape
        staged = block.shared("staged", (block.warps, WARP, chunk | 1), sums.dtype)
        for c in ir.unroll(chunk):
            staged[block.warp, block.lane, c] = sums[c]
        sync_warp()
        c = block.lane % chunk
        for result in self._result(tile):
            for step in ir.loop(chunk):
                number = ir.let(step * (WARP // chunk) + block.lane // chunk)
                y, x = self._cell(tile, number)
                with ir.when(y < tile.height, x < tile.width):
                    result[tile.image, y, x, tile.channel + c] = staged[block.warp, number, c]
