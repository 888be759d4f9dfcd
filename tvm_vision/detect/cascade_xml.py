"""OpenCV's XML files of Haar cascades. Both of its formats are read, and the newer is written."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from .cascade_model import MAX_TREE_NODES, Feature, Node, Rectangle, Size, Stage, check_feature

MAX_BYTES = 32 << 20

Number = TypeVar("Number", int, float)
Branch = int | float
"""The number of another node of the tree, or a leaf."""
Row = tuple[Feature, float, Branch, Branch]


def read(path: str | os.PathLike[str]) -> tuple[Size, tuple[Stage, ...]]:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        root = ElementTree.fromstring(data.lstrip())
    except (ElementTree.ParseError, LookupError) as error:
        is_cut_off = b"<opencv_storage" in data and b"</opencv_storage>" not in data
        raise ValueError(f"{'the file is cut off' if is_cut_off else 'not valid XML'} ({error})") from None
    if root.tag != "opencv_storage" or not len(root):
        raise ValueError(f"expected a cascade inside <opencv_storage>, got {'an empty ' * (not len(root))}<{root.tag}>")
    return _read_old(root[0]) if root[0].find("size") is not None else _read_new(root[0])


def _read_new(cascade: Element) -> tuple[Size, tuple[Stage, ...]]:
    for tag, expected in (("featureType", "HAAR"), ("stageType", "BOOST")):
        if (found := " ".join(_words(_child(cascade, tag))).strip('"')) != expected:
            raise ValueError(f"expected the {tag} {expected}, got {found}: only boosted Haar cascades are supported")
    window = _number(cascade, "width", int), _number(cascade, "height", int)
    features, stages = [], []
    for number, element in enumerate(_child(cascade, "features")):
        with _within(f"feature {number}"):
            features.append(_feature(element))
            check_feature(window, features[-1])
    for number, element in enumerate(_child(cascade, "stages")):
        with _within(f"stage {number}"):
            trees = tuple(_tree(_new_rows(tree, features)) for tree in _child(element, "weakClassifiers"))
            stages.append(Stage(trees, _number(element, "stageThreshold", float)))
    return window, tuple(stages)


def _new_rows(tree: Element, features: list[Feature]) -> list[Row]:
    words, leaves = _words(_child(tree, "internalNodes")), _words(_child(tree, "leafValues"))
    if len(words) % 4 or len(leaves) != len(words) // 4 + 1:
        raise ValueError(f"expected 4 numbers a node and one more leaf than nodes, got {len(words)} and {len(leaves)}")

    def branch(word: str) -> Branch:
        if (child := _parse(word, int)) <= -len(leaves):
            raise ValueError(f"leaf index {-child} is out of range: the tree has {len(leaves)} leaves")
        return child if child > 0 else _parse(leaves[-child], float)

    rows = []
    for left, right, feature, threshold in zip(*[iter(words)] * 4, strict=True):
        if not 0 <= (index := _parse(feature, int)) < len(features):
            raise ValueError(f"feature index {index} is out of range: the file has {len(features)} features")
        rows.append((features[index], _parse(threshold, float), branch(left), branch(right)))
    return rows


def _read_old(cascade: Element) -> tuple[Size, tuple[Stage, ...]]:
    """As in OpenCV 4, the stages run one after another, whatever their <parent> and <next> say."""
    if len(size := _words(_child(cascade, "size"))) != 2:
        raise ValueError(f"expected a width and a height in <size>, got {len(size)} values")
    stages = []
    for number, element in enumerate(_child(cascade, "stages")):
        with _within(f"stage {number}"):
            trees = tuple(_tree(list(map(_old_row, tree))) for tree in _child(element, "trees"))
            stages.append(Stage(trees, _number(element, "stage_threshold", float)))
    return (_parse(size[0], int), _parse(size[1], int)), tuple(stages)


def _old_row(node: Element) -> Row:
    def branch(side: str) -> Branch:
        is_leaf = node.find(f"{side}_node") is None
        return _number(node, f"{side}_val", float) if is_leaf else _number(node, f"{side}_node", int)

    return _feature(_child(node, "feature")), _number(node, "threshold", float), branch("left"), branch("right")


def _tree(rows: list[Row]) -> Node:
    """Built from the last node, so that an index can only lead further down, and each is used once."""
    if not 1 <= len(rows) <= MAX_TREE_NODES:
        raise ValueError(f"expected 1 to {MAX_TREE_NODES} nodes in a tree, got {len(rows)}")
    unused: dict[Branch, Node] = {}

    def follow(branch: Branch) -> Node | float:
        if isinstance(branch, int) and branch not in unused:
            raise ValueError(f"node index {branch} is out of range: it must name a later node of its tree, once")
        return unused.pop(branch) if isinstance(branch, int) else branch

    for number, (feature, threshold, left, right) in reversed(list(enumerate(rows))):
        unused[number] = Node(feature, threshold, follow(left), follow(right))
    return unused[0]


def _feature(element: Element) -> Feature:
    rectangles = []
    for words in map(_words, _child(element, "rects")):
        if len(words) != 5:
            raise ValueError(f"expected x, y, width, height and weight for a rectangle, got {len(words)} values")
        x, y, w, h = (_parse(word, int) for word in words[:4])
        rectangles.append(Rectangle(x, y, w, h, _parse(words[4], float)))
    return Feature(tuple(rectangles), element.find("tilted") is not None and _number(element, "tilted", int) != 0)


def _child(element: Element, tag: str) -> Element:
    if (child := element.find(tag)) is None:
        raise ValueError(f"<{tag}> is missing")
    return child


def _words(element: Element) -> list[str]:
    return (element.text or "").split()


def _number(element: Element, tag: str, kind: Callable[[str], Number]) -> Number:
    text = " ".join(_words(_child(element, tag)))
    with _within(f"<{tag}>"):
        return _parse(text, kind)


def _parse(text: str, kind: Callable[[str], Number]) -> Number:
    try:
        return kind(text)
    except ValueError:
        raise ValueError(f"expected {'an integer' if kind is int else 'a number'}, got {text[:40]!r}") from None


@contextlib.contextmanager
def _within(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def to_xml(window: Size, stages: tuple[Stage, ...]) -> bytes:
    root = Element("opencv_storage")
    cascade = SubElement(root, "cascade", type_id="opencv-cascade-classifier")
    for tag, value in (("stageType", "BOOST"), ("featureType", "HAAR"), ("height", window[1]), ("width", window[0])):
        _add(cascade, tag, [value])
    _add(SubElement(cascade, "stageParams"), "maxWeakCount", [max(len(stage.trees) for stage in stages)])
    _add(SubElement(cascade, "featureParams"), "maxCatCount", [0])
    _add(cascade, "stageNum", [len(stages)])
    features: dict[Feature, int] = {}
    stage_list, feature_list = SubElement(cascade, "stages"), SubElement(cascade, "features")
    for stage in stages:
        element = SubElement(stage_list, "_")
        _add(element, "maxWeakCount", [len(stage.trees)])
        _add(element, "stageThreshold", [float(stage.threshold)])
        trees = SubElement(element, "weakClassifiers")
        for tree in stage.trees:
            _write_tree(SubElement(trees, "_"), tree, features)
    for feature in features:
        rectangles = SubElement(element := SubElement(feature_list, "_"), "rects")
        for *box, weight in feature.rectangles:
            _add(rectangles, "_", [*box, float(weight)])
        _add(element, "tilted", [int(feature.tilted)])
    ElementTree.indent(root)
    return b'<?xml version="1.0"?>\n' + ElementTree.tostring(root) + b"\n"


def _write_tree(element: Element, tree: Node, features: dict[Feature, int]) -> None:
    numbers: list[float] = []
    leaves: list[float] = []
    later_nodes = itertools.count(1)
    for node in tree.nodes():
        for side in (node.left, node.right):
            numbers.append(next(later_nodes) if isinstance(side, Node) else -len(leaves))
            if not isinstance(side, Node):
                leaves.append(float(side))
        numbers += features.setdefault(node.feature, len(features)), float(node.threshold)
    _add(element, "internalNodes", numbers)
    _add(element, "leafValues", leaves)


def _add(parent: Element, tag: str, values: Iterable[object]) -> None:
    SubElement(parent, tag).text = " ".join(map(str, values))
