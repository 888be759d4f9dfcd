"""A device-wide LSD radix sort of long rows, with three launches for each digit: histogram, scan and scatter.

The first counts the digits of each tile, the second scans the counts across the tiles, and the third moves the items.
No block waits for another, and concurrent blocks have neighboring tiles, whose stores fill whole cache lines.
"""

from collections.abc import Callable
from functools import partial

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, select

from ..primitives.block_radix_scatter import Scatter, Source
from ..primitives.block_radix_sort import DIGIT_BITS, DIGITS, DigitRanks, Reader, TileShape, count_digits, digit_of
from ..primitives.column_scan import sum_columns
from ..primitives.launch import Block, kernel
from .segments import Segments

_COUNT_THREADS = 512


def radix_sort(program: ir.Program, rows: Segments, shape: TileShape, is_used: Expr) -> None:
    passes = _RadixPasses(program, rows, shape, select(is_used, rows.count, 0))
    for digit_number in ir.host_loop(passes.digit_count):
        passes.count(digit_number)
        passes.scan()
        passes.scatter(digit_number)


class _RadixPasses:
    def __init__(self, program: ir.Program, rows: Segments, shape: TileShape, used_rows: Expr) -> None:
        tiles = tirx.ceildiv(rows.length, shape.size)
        self._counts = program.array("digit_counts", (used_rows, tiles, DIGITS), "int32")
        self._earlier = program.array("in_earlier_tiles", (used_rows, tiles + 1, DIGITS), "int32")
        self._keys, self._indices = (
            [program.array(f"{name}{side}", (used_rows, rows.length), dtype) for side in range(2)]
            for name, dtype in (("pass_keys", rows.key_type), ("pass_indices", "int32"))
        )
        self._rows = rows.evaluated()
        self._shape = shape
        self._tiles = ir.host_let(tiles)
        self.digit_count = rows.key_bits // DIGIT_BITS
        self._sides = range(min(self.digit_count - 1, 2))

    def count(self, digit_number: Expr) -> None:
        with kernel(self._rows.count * self._tiles, _COUNT_THREADS) as block:
            histogram = block.shared("histogram", DIGITS, "int32")
            shift = ir.let(digit_number * DIGIT_BITS)
            row, tile, start, count = self._block_tile(block)
            keys = self._source(digit_number, row, start, partial(self._rows.key, row), self._keys)
            keys(lambda key_at: count_digits(block, histogram, count, lambda i: digit_of(key_at(i), shift)))
            for digit in block.strided(DIGITS):
                self._counts[row, tile, digit] = histogram[digit]

    def scan(self) -> None:
        def read(row: Expr, tile: Expr, digit: Expr) -> Expr:
            return self._counts[row, tirx.min(tile, self._tiles - 1), digit]

        def put(row: Expr, tile: Expr, digit: Expr, total: Expr) -> None:
            self._earlier[row, tile, digit] = total

        sum_columns((self._rows.count, self._tiles + 1, DIGITS), "int32", read, put, band=1, bands_in_flight=24)

    def scatter(self, digit_number: Expr) -> None:
        rows = self._rows
        shape = self._shape
        with kernel(rows.count * self._tiles, shape.threads, resident=1024 // shape.threads) as block:
            ranks = DigitRanks(block)
            scatter = Scatter(ranks, block.shared("keys", shape.size, rows.key_type))
            row, tile, start, count = self._block_tile(block)
            earlier, total = (ir.let(self._earlier[row, end, block.thread % DIGITS]) for end in (tile, self._tiles))

            def first_position() -> Expr:
                """A tile's items go after all lower digits, and after the same digit in earlier tiles."""
                return ranks.scan(select(block.thread < DIGITS, total, 0))[0] + earlier

            def put(position: Expr, key: Expr, index: Expr) -> None:
                with ir.cases() as case:
                    with case(digit_number == self.digit_count - 1):
                        rows.emit_if_in_top_k(row, position, index)
                    for side in self._sides:
                        with case(digit_number % 2 == side):
                            self._keys[side][row, position], self._indices[side][row, position] = key, index

            keys = self._source(digit_number, row, start, partial(rows.key, row), self._keys)
            indices = self._source(digit_number, row, start, lambda index: index, self._indices)
            scatter(count, ir.let(digit_number * DIGIT_BITS), keys, indices, first_position, put)

    def _block_tile(self, block: Block) -> tuple[Expr, Expr, Expr, Expr]:
        """The row, number, first item and length of the block's tile."""
        row, tile = ir.let(block.index // self._tiles), ir.let(block.index % self._tiles)
        start = ir.let(tile * self._shape.size)
        return row, tile, start, ir.let(tirx.min(self._rows.length - start, self._shape.size))

    def _source(self, digit_number: Expr, row: Expr, start: Expr, given: Reader, sides: list[ir.Array]) -> Source:
        """Reads a tile: from `given` in the first pass, and afterwards from what the pass before wrote."""

        def choose(use: Callable[[Reader], None]) -> None:
            with ir.cases() as case:
                with case(digit_number == 0):
                    use(lambda i: given(start + i))
                for side in self._sides:
                    with case(digit_number % 2 != side):
                        use(lambda i: sides[side][row, start + i])

        return choose
