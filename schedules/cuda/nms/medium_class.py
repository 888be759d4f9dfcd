"""Greedy NMS of one class by one block, which compacts the candidates, sorts them, and stops at the limit."""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, select
from tvm_vision.ops.nms.greedy import SuppressClasses

from ..boxes.tile import BoxTile, Candidate
from ..primitives.bits import bits_below, count_bits, has_bit
from ..primitives.block_radix_scatter import Scatter, Source
from ..primitives.block_radix_sort import DIGIT_BITS, DIGITS, Reader, Tile, TileShape, count_digits, digit_of
from ..primitives.comparison_rank import count_before
from ..primitives.launch import WARP, Block
from ..primitives.warp import ballot, sync_warp
from .marks import list_marked
from .warp_greedy import decide_in_warp


class ClassCandidates:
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

    def gather(self, marks: ir.Array, b: Expr, c: Expr, max_listed: Expr) -> Expr:
        """Returns the number of marked boxes, and lists them if that is at most `max_listed`."""

        def put(position: Expr, index: Expr) -> None:
            self._indices[self._block.index, 0, position] = index

        return list_marked(self._block, self._tile.scan, marks, (b, c), (0, max_listed), put, count_all=True)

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


class BlockGreedy:
    """Greedy NMS by one block, with a box for each thread. Boxes are tested only against those that were kept."""

    def __init__(self, block: Block, request: SuppressClasses, tile: BoxTile) -> None:
        self._block = block
        self._request = request
        self._tile = tile
        self._survivors = block.shared("survivors", block.warps, "uint32")

    def run(
        self, b: Expr, c: Expr, count: Expr, candidates: ClassCandidates, keys: ir.Array, indices: ir.Array
    ) -> Expr:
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
