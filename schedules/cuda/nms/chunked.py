"""Greedy suppression of lists, in memory that is linear in their length. Short ones go to `single_block.py`.

The sorted boxes are taken a chunk at a time, with two launches for each. The first spreads over the whole GPU: it
tests the chunk against the boxes kept so far, and records each box's suppressors: the earlier boxes of the chunk that
would suppress it if they were kept. The second gives each image one block, which decides a box as soon as all its
suppressors are decided. That takes as many rounds as the longest chain of suppressors, where a serial scan takes one
for every box.
"""

from collections.abc import Iterator
from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select
from tvm_vision.ops.boxes.boxes import columns_at
from tvm_vision.ops.nms.greedy import Suppress
from tvm_vision.ops.sort.keys import passes, score_key

from ..boxes.tile import BoxTile, Candidate
from ..primitives.bits import bit, first_bits, has_bit, pop_bit
from ..primitives.block_scan import BlockScan
from ..primitives.launch import WARP, each, kernel
from ..primitives.memory import atomic, load_together, write_through
from ..primitives.warp import ballot
from ..schedule import CudaSchedule
from ..sort.dispatch import sort_rows
from ..sort.segments import Segments
from .single_block import suppress_in_block
from .warp_greedy import settle

_TILE = 128
_WORDS = _TILE // WARP
_LONGEST_CHUNK = 32 * _TILE
"""One word has a bit for each tile of a chunk."""


@attrs.frozen
class SuppressConfig:
    chunk: int = _LONGEST_CHUNK
    early_chunk: int = 1024
    """The least size of the first `early_chunks`. They shrink with a low limit, which is often reached in them."""
    early_chunks: int = 3
    kept_blocks: int = 32
    """How many blocks share the kept boxes, for each tile of the chunk."""
    parts: int = 2
    """How many threads share a box's tests against one tile: 1, 2 or 4."""
    decide_threads: int = 1024
    short: int = 320
    """The longest list that goes to `single_block.py`."""

    search_space: ClassVar = {
        "parts": (1, 2, 4),
        "chunk": (2048, 4096),
        "early_chunk": (1024, 2048),
        "early_chunks": (1, 3),
        "kept_blocks": (16, 32, 64),
        "short": (256, 320, 512),
    }


@CudaSchedule.program(Suppress)
def suppress(request: Suppress, schedule: CudaSchedule) -> tuple[te.Tensor, te.Tensor]:
    config, (batch, n) = schedule.config(SuppressConfig), request.scores.shape
    with ir.Program("suppress") as program:
        indices = program.array("indices", (batch, request.limit), "int64")
        # Each count is written once and never read, because a caller may be watching it in the host's memory.
        counts = program.array("count", (batch,), "int32")
        with ir.cases() as case:
            with case(request.limit == 0):
                for b in each(batch):
                    counts[b] = 0
            with case(n <= config.short):
                suppress_in_block(request, indices, counts, config.short)
            with case():
                lists = _Lists(program, request, config, indices, counts)
                lists.sort(program, schedule)
                for start, size in _chunks(lists.length, lists.limit, config):
                    lists.compare(start, size)
                    lists.decide(start, size)
    return indices.tensor, counts.tensor


def _chunks(length: Expr, limit: Expr, config: SuppressConfig) -> Iterator[tuple[Expr, Expr]]:
    """A loop over (start, size)."""
    early = ir.host_let(tirx.min(tirx.max(tirx.min(limit, config.chunk) * 2, config.early_chunk), config.chunk))
    early_count = ir.host_let(tirx.min(tirx.ceildiv(length, early), config.early_chunks))
    for i in ir.host_loop(early_count + tirx.ceildiv(tirx.max(length - early_count * early, 0), config.chunk)):
        start = tirx.min(i, early_count) * early + tirx.max(i - early_count, 0) * config.chunk
        yield ir.host_let(start), ir.host_let(tirx.min(select(i < early_count, early, config.chunk), length - start))


