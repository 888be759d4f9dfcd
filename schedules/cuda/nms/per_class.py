"""Greedy NMS in every class of every image, in two or three launches whatever the number of candidates.

The first launch writes a bit mask of the scores that pass the threshold (`marks.py`). In the second, each block owns
several classes, and chooses a method from each one's number of candidates:

- Up to 32 are left to one warp (`small_class.py`).
- More take the whole block (`medium_class.py`).
- A crowded class is shared with helper blocks, which otherwise exit at once (`crowded_class.py`).

If giving every block the capacity for all of a class's boxes would take too much memory, the classes that overflow a
smaller capacity are left to a third launch, with fewer owners.
"""

from collections.abc import Callable
from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, dtype_of, select
from tvm_vision.ops.nms.greedy import SuppressClasses, Survivors
from tvm_vision.ops.sort.keys import score_key

from ..boxes.tile import BoxTile
from ..primitives.block_radix_sort import TileShape
from ..primitives.launch import WARP, Block, kernel
from ..primitives.work_sharing import JobBoard, JobCounters
from ..schedule import CudaSchedule
from .crowded_class import ClassArrays, CrowdedClass
from .marks import Put, mark
from .medium_class import BlockGreedy, ClassCandidates
from .small_class import SmallClasses

_SLOTS = 14_000_000
"""A memory budget: the blocks' total capacity in candidates, which is 224 MB with float32 scores."""
_SCORES_PER_SLOT = 10
"""For larger inputs, the budget is one candidate for this many scores."""
_PENDING = -1
"""The count of a class that is left to a block. A lower count is the negated size of a class that is to be shared."""
_MAX_SHARED_CLASSES = 96
"""A heuristic: more crowded classes than this fill the GPU with a block each, whose radix sort does less work."""


@attrs.frozen
class PerClassNmsConfig:
    classes_per_warp: int = 16
    """How many classes a warp tests, for its 32 boxes."""
    tile: TileShape = TileShape(256, 4)
    blocks: int = 528
    """The most blocks, before `Device.scaled`. More of them balance large classes better, but slow small ones."""
    max_unshared: int = 1024
    """A class with more candidates than this is crowded."""
    helpers: int = 264
    """How many further blocks wait for a crowded class, before `Device.scaled`."""
    merge_threads: int = 1024
    merge_blocks: int = 1
    """How many blocks of the merge each multiprocessor gets."""
    merge_ways: int = 2

    search_space: ClassVar = {
        "classes_per_warp": (4, 8, 16),
        "tile": (TileShape(256, 4), TileShape(512, 2)),
        "blocks": (528, 1056),
        "max_unshared": (512, 1024),
        "helpers": (132, 264, 396),
        "merge_threads": (256, 512, 1024),
        "merge_blocks": (1, 2, 4),
        "merge_ways": (2, 4),
    }


@CudaSchedule.program(SuppressClasses)
def suppress_classes(request: SuppressClasses, schedule: CudaSchedule) -> Survivors:
    classes_per_warp = schedule.config(PerClassNmsConfig).classes_per_warp
    return suppress_marked(request, schedule, lambda put: mark(request, put, classes_per_warp))


