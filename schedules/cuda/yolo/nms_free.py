"""The best rows of an NMS-free model.

The usual few hundred are rank-sorted in one launch, where a warp counts the boxes that precede one box. More take two
launches: a block compacts and radix-sorts the passing scores of a chunk, and the chunks are then merged as classes are.
"""

import operator

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, product, select
from tvm_vision.ops.nms.detections import DetectionTable
from tvm_vision.ops.nms.greedy import Survivors
from tvm_vision.ops.sort.keys import passes, precedes, score_key
from tvm_vision.ops.yolo.nms_free import BestRows

from ..nms.merge_detections import merge_into
from ..primitives.block_radix_sort import Tile, TileShape
from ..primitives.launch import WARP, kernel
from ..primitives.warp import warp_reduce
from ..schedule import CudaSchedule

_WARPS = 4
_MAX_RANKED_ROWS = 512
_MAX_RANKED_PAIRS = 1 << 23
"""Heuristics: up to either, for an image or for the batch, the rank sort costs less than a second launch."""
_CHUNKS = 16
"""A heuristic: chunks grow to keep their number near this, since the merge searches each for every row."""
_MIN_CHUNK = 1024
_TILES = TileShape(1024, 4), TileShape(512, 4)
"""The first that fits shared memory is used."""


@CudaSchedule.program(BestRows)
def best_rows(request: BestRows, schedule: CudaSchedule) -> Results:
    batch, n, _ = request.scores.shape
    is_few = tirx.any(n <= _MAX_RANKED_ROWS, product(batch, n, n) <= _MAX_RANKED_PAIRS)
    in_any_chunk = te.compute((batch, n, n), lambda b, i, _: request.scores[b, i, 0], "scores_by_chunk")
    with ir.Program("best_rows") as program:
        table = DetectionTable(program, attrs.evolve(request, scores=in_any_chunk))
        with ir.cases() as case:
            with case(is_few):
                _rank_sort(request, table)
            with case():
                runs = _sort_chunks(program, request, select(is_few, 0, batch), schedule.shared_bytes)
                merge_into(program, table, runs, request.limit, schedule)
    return table.results()


def _rank_sort(request: BestRows, table: DetectionTable) -> None:
    """Warp i writes box i if that is kept, and row i if that is padding."""
    batch, n, _ = request.scores.shape
    tasks = tirx.max(tirx.max(n, request.limit), 1)
    with kernel(tirx.ceildiv(batch * tasks, _WARPS), _WARPS * WARP) as block:
        task = ir.let(block.index * _WARPS + block.warp)
        tasks = ir.let(tasks)
        b, i = ir.let(task // tasks), ir.let(task % tasks)
        with ir.when(b < batch):
            passing, rank = (warp_reduce(part, operator.add) for part in _tally(request, b, i, block.lane))
            count = ir.let(tirx.min(passing, request.limit))
            with ir.when(block.lane == 0):
                with ir.when(rank < count):
                    table.write(b, rank, i, 0)
                with ir.when(i >= count, i < request.limit):
                    table.pad(b, i)
                with ir.when(i == 0):
                    table.count[b] = count


def _tally(request: BestRows, b: Expr, i: Expr, lane: Expr) -> tuple[Expr, Expr]:
    """Among a lane's boxes, how many pass and how many precede box i. An i past the last box follows all that pass."""
    n = request.scores.shape[1]
    passing = ir.variable(0)
    rank = ir.variable(0)
    key = ir.variable(score_key(request.threshold))
    with ir.when(i < n):
        key.value = score_key(ir.let(request.scores[b, i, 0]))
    for other in ir.loop(lane, n, WARP):
        score = ir.let(request.scores[b, other, 0])
        passing.value += cast(passes(score, request.threshold), "int32")
        rank.value += cast(precedes(score_key(score), other, key.value, i), "int32")
    return passing.value, rank.value


def _sort_chunks(program: ir.Program, request: BestRows, images: Expr, shared_bytes: int) -> Survivors:
    """Each chunk's best passing rows, in order."""
    n = request.scores.shape[1]
    key_type = f"uint{bits_of(dtype_of(request.scores))}"
    shape = next(tile for tile in _TILES if tile.shared_bytes(key_type, tagged=True) <= shared_bytes)
    chunk = tirx.min(tirx.max(tirx.ceildiv(n, _CHUNKS), _MIN_CHUNK), shape.size)
    chunks = tirx.ceildiv(n, chunk)
    keys = program.array("run_keys", (images, chunks, tirx.min(request.limit, chunk)), key_type)
    indices = program.array("run_indices", keys.shape, "int32")
    counts = program.array("run_lengths", keys.shape[:2], "int32")
    with kernel(images * chunks, shape.threads) as block:
        tile = Tile(block, shape.items, key_type)
        listed = block.shared("listed", shape.size, "int32")
        b, number = ir.let(block.index // chunks), ir.let(block.index % chunks)
        stop = ir.let(tirx.min(n - number * chunk, chunk) + number * chunk)
        first = ir.let(number * chunk + block.thread * shape.items)
        scores = [ir.let(request.scores[b, tirx.min(first + i, stop - 1), 0]) for i in range(shape.items)]
        is_listed = [ir.let(tirx.all(first + i < stop, passes(s, request.threshold))) for i, s in enumerate(scores)]
        before, passing = tile.scan(sum(cast(flag, "int32") for flag in is_listed))
        slot = ir.variable(before)
        for i, score in enumerate(scores):
            with ir.when(is_listed[i]):
                tile.keys[slot.value], listed[slot.value] = score_key(score), first + i
                slot.value += 1
        with ir.when(passing > 0):
            tile.sort(passing)
        count = ir.let(tirx.min(passing, request.limit))
        for rank in block.strided(count):
            keys[b, number, rank], indices[b, number, rank] = tile.keys[tile.order[rank]], listed[tile.order[rank]]
        with ir.when(block.thread == 0):
            counts[b, number] = count
    return Survivors(keys, indices, counts)
