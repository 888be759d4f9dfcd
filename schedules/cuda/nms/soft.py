"""Soft-NMS in one block, which speculatively selects up to 32 boxes in a round, with the serial loop's exact result.

1. Every thread decays its boxes' scores by the boxes that the last round selected, in their order.
2. Each warp nominates its best few boxes. The best 32 of all nominees form the shortlist.
3. The block computes the decay weight of each pair in the shortlist.
4. One warp runs the serial loop on the shortlist alone. Other scores can only fall, so it may continue for as long as
   its best box precedes every box outside the shortlist.
"""

from typing import ClassVar, NamedTuple

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select
from tvm_vision.ops.boxes.boxes import columns_at
from tvm_vision.ops.nms.soft import SELECTED, SelectedList, SoftSuppress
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
class SoftNmsConfig:
    nominees: int = 4
    """How many boxes each warp nominates. With fewer, a round is faster but selects fewer boxes."""

    search_space: ClassVar = {"nominees": (3, 4, 5, 6)}


@CudaSchedule.program(SoftSuppress)
def soft_suppress(request: SoftSuppress, schedule: CudaSchedule) -> Results:
    with ir.Program("soft_suppress") as program:
        selected = SelectedList(program, request)
        boxes = _Boxes(program, request)
        with kernel(1, _THREADS) as block:
            rounds = _Rounds(block, request, boxes, schedule.config(SoftNmsConfig).nominees, schedule.arch)
            boxes.load(block)
            count = ir.variable(0)
            added = ir.variable(0)
            is_running = ir.variable(True)
            with ir.repeat(is_running.value, count.value < request.limit):
                rounds.make_shortlist(*rounds.decay_scores(added.value))
                block.sync()
                rounds.weigh_shortlist()
                block.sync()
                added.value = rounds.select_boxes(selected, count.value)
                count.value = count.value + added.value
                is_running.value = added.value > 0
            selected.finish(count.value, block.thread, block.threads)
    return selected.results()


class _SortKey(NamedTuple):
    """A box's position in the order of scores: its key, and its index to break ties."""

    key: Expr
    index: Expr

    def precedes(self, other: "_SortKey") -> Expr:
        return ir.let(precedes(*self, *other))

    def replaced_if(self, condition: Expr, other: "_SortKey") -> "_SortKey":
        return _SortKey(
            *(ir.let(select(condition, other_part, own)) for own, other_part in zip(self, other, strict=True))
        )


class _Boxes:
    """The boxes and their current scores, padded to a multiple of the block size with boxes that count as selected."""

    def __init__(self, program: ir.Program, request: SoftSuppress) -> None:
        self._request = request
        dtype = dtype_of(request.scores)
        self.slots = tirx.ceildiv(request.scores.shape[0], _THREADS) * _THREADS
        self._columns = program.array("slot_boxes", (self.slots, request.boxes.shape[1]), dtype)
        self.scores = program.array("slot_scores", (self.slots,), dtype)
        self.group_type = None if request.groups is None else dtype_of(request.groups)
        self._groups = program.array("slot_groups", (self.slots,), self.group_type) if self.group_type else None

    def __getitem__(self, slot: Expr) -> Candidate:
        group = self._groups[slot] if self._groups else None
        return Candidate.read(self._request.overlap, self._columns, slot, group=group)

    def load(self, block: Block) -> None:
        request = self._request
        (n,) = self._request.scores.shape
        for slot in block.strided(self.slots):
            index = ir.let(tirx.min(_transposed(slot), n - 1))
            *box, score = map(ir.let, (*columns_at(request.boxes, index), request.scores[index]))
            for column, value in enumerate(box):
                self._columns[slot, column] = value
            self.scores[slot] = select(_transposed(slot) < n, score, SELECTED)
            if self._groups and request.groups is not None:
                self._groups[slot] = request.groups[index]


def _transposed(number: Expr) -> Expr:
    """A box's slot from its index, or the reverse. It interleaves a sorted list across all the warps."""
    return number // _THREADS * _THREADS + number % WARP * WARP + number // WARP % WARP


