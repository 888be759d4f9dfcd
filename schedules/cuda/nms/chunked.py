"""Greedy NMS of long lists: a chunked bit-mask algorithm with linear memory. Short lists go to `single_block.py`.

The sorted boxes are processed a chunk at a time, with two launches for each. The first uses the whole GPU: it tests the
chunk against the boxes kept so far, and records each box's suppressors, which are the earlier boxes of the chunk that
would suppress it if they were kept. The second has one block for each image, and iterates to a fixed point: a box is
decided as soon as all its suppressors are. That takes as many rounds as the longest chain of suppressors, where a
serial scan takes one for every box.
"""

from collections.abc import Iterator
from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select
from tvm_vision.ops.boxes.boxes import columns_at
from tvm_vision.ops.nms.greedy import Suppress
from tvm_vision.ops.sort.keys import last_key, passes, precedes, score_key

from ..boxes.tile import BoxTile, Candidate
from ..primitives.bits import bit, first_bits, has_bit, pop_bit
from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import LaneSums
from ..primitives.launch import WARP, each, kernel
from ..primitives.memory import atomic, load_vector, store_through
from ..primitives.warp import ballot, shuffle
from ..schedule import CudaSchedule
from ..sort.dispatch import sort_rows
from ..sort.segments import Segments
from .single_block import suppress_in_block
from .warp_greedy import decide_in_warp

_RANK_SORT_THREADS = 256
_TILE = 128
_WORDS = _TILE // WARP
_MAX_CHUNK = 32 * _TILE
"""The limit of a 32-bit mask with a bit for each tile of a chunk."""


@attrs.frozen
class NmsConfig:
    chunk: int = _MAX_CHUNK
    early_chunk: int = 1024
    """The minimum size of the first `early_chunks`. They shrink with a low limit, which is often reached in them."""
    early_chunks: int = 3
    kept_blocks: int = 32
    """How many blocks split the kept boxes, for each tile of the chunk."""
    threads_per_box: int = 2
    """How many threads split a box's tests against one tile: 1, 2 or 4."""
    decide_threads: int = 1024
    single_block_length: int = 320
    """The longest list for `single_block.py`. Picked by hand; the benchmark's smallest `nms` row is just below it."""

    search_space: ClassVar = {
        "threads_per_box": (1, 2, 4),
        "chunk": (2048, 4096),
        "early_chunk": (1024, 2048),
        "early_chunks": (1, 3),
        "kept_blocks": (16, 32, 64),
        "single_block_length": (256, 320, 512),
    }


@CudaSchedule.program(Suppress)
def suppress(request: Suppress, schedule: CudaSchedule) -> tuple[te.Tensor, te.Tensor]:
    config = schedule.config(NmsConfig)
    batch, n = request.scores.shape
    with ir.Program("suppress") as program:
        indices = program.array("indices", (batch, request.limit), "int64")
        # Each count is written once and never read, because the caller may be polling it in pinned host memory.
        counts = program.array("count", (batch,), "int32")
        with ir.cases() as case:
            with case(request.limit == 0):
                for b in each(batch):
                    counts[b] = 0
            with case(n <= config.single_block_length):
                suppress_in_block(request, indices, counts, config.single_block_length)
            with case():
                lists = _Lists(program, request, config, indices, counts)
                lists.sort(program, schedule)
                for start, size in _chunks(lists.length, lists.limit, config):
                    lists.compare(start, size)
                    lists.decide(start, size)
    return indices.tensor, counts.tensor


def _chunks(length: Expr, limit: Expr, config: NmsConfig) -> Iterator[tuple[Expr, Expr]]:
    """A loop over (start, size)."""
    early = ir.host_let(tirx.min(tirx.max(tirx.min(limit, config.chunk) * 2, config.early_chunk), config.chunk))
    early_count = ir.host_let(tirx.min(tirx.ceildiv(length, early), config.early_chunks))
    for i in ir.host_loop(early_count + tirx.ceildiv(tirx.max(length - early_count * early, 0), config.chunk)):
        start = tirx.min(i, early_count) * early + tirx.max(i - early_count, 0) * config.chunk
        yield ir.host_let(start), ir.host_let(tirx.min(select(i < early_count, early, config.chunk), length - start))


