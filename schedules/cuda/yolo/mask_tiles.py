"""Prototype masks that are about as small as their prototypes, where the linear combination is most of the work.

A block takes a tile of 16 x 16 cells for a group of one image's masks. Each thread keeps its cells' prototypes in
registers, and computes their logits in each mask whose box meets the tile, so the group shares every load. The block
then writes the pixels that lie between its cells. For that, neighboring tiles overlap by one cell.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select, unravel
from tvm_vision.language.search import partition_point
from tvm_vision.ops.images.placement import Pair
from tvm_vision.ops.images.sampling import Span, Tap
from tvm_vision.ops.yolo.masks import Axis, Masks

from ..primitives.launch import Block, kernel
from ..primitives.warp import ballot, shuffle
from ..schedule import CudaSchedule

_SIDE = 16
_STEP = _SIDE - 1
_PROTOTYPE_BITS = 32 * 32
"""A thread holds 32 registers of prototypes for each cell at a time."""
_MAX_UNSCALED = 1 << 22
"""Up to here, float32 holds the center of every pixel exactly."""


@attrs.frozen
class MaskTilesConfig:
    masks: int = 20
    """The masks of a group."""
    threads: int = 128
    """They share the 256 cells of a tile."""
    resident: int = 5

    search_space: ClassVar = {"masks": (8, 12, 16, 20, 26), "threads": (128, 256), "resident": (3, 4, 5)}


def draw_tiles(request: Masks, result: ir.Array, placement: tuple[Pair, Pair], schedule: CudaSchedule) -> None:
    config = schedule.config(MaskTilesConfig)
    *batch, count, _ = request.boxes.shape
    *_, height, width = request.prototypes.shape
    extents = tirx.ceildiv(count, config.masks), tirx.ceildiv(height, _STEP), tirx.ceildiv(width, _STEP)
    grid = [*batch, *map(ir.host_let, extents)]
    is_same_size = tirx.all(request.size.width == width, request.size.height == height)
    is_unscaled = ir.host_let(tirx.all(request.crops_logits, is_same_size, tirx.max(width, height) <= _MAX_UNSCALED))
    with kernel(math.prod(grid), config.threads, config.resident) as block:
        *image, group, y, x = map(ir.let, unravel(block.index, grid))
        masks = Span(ir.let(group * config.masks), ir.let(tirx.min(group * config.masks + config.masks, count)))
        tile = _Tile(block, request, config.masks, image, masks, Pair(ir.let(x * _STEP), ir.let(y * _STEP)))
        tile.locate(placement, is_unscaled)
        tile.combine()
        with ir.cases() as case:
            if request.crops_logits:
                with case(is_unscaled):
                    tile.draw_unscaled(result)
            with case():
                tile.draw(result)


class _Tile:
    """A block's cells from `origin` on, in up to `capacity` masks. Lists of two are for x and then y."""

    def __init__(
        self, block: Block, request: Masks, capacity: int, image: Sequence[Expr], masks: Span, origin: Pair
    ) -> None:
        self._block = block
        self._request = request
        self._image = image
        self._masks = masks
        self._origin = origin
        self._dtype = dtype_of(request.boxes)
        self._cells = [ir.let(first + block.thread) for first in range(0, _SIDE * _SIDE, block.threads)]
        """The thread's cells, numbered within the tile."""
        self._chunk = _PROTOTYPE_BITS // bits_of(self._dtype)
        self._coefficients = block.shared("coefficients", (capacity, self._chunk), self._dtype)
        self._logits = block.shared("tile_logits", (capacity, _SIDE * _SIDE), self._dtype)
        self._box_cells = block.shared("box_cells", (capacity, 2, 2), "int32")
        self._box_pixels = block.shared("box_pixels", (capacity, 2, 2), "int32")
        self._own_pixels = block.shared("own_pixels", (2, 2), "int32")
        self._mapping = block.shared("mapping", (2, 2), self._dtype)
        """The scale and the shift of each axis, which all masks share."""
        self._meeting = block.shared("meeting", 1, "uint32")
        """A bit for each mask whose box has some of the tile's pixels."""

    def locate(self, placement: tuple[Pair, Pair], is_unscaled: Expr) -> None:
        """One warp finds the geometry for all. A lane reads a mask's box, and searches for an edge of the tile."""
        block, request = self._block, self._request
        lane = block.lane
        with ir.when(block.warp == 0):
            mask = ir.let(tirx.min(self._masks.first + lane, self._masks.stop - 1))
            axes = request.axes([*self._image, mask], placement)
            choices = [(self._origin[k], request.size[k], *axes[k][:3]) for k in range(2)]
            origin, size, *mapping = ir.choose(lane // 2 % 2, choices)
            searched = axes[0]._replace(length=mapping[0], scale=mapping[1], shift=mapping[2])
            cell = ir.let(origin + lane % 2 * _STEP)
            bounds = select(is_unscaled, tirx.min(cell, size), 0), select(is_unscaled, tirx.min(cell, size), size)
            edge = partition_point(*bounds, lambda i: searched.tap(i).low < cell)
            meets = lane < self._masks.size
            for k, axis in enumerate(axes):
                own = Span(shuffle(edge, 2 * k), shuffle(edge, 2 * k + 1))
                meets = tirx.all(meets, tirx.max(own.first, axis.pixels.first) < tirx.min(own.stop, axis.pixels.stop))
                with ir.when(lane < self._masks.size):
                    self._box_cells[lane, k, 0], self._box_cells[lane, k, 1] = axis.cells
                    self._box_pixels[lane, k, 0], self._box_pixels[lane, k, 1] = axis.pixels
                with ir.when(lane == 0):
                    self._own_pixels[k, 0], self._own_pixels[k, 1] = own
                    self._mapping[k, 0], self._mapping[k, 1] = axis.scale, axis.shift
            meeting = ballot(meets)
            with ir.when(lane == 0):
                self._meeting[0] = meeting
        block.sync()

    def combine(self) -> None:
        """Computes the logits. The last chunk of prototypes is padded with zeros, which change no sum."""
        block = self._block
        planes = self._request.prototypes.shape[-3]
        points = [self._point(cell) for cell in self._cells]
        meeting = ir.let(self._meeting[0])
        for first in ir.loop(0, select(meeting != 0, tirx.max(planes, 1), 0), self._chunk):
            prototypes = [self._load_prototypes(first, *point) for point in points]
            self._load_coefficients(first, meeting)
            block.sync()
            for m in ir.loop(self._masks.size):
                with ir.when(_has_bit(meeting, m)):
                    totals = [ir.variable(0, self._dtype) for _ in points]
                    with ir.when(first > 0):
                        for total, cell in zip(totals, self._cells, strict=True):
                            total.value = self._logits[m, cell]
                    for p in ir.unroll(self._chunk):
                        for total, own in zip(totals, prototypes, strict=True):
                            total.value += self._coefficients[m, p] * own[p]
                    for total, cell, point in zip(totals, self._cells, points, strict=True):
                        self._logits[m, cell] = select(_holds(self._box_cells, m, point), total.value, 0)
            block.sync()

    def draw(self, result: ir.Array) -> None:
        own = [Span(ir.let(self._own_pixels[k, 0]), ir.let(self._own_pixels[k, 1])) for k in range(2)]
        lengths = self._request.prototypes.shape[-1], self._request.prototypes.shape[-2]
        scales, shifts = ([ir.let(self._mapping[k, i]) for k in range(2)] for i in range(2))
        axes = [Axis(lengths[k], scales[k], shifts[k], Span(0, lengths[k]), own[k]) for k in range(2)]
        meeting = ir.let(self._meeting[0])
        for i in self._block.strided(own[0].size * own[1].size):
            x, y = ir.let(own[0].first + i % own[0].size), ir.let(own[1].first + i // own[0].size)
            column, row = _within(axes[0].tap(x), self._origin[0]), _within(axes[1].tap(y), self._origin[1])
            for m in ir.unroll(self._logits.shape[0]):
                is_set = ir.variable(False)
                with ir.when(_has_bit(meeting, m)):
                    logit = ir.let(row.blend(lambda i: column.blend(lambda j: self._logits[m, i * _SIDE + j])))
                    is_set.value = tirx.all(_holds(self._box_pixels, m, (x, y)), logit > 0)
                with ir.when(m < self._masks.size):
                    result[*self._image, self._masks.first + m, y, x] = is_set.value

    def draw_unscaled(self, result: ir.Array) -> None:
        """Each pixel is a cell. Its three neighbors have a weight of 0, so they matter only if they are not finite."""
        *_, height, width = self._request.prototypes.shape
        meeting = ir.let(self._meeting[0])
        not_finite = self._block.shared("not_finite", _SIDE * _SIDE, "uint32")
        signs = []
        for cell in self._cells:
            positive, finite = ir.variable(0, "uint32"), ir.variable(0, "uint32")
            for m in range(self._logits.shape[0]):
                logit = ir.let(self._logits[m, cell])
                positive.value |= cast(logit > 0, "uint32") << m
                finite.value |= cast(tirx.abs(logit) < cast(math.inf, self._dtype), "uint32") << m
            not_finite[cell] = ~finite.value
            signs.append(positive.value)
        self._block.sync()
        for cell, sign in zip(self._cells, signs, strict=True):
            x, y = self._point(cell)
            with ir.when(tirx.all(cell % _SIDE < _STEP, cell // _SIDE < _STEP, x < width, y < height)):
                right, down = ir.let(cast(x + 1 < width, "int32")), ir.let(select(y + 1 < height, _SIDE, 0))
                spoiled = not_finite[cell + right] | not_finite[cell + down] | not_finite[cell + right + down]
                is_set = ir.let(sign & meeting & ~spoiled)
                first = ir.let(ir.address(result[*self._image, self._masks.first, y, x]))
                pixels = ir.at_address("pixels", first, "int8")
                for m in ir.loop(self._masks.size):
                    pixels[m * (height * width)] = _has_bit(is_set, m)

    def _point(self, cell: Expr) -> tuple[Expr, Expr]:
        return ir.let(self._origin[0] + cell % _SIDE), ir.let(self._origin[1] + cell // _SIDE)

    def _load_prototypes(self, first: Expr, x: Expr, y: Expr) -> ir.Array:
        given = self._request.prototypes
        *_, planes, height, width = given.shape
        cell = ir.let(tirx.min(y, height - 1)), ir.let(tirx.min(x, width - 1))
        prototypes = ir.local("prototypes", self._chunk, self._dtype)
        with ir.cases() as case:
            with case(first + self._chunk <= planes):  # Without a test for each, the loads take half the instructions.
                for p in ir.unroll(self._chunk):
                    prototypes[p] = given[*self._image, first + p, *cell]
            with case():
                for p in ir.unroll(self._chunk):
                    prototypes[p] = 0
                    with ir.when(first + p < planes):
                        prototypes[p] = given[*self._image, first + p, *cell]
        return prototypes

    def _load_coefficients(self, first: Expr, meeting: Expr) -> None:
        given = self._request.coefficients
        for i in self._block.strided(self._masks.size * self._chunk):
            m, p = ir.let(i // self._chunk), ir.let(i % self._chunk)
            coefficient = ir.variable(0, self._dtype)
            with ir.when(tirx.all(_has_bit(meeting, m), first + p < self._request.prototypes.shape[-3])):
                coefficient.value = given[*self._image, self._masks.first + m, first + p]
            self._coefficients[m, p] = coefficient.value


def _has_bit(bits: Expr, number: Expr) -> Expr:
    return bits >> cast(number, "uint32") & 1 != 0


def _holds(spans: ir.Array, m: Expr, point: Sequence[Expr]) -> Expr:
    """Whether a point is within mask m's spans. All four ends are loaded first, which makes one vector load."""
    ends = [Span(ir.let(spans[m, k, 0]), ir.let(spans[m, k, 1])) for k in range(2)]
    return tirx.all(*(span.holds(i) for span, i in zip(ends, point, strict=True)))


def _within(tap: Tap, origin: Expr) -> Tap:
    return Tap(ir.let(tap.low - origin), ir.let(tap.high - origin), tap.weight)
