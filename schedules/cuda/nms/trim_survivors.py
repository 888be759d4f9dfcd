"""A top-k prefilter that drops survivors which cannot be among an image's best, so merging many classes is linear.

The first few survivors of each class are a subset of all, so the k-th best of them bounds the image's top k. A block
finds that bound for its image by radix select, and cuts each class's list at it.
"""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, dtype_of
from tvm_vision.ops.nms.greedy import Survivors
from tvm_vision.ops.sort.keys import last_key, pack_key

from ..primitives.block_radix_select import RadixSelect
from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import count_leading
from ..primitives.launch import kernel

_THREADS = 1024
_SUBSET = 4096
"""A heuristic: the approximate size of the subset, four items for each thread."""
_MAX_UNTRIMMED_CLASSES = 128
_MAX_UNTRIMMED_LISTS = 1024
"""Heuristics: up to these, for an image and for the batch, the merge costs less than one more launch.

The benchmark has `multiclass_nms` rows on both sides, with 80 classes and with 1,203.
"""


def has_many_lists(survivors: Survivors) -> Expr:
    batch, classes = survivors.counts.shape
    return tirx.any(classes > _MAX_UNTRIMMED_CLASSES, batch * classes > _MAX_UNTRIMMED_LISTS)


def trimmed(survivors: Survivors, k: Expr) -> Survivors:
    keys, indices, counts = survivors
    batch, classes, longest = keys.shape
    is_worthwhile = tirx.all(k > 0, has_many_lists(survivors))
    with ir.Program("trim_survivors") as program:
        shortened = program.array("trimmed_counts", counts.shape, "int32")
        with ir.when(is_worthwhile), kernel(batch, _THREADS) as block:
            b = block.index
            limit = ir.let(k)
            per_class = ir.let(tirx.max(tirx.min(tirx.max(limit, _SUBSET) // classes + 1, longest), 1))

            def sort_key(c: Expr, slot: Expr) -> Expr:
                """Only a 32-bit key leaves bits for breaking ties."""
                key = keys[b, c, slot]
                return key if bits_of(dtype_of(key)) == 64 else pack_key(key, indices[b, c, slot] * classes + c)

            def in_subset(number: Expr) -> Expr:
                c, slot = ir.let(number // per_class), ir.let(number % per_class)
                return tirx.if_then_else(slot < counts[b, c], sort_key(c, slot), last_key("uint64"))

            scan = BlockScan(block)
            subtotal = ir.variable(0)
            bound = ir.variable(last_key("uint64"))
            for c in block.strided(classes):
                subtotal.value += tirx.min(counts[b, c], per_class)
            with ir.when(scan(subtotal.value)[1] > limit):  # A smaller subset bounds nothing.
                bound.value = RadixSelect(block, scan, "uint64").bound(
                    classes * per_class, limit, in_subset, limit // 16
                )
            for c in block.strided(classes):
                shortened[b, c] = counts[b, c]
                with ir.when(bound.value < last_key("uint64")):
                    shortened[b, c] = count_leading(counts[b, c], lambda slot: sort_key(c, slot) <= bound.value, ways=2)

    def count(b: Expr, c: Expr) -> Expr:
        return tirx.if_then_else(is_worthwhile, shortened.tensor[b, c], counts[b, c])

    return survivors._replace(counts=te.compute(counts.shape, count, "merged_counts"))
