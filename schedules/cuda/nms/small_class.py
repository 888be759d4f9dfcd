"""Greedy NMS of a class with at most 32 candidates, by one warp. It needs no sort and no scratch memory."""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, select
from tvm_vision.ops.nms.greedy import SuppressClasses
from tvm_vision.ops.sort.keys import precedes, score_key

from ..boxes.tile import BoxTile, Candidate
from ..primitives.bits import bit, count_bits, has_bit, pop_bit
from ..primitives.launch import WARP, Block
from ..primitives.warp import shuffle, sync_warp, warp_scan
from .warp_greedy import decide_in_warp

_WORDS_IN_FLIGHT = 10


class SmallClasses:
    """Each warp of a block takes a class of its own, and has its own 32 slots of the `tile`."""

    def __init__(self, block: Block, request: SuppressClasses, tile: BoxTile) -> None:
        self._block = block
        self._request = request
        self._tile = tile
        self._listed = block.shared("listed", (block.warps, WARP), "int32")

    def gather(self, marks: ir.Array, b: Expr, c: Expr) -> Expr:
        """Lists the marked boxes in any order, and returns their number. It gives up once that is over 32."""
        block = self._block
        words = marks.shape[2]
        count = ir.variable(0)
        base = ir.variable(0)
        own = ir.local("marks", _WORDS_IN_FLIGHT, "uint32")

        def word(i: Expr) -> Expr:
            return base.value + i * WARP + block.lane

        with ir.repeat(base.value < words, count.value <= WARP):
            found = ir.variable(0)
            for i in ir.unroll(_WORDS_IN_FLIGHT):
                own[i] = tirx.if_then_else(word(i) < words, marks[b, c, word(i)], cast(0, "uint32"))
            for i in ir.unroll(_WORDS_IN_FLIGHT):
                found.value += count_bits(own[i])
            inclusive = warp_scan(block, found.value)
            slot = ir.variable(count.value + inclusive - found.value)
            count.value += shuffle(inclusive, WARP - 1)
            with ir.when(found.value > 0, count.value <= WARP):
                for i in ir.unroll(_WORDS_IN_FLIGHT):
                    bits = ir.variable(own[i])
                    with ir.repeat(bits.value != 0):
                        self._listed[block.warp, slot.value] = word(i) * WARP + pop_bit(bits)
                        slot.value += 1
            base.value += _WORDS_IN_FLIGHT * WARP
        sync_warp()
        return ir.let(count.value)

    def run(self, b: Expr, c: Expr, count: Expr, keys: ir.Array, indices: ir.Array) -> Expr:
        """Writes the survivors among the first `count` listed boxes, best first, and returns their number."""
        block = self._block
        request = self._request
        survivors = ir.variable(0, "uint32")
        with ir.when(count > 0):
            index = ir.let(self._listed[block.warp, tirx.min(block.lane, count - 1)])
            key = ir.let(score_key(ir.let(request.scores[b, index, c])))
            box = Candidate.read(request.overlap, request.boxes, b, index)
            better = ir.variable(0, "uint32")
            self._tile.put(box)
            for lane in ir.loop(count):
                better.value |= select(precedes(shuffle(key, lane), shuffle(index, lane), key, index), bit(lane), 0)
            sync_warp()
            suppressors = self._tile.suppressors(box, block.warp, better.value)
            decide_in_warp(block, suppressors, ir.variable(block.lane < count), True, survivors)
            rank = ir.let(count_bits(survivors.value & better.value))
            with ir.when(has_bit(survivors.value, block.lane), rank < request.limit):
                keys[b, c, rank], indices[b, c, rank] = key, index
            sync_warp()  # All lanes have finished reading the slots.
        return ir.let(tirx.min(count_bits(survivors.value), request.limit))
