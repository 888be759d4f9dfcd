"""OpenCV's files of Haar and LBP cascades. Both of its formats are read, and the newer is written, as XML."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from tvm_vision.detect import opencv_storage as storage
from tvm_vision.detect.files import as_text, read_file
from tvm_vision.writing import FileKind, replace_file

from . import model
from .model import CODE_WORDS, CODES, MAX_TREE_NODES, Block, Feature, LbpNode, Node, Rectangle, Size, Stage

Branch = int | float
"""The number of another node of the tree, or a leaf."""
NodeFactory = Callable[[Any, Any], Node | LbpNode]
"""Makes a node from its left and right sides."""
Row = tuple[NodeFactory, Branch, Branch]

_DECLARATION = b'<?xml version="1.0"?>\n'
_OUR_START = _DECLARATION + b'<opencv_storage>\n  <cascade type_id="opencv-cascade-classifier">\n    <stageType>'


def read(path: str | os.PathLike[str]) -> tuple[Size, tuple[Stage, ...]]:
    cascade = storage.parse(as_text(read_file(path)), "a cascade")
    return _read_old(cascade) if cascade.find("size") is not None else _read_new(cascade)


def _is_cascade(path: Path) -> bool:
    try:
        read(path)
    except ValueError:
        return _is_ours(path)
    return True


def _is_ours(path: Path) -> bool:
    """OpenCV does not indent the <cascade> element."""
    with open(path, "rb") as file:
        return file.read(len(_OUR_START)) == _OUR_START


ANY_CASCADE = FileKind("a cascade", _is_cascade)
OUR_CASCADE = FileKind("a cascade that tvm_vision wrote", _is_ours)


def write(path: Path, window: Size, stages: tuple[Stage, ...], replaces: FileKind = ANY_CASCADE) -> None:
    replace_file(path, to_xml(window, stages), replaces)


def _read_new(cascade: Element) -> tuple[Size, tuple[Stage, ...]]:
    is_lbp = _one_of(cascade, "featureType", "HAAR", "LBP") == "LBP"
    _one_of(cascade, "stageType", "BOOST")
    window = storage.number(cascade, "width", int), storage.number(cascade, "height", int)
    features: list[Any] = []
    stages = []
    for number, element in enumerate(storage.child(cascade, "features")):
        with storage.within(f"feature {number}"):
            features.append((_block if is_lbp else _feature)(element))
            (model.check_block if is_lbp else model.check_feature)(window, features[-1])
    for number, element in enumerate(storage.child(cascade, "stages")):
        with storage.within(f"stage {number}"):
            trees = tuple(
                _tree(_new_rows(tree, features, is_lbp)) for tree in storage.child(element, "weakClassifiers")
            )
            stages.append(Stage(trees, storage.number(element, "stageThreshold", float)))
    return window, tuple(stages)


def _one_of(cascade: Element, tag: str, *known: str) -> str:
    if (found := " ".join(storage.words(storage.child(cascade, tag))).strip('"')) not in known:
        raise ValueError(f"expected the {tag} {' or '.join(known)}, got {found}")
    return found


def _new_rows(tree: Element, features: list[Any], is_lbp: bool) -> list[Row]:
    words = storage.words(storage.child(tree, "internalNodes"))
    leaves = storage.words(storage.child(tree, "leafValues"))
    each = 3 + (CODE_WORDS if is_lbp else 1)
    if len(words) % each or len(leaves) != len(words) // each + 1:
        raise ValueError(
            f"expected {each} numbers a node and one more leaf than nodes, got {len(words)} and {len(leaves)}"
        )

    def branch(word: str) -> Branch:
        if (child := storage.to_number(word, int)) <= -len(leaves):
            raise ValueError(f"leaf index {-child} is out of range: the tree has {len(leaves)} leaves")
        return child if child > 0 else storage.to_number(leaves[-child], float)

    rows = []
    for left, right, feature, *test in zip(*[iter(words)] * each, strict=True):
        if not 0 <= (index := storage.to_number(feature, int)) < len(features):
            raise ValueError(f"feature index {index} is out of range: the file has {len(features)} features")
        rows.append((_test(features[index], test), branch(left), branch(right)))
    return rows


def _test(feature: Feature | Block, words: list[str]) -> NodeFactory:
    if isinstance(feature, Block):
        return functools.partial(LbpNode, feature, model.codes_in([storage.to_number(word, int) for word in words]))
    return functools.partial(Node, feature, storage.to_number(words[0], float))


def _read_old(cascade: Element) -> tuple[Size, tuple[Stage, ...]]:
    """As in OpenCV 4, the stages run one after another, whatever their <parent> and <next> say."""
    stages = []
    for number, element in enumerate(storage.child(cascade, "stages")):
        with storage.within(f"stage {number}"):
            trees = tuple(_tree(list(map(_old_row, tree))) for tree in storage.child(element, "trees"))
            stages.append(Stage(trees, storage.number(element, "stage_threshold", float)))
    return storage.size(cascade, "size"), tuple(stages)


def _old_row(node: Element) -> Row:
    def branch(side: str) -> Branch:
        is_leaf = node.find(f"{side}_node") is None
        return storage.number(node, f"{side}_val", float) if is_leaf else storage.number(node, f"{side}_node", int)

    test = _feature(storage.child(node, "feature")), storage.number(node, "threshold", float)
    return functools.partial(Node, *test), branch("left"), branch("right")


def _tree(rows: list[Row]) -> Node | LbpNode:
    """Built from the last node, so that an index can only lead further down, and each is used once."""
    if not 1 <= len(rows) <= MAX_TREE_NODES:
        raise ValueError(f"expected 1 to {MAX_TREE_NODES} nodes in a tree, got {len(rows)}")
    unused: dict[Branch, Node | LbpNode] = {}

    def follow(branch: Branch) -> Node | LbpNode | float:
        if isinstance(branch, int) and branch not in unused:
            raise ValueError(f"node index {branch} is out of range: it must name a later node of its tree, once")
        return unused.pop(branch) if isinstance(branch, int) else branch

    for number, (make, left, right) in reversed(list(enumerate(rows))):
        unused[number] = make(follow(left), follow(right))
    return unused[0]


def _feature(element: Element) -> Feature:
    rectangles = []
    for words in map(storage.words, storage.child(element, "rects")):
        if len(words) != 5:
            raise ValueError(f"expected x, y, width, height and weight for a rectangle, got {len(words)} values")
        x, y, w, h = (storage.to_number(word, int) for word in words[:4])
        rectangles.append(Rectangle(x, y, w, h, storage.to_number(words[4], float)))
    return Feature(
        tuple(rectangles), element.find("tilted") is not None and storage.number(element, "tilted", int) != 0
    )


def _block(element: Element) -> Block:
    if len(words := storage.words(storage.child(element, "rect"))) != len(Block._fields):
        raise ValueError(f"expected x, y, width and height for a block, got {len(words)} values")
    return Block(*(storage.to_number(word, int) for word in words))


def to_xml(window: Size, stages: tuple[Stage, ...]) -> bytes:
    root = Element("opencv_storage")
    is_lbp = isinstance(stages[0].trees[0], LbpNode)
    kind = "LBP" if is_lbp else "HAAR"
    cascade = SubElement(root, "cascade", type_id="opencv-cascade-classifier")
    for tag, value in (("stageType", "BOOST"), ("featureType", kind), ("height", window[1]), ("width", window[0])):
        _add(cascade, tag, [value])
    _add(SubElement(cascade, "stageParams"), "maxWeakCount", [max(len(stage.trees) for stage in stages)])
    _add(SubElement(cascade, "featureParams"), "maxCatCount", [CODES if is_lbp else 0])
    _add(cascade, "stageNum", [len(stages)])
    features: dict[Feature | Block, int] = {}
    stage_list, feature_list = SubElement(cascade, "stages"), SubElement(cascade, "features")
    for stage in stages:
        element = SubElement(stage_list, "_")
        _add(element, "maxWeakCount", [len(stage.trees)])
        _add(element, "stageThreshold", [float(stage.threshold)])
        trees = SubElement(element, "weakClassifiers")
        for tree in stage.trees:
            _write_tree(SubElement(trees, "_"), tree, features)
    for feature in features:
        _write_feature(SubElement(feature_list, "_"), feature)
    ElementTree.indent(root)
    return _DECLARATION + ElementTree.tostring(root) + b"\n"


def _write_feature(element: Element, feature: Feature | Block) -> None:
    if isinstance(feature, Block):
        _add(element, "rect", feature)
        return
    rectangles = SubElement(element, "rects")
    for *box, weight in feature.rectangles:
        _add(rectangles, "_", [*box, float(weight)])
    _add(element, "tilted", [int(feature.tilted)])


def _write_tree(element: Element, tree: Node | LbpNode, features: dict[Feature | Block, int]) -> None:
    numbers: list[float] = []
    leaves: list[float] = []
    later_nodes = itertools.count(1)
    for node in tree.nodes():
        for side in (node.left, node.right):
            if isinstance(side, Node | LbpNode):
                numbers.append(next(later_nodes))
            else:
                numbers.append(-len(leaves))
                leaves.append(float(side))
        feature, test = (
            (node.block, node.words) if isinstance(node, LbpNode) else (node.feature, [float(node.threshold)])
        )
        numbers += features.setdefault(feature, len(features)), *test
    _add(element, "internalNodes", numbers)
    _add(element, "leafValues", leaves)


def _add(parent: Element, tag: str, values: Iterable[object]) -> None:
    SubElement(parent, tag).text = " ".join(map(str, values))