def _rank_sort(rows: Segments) -> None:
    """A block ranks 32 items, and its warps split the row. That is quadratic like NMS itself, and quick to compile."""
    words = ir.host_let(tirx.ceildiv(rows.length, WARP))
    with kernel(rows.count * words, _RANK_SORT_THREADS, resident=4) as block:
        row, own = ir.let(block.index // words), ir.let(block.index % words * WARP + block.lane)
        key = ir.let(rows.key(row, tirx.min(own, rows.length - 1)))
        before = ir.variable(0)
        for first in ir.loop(block.warp * WARP, rows.length, block.threads):
            other = first + block.lane
            others = ir.let(tirx.if_then_else(other < rows.length, rows.key(row, other), last_key(rows.key_type)))
            for lane in ir.unroll(WARP):
                before.value += cast(precedes(shuffle(others, lane), first + lane, key, own), "int32")
        rank = LaneSums(block)(before.value)
        with ir.when(block.warp == 0, own < rows.length):
            rows.emit_if_in_top_k(row, rank, own)


class _Lists:
    """Each image's boxes in order of score, and their state during NMS."""

    def __init__(
        self, program: ir.Program, request: Suppress, config: NmsConfig, indices: ir.Array, counts: ir.Array
    ) -> None:
        self.request = request
        self.config = config
        self.indices = indices
        self.final_count = counts
        self.batch, n = request.scores.shape
        length = n if request.top_k is None else request.top_k
        self.length = ir.host_let(length)
        self.limit = ir.host_let(request.limit)
        self.group_type = None if request.groups is None else dtype_of(request.groups)
        images = select(n > config.single_block_length, self.batch, 0)
        shape = (images, length)
        tiles = tirx.ceildiv(tirx.min(length, config.chunk), _TILE)
        self.count = program.array("count_so_far", (images,), "int32")
        self.kept = program.array("kept_ranks", (images, request.limit), "int32")
        self.order = program.array("order", shape, "int32")
        """The index of each rank, or -1 from the first score that fails."""
        self.boxes = program.array("sorted_boxes", (*shape, request.boxes.shape[2]), dtype_of(request.boxes))
        self.groups = program.array("sorted_groups", shape, self.group_type) if self.group_type else None
        self.is_suppressed = program.array("is_suppressed", shape, "int32")
        """Set when a box kept in an earlier chunk suppresses this one."""
        self.suppressor_tiles = program.array("suppressor_tiles", shape, "uint32")
        """A bit for each tile of its chunk that holds a suppressor of this box. Only those tiles have `suppressors`."""
        self.suppressors = program.array("suppressors", (images, tiles, tiles * _TILE, _WORDS), "uint32")

    def sort(self, program: ir.Program, schedule: CudaSchedule) -> None:
        request = self.request

        def emit(b: Expr, rank: Expr, index: Expr) -> None:
            *box, score = map(ir.let, (*columns_at(request.boxes, b, index), request.scores[b, index]))
            if self.groups and request.groups is not None:
                self.groups[b, rank] = request.groups[b, index]
            for corner, value in enumerate(box):
                self.boxes[b, rank, corner] = value
            self.order[b, rank] = select(passes(score, request.threshold), index, -1)
            self.is_suppressed[b, rank] = 0
            self.suppressor_tiles[b, rank] = 0
            with ir.when(rank < self.limit):
                self.indices[b, rank] = -1
            with ir.when(rank == 0):
                self.count[b] = 0

        def key_at(b: Expr, index: Expr) -> Expr:
            return score_key(ir.let(request.scores[b, index]))

        n = request.scores.shape[1]
        length = select(n > self.config.single_block_length, n, 0)  # So that short lists allocate no scratch memory.
        rows = Segments(self.batch, length, key_at, bits_of(dtype_of(request.scores)), emit, request.top_k)
        if request.is_preselected:
            _rank_sort(rows.evaluated())
        else:
            sort_rows(program, rows, schedule, single_row=isinstance(self.batch, tirx.IntImm) and self.batch.value == 1)

    def compare(self, start: Expr, size: Expr) -> None:
        """A block tests one tile of the chunk against an earlier tile, or against its part of the kept boxes."""
        request = self.request
        parts = self.config.threads_per_box
        tiles = tirx.ceildiv(size, _TILE)
        kept_blocks = tirx.min(tirx.ceildiv(tirx.min(start, self.limit), _TILE), self.config.kept_blocks)
        with kernel(self.batch * tiles * (tiles + kept_blocks), _TILE * parts, resident=8 // parts) as block:
            tiles = ir.let(tiles)
            kept_blocks = ir.let(kept_blocks)
            tile = BoxTile(block, _TILE, request.overlap, self.boxes.dtype, self.group_type)
            b = ir.let(block.index // (tiles + kept_blocks) // tiles)
            own = ir.let(block.index // (tiles + kept_blocks) % tiles)
            other = ir.let(block.index % (tiles + kept_blocks))
            row = own * _TILE + block.thread % _TILE
            rank = start + tirx.min(row, size - 1)
            part = block.thread // _TILE
            with ir.when(tirx.any(other <= own, other >= tiles)):
                count = ir.let(self.count[b])
                first = ir.let(self.order[b, start + own * _TILE])
                box = self._read(b, rank)
                with ir.when(count < self.limit, first >= 0), ir.cases() as case:
                    with case(other < tiles):
                        with ir.when(part == 0):
                            tile.put(self._read(b, start + tirx.min(other * _TILE + block.thread, size - 1)))
                        block.sync()
                        found = ir.variable(0, "uint32")
                        for word in ir.loop(part, _WORDS, parts):
                            earlier = select(row < size, row - other * _TILE - word * WARP, 0)
                            suppressors = tile.suppressors(box, word, first_bits(earlier))
                            self.suppressors[b, other, row, word] = suppressors
                            found.value |= suppressors
                        with ir.when(found.value != 0):
                            atomic("Or", self.suppressor_tiles[b, rank], bit(other))
                    with case():
                        for base in ir.loop((other - tiles) * _TILE, count, kept_blocks * _TILE):
                            left = ir.let(tirx.min(count - base, _TILE))
                            with ir.when(block.thread < left):
                                tile.put(self._read(b, ir.let(self.kept[b, base + block.thread])))
                            block.sync()
                            with ir.when(tile.suppresses(box, left, part, parts)):
                                self.is_suppressed[b, rank] = 1
                            block.sync()

    def decide(self, start: Expr, size: Expr) -> None:
        """Decides the chunk's boxes, one for each thread, and appends the survivors to the kept boxes."""
        with kernel(self.batch, self.config.decide_threads) as block:
            b = block.index
            limit = self.limit
            scan = BlockScan(block)
            kept_bits, undecided_bits = (
                block.shared(name, _MAX_CHUNK // WARP, "uint32") for name in ("kept", "undecided")
            )
            count = ir.variable(self.count[b])
            done = ir.variable(0)
            for word in block.strided(_MAX_CHUNK // WARP):
                kept_bits[word] = 0
                undecided_bits[word] = 0
            block.sync()
            with ir.repeat(done.value < size, count.value < limit):
                row = ir.let(done.value + block.thread)
                rank = start + tirx.min(row, size - 1)
                word = row // WARP
                index = ir.let(self.order[b, rank])
                is_suppressed = ir.let(self.is_suppressed[b, rank])
                suppressor_scan = _SuppressorScan(self, b, row, ir.let(self.suppressor_tiles[b, rank]), row < size)
                is_undecided = ir.variable(tirx.all(row < size, index >= 0, is_suppressed == 0))
                kept = ir.variable(0, "uint32")
                is_any_undecided = ir.variable(True)
                with ir.repeat(is_any_undecided.value):
                    undecided = ballot(is_undecided.value)
                    with ir.when(block.lane == 0):
                        kept_bits[word] = kept.value
                        undecided_bits[word] = undecided
                    block.sync()
                    is_clear = suppressor_scan.advance(is_undecided, kept_bits, undecided_bits)
                    decide_in_warp(block, suppressor_scan.in_warp, is_undecided, is_clear, kept)
                    is_any_undecided.value = block.any(is_undecided.value)
                with ir.when(block.lane == 0):
                    kept_bits[word] = kept.value
                    undecided_bits[word] = 0
                before, total = scan(has_bit(kept.value, block.lane))
                with ir.when(has_bit(kept.value, block.lane), count.value + before < limit):
                    self.indices[b, count.value + before] = index
                    self.kept[b, count.value + before] = rank
                count.value = tirx.min(count.value + total, limit)
                done.value += block.threads
            with ir.when(block.thread == 0):
                self.count[b] = count.value
                with ir.when(start + size == self.length):
                    store_through(self.final_count[b], count.value)

    def _read(self, b: Expr, rank: Expr) -> Candidate:
        group = self.groups[b, rank] if self.groups else None
        return Candidate.read(self.request.overlap, self.boxes, b, rank, group=group)


class _SuppressorScan:
    """Checks a box's suppressors in other warps, tile by tile. It stays at a tile until all of those are decided."""

    def __init__(self, lists: _Lists, b: Expr, row: Expr, tiles: Expr, exists: Expr) -> None:
        self._read = lambda tile, word: lists.suppressors[b, tile, row, word]
        self._own_word = row // WARP
        self._pending_tiles = ir.variable(select(exists, tiles, 0))
        self._tile = ir.variable(0)
        self._suppressors = ir.local("suppressors", _WORDS, "uint32")
        for word in ir.unroll(_WORDS):
            self._suppressors[word] = 0
        own = self._read(row // _TILE, self._own_word % _WORDS)
        self.in_warp = ir.let(
            tirx.if_then_else(has_bit(self._pending_tiles.value, row // _TILE), own, cast(0, "uint32"))
        )

    def advance(self, is_undecided: ir.Variable, kept_bits: ir.Array, undecided_bits: ir.Array) -> Expr:
        """Clears `is_undecided` if a suppressor was kept. Returns whether all suppressors have been suppressed."""
        is_clear = ir.variable(False)
        is_blocked = ir.variable(False)
        with ir.repeat(is_undecided.value, tirx.Not(is_clear.value), tirx.Not(is_blocked.value)), ir.cases() as case:
            with case(self._any_in(kept_bits)):
                is_undecided.value = False
            with case(self._any_in(undecided_bits)):
                is_blocked.value = True
            with case(self._pending_tiles.value == 0):
                is_clear.value = True
            with case():
                self._tile.value = pop_bit(self._pending_tiles)
                for word, suppressors in enumerate(load_vector(self._read(self._tile.value, 0), _WORDS)):
                    self._suppressors[word] = select(self._tile.value * _WORDS + word == self._own_word, 0, suppressors)
        return ir.let(is_clear.value)

    def _any_in(self, bits: ir.Array) -> Expr:
        common = cast(0, "uint32")
        for word in range(_WORDS):
            common |= self._suppressors[word] & bits[self._tile.value * _WORDS + word]
        return common != 0
