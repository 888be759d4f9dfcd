"""The first few items of rows that one block reads quickly, in one launch.

Take any subset of a row: its k-th item is a bound, because none of the row's first k can come after it. The block's
first subset is the best item of each of 256 teams of threads. Usually little more than k items lie within that bound,
and the block lists and ranks them. If they overflow the list, the listed ones become the subset for another round.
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
_LONGEST = 32768
_IN_FLIGHT = 8
_TEAM = 4
"""How many neighbouring threads offer one item to the first subset."""
_LISTED = 512
_MOST_WANTED = 128
_MOST_ROWS = 256
"""About two for each multiprocessor, before `Device.scaled`."""


def fits_block_topk(rows: Segments, device: Device) -> Expr:
    """Whether `block_topk` takes these rows."""
    if rows.top_k is None:
        return tirx.const(False)
    fits = tirx.all(rows.length > _THREADS, rows.length <= _LONGEST)
    return tirx.all(fits, rows.top_k <= _MOST_WANTED, rows.count <= device.scaled(_MOST_ROWS))


def block_topk(rows: Segments) -> None:
    with kernel(rows.count, _THREADS) as block:
        listed = SharedList(block, _LISTED, rows.key_type)
        bound_key, bound_index = block.shared("bound_key", 1, rows.key_type), block.shared("bound_index", 1, "int32")
        within = block.shared("within", 1, "int32")
        best = _best_of_team(block, rows)
        with ir.when(block.thread % _TEAM == 0):
            listed.put(block.thread // _TEAM, *best)
        count, is_complete = ir.variable(_THREADS // _TEAM), ir.variable(False)
        rank = ir.variable(listed.rank(count.value))
        with ir.repeat(tirx.Not(is_complete.value)):
            with ir.when(block.thread < count.value, rank.value == rows.wanted - 1):
                bound_key[0], bound_index[0], within[0] = listed.keys[block.thread], listed.indices[block.thread], 0
            block.sync()
            bound = ir.let(bound_key[0]), ir.let(bound_index[0] + 1)
            for key, index in _own_items(block, rows):
                with ir.when(precedes(key, index, *bound)):
                    slot = atomic("Add", within[0], 1)
                    with ir.when(slot < _LISTED):
                        listed.put(slot, key, index)
            block.sync()
            count.value, is_complete.value = tirx.min(within[0], _LISTED), within[0] <= _LISTED
            rank.value = listed.rank(count.value)
        with ir.when(block.thread < count.value):
            rows.emit_if_wanted(block.index, rank.value, ir.let(listed.indices[block.thread]))


def _own_items(block: Block, rows: Segments) -> Iterator[tuple[Expr, Expr]]:
    return rows.items(block.index, block.thread, rows.length, _THREADS, _IN_FLIGHT)


def _best_of_team(block: Block, rows: Segments) -> tuple[Expr, Expr]:
    """The key and the index of the best item in this thread's team."""
    key, index = ir.variable(last_key(rows.key_type)), ir.variable(rows.length)

    def consider(other_key: Expr, other_index: Expr) -> None:
        is_better = ir.let(precedes(other_key, other_index, key.value, index.value))
        key.value, index.value = select(is_better, other_key, key.value), select(is_better, other_index, index.value)

    for item in _own_items(block, rows):
        consider(*item)
    for step in range((_TEAM - 1).bit_length()):
        consider(*(shuffle(own.value, block.lane ^ (1 << step)) for own in (key, index)))
    return key.value, index.value