class _Lists:
    """Every image's boxes in order of score, and what is known about them."""

    def __init__(
        self, program: ir.Program, request: Suppress, config: SuppressConfig, indices: ir.Array, counts: ir.Array
    ) -> None:
        self.request, self.config, self.indices, self.final_count = request, config, indices, counts
        self.batch, n = request.scores.shape
        length = n if request.top_k is None else request.top_k
        self.length, self.limit = ir.host_let(length), ir.host_let(request.limit)
        self.group_type = None if request.groups is None else dtype_of(request.groups)
        images = select(n > config.short, self.batch, 0)
        shape, tiles = (images, length), tirx.ceildiv(tirx.min(length, config.chunk), _TILE)
        self.count = program.array("count_so_far", (images,), "int32")
        self.kept = program.array("kept_ranks", (images, request.limit), "int32")
        self.order = program.array("order", shape, "int32")
        """The index of each rank, or -1 from the first score that fails."""
        self.boxes = program.array("sorted_boxes", (*shape, request.boxes.shape[2]), dtype_of(request.boxes))
        self.groups = program.array("sorted_groups", shape, self.group_type) if self.group_type else None
        self.is_beaten = program.array("is_beaten", shape, "int32")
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
            self.is_beaten[b, rank], self.suppressor_tiles[b, rank] = 0, 0
            with ir.when(rank < self.limit):
                self.indices[b, rank] = -1
            with ir.when(rank == 0):
                self.count[b] = 0

        def key_at(b: Expr, index: Expr) -> Expr:
            return score_key(ir.let(request.scores[b, index]))

        rows = Segments(
            self.batch, request.scores.shape[1], key_at, bits_of(dtype_of(request.scores)), emit, request.top_k
        )
        sort_rows(program, rows, schedule, single_row=isinstance(self.batch, tirx.IntImm) and self.batch.value == 1)

    def compare(self, start: Expr, size: Expr) -> None:
        """A block tests one tile of the chunk, against an earlier tile or against its share of the kept boxes."""
        request, parts, tiles = self.request, self.config.parts, tirx.ceildiv(size, _TILE)
        sharers = tirx.min(tirx.ceildiv(tirx.min(start, self.limit), _TILE), self.config.kept_blocks)
        with kernel(self.batch * tiles * (tiles + sharers), _TILE * parts, resident=8 // parts) as block:
            tiles, sharers = ir.let(tiles), ir.let(sharers)
            tile = BoxTile(block, _TILE, request.overlap, self.boxes.dtype, self.group_type)
            b, own = ir.let(block.index // (tiles + sharers) // tiles), ir.let(block.index // (tiles + sharers) % tiles)
            other, row = ir.let(block.index % (tiles + sharers)), own * _TILE + block.thread % _TILE
            rank, part = start + tirx.min(row, size - 1), block.thread // _TILE
            with ir.when(tirx.any(other <= own, other >= tiles)):
                count, first = ir.let(self.count[b]), ir.let(self.order[b, start + own * _TILE])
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
                        for base in ir.loop((other - tiles) * _TILE, count, sharers * _TILE):
                            left = ir.let(tirx.min(count - base, _TILE))
                            with ir.when(block.thread < left):
                                tile.put(self._read(b, ir.let(self.kept[b, base + block.thread])))
                            block.sync()
                            with ir.when(tile.suppresses(box, left, part, parts)):
                                self.is_beaten[b, rank] = 1
                            block.sync()

    def decide(self, start: Expr, size: Expr) -> None:
        """Decides the chunk's boxes, one to a thread, and appends those that are not suppressed to the kept boxes."""
        with kernel(self.batch, self.config.decide_threads) as block:
            b, limit, scan = block.index, self.limit, BlockScan(block)
            kept_bits, open_bits = (block.shared(name, _LONGEST_CHUNK // WARP, "uint32") for name in ("kept", "open"))
            count, done = ir.variable(self.count[b]), ir.variable(0)
            for word in block.share(_LONGEST_CHUNK // WARP):
                kept_bits[word], open_bits[word] = 0, 0
            block.sync()
            with ir.repeat(done.value < size, count.value < limit):
                row = ir.let(done.value + block.thread)
                rank, word = start + tirx.min(row, size - 1), row // WARP
                index, is_beaten = ir.let(self.order[b, rank]), ir.let(self.is_beaten[b, rank])
                walk = _SuppressorWalk(self, b, row, ir.let(self.suppressor_tiles[b, rank]), row < size)
                is_open, kept = ir.variable(tirx.all(row < size, index >= 0, is_beaten == 0)), ir.variable(0, "uint32")
                is_unsettled = ir.variable(True)
                with ir.repeat(is_unsettled.value):
                    undecided = ballot(is_open.value)
                    with ir.when(block.lane == 0):
                        kept_bits[word], open_bits[word] = kept.value, undecided
                    block.sync()
                    is_clear = walk.advance(is_open, kept_bits, open_bits)
                    settle(block, walk.in_warp, is_open, is_clear, kept)
                    is_unsettled.value = block.any(is_open.value)
                with ir.when(block.lane == 0):
                    kept_bits[word], open_bits[word] = kept.value, 0
                before, total = scan(has_bit(kept.value, block.lane))
                with ir.when(has_bit(kept.value, block.lane), count.value + before < limit):
                    self.indices[b, count.value + before], self.kept[b, count.value + before] = index, rank
                count.value = tirx.min(count.value + total, limit)
                done.value += block.threads
            with ir.when(block.thread == 0):
                self.count[b] = count.value
                with ir.when(start + size == self.length):
                    write_through(self.final_count[b], count.value)

    def _read(self, b: Expr, rank: Expr) -> Candidate:
        group = self.groups[b, rank] if self.groups else None
        return Candidate.read(self.request.overlap, self.boxes, b, rank, group=group)


class _SuppressorWalk:
    """Checks a box's suppressors in other warps, a tile at a time. It stays at a tile until all suppressors there are
    decided."""

    def __init__(self, lists: _Lists, b: Expr, row: Expr, tiles: Expr, exists: Expr) -> None:
        self._read = lambda tile, word: lists.suppressors[b, tile, row, word]
        self._own_word = row // WARP
        self._left, self._tile = ir.variable(select(exists, tiles, 0)), ir.variable(0)
        self._suppressors = ir.local("suppressors", _WORDS, "uint32")
        for word in ir.unroll(_WORDS):
            self._suppressors[word] = 0
        own = self._read(row // _TILE, self._own_word % _WORDS)
        self.in_warp = ir.let(tirx.if_then_else(has_bit(self._left.value, row // _TILE), own, cast(0, "uint32")))

    def advance(self, is_open: ir.Variable, kept_bits: ir.Array, open_bits: ir.Array) -> Expr:
        """Clears `is_open` if a suppressor was kept. Returns whether every suppressor has been suppressed."""
        is_clear, is_waiting = ir.variable(False), ir.variable(False)
        with ir.repeat(is_open.value, tirx.Not(is_clear.value), tirx.Not(is_waiting.value)), ir.cases() as case:
            with case(self._any_in(kept_bits)):
                is_open.value = False
            with case(self._any_in(open_bits)):
                is_waiting.value = True
            with case(self._left.value == 0):
                is_clear.value = True
            with case():
                self._tile.value = pop_bit(self._left)
                for word, suppressors in enumerate(load_together(self._read(self._tile.value, 0), _WORDS)):
                    self._suppressors[word] = select(self._tile.value * _WORDS + word == self._own_word, 0, suppressors)
        return ir.let(is_clear.value)

    def _any_in(self, bits: ir.Array) -> Expr:
        common = cast(0, "uint32")
        for word in range(_WORDS):
            common |= self._suppressors[word] & bits[self._tile.value * _WORDS + word]
        return common != 0
