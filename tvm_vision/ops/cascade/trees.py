"""Evaluating a cascade's decision trees on a few windows at a time.

A cell is an offset into an integral image, from a window's origin, and an entry is the value there. Each target chooses
its own memory layout, and so its own offsets.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, select

RECTANGLES = 3
CODE_WORDS = 8
_FINISHED = 2**31 - 1
_LBP_NEIGHBORS = (1, 0), (2, 0), (2, 1), (2, 2), (1, 2), (0, 2), (0, 1), (0, 0)
"""The (row, column) of the block behind each bit of a local binary pattern, from the lowest bit."""

CellOf = Callable[[Expr, Expr, Expr], Expr]
"""`cell_of(tilted, x, y)` is the offset of a point of a window, in the tilted table if `tilted` is 1."""


class Node(NamedTuple):
    """A tree node, loaded once for any number of windows."""

    number: Expr
    cells: Sequence[Expr]
    terms: Sequence[Expr]
    """The float32 weights and threshold of its test."""
    leaves: Sequence[Expr]
    is_stump: Expr


class Windows(NamedTuple):
    """Windows that are evaluated on the same trees together, one in each slot."""

    slots: int
    each: Callable[[], Iterator[Expr]]
    """A loop over the slots in use. Its body may hold only stores, so that it can be vectorized."""
    entry: Callable[[Expr, Expr], Expr]
    """`entry(slot, cell)`"""
    norm_factor: Callable[[Expr], Expr]
    """The variance normalization factor of a slot."""


@attrs.frozen(eq=False)
class Nodes(ABC):
    """The tables of a cascade's N nodes. Tree i starts at node i, and a child comes after its parent."""

    rectangles: te.Tensor
    """[rectangles, N]: x, y, w and h in one byte each, from the lowest."""
    children: te.Tensor
    """[2, N]: the next node on the left and on the right, or 0 where that side ends in a leaf."""
    leaves: te.Tensor
    """[2, N]: the left and the right leaf's value, or 0 where that side goes on."""

    cell_count: ClassVar[int]
    term_count: ClassVar[int]

    @property
    def count(self) -> Expr:
        return self.leaves.shape[1]

    def node(self, number: Expr, cells: Sequence[Expr]) -> Node:
        is_stump = (self.children[0, number] | self.children[1, number]) == 0
        return Node(number, cells, self.terms(number), [self.leaves[side, number] for side in (0, 1)], is_stump)

    @abstractmethod
    def cells(self, number: Expr, cell_of: CellOf) -> list[Expr]:
        """The cells that a node reads."""

    @abstractmethod
    def is_inside(self, number: Expr, width: Expr, height: Expr) -> Expr:
        """Whether a node reads only cells of a window of this size."""

    def has_later_children(self, number: Expr) -> Expr:
        children = (self.children[side, number] for side in (0, 1))
        return tirx.all(*(tirx.any(c == 0, tirx.all(c > number, c < self.count)) for c in children))

    @abstractmethod
    def terms(self, number: Expr) -> list[Expr]: ...

    @abstractmethod
    def goes_left(self, node: Node, windows: Windows) -> Callable[[Expr], Expr]:
        """Evaluates a node on the windows, and returns the outcome as a function of the slot."""

    def add_leaves(self, tree: Expr, node_at: Callable[[Expr], Node], windows: Windows, totals: ir.Array) -> None:
        """Adds the leaf that each window reaches in one tree to its slot of the float64 `totals`."""
        node = node_at(tree)
        with ir.cases() as case:
            with case(node.is_stump):
                goes_left = self.goes_left(node, windows)
                leaves = list(map(ir.let, node.leaves))
                for i in windows.each():
                    totals[i] += cast(select(goes_left(i), *leaves), "float64")
            with case():
                self._descend(tree, node_at, windows, totals)

    def _descend(self, tree: Expr, node_at: Callable[[Expr], Node], windows: Windows, totals: ir.Array) -> None:
        """Evaluates, on all windows and in index order, each node that at least one of them reaches."""
        number = ir.variable(tree)
        current = ir.local("current_nodes", windows.slots, "int32")
        for i in range(windows.slots):
            current[i] = _FINISHED
        for i in windows.each():
            current[i] = number.value
        with ir.repeat(number.value != _FINISHED):
            node = node_at(ir.let(number.value))
            goes_left = self.goes_left(node, windows)
            leaves = list(map(ir.let, node.leaves))
            children = [ir.let(self.children[side, node.number]) for side in (0, 1)]
            children = [ir.let(select(child > node.number, child, _FINISHED)) for child in children]
            for i in windows.each():
                is_here = current[i] == node.number
                totals[i] += cast(select(is_here, select(goes_left(i), *leaves), 0), "float64")
                current[i] = select(is_here, select(goes_left(i), *children), current[i])
            number.value = _FINISHED
            for i in range(windows.slots):
                number.value = tirx.min(number.value, current[i])

    def _rectangle(self, i: int, number: Expr) -> list[Expr]:
        return _unpack(ir.let(self.rectangles[i, number]))


