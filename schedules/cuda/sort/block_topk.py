"""Top-k by threshold filtering, for small k and rows that one block reads quickly, in one launch.

The k-th best item of any subset of a row bounds the row's top k. The first subset is the best item of each of 256
groups of threads. Usually little more than k items are within that bound, and the block lists and rank-sorts them. If
they overflow the list, the listed ones become the subset for another round.
"""

from collections.abc import Iterator

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, select
from tvm_vision.ops.sort.keys import last_key, precedes

from ..device import Device
from ..primitives.comparison_rank import SharedList
from ..primitives.launch import Block, kernel
from ..primitives.memory import atomic
from ..primitives.warp import shuffle
from .segments import Segments

_THREADS = 1024
_MAX_LENGTH = 32768
"""A heuristic: 32 items for each thread. The benchmark's `topk` rows of 24,000 and 70,001 lie on either side."""
_IN_FLIGHT = 8
_GROUP = 4
"""How many neighboring threads contribute one item to the first subset."""
_CAPACITY = 512
_MAX_K = 128
"""Half the first subset, so that its k-th item is still a tight bound."""
_MAX_ROWS = 256
"""A heuristic: about two blocks for each multiprocessor, before `Device.scaled`."""


def fits_block_topk(rows: Segments, device: Device) -> Expr:
    """Whether `block_topk` takes these rows."""
    if rows.top_k is None:
        return tirx.const(False)
    fits = tirx.all(rows.length > _THREADS, rows.length <= _MAX_LENGTH)
    return tirx.all(fits, rows.top_k <= _MAX_K, rows.count <= device.scaled(_MAX_ROWS))


def block_topk(rows: Segments) -> None:
    with kernel(rows.count, _THREADS) as block:
        listed = SharedList(block, _CAPACITY, rows.key_type)
        bound_key = block.shared("bound_key", 1, rows.key_type)
        bound_index = block.shared("bound_index", 1, "int32")
        within = block.shared("within", 1, "int32")
        best = _best_of_group(block, rows)
        with ir.when(block.thread % _GROUP == 0):
            listed.put(block.thread // _GROUP, *best)
        count = ir.variable(_THREADS // _GROUP)
        is_complete = ir.variable(False)
        rank = ir.variable(listed.rank(count.value))
        with ir.repeat(tirx.Not(is_complete.value)):
            with ir.when(block.thread < count.value, rank.value == rows.k - 1):
                bound_key[0], bound_index[0] = listed.keys[block.thread], listed.indices[block.thread]
                within[0] = 0
            block.sync()
            bound = ir.let(bound_key[0]), ir.let(bound_index[0] + 1)
            for key, index in _thread_items(block, rows):
                with ir.when(precedes(key, index, *bound)):
                    slot = atomic("Add", within[0], 1)
                    with ir.when(slot < _CAPACITY):
                        listed.put(slot, key, index)
            block.sync()
            count.value = tirx.min(within[0], _CAPACITY)
            is_complete.value = within[0] <= _CAPACITY
            rank.value = listed.rank(count.value)
        with ir.when(block.thread < count.value):
            rows.emit_if_in_top_k(block.index, rank.value, ir.let(listed.indices[block.thread]))


def _thread_items(block: Block, rows: Segments) -> Iterator[tuple[Expr, Expr]]:
    return rows.items(block.index, block.thread, rows.length, _THREADS, _IN_FLIGHT)


def _best_of_group(block: Block, rows: Segments) -> tuple[Expr, Expr]:
    """The key and the index of the best item in this thread's group."""
    key, index = ir.variable(last_key(rows.key_type)), ir.variable(rows.length)

    def consider(other_key: Expr, other_index: Expr) -> None:
        is_better = ir.let(precedes(other_key, other_index, key.value, index.value))
        key.value, index.value = select(is_better, other_key, key.value), select(is_better, other_index, index.value)

    for item in _thread_items(block, rows):
        consider(*item)
    for step in range((_GROUP - 1).bit_length()):
        consider(*(shuffle(own.value, block.lane ^ (1 << step)) for own in (key, index)))
    return key.value, index.value
