"""A bit mask of the scores that pass the threshold, for each class of each image, and its stream compaction."""

from collections.abc import Callable

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, dtype_of, select, unravel
from tvm_vision.ops.nms.greedy import SuppressClasses
from tvm_vision.ops.sort.keys import passes

from ..primitives.bits import bit, count_bits, first_bits, pop_bit
from ..primitives.block_scan import BlockScan
from ..primitives.launch import WARP, Block, each, kernel
from ..primitives.warp import ballot

Put = Callable[[Expr, Expr, Expr, Expr], None]
"""`put(image, class, word, bits)`"""


def mark(request: SuppressClasses, put: Put, classes_per_warp: int) -> None:
    """One launch that calls `put` for every 32 boxes of every class."""
    if request.classes_last:
        _mark_by_classes(request, put)
    else:
        _mark_by_boxes(request, put, classes_per_warp)


def list_marked(
    block: Block,
    scan: BlockScan,
    marks: ir.Array,
    row: tuple[Expr, Expr],
    window: tuple[Expr, Expr],
    put: Callable[[Expr, Expr], None],
    count_all: bool = False,
) -> Expr:
    """Calls `put(position, index)` for the marked boxes of a row whose position among them is in a half-open window.

    With `count_all`, it returns the number of marked boxes, and lists them all only if they fit the window. It ends
    with a barrier.
    """
    first, stop = window
    words = marks.shape[2]
    count = ir.variable(0)
    base = ir.variable(0)
    per_thread = 2
    is_from_start = isinstance(first, int) and first == 0
    with ir.repeat(base.value < words, True if count_all else count.value < stop):
        owned = [base.value + block.thread * per_thread + i for i in range(per_thread)]
        held = [ir.variable(tirx.if_then_else(word < words, marks[*row, word], cast(0, "uint32"))) for word in owned]
        before, total = scan(sum(count_bits(bits.value) for bits in held))
        position = ir.variable(count.value + before)
        with ir.when(count.value + total <= stop if count_all else position.value + per_thread * WARP > first):
            for word, bits in zip(owned, held, strict=True):
                with ir.repeat(bits.value != 0, position.value < stop):
                    index = word * WARP + pop_bit(bits)
                    with ir.when(is_from_start or position.value >= first):
                        put(position.value, index)
                    position.value += 1
        count.value += total
        base.value += block.threads * per_thread
    block.sync()
    return ir.let(count.value)


def _mark_by_classes(request: SuppressClasses, put: Put) -> None:
    """Neighboring pairs of threads read neighboring classes, each thread for 32 boxes. A pair's stores coalesce."""
    batch, n, classes = request.scores.shape
    words = tirx.ceildiv(n, WARP)
    pairs = tirx.ceildiv(words, 2)
    for task in each(batch * pairs * classes * 2):
        b, pair, c = map(ir.let, unravel(task // 2, (batch, pairs, classes)))
        word = ir.let(pair * 2 + task % 2)
        scores = ir.local("scores", WARP, dtype_of(request.scores))
        own = ir.variable(0, "uint32")
        for i in ir.unroll(WARP):
            scores[i] = request.scores[b, tirx.min(word * WARP + i, n - 1), c]
        for i in ir.unroll(WARP):
            own.value |= select(passes(scores[i], request.threshold), bit(i), 0)
        with ir.when(word < words):
            put(b, c, word, own.value & first_bits(n - word * WARP))


def _mark_by_boxes(request: SuppressClasses, put: Put, width: int) -> None:
    """Neighboring threads read neighboring boxes, each for a few classes."""
    batch, n, classes = request.scores.shape
    words = tirx.ceildiv(n, WARP)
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
                put(b, first + block.lane, word, own.value)
