"""Greedy NMS in every class of every image, in two or three launches whatever the number of candidates.

The first launch writes a bit mask of the scores that pass the threshold. In the second, each block takes several
classes. Each of its warps handles a class of up to 32 candidates by itself. For each larger class, the block compacts
the candidates, radix-sorts them, and runs greedy NMS until the limit is reached. If giving every block the capacity for
all of a class's boxes would take too much memory, the classes that overflow a smaller capacity are left to a third
launch, of fewer blocks.
"""

from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select, unravel
from tvm_vision.ops.nms.greedy import SuppressClasses, Survivors
from tvm_vision.ops.sort.keys import passes, score_key

from ..boxes.tile import BoxTile, Candidate
from ..primitives.bits import bit, bits_below, count_bits, first_bits, has_bit, pop_bit
from ..primitives.block_radix_scatter import Scatter, Source
from ..primitives.block_radix_sort import DIGIT_BITS, DIGITS, Reader, Tile, TileShape, count_digits, digit_of
from ..primitives.comparison_rank import count_before
from ..primitives.launch import WARP, Block, each, kernel
from ..primitives.warp import ballot, sync_warp
from ..schedule import CudaSchedule
from .small_class import SmallClasses
from .warp_greedy import decide_in_warp

_SLOTS = 14_000_000
"""A memory budget: the blocks' total capacity in candidates, which is 224 MB with float32 scores."""
_SCORES_PER_SLOT = 10
"""For larger inputs, the budget is one candidate for this many scores."""
_PENDING = -1


@attrs.frozen
class PerClassNmsConfig:
    classes_per_warp: int = 16
    """How many classes a warp tests, for its 32 boxes."""
    tile: TileShape = TileShape(256, 4)
    blocks: int = 528
    """The most blocks, before `Device.scaled`. More of them balance large classes better, but slow small ones."""
    merge_threads: int = 256
    merge_blocks: int = 4
    """How many blocks of the merge each class gets, or more where there are few classes."""
    merge_ways: int = 2

    search_space: ClassVar = {
        "classes_per_warp": (4, 8, 16),
        "tile": (TileShape(256, 4), TileShape(512, 2)),
        "blocks": (528, 1056),
        "merge_threads": (256, 512, 1024),
        "merge_blocks": (1, 2, 4),
        "merge_ways": (2, 4),
    }


