"""The first step of RoIAlign on every target: each box's interpolation weights, computed once for all channels.

Bilinear weights are separable, so a bin is a double sum over its row terms and its column terms. A term is one row or
column of the feature map, with its weight. Samples that read the same row or column share a term.

The host does not know the boxes, so without a sampling ratio each has the capacity of one that covers the map.
"""

import functools
import math
from collections.abc import Callable

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Schedule
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, product, select, unravel
from tvm_vision.ops.images.sampling import Span
from tvm_vision.ops.rcnn.roi_align import PoolRois
from tvm_vision.ops.rcnn.roi_bins import Bins

ROWS = 0
COLUMNS = 1
_MIN_PARALLEL_BINS = 4096
"""A heuristic: with fewer bins than this, starting a CPU thread takes longer than the work."""
_ALLOWED_TERMS = 1 << 22
"""32 MiB in float32."""


def allowed_terms(request: PoolRois) -> Expr:
    """How many terms a call may keep: a fixed number, or those that take as much memory as a float32 result."""
    return tirx.max(math.prod(request.shape) // 2, _ALLOWED_TERMS)


def slots_per_box(request: PoolRois) -> Expr:
    return sum(_capacities(request))


def _capacities(request: PoolRois) -> list[Expr]:
    """The most row terms and column terms of a box.

    A sample has two terms. With adaptive sampling, each cell is in one bin, except two that neighbors share.
    """
    ratio = request.sampling_ratio
    capacities = []
    for axis in (-2, -1):
        bins = request.shape[axis]
        longest = functools.reduce(tirx.max, (level.features.shape[axis] for level in request.pyramid.levels))
        capacities.append(select(ratio > 0, 2 * ratio * bins, longest + 2 * bins))
    return capacities


class Terms:
    """The terms of the boxes `held`, which are numbered from 0 here, and whose slots must not exceed `max_slots`.

    The constructor adds the loop that fills them to the program. The tables' sizes are formulas that every call
    evaluates and that TVM repeats in each of its checks, so they are kept short.
    """

    def __init__(self, program: ir.Program, request: PoolRois, schedule: Schedule, held: Span, max_slots: Expr) -> None:
        boxes, _, height, width = request.shape
        self._held = held
        self._request = request
        self._height = height
        self._capacities = _capacities(request)
        size = tirx.min(product(boxes, slots_per_box(request)), product(max_slots))
        shape = held.size, ir.host_let(slots_per_box(request))
        self.addresses = program.array("addresses", (boxes,), "uint64")
        """The address of each box's feature map."""
        self.channel_strides = program.array("channel_strides", (boxes,), "int32")
        self.offsets = ir.Array(program.array("offsets", (size,), "int32").buffer, shape)
        """For each box and slot, the offset of a term's row or column within a channel."""
        self.weights = ir.Array(program.array("weights", (size,), compute_type(request.dtype)).buffer, shape)
        self._slots = program.array("slots", (boxes, height + width, 2), "int32")
        tasks = held.size * (height + width)
        for task in schedule.each(tasks, tasks < _MIN_PARALLEL_BINS):
            self._fill(*map(ir.let, unravel(task, (held.size, height + width))))

    def slots(self, k: Expr, axis: int, number: Expr) -> Span:
        """The slots that hold the terms of one row or column of box k's bins. `axis` is ROWS or COLUMNS."""
        return Span(*(ir.let(self._slots[k, number + self._height * axis, end]) for end in range(2)))

    def _fill(self, k: Expr, entry: Expr) -> None:
        roi = self._request.roi(self._held.first + k)
        ratio = self._request.sampling_ratio
        with ir.when(entry == 0):
            self.addresses[k] = roi.address
            self.channel_strides[k] = roi.strides.channel
        rows = entry, 0, roi.strides.row, *roi.rows
        columns = entry - self._height, self._capacities[ROWS], roi.strides.column, *roi.columns
        number, base, stride, *fields = ir.choose(cast(entry >= self._height, "int32"), (rows, columns))
        bins = Bins(*fields)
        first, stop = ir.variable(0), ir.variable(0)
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

            merge_samples(bins, number, bins.on_map(number), add)
        self._slots[k, entry, 0], self._slots[k, entry, 1] = first.value, stop.value


def merge_samples(bins: Bins, number: Expr, samples: Span, add: Callable[[Expr, Expr], None]) -> None:
    """Visits samples of a bin in ascending order, and calls `add(cell, weight)` once a cell's weight is complete."""
    dtype = dtype_of(bins.size)
    sample_weight = ir.let(1 / cast(bins.samples, dtype))
    cell = ir.variable(-1)
    current = ir.variable(0, dtype)
    following = ir.variable(0, dtype)
    for i in ir.loop(samples.size):
        tap = bins.tap(number, select(bins.size < 0, samples.stop - 1 - i, samples.first + i))
        with ir.when(cell.value >= 0, tap.low > cell.value):
            add(cell.value, current.value * sample_weight)
            with ir.when(tap.low > cell.value + 1):
                add(cell.value + 1, following.value * sample_weight)
                following.value = 0
            current.value = following.value
            following.value = 0
        cell.value = tap.low
        current.value += 1 - tap.weight
        following.value += tap.weight
    with ir.when(cell.value >= 0):
        add(cell.value, current.value * sample_weight)
        with ir.when(cell.value + 1 < bins.length):
            add(cell.value + 1, following.value * sample_weight)
