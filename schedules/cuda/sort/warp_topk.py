"""Top-k of short rows for a very small k, by repeated argmin: a warp takes a row, and finds one item in each pass."""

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
    with ir.when(rows.k > 0), kernel(tirx.ceildiv(rows.count, _WARPS), _WARPS * WARP) as block:
        row = ir.let(block.index * _WARPS + block.warp)
        with ir.when(row < rows.count):
            previous_key, next_index = ir.variable(0, rows.key_type), ir.variable(0)
            lane_result = ir.variable(0)
            for rank in ir.loop(rows.k):
                best_key, best_index = ir.variable(last_key(rows.key_type)), ir.variable(rows.length)
                for key, index in rows.items(row, block.lane, rows.length, WARP, _IN_FLIGHT):
                    is_taken = precedes(key, index, previous_key.value, next_index.value)
                    is_better = ir.let(
                        tirx.all(tirx.Not(is_taken), precedes(key, index, best_key.value, best_index.value))
                    )
                    best_key.value = select(is_better, key, best_key.value)
                    best_index.value = select(is_better, index, best_index.value)
                previous_key.value = warp_min(best_key.value, arch)
                found = warp_min(select(best_key.value == previous_key.value, best_index.value, rows.length), arch)
                next_index.value = found + 1
                lane_result.value = select(block.lane == rank, found, lane_result.value)
            with ir.when(block.lane < rows.k):
                rows.emit(row, block.lane, lane_result.value)
