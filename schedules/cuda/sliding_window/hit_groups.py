"""Grouping hits by parallel union-find, in five launches whose sizes do not depend on the number of hits.

The first three are a stream compaction: a warp counts each row's hits, a block for each image scans the counts, and a
warp lists each row. Then a warp joins each hit with its neighbors, with a few rows for each lane, and a block for each
image turns the sets into boxes.
"""

from collections.abc import Iterator

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, cast
from tvm_vision.language.thread_group import ThreadGroup
from tvm_vision.ops.sliding_window.hit_groups import GroupHits, GroupList, HitList

from ..primitives.launch import WARP, kernel
from ..primitives.thread_groups import BlockGroup, WarpGroup
from ..schedule import CudaSchedule

_WARPS = 4
_JOINING_BLOCKS = 4
"""The blocks of the join kernel on each multiprocessor."""
_IMAGE_THREADS = 1024


@CudaSchedule.program(GroupHits)
def group_hits(request: GroupHits, schedule: CudaSchedule) -> Results:
    batch = cast(request.batch, "int32")
    max_blocks = _JOINING_BLOCKS * schedule.device.multiprocessors
    with ir.Program("group_hits") as program:
        hits = HitList(program, request)
        groups = GroupList(program, hits)
        for threads, b, row in _each_row(request):
            hits.count_row(threads, b, row)
        with kernel(batch, _IMAGE_THREADS) as block:
            hits.scan_rows(BlockGroup(block), block.index)
        for threads, b, row in _each_row(request):
            hits.list_row(threads, b, row)
        blocks = ir.host_let(tirx.min(tirx.ceildiv(request.max_hits, _WARPS), max_blocks))
        with kernel(batch * blocks, _WARPS * WARP) as block:
            b = ir.let(block.index // blocks)
            first = block.index % blocks * _WARPS + block.warp
            for hit in ir.loop(first, hits.to_join(b), blocks * _WARPS):
                hits.join(WarpGroup(block), b, hit)
        with kernel(batch, _IMAGE_THREADS) as block:
            groups.report(BlockGroup(block), block.index)
    return groups.results


def _each_row(request: GroupHits) -> Iterator[tuple[ThreadGroup, Expr, Expr]]:
    """A kernel with a warp for each row of windows of each image."""
    total_rows = request.grids.total_rows
    with kernel(tirx.ceildiv(request.batch * total_rows, _WARPS), _WARPS * WARP) as block:
        task = ir.let(block.index * _WARPS + block.warp)
        with ir.when(task < request.batch * total_rows):
            yield WarpGroup(block), ir.let(task // total_rows), ir.let(task % total_rows)
