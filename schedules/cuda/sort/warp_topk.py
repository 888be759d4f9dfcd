"""The first few items of short rows, in one launch: a warp takes a row, and finds one item in each pass over it."""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import select
from tvm_vision.ops.sort.keys import last_key, precedes

from ..primitives.launch import WARP, kernel
from ..primitives.warp import warp_min
from .segments import Segments

_WARPS = 4
_IN_FLIGHT = 8


def warp_topk(rows: Segments, arch: str) -> None:
    with ir.when(rows.wanted > 0), kernel(tirx.ceildiv(rows.count, _WARPS), _WARPS * WARP) as block:
        row = ir.let(block.index * _WARPS + block.warp)
        with ir.when(row < rows.count):
            floor_key, floor_index, own = ir.variable(0, rows.key_type), ir.variable(0), ir.variable(0)
            for rank in ir.loop(rows.wanted):
                best_key, best_index = ir.variable(last_key(rows.key_type)), ir.variable(rows.length)
                for key, index in rows.items(row, block.lane, rows.length, WARP, _IN_FLIGHT):
                    is_taken = precedes(key, index, floor_key.value, floor_index.value)
                    wins = ir.let(tirx.all(tirx.Not(is_taken), precedes(key, index, best_key.value, best_index.value)))
                    best_key.value = select(wins, key, best_key.value)
                    best_index.value = select(wins, index, best_index.value)
                floor_key.value = warp_min(best_key.value, arch)
                found = warp_min(select(best_key.value == floor_key.value, best_index.value, rows.length), arch)
                floor_index.value, own.value = found + 1, select(block.lane == rank, found, own.value)
            with ir.when(block.lane < rows.wanted):
                rows.emit(row, block.lane, own.value)
