"""Sorting in two launches: each span of a row becomes a sorted run, and then each item is looked up in the other runs.

That is more work than a radix sort, but the whole GPU shares it. If only the first k items of a row are wanted, a run
holds only the first k of its span.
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

    def __init__(self, program: ir.Program, rows: Segments, config: SortConfig, span: Expr, may_merge: Expr) -> None:
        selected = 0 if rows.top_k is None else config.blocks * config.span_tile.size
        room = tirx.min(product(rows.count, rows.length), max(config.counted_items, config.merged_items, selected))
        room = select(may_merge, room, 0)
        self._keys = program.array("run_keys", (room,), rows.key_type)
        self._indices = program.array("run_indices", (room,), "int32")
        self._rows, self._config, self._span = rows.evaluated(), config, ir.host_let(span)
        length, wanted = self._rows.length, self._rows.wanted
        self._count, self._run = (
            ir.host_let(tirx.ceildiv(length, self._span)),
            ir.host_let(tirx.min(self._span, wanted)),
        )
        self._total = ir.host_let(length // self._span * self._run + tirx.min(length % self._span, self._run))

    def make_by_counting(self) -> None:
        """A block ranks 32 neighbouring items, one in each lane, and its warps share the counting."""
        rows, span, run_blocks = self._rows, self._span, tirx.ceildiv(self._rows.length, WARP)
        longest = self._config.longest_counted_run
        with kernel(rows.count * run_blocks, self._config.count_threads) as block:
            keys, add_up = block.shared("keys", longest, rows.key_type), LaneSums(block)
            row, group = ir.let(block.index // run_blocks), ir.let(block.index % run_blocks)
            number, index = ir.let(group * WARP // span), group * WARP + block.lane
            start = ir.let(number * span)
            count = ir.let(tirx.min(rows.length - start, span))
            for part in ir.unroll(longest // block.threads):
                slot = part * block.threads + block.thread
                key = ir.let(rows.key(row, start + tirx.min(slot, count - 1)))
                keys[slot] = select(slot < count, key, last_key(rows.key_type))
            block.sync()
            key, before = ir.let(keys[index - start]), ir.variable(0)
            for base in ir.loop(block.warp * WARP, count, block.threads):
                for i in ir.unroll(WARP):
                    before.value += cast(precedes(keys[base + i], start + base + i, key, index), "int32")
            rank = add_up(before.value)
            with ir.when(block.warp == 0, index < rows.length, rank < self._run):
                self._put(row, number, rank, key, index)

    def make_by_sorting(self) -> None:
        """A block selects what is wanted of its span, which has to fit a tile, and sorts that."""
        rows, shape = self._rows, self._config.span_tile
        with kernel(rows.count * self._count, shape.threads, resident=1024 // shape.threads) as block:
            tile, offsets = Tile(block, shape.items, rows.key_type), block.shared("offsets", shape.size, "int32")
            span, run, runs = self._span, self._run, self._count
            row, number = ir.let(block.index // runs), ir.let(block.index % runs)
            start = ir.let(number * span)
            count = ir.let(tirx.min(span, rows.length - start))

            def key_at(offset: Expr) -> Expr:
                return rows.key(row, start + offset)

            def to_tile(slot: Expr, key: Expr, offset: Expr) -> None:
                tile.keys[slot], offsets[slot] = key, offset

            with ir.cases() as case:
                if rows.top_k is not None:
                    with case(count > run):
                        RadixSelect(block, tile.scan, rows.key_type)(count, run, key_at, to_tile)
                with case():
                    tile.fill(tile.keys, count, key_at)
                    tile.fill(offsets, count, lambda offset: offset)
            count = ir.let(tirx.min(count, run))
            tile.sort(count)
            for rank in block.share(count):
                slot = ir.let(tile.order[rank])
                self._put(row, number, rank, ir.let(tile.keys[slot]), ir.let(start + offsets[slot]))

    def merge(self) -> None:
        """A block ranks 32 neighbours of one run, and its warps share the other runs."""
        rows, keys, run_blocks = self._rows, self._keys, tirx.ceildiv(self._run, WARP)
        with (
            ir.when(self._count > 1),
            kernel(rows.count * self._count * run_blocks, self._config.merge_threads) as block,
        ):
            add_up, scan = LaneSums(block), BlockScan(block)
            run, runs, total = self._run, self._count, self._total
            own, row = ir.let(block.index % runs), ir.let(block.index // runs % rows.count)
            first = ir.let(block.index // runs // rows.count * WARP)
            length = ir.let(tirx.min(total - own * run, run))

            def count_before(slot: Expr, team: Expr, teams: int) -> Expr:
                key, before = ir.let(keys[row * total + own * run + slot]), ir.variable(0)
                for other in ir.loop(team, runs, teams):
                    start = ir.let(other * run)
                    before.value += count_leading(
                        select(other == own, 0, tirx.min(total - start, run)),
                        lambda i: precedes(keys[row * total + start + i], other, key, own),
                        self._config.merge_ways,
                    )
                return before.value

            is_needed = ir.variable(first < length)
            if rows.top_k is not None:
                # With many runs, most blocks have no wanted item. Ranking just the block's first item shows that.
                with ir.when(is_needed.value, runs > 2 * block.warps):
                    is_needed.value = first + scan(count_before(first, block.thread, block.threads))[1] < rows.top_k
            with ir.when(is_needed.value):
                slot = ir.let(tirx.min(first + block.lane, length - 1))
                index = ir.let(self._indices[row * total + own * run + slot])
                rank = add_up(count_before(slot, block.warp, block.warps)) + slot
                with ir.when(block.warp == 0, first + block.lane < length):
                    rows.emit_if_wanted(row, rank, index)

    def _put(self, row: Expr, number: Expr, rank: Expr, key: Expr, index: Expr) -> None:
        with ir.cases() as case:
            with case(self._count == 1):
                self._rows.emit(row, rank, index)
            with case():
                position = ir.let(row * self._total + number * self._run + rank)
                self._keys[position], self._indices[position] = key, index
