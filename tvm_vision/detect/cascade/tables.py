"""A checked cascade as the arrays that its operators read. `ops.cascade.hits.Stages` describes them."""

import numpy as np

from tvm_vision.api.cascade.detect import PackedCascade

from .model import LbpNode, Node, Size, Stage


def tabulate(window: Size, stages: tuple[Stage, ...]) -> PackedCascade:
    # The roots come first. Other nodes join the list as their parents are reached.
    nodes = [(tree, number) for number, stage in enumerate(stages) for tree in stage.trees]
    count = sum(1 for tree, _ in nodes for _ in tree.nodes())
    children, leaves = np.zeros((2, count), "int32"), np.zeros((2, count), "float32")
    for i, (node, stage_number) in enumerate(nodes):
        for side, branch in enumerate((node.left, node.right)):
            if isinstance(branch, Node | LbpNode):
                children[side, i] = len(nodes)
                nodes.append((branch, stage_number))
            else:
                leaves[side, i] = branch
    haar = [node for node, _ in nodes if isinstance(node, Node)]
    lbp = [n for n, _ in nodes if isinstance(n, LbpNode)]
    tables = [
        np.cumsum([0, *(len(stage.trees) for stage in stages)], dtype="int32"),
        np.array([stage.least_total for stage in stages], "float32"),
        _adds_exactly(leaves, np.array([stage_number for _, stage_number in nodes])).astype("int32"),
        *(_lbp_tests(lbp) if lbp else _haar_tests(haar)),
        children,
        leaves,
    ]
    return PackedCascade(window, any(node.feature.tilted for node in haar), bool(lbp), tables)


def _haar_tests(nodes: list[Node]) -> list[np.ndarray]:
    boxes = np.zeros((3, len(nodes), 4), "uint8")
    weights = np.zeros((3, len(nodes)), "float32")
    for i, node in enumerate(nodes):
        for k, rectangle in enumerate(node.feature.rectangles):
            boxes[k, i] = rectangle[:4]
            weights[k, i] = rectangle.weight
    is_tilted = np.array([node.feature.tilted for node in nodes], "int32")
    return [boxes.view("<i4")[..., 0], weights, is_tilted, np.array([node.threshold for node in nodes], "float32")]


def _lbp_tests(nodes: list[LbpNode]) -> list[np.ndarray]:
    blocks = np.array([[node.block for node in nodes]], "uint8")
    return [blocks.view("<i4")[..., 0], np.array([node.words for node in nodes], "int32")]


def _adds_exactly(leaves: np.ndarray, stage_numbers: np.ndarray) -> np.ndarray:
    """For each stage, whether every sum of its leaves is exact in float64."""
    largest_totals = np.bincount(stage_numbers, np.abs(leaves).max(0))
    ulp = np.spacing(largest_totals)[stage_numbers]
    return np.bincount(stage_numbers, (leaves % ulp != 0).any(0)) == 0
