"""RoIAlign's interpolation weights by cell of the feature map, which turn its backward pass from a scatter to a gather.

The weights are separable. For each box and each row or column of the map, a table lists the consecutive bins that read
it. Neighboring bins share at most two cells, so the weight of a cell in bin i has its own slot at `cell + 2 * i`.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Schedule
from tvm_vision.language.expr import Expr, cast, clamp, dtype_of, select, unravel
from tvm_vision.language.search import partition_point

from ..images.sampling import Span
from ..rcnn.roi_bins import Bins

ROWS = 0
COLUMNS = 1
_MIN_PARALLEL_BOXES = 64
"""A heuristic: with fewer boxes, starting a CPU thread takes longer than the work."""


class PlacedBox(NamedTuple):
    feature_map: Expr
    """The number of its image and level, or -1 for a box that pools nothing."""
    rows: Bins
    columns: Bins


class Readers(NamedTuple):
    """The bins of one box that read one row or column of the map."""

    first: Expr
    stop: Expr
    slot: Expr
    """That of bin 0."""


class CellWeights:
    """The tables of all boxes. The constructor adds the loops that fill them to the program."""

    def __init__(
        self,
        program: ir.Program,
        schedule: Schedule,
        place: Callable[[Expr], PlacedBox],
        count: Expr,
        bins: tuple[Expr, Expr],
        lengths: tuple[Expr, Expr],
        dtype: str,
    ) -> None:
        """`place(k)` loads one of `count` boxes. `bins` and `lengths` are the sides of a grid and the longest map's."""
        self._place = place
        self._bins = bins
        self._lengths = lengths
        self.feature_maps = program.array("feature_maps", (count,), "int32")
        self._extents = program.array("extents", (2, 2, count), "int32")
        self._readers = program.array("readers", (count, len(Readers._fields), sum(lengths)), "int32")
        self._weights = program.array("cell_weights", (count, sum(lengths) + 2 * sum(bins)), dtype)
        is_small = count < _MIN_PARALLEL_BOXES
        for k in schedule.each(count, is_small):
            self._find_extents(k)
        shape = count, sum(lengths)
        for task in schedule.each(math.prod(shape), is_small):
            self._fill(*map(ir.let, unravel(task, shape)))

    def extent(self, k: Expr, axis: Expr) -> Span:
        """The rows or columns between box k's first and last sample. `axis` is ROWS or COLUMNS."""
        return Span(*(ir.let(self._extents[axis, end, k]) for end in range(2)))

    def readers(self, k: Expr, axis: int, cell: Expr) -> Readers:
        entry = cell + self._lengths[ROWS] * axis
        return Readers(*(ir.let(self._readers[k, field, entry]) for field in range(len(Readers._fields))))

    def terms(self, k: Expr, rows: Readers, columns: Readers) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the bins that read a cell: each one's position in the grid, and the cell's weight in it."""
        for i in ir.loop(rows.first, rows.stop):
            row_weight = ir.let(self._weights[k, rows.slot + 2 * i])
            for j in ir.loop(columns.first, columns.stop):
                yield ir.let(i * self._bins[COLUMNS] + j), ir.let(row_weight * self._weights[k, columns.slot + 2 * j])

    def _find_extents(self, k: Expr) -> None:
        box = self._place(k)
        self.feature_maps[k] = box.feature_map
        for axis, bins in enumerate((box.rows, box.columns)):
            self._extents[axis, 0, k] = self._extents[axis, 1, k] = 0
            with ir.when(box.feature_map >= 0):
                first, last = bins.tap(0, 0), bins.tap(self._bins[axis] - 1, bins.samples - 1)
                self._extents[axis, 0, k] = tirx.min(first.low, last.low)
                self._extents[axis, 1, k] = tirx.max(first.high, last.high) + 1

    def _fill(self, k: Expr, entry: Expr) -> None:
        axis = ir.let(cast(entry >= self._lengths[ROWS], "int32"))
        cell = ir.let(entry - self._lengths[ROWS] * axis)
        first, stop, slot = (ir.variable(0) for _ in Readers._fields)
        with ir.when(self.extent(k, axis).holds(cell)):
            box = self._place(k)
            rows = 0, self._bins[ROWS], *box.rows
            columns = self._lengths[ROWS] + 2 * self._bins[ROWS], self._bins[COLUMNS], *box.columns
            base, count, *fields = ir.choose(axis, (rows, columns))
            view = _CellView(Bins(*fields), cell)
            slot.value = base + view.offset()
            for number in ir.loop(*view.nearby_bins(count)):
                weight = view.weight(number)
                self._weights[k, slot.value + 2 * number] = weight
                with ir.when(weight > 0):
                    first.value = select(stop.value == 0, number, first.value)
                    stop.value = number + 1
        for field, variable in enumerate((first, stop, slot)):
            self._readers[k, field, entry] = variable.value


class _CellView:
    """One axis of a box as one cell sees it. An inverted box is mirrored, so that positions always ascend."""

    def __init__(self, bins: Bins, cell: Expr) -> None:
        self._bins = bins
        self._cell = cell
        self._dtype = dtype_of(bins.size)
        sign = ir.let(select(bins.size < 0, -1, 1))
        self._sign = ir.let(cast(sign, self._dtype))
        self._before, self._after = (ir.let(cast(sign * cell + step, self._dtype)) for step in (-1, 1))

    def offset(self) -> Expr:
        return select(self._sign < 0, self._bins.length - 1 - self._cell, self._cell)

    def nearby_bins(self, count: Expr) -> Span:
        """Each bin counts as reaching to the next one's first sample. So no rounding can give two weights one slot."""
        last = cast(self._bins.length - 1, self._dtype)

        def start(number: Expr) -> Expr:
            return self._sign * clamp(ir.let(self._bins.position(number, 0)), 0, last)

        first = partition_point(0, count - 1, lambda number: start(number + 1) <= self._before)
        return Span(first, partition_point(first, count, lambda number: start(number) < self._after))

    def weight(self, number: Expr) -> Expr:
        """The cell's weight in a bin, from the samples that are at most one cell away."""
        bins = self._bins
        first = partition_point(0, bins.samples, lambda i: self._sign * bins.position(number, i) < self._before)
        stop = partition_point(first, bins.samples, lambda i: self._sign * bins.position(number, i) <= self._after)
        total = ir.variable(0, self._dtype)
        for sample in ir.loop(first, stop):
            total.value += bins.tap(number, sample).blend(lambda cell: cast(cell == self._cell, self._dtype))
        return ir.let(total.value / cast(bins.samples, self._dtype))
