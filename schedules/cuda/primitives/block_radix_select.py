"""Block-wide MSD radix select: the k smallest keys of a range, found without sorting it."""

from collections.abc import Callable

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast
from tvm_vision.ops.sort.keys import last_key

from .bits import bits_below, count_bits
from .block_radix_sort import Reader, count_digits, digit_of
from .block_scan import BlockScan
from .launch import WARP, Block
from .warp import ballot, shuffle

_BITS = 11
"""Three digits cover a 32-bit key, and a histogram takes 8 KiB of shared memory."""
_BINS = 1 << _BITS


class RadixSelect:
    """Determines the k-th key a digit at a time, then compacts the items that precede it.

    The range is read again for each digit, so the time does not depend on how many keys share a bucket.
    """

    def __init__(self, block: Block, scan: BlockScan, key_type: str) -> None:
        self._block = block
        self._scan = scan
        self._key_type = key_type
        self._counts = block.shared("bins", _BINS, "int32")
        self._found = block.shared("found", 3, "int32")

    def __call__(self, count: Expr, k: Expr, key_at: Reader, put: Callable[[Expr, Expr, Expr], None]) -> None:
        """Calls `put(position, key, index)` for each position below k, 0 < k <= count. Equal keys keep their order."""
        block = self._block
        mask, boundary = self._boundary(count, k, key_at)
        size = ir.let(tirx.ceildiv(count, block.threads) * WARP)
        start, stop = block.warp * size, ir.let(tirx.min((block.warp + 1) * size, count))

        def sweep(visit: Callable[[Expr, Expr, int, Expr], None]) -> list[ir.Variable]:
            """Visits and counts the keys of the warp's part that are below the boundary (side 0) or on it (side 1)."""
            in_flight = 4
            seen = [ir.variable(0), ir.variable(0)]
            keys = ir.local("loaded", in_flight, self._key_type)
            for base in ir.loop(start, stop, WARP * in_flight):
                for i in ir.unroll(in_flight):
                    keys[i] = key_at(tirx.min(base + i * WARP + block.lane, stop - 1))
                for i in ir.unroll(in_flight):
                    index = base + i * WARP + block.lane
                    for side, test in enumerate(((keys[i] & mask) < boundary, (keys[i] & mask) == boundary)):
                        belongs = ir.let(tirx.all(index < stop, test))
                        members = ballot(belongs)
                        with ir.when(belongs):
                            visit(keys[i], index, side, seen[side].value + count_bits(members & bits_below(block.lane)))
                        seen[side].value += count_bits(members)
            return seen

        sums = [self._scan(tirx.if_then_else(block.lane == 0, seen.value, 0)) for seen in sweep(lambda *_: ir.do(0))]
        firsts = shuffle(sums[0][0], 0), shuffle(sums[1][0], 0) + sums[0][1]

        def collect(key: Expr, index: Expr, side: int, rank: Expr) -> None:
            with ir.when(firsts[side] + rank < k):
                put(firsts[side] + rank, key, index)

        sweep(collect)

    def bound(self, count: Expr, k: Expr, key_at: Reader, slack: Expr) -> Expr:
        """A key that the first k do not exceed, nor more than `slack` others unless they equal the k-th."""
        mask, boundary = self._boundary(count, k, key_at, slack)
        return ir.let(boundary | (mask ^ last_key(self._key_type)))

    def _boundary(self, count: Expr, k: Expr, key_at: Reader, slack: Expr = 0) -> tuple[Expr, Expr]:
        """The leading bits of the k-th key, as mask and value: all, or enough to leave `slack` later keys at most."""
        block = self._block
        counts = self._counts
        found = self._found
        mask, boundary = ir.variable(0, self._key_type), ir.variable(0, self._key_type)
        remaining = ir.variable(k)
        in_bucket = ir.variable(count)
        unknown_bits = ir.variable(bits_of(self._key_type))
        with ir.repeat(unknown_bits.value > 0, remaining.value + slack < in_bucket.value):
            shift = ir.let(tirx.max(unknown_bits.value - _BITS, 0))

            def digit_at(index: Expr) -> Expr:
                key = ir.let(key_at(index))
                return tirx.Select((key & mask.value) == boundary.value, digit_of(key, shift, _BINS), cast(-1, "int32"))

            count_digits(block, counts, count, digit_at)
            digits = [block.thread * (_BINS // block.threads) + i for i in range(_BINS // block.threads)]
            sizes = [ir.let(counts[digit]) for digit in digits]
            before, _ = self._scan(sum(sizes))
            for digit, size in zip(digits, sizes, strict=True):
                with ir.when(tirx.all(before < remaining.value, remaining.value <= before + size)):
                    found[0], found[1], found[2] = digit, before, size
                before += size
            block.sync()
            boundary.value |= cast(found[0], self._key_type) << shift
            mask.value |= cast(_BINS - 1, self._key_type) << shift
            remaining.value -= found[1]
            in_bucket.value = found[2]
            unknown_bits.value = shift
        return ir.let(mask.value), ir.let(boundary.value)
