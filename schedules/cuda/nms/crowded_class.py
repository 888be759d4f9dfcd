"""Greedy NMS of one crowded class by many blocks, within one launch. A task is one pass over a tile of candidates.

1. The first pass compacts a tile's candidates and rank-sorts them into a run.
2. Each further pass merges 16 runs, by ranking every item in the others.
3. The last pass decides all tiles at once. A task indexes its tile (`tile_index.py`), and its threads look up the
   earlier boxes that are not yet known to be suppressed. It waits only for those that would suppress one of its own. It
   publishes its decisions as bit masks, and finds where its survivors go by counting the earlier bits. The task that
   reaches the limit cancels the rest.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, dtype_of, select
from tvm_vision.ops.boxes.boxes import touch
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
from .tile_index import TileIndex
from .warp_greedy import decide_in_warp

_WAY_BITS = 4
_WAYS = 1 << _WAY_BITS
_SEARCHES_IN_FLIGHT = 8
_LISTED_PER_THREAD = 4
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
        key = score_key(ir.let(self.request.scores[self.b, index, self.c]))
        keys[block.thread] = select(block.thread < count, key, last_key(keys.dtype))
        block.sync()
        with ir.when(block.thread < count):
            position = first + count_before(lambda i: keys[i], block.threads, block.thread)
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


class _Overlaps:
    """The boxes of an indexed tile whose IoU with one box is over the threshold, as a word for every 32 slots."""

    def __init__(
        self, block: Block, near: Callable[[Expr], Expr], exceeds: Callable[[Expr], Expr], is_wanted: Expr
    ) -> None:
        """`near(word)` gives the bits of the slots to test with `exceeds(slot)`.

        One loop takes those of all words, so that a warp makes only as many tests as its busiest lane.
        """
        self._words = ir.local("overlaps", block.warps, "uint32")
        self._nonzero = ir.variable(0, "uint32")
        words_left, left, found = (ir.variable(0, "uint32") for _ in range(3))
        word = ir.variable(0)
        with ir.when(is_wanted):
            for i in ir.unroll(block.warps):
                words_left.value |= select(near(i) != 0, bit(i), 0)
        with ir.repeat((words_left.value | left.value) != 0):
            with ir.when(left.value == 0):
                word.value = pop_bit(words_left)
                left.value = near(word.value)
                found.value = 0
            lane = pop_bit(left)
            with ir.when(exceeds(ir.let(word.value * WARP + lane))):
                found.value |= bit(lane)
                self._words[word.value] = found.value
                self._nonzero.value |= bit(word.value)

    def __iter__(self) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the number and the bits of each word that has any, and has not been forgotten."""
        left = ir.variable(self._nonzero.value)
        with ir.repeat(left.value != 0):
            word = pop_bit(left)
            yield word, ir.let(self._words[word])

    @property
    def exist(self) -> Expr:
        return self._nonzero.value != 0

    def forget(self, word: Expr, condition: Expr) -> None:
        self._nonzero.value &= ~select(condition, bit(word), 0)

    def pop(self, word: Expr) -> Expr:
        bits = ir.let(tirx.if_then_else(has_bit(self._nonzero.value, word), self._words[word], cast(0, "uint32")))
        self._nonzero.value &= ~bit(word)
        return bits


