"""Greedy NMS of one crowded class by many blocks, within one launch. A task is one pass over a tile of candidates.

1. The first pass compacts a tile's candidates and rank-sorts them into a run.
2. Each further pass merges 16 runs, by ranking every item in the others.
3. The last pass decides all tiles at once. A task tests its boxes against the earlier boxes that are not yet known to
   be suppressed, and waits only for those that would suppress one of its own. It publishes its decisions as bit masks,
   and finds where its survivors go by counting the earlier bits. The task that reaches the limit cancels the rest.
"""

from typing import NamedTuple

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, select
from tvm_vision.ops.nms.greedy import SuppressClasses
from tvm_vision.ops.sort.keys import last_key, score_key

from ..boxes.tile import BoxTile, Candidate
from ..primitives.bits import bit, bit_length, count_bits, first_bits, has_bit, pop_bit
from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import count_before
from ..primitives.launch import WARP, Block
from ..primitives.memory import atomic, load_volatile
from ..primitives.warp import ballot
from ..primitives.work_sharing import JobBoard
from .marks import list_marked
from .warp_greedy import decide_in_warp

_WAY_BITS = 4
_WAYS = 1 << _WAY_BITS
_SEARCHES_IN_FLIGHT = 8
_KEPT, _SUPPRESSED = range(2)