def suppress_marked(request: SuppressClasses, schedule: CudaSchedule, mark_all: Callable[[Put], None]) -> Survivors:
    """`mark_all` is the first launch, which alone decides what is a candidate."""
    config = schedule.config(PerClassNmsConfig)
    batch, n, classes = request.scores.shape
    threads = config.tile.threads
    key_type = f"uint{bits_of(dtype_of(request.scores))}"
    max_owners = tirx.min(batch * classes, schedule.device.scaled(config.blocks))
    allowed = tirx.max(tirx.max(batch * classes * n // _SCORES_PER_SLOT, _SLOTS), n)
    slots = tirx.min(max_owners * n, allowed)
    with ir.Program("suppress_classes") as program:
        arrays = ClassArrays(
            kept_keys=program.array("kept_keys", (batch, classes, request.limit), key_type),
            kept_indices=program.array("kept_indices", (batch, classes, request.limit), "int32"),
            counts=program.array("kept_counts", (batch, classes), "int32"),
            marks=program.array("marks", (batch, classes, tirx.ceildiv(n, WARP)), "uint32"),
            keys=program.array("keys", (slots * 2,), key_type),
            indices=program.array("indices", (slots * 2,), "int32"),
            decisions=program.array("decisions", ((slots + max_owners * threads) // WARP * 2,), "uint32"),
        )
        counters = JobCounters(program, batch * classes)

        def put_marks(b: Expr, c: Expr, word: Expr, bits: Expr) -> None:
            arrays.marks[b, c, word] = bits
            with ir.when(word == 0):
                counters.reset(b * classes + c)

        mark_all(put_marks)
        request = attrs.evolve(request, limit=ir.host_let(request.limit))
        n, slots, max_owners = map(ir.host_let, (n, slots, max_owners))
        small = ir.host_let(tirx.min(n, slots // tirx.max(max_owners, 1)))
        may_crowd = tirx.all(n > config.max_unshared, max_owners > 0)
        helpers = ir.host_let(select(may_crowd, schedule.device.scaled(config.helpers), 0))
        for launch in ir.host_loop(select(small < n, 2, 1)):
            owners = ir.host_let(select(launch == 0, max_owners, slots // tirx.max(n, 1)))
            capacity = ir.host_let(select(launch == 0, small, n))
            with kernel(owners + helpers, threads, resident=1024 // threads) as block:
                board = JobBoard(block, counters, launch)
                worker = _Worker(block, request, config, arrays.split(n, owners, capacity, threads), board)
                with ir.when(block.index < owners):
                    has_larger = ir.variable(True)
                    with ir.when(launch == 0):
                        has_larger.value = worker.suppress_small_classes()
                    with ir.when(has_larger.value):
                        worker.suppress_medium_classes()
                worker.suppress_crowded_classes()
    return Survivors(arrays.kept_keys.tensor, arrays.kept_indices.tensor, arrays.counts.tensor)


class _Worker:
    """An owner or a helper. A segment is one class of one image, and belongs to the owner `segment % owners`."""

    def __init__(
        self, block: Block, request: SuppressClasses, config: PerClassNmsConfig, arrays: ClassArrays, board: JobBoard
    ) -> None:
        self._block = block
        self._request = request
        self._config = config
        self._arrays = arrays
        self._board = board
        self._tile = BoxTile(block, block.threads, request.overlap, dtype_of(request.boxes))
        self._owners, _, self._capacity = arrays.keys.shape
        batch, self._classes, words = arrays.marks.shape
        self._segments = batch * self._classes
        self._has_helpers = words > config.max_unshared // WARP
        self._shared_classes = block.shared("shared_classes", 1, "int32")
        """How many this block will offer. A register that stayed live through the medium classes would spill."""
        with ir.when(block.thread == 0):
            self._shared_classes[0] = 0

    def suppress_small_classes(self) -> Expr:
        """Returns whether this owner has any other classes. It ends with a barrier."""
        block = self._block
        arrays = self._arrays
        by_warp = SmallClasses(block, self._request, self._tile)
        finished = block.shared("finished", block.warps, "int32")
        # Helpers leave sooner if a class is withdrawn at once. An owner of several saves atomics by waiting for all.
        has_several = ir.let(self._segments > self._owners)
        with ir.when(block.lane == 0):
            finished[block.warp] = 0
        for segment in ir.loop(block.index + block.warp * self._owners, self._segments, block.warps * self._owners):
            b, c = self._image_and_class(segment)
            found = by_warp.gather(arrays.marks, b, c)
            with ir.when(self._has_helpers, tirx.Not(has_several), block.lane == 0, found <= WARP):
                self._board.withdraw()
            kept = by_warp.run(b, c, ir.let(select(found <= WARP, found, 0)), arrays.kept_keys, arrays.kept_indices)
            with ir.when(block.lane == 0):
                arrays.counts[b, c] = select(found <= WARP, kept, _PENDING)
                finished[block.warp] += select(found <= WARP, 1, 0)
        block.sync()
        small = ir.let(sum(finished[warp] for warp in range(block.warps)))
        with ir.when(self._has_helpers, has_several, block.thread == 0, small > 0):
            self._board.withdraw(small)
        return block.index + small * self._owners < self._segments

    def suppress_medium_classes(self) -> None:
        block = self._block
        arrays = self._arrays
        candidates = ClassCandidates(block, self._config.tile, arrays.keys, arrays.indices)
        greedy = BlockGreedy(block, self._request, self._tile)
        for segment in ir.loop(block.index, self._segments, self._owners):
            b, c = self._image_and_class(segment)
            with ir.when(arrays.counts[b, c] == _PENDING):
                count = self._gather(candidates, b, c)
                with ir.when(count > 0):
                    candidates.sort(count, lambda index: score_key(ir.let(self._request.scores[b, index, c])))
                    kept = greedy.run(b, c, count, candidates, arrays.kept_keys, arrays.kept_indices)
                    with ir.when(block.thread == 0):
                        arrays.counts[b, c] = kept

    def suppress_crowded_classes(self) -> None:
        """An owner offers its crowded classes one at a time, because they share its scratch memory."""
        block = self._block
        is_owner = block.index < self._owners
        segment = ir.variable(block.index - self._owners)
        size = ir.variable(0)
        block.sync()
        left = ir.variable(self._shared_classes[0])
        is_working = ir.variable(tirx.any(left.value > 0, block.index >= self._owners))
        with ir.repeat(is_working.value):
            with ir.cases() as case:
                with case(is_owner):
                    size.value = self._offer_next(segment)
                    left.value -= 1
                with case():
                    segment.value, size.value = self._board.find()
            with ir.when(size.value > 0):
                crowd = CrowdedClass(
                    block, self._request, self._arrays, self._tile, self._board, segment.value, size.value
                )
                crowd.work()
                with ir.when(is_owner):
                    crowd.wait()
            is_working.value = select(is_owner, left.value, size.value) > 0

    def _gather(self, candidates: ClassCandidates, b: Expr, c: Expr) -> Expr:
        """Lists a class's candidates and returns their number, or returns 0 if it will be shared or does not fit."""
        is_first = self._block.thread == 0
        found = candidates.gather(self._arrays.marks, b, c, self._config.max_unshared)
        count = ir.variable(found)
        withdraws = ir.variable(self._has_helpers)
        with ir.when(found > self._config.max_unshared), ir.cases() as case:
            with case(found > self._capacity):
                count.value = 0
                with ir.when(is_first):
                    self._board.expect_in_second_launch()
            with case(self._board.admits(_MAX_SHARED_CLASSES)):
                count.value = 0
                withdraws.value = False
                with ir.when(is_first):
                    self._arrays.counts[b, c] = -found
                    self._shared_classes[0] += 1
            with case():
                candidates.gather(self._arrays.marks, b, c, found)
        with ir.when(tirx.all(is_first, withdraws.value)):
            self._board.withdraw()
        return ir.let(count.value)

    def _offer_next(self, segment: ir.Variable) -> Expr:
        """Advances to this owner's next shared class, and returns its number of candidates."""
        count = ir.variable(0)
        with ir.repeat(count.value >= _PENDING):
            segment.value += self._owners
            count.value = self._arrays.counts[self._image_and_class(segment.value)]
        self._board.offer(segment.value, -count.value)
        return -count.value

    def _image_and_class(self, segment: Expr) -> tuple[Expr, Expr]:
        return ir.let(segment // self._classes), ir.let(segment % self._classes)
