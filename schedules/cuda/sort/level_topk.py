"""The best scores of each level, in two launches of a radix select. Nothing is sorted.

The first cuts every level into spans, and a block lists the best k of its span. The second gives each level a block,
which selects from those lists. Both keep equal scores in order.
"""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, select
from tvm_vision.ops.sort.keys import last_key
from tvm_vision.ops.sort.level_topk import LevelTopK

from ..primitives.block_radix_select import RadixSelect
from ..primitives.block_scan import BlockScan
from ..primitives.launch import kernel
from ..schedule import CudaSchedule

_LEAST_WANTED = 512
"""Spans are sized for at least this k, so that a block has enough to read."""


@attrs.frozen
class LevelsConfig:
    threads: int = 1024
    thinning: int = 12
    """A span is at least so many times longer than its list."""
    spans: int = 100
    """The most spans in a level, before `Device.scaled`."""

    search_space: ClassVar = {"threads": (512, 1024), "thinning": (8, 12, 16), "spans": (64, 100, 132)}


@CudaSchedule.program(LevelTopK)
def level_topk(request: LevelTopK, schedule: CudaSchedule) -> te.Tensor:
    config, (batch, levels, k) = schedule.config(LevelsConfig), request.shape
    most_spans = request.longest // tirx.max(request.top_k, _LEAST_WANTED) // config.thinning
    spans = tirx.max(tirx.min(most_spans, schedule.device.scaled(config.spans)), 1)
    with ir.Program("level_topk") as program:
        best = program.array("best_positions", request.shape, "int32")
        keys = program.array("listed_keys", (batch * levels, spans * k), request.key_type)
        positions = program.array("listed_positions", (batch * levels, spans * k), "int32")
        k, spans = ir.host_let(k), ir.host_let(spans)
        span = ir.host_let(tirx.ceildiv(request.longest, spans))
        with ir.when(k > 0):
            with kernel(batch * levels * spans, config.threads) as block:
                choose = RadixSelect(block, BlockScan(block), request.key_type)
                row, number = ir.let(block.index // spans), ir.let(block.index % spans)
                b, level, start = ir.let(row // levels), ir.let(row % levels), ir.let(number * span)
                count = ir.let(tirx.min(request.length(level) - start, span))

                def to_list(slot: Expr, key: Expr, offset: Expr) -> None:
                    keys[row, number * k + slot], positions[row, number * k + slot] = key, start + offset

                with ir.when(count > 0):
                    choose(count, ir.let(tirx.min(count, k)), lambda i: request.key(b, level, start + i), to_list)

            with kernel(batch * levels, config.threads) as block:
                choose = RadixSelect(block, BlockScan(block), request.key_type)
                row, b, level = block.index, ir.let(block.index // levels), ir.let(block.index % levels)
                length = request.length(level)
                count = ir.let(length // span * k + tirx.min(length % span, k))

                def to_result(slot: Expr, key: Expr, i: Expr) -> None:
                    best[b, level, slot] = select(key < last_key(request.key_type), positions[row, i], -1)

                with ir.when(count > 0):
                    choose(count, ir.let(tirx.min(count, k)), lambda i: keys[row, i], to_result)
                for slot in block.share(count, k):
                    best[b, level, slot] = -1
    return best.tensor
