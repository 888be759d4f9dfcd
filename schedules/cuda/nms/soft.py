"""Soft NMS in one block, which takes up to 32 boxes in a round, and the same ones as a serial loop.

1. Every thread scales its boxes' scores for those that the last round took, in their order.
2. Each warp offers its best few boxes. The best 32 of all the offers are the leaders.
3. The block works out the weight of each pair of leaders.
4. One warp runs the serial loop on the leaders alone. Other scores can only fall, so it may go on for as long as its
   best is ahead of all that any other box had.
"""

from typing import ClassVar, NamedTuple

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select
from tvm_vision.ops.boxes.boxes import columns_at
from tvm_vision.ops.nms.soft import TAKEN, SoftSuppress, TakenList
from tvm_vision.ops.sort.keys import last_key, precedes, score_key

from ..boxes.tile import BoxTile, Candidate
from ..primitives.bits import bit, first_bits, pop_bit
from ..primitives.comparison_rank import SharedList
from ..primitives.launch import WARP, Block, kernel
from ..primitives.warp import ballot, shuffle, warp_min
from ..schedule import CudaSchedule

_THREADS = WARP * WARP
_NO_INDEX = 2**31 - 1


@attrs.frozen
class SoftConfig:
    offers: int = 4
    """How many boxes each warp offers. With fewer, a round is quicker and takes fewer."""

    search_space: ClassVar = {"offers": (3, 4, 5, 6)}


@CudaSchedule.program(SoftSuppress)
def soft_suppress(request: SoftSuppress, schedule: CudaSchedule) -> Results:
    with ir.Program("soft_suppress") as program:
        taken, boxes = TakenList(program, request), _Boxes(program, request)
        with kernel(1, _THREADS) as block:
            rounds = _Rounds(block, request, boxes, schedule.config(SoftConfig).offers, schedule.arch)
            boxes.load(block)
            count, added, goes_on = ir.variable(0), ir.variable(0), ir.variable(True)
            with ir.repeat(goes_on.value, count.value < request.limit):
                rounds.choose_leaders(*rounds.scale(added.value))
                block.sync()
                rounds.weigh_leaders()
                block.sync()
                added.value = rounds.take(taken, count.value)
                count.value, goes_on.value = count.value + added.value, added.value > 0
            taken.finish(count.value, block.thread, block.threads)
    return taken.results()


class _Standing(NamedTuple):
    """Where a box stands in the order of scores."""

    key: Expr
    index: Expr

    def precedes(self, other: "_Standing") -> Expr:
        return ir.let(precedes(*self, *other))

    def unless(self, condition: Expr, other: "_Standing") -> "_Standing":
        return _Standing(*(ir.let(select(condition, theirs, own)) for own, theirs in zip(self, other, strict=True)))


class _Boxes:
    """The boxes and their scores so far, in slots that fill whole blocks of threads. Those left over count as taken."""

    def __init__(self, program: ir.Program, request: SoftSuppress) -> None:
        self._request, dtype = request, dtype_of(request.scores)
        self.slots = tirx.ceildiv(request.scores.shape[0], _THREADS) * _THREADS
        self._columns = program.array("slot_boxes", (self.slots, request.boxes.shape[1]), dtype)
        self.scores = program.array("slot_scores", (self.slots,), dtype)
        self.group_type = None if request.groups is None else dtype_of(request.groups)
        self._groups = program.array("slot_groups", (self.slots,), self.group_type) if self.group_type else None

    def __getitem__(self, slot: Expr) -> Candidate:
        group = self._groups[slot] if self._groups else None
        return Candidate.read(self._request.overlap, self._columns, slot, group=group)

    def load(self, block: Block) -> None:
        request, (n,) = self._request, self._request.scores.shape
        for slot in block.share(self.slots):
            index = ir.let(tirx.min(_transposed(slot), n - 1))
            *box, score = map(ir.let, (*columns_at(request.boxes, index), request.scores[index]))
            for column, value in enumerate(box):
                self._columns[slot, column] = value
            self.scores[slot] = select(_transposed(slot) < n, score, TAKEN)
            if self._groups and request.groups is not None:
                self._groups[slot] = request.groups[index]


def _transposed(number: Expr) -> Expr:
    """A box's slot from its index, or the reverse. It deals the boxes of a sorted list to all the warps in turn."""
    return number // _THREADS * _THREADS + number % WARP * WARP + number // WARP % WARP


