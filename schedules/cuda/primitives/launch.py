"""Kernel launches, and a block's threads, shared memory and barriers.

Every thread of the block has to reach a barrier. TVM inserts none into these kernels.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import te, tirx
from tvm.script.ir_builder import tirx as T

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast

WARP = 32
_ALIGNMENT = 16


class Block:
    """The running block, as one of its threads sees it."""

    def __init__(self, index: Expr, thread: Expr, threads: int) -> None:
        self.index, self.thread, self.threads = index, thread, threads
        self.lane, self.warp, self.warps = thread % WARP, thread // WARP, threads // WARP
        self._buffers: list[tirx.Buffer] = []

    def shared(self, name: str, shape: int | Sequence[int], dtype: str) -> ir.Array:
        """Shared memory for the whole kernel."""
        shape = (shape,) if isinstance(shape, int) else shape
        buffer = tirx.decl_buffer([math.prod(shape)], dtype, name, scope="shared.dyn", layout=None)
        self._buffers.append(buffer)
        return ir.Array(buffer, shape)

    def allocate_shared(self) -> None:
        """Allocates the shared arrays as parts of one piece of memory.

        Given separate pieces, TVM would let them overlap, relying on barriers that it never inserted.
        """
        sizes = [int(b.ty.shape[0]) * bits_of(str(b.ty.dtype)) // 8 for b in self._buffers]
        *offsets, total = itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
        if not total:
            return
        memory = ir.allocate("shared", total, "uint8", "shared.dyn")
        # Unless its first and last bytes are mentioned, TVM trims the memory to the part that it sees in use.
        ir.do(tirx.call_extern("void", "(void)", tirx.address_of(memory[0]), tirx.address_of(memory[total - 1])))
        for buffer, offset in zip(self._buffers, offsets, strict=True):
            ir.alias(buffer, memory[offset])

    def sync(self) -> None:
        ir.do(tirx.call_extern("void", "__syncthreads"))

    def any(self, condition: Expr) -> Expr:
        """A barrier that also tells whether the condition holds for some thread."""
        return ir.let(tirx.call_extern("int32", "__syncthreads_or", cast(condition, "int32"))) != 0

    def count(self, condition: Expr) -> Expr:
        """A barrier that also counts the threads for which the condition holds."""
        return ir.let(tirx.call_extern("int32", "__syncthreads_count", cast(condition, "int32")))

    def strided(self, start: Expr, stop: Expr = None) -> Iterator[Expr]:
        """A block-stride loop: consecutive threads take consecutive indices, so their accesses coalesce."""
        start, stop = (0, start) if stop is None else (start, stop)
        return ir.loop(start + self.thread, stop, self.threads)


@contextmanager
def kernel(blocks: Expr, threads: int, resident: int = 1) -> Iterator[Block]:
    """Launches the body, unless the grid is empty.

    `resident` is the second argument of `__launch_bounds__`: registers are limited so that this many blocks fit one
    multiprocessor.
    """
    blocks = cast(blocks, "int32")
    index, thread = te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")
    block = Block(index.var, thread.var, threads)
    with ir.aside() as body:
        yield block
    grid = ir.host_let(tirx.max(blocks, 0))
    with (
        ir.when(grid > 0),
        T.attr(tirx.const(0), "hand_threaded", 0),
        T.attr(index, "thread_extent", grid),
        T.attr(thread, "thread_extent", threads),
        T.attr(tirx.const(0), "tirx.launch_bounds_min_blocks_per_sm", resident),
        # Unrolling is left to NVRTC, which keeps TVM's passes fast and the source short.
        T.attr(tirx.const(0), "pragma_unroll_explicit", 0),
    ):
        block.allocate_shared()
        ir.include(body.get())


def each(count: Expr, threads: int = 256) -> Iterator[Expr]:
    """A kernel with a thread for each number below `count`."""
    with kernel(tirx.ceildiv(count, threads), threads) as block:
        index = block.index * threads + block.thread
        with ir.when(index < count):
            yield index
