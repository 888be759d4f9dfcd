"""A warp and a block as `ThreadGroup`s."""

from typing import Any

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr
from tvm_vision.language.thread_group import AtomicOperation, ThreadGroup

from .block_scan import BlockScan
from .launch import WARP, Block
from .memory import atomic
from .warp import shuffle, sync_warp, warp_scan


class WarpGroup(ThreadGroup):
    def __init__(self, block: Block) -> None:
        self._block = block
        self.size = WARP
        self.rank = block.lane

    def sync(self) -> None:
        sync_warp()

    def scan(self, value: Expr) -> tuple[Expr, Expr]:
        value = ir.let(value)
        inclusive = warp_scan(self._block, value)
        return ir.let(inclusive - value), shuffle(inclusive, WARP - 1)

    def atomic(self, operation: AtomicOperation, array: ir.Array, index: Any, value: Expr) -> Expr:
        return atomic(operation, array[index], value)

    def compare_and_swap(self, array: ir.Array, index: Any, expected: Expr, value: Expr) -> Expr:
        return ir.let(tirx.call_extern(array.dtype, "atomicCAS", tirx.address_of(array[index]), expected, value))


class BlockGroup(WarpGroup):
    def __init__(self, block: Block) -> None:
        self._block = block
        self._scan = BlockScan(block)
        self.size = block.threads
        self.rank = block.thread

    def sync(self) -> None:
        self._block.sync()

    def scan(self, value: Expr) -> tuple[Expr, Expr]:
        return self._scan(value)