class _TileDecision:
    """Decides one tile of the sorted candidates, with a box for each thread."""

    def __init__(self, crowd: CrowdedClass, tile: Expr) -> None:
        block = crowd.block
        self._crowd = crowd
        self._block = block
        self._earlier_words = ir.let(tile * block.warps)
        self._in_tile = block.shared("tile_decisions", (block.warps, 2), "uint32")
        """The decisions about the boxes in the `BoxTile`."""
        self._victims = block.shared("victims", block.warps, "uint32")
        """The boxes in the `BoxTile` that an earlier tile's survivors suppress."""
        rank = tile * block.threads + block.thread
        self._rank = ir.let(tirx.min(rank, crowd.size - 1))
        self._is_undecided = ir.variable(rank < crowd.size)
        self._box = self._read(self._rank)
        self._stop_at_limit()
        crowd.tile.put(self._box)
        with ir.when(block.lane == 0):
            self._victims[block.warp] = 0
        self._share(0, ~ballot(self._is_undecided.value))
        self._index = TileIndex(block, crowd.tile, dtype_of(crowd.request.boxes))

    def run(self) -> None:
        block = self._block
        is_undecided = self._is_undecided
        # These are found first, so that the later tiles which wait for this one do not also wait for that.
        in_own_tile = self._suppressors_in_tile()
        word = ir.variable(0)
        is_any_undecided = ir.variable(block.any(is_undecided.value))
        with ir.repeat(is_any_undecided.value, word.value < self._earlier_words):
            self._stop_at_limit()
            listed, count = self._list_earlier(word)
            done = ir.variable(0)
            with ir.repeat(is_any_undecided.value, done.value < count):
                slot = ir.let(done.value + block.thread)
                is_any_undecided.value = self._test_against(ir.let(listed[tirx.min(slot, count - 1)]), slot < count)
                done.value += block.threads
        kept = self._decide(in_own_tile)
        self._publish(_KEPT, kept)
        self._publish(_SUPPRESSED, ~kept)
        self._write(has_bit(kept, block.lane))

    def _stop_at_limit(self) -> None:
        """Once earlier tiles have reached the limit, no decision matters."""
        crowd = self._crowd
        count = load_volatile(crowd.arrays.counts[crowd.b, crowd.c])
        self._is_undecided.value = tirx.all(self._is_undecided.value, count < crowd.request.limit)

    def _suppressors_in_tile(self) -> _Overlaps:
        block = self._block
        return self._overlaps(
            self._box,
            lambda word: first_bits(block.thread - word * WARP),
            lambda earlier: (self._box.box, earlier),
            self._is_undecided.value,
        )

    def _overlaps(
        self, box: Candidate, among: Callable[[Expr], Expr], in_order: Callable[[Any], tuple[Any, Any]], is_wanted: Expr
    ) -> _Overlaps:
        """`among(word)` masks the tile's boxes, and `in_order(one of them)` gives the pair with the later box first."""
        tile = self._crowd.tile
        bins = self._index.bins(box.shrunk)

        def exceeds(slot: Expr) -> Expr:
            result = ir.variable(False)
            with ir.when(touch(box.shrunk, tile.shrunk(slot))):
                result.value = self._crowd.request.overlap.exceeds(*in_order(tile.box(slot)))
            return result.value

        return _Overlaps(self._block, lambda word: self._index.near(bins, word) & among(word), exceeds, is_wanted)

    def _list_earlier(self, first_word: ir.Variable) -> tuple[ir.Array, Expr]:
        """Takes the next few tiles' worth of boxes that may be kept. Returns their ranks and their number."""
        block = self._block
        capacity = block.threads * _LISTED_PER_THREAD
        listed = block.shared("listed_ranks", capacity, "int32")
        taken = block.shared("taken", 2, "int32")
        word = ir.let(first_word.value + block.thread)
        bits = ir.variable(0, "uint32")
        with ir.when(word < self._earlier_words):
            bits.value = ~self._decisions(word, _SUPPRESSED)
        before, total = self._crowd.scan(count_bits(bits.value))
        fits = ir.let(before + count_bits(bits.value) <= capacity)
        with ir.when(tirx.all(before <= capacity, tirx.Not(fits))):
            taken[0], taken[1] = block.thread, before
        with ir.when(tirx.all(total <= capacity, block.thread == 0)):
            taken[0], taken[1] = block.threads, total
        slot = ir.variable(before)
        with ir.repeat(fits, bits.value != 0):
            listed[slot.value] = word * WARP + pop_bit(bits)
            slot.value += 1
        block.sync()
        first_word.value += taken[0]
        return listed, ir.let(taken[1])

    def _test_against(self, rank: Expr, exists: Expr) -> Expr:
        """Each thread takes an earlier box, and waits until that is decided or threatens none of the tile's.

        Returns whether any box of the tile is still undecided.
        """
        block = self._block
        is_undecided = self._is_undecided
        is_kept, is_suppressed = map(ir.variable, self._decision(rank))
        earlier = self._read(rank)
        threatened = self._overlaps(
            earlier,
            lambda word: ~self._in_tile[word, _SUPPRESSED],
            lambda own: (own, earlier.box),
            tirx.all(exists, tirx.Not(is_suppressed.value)),
        )
        is_waiting = ir.variable(True)
        is_any_undecided = ir.variable(True)
        with ir.repeat(is_waiting.value, is_any_undecided.value):
            with ir.when(threatened.exist, tirx.Not(is_kept.value)):
                is_kept.value, is_suppressed.value = self._decision(rank)
            for word, bits in threatened:
                with ir.when(is_kept.value):
                    atomic("Or", self._victims[word], bits)
                is_moot = (bits & ~self._in_tile[word, _SUPPRESSED]) == 0
                threatened.forget(word, tirx.any(is_kept.value, is_suppressed.value, is_moot))
            is_waiting.value = block.any(threatened.exist)
            is_undecided.value = tirx.all(is_undecided.value, tirx.Not(has_bit(self._victims[block.warp], block.lane)))
            suppressed = ir.let(~ballot(is_undecided.value))
            with ir.when(block.lane == 0, suppressed != self._in_tile[block.warp, _SUPPRESSED]):
                self._in_tile[block.warp, _SUPPRESSED] = suppressed
                self._publish(_SUPPRESSED, suppressed)
            is_any_undecided.value = block.any(is_undecided.value)
        return is_any_undecided.value

    def _decide(self, suppressors: _Overlaps) -> Expr:
        """A fixed-point iteration within the tile. Returns the bits of the warp's survivors."""
        block = self._block
        is_undecided = self._is_undecided
        in_warp = suppressors.pop(block.warp)
        kept = ir.variable(0, "uint32")
        is_any_undecided = ir.variable(True)
        with ir.repeat(is_any_undecided.value):
            decide_in_warp(block, in_warp, is_undecided, tirx.Not(suppressors.exist), kept)
            self._share(kept.value, ~(kept.value | ballot(is_undecided.value)))
            for word, bits in suppressors:
                is_undecided.value = tirx.all(is_undecided.value, (bits & self._in_tile[word, _KEPT]) == 0)
                suppressors.forget(word, (bits & ~self._in_tile[word, _SUPPRESSED]) == 0)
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

    def _decision(self, rank: Expr) -> list[Expr]:
        """Whether a box is known to be kept, and whether it is known to be suppressed."""
        return [has_bit(self._decisions(rank // WARP, kind), rank % WARP) for kind in (_KEPT, _SUPPRESSED)]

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
