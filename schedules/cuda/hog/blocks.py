"""HOG blocks on CUDA in one fused launch: gradients, separable spatial binning and L2-Hys normalization.

A thread owns a column of pixels and goes down a vertical strip of the image. It gets its neighbors' pixels by warp
shuffles, and keeps in registers the column's sums for every block that contains the current row. Each pixel adds to
every bin, nearly always zero: that is cheaper than indexing a histogram in shared memory, and needs no atomics.
Whenever a row of blocks is complete, the column sums go through shared memory, to be summed horizontally and
normalized.
"""

import itertools
import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import attrs
from tvm import te, tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.tirx.op import fma

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, select, unravel
from tvm_vision.ops.hog.blocks import Arithmetic, Blocks
from tvm_vision.ops.hog.geometry import Axis, Geometry

from ..primitives.launch import WARP, Block, kernel
from ..primitives.warp import shuffle
from ..schedule import CudaSchedule

_INNER_LANES = WARP - 2
"""The first and the last lane of a warp are a halo: they only load pixels for their neighbors."""
_PARTS = 4
"""How many lanes normalize one HOG block together."""
_BLOCKS_PER_WARP = WARP // _PARTS
_REGISTERS = 65536
"""The size of a multiprocessor's register file."""
_RESIDENT_THREADS = 1024
"""The most threads on one multiprocessor of sm_75."""
_MAX_THREADS = 512
_MAX_SUMS = 80
"""The column sums that a thread keeps in registers. In a block of `_MAX_THREADS`, each has 128 registers in all."""
_MAX_UNROLLED = 256
"""A heuristic bound on unrolled loops, which limits code size. A larger geometry uses `Blocks.compute`."""


@attrs.frozen
class HogBlocksConfig:
    pixels: int = 320
    """The width of a strip, in pixels."""
    max_strip_rows: int = 24
    """The most rows of HOG blocks in a strip. Strips overlap where they meet, so longer ones waste less."""
    spare_registers: int = 56
    """A thread's registers beside its column sums. They limit how many thread blocks fit a multiprocessor."""

    search_space: ClassVar = {
        "pixels": (128, 192, 256, 320),
        "max_strip_rows": (12, 24, 48),
        "spare_registers": (36, 56),
    }


