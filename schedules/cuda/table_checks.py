"""Checking index tables in one launch of one block.

Most tables are short, so the time is memory latency. To overlap it, each check and each copy starts at another warp.
"""

from functools import partial

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.table_checks import CheckedTables, CheckTables, TableCheck

from .primitives.launch import WARP, kernel
from .schedule import CudaSchedule

_THREADS = 1024


@CudaSchedule.program(CheckTables)
def check_tables(request: CheckTables, schedule: CudaSchedule) -> CheckedTables:
    with ir.Program("check_tables") as program:
        check = TableCheck(program, request)
        with kernel(1, _THREADS) as block:
            is_valid = ir.variable(1)
            tasks = check.tasks(is_valid)
            for number, task in enumerate(tasks):
                first = (block.thread + number * block.warps // len(tasks) * WARP) % _THREADS
                task(partial(ir.loop, first, step=_THREADS))
            check.finish(tirx.Not(block.any(is_valid.value == 0)), block.strided)
    return check.results()
