"""Sorting rows of any length. The host picks a method from the sizes:

- Very short rows: a thread for each item counts the items before it.
- A few rows of moderate length: the whole GPU ranks items within runs by counting, then across runs by bisection.
  That is more work than a radix sort, but it takes two short launches.
- The first few of a long row: radix select in each span of the row, then among the spans' winners.
- Rows that fit a block: one launch, sorting in shared memory.
- Longer rows: a counting and a scattering launch for each digit, least significant first.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs
from tvm import te, tirx

from tvm_vision.ops.expr import Expr, bits_of, cast, dtype_of, product, select
from tvm_vision.ops.keys import last_key, precedes
from tvm_vision.ops.sorting import Sort

from .. import ir
from .radix import DIGIT_BITS, DIGITS, Scatter, Tile, TileShape, count_digits, digit_of
from .ranks import LaneSums, count_leading
from .select import Selector
from .threads import WARP, BlockScan, each, kernel

if TYPE_CHECKING:
    from . import CudaSchedule

_SHORT = 48


@attrs.frozen
class SortConfig:
    tiles: tuple[TileShape, ...] = (
        TileShape(64, 4),
        TileShape(128, 8),
        TileShape(256, 16),
        TileShape(512, 16),
        TileShape(1024, 16),
    )
    """For rows that fit a block, smallest first."""
    pass_tile: TileShape = TileShape(1024, 8)
    """For the passes over long rows, and for sorting what was selected."""
    blocks: int = 132
    """How many blocks long rows are spread over, all together."""
    counted_items: int = 65536
    """Up to this many items, in at most `counted_rows` rows, are ranked by counting."""
    counted_rows: int = 16
    run: int = 1024
    rank_threads: int = 512


@attrs.frozen(eq=False)
class Rows:
    """A sort, as the kernels see it. `emit(row, rank, index)` is called once for each rank that is wanted."""

    count: Expr
    length: Expr
    key_at: Callable[[Expr, Expr], Expr]
    key_bits: int
    emit: Callable[[Expr, Expr, Expr], None]
    first: Expr | None = None

    @property
    def key_type(self) -> str:
        return f"uint{max(self.key_bits, 32)}"

    @property
    def wanted(self) -> Expr:
        return self.length if self.first is None else self.first

    def key(self, row: Expr, index: Expr) -> Expr:
        return cast(self.key_at(row, index), self.key_type)

    def place(self, row: Expr, rank: Expr, index: Expr) -> None:
        with ir.when(True if self.first is None else rank < self.first):
            self.emit(row, rank, index)


def sort(request: Sort, schedule: "CudaSchedule") -> list[te.Tensor]:
    with ir.Program("sort") as program:
        results = [program.array(f"sorted_{p.name}", request.result_shape, dtype_of(p)) for p in request.payloads]

        def emit(row: Expr, rank: Expr, index: Expr) -> None:
            for result, payload in zip(results, request.payloads, strict=True):
                result[request.position(row, rank)] = payload[request.position(row, index)]

        def key_at(row: Expr, index: Expr) -> Expr:
            return request.keys[request.position(row, index)]

        bits = bits_of(dtype_of(request.keys))
        sort_rows(program, Rows(request.rows, request.length, key_at, bits, emit, request.first), schedule)
    return [result.tensor for result in results]


def sort_rows(program: ir.Program, rows: Rows, schedule: "CudaSchedule", alone: bool = False) -> None:
    """Adds a sort to a program. If there is only ever one row, `alone` leaves out the kernels for many."""
    config, room = schedule.config(SortConfig), schedule.shared_bytes
    tiles = [] if alone else [tile for tile in config.tiles if tile.shared_bytes(rows.key_type) <= room]
    pass_tile = config.pass_tile
    while pass_tile.shared_bytes(rows.key_type, tagged=True) + 8192 > room:
        pass_tile = attrs.evolve(pass_tile, threads=pass_tile.threads // 2)

    is_few = tirx.all(rows.count <= config.counted_rows, product(rows.count, rows.length) <= config.counted_items)
    with ir.when(rows.count > 0, rows.wanted > 0), ir.cases() as case:
        is_left = tirx.Not(is_few)
        with case(is_few):
            _rank_and_merge(program, rows, config, is_few)
        if not alone:
            with case(rows.length <= _SHORT):
                _rank_short(rows)
        if rows.first is not None:
            is_sparse = tirx.all(rows.first <= pass_tile.size, rows.length > 4096, rows.length // 2 >= rows.first)
            with case(is_sparse):
                _select_and_sort(program, rows, config, pass_tile, tirx.all(is_left, is_sparse))
            is_left = tirx.all(is_left, tirx.Not(is_sparse))
        for tile in tiles:
            with case(rows.length <= tile.size):
                _sort_in_block(rows, tile)
        with case():
            _sort_by_passes(
                program, rows, config, pass_tile, tirx.all(is_left, rows.length > (tiles[-1].size if tiles else 0))
            )


def _rank_short(rows: Rows) -> None:
    for item in each(rows.count * rows.length):
        row, index = item // rows.length, item % rows.length
        key, rank = ir.let(rows.key(row, index)), ir.variable(0)
        for other in ir.loop(rows.length):
            rank.value += cast(precedes(ir.let(rows.key(row, other)), other, key, index), "int32")
        rows.place(row, rank.value, index)


def _rank_and_merge(program: ir.Program, rows: Rows, config: SortConfig, is_used: Expr) -> None:
    """In both kernels a block ranks 32 neighbouring items, one in each lane, and its warps share the counting."""
    run, groups = config.run, tirx.ceildiv(rows.length, WARP)
    shape = select(tirx.all(is_used, rows.length > run), rows.count, 0), rows.length
    run_keys, run_indices = (
        program.array("run_keys", shape, rows.key_type),
        program.array("run_indices", shape, "int32"),
    )

    with kernel(rows.count * groups, config.rank_threads) as block:
        keys, add_up = block.shared("keys", run, rows.key_type), LaneSums(block)
        row, group = ir.let(block.index // groups), ir.let(block.index % groups)
        start, index = group // (run // WARP) * run, group * WARP + block.lane
        for part in ir.unroll(run // block.threads):
            slot = part * block.threads + block.thread
            key = ir.let(rows.key(row, tirx.min(start + slot, rows.length - 1)))
            keys[slot] = select(start + slot < rows.length, key, last_key(rows.key_type))
        block.sync()
        key, before = ir.let(keys[index - start]), ir.variable(0)
        for base in ir.loop(block.warp * WARP, tirx.min(rows.length - start, run), block.threads):
            for i in ir.unroll(WARP):
                before.value += cast(precedes(keys[base + i], start + base + i, key, index), "int32")
        rank = start + add_up(before.value)
        with ir.when(block.warp == 0, index < rows.length), ir.cases() as case:
            with case(rows.length <= run):
                rows.place(row, rank, index)
            with case():
                run_keys[row, rank], run_indices[row, rank] = key, index

    with ir.when(rows.length > run), kernel(rows.count * groups, config.rank_threads) as block:
        add_up = LaneSums(block)
        row, group = ir.let(block.index // groups), ir.let(block.index % groups)
        own, slot = group // (run // WARP) * run, group * WARP + block.lane
        key, index = (ir.let(array[row, tirx.min(slot, rows.length - 1)]) for array in (run_keys, run_indices))
        before = ir.variable(0)
        for start in ir.loop(block.warp * run, rows.length, block.warps * run):
            with ir.when(start != own):
                length = tirx.min(rows.length - start, run)
                before.value += count_leading(length, lambda i: precedes(run_keys[row, start + i], start, key, own))
        rank = add_up(before.value) + slot - own
        with ir.when(block.warp == 0, slot < rows.length):
            rows.place(row, rank, index)


def _sort_in_block(rows: Rows, shape: TileShape) -> None:
    with kernel(rows.count, shape.threads, resident=min(1024 // shape.threads, 16)) as block:
        tile = Tile(block, shape.items, rows.key_type)
        tile.fill(tile.keys, rows.length, lambda index: rows.key(block.index, index))
        tile.sort(rows.length)
        for rank in block.share(rows.wanted):
            rows.emit(block.index, rank, ir.let(cast(tile.order[rank], "int32")))


def _select_and_sort(program: ir.Program, rows: Rows, config: SortConfig, shape: TileShape, is_used: Expr) -> None:
    k = rows.first
    # Each span is several times longer than k, so that it hands on much less than it reads.
    spans = tirx.max(tirx.min(rows.length // tirx.max(k, 512) // 8, config.blocks // tirx.max(rows.count, 1)), 1)
    pool = select(is_used, rows.count, 0), spans * k
    pool_keys, pool_indices = (
        program.array("pool_keys", pool, rows.key_type),
        program.array("pool_indices", pool, "int32"),
    )

    with kernel(rows.count * spans, shape.threads) as block:
        choose = Selector(block, BlockScan(block), rows.key_type)
        row, span = ir.let(block.index // spans), ir.let(block.index % spans)
        start = ir.let(span * (rows.length // spans))
        count = ir.let(select(span < spans - 1, rows.length // spans, rows.length - start))

        def to_pool(position: Expr, key: Expr, index: Expr) -> None:
            pool_keys[row, span * k + position], pool_indices[row, span * k + position] = key, start + index

        choose(count, k, lambda index: rows.key(row, start + index), to_pool)

    with kernel(rows.count, shape.threads) as block:
        tile, slots = Tile(block, shape.items, rows.key_type), block.shared("slots", shape.size, "int32")
        choose = Selector(block, tile.scan, rows.key_type)

        def to_tile(position: Expr, key: Expr, slot: Expr) -> None:
            tile.keys[position], slots[position] = key, slot

        choose(spans * k, k, lambda slot: pool_keys[block.index, slot], to_tile)
        tile.sort(k)
        for rank in block.share(k):
            rows.emit(block.index, rank, ir.let(pool_indices[block.index, slots[tile.order[rank]]]))


def _sort_by_passes(program: ir.Program, rows: Rows, config: SortConfig, shape: TileShape, is_used: Expr) -> None:
    """A block has a span of the row. It finds its place from the others' counts, so no block waits for another."""
    passes, tiles = rows.key_bits // DIGIT_BITS, tirx.ceildiv(rows.length, shape.size)
    span = tirx.max(tirx.ceildiv(tiles, tirx.max(config.blocks // tirx.max(rows.count, 1), 1)), 1) * shape.size
    spans, used_rows = tirx.ceildiv(rows.length, span), select(is_used, rows.count, 0)
    counts = program.array("digit_counts", (used_rows, spans, DIGITS), "int32")
    keys, indices = (
        [program.array(f"{name}{side}", (used_rows, rows.length), dtype) for side in range(2)]
        for name, dtype in (("pass_keys", rows.key_type), ("pass_indices", "int32"))
    )

    def read(step: Expr, row: Expr, use: Callable[[Callable[[Expr], Expr], Callable[[Expr], Expr]], None]) -> None:
        """Calls `use(key_at, index_at)` with the source of this pass."""
        with ir.cases() as case:
            with case(step == 0):
                use(lambda i: rows.key(row, i), lambda i: i)
            for side in range(min(passes - 1, 2)):
                with case(step % 2 != side):
                    use(lambda i: keys[side][row, i], lambda i: indices[side][row, i])

    for step in ir.host_loop(passes):
        shift = step * DIGIT_BITS
        with kernel(rows.count * spans, shape.threads) as block:
            histogram = block.shared("histogram", DIGITS, "int32")
            row, own = ir.let(block.index // spans), ir.let(block.index % spans)
            start, stop = own * span, own * span + tirx.min(span, rows.length - own * span)
            read(
                step,
                row,
                lambda key_at, _: count_digits(block, histogram, start, stop, lambda i: digit_of(key_at(i), shift)),
            )
            for digit in block.share(DIGITS):
                counts[row, own, digit] = histogram[digit]

        with kernel(rows.count * spans, shape.threads) as block:
            tile = Tile(block, shape.items, rows.key_type)
            scatter = Scatter(tile)
            row, own = ir.let(block.index // spans), ir.let(block.index % spans)
            _find_offsets(scatter, spans, own, lambda other, digit: counts[row, other, digit])

            def load(base: Expr, count: Expr) -> None:
                def use(key_at: Callable[[Expr], Expr], index_at: Callable[[Expr], Expr]) -> None:
                    tile.fill(tile.keys, count, lambda i: key_at(base + i))
                    tile.fill(scatter.tags, count, lambda i: index_at(base + i))

                read(step, row, use)

            def put(position: Expr, key: Expr, index: Expr) -> None:
                with ir.cases() as case:
                    with case(step == passes - 1):
                        rows.place(row, position, index)
                    for side in range(min(passes - 1, 2)):
                        with case(step % 2 == side):
                            keys[side][row, position], indices[side][row, position] = key, index

            scatter(own * span, own * span + tirx.min(span, rows.length - own * span), shift, load, put)


def _find_offsets(scatter: Scatter, spans: Expr, own: Expr, count_at: Callable[[Expr, Expr], Expr]) -> None:
    """A span's items go after all lower digits, and after the same digit in earlier spans."""
    block, teams, batch = scatter.tile.block, scatter.tile.block.threads // DIGITS, 16
    sums = block.shared("sums", (2, teams, DIGITS), "int32")
    team, digit = block.thread // DIGITS, block.thread % DIGITS
    earlier, total = ir.variable(0), ir.variable(0)
    for base in ir.loop(team, spans, teams * batch):
        for i in ir.unroll(batch):
            other = base + i * teams
            count = ir.let(count_at(tirx.min(other, spans - 1), digit))
            earlier.value += select(other < own, count, 0)
            total.value += select(other < spans, count, 0)
    sums[0, team, digit], sums[1, team, digit] = earlier.value, total.value
    block.sync()
    lower, _ = scatter.tile.scan(select(team == 0, sum(sums[1, t, digit] for t in range(teams)), 0))
    with ir.when(team == 0):
        scatter.offsets[digit] = lower + sum(sums[0, t, digit] for t in range(teams))
