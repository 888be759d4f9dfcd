"""Integral images (summed-area tables) as OpenCV defines them: one row and one column larger than the image."""

import attrs
from tvm import te

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import STORED, Expr, bits_of, cast, dtype_of, select


@attrs.frozen(eq=False)
class Integral(Request[te.Tensor]):
    """[B, H + 1, W + 1] of `dtype`, where [b, Y, X] is the sum of the `terms` [b, y, x] with y < Y and x < X.

    Sums are taken in the terms' type, in any order, and with no subtraction: a NaN affects only the sums over it.
    """

    terms: te.Tensor
    dtype: str
    are_bytes: bool
    """Whether the terms lie from 0 to 255, so that short sums of them fit 16 bits."""

    @property
    def shape(self) -> tuple[Expr, Expr, Expr]:
        batch, height, width = self.terms.shape
        return batch, height + 1, width + 1

    @property
    def zero(self) -> Expr:
        return cast(0, dtype_of(self.terms))

    def compute(self, schedule: Schedule) -> te.Tensor:
        batch, height, width = self.terms.shape
        above = te.reduce_axis((0, height), "above")
        left = te.reduce_axis((0, width), "left")

        def column_sum(b: Expr, y: Expr, x: Expr) -> Expr:
            return te.sum(select(above < y, self.terms[b, above, x], self.zero), above)

        def total(b: Expr, y: Expr, x: Expr) -> Expr:
            return te.sum(select(left < x, columns[b, y, left], self.zero), left)

        columns = te.compute((batch, height + 1, width), column_sum, "column_sums")
        totals = te.compute(self.shape, total, "totals")
        return te.compute(self.shape, lambda *index: cast(totals[index], self.dtype), "table", STORED)


@attrs.frozen(eq=False)
class TiltedIntegral(Integral):
    """OpenCV's tilted table: sums over the triangles y < Y and |x - (X - 1)| <= (Y - 1) - y.

    Each entry is the one above it plus its `growth`: the two diagonals that rise from the triangle's tip.
    """

    def growth(self, from_left: Expr, from_right: Expr) -> Expr:
        """What an entry adds to the one above, from the sums of its two diagonals. Only `from_left` has the tip."""
        return cast(from_left, dtype_of(self.terms)) + from_right

    def compute(self, schedule: Schedule) -> te.Tensor:
        """Goes down each image a row at a time, with a running sum for each diagonal."""
        terms = self.terms
        dtype = dtype_of(self.terms)
        batch, height, width = self.terms.shape
        with ir.Program("tilted_integral") as program:
            table = program.array("table", self.shape, self.dtype)
            from_left = program.array("from_left", (batch, height + width + 1), dtype)
            from_right = program.array("from_right", from_left.shape, dtype)
            for b in schedule.each(batch):
                for i in ir.loop(height + width + 1):
                    from_left[b, i], from_right[b, i] = 0, 0
                for x in ir.loop(width + 1):
                    table[b, 0, x] = 0
                for y in ir.loop(height):
                    table[b, y + 1, 0] = cast(table[b, y, 0], dtype) + from_right[b, y]
                    for x in ir.loop(width):
                        term = ir.let(terms[b, y, x])
                        right = ir.let(from_right[b, x + y + 1])
                        left = ir.let(from_left[b, x + height - y] + term)
                        table[b, y + 1, x + 1] = cast(table[b, y, x + 1], dtype) + self.growth(left, right)
                        from_left[b, x + height - y], from_right[b, x + y + 1] = left, right + term
        return table.tensor


@register
def integral_image(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "uint8",
    sum_dtype: str = "int32",
    squared: bool = False,
    tilted: bool = False,
    channels_last: bool = False,
) -> Results:
    if not channels_last:
        x = inputs.tensor("x", ["batch", "height", "width"], dtype)
        return {"table": integrate(schedule, x, sum_dtype, squared=squared, tilted=tilted)}
    x = inputs.tensor("x", ["batch", "height", "width", "channels"], dtype)
    batch, height, width, channels = x.shape
    planes = te.compute(
        (batch * channels, height, width), lambda p, i, j: x[p // channels, i, j, p % channels], "planes"
    )
    tables = integrate(schedule, planes, sum_dtype, squared=squared, tilted=tilted)
    shape = batch, height + 1, width + 1, channels
    return {"table": te.compute(shape, lambda b, i, j, c: tables[b * channels + c, i, j], "interleaved")}


def integrate(
    schedule: Schedule, x: te.Tensor, sum_dtype: str, *, squared: bool = False, tilted: bool = False
) -> te.Tensor:
    """The tables of images [B, H, W]."""
    dtype = dtype_of(x)
    # Only unsigned overflow is defined to wrap.
    compute_dtype = sum_dtype if "float" in sum_dtype else f"uint{max(bits_of(sum_dtype), 32)}"

    def term(*index: Expr) -> Expr:
        value = cast(cast(x[index], "float32") if dtype.endswith("float16") else x[index], compute_dtype)
        return value * value if squared else value

    are_bytes = dtype in ("uint8", "bool") and not squared and "int" in sum_dtype
    request = TiltedIntegral if tilted else Integral
    return schedule(request(te.compute(x.shape, term, "terms"), sum_dtype, are_bytes))