@attrs.frozen(eq=False)
class HaarNodes(Nodes):
    """A window goes left if the weighted sum over two or three rectangles, normalized, is below a threshold."""

    weights: te.Tensor
    """[RECTANGLES, N]"""
    is_tilted: te.Tensor
    """1 where the rectangles are rotated by 45 degrees."""
    thresholds: te.Tensor
    has_tilted: bool
    """Whether any node may have such rectangles."""

    cell_count: ClassVar = 4 * RECTANGLES
    term_count: ClassVar = RECTANGLES + 1

    def cells(self, number: Expr, cell_of: CellOf) -> list[Expr]:
        tilted = ir.let(self.is_tilted[number]) if self.has_tilted else 0
        cells = []
        for i in range(RECTANGLES):
            x, y, w, h = self._rectangle(i, number)
            for across, down in ((0, 0), (w, 0), (0, h), (w, h)):
                cells.append(ir.let(cell_of(tilted, x + across - tilted * down, y + down + tilted * across)))
        return cells

    def is_inside(self, number: Expr, width: Expr, height: Expr) -> Expr:
        tilted = self.is_tilted[number]
        conditions = [tilted >= 0, tilted <= int(self.has_tilted)]
        for i in range(RECTANGLES):
            x, y, w, h = _unpack(self.rectangles[i, number])
            conditions += [x + w <= width, y + h <= height]
            if self.has_tilted:
                conditions.append(tirx.any(tilted == 0, tirx.all(x >= h, y + w + h <= height)))
        return tirx.all(*conditions)

    def terms(self, number: Expr) -> list[Expr]:
        return [*(self.weights[i, number] for i in range(RECTANGLES)), self.thresholds[number]]

    def goes_left(self, node: Node, windows: Windows) -> Callable[[Expr], Expr]:
        *weights, threshold = map(ir.let, node.terms)
        features = ir.local("features", windows.slots, "float32")

        def part(rectangle: int, i: Expr) -> Expr:
            entries = [windows.entry(i, cell) for cell in node.cells[4 * rectangle : 4 * rectangle + 4]]
            return weights[rectangle] * cast(cast(area_sum(entries), "int32"), "float32")

        for i in windows.each():
            features[i] = part(0, i) + part(1, i)
        with ir.when(weights[2] != 0):
            for i in windows.each():
                features[i] += part(2, i)
        return lambda i: features[i] * windows.norm_factor(i) < threshold


@attrs.frozen(eq=False)
class LbpNodes(Nodes):
    """A node's one rectangle is the first of 3 x 3 blocks. Those around the middle one give a code of 8 bits.

    A bit is 1 if its block's sum is at least the middle one's. A window goes left if its code is in the node's set.
    """

    codes: te.Tensor
    """[N, CODE_WORDS]: a bit for each code."""

    cell_count: ClassVar = 16
    term_count: ClassVar = 0

    def cells(self, number: Expr, cell_of: CellOf) -> list[Expr]:
        x, y, w, h = self._rectangle(0, number)
        return [ir.let(cell_of(0, x + column * w, y + row * h)) for row in range(4) for column in range(4)]

    def is_inside(self, number: Expr, width: Expr, height: Expr) -> Expr:
        x, y, w, h = _unpack(self.rectangles[0, number])
        return tirx.all(x + 3 * w <= width, y + 3 * h <= height)

    def terms(self, number: Expr) -> list[Expr]:
        return []

    def goes_left(self, node: Node, windows: Windows) -> Callable[[Expr], Expr]:
        entries = ir.local("entries", (self.cell_count, windows.slots), "int32")
        middles, codes, bits = (ir.local(name, windows.slots, "int32") for name in ("middles", "codes", "bits"))

        def block_sum(row: int, column: int, i: Expr) -> Expr:
            return cast(area_sum([entries[4 * row + column + k, i] for k in (0, 1, 4, 5)]), "int32")

        for i in windows.each():
            for k, cell in enumerate(node.cells):
                entries[k, i] = windows.entry(i, cell)
            middles[i] = block_sum(1, 1, i)
            zero = cast(0, "int32")
            codes[i] = sum(select(block_sum(*at, i) >= middles[i], 1 << k, zero) for k, at in enumerate(_LBP_NEIGHBORS))
            bits[i] = self.codes[node.number, codes[i] >> 5] >> (codes[i] & 31) & 1
        return lambda i: bits[i] != 0


def _unpack(rectangle: Expr) -> list[Expr]:
    return [rectangle >> shift & 255 for shift in (0, 8, 16, 24)]


def area_sum(entries: Sequence[Expr]) -> Expr:
    """uint32, from the entries at four corners. It is right even where the table has wrapped."""
    first, across, down, last = (cast(entry, "uint32") for entry in entries)
    return first - across - down + last
