"""The top-k scores of each level. Long levels take `long_topk.py`, and others a radix select.

Its first launch splits every level into chunks, and a block lists the top k of its chunk. The second has a block for
each level, which selects from those lists. Both keep equal scores in order.
"""

from collections.abc import Callable
from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, select
from tvm_vision.language.tabulate import Table
from tvm_vision.ops.sort.keys import last_key
from tvm_vision.ops.sort.level_topk import LevelTopK

from ..primitives.block_radix_select import RadixSelect
from ..primitives.block_scan import BlockScan
from ..primitives.launch import kernel
from ..schedule import CudaSchedule
from .long_topk import RaggedLongTopk
from .segments import Segments

_MIN_K = 512
"""A heuristic: chunks are sized for at least this k, so that a block has enough to read."""

Emit = Callable[[Expr, Expr, Expr], None]
"""`emit(row, slot, position)`, where a row is one level of one image."""


@attrs.frozen
class LevelTopKConfig:
    threads: int = 1024
    min_reduction: int = 12
    """A chunk is at least this many times longer than k."""
    max_chunks: int = 100
    """The most chunks in a level, before `Device.scaled`."""

    search_space: ClassVar = {"threads": (512, 1024), "min_reduction": (8, 12, 16), "max_chunks": (64, 100, 132)}


@CudaSchedule.program(LevelTopK)
def level_topk(request: LevelTopK, schedule: CudaSchedule) -> Results:
    batch, levels, k = request.shape
    with ir.Program("level_topk") as program:
        table = Table(program, (batch, levels * k))
        k = ir.host_let(k)

        def emit(row: Expr, slot: Expr, position: Expr) -> None:
            b, level = ir.let(row // levels), ir.let(row % levels)
            table.write((b, level * k + slot), request.fields(b, level, position))

        long_topk = _long_topk(program, request, schedule, emit) if request.key_type == "uint32" else None
        with ir.cases() as case:
            if long_topk:
                with case(ir.host_let(long_topk.fits)):
                    long_topk.run()
            with case(k > 0):
                _radix_select(program, request, schedule, emit)
    return table.results()


def _long_topk(program: ir.Program, request: LevelTopK, schedule: CudaSchedule, emit: Emit) -> RaggedLongTopk:
    batch, levels, _ = request.shape

    def key_at(row: Expr, position: Expr) -> Expr:
        return request.key(row // levels, row % levels, position)

    rows = Segments(batch * levels, request.longest, key_at, 32, emit, request.top_k)
    return RaggedLongTopk(program, rows, schedule, lambda row: request.length(row % levels))


def _radix_select(program: ir.Program, request: LevelTopK, schedule: CudaSchedule, emit: Emit) -> None:
    config = schedule.config(LevelTopKConfig)
    batch, levels, k = request.shape
    max_chunks = request.longest // tirx.max(request.top_k, _MIN_K) // config.min_reduction
    chunks = tirx.max(tirx.min(max_chunks, schedule.device.scaled(config.max_chunks)), 1)
    keys = program.array("listed_keys", (batch * levels, chunks * k), request.key_type)
    positions = program.array("listed_positions", (batch * levels, chunks * k), "int32")
    best = program.array("best_positions", (batch * levels, k), "int32")
    k = ir.host_let(k)
    chunks = ir.host_let(chunks)
    chunk = ir.host_let(tirx.ceildiv(request.longest, chunks))
    with kernel(batch * levels * chunks, config.threads) as block:
        radix_select = RadixSelect(block, BlockScan(block), request.key_type)
        row, number = ir.let(block.index // chunks), ir.let(block.index % chunks)
        b, level = ir.let(row // levels), ir.let(row % levels)
        start = ir.let(number * chunk)
        count = ir.let(tirx.min(request.length(level) - start, chunk))

        def to_list(slot: Expr, key: Expr, offset: Expr) -> None:
            keys[row, number * k + slot] = key
            positions[row, number * k + slot] = start + offset

        with ir.when(count > 0):
            radix_select(count, ir.let(tirx.min(count, k)), lambda i: request.key(b, level, start + i), to_list)

    with kernel(batch * levels, config.threads) as block:
        radix_select = RadixSelect(block, BlockScan(block), request.key_type)
        row = block.index
        length = request.length(row % levels)
        count = ir.let(length // chunk * k + tirx.min(length % chunk, k))

        def to_result(slot: Expr, key: Expr, i: Expr) -> None:
            best[row, slot] = select(key < last_key(request.key_type), positions[row, i], -1)

        with ir.when(count > 0):
            radix_select(count, ir.let(tirx.min(count, k)), lambda i: keys[row, i], to_result)
        block.sync()
        for slot in block.strided(k):
            emit(row, slot, ir.let(select(slot < count, best[row, slot], -1)))
