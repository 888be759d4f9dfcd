"""The scatter step of a device-wide LSD radix sort, for one tile."""

from collections.abc import Callable

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, select

from .block_radix_sort import DIGITS, RANK_BITS, DigitRanks, Reader, digit_of
from .launch import WARP

Source = Callable[[Callable[[Reader], None]], None]
"""`source(use)` calls `use(reader)`. So a branch that picks the reader is taken once, and not for every load."""


class Scatter:
    """Ranks the items in registers, and reorders them in shared memory so that the global stores coalesce.

    The block needs a barrier before it takes another tile.
    """

    def __init__(self, ranks: DigitRanks, keys: ir.Array) -> None:
        if ranks.block.threads < DIGITS:
            raise ValueError(f"a scatter needs at least {DIGITS} threads, got {ranks.block.threads}")
        self._ranks = ranks
        self._keys = keys
        self.tags = ranks.block.shared("tags", keys.shape[0], "int32")
        self._moves = ranks.block.shared("moves", DIGITS, "int32")
        """For each digit, what to add to a slot of the tile to get a position in the result."""

    def __call__(
        self, count: Expr, shift: Expr, keys: Source, tags: Source, first: Callable[[], Expr], put: Callable[..., None]
    ) -> None:
        """Calls `put(position, key, tag)` for each item. A tag is the int32 value of a key-value pair.

        In thread d, `first()` has to give the position of the tile's first item with the digit d.
        """
        ranks = self._ranks
        block = self._ranks.block
        items = self._keys.shape[0] // block.threads
        own = ir.let(block.warp * items * WARP + block.lane)
        own_keys = ir.local("own_keys", items, self._keys.dtype)
        own_tags = ir.local("own_tags", items, "int32")
        slots = ir.local("slots", items, "int32")

        def load_keys(key_at: Reader) -> None:
            for i in ir.unroll(items):
                own_keys[i] = key_at(ir.let(tirx.min(own + i * WARP, count - 1)))

        def load_tags(tag_at: Reader) -> None:
            for i in ir.unroll(items):
                with ir.when(own + i * WARP < count):
                    own_tags[i] = tag_at(own + i * WARP)

        keys(load_keys)
        ranks.clear()
        for i in ir.unroll(items):
            # Slots past the count take the last digit, and so remain at the end.
            digit = ir.let(select(own + i * WARP < count, digit_of(own_keys[i], shift), DIGITS - 1))
            slots[i] = digit << RANK_BITS | ranks.add(digit)
        ranks.finish()
        for i in ir.unroll(items):
            slots[i] = ranks.start(slots[i] >> RANK_BITS, block.warp) + digit_of(slots[i], 0, 1 << RANK_BITS)
            self._keys[slots[i]] = own_keys[i]
        tags(load_tags)  # Loaded this late so that they fit the registers.
        position = first()
        with ir.when(block.thread < DIGITS):
            self._moves[block.thread] = position - ranks.start(block.thread, 0)
        for i in ir.unroll(items):
            self.tags[slots[i]] = own_tags[i]
        block.sync()
        for slot in block.strided(count):
            key = ir.let(self._keys[slot])
            put(ir.let(self._moves[digit_of(key, shift)] + slot), key, ir.let(self.tags[slot]))

    def size_of(self, digit: Expr) -> Expr:
        """After a full tile, how many of its items had a digit."""
        end = tirx.if_then_else(digit < DIGITS - 1, self._ranks.start(digit + 1, 0), self._keys.shape[0])
        return end - self._ranks.start(digit, 0)
