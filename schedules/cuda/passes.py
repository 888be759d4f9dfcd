"""Radix sort of long rows: a counting and a scattering launch for each digit, least significant first."""

from collections.abc import Callable

from tvm import tirx

from tvm_vision.ops.expr import Expr, select

from .. import ir
from .radix import DIGIT_BITS, DIGITS, Scatter, Tile, count_digits, digit_of
from .rows import Rows, SortConfig
from .threads import kernel


def sort_by_passes(program: ir.Program, rows: Rows, config: SortConfig, is_used: Expr) -> None:
    """A block has a span of the row. It finds its place from the others' counts, so no block waits for another."""
    shape = config.span_tile
    passes, tiles = rows.key_bits // DIGIT_BITS, tirx.ceildiv(rows.length, shape.size)
    span = tirx.max(tirx.ceildiv(tiles, tirx.max(config.blocks // tirx.max(rows.count, 1), 1)), 1) * shape.size
    spans, used_rows = tirx.ceildiv(rows.length, span), select(is_used, rows.count, 0)
    counts = program.array("digit_counts", (used_rows, spans, DIGITS), "int32")
    keys, indices = (
        [program.array(f"{name}{side}", (used_rows, rows.length), dtype) for side in range(2)]
        for name, dtype in (("pass_keys", rows.key_type), ("pass_indices", "int32"))
    )

    rows, span, spans = rows.pinned(), ir.host_let(span), ir.host_let(spans)

    def read(step: Expr, row: Expr, use: Callable[[Callable[[Expr], Expr], Callable[[Expr], Expr]], None]) -> None:
        """Calls `use(key_at, index_at)` with the source of this pass."""
        with ir.cases() as case:
            with case(step == 0):
                use(lambda i: rows.key(row, i), lambda i: i)
            for side in range(min(passes - 1, 2)):
                with case(step % 2 != side):
                    use(lambda i: keys[side][row, i], lambda i: indices[side][row, i])

    for step in ir.host_loop(passes):
        with kernel(rows.count * spans, shape.threads) as block:
            histogram, shift = block.shared("histogram", DIGITS, "int32"), ir.let(step * DIGIT_BITS)
            row, own = ir.let(block.index // spans), ir.let(block.index % spans)
            start, stop = own * span, own * span + tirx.min(span, rows.length - own * span)
            read(
                step,
                row,
                lambda key_at, _: count_digits(block, histogram, start, stop, lambda i: digit_of(key_at(i), shift)),
            )
            for digit in block.share(DIGITS):
                counts[row, own, digit] = histogram[digit]

        with kernel(rows.count * spans, shape.threads) as block:
            tile = Tile(block, shape.items, rows.key_type)
            scatter, shift = Scatter(tile), ir.let(step * DIGIT_BITS)
            row, own = ir.let(block.index // spans), ir.let(block.index % spans)
            _find_offsets(scatter, spans, own, lambda other, digit: counts[row, other, digit])

            def load(base: Expr, count: Expr) -> None:
                def use(key_at: Callable[[Expr], Expr], index_at: Callable[[Expr], Expr]) -> None:
                    tile.fill(tile.keys, count, lambda i: key_at(base + i))
                    tile.fill(scatter.tags, count, lambda i: index_at(base + i))

                read(step, row, use)

            def put(position: Expr, key: Expr, index: Expr) -> None:
                with ir.cases() as case:
                    with case(step == passes - 1):
                        rows.place(row, position, index)
                    for side in range(min(passes - 1, 2)):
                        with case(step % 2 == side):
                            keys[side][row, position], indices[side][row, position] = key, index

            scatter(own * span, own * span + tirx.min(span, rows.length - own * span), shift, load, put)


def _find_offsets(scatter: Scatter, spans: Expr, own: Expr, count_at: Callable[[Expr, Expr], Expr]) -> None:
    """A span's items go after all lower digits, and after the same digit in earlier spans."""
    block, teams, batch = scatter.tile.block, scatter.tile.block.threads // DIGITS, 16
    sums = block.shared("sums", (2, teams, DIGITS), "int32")
    team, digit = block.thread // DIGITS, block.thread % DIGITS
    earlier, total = ir.variable(0), ir.variable(0)
    for base in ir.loop(team, spans, teams * batch):
        for i in ir.unroll(batch):
            other = base + i * teams
            count = ir.let(count_at(tirx.min(other, spans - 1), digit))
            earlier.value += select(other < own, count, 0)
            total.value += select(other < spans, count, 0)
    sums[0, team, digit], sums[1, team, digit] = earlier.value, total.value
    block.sync()
    lower, _ = scatter.tile.scan(select(team == 0, sum(sums[1, t, digit] for t in range(teams)), 0))
    with ir.when(team == 0):
        scatter.offsets[digit] = lower + sum(sums[0, t, digit] for t in range(teams))
