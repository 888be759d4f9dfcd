"""Bit-mask greedy NMS of short lists in one launch, with a block for each image and no scratch memory.

The block rank-sorts its boxes into shared memory. Its warps then split the 32 x 32 tiles of the lower triangle of the
IoU matrix, and record each box's suppressors as bit masks. Finally, one warp decides the boxes 32 at a time.
"""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select
from tvm_vision.ops.nms.greedy import Suppress
from tvm_vision.ops.sort.keys import passes, score_key

from ..boxes.tile import BoxTile, Candidate
from ..primitives.bits import bits_below, count_bits, first_bits, has_bit
from ..primitives.comparison_rank import SharedList
from ..primitives.launch import WARP, Block, kernel
from ..primitives.memory import store_through
from .warp_greedy import decide_in_warp

_THREADS = 1024


def suppress_in_block(request: Suppress, indices: ir.Array, counts: ir.Array, capacity: int) -> None:
    """For lists of 1 to `capacity` boxes, which is a multiple of 32."""
    with kernel(request.scores.shape[0], _THREADS) as block:
        image = _Image(block, request, capacity)
        image.sort()
        block.sync()
        image.compare()
        block.sync()
        with ir.when(block.warp == 0):
            image.decide(indices, counts)


class _Image:
    def __init__(self, block: Block, request: Suppress, capacity: int) -> None:
        self._block = block
        self._request = request
        self._max_words = capacity // WARP
        self._length = ir.let(request.scores.shape[1])
        self._words = ir.let(tirx.ceildiv(self._length, WARP))
        group_type = None if request.groups is None else dtype_of(request.groups)
        self._tile = BoxTile(block, capacity, request.overlap, dtype_of(request.boxes), group_type)
        self._order = block.shared("order", capacity, "int32")
        """The index at each rank, or -1 from the first box that is not a candidate."""
        self._suppressors = block.shared("suppressors", (_triangle(self._max_words), WARP), "uint32")
        """[tile of the triangle, lane]: the bit mask of a box's suppressors among that tile's 32 columns."""

    def sort(self) -> None:
        block = self._block
        request = self._request
        scores = SharedList(block, self._max_words * WARP, f"uint{bits_of(dtype_of(request.scores))}")
        at = block.index, ir.let(tirx.min(block.thread, self._length - 1))
        score = ir.let(request.scores[at])
        group = None if request.groups is None else request.groups[at]
        box = Candidate.read(request.overlap, request.boxes, *at, group=group)
        with ir.when(block.thread < self._length):
            scores.put(block.thread, score_key(score), block.thread)
        rank = scores.rank(self._length)
        with ir.when(block.warp < self._words):
            rank = ir.let(select(block.thread < self._length, rank, block.thread))
            top_k = self._length if request.top_k is None else request.top_k
            self._order[rank] = select(tirx.all(rank < top_k, passes(score, request.threshold)), block.thread, -1)
            self._tile.put(box, rank)

    def compare(self) -> None:
        block = self._block
        for pair in ir.loop(block.warp, _triangle(self._words), block.warps):
            own = ir.let((cast(tirx.sqrt(cast(8 * pair + 1, "float32")), "int32") - 1) // 2)
            other = ir.let(pair - _triangle(own))
            rank = own * WARP + block.lane
            among = select(self._order[rank] >= 0, first_bits(rank - other * WARP), 0)
            self._suppressors[pair, block.lane] = self._tile.suppressors(self._tile[rank], other, among)

    def decide(self, indices: ir.Array, counts: ir.Array) -> None:
        block = self._block
        limit = ir.let(self._request.limit)
        count = ir.variable(0)
        kept = ir.local("kept", self._max_words, "uint32")
        for word in ir.unroll(self._max_words):
            with ir.when(word < self._words):
                index = ir.let(self._order[word * WARP + block.lane])
                suppressed_by = ir.variable(0, "uint32")
                for other in ir.unroll(self._max_words):
                    with ir.when(other < word):
                        suppressed_by.value |= self._suppressors[_triangle(word) + other, block.lane] & kept[other]
                is_undecided = ir.variable(tirx.all(index >= 0, suppressed_by.value == 0))
                survivors = ir.variable(0, "uint32")
                decide_in_warp(
                    block, ir.let(self._suppressors[_triangle(word) + word, block.lane]), is_undecided, True, survivors
                )
                position = ir.let(count.value + count_bits(survivors.value & bits_below(block.lane)))
                with ir.when(has_bit(survivors.value, block.lane), position < limit):
                    indices[block.index, position] = index
                kept[word] = survivors.value
                count.value += count_bits(survivors.value)
        with ir.when(block.lane == 0):
            store_through(counts[block.index], tirx.min(count.value, limit))
        for position in ir.loop(count.value + block.lane, limit, WARP):
            indices[block.index, position] = -1


def _triangle(side: Expr) -> Expr:
    return side * (side + 1) // 2