class ClassArrays(NamedTuple):
    """The results of per-class NMS, the marks of the candidates, and the scratch memory of the owner blocks."""

    kept_keys: ir.Array
    kept_indices: ir.Array
    counts: ir.Array
    marks: ir.Array
    keys: ir.Array
    indices: ir.Array
    decisions: ir.Array
    """For every 32 ranks, the bits of the boxes known to be kept and of those known to be suppressed."""

    def split(self, n: Expr, owners: Expr, capacity: Expr, threads: int) -> "ClassArrays":
        """Gives each owner a part of the scratch memory. The passes of a sort alternate between its two sides."""
        keys, indices = (ir.Array(array.buffer, (owners, 2, capacity)) for array in (self.keys, self.indices))
        words = tirx.ceildiv(capacity, threads) * (threads // WARP)
        decisions = ir.Array(self.decisions.buffer, (owners, words, 2))
        marks = ir.Array(self.marks.buffer, (*self.marks.shape[:2], tirx.ceildiv(n, WARP)))
        return self._replace(marks=marks, keys=keys, indices=indices, decisions=decisions)


class CrowdedClass:
    """A job of the `JobBoard`: the `size` candidates of one class of one image, in its owner's scratch memory."""

    def __init__(
        self,
        block: Block,
        request: SuppressClasses,
        arrays: ClassArrays,
        tile: BoxTile,
        board: JobBoard,
        segment: Expr,
        size: Expr,
    ) -> None:
        self.block = block
        self.request = request
        self.arrays = arrays
        self.tile = tile
        self.size = size
        self.scan = BlockScan(block)
        classes = request.scores.shape[2]
        self.b, self.c = ir.let(segment // classes), ir.let(segment % classes)
        self.owner = ir.let(segment % arrays.keys.shape[0])
        self._board = board
        self._job = segment
        self._tiles = ir.let(tirx.ceildiv(size, block.threads))
        self.merges = ir.let(tirx.ceildiv(bit_length(cast(self._tiles - 1, "uint32")), _WAY_BITS))
        self._tasks = (self.merges + 2) * self._tiles

    def work(self) -> None:
        for task in self._board.tasks(self._job, self._tasks):
            number, tile = ir.let(task // self._tiles), ir.let(task % self._tiles)
            self._board.wait(self._job, number * self._tiles)
            with ir.cases() as case:
                with case(number == 0):
                    self._sort_run(tile)
                with case(number <= self.merges):
                    self._merge_runs(tile, number - 1)
                with case():
                    _TileDecision(self, tile).run()

    def wait(self) -> None:
        self._board.wait(self._job, self._tasks)

    def cancel(self) -> None:
        self._board.cancel(self._job, self._tasks)

    def _sort_run(self, tile: Expr) -> None:
        block = self.block
        arrays = self.arrays
        keys = block.shared("run_keys", block.threads, arrays.keys.dtype)
        listed = block.shared("run_indices", block.threads, "int32")
        first = ir.let(tile * block.threads)
        count = ir.let(tirx.min(self.size - first, block.threads))

        def put(position: Expr, index: Expr) -> None:
            listed[position - first] = index

        list_marked(block, self.scan, arrays.marks, (self.b, self.c), (first, first + count), put)
        index = ir.let(listed[tirx.min(block.thread, count - 1)])
        keys[block.thread] = score_key(ir.let(self.request.scores[self.b, index, self.c]))
        block.sync()
        with ir.when(block.thread < count):
            position = first + count_before(lambda i: keys[i], count, block.thread)
            arrays.keys[self.owner, 0, position] = keys[block.thread]
            arrays.indices[self.owner, 0, position] = index
        with ir.when(block.lane < 2):
            arrays.decisions[self.owner, tile * block.warps + block.warp, block.lane] = 0

    def _merge_runs(self, tile: Expr, number: Expr) -> None:
        """Earlier runs hold lower box indices, so they win ties."""
        block = self.block
        keys, indices = self.arrays.keys, self.arrays.indices
        side = ir.let(number % 2)
        length = ir.let(cast(block.threads, "int32") << number * _WAY_BITS)
        item = ir.let(tile * block.threads + block.thread)
        with ir.when(item < self.size):
            key, index = ir.let(keys[self.owner, side, item]), ir.let(indices[self.owner, side, item])
            own = ir.let(item // length)
            first = ir.let(own // _WAYS * _WAYS)
            stop = ir.let(tirx.min(first + _WAYS, tirx.ceildiv(self.size, length)))
            position = ir.variable(first * length + item % length)
            for base in ir.loop(first, stop, _SEARCHES_IN_FLIGHT):
                position.value += self._count_before(key, own, side, length, (base, stop))
            keys[self.owner, 1 - side, position.value] = key
            indices[self.owner, 1 - side, position.value] = index

    def _count_before(self, key: Expr, own: Expr, side: Expr, length: Expr, runs: tuple[Expr, Expr]) -> Expr:
        """Binary searches in the next few of a range of runs, other than `own`, in lockstep and without branches."""
        first, stop = runs
        found = ir.local("found", _SEARCHES_IN_FLIGHT, "int32")
        for i in ir.unroll(_SEARCHES_IN_FLIGHT):
            found[i] = 0
        step = ir.variable(length)
        with ir.repeat(step.value > 0):
            for i in ir.unroll(_SEARCHES_IN_FLIGHT):
                probe = ir.let(found[i] + step.value)
                item = ir.let(tirx.min(first + i, stop - 1) * length + probe - 1)
                other = ir.let(self.arrays.keys[self.owner, side, tirx.min(item, self.size - 1)])
                is_before = other < key + cast(first + i < own, self.arrays.keys.dtype)
                found[i] = select(tirx.all(is_before, probe <= length, item < self.size), probe, found[i])
            step.value = step.value >> 1
        total = ir.variable(0)
        for i in ir.unroll(_SEARCHES_IN_FLIGHT):
            total.value += select(tirx.all(first + i < stop, first + i != own), found[i], 0)
        return total.value


class _Suppressors:
    """A box's suppressors in a `BoxTile` that are still undecided, as a word for every 32 slots."""

    def __init__(self, block: Block, tile: BoxTile, box: Candidate, slots: Expr) -> None:
        self._words = ir.local("suppressors", block.warps, "uint32")
        self._nonzero = ir.variable(0, "uint32")
        slots = ir.let(slots)
        for word in ir.loop(tirx.ceildiv(slots, WARP)):
            self._words[word] = tile.suppressors(box, word, first_bits(slots - word * WARP))
            self._nonzero.value |= select(self._words[word] != 0, bit(word), 0)

    @property
    def exist(self) -> Expr:
        return self._nonzero.value != 0

    def pop(self, word: Expr) -> Expr:
        suppressors = ir.let(
            tirx.if_then_else(has_bit(self._nonzero.value, word), self._words[word], cast(0, "uint32"))
        )
        self._nonzero.value &= ~bit(word)
        return suppressors

    def update(self, decisions: ir.Array, is_undecided: ir.Variable) -> None:
        """Forgets the suppressors that were suppressed, and clears `is_undecided` if one was kept."""
        left = ir.variable(self._nonzero.value)
        with ir.repeat(left.value != 0):
            word = pop_bit(left)
            with ir.when((self._words[word] & decisions[word, _KEPT]) != 0):
                is_undecided.value = False
            with ir.when((self._words[word] & ~decisions[word, _SUPPRESSED]) == 0):
                self._nonzero.value &= ~bit(word)


class _TileDecision:
    """Decides one tile of the sorted candidates, with a box for each thread."""

    def __init__(self, crowd: CrowdedClass, tile: Expr) -> None:
        block = crowd.block
        self._crowd = crowd
        self._block = block
        self._earlier_words = ir.let(tile * block.warps)
        self._in_tile = block.shared("tile_decisions", (block.warps, 2), "uint32")
        """The decisions about the boxes in the `BoxTile`."""
        rank = tile * block.threads + block.thread
        self._rank = ir.let(tirx.min(rank, crowd.size - 1))
        self._is_undecided = ir.variable(rank < crowd.size)

    def run(self) -> None:
        block = self._block
        tile = self._crowd.tile
        is_undecided = self._is_undecided
        box = self._read(self._rank)
        self._stop_at_limit()
        tile.put(box)
        block.sync()
        # These are found first, so that the later tiles which wait for this one do not also wait for that.
        in_own_tile = _Suppressors(block, tile, box, select(is_undecided.value, block.thread, 0))
        word = ir.variable(0)
        is_any_undecided = ir.variable(block.any(is_undecided.value))
        with ir.repeat(is_any_undecided.value, word.value < self._earlier_words):
            self._stop_at_limit()
            self._test_against(box, *self._list_earlier(word))
            is_any_undecided.value = block.any(is_undecided.value)
        kept = self._decide(in_own_tile)
        self._publish(_KEPT, kept)
        self._publish(_SUPPRESSED, ~kept)
        self._write(has_bit(kept, block.lane))

    def _stop_at_limit(self) -> None:
        """Once earlier tiles have reached the limit, no decision matters."""
        crowd = self._crowd
        count = load_volatile(crowd.arrays.counts[crowd.b, crowd.c])
        self._is_undecided.value = tirx.all(self._is_undecided.value, count < crowd.request.limit)

    def _list_earlier(self, first_word: ir.Variable) -> tuple[Expr, Expr]:
        """Takes up to a tile of the next boxes that may be kept. Returns this thread's rank, and their number."""
        block = self._block
        listed = block.shared("listed_ranks", block.threads, "int32")
        taken = block.shared("taken", 2, "int32")
        word = ir.let(first_word.value + block.thread)
        bits = ir.variable(0, "uint32")
        with ir.when(word < self._earlier_words):
            bits.value = ~self._decisions(word, _SUPPRESSED)
        before, total = self._crowd.scan(count_bits(bits.value))
        fits = ir.let(before + count_bits(bits.value) <= block.threads)
        with ir.when(tirx.all(before <= block.threads, tirx.Not(fits))):
            taken[0], taken[1] = block.thread, before
        with ir.when(tirx.all(total <= block.threads, block.thread == 0)):
            taken[0], taken[1] = block.threads, total
        slot = ir.variable(before)
        with ir.repeat(fits, bits.value != 0):
            listed[slot.value] = word * WARP + pop_bit(bits)
            slot.value += 1
        block.sync()
        first_word.value += taken[0]
        return ir.let(select(block.thread < taken[1], listed[block.thread], 0)), ir.let(taken[1])

    def _test_against(self, box: Candidate, rank: Expr, count: Expr) -> None:
        """Waits until each box is suppressed, or has no suppressor left among the `count` listed boxes."""
        block = self._block
        tile = self._crowd.tile
        is_undecided = self._is_undecided
        tile.put(self._read(rank))
        block.sync()
        suppressors = _Suppressors(block, tile, box, select(is_undecided.value, count, 0))
        is_waiting = ir.variable(block.any(suppressors.exist))
        with ir.repeat(is_waiting.value):
            words = [self._decisions(rank // WARP, kind) for kind in (_KEPT, _SUPPRESSED)]
            self._share(*(ballot(has_bit(word, rank % WARP)) for word in words))
            was_undecided = ballot(is_undecided.value)
            suppressors.update(self._in_tile, is_undecided)
            undecided = ballot(is_undecided.value)
            with ir.when(undecided != was_undecided):
                self._publish(_SUPPRESSED, ~undecided)
            is_waiting.value = block.any(tirx.all(is_undecided.value, suppressors.exist))

    def _decide(self, suppressors: _Suppressors) -> Expr:
        """A fixed-point iteration within the tile. Returns the bits of the warp's survivors."""
        block = self._block
        is_undecided = self._is_undecided
        in_warp = suppressors.pop(block.warp)
        kept = ir.variable(0, "uint32")
        is_any_undecided = ir.variable(True)
        with ir.repeat(is_any_undecided.value):
            decide_in_warp(block, in_warp, is_undecided, tirx.Not(suppressors.exist), kept)
            self._share(kept.value, ~(kept.value | ballot(is_undecided.value)))
            suppressors.update(self._in_tile, is_undecided)
            is_any_undecided.value = block.any(is_undecided.value)
        return ir.let(kept.value)

    def _write(self, is_kept: Expr) -> None:
        crowd = self._crowd
        arrays = crowd.arrays
        limit = crowd.request.limit
        before, total = crowd.scan(is_kept)
        with ir.when(total > 0):
            sorted_at = crowd.owner, crowd.merges % 2, self._rank
            key, index = ir.let(arrays.keys[sorted_at]), ir.let(arrays.indices[sorted_at])
            earlier = self._count_earlier_survivors()
            with ir.when(is_kept, earlier + before < limit):
                arrays.kept_keys[crowd.b, crowd.c, earlier + before] = key
                arrays.kept_indices[crowd.b, crowd.c, earlier + before] = index
            with ir.when(self._block.thread == 0):
                atomic("Max", arrays.counts[crowd.b, crowd.c], tirx.min(earlier + total, limit))
                with ir.when(earlier + total >= limit):
                    crowd.cancel()

    def _count_earlier_survivors(self) -> Expr:
        """Waits until all earlier boxes are decided."""
        block = self._block
        count = ir.variable(0)
        is_waiting = ir.variable(True)
        with ir.repeat(is_waiting.value):
            decided = ir.variable(last_key("uint32"))
            count.value = 0
            for word in block.strided(self._earlier_words):
                kept = self._decisions(word, _KEPT)
                decided.value &= kept | self._decisions(word, _SUPPRESSED)
                count.value += count_bits(kept)
            is_waiting.value = block.any(decided.value != last_key("uint32"))
        return ir.let(self._crowd.scan(count.value)[1])

    def _read(self, rank: Expr) -> Candidate:
        crowd = self._crowd
        index = ir.let(crowd.arrays.indices[crowd.owner, crowd.merges % 2, rank])
        return Candidate.read(crowd.request.overlap, crowd.request.boxes, crowd.b, index)

    def _decisions(self, word: Expr, kind: int) -> Expr:
        """Bits are only ever set, and say all that there is to know, so reading them needs no fence."""
        return load_volatile(self._crowd.arrays.decisions[self._crowd.owner, word, kind])

    def _publish(self, kind: int, bits: Expr) -> None:
        crowd = self._crowd
        with ir.when(self._block.lane == 0):
            atomic("Or", crowd.arrays.decisions[crowd.owner, self._earlier_words + self._block.warp, kind], bits)

    def _share(self, kept: Expr, suppressed: Expr) -> None:
        """Tells the block a warp's decisions. It ends with a barrier."""
        block = self._block
        with ir.when(block.lane == 0):
            self._in_tile[block.warp, _KEPT] = kept
            self._in_tile[block.warp, _SUPPRESSED] = suppressed
        block.sync()
