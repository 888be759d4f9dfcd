"""Checking index tables in one launch of one block: a block-wide reduction, and a copy."""

from tvm_vision.language import ir
from tvm_vision.language.table_checks import CheckedTables, CheckTables, TableCheck

from .primitives.launch import kernel
from .primitives.thread_groups import BlockGroup
from .schedule import CudaSchedule

_THREADS = 1024


@CudaSchedule.program(CheckTables)
def check_tables(request: CheckTables, schedule: CudaSchedule) -> CheckedTables:
    with ir.Program("check_tables") as program:
        check = TableCheck(program, request)
        with kernel(1, _THREADS) as block:
            check.run(BlockGroup(block))
    return check.results()
