"""Radix sorting by one block: of a tile in shared memory, and of a longer span, a tile at a time."""

from collections.abc import Callable

import attrs
from tvm import tirx

from tvm_vision.ops.expr import Expr, bits_of, cast, select
from tvm_vision.ops.keys import last_key

from .. import ir
from .threads import (
    WARP,
    Block,
    BlockScan,
    atomic,
    ballot,
    bit_length,
    bits_below,
    count_bits,
    sync_warp,
    warp_reduce,
)

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
_RANK_BITS = 10

Reader = Callable[[Expr], Expr]


@attrs.frozen
class TileShape:
    threads: int
    items: int
    """For each thread."""

    def __attrs_post_init__(self) -> None:
        if self.items * WARP > 1 << _RANK_BITS or self.size > 1 << (32 - DIGIT_BITS - _RANK_BITS):
            raise ValueError(f"{self} is too large for an item's index, digit and rank to share a register")

    @property
    def size(self) -> int:
        return self.threads * self.items

    def shared_bytes(self, key_type: str, tagged: bool = False) -> int:
        """An upper bound on the shared memory of a `Tile`."""
        return self.size * (bits_of(key_type) // 8 + 2 + 4 * tagged) + self.threads * 32 + 4096


def digit_of(key: Expr, shift: Expr, digits: int = DIGITS) -> Expr:
    return cast(key >> shift, "int32") & (digits - 1)


class Tile:
    """Keys in shared memory, and the stable order that sorts them.

    The keys stay where they were loaded and only `order` is permuted, so a pass costs the same for any key width.
    Each warp ranks a run of consecutive items with ballots (Ashkiani et al., "GPU Multisplit", 2016).
    """

    def __init__(self, block: Block, items: int, key_type: str) -> None:
        self.block, self.items, self.size = block, items, block.threads * items
        self.keys = block.shared("keys", self.size, key_type)
        self.order = block.shared("order", self.size, "uint16")
        self.scan = BlockScan(block)
        # The padding spreads the scan, which walks down the columns, over all banks.
        self._counts = block.shared("counts", (block.warps, DIGITS + WARP // block.warps), "int32")
        self._extremes = block.shared("extremes", (2, block.warps), key_type)

    def fill(self, array: ir.Array, count: Expr, read: Reader) -> None:
        """Sets the first `count` items, at least one, of a tile-sized array. No branch holds up the loads."""
        for item in ir.unroll(self.items):
            slot = item * self.block.threads + self.block.thread
            array[slot] = read(tirx.min(slot, count - 1))

    def sort(self, count: Expr) -> None:
        """Sorts the first `count` keys, on just the digits in which they differ. Barriers are included."""
        least, greatest = self._range(count)
        self._reset()
        for shift in ir.loop(0, bit_length(greatest - least), DIGIT_BITS):
            self._pass(count, lambda key: digit_of(key - least, shift))

    def split(self, count: Expr, shift: Expr) -> None:
        """Orders the first `count` keys by one digit. Barriers are included."""
        self._reset()
        self._pass(count, lambda key: digit_of(key, shift))

    def start(self, digit: Expr) -> Expr:
        """After `split`, where a digit's items begin in the order."""
        return self._counts[0, digit]

    def _reset(self) -> None:
        for item in ir.unroll(self.items):
            slot = item * self.block.threads + self.block.thread
            self.order[slot] = slot
        self.block.sync()

    def _range(self, count: Expr) -> list[Expr]:
        block, combiners = self.block, (tirx.min, tirx.max)
        found = ir.variable(last_key(self.keys.dtype)), ir.variable(0, self.keys.dtype)
        block.sync()
        for slot in block.share(count):
            for extreme, combine in zip(found, combiners, strict=True):
                extreme.value = combine(extreme.value, self.keys[slot])
        for row, combine in enumerate(combiners):
            extreme = warp_reduce(found[row].value, combine)
            with ir.when(block.lane == 0):
                self._extremes[row, block.warp] = extreme
        block.sync()
        return [warp_reduce(self._extremes[row, block.lane % block.warps], c) for row, c in enumerate(combiners)]

    def _pass(self, count: Expr, digit_at: Reader) -> None:
        block, counts = self.block, self._counts
        rounds = ir.let(tirx.ceildiv(count, block.threads))
        first = ir.let(block.warp * rounds * WARP + block.lane)
        left, held = ir.let(count - first), ir.local("held", self.items, "uint32")
        for part in ir.unroll(DIGITS // WARP):
            counts[block.warp, part * WARP + block.lane] = 0
        sync_warp()
        for item in ir.unroll(self.items):
            with ir.when(item < rounds):
                index = ir.let(cast(self.order[first + item * WARP], "int32"))
                # Slots past the count take the last digit, and so remain at the end.
                digit = ir.let(select(item * WARP < left, digit_at(self.keys[index]), DIGITS - 1))
                held[item] = (cast(index, "uint32") << DIGIT_BITS | digit) << _RANK_BITS | self._rank_in_warp(digit)
        block.sync()
        self._scan_counts()
        for item in ir.unroll(self.items):
            with ir.when(item < rounds):
                start = counts[block.warp, digit_of(held[item], _RANK_BITS)]
                self.order[start + digit_of(held[item], 0, 1 << _RANK_BITS)] = held[item] >> DIGIT_BITS + _RANK_BITS
        block.sync()

    def _rank_in_warp(self, digit: Expr) -> Expr:
        """How many items with this digit the warp has met before this lane's."""
        block = self.block
        alike = ir.variable(last_key("uint32"))
        for position in ir.unroll(DIGIT_BITS):
            # With the bit in the sign this takes four instructions. Testing it with a mask takes six.
            signed = ir.let(cast(cast(digit, "uint32") << cast(31 - position, "uint32"), "int32"))
            alike.value &= ~(ballot(signed < 0) ^ cast(signed >> 31, "uint32"))
        earlier = ir.let(self._counts[block.warp, digit])
        ahead = ir.let(count_bits(alike.value & bits_below(block.lane)))
        sync_warp()
        with ir.when(ahead == 0):
            self._counts[block.warp, digit] = earlier + count_bits(alike.value)
        sync_warp()
        return earlier + ahead

    def _scan_counts(self) -> None:
        """Turns the counts into positions: by digit, then by warp."""
        block, share = self.block, DIGITS // WARP
        numbers = [block.thread * share + i for i in range(share)]
        cells = [(number % block.warps, number // block.warps) for number in numbers]
        sizes = [ir.let(self._counts[cell]) for cell in cells]
        position, _ = self.scan(sum(sizes))
        for cell, size in zip(cells, sizes, strict=True):
            self._counts[cell] = position
            position += size
        block.sync()


def count_digits(block: Block, counts: ir.Array, start: Expr, stop: Expr, digit_at: Reader) -> None:
    """Sets the shared `counts` to the histogram of a span's digits, less those below 0. Barriers are included."""
    for digit in block.share(counts.shape[0]):
        counts[digit] = 0
    block.sync()
    batch = 8
    digits = ir.local("digits", batch, "int32")
    for base in ir.loop(start + block.thread, stop, block.threads * batch):
        for i in ir.unroll(batch):
            digits[i] = digit_at(tirx.min(base + i * block.threads, stop - 1))
        for i in ir.unroll(batch):
            with ir.when(tirx.all(base + i * block.threads < stop, digits[i] >= 0)):
                atomic("Add", counts[digits[i]], 1)
    block.sync()


class Scatter:
    """One pass of a radix sort over a span in global memory. The block needs a thread for each digit."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        self.offsets = tile.block.shared("offsets", DIGITS, "int32")
        """Where the next item with each digit goes. The caller sets them."""
        self.tags = tile.block.shared("tags", tile.size, "int32")

    def __call__(
        self, start: Expr, stop: Expr, shift: Expr, load: Callable[[Expr, Expr], None], put: Callable[..., None]
    ) -> None:
        """`load(base, count)` fills the tile's keys and our tags. `put(position, key, tag)` takes each item."""
        tile, block = self.tile, self.tile.block
        for base in ir.loop(start, stop, tile.size):
            count = ir.let(tirx.min(stop - base, tile.size))
            load(base, count)
            tile.split(count, shift)
            for slot in block.share(count):
                index = ir.let(tile.order[slot])
                key = ir.let(tile.keys[index])
                digit = ir.let(digit_of(key, shift))
                put(ir.let(self.offsets[digit] + slot - tile.start(digit)), key, ir.let(self.tags[index]))
            block.sync()
            with ir.when(block.thread < DIGITS):
                end = tirx.if_then_else(block.thread < DIGITS - 1, tile.start(block.thread + 1), count)
                self.offsets[block.thread] += end - tile.start(block.thread)
        block.sync()
