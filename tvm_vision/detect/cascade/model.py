"""What a cascade consists of, and the rules that make one safe to run."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

MIN_SIDE = 3
MAX_SIDE = 255
"""The limits on a window's sides. The sum of squares of a larger window would not fit 32 bits."""
MAX_TREE_NODES = 127
CODES = 256
"""How many local binary patterns there are."""
CODE_WORDS = CODES // 32
_FLOAT32_MAX = float(np.finfo("float32").max)

Size = tuple[int, int]


class Rectangle(NamedTuple):
    """A tilted one has its top corner at (x, y), and runs `width` down to the right and `height` down to the left."""

    x: int
    y: int
    width: int
    height: int
    weight: float


class Feature(NamedTuple):
    rectangles: tuple[Rectangle, ...]
    tilted: bool = False


class Node(NamedTuple):
    """Goes left if the feature, divided by the window's area and standard deviation, is `<` the threshold."""

    feature: Feature
    threshold: float
    left: "Node | float"
    right: "Node | float"

    def nodes(self) -> Iterator["Node"]:
        """This node and all below it, level by level."""
        return _level_by_level(self)


class Block(NamedTuple):
    """The top left one of the 3 x 3 equal blocks that a local binary pattern compares."""

    x: int
    y: int
    width: int
    height: int


class LbpNode(NamedTuple):
    """Goes left if the blocks' pattern is one of `codes`.

    A pattern has a bit for each outer block, clockwise from the top left one, which gives the highest. The bit is 1 if
    the block's sum is at least the middle block's.
    """

    block: Block
    codes: frozenset[int]
    left: "LbpNode | float"
    right: "LbpNode | float"

    def nodes(self) -> Iterator["LbpNode"]:
        """This node and all below it, level by level."""
        return _level_by_level(self)

    @property
    def words(self) -> list[int]:
        """The codes as OpenCV holds them: a bit for each, in signed words."""
        return np.packbits([code in self.codes for code in range(CODES)], bitorder="little").view("<i4").tolist()


def codes_in(words: Sequence[int]) -> frozenset[int]:
    """The reverse of `LbpNode.words`."""
    return frozenset(code for code in range(CODES) if words[code // 32] >> code % 32 & 1)


def _level_by_level(root: Any) -> Iterator[Any]:
    found = [root]
    for node in found:
        yield node
        found += [side for side in (node.left, node.right) if isinstance(side, Node | LbpNode)]


class Stage(NamedTuple):
    """A window passes if the leaves that it reaches add up to `least_total`."""

    trees: tuple[Node | LbpNode, ...]
    threshold: float

    @property
    def least_total(self) -> np.float32:
        return np.float32(self.threshold) - np.float32(1e-5)


ACCEPT_ALL = Stage((Node(Feature((Rectangle(0, 0, 1, 1, 1.0),)), 0.0, 0.0, 0.0),), 0.0)


def check(window: Size, stages: tuple[Stage, ...]) -> None:
    if not all(MIN_SIDE <= side <= MAX_SIDE for side in window):
        raise ValueError(f"expected a window with sides from {MIN_SIDE} to {MAX_SIDE}, got {window[0]} x {window[1]}")
    if not stages:
        raise ValueError("expected at least one stage, got none")
    for number, stage in enumerate(stages):
        try:
            _check_stage(window, stage)
        except ValueError as error:
            raise ValueError(f"stage {number}: {error}") from None
    if len({type(node) for stage in stages for tree in stage.trees for node in tree.nodes()}) > 1:
        raise ValueError("expected only Haar features or only local binary patterns, got both")


def _check_stage(window: Size, stage: Stage) -> None:
    if not stage.trees:
        raise ValueError("expected at least one tree, got none")
    _check_number("threshold", stage.threshold)
    for tree in stage.trees:
        for count, node in enumerate(_level_by_level(tree), 1):
            if count > MAX_TREE_NODES:
                raise ValueError(f"expected at most {MAX_TREE_NODES} nodes in a tree, got more")
            _check_test(window, node)
            for side in (node.left, node.right):
                if not isinstance(side, Node | LbpNode):
                    _check_number("leaf", side)


def _check_test(window: Size, node: Node | LbpNode) -> None:
    if isinstance(node, Node):
        check_feature(window, node.feature)
        _check_number("threshold", node.threshold)
        return
    check_block(window, node.block)
    if others := set(node.codes).difference(range(CODES)):
        raise ValueError(f"expected codes from 0 to {CODES - 1}, got {others.pop()!r}")


def check_block(window: Size, block: Block) -> None:
    x, y, w, h = map(operator.index, block)
    if min(x, y, w, h) < 0 or x + 3 * w > window[0] or y + 3 * h > window[1]:
        raise ValueError(
            f"the 3 x 3 blocks from {x} {y} {w} {h} are out of range of the {window[0]} x {window[1]} window"
        )


def check_feature(window: Size, feature: Feature) -> None:
    if not 1 <= len(feature.rectangles) <= 3:
        raise ValueError(f"expected 1 to 3 rectangles in a feature, got {len(feature.rectangles)}")
    for rectangle in feature.rectangles:
        x, y, w, h = map(operator.index, rectangle[:4])
        left, bottom = (x - h, y + w + h) if feature.tilted else (x, y + h)
        if min(left, y, w, h) < 0 or x + w > window[0] or bottom > window[1]:
            kind = "tilted rectangle" if feature.tilted else "rectangle"
            raise ValueError(f"the {kind} {x} {y} {w} {h} is out of range of the {window[0]} x {window[1]} window")
        _check_number("weight", rectangle.weight)


def _check_number(name: str, value: float) -> None:
    if not abs(value) <= _FLOAT32_MAX:
        raise ValueError(f"expected a {name} that is finite in float32, got {value}")
