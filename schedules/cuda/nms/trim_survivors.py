"""Cutting off the survivors that cannot be among an image's best, so that merging many classes takes linear time.

The first few survivors of each class are a subset of all, and so the k-th of them bounds the image's first k. A block
finds that bound for its image, and shortens each class's list to what is within it.
"""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, dtype_of
from tvm_vision.ops.nms.greedy import Survivors
from tvm_vision.ops.sort.keys import joined, last_key

from ..primitives.block_radix_select import RadixSelect
from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import count_leading
from ..primitives.launch import kernel

_THREADS = 1024
_SUBSET = 4096
_FEW_CLASSES, _FEW_LISTS = 128, 1024
"""Up to these, in an image and in all, the merge is quicker than one more launch."""


def has_many_lists(survivors: Survivors) -> Expr:
    batch, classes = survivors.counts.shape
    return tirx.any(classes > _FEW_CLASSES, batch * classes > _FEW_LISTS)


def trimmed(survivors: Survivors, k: Expr) -> Survivors:
    keys, indices, counts = survivors
    batch, classes, longest = keys.shape
    pays = tirx.all(k > 0, has_many_lists(survivors))
    with ir.Program("trim_survivors") as program:
        shortened = program.array("trimmed_counts", counts.shape, "int32")
        with ir.when(pays), kernel(batch, _THREADS) as block:
            b, limit = block.index, ir.let(k)
            each = ir.let(tirx.max(tirx.min(tirx.max(limit, _SUBSET) // classes + 1, longest), 1))

            def standing(c: Expr, slot: Expr) -> Expr:
                """Only a key of 32 bits leaves room to tell ties apart."""
                key = keys[b, c, slot]
                return key if bits_of(dtype_of(key)) == 64 else joined(key, indices[b, c, slot] * classes + c)

            def in_subset(number: Expr) -> Expr:
                c, slot = ir.let(number // each), ir.let(number % each)
                return tirx.if_then_else(slot < counts[b, c], standing(c, slot), last_key("uint64"))

            scan, own, bound = BlockScan(block), ir.variable(0), ir.variable(last_key("uint64"))
            for c in block.share(classes):
                own.value += tirx.min(counts[b, c], each)
            with ir.when(scan(own.value)[1] > limit):  # A smaller subset bounds nothing.
                bound.value = RadixSelect(block, scan, "uint64").bound(classes * each, limit, in_subset, limit // 16)
            for c in block.share(classes):
                shortened[b, c] = counts[b, c]
                with ir.when(bound.value < last_key("uint64")):
                    shortened[b, c] = count_leading(counts[b, c], lambda slot: standing(c, slot) <= bound.value, ways=2)

    def count(b: Expr, c: Expr) -> Expr:
        return tirx.if_then_else(pays, shortened.tensor[b, c], counts[b, c])

    return survivors._replace(counts=te.compute(counts.shape, count, "merged_counts"))