class _Rounds:
    def __init__(self, block: Block, request: SoftSuppress, boxes: _Boxes, nominees: int, arch: str) -> None:
        self._block = block
        self._request = request
        self._boxes = boxes
        self._nominees_per_warp = nominees
        self._arch = arch
        dtype = dtype_of(request.scores)
        self._no_box = _SortKey(last_key(f"uint{bits_of(dtype)}"), cast(_NO_INDEX, "int32"))
        self._nominees = SharedList(block, nominees * WARP, dtype_of(self._no_box.key))
        self._shortlist, self._selected = (
            BoxTile(block, WARP, request.overlap, dtype, boxes.group_type) for _ in range(2)
        )
        self._scores = block.shared("scores", WARP, dtype)
        self._indices = block.shared("indices", WARP, "int32")
        self._is_last = block.shared("is_last", WARP, "int32")
        """Set for a box that was its warp's last nominee, so that a box outside the shortlist may directly follow it.
        """
        self._weights = block.shared("weights", (WARP, WARP), dtype)
        """[the box that is selected, the box that it decays]"""
        self._added = block.shared("added", 1, "int32")

    def decay_scores(self, added: Expr) -> tuple[_SortKey, _SortKey]:
        """Applies the `added` boxes of the last round, and returns this thread's best two."""
        request = self._request
        scores = self._boxes.scores
        best, second = ([ir.variable(part) for part in self._no_box] for _ in range(2))
        for slot in self._block.strided(self._boxes.slots):
            own = self._boxes[slot]
            score = ir.variable(scores[slot])
            with ir.when(added > 0, request.may_pass(score.value)):
                touching = self._selected.touching(own, 0)
                touching.value &= first_bits(added)
                with ir.repeat(touching.value != 0):
                    score.value *= self._weight(own, self._selected[pop_bit(touching)])
                scores[slot] = score.value
            new = _SortKey(ir.let(score_key(score.value)), ir.let(_transposed(slot)))
            is_best = new.precedes(_read(best))
            is_second = new.precedes(_read(second))
            _assign(second, _read(second).replaced_if(is_second, new).replaced_if(is_best, _read(best)))
            _assign(best, _read(best).replaced_if(is_best, new))
        return _read(best), _read(second)

    def make_shortlist(self, best: _SortKey, second: _SortKey) -> None:
        """A thread nominates only its best box, but the warp's last nominee has to bound all its other boxes."""
        block = self._block
        last = self._nominees_per_warp - 1
        for pick in range(self._nominees_per_warp):
            if pick == last:
                best = best.replaced_if(second.precedes(best), second)
            nominee = self._warp_best(best)
            with ir.when(block.lane == 0):
                self._nominees.put(pick * WARP + block.warp, *nominee)
            best = best.replaced_if(best.index == nominee.index, self._no_box)
        rank = self._nominees.rank(self._nominees_per_warp * WARP)
        with ir.when(block.warp <= last, rank < WARP):
            index = ir.let(self._nominees.indices[block.thread])
            slot = ir.let(_transposed(index))
            score = ir.let(self._boxes.scores[slot])
            self._shortlist.put(self._boxes[slot], rank)
            self._scores[rank] = score
            self._indices[rank] = index
            self._is_last[rank] = block.warp == last

    def weigh_shortlist(self) -> None:
        block = self._block
        self._weights[block.warp, block.lane] = self._weight(self._shortlist[block.lane], self._shortlist[block.warp])

    def select_boxes(self, results: SelectedList, count: Expr) -> Expr:
        """Appends shortlisted boxes to the `count` results so far, and returns how many. It ends with a barrier."""
        block = self._block
        request = self._request
        with ir.when(block.warp == 0):
            score = ir.variable(self._scores[block.lane])
            index = ir.let(self._indices[block.lane])
            own = _SortKey(ir.let(score_key(score.value)), index)
            lasts = ir.variable(ballot(self._is_last[block.lane] != 0) | bit(WARP - 1))
            last = pop_bit(lasts)
            bound = _SortKey(*(shuffle(part, last) for part in own))
            # Negative scores can rise toward 0, so after a round's first box only positive scores are selected.
            passing, positive = (ir.let(score_key(s)) for s in (request.threshold, tirx.max(request.threshold, 0)))
            added = ir.variable(0)
            position = ir.variable(-1)
            final = ir.variable(score.value)
            needed = ir.variable(passing)
            is_running = ir.variable(True)
            with ir.repeat(is_running.value):
                first = self._warp_best(_SortKey(ir.let(score_key(score.value)), index))
                lanes = ir.variable(ballot(index == first.index))
                weight = ir.let(self._weights[pop_bit(lanes), block.lane])
                is_below_limit = count + added.value < request.limit
                is_running.value = tirx.all(first.key < needed.value, tirx.Not(bound.precedes(first)), is_below_limit)
                is_selected = ir.let(tirx.all(is_running.value, index == first.index))
                position.value = select(is_selected, added.value, position.value)
                final.value = select(is_selected, score.value, final.value)
                score.value = select(is_selected, SELECTED, score.value * weight)
                added.value = added.value + cast(is_running.value, "int32")
                needed.value = positive
            with ir.when(position.value >= 0):
                results.write(count + position.value, final.value, index)
                self._selected.put(self._shortlist[block.lane], position.value)
                self._boxes.scores[_transposed(index)] = SELECTED
            with ir.when(block.lane == 0):
                self._added[0] = added.value
        block.sync()
        return ir.let(self._added[0])

    def _weight(self, own: Candidate, selected: Candidate) -> Expr:
        weight = self._request.weight(own.box, selected.box)
        return weight if own.group is None else select(own.group == selected.group, weight, 1)

    def _warp_best(self, own: _SortKey) -> _SortKey:
        """The best of the lanes' boxes."""
        key = warp_min(own.key, self._arch)
        return _SortKey(key, warp_min(select(own.key == key, own.index, _NO_INDEX), self._arch))


def _read(variables: list[ir.Variable]) -> _SortKey:
    return _SortKey(*(variable.value for variable in variables))


def _assign(variables: list[ir.Variable], sort_key: _SortKey) -> None:
    variables[0].value, variables[1].value = sort_key
