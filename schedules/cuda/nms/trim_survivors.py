"""A top-k prefilter that drops survivors which cannot be among an image's best, so merging many classes is linear.

The first few survivors of each class are a subset of all, so the k-th best of them bounds the image's top k. A block
finds that bound for its image, and cuts each class's list at it. If a subset of one survivor for each thread is enough,
it bisects the keys with counting barriers. Otherwise it takes a radix select.
"""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select
from tvm_vision.ops.nms.greedy import Survivors
from tvm_vision.ops.sort.keys import last_key, pack_key

from ..primitives.block_radix_select import RadixSelect
from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import count_leading
from ..primitives.launch import Block

_SUBSET = 4096
"""A heuristic: the approximate size of a radix select's subset, a few items for each thread."""
_SLACK = 8
"""A search for the bound ends once at most one in this many of the keys within it is spare."""


class Cutoff:
    """Where the lists of image `b` end. Until the block calls `tighten`, they keep all their survivors."""

    def __init__(self, block: Block, scan: BlockScan, survivors: Survivors, b: Expr) -> None:
        self._block = block
        self._scan = scan
        self._survivors = survivors
        self._b = b
        self._bound = ir.variable(last_key("uint64"))

    def is_quick(self, k: Expr) -> Expr:
        """Whether bisection may do."""
        return tirx.max(k * 2, self._survivors.counts.shape[1]) <= self._block.threads

    def tighten(self, k: Expr) -> None:
        """Keeps the best k > 0, and usually few others. Barriers are included."""
        with ir.when(self.is_quick(k)):
            self._bisect(k)
        with ir.when(self._bound.value == last_key("uint64")):
            self._radix_select(k)

    def length(self, c: Expr) -> Expr:
        length = ir.variable(self._survivors.counts[self._b, c])
        with ir.when(self._bound.value < last_key("uint64")):
            is_cut_whole = self._in_subset(c, 0) > self._bound.value  # Most lists are, if there are many.
            length.value = count_leading(
                select(is_cut_whole, 0, length.value), lambda slot: self._sort_key(c, slot) <= self._bound.value, 4
            )
        return length.value

    def _bisect(self, k: Expr) -> None:
        """Clears each bit of the bound if k keys stay within it. A subset of under 2k would give a loose bound."""
        block = self._block
        bound = self._bound
        classes = self._survivors.counts.shape[1]
        key = self._in_subset(block.thread % classes, block.thread // classes)
        within = ir.variable(block.count(key < bound.value))
        step = ir.variable(cast(within.value >= k * 2, "uint64") << cast(63, "uint64"))
        with ir.repeat(step.value > 0, within.value > k + k // _SLACK):
            count = block.count(key <= bound.value - step.value)
            with ir.when(count >= k):
                bound.value -= step.value
                within.value = count
            step.value >>= cast(1, "uint64")

    def _radix_select(self, k: Expr) -> None:
        block = self._block
        _, classes, longest = self._survivors.keys.shape
        per_class = ir.let(tirx.min(tirx.max(k, _SUBSET) // classes + 1, longest))
        subtotal = ir.variable(0)
        for c in block.strided(classes):
            subtotal.value += tirx.min(self._survivors.counts[self._b, c], per_class)
        with ir.when(self._scan(subtotal.value)[1] > k):  # A smaller subset bounds nothing.
            self._bound.value = RadixSelect(block, self._scan, "uint64").bound(
                classes * per_class, k, lambda i: self._in_subset(i // per_class, i % per_class), k // _SLACK
            )

    def _in_subset(self, c: Expr, slot: Expr) -> Expr:
        c, slot = ir.let(c), ir.let(slot)
        exists = slot < self._survivors.counts[self._b, c]
        return ir.let(tirx.if_then_else(exists, self._sort_key(c, slot), last_key("uint64")))

    def _sort_key(self, c: Expr, slot: Expr) -> Expr:
        """Only a 32-bit key leaves bits for breaking ties."""
        keys, indices, counts = self._survivors
        key = keys[self._b, c, slot]
        return key if bits_of(dtype_of(key)) == 64 else pack_key(key, indices[self._b, c, slot] * counts.shape[1] + c)
