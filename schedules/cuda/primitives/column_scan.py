"""Exclusive prefix sums down the columns of tall tables, with a block for each 32 columns."""

from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, select

from .launch import WARP, kernel

_WARPS = 16


def sum_columns(
    shape: Sequence[Expr],
    dtype: str,
    read: Callable[[Expr, Expr, Expr], Expr],
    put: Callable[[Expr, Expr, Expr, Expr], None],
    *,
    band: int,
    bands_in_flight: int,
) -> None:
    """Calls `put(b, y, x, the sum of read(b, above, x) over the rows above y)` for each y that `band` divides.

    A band is `band` consecutive rows. Each warp issues the loads of `bands_in_flight` bands before it uses any.
    """
    batch, height, width = shape
    rows = bands_in_flight * band
    with kernel(batch * tirx.ceildiv(width, WARP), _WARPS * WARP) as block:
        totals = block.shared("totals", (block.warps, WARP), dtype)
        values = ir.local("values", rows, dtype)
        sums = ir.local("sums", bands_in_flight, dtype)
        strips = ir.let(tirx.ceildiv(width, WARP))
        above = ir.variable(0, dtype)
        b, x = ir.let(block.index // strips), ir.let(block.index % strips * WARP + block.lane)
        for start in ir.loop(0, height, block.warps * rows):
            top = ir.let(start + block.warp * rows)
            total = ir.variable(0, dtype)
            is_inside = ir.let(tirx.all(top < height, x < width))
            with ir.when(is_inside):
                # Rows past the last repeat it. No sum that is put includes them, so they need not be 0.
                for i in ir.unroll(rows):
                    values[i] = read(b, tirx.min(top + i, height - 1), x)
                for number in ir.unroll(bands_in_flight):
                    sums[number] = total.value
                    for i in ir.unroll(band):
                        total.value += values[number * band + i]
            totals[block.warp, block.lane] = total.value
            block.sync()
            with ir.when(is_inside):
                for warp in ir.unroll(block.warps):
                    total.value = select(warp == block.warp, above.value, total.value)
                    above.value += totals[warp, block.lane]
                for number in ir.unroll(bands_in_flight):
                    with ir.when(top + number * band < height):
                        put(b, top + number * band, x, total.value + sums[number])
            block.sync()