class _Tiling(NamedTuple):
    geometry: Geometry
    across: int
    """How many HOG blocks lie side by side in a strip."""
    phases: int
    """A strip takes every n-th row of blocks. This n is 1, unless all their sums would not fit the registers."""

    @classmethod
    def choose(cls, geometry: Geometry, config: HogBlocksConfig) -> "_Tiling":
        across = max(config.pixels // geometry.x.step // _BLOCKS_PER_WARP, 1) * _BLOCKS_PER_WARP
        tilings = (cls(geometry, across, phases) for phases in itertools.count(1))
        return next(tiling for tiling in tilings if tiling.sums <= _MAX_SUMS or tiling.depth == 1)

    @property
    def advance_by(self) -> int:
        """The rows of pixels from one of a strip's rows of blocks to the next."""
        return self.phases * self.geometry.y.step

    @property
    def rows_read(self) -> int:
        """How many of those rows of pixels are read. The others lie between blocks."""
        return min(self.advance_by, self.geometry.y.block)

    @property
    def depth(self) -> int:
        """The rows of blocks that are being summed at once."""
        return -(-self.geometry.y.block // self.advance_by)

    @property
    def sums(self) -> int:
        return self.depth * self.geometry.column_length

    @property
    def width(self) -> int:
        return (self.across - 1) * self.geometry.x.step + self.geometry.x.block

    @property
    def threads(self) -> int:
        return -(-self.width // _INNER_LANES) * WARP

    @property
    def shared_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The shapes of the shared arrays for the column sums and for the histograms."""
        column_sums = self.geometry.column_length, self.slot(0, self.width)
        return column_sums, (self.geometry.block_length, self.across + _BLOCKS_PER_WARP)

    def slot(self, block: Expr, pixel: Expr) -> Expr:
        """Where a column's sums are in shared memory. Blocks are an odd distance apart, so they use different banks."""
        step = self.geometry.x.step
        return block * (step | 1) + pixel + pixel // step * (1 - step % 2)

    def fits(self, shared_bytes: int) -> bool:
        x, y = self.geometry.x, self.geometry.y
        unrolled = max(x.cells * x.block, y.cells * y.block, self.geometry.block_length // 2)
        is_small = self.sums <= _MAX_SUMS and self.threads <= _MAX_THREADS and unrolled <= _MAX_UNROLLED
        return is_small and 4 * (256 + sum(rows * pitch for rows, pitch in self.shared_shapes)) + 32 <= shared_bytes


def _approximate(operation: str, value: Expr) -> Expr:
    """The "rsqrt" or "rcp" of a normal number, in one instruction. CUDA's functions add three for subnormal ones."""
    body = f'asm("{operation}.approx.ftz.f32 %0,%0;" : "+f"(a)); return a;'
    source = f"__device__ inline float fast_{operation}(float a) {{ {body} }}\n"
    return cuda_func_call(f"fast_{operation}", value, source_code=source, return_type="float32")


def _root(value: Expr) -> Expr:
    return value * _approximate("rsqrt", tirx.max(value, 1e-30))


_FAST_MATH = Arithmetic(ir.let, _root, lambda a, b: a * _approximate("rcp", b))


@CudaSchedule.program(Blocks)
def blocks(request: Blocks, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(HogBlocksConfig)
    tiling = _Tiling.choose(request.geometry, config)
    if not tiling.fits(schedule.shared_bytes):
        return request.compute(schedule)
    resident = max(min(_REGISTERS // (tiling.sums + config.spare_registers), _RESIDENT_THREADS) // tiling.threads, 1)
    batch = request.image.shape[0]
    tiles = tirx.ceildiv(request.columns, tiling.across)
    rows = tirx.ceildiv(request.rows, tiling.phases)
    longest = config.max_strip_rows if tiling.advance_by == tiling.rows_read else 1
    wave = resident * schedule.device.multiprocessors
    with ir.Program("hog_blocks") as program:
        result = program.array("blocks", request.shape, "float32")
        length = ir.host_let(_strip_length(batch * tiling.phases * tiles * rows, longest, wave))
        grid = batch, ir.host_let(tirx.ceildiv(rows, length)), tiling.phases, ir.host_let(tiles)
        with kernel(math.prod(grid), tiling.threads, resident) as block:
            b, strip, phase, tile = map(ir.let, unravel(block.index, grid))
            first_column = ir.let(tile * tiling.across)
            first_row = ir.let(strip * length * tiling.phases + phase)
            count = tirx.min(length, tirx.ceildiv(tirx.max(request.rows - first_row, 0), tiling.phases))
            column_sums, histograms = (block.shared("tile", shape, "float32") for shape in tiling.shared_shapes)
            column_scan = _ColumnScan(request, tiling, block, (b, first_row, first_column))
            for iteration in ir.loop(count + tiling.depth - 1):
                # After each barrier, one shared array has been written and the other may be overwritten.
                column_scan.advance(column_sums)
                with ir.when(iteration >= tiling.depth - 1):
                    row = ir.let(first_row + (iteration - tiling.depth + 1) * tiling.phases)
                    block.sync()
                    _sum_along(tiling, block, column_sums, histograms)
                    block.sync()
                    _normalize(request, tiling, block, histograms, result, (b, row, first_column))
    return result.tensor


def _strip_length(rows: Expr, longest: int, wave: int) -> Expr:
    """The rows of blocks in a strip, at most `longest`, such that the strips fill a whole number of waves."""
    waves = tirx.max(tirx.ceildiv(rows, wave * longest), 1)
    return tirx.max(tirx.ceildiv(rows, wave * waves), 1)


def _weights(axis: Axis) -> ir.Array:
    """[cell, pixel]. Only unrolled loops index the table, so nvcc makes immediates of it and drops the zeros."""
    table = ir.local("weights", (axis.cells, axis.block), "float32")
    for cell, pixel in itertools.product(range(axis.cells), range(axis.block)):
        table[cell, pixel] = axis.weight(cell, pixel)
    return table


class _ColumnScan:
    """A thread's state as it goes down its column. The constructor may emit a barrier, so every thread runs it."""

    def __init__(self, request: Blocks, tiling: _Tiling, block: Block, origin: tuple[Expr, Expr, Expr]) -> None:
        self._request = request
        self._tiling = tiling
        self._block = block
        self._b, row, column = origin
        geometry = request.geometry
        self._offset = ir.let(block.warp * _INNER_LANES + block.lane - 1)
        self._x, self._y = ir.let(column * geometry.x.step + self._offset), ir.variable(row * geometry.y.step)
        self._is_needed = ir.let(column * geometry.x.step + block.warp * _INNER_LANES < request.image.shape[2])
        self._source = ir.let(request.source_column(self._x))
        self._prefetched = ir.local("ahead", (tiling.rows_read, request.elements), "int32")
        self._prefetch()
        rows = [request.pixel(lambda element: self._load(self._y.value + i, element)) for i in (-1, 0)]
        self._above, self._center = ([ir.variable(request.gamma_corrected(value)) for value in row] for row in rows)
        self._sums = ir.local("sums", (tiling.depth, geometry.column_length), "float32")
        for age, component in _unroll(tiling.depth, geometry.column_length):
            self._sums[age, component] = 0
        if geometry.gamma:
            self._roots = block.shared("roots", 256, "float32")
            for value in block.strided(256):
                self._roots[value] = request.gamma_corrected(value)
            block.sync()

    def advance(self, column_sums: ir.Array) -> None:
        """Adds the pixels down to the next row of blocks, and moves the oldest row's sums to `column_sums`."""
        tiling = self._tiling
        lane = self._block.lane
        sums = self._sums
        with ir.when(self._is_needed):
            weights = _weights(tiling.geometry.y)
            for row in ir.unroll(tiling.rows_read):
                self._vote(row, weights)
            self._y.value += tiling.advance_by
            self._prefetch()
        with ir.when(tirx.all(lane > 0, lane <= _INNER_LANES, self._offset < tiling.width)):
            for component in ir.unroll(tiling.geometry.column_length):
                column_sums[component, tiling.slot(0, self._offset)] = sums[tiling.depth - 1, component]
        for component in ir.unroll(tiling.geometry.column_length):
            for age in reversed(range(tiling.depth)):
                sums[age, component] = sums[age - 1, component] if age else 0

    def _vote(self, row: Expr, weights: ir.Array) -> None:
        request = self._request
        geometry = self._request.geometry
        lane = self._block.lane
        differences = []
        values = request.pixel(lambda element: self._prefetched[row, element])
        for above, center, value in zip(self._above, self._center, values, strict=True):
            below = ir.let(self._roots[value] if geometry.gamma else request.gamma_corrected(value))
            dx = shuffle(center.value, lane + 1) - shuffle(center.value, lane - 1)
            differences.append((dx, ir.let(below - above.value)))
            above.value = center.value
            center.value = below
        magnitude, direction = request.gradient(differences, self._y.value + row, self._x, _FAST_MATH)
        fractions = ir.local("fractions", geometry.nbins, "float32")
        for bin in ir.unroll(geometry.nbins):
            fractions[bin] = request.bin_fraction(direction, bin)
        for age, cell in _unroll(self._tiling.depth, geometry.y.cells):
            pixel = age * self._tiling.advance_by + row
            with ir.when(pixel < geometry.y.block, weights[cell, pixel] > 0):
                vote = ir.let(magnitude * weights[cell, pixel])
                for bin in ir.unroll(geometry.nbins):
                    at = age, cell * geometry.nbins + bin
                    self._sums[at] = fma(vote, fractions[bin], self._sums[at])

    def _prefetch(self) -> None:
        """Prefetches the pixels for the next `advance`, so that they arrive while the blocks are being finished."""
        for row, element in _unroll(self._tiling.rows_read, self._request.elements):
            self._prefetched[row, element] = self._load(self._y.value + row + 1, element)

    def _load(self, y: Expr, element: Expr) -> Expr:
        return self._request.image[self._b, self._request.source_row(y), self._source, element]


def _sum_along(tiling: _Tiling, block: Block, column_sums: ir.Array, histograms: ir.Array) -> None:
    x = tiling.geometry.x
    planes = tiling.geometry.column_length
    weights = _weights(tiling.geometry.x)
    for iteration in ir.unroll(-(-planes * tiling.across // block.threads)):
        component, column = map(ir.let, unravel(iteration * block.threads + block.thread, (planes, tiling.across)))
        with ir.when(component < planes):
            totals = ir.local("totals", x.cells, "float32")
            for cell in ir.unroll(x.cells):
                totals[cell] = 0
                for pixel in ir.unroll(x.block):
                    with ir.when(weights[cell, pixel] > 0):
                        value = column_sums[component, tiling.slot(column, pixel)]
                        totals[cell] = fma(weights[cell, pixel], value, totals[cell])
            for cell in ir.unroll(x.cells):
                histograms[cell * planes + component, column] = totals[cell]


def _normalize(
    request: Blocks, tiling: _Tiling, block: Block, histograms: ir.Array, result: ir.Array, origin: tuple[Expr, ...]
) -> None:
    """Writes a strip's row of blocks, from an origin of (image, row, column)."""
    b, row, first = origin
    length = request.geometry.block_length
    part = block.lane // _BLOCKS_PER_WARP
    count = -(-length // _PARTS)
    clipping, final = request.normalization(_FAST_MATH)
    values = ir.local("values", count, "float32")

    def sum_of_squares() -> Expr:
        total = ir.variable(cast(0, "float32"))
        for i in ir.unroll(count):
            total.value = fma(values[i], values[i], total.value)
        for distance in (_BLOCKS_PER_WARP, 2 * _BLOCKS_PER_WARP):
            total.value += shuffle(total.value, block.lane ^ distance)
        return total.value

    for group in ir.loop(block.warp, tiling.across // _BLOCKS_PER_WARP, block.warps):
        column = ir.let(group * _BLOCKS_PER_WARP + block.lane % _BLOCKS_PER_WARP)
        for i in ir.unroll(count):
            k = i * _PARTS + part
            values[i] = select(k < length, histograms[tirx.min(k, length - 1), column], 0)
        scale = ir.let(clipping.scale(sum_of_squares()))
        for i in ir.unroll(count):
            values[i] = clipping.apply(values[i], scale)
        scale = ir.let(final.scale(sum_of_squares()))
        with ir.when(first + column < request.columns):
            for i in ir.unroll(count):
                with ir.when(i * _PARTS + part < length):
                    result[request.index(b, row, first + column, i * _PARTS + part)] = final.apply(values[i], scale)


def _unroll(outer: int, inner: int) -> Iterator[tuple[Expr, Expr]]:
    for i in ir.unroll(outer):
        for j in ir.unroll(inner):
            yield i, j
