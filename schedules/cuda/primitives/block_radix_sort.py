"""Block-wide LSD radix sort in shared memory: the counterpart of CUB's `BlockRadixRank` and `BlockRadixSort`."""

from collections.abc import Callable

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, select
from tvm_vision.ops.sort.keys import last_key

from .bits import bit_length, bits_below, count_bits, has_fixed_bit
from .block_scan import BlockScan
from .launch import WARP, Block
from .memory import atomic
from .warp import ballot, shuffle, sync_warp, warp_reduce

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
RANK_BITS = 10
_HALF_BITS = DIGIT_BITS // 2

Reader = Callable[[Expr], Expr]


@attrs.frozen
class TileShape:
    threads: int
    items: int
    """How many items each thread holds."""

    def __attrs_post_init__(self) -> None:
        if self.items * WARP > 1 << RANK_BITS or self.size > 1 << (32 - DIGIT_BITS - RANK_BITS):
            raise ValueError(f"{self} is too large for an item's index, digit and rank to share a register")

    @property
    def size(self) -> int:
        return self.threads * self.items

    def shared_bytes(self, key_type: str, tagged: bool = False) -> int:
        """An upper bound on the shared memory of a `Tile`."""
        return self.size * (bits_of(key_type) // 8 + 2 + 4 * tagged) + self.threads * 32 + 4096


def digit_of(key: Expr, shift: Expr, digits: int = DIGITS) -> Expr:
    return cast(key >> shift, "int32") & (digits - 1)


class DigitRanks:
    """Where each of a block's items goes in a stable order by digit, when each warp has consecutive items.

    After `clear`, a warp gives its items to `add` 32 at a time, which ranks them with ballots (Ashkiani et al., "GPU
    Multisplit", 2016). After `finish`, an item's position is that rank plus the `start` of its digit in its warp.
    """

    def __init__(self, block: Block) -> None:
        self.block = block
        self.scan = BlockScan(block)
        # The padding spreads the scan, which walks down the columns, over all banks.
        self._counts = block.shared("counts", (block.warps, DIGITS + WARP // block.warps), "int32")

    def clear(self) -> None:
        for part in ir.unroll(DIGITS // WARP):
            self._counts[self.block.warp, part * WARP + self.block.lane] = 0
        sync_warp()
        self._inversions = [ir.let(cast((self.block.lane >> bit & 1) - 1, "uint32")) for bit in range(_HALF_BITS)]

    def add(self, digit: Expr) -> Expr:
        """How many items with this digit the warp has seen before this lane's."""
        block = self.block
        same_digit = self._match(digit)
        earlier = ir.let(self._counts[block.warp, digit])
        ahead = ir.let(count_bits(same_digit & bits_below(block.lane)))
        sync_warp()
        with ir.when(ahead == 0):
            self._counts[block.warp, digit] = earlier + count_bits(same_digit)
        sync_warp()
        return earlier + ahead

    def finish(self) -> None:
        """Turns the counts into positions: by digit, then by warp. Barriers are included."""
        block = self.block
        per_thread = DIGITS // WARP
        block.sync()
        numbers = [block.thread * per_thread + i for i in range(per_thread)]
        counters = [(number % block.warps, number // block.warps) for number in numbers]
        sizes = [ir.let(self._counts[counter]) for counter in counters]
        position, _ = self.scan(sum(sizes))
        for counter, size in zip(counters, sizes, strict=True):
            self._counts[counter] = position
            position += size
        block.sync()

    def start(self, digit: Expr, warp: Expr) -> Expr:
        return self._counts[warp, digit]

    def _match(self, digit: Expr) -> Expr:
        """The lanes that have the same digit.

        For each half of the digit, lane v combines the ballots into the lanes where that half is v, and the others look
        theirs up by a shuffle. That spares each lane from inverting every ballot by its own bits.
        """
        same = last_key("uint32")
        for first in (0, _HALF_BITS):
            lanes = last_key("uint32")
            for position, inversion in enumerate(self._inversions):
                lanes &= ballot(has_fixed_bit(digit, first + position)) ^ inversion
            same &= shuffle(lanes, digit >> first)
        return ir.let(same)


class Tile:
    """Keys in shared memory, and the stable order that sorts them.

    The keys stay where they were loaded and only `order` is permuted, so a pass costs the same for any key width.
    """

    def __init__(self, block: Block, items: int, key_type: str) -> None:
        self.block = block
        self.items = items
        self.size = block.threads * items
        self.keys = block.shared("keys", self.size, key_type)
        self.order = block.shared("order", self.size, "uint16")
        self.ranks = DigitRanks(block)
        self.scan = self.ranks.scan
        self._extremes = block.shared("extremes", (2, block.warps), key_type)

    def fill(self, array: ir.Array, count: Expr, read: Reader) -> None:
        """Sets the first `count` items, at least one, of a tile-sized array. The loads are free of branches."""
        for item in ir.unroll(self.items):
            slot = item * self.block.threads + self.block.thread
            array[slot] = read(tirx.min(slot, count - 1))

    def sort(self, count: Expr) -> None:
        """Sorts the first `count` keys, on just the digits in which they differ. Barriers are included."""
        minimum, maximum = self._range(count)
        for item in ir.unroll(self.items):
            slot = item * self.block.threads + self.block.thread
            self.order[slot] = slot
        self.block.sync()
        for shift in ir.loop(0, bit_length(maximum - minimum), DIGIT_BITS):
            self._pass(count, lambda key: digit_of(key - minimum, shift))

    def _range(self, count: Expr) -> list[Expr]:
        block = self.block
        combiners = (tirx.min, tirx.max)
        found = ir.variable(last_key(self.keys.dtype)), ir.variable(0, self.keys.dtype)
        block.sync()
        for slot in block.strided(count):
            for extreme, combine in zip(found, combiners, strict=True):
                extreme.value = combine(extreme.value, self.keys[slot])
        for row, combine in enumerate(combiners):
            extreme = warp_reduce(found[row].value, combine)
            with ir.when(block.lane == 0):
                self._extremes[row, block.warp] = extreme
        block.sync()
        return [warp_reduce(self._extremes[row, block.lane % block.warps], c) for row, c in enumerate(combiners)]

    def _pass(self, count: Expr, digit_at: Reader) -> None:
        block = self.block
        ranks = self.ranks
        rounds = ir.let(tirx.ceildiv(count, block.threads))
        first = ir.let(block.warp * rounds * WARP + block.lane)
        left = ir.let(count - first)
        packed = ir.local("held", self.items, "uint32")
        ranks.clear()
        for item in ir.unroll(self.items):
            with ir.when(item < rounds):
                index = ir.let(cast(self.order[first + item * WARP], "int32"))
                # Slots past the count take the last digit, and so remain at the end.
                digit = ir.let(select(item * WARP < left, digit_at(self.keys[index]), DIGITS - 1))
                packed[item] = (cast(index, "uint32") << DIGIT_BITS | digit) << RANK_BITS | ranks.add(digit)
        ranks.finish()
        for item in ir.unroll(self.items):
            with ir.when(item < rounds):
                start = ranks.start(digit_of(packed[item], RANK_BITS), block.warp)
                self.order[start + digit_of(packed[item], 0, 1 << RANK_BITS)] = packed[item] >> DIGIT_BITS + RANK_BITS
        block.sync()


def count_digits(block: Block, counts: ir.Array, count: Expr, digit_at: Reader) -> None:
    """Sets the shared `counts` to the histogram of `count` digits, skipping negative ones. Barriers are included."""
    for digit in block.strided(counts.shape[0]):
        counts[digit] = 0
    block.sync()
    in_flight = 8
    digits = ir.local("digits", in_flight, "int32")
    for base in ir.loop(block.thread, count, block.threads * in_flight):
        for i in ir.unroll(in_flight):
            digits[i] = digit_at(tirx.min(base + i * block.threads, count - 1))
        for i in ir.unroll(in_flight):
            with ir.when(tirx.all(base + i * block.threads < count, digits[i] >= 0)):
                atomic("Add", counts[digits[i]], 1)
    block.sync()
