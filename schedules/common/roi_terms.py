"""The first step of RoIAlign on the CPU and on CUDA: each box's weights, worked out once for all channels.

Bilinear weights are separable, so a bin is a sum over its row terms times its column terms. A term is one row or column
of cells and its weight. Samples that share a cell share its term.
"""

import functools
from collections.abc import Callable

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Schedule
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, select, unravel
from tvm_vision.ops.images.sampling import Span
from tvm_vision.ops.rcnn.roi_align import PoolRois
from tvm_vision.ops.rcnn.roi_bins import Bins

ROWS, COLUMNS = 0, 1
_QUICK_JOBS = 4096


class Terms:
    """The tables of all boxes. Making one adds the loop that fills them to the program."""

    def __init__(self, program: ir.Program, request: PoolRois, schedule: Schedule) -> None:
        boxes, _, height, width = request.shape
        self._request, self._height = request, height
        self._rooms = self._room(height, -2), self._room(width, -1)
        self.addresses = program.array("addresses", (boxes,), "uint64")
        """Of each box's features."""
        self.channel_strides = program.array("channel_strides", (boxes,), "int32")
        self.offsets = program.array("offsets", (boxes, sum(self._rooms)), "int32")
        """For each box and slot, that of a term's cells within a channel."""
        self.weights = program.array("weights", self.offsets.shape, compute_type(request.dtype))
        self._slots = program.array("slots", (boxes, height + width, 2), "int32")
        jobs = boxes * (height + width)
        for job in schedule.each(jobs, jobs < _QUICK_JOBS):
            self._fill(*map(ir.let, unravel(job, (boxes, height + width))))

    def slots(self, k: Expr, axis: int, number: Expr) -> Span:
        """Where the terms are of one of box k's ROWS or COLUMNS of bins."""
        return Span(*(ir.let(self._slots[k, number + self._height * axis, end]) for end in range(2)))

    def _room(self, bins: Expr, axis: int) -> Expr:
        """A sample has two terms. Without a ratio, each cell is in one bin, but for the two that neighbours share."""
        ratio, levels = self._request.sampling_ratio, self._request.pyramid.levels
        longest = functools.reduce(tirx.max, (level.features.shape[axis] for level in levels))
        return select(ratio > 0, 2 * ratio * bins, longest + 2 * bins)

    def _fill(self, k: Expr, entry: Expr) -> None:
        roi, ratio = self._request.roi(k), self._request.sampling_ratio
        with ir.when(entry == 0):
            self.addresses[k], self.channel_strides[k] = roi.address, roi.strides.channel
        rows = entry, 0, roi.strides.row, *roi.rows
        columns = entry - self._height, self._rooms[ROWS], roi.strides.column, *roi.columns
        number, base, stride, *fields = ir.choose(cast(entry >= self._height, "int32"), (rows, columns))
        bins, first, stop = Bins(*fields), ir.variable(0), ir.variable(0)
        with ir.when(bins.samples > 0):
            first.value, limit = (
                ir.let(base + select(ratio > 0, 2 * ratio * i, bins.tap(i, 0).low + 2 * i))
                for i in (number, number + 1)
            )
            stop.value = first.value

            def add(cell: Expr, weight: Expr) -> None:
                # In a box of many millions of cells, rounding can put a sample among the next bin's.
                with ir.when(stop.value < limit):
                    self.offsets[k, stop.value], self.weights[k, stop.value] = cell * stride, weight
                    stop.value += 1

            _merge_samples(bins, number, add)
        self._slots[k, entry, 0], self._slots[k, entry, 1] = first.value, stop.value


def _merge_samples(bins: Bins, number: Expr, add: Callable[[Expr, Expr], None]) -> None:
    """Walks up a bin's samples, and calls `add(cell, weight)` for each cell that it has left behind."""
    samples, dtype = bins.on_map(number), dtype_of(bins.size)
    share = ir.let(1 / cast(bins.samples, dtype))
    cell, own, following = ir.variable(-1), ir.variable(0, dtype), ir.variable(0, dtype)
    for i in ir.loop(samples.size):
        tap = bins.tap(number, select(bins.size < 0, samples.stop - 1 - i, samples.first + i))
        with ir.when(cell.value >= 0, tap.low > cell.value):
            add(cell.value, own.value * share)
            with ir.when(tap.low > cell.value + 1):
                add(cell.value + 1, following.value * share)
                following.value = 0
            own.value, following.value = following.value, 0
        cell.value = tap.low
        own.value += 1 - tap.weight
        following.value += tap.weight
    with ir.when(cell.value >= 0):
        add(cell.value, own.value * share)
        with ir.when(cell.value + 1 < bins.length):
            add(cell.value + 1, following.value * share)
