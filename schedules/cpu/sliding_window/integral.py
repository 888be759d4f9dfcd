"""Integral images on the CPU, by a SIMD prefix sum along each row.

A task is a band of rows, which starts from the column sums of the bands above it.
"""

from collections.abc import Sequence
from typing import ClassVar

import attrs
from tvm import te, tirx
from tvm.script.ir_builder import tirx as T

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select
from tvm_vision.ops.sliding_window.integral import Integral

from ..schedule import CpuSchedule

_VECTOR_BITS = 256
"""The width of an AVX2 register."""
_ROWS_AT_ONCE = 8


@attrs.frozen
class IntegralConfig:
    tasks: int = 16
    """A batch with fewer images than this is cut into bands, to make about this many tasks."""
    min_band_rows: int = 64
    min_parallel_pixels: int = 1 << 22
    """A batch with fewer pixels than this runs on one thread. Sums of 64 bits count as four pixels."""

    search_space: ClassVar = {"tasks": (4, 8, 16, 32, 64), "min_parallel_pixels": (1 << 18, 1 << 20, 1 << 22)}


@CpuSchedule.program(Integral)
def integral(request: Integral, schedule: CpuSchedule) -> te.Tensor:
    config = schedule.config(IntegralConfig)
    terms = request.terms
    batch, rows, _ = request.shape
    width = terms.shape[2]
    dtype = dtype_of(terms)
    is_small = batch * rows * width < config.min_parallel_pixels // (bits_of(dtype) // 32) ** 2
    bands = select(is_small, 1, tirx.max(tirx.min(config.tasks // tirx.max(batch, 1), rows // config.min_band_rows), 1))
    with ir.Program("integral") as program:
        table = program.array("table", request.shape, request.dtype)
        sums = program.array("column_sums", (batch, bands - 1, width), dtype)
        bands = ir.let(bands)
        length = ir.let(tirx.ceildiv(rows, bands * _ROWS_AT_ONCE) * _ROWS_AT_ONCE)
        with ir.when(bands > 1):
            _sum_columns(request, sums, length)
        for task in schedule.each(batch * bands, is_small):
            b, band = ir.let(task // bands), ir.let(task % bands)
            top = ir.let(band * length)
            with ir.when(top < rows):
                table[b, top, 0] = 0
                total = ir.variable(request.zero)
                for x in ir.loop(width):
                    total.value += tirx.if_then_else(band > 0, sums[b, band - 1, x], request.zero)
                    table[b, top, x + 1] = total.value
            for y in ir.loop(top + 1, tirx.min(top + length, rows)):
                _add_row(request, table, b, y)
    return table.tensor


def _short_type(request: Integral) -> str:
    return "uint16" if request.are_bytes else dtype_of(request.terms)


def _sum_columns(request: Integral, sums: ir.Array, length: Expr) -> None:
    """Each column's sum down to the end of each band. Those of a band that ends past the image are never used."""
    batch, height, width = request.terms.shape
    bands = ir.let(sums.shape[1])
    for task in ir.parallel(batch * bands):
        b, band = ir.let(task // bands), ir.let(task % bands)
        for x in ir.loop(width):
            sums[b, band, x] = 0
        for y in ir.loop(band * length, tirx.min((band + 1) * length, height - _ROWS_AT_ONCE + 1), _ROWS_AT_ONCE):
            for x in ir.loop(width):
                sums[b, band, x] += sum(
                    cast(request.terms[b, y + i, x], _short_type(request)) for i in range(_ROWS_AT_ONCE)
                )
    for b in ir.loop(batch):
        for band in ir.loop(1, bands):
            for x in ir.loop(width):
                sums[b, band, x] += sums[b, band - 1, x]


def _add_row(request: Integral, table: ir.Array, b: Expr, y: Expr) -> None:
    """Writes a row of the table: the one above it, plus the running sums of a row of terms."""
    width = request.terms.shape[2]
    dtype = dtype_of(request.terms)
    short = _short_type(request)
    lanes = _VECTOR_BITS // bits_of(dtype)
    count = _VECTOR_BITS // bits_of(short)
    values = _Vector("values", count, short)
    totals = _Vector("totals", lanes, dtype)
    carry = _Vector("carry", lanes, dtype)
    table[b, y, 0] = 0
    carry.value = carry.zeros
    for x in ir.loop(0, width - count + 1, count):
        _prefetch(table[b, y + 1, x])
        with T.vectorized(0, count) as i:
            values.array[i] = request.terms[b, y - 1, x + i]
        # Sklansky's scan of each group of `lanes` values, whose shuffles mostly stay within half a vector.
        for half in (1 << step for step in range(lanes.bit_length() - 1)):
            values.value += values.rearranged([i // half * half - 1 if i & half else None for i in range(count)])
        for first in range(0, count, lanes):
            with T.vectorized(0, lanes) as i:
                totals.array[i] = values.array[first + i]
            with T.vectorized(0, lanes) as i:
                above = cast(table[b, y - 1, x + first + i + 1], dtype)
                table[b, y, x + first + i + 1] = totals.array[i] + carry.array[i] + above
            carry.value += totals.rearranged([lanes - 1] * lanes)
    total = ir.variable(carry.array[0])
    for x in ir.loop(width // count * count, width):
        total.value += request.terms[b, y - 1, x]
        table[b, y, x + 1] = total.value + cast(table[b, y - 1, x + 1], dtype)


def _prefetch(element: Expr) -> None:
    """A software prefetch, because the hardware's stops at each page. The address may lie past the array."""
    for_reading = 0
    in_every_cache = 3
    as_data = 1
    ir.do(
        tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.address_of(element), for_reading, in_every_cache, as_data)
    )


class _Vector:
    """A local array that is also read and written whole, through `value`."""

    def __init__(self, name: str, lanes: int, dtype: str) -> None:
        self.array = ir.local(name, lanes, dtype)
        self.zeros = tirx.Broadcast(cast(0, dtype), lanes)
        self._every = tirx.Ramp(0, 1, lanes)

    @property
    def value(self) -> Expr:
        return self.array.buffer[self._every]

    @value.setter
    def value(self, value: Expr) -> None:
        T.buffer_store(self.array.buffer, value, [self._every])

    def rearranged(self, sources: Sequence[int | None]) -> Expr:
        """A vector whose lane i holds this one's lane `sources[i]`, or 0 where that is None."""
        return tirx.Shuffle(
            [self.value, self.zeros], [len(sources) + i if s is None else s for i, s in enumerate(sources)]
        )