@CudaSchedule.program(SuppressClasses)
def suppress_classes(request: SuppressClasses, schedule: CudaSchedule) -> Survivors:
    config = schedule.config(PerClassNmsConfig)
    batch, n, classes = request.scores.shape
    key_type = f"uint{bits_of(dtype_of(request.scores))}"
    max_blocks = tirx.min(batch * classes, schedule.device.scaled(config.blocks))
    allowed = tirx.max(tirx.max(batch * classes * n // _SCORES_PER_SLOT, _SLOTS), n)
    slots = tirx.min(max_blocks * n, allowed)
    with ir.Program("suppress_classes") as program:
        kept_keys = program.array("kept_keys", (batch, classes, request.limit), key_type)
        kept_indices = program.array("kept_indices", (batch, classes, request.limit), "int32")
        counts = program.array("kept_counts", (batch, classes), "int32")
        marks = program.array("marks", (batch, classes, tirx.ceildiv(n, WARP)), "uint32")
        keys = program.array("keys", (slots * 2,), key_type)
        indices = program.array("indices", (slots * 2,), "int32")
        (_mark_by_classes if request.classes_last else _mark_by_boxes)(request, marks, config)
        small = ir.host_let(tirx.min(n, slots // tirx.max(max_blocks, 1)))
        for launch in ir.host_loop(select(small < n, 2, 1)):
            blocks = ir.host_let(select(launch == 0, max_blocks, slots // tirx.max(n, 1)))
            capacity = ir.host_let(select(launch == 0, small, n))
            with kernel(blocks, config.tile.threads, resident=1024 // config.tile.threads) as block:
                own = (ir.Array(array.buffer, (blocks, 2, capacity)) for array in (keys, indices))
                tile = BoxTile(block, block.threads, request.overlap, dtype_of(request.boxes))
                candidates = _Candidates(block, config.tile, *own)
                greedy = _Greedy(block, request, tile)
                by_warp = SmallClasses(block, request, tile)
                segments = select(launch == 0, batch * classes, 0)
                for segment in ir.loop(block.index + block.warp * blocks, segments, block.warps * blocks):
                    b, c = ir.let(segment // classes), ir.let(segment % classes)
                    found = by_warp.gather(marks, b, c)
                    kept = by_warp.run(b, c, ir.let(select(found <= WARP, found, 0)), kept_keys, kept_indices)
                    with ir.when(block.lane == 0):
                        counts[b, c] = select(found <= WARP, kept, _PENDING)
                block.sync()
                for segment in ir.loop(block.index, batch * classes, blocks):
                    b, c = ir.let(segment // classes), ir.let(segment % classes)
                    with ir.when(counts[b, c] == _PENDING):
                        found = candidates.gather(marks.shape[2], lambda word: marks[b, c, word])
                        count = ir.let(select(found <= capacity, found, 0))
                        with ir.when(count > 0):
                            candidates.sort(count, lambda index: score_key(ir.let(request.scores[b, index, c])))
                        kept = greedy.run(b, c, count, candidates, kept_keys, kept_indices)
                        with ir.when(block.thread == 0):
                            counts[b, c] = select(found <= capacity, kept, _PENDING)
    return Survivors(kept_keys.tensor, kept_indices.tensor, counts.tensor)


def _mark_by_classes(request: SuppressClasses, marks: ir.Array, config: PerClassNmsConfig) -> None:
    """Neighboring threads read neighboring classes, each for 32 boxes."""
    batch, n, classes = request.scores.shape
    words = marks.shape[2]
    for task in each(batch * words * classes):
        b, word, c = map(ir.let, unravel(task, (batch, words, classes)))
        scores = ir.local("scores", WARP, dtype_of(request.scores))
        own = ir.variable(0, "uint32")
        for i in ir.unroll(WARP):
            scores[i] = request.scores[b, tirx.min(word * WARP + i, n - 1), c]
        for i in ir.unroll(WARP):
            own.value |= select(passes(scores[i], request.threshold), bit(i), 0)
        marks[b, c, word] = own.value & first_bits(n - word * WARP)


def _mark_by_boxes(request: SuppressClasses, marks: ir.Array, config: PerClassNmsConfig) -> None:
    """Neighboring threads read neighboring boxes, each for a few classes."""
    batch, n, classes = request.scores.shape
    words = marks.shape[2]
    width = config.classes_per_warp
    width = min(width, classes.value) if isinstance(classes, tirx.IntImm) else width
    parts = tirx.ceildiv(classes, width)
    with kernel(tirx.ceildiv(batch * parts * words, 4), 4 * WARP, resident=8) as block:
        task, batch, n, classes, parts, words = map(
            ir.let, (block.index * block.warps + block.warp, batch, n, classes, parts, words)
        )
        with ir.when(task < batch * parts * words):
            b = ir.let(task // words // parts)
            first, word = ir.let(task // words % parts * width), ir.let(task % words)
            box = ir.let(tirx.min(word * WARP + block.lane, n - 1))
            may_pass = (
                True if request.score_bound is None else passes(ir.let(request.score_bound[b, box]), request.threshold)
            )
            scores = ir.local("scores", width, dtype_of(request.scores))
            own = ir.variable(0, "uint32")
            is_live = ir.let(tirx.all(word * WARP + block.lane < n, may_pass))
            live = ballot(is_live)
            with ir.when(live != 0):
                for i in ir.unroll(width):
                    scores[i] = 0
                with ir.when(is_live):
                    for i in ir.unroll(width):
                        scores[i] = request.scores[b, box, tirx.min(first + i, classes - 1)]
                for i in ir.unroll(width):
                    passed = ballot(passes(scores[i], request.threshold)) & live
                    own.value = select(block.lane == i, passed, own.value)
            with ir.when(block.lane < width, first + block.lane < classes):
                marks[b, first + block.lane, word] = own.value


class _Candidates:
    """One class's candidates, in the block's part of two scratch arrays. Radix passes alternate between two sides."""

    def __init__(self, block: Block, shape: TileShape, keys: ir.Array, indices: ir.Array) -> None:
        self._block = block
        self._keys, self._indices = keys, indices
        self._tile = Tile(block, shape.items, keys.dtype)
        self._scatter = Scatter(self._tile.ranks, self._tile.keys)
        self._histogram = block.shared("histogram", DIGITS, "int32")

    def __getitem__(self, rank: Expr) -> tuple[Expr, Expr]:
        """The key and the box index of a rank, after `sort`."""
        return ir.let(self._keys[self._block.index, 0, rank]), ir.let(self._indices[self._block.index, 0, rank])

    def gather(self, words: Expr, marks_at: Reader) -> Expr:
        """Stream compaction: lists the marked boxes up to the capacity, and returns their total number."""
        block = self._block
        count = ir.variable(0)
        per_thread = 2
        for base in ir.loop(0, words, block.threads * per_thread):
            owned = [base + block.thread * per_thread + i for i in range(per_thread)]
            marks = [ir.variable(tirx.if_then_else(word < words, marks_at(word), cast(0, "uint32"))) for word in owned]
            before, total = self._tile.scan(sum(count_bits(bits.value) for bits in marks))
            position = ir.variable(count.value + before)
            for word, bits in zip(owned, marks, strict=True):
                with ir.repeat(bits.value != 0):
                    index = word * WARP + pop_bit(bits)
                    with ir.when(position.value < self._indices.shape[2]):
                        self._indices[block.index, 0, position.value] = index
                    position.value += 1
            count.value += total
        block.sync()
        return ir.let(count.value)

    def sort(self, count: Expr, key_of: Reader) -> None:
        block = self._block
        tile = self._tile
        tags = self._scatter.tags
        keys, indices = self._keys, self._indices
        own = self._block.index
        for i in block.strided(count):
            index = ir.let(indices[own, 0, i])
            key = ir.let(key_of(index))
            with ir.cases() as case:
                with case(count <= tile.size):
                    tile.keys[i] = key
                    tags[i] = index
                with case():
                    keys[own, 0, i] = key
        with ir.cases() as case:
            with case(count <= block.threads):
                block.sync()
                with ir.when(block.thread < count):
                    key = ir.let(tile.keys[block.thread])
                    rank = count_before(lambda i: tile.keys[i], count, block.thread)
                    keys[own, 0, rank], indices[own, 0, rank] = key, tags[block.thread]
                block.sync()
            with case(count <= tile.size):
                tile.sort(count)
                for rank in block.strided(count):
                    keys[own, 0, rank], indices[own, 0, rank] = tile.keys[tile.order[rank]], tags[tile.order[rank]]
                block.sync()
            with case():
                for digit_number in ir.loop(bits_of(keys.dtype) // DIGIT_BITS):
                    self._pass(count, digit_number % 2, digit_number * DIGIT_BITS)

    def _pass(self, count: Expr, side: Expr, shift: Expr) -> None:
        block = self._block
        tile = self._tile
        histogram = self._histogram
        keys, indices = self._keys, self._indices
        own = self._block.index
        count_digits(block, histogram, count, lambda i: digit_of(keys[own, side, i], shift))
        first = ir.variable(tile.scan(tirx.if_then_else(block.thread < DIGITS, histogram[block.thread], 0))[0])

        def put(position: Expr, key: Expr, index: Expr) -> None:
            keys[own, 1 - side, position], indices[own, 1 - side, position] = key, index

        for base in ir.loop(0, count, tile.size):

            def source(array: ir.Array) -> Source:
                return lambda use: use(lambda i: array[own, side, base + i])

            size = ir.let(tirx.min(count - base, tile.size))
            self._scatter(size, shift, source(keys), source(indices), lambda: first.value, put)
            with ir.when(block.thread < DIGITS):
                first.value += self._scatter.size_of(block.thread)
            block.sync()


class _Greedy:
    """Greedy NMS by one block, with a box for each thread. Boxes are tested only against those that were kept."""

    def __init__(self, block: Block, request: SuppressClasses, tile: BoxTile) -> None:
        self._block = block
        self._request = request
        self._tile = tile
        self._survivors = block.shared("survivors", block.warps, "uint32")

    def run(self, b: Expr, c: Expr, count: Expr, candidates: _Candidates, keys: ir.Array, indices: ir.Array) -> Expr:
        """Writes the class's survivors to `keys` and `indices`, and returns their number."""
        block = self._block
        tile = self._tile
        request = self._request
        done = ir.variable(0)
        kept = ir.variable(0)
        with ir.repeat(done.value < count, kept.value < request.limit):
            key, index = candidates[tirx.min(done.value + block.thread, count - 1)]
            box = Candidate.read(request.overlap, request.boxes, b, index)
            is_undecided = ir.variable(done.value + block.thread < count)
            for base in ir.loop(0, kept.value, block.threads):
                earlier = ir.let(indices[b, c, tirx.min(base + block.thread, kept.value - 1)])
                tile.put(Candidate.read(request.overlap, request.boxes, b, earlier))
                block.sync()
                with ir.when(is_undecided.value):
                    is_undecided.value = tirx.Not(
                        tile.suppresses(box, ir.let(tirx.min(kept.value - base, block.threads)))
                    )
                block.sync()

            with ir.when(block.any(is_undecided.value)):
                tile.put(box)
                sync_warp()
                among = ballot(is_undecided.value) & bits_below(block.lane)
                suppressors = tile.suppressors(box, block.warp, select(is_undecided.value, among, 0))
                for active_warp in ir.loop(tirx.min(tirx.ceildiv(count - done.value, WARP), block.warps)):
                    with ir.when(block.warp == active_warp):
                        survivors = ir.variable(0, "uint32")
                        decide_in_warp(block, suppressors, is_undecided, True, survivors)
                        position = kept.value + count_bits(survivors.value & bits_below(block.lane))
                        with ir.when(has_bit(survivors.value, block.lane), position < request.limit):
                            keys[b, c, position], indices[b, c, position] = key, index
                        with ir.when(block.lane == 0):
                            self._survivors[active_warp] = survivors.value
                    block.sync()
                    kept.value += count_bits(self._survivors[active_warp])
                    with ir.when(is_undecided.value):
                        is_undecided.value = (
                            tile.suppressors(box, active_warp, self._survivors[active_warp], find_all=False) == 0
                        )
                block.sync()
            done.value += block.threads
        return ir.let(tirx.min(kept.value, request.limit))
