"""Grouping hits in five launches, whose sizes do not depend on how many hits there are.

A warp counts each line's hits, a block for each image places the lines, and a warp lists each line. Then a warp joins
each hit with its neighbours, a lane to a few lines, and a block for each image turns the sets into boxes.
"""

from collections.abc import Iterator
from typing import Any

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, cast
from tvm_vision.language.teams import Team, Update
from tvm_vision.ops.sliding_window.hit_groups import GroupHits, GroupList, HitList

from ..primitives.block_scan import BlockScan
from ..primitives.launch import WARP, Block, kernel
from ..primitives.memory import atomic
from ..primitives.warp import shuffle, sync_warp, warp_scan
from ..schedule import CudaSchedule

_WARPS = 4
_JOINING_BLOCKS = 4
"""On each multiprocessor."""
_IMAGE_THREADS = 1024


class _Warp(Team):
    def __init__(self, block: Block) -> None:
        self._block, self.size, self.member = block, WARP, block.lane

    def sync(self) -> None:
        sync_warp()

    def scan(self, value: Expr) -> tuple[Expr, Expr]:
        value = ir.let(value)
        through = warp_scan(self._block, value)
        return ir.let(through - value), shuffle(through, WARP - 1)

    def update(self, how: Update, array: ir.Array, index: Any, value: Expr) -> Expr:
        return atomic(how, array[index], value)

    def replace(self, array: ir.Array, index: Any, expected: Expr, value: Expr) -> Expr:
        return ir.let(tirx.call_extern(array.dtype, "atomicCAS", tirx.address_of(array[index]), expected, value))


class _Block(_Warp):
    def __init__(self, block: Block) -> None:
        self._block, self._scan, self.size, self.member = block, BlockScan(block), block.threads, block.thread

    def sync(self) -> None:
        self._block.sync()

    def scan(self, value: Expr) -> tuple[Expr, Expr]:
        return self._scan(value)


@CudaSchedule.program(GroupHits)
def group_hits(request: GroupHits, schedule: CudaSchedule) -> Results:
    batch, most_blocks = cast(request.batch, "int32"), _JOINING_BLOCKS * schedule.device.multiprocessors
    with ir.Program("group_hits") as program:
        hits = HitList(program, request)
        groups = GroupList(program, hits)
        for team, b, line in _each_line(request):
            hits.count_line(team, b, line)
        with kernel(batch, _IMAGE_THREADS) as block:
            hits.place_lines(_Block(block), block.index)
        for team, b, line in _each_line(request):
            hits.list_line(team, b, line)
        blocks = ir.host_let(tirx.min(tirx.ceildiv(request.max_hits, _WARPS), most_blocks))
        with kernel(batch * blocks, _WARPS * WARP) as block:
            b, first = ir.let(block.index // blocks), block.index % blocks * _WARPS + block.warp
            for hit in ir.loop(first, hits.to_join(b), blocks * _WARPS):
                hits.join(_Warp(block), b, hit)
        with kernel(batch, _IMAGE_THREADS) as block:
            groups.report(_Block(block), block.index)
    return groups.results


def _each_line(request: GroupHits) -> Iterator[tuple[Team, Expr, Expr]]:
    """A kernel with a warp for each line of each image."""
    lines = request.grids.lines
    with kernel(tirx.ceildiv(request.batch * lines, _WARPS), _WARPS * WARP) as block:
        job = ir.let(block.index * _WARPS + block.warp)
        with ir.when(job < request.batch * lines):
            yield _Warp(block), ir.let(job // lines), ir.let(job % lines)
