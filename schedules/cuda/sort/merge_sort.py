"""A k-way merge sort in two launches: each chunk of a row becomes a sorted run, and each item is ranked in the others.

That is more work than a radix sort, but it uses the whole GPU even for one row. For a top-k, a run holds only the best
k of its chunk.
"""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, product, select
from tvm_vision.ops.sort.keys import last_key, precedes

from ..primitives.block_radix_select import RadixSelect
from ..primitives.block_radix_sort import Tile
from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import LaneSums, count_leading
from ..primitives.launch import WARP, kernel
from .config import SortConfig
from .segments import Segments


class MergeSort:
    """The runs of every row, one after another. A row with only one run is written straight to the result."""

    def __init__(self, program: ir.Program, rows: Segments, config: SortConfig, chunk: Expr, may_merge: Expr) -> None:
        selected = 0 if rows.top_k is None else config.blocks * config.chunk_tile.size
        capacity = tirx.min(
            product(rows.count, rows.length), max(config.rank_sort_items, config.radix_sort_items, selected)
        )
        capacity = select(may_merge, capacity, 0)
        self._keys = program.array("run_keys", (capacity,), rows.key_type)
        self._indices = program.array("run_indices", (capacity,), "int32")
        self._rows = rows.evaluated()
        self._config = config
        self._chunk = ir.host_let(chunk)
        length = self._rows.length
        wanted = self._rows.k
        self._count = ir.host_let(tirx.ceildiv(length, self._chunk))
        self._run = ir.host_let(tirx.min(self._chunk, wanted))
        self._total = ir.host_let(length // self._chunk * self._run + tirx.min(length % self._chunk, self._run))

    def rank_sort_runs(self) -> None:
        """A block ranks 32 neighboring items, one in each lane, and its warps split the comparisons."""
        rows = self._rows
        chunk = self._chunk
        run_blocks = tirx.ceildiv(self._rows.length, WARP)
        longest = self._config.max_rank_sort_run
        with kernel(rows.count * run_blocks, self._config.rank_sort_threads) as block:
            keys = block.shared("keys", longest, rows.key_type)
            lane_sums = LaneSums(block)
            row, group = ir.let(block.index // run_blocks), ir.let(block.index % run_blocks)
            number = ir.let(group * WARP // chunk)
            index = group * WARP + block.lane
            start = ir.let(number * chunk)
            count = ir.let(tirx.min(rows.length - start, chunk))
            for part in ir.unroll(longest // block.threads):
                slot = part * block.threads + block.thread
                key = ir.let(rows.key(row, start + tirx.min(slot, count - 1)))
                keys[slot] = select(slot < count, key, last_key(rows.key_type))
            block.sync()
            key = ir.let(keys[index - start])
            before = ir.variable(0)
            for base in ir.loop(block.warp * WARP, count, block.threads):
                for i in ir.unroll(WARP):
                    before.value += cast(precedes(keys[base + i], start + base + i, key, index), "int32")
            rank = lane_sums(before.value)
            with ir.when(block.warp == 0, index < rows.length, rank < self._run):
                self._put(row, number, rank, key, index)

    def radix_sort_runs(self) -> None:
        """A block selects the top k of its chunk, which have to fit a tile, and sorts them."""
        rows = self._rows
        shape = self._config.chunk_tile
        with kernel(rows.count * self._count, shape.threads, resident=1024 // shape.threads) as block:
            tile = Tile(block, shape.items, rows.key_type)
            offsets = block.shared("offsets", shape.size, "int32")
            chunk = self._chunk
            run = self._run
            runs = self._count
            row, number = ir.let(block.index // runs), ir.let(block.index % runs)
            start = ir.let(number * chunk)
            count = ir.let(tirx.min(chunk, rows.length - start))

            def key_at(offset: Expr) -> Expr:
                return rows.key(row, start + offset)

            def to_tile(slot: Expr, key: Expr, offset: Expr) -> None:
                tile.keys[slot] = key
                offsets[slot] = offset

            with ir.cases() as case:
                if rows.top_k is not None:
                    with case(count > run):
                        RadixSelect(block, tile.scan, rows.key_type)(count, run, key_at, to_tile)
                with case():
                    tile.fill(tile.keys, count, key_at)
                    tile.fill(offsets, count, lambda offset: offset)
            count = ir.let(tirx.min(count, run))
            tile.sort(count)
            for rank in block.strided(count):
                slot = ir.let(tile.order[rank])
                self._put(row, number, rank, ir.let(tile.keys[slot]), ir.let(start + offsets[slot]))

    def merge(self) -> None:
        """A block ranks 32 consecutive items of one run, and its warps split the other runs."""
        rows = self._rows
        keys = self._keys
        run_blocks = tirx.ceildiv(self._run, WARP)
        with (
            ir.when(self._count > 1),
            kernel(rows.count * self._count * run_blocks, self._config.merge_threads) as block,
        ):
            lane_sums = LaneSums(block)
            scan = BlockScan(block)
            run = self._run
            runs = self._count
            total = self._total
            own_run = ir.let(block.index % runs)
            row = ir.let(block.index // runs % rows.count)
            first = ir.let(block.index // runs // rows.count * WARP)
            length = ir.let(tirx.min(total - own_run * run, run))

            def count_before(slot: Expr, first_run: Expr, run_step: int) -> Expr:
                key = ir.let(keys[row * total + own_run * run + slot])
                before = ir.variable(0)
                for other in ir.loop(first_run, runs, run_step):
                    start = ir.let(other * run)
                    before.value += count_leading(
                        select(other == own_run, 0, tirx.min(total - start, run)),
                        lambda i: precedes(keys[row * total + start + i], other, key, own_run),
                        self._config.merge_ways,
                    )
                return before.value

            is_needed = ir.variable(first < length)
            if rows.top_k is not None:
                # With many runs, most blocks hold no item of the top k. Ranking just the block's first item shows that.
                with ir.when(is_needed.value, runs > 2 * block.warps):
                    is_needed.value = first + scan(count_before(first, block.thread, block.threads))[1] < rows.top_k
            with ir.when(is_needed.value):
                slot = ir.let(tirx.min(first + block.lane, length - 1))
                index = ir.let(self._indices[row * total + own_run * run + slot])
                rank = lane_sums(count_before(slot, block.warp, block.warps)) + slot
                with ir.when(block.warp == 0, first + block.lane < length):
                    rows.emit_if_in_top_k(row, rank, index)

    def _put(self, row: Expr, number: Expr, rank: Expr, key: Expr, index: Expr) -> None:
        with ir.cases() as case:
            with case(self._count == 1):
                self._rows.emit(row, rank, index)
            with case():
                position = ir.let(row * self._total + number * self._run + rank)
                self._keys[position], self._indices[position] = key, index