class _Rounds:
    def __init__(self, block: Block, request: SoftSuppress, boxes: _Boxes, offers: int, arch: str) -> None:
        self._block, self._request, self._boxes, self._offers, self._arch = block, request, boxes, offers, arch
        dtype = dtype_of(request.scores)
        self._nobody = _Standing(last_key(f"uint{bits_of(dtype)}"), cast(_NO_INDEX, "int32"))
        self._offered = SharedList(block, offers * WARP, dtype_of(self._nobody.key))
        self._leaders, self._taken = (BoxTile(block, WARP, request.overlap, dtype, boxes.group_type) for _ in range(2))
        self._scores, self._indices = block.shared("scores", WARP, dtype), block.shared("indices", WARP, "int32")
        self._is_last = block.shared("is_last", WARP, "int32")
        """Set for a leader that was its warp's last offer, so that a box which is no leader may come right after it."""
        self._weights = block.shared("weights", (WARP, WARP), dtype)
        """[the leader that is taken, the leader that it scales]"""
        self._added = block.shared("added", 1, "int32")

    def scale(self, added: Expr) -> tuple[_Standing, _Standing]:
        """Applies the `added` boxes of the last round, and returns this thread's best two."""
        request, scores = self._request, self._boxes.scores
        best, second = ([ir.variable(part) for part in self._nobody] for _ in range(2))
        for slot in self._block.share(self._boxes.slots):
            own, score = self._boxes[slot], ir.variable(scores[slot])
            with ir.when(added > 0, request.may_pass(score.value)):
                touching = self._taken.touching(own, 0)
                touching.value &= first_bits(added)
                with ir.repeat(touching.value != 0):
                    score.value *= self._weight(own, self._taken[pop_bit(touching)])
                scores[slot] = score.value
            new = _Standing(ir.let(score_key(score.value)), ir.let(_transposed(slot)))
            is_best, is_second = new.precedes(_read(best)), new.precedes(_read(second))
            _assign(second, _read(second).unless(is_second, new).unless(is_best, _read(best)))
            _assign(best, _read(best).unless(is_best, new))
        return _read(best), _read(second)

    def choose_leaders(self, best: _Standing, second: _Standing) -> None:
        """A thread offers only its best box, until the warp's last offer, which has to bound all that it holds back."""
        block, last = self._block, self._offers - 1
        for turn in range(self._offers):
            if turn == last:
                best = best.unless(second.precedes(best), second)
            offer = self._first(best)
            with ir.when(block.lane == 0):
                self._offered.put(turn * WARP + block.warp, *offer)
            best = best.unless(best.index == offer.index, self._nobody)
        rank = self._offered.rank(self._offers * WARP)
        with ir.when(block.warp <= last, rank < WARP):
            index = ir.let(self._offered.indices[block.thread])
            slot = ir.let(_transposed(index))
            score = ir.let(self._boxes.scores[slot])
            self._leaders.put(self._boxes[slot], rank)
            self._scores[rank], self._indices[rank], self._is_last[rank] = score, index, block.warp == last

    def weigh_leaders(self) -> None:
        block = self._block
        self._weights[block.warp, block.lane] = self._weight(self._leaders[block.lane], self._leaders[block.warp])

    def take(self, results: TakenList, count: Expr) -> Expr:
        """Appends leaders to the `count` results so far, and returns how many. It ends with a barrier."""
        block, request = self._block, self._request
        with ir.when(block.warp == 0):
            score, index = ir.variable(self._scores[block.lane]), ir.let(self._indices[block.lane])
            own = _Standing(ir.let(score_key(score.value)), index)
            lasts = ir.variable(ballot(self._is_last[block.lane] != 0) | bit(WARP - 1))
            last = pop_bit(lasts)
            bound = _Standing(*(shuffle(part, last) for part in own))
            # Negative scores may rise as far as 0, so only a round's first box is taken without being over that.
            passing, positive = (ir.let(score_key(s)) for s in (request.threshold, tirx.max(request.threshold, 0)))
            added, position, final = ir.variable(0), ir.variable(-1), ir.variable(score.value)
            needed, goes_on = ir.variable(passing), ir.variable(True)
            with ir.repeat(goes_on.value):
                first = self._first(_Standing(ir.let(score_key(score.value)), index))
                lanes = ir.variable(ballot(index == first.index))
                weight = ir.let(self._weights[pop_bit(lanes), block.lane])
                has_room = count + added.value < request.limit
                goes_on.value = tirx.all(first.key < needed.value, tirx.Not(bound.precedes(first)), has_room)
                is_taken = ir.let(tirx.all(goes_on.value, index == first.index))
                position.value = select(is_taken, added.value, position.value)
                final.value = select(is_taken, score.value, final.value)
                score.value = select(is_taken, TAKEN, score.value * weight)
                added.value, needed.value = added.value + cast(goes_on.value, "int32"), positive
            with ir.when(position.value >= 0):
                results.write(count + position.value, final.value, index)
                self._taken.put(self._leaders[block.lane], position.value)
                self._boxes.scores[_transposed(index)] = TAKEN
            with ir.when(block.lane == 0):
                self._added[0] = added.value
        block.sync()
        return ir.let(self._added[0])

    def _weight(self, own: Candidate, taken: Candidate) -> Expr:
        weight = self._request.weight(own.box, taken.box)
        return weight if own.group is None else select(own.group == taken.group, weight, 1)

    def _first(self, own: _Standing) -> _Standing:
        """The first of the lanes' boxes."""
        key = warp_min(own.key, self._arch)
        return _Standing(key, warp_min(select(own.key == key, own.index, _NO_INDEX), self._arch))


def _read(variables: list[ir.Variable]) -> _Standing:
    return _Standing(*(variable.value for variable in variables))


def _assign(variables: list[ir.Variable], standing: _Standing) -> None:
    variables[0].value, variables[1].value = standing
