"""Integral images on the CPU. A job is a band of rows, which starts from the column sums of the bands above it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import attrs
from tvm import te, tirx
from tvm.script.ir_builder import tirx as T

from tvm_vision.ops.expr import Expr, bits_of, cast, dtype_of, select
from tvm_vision.ops.integral import Integral, TiltedIntegral

from .. import ir

if TYPE_CHECKING:
    from . import CpuSchedule

_VECTOR_BITS = 256


@attrs.frozen
class IntegralConfig:
    jobs: int = 16
    """A batch smaller than this is cut into bands."""
    least_rows: int = 64
    least_pixels: int = 1 << 17
    """Of a picture that is worth cutting."""

    candidates: ClassVar = {"jobs": (4, 8, 16, 32, 64)}


def integral(request: Integral, schedule: "CpuSchedule") -> te.Tensor:
    config, terms, (batch, rows, _) = schedule.config(IntegralConfig), request.terms, request.shape
    width, dtype = terms.shape[2], dtype_of(terms)
    wanted = tirx.max(tirx.min(config.jobs // tirx.max(batch, 1), rows // config.least_rows), 1)
    bands = select(rows * width < config.least_pixels, 1, wanted)
    with ir.Program("integral") as program:
        table = program.array("table", request.shape, request.dtype)
        sums = program.array("column_sums", (batch, bands - 1, width), dtype)
        bands = ir.let(bands)
        length = ir.let(tirx.ceildiv(rows, bands))
        with ir.when(bands > 1):
            for job in ir.parallel(batch * (bands - 1)):
                b, band = ir.let(job // (bands - 1)), ir.let(job % (bands - 1))
                for x in ir.loop(width):
                    sums[b, band, x] = 0
                for y in ir.loop(band * length, tirx.min((band + 1) * length, rows - 1)):
                    for x in ir.loop(width):
                        sums[b, band, x] += terms[b, y, x]
            for b in ir.loop(batch):
                for band in ir.loop(1, bands - 1):
                    for x in ir.loop(width):
                        sums[b, band, x] += sums[b, band - 1, x]
        for job in ir.parallel(batch * bands):
            b, band = ir.let(job // bands), ir.let(job % bands)
            top = ir.let(band * length)
            with ir.cases() as case:
                with case(band == 0):
                    for x in ir.loop(width + 1):
                        table[b, 0, x] = 0
                with case(top < rows):
                    _scan(table, (b, top), lambda x: sums[b, band - 1, x], lambda x: request.zero)
            for y in ir.loop(top + 1, tirx.min(top + length, rows)):
                _scan(table, (b, y), lambda x: terms[b, y - 1, x], lambda x: cast(table[b, y - 1, x + 1], dtype))
    return table.tensor


def _scan(table: ir.Array, row: tuple[Expr, Expr], term: Callable[[Expr], Expr], above: Callable[[Expr], Expr]) -> None:
    """Writes a row of the table: the running sums of `term`, on top of `above`."""
    width, dtype = table.shape[2] - 1, dtype_of(term(0))
    lanes = _VECTOR_BITS // bits_of(dtype)
    values, carry = ir.local("values", lanes, dtype), ir.local("carry", lanes, dtype)
    every, zeros = tirx.Ramp(0, 1, lanes), tirx.Broadcast(cast(0, dtype), lanes)

    def rearranged(sources: list[int]) -> Expr:
        """Of `values`, where -1 stands for 0."""
        return tirx.Shuffle([values.buffer[every], zeros], [lanes + i if s < 0 else s for i, s in enumerate(sources)])

    table[*row, 0] = 0
    T.buffer_store(carry.buffer, zeros, [every])
    for x in ir.loop(0, width - lanes + 1, lanes):
        with T.vectorized(0, lanes) as i:
            values[i] = term(x + i)
        # Sklansky's scan, whose shuffles stay within half a vector until the last step.
        for half in (1 << step for step in range(lanes.bit_length() - 1)):
            sources = [i // half * half - 1 if i & half else -1 for i in range(lanes)]
            T.buffer_store(values.buffer, values.buffer[every] + rearranged(sources), [every])
        with T.vectorized(0, lanes) as i:
            table[*row, x + i + 1] = values[i] + carry[i] + above(x + i)
        T.buffer_store(carry.buffer, carry.buffer[every] + rearranged([lanes - 1] * lanes), [every])
    total = ir.variable(carry[0])
    for x in ir.loop(width // lanes * lanes, width):
        total.value += term(x)
        table[*row, x + 1] = total.value + above(x)


def tilted_integral(request: TiltedIntegral, schedule: "CpuSchedule") -> te.Tensor:
    """A picture to a thread, a row at a time, keeping the sum so far of each diagonal."""
    terms, dtype, (batch, height, width) = request.terms, dtype_of(request.terms), request.terms.shape
    with ir.Program("tilted_integral") as program:
        table = program.array("table", request.shape, request.dtype)
        diagonals = [program.array(name, (batch, height + width + 1), dtype) for name in ("from_left", "from_right")]
        from_left, from_right = diagonals
        for b in ir.parallel(batch):
            for i in ir.loop(height + width + 1):
                from_left[b, i], from_right[b, i] = 0, 0
            for x in ir.loop(width + 1):
                table[b, 0, x] = 0
            for y in ir.loop(height):
                table[b, y + 1, 0] = cast(table[b, y, 0], dtype) + from_right[b, y]
                for x in ir.loop(width):
                    term, right = ir.let(terms[b, y, x]), ir.let(from_right[b, x + y + 1])
                    left = ir.let(from_left[b, x + height - y] + term)
                    table[b, y + 1, x + 1] = cast(table[b, y, x + 1], dtype) + (left + right)
                    from_left[b, x + height - y], from_right[b, x + y + 1] = left, right + term
    return table.tensor
