"""The files of OpenCV's `FileStorage`: XML, YAML or JSON, each as a tree of XML elements.

The items of a list are elements called `_`, as in OpenCV's XML.
"""

import base64
import contextlib
import re
from collections.abc import Iterator
from typing import TypeVar
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np
import yaml

Number = TypeVar("Number", int, float)

_ROOT = "opencv_storage"
_YAML_OR_JSON = re.compile(r"(\s|(#|//)[^\r\n]*)*+(%YAML|---|\{)")
_JSON_COMMENT = re.compile(r'("[^"\r\n]*")|//[^\r\n]*')
"""Or, as the first group, a string, which may hold slashes."""
_IGNORED = re.compile(r"""<!--.*?(-->|\Z)|<\?.*?(\?>|\Z)|\s[\w:-]+\s*=\s*("[^"]*"|'[^']*')""", re.DOTALL)
"""Comments, the declaration and attributes. OpenCV allows much in them that XML forbids, and none of it is needed."""
_BASE64_TYPES = {"MWkg": "<i4", "MWYg": "<f4", "MWQg": "<f8"}
"""By how a list in base64 begins: with a header of 24 bytes that says `1i`, `1f` or `1d`."""
_MAX_DEPTH = 64


def is_storage(text: str) -> bool:
    return text.lstrip().startswith("<") or bool(_YAML_OR_JSON.match(text))


def parse(text: str, expected: str) -> Element:
    """The first object in a file, which is the one that OpenCV loads. `expected` names it in errors."""
    root = _from_yaml(text) if _YAML_OR_JSON.match(text) else _from_xml(text)
    if root.tag != _ROOT or not len(root):
        raise ValueError(f"expected {expected} inside <{_ROOT}>, got {'an empty ' * (not len(root))}<{root.tag}>")
    return root[0]


def child(element: Element, tag: str) -> Element:
    if (found := element.find(tag)) is None:
        raise ValueError(f"<{tag}> is missing")
    return found


def words(element: Element) -> list[str]:
    text = " ".join(element.itertext()).strip().removeprefix("$base64$")
    if dtype := _BASE64_TYPES.get(text[:4]):
        return list(map(str, np.frombuffer(base64.b64decode(text), dtype, offset=24).tolist()))
    return text.split()


def number(element: Element, tag: str, kind: type[Number]) -> Number:
    found = child(element, tag)
    with within(f"<{tag}>"):
        return to_number(" ".join(words(found)), kind)


def size(element: Element, tag: str) -> tuple[int, int]:
    found = child(element, tag)
    with within(f"<{tag}>"):
        if len(sides := words(found)) != 2:
            raise ValueError(f"expected a width and a height, got {len(sides)} values")
        return to_number(sides[0], int), to_number(sides[1], int)


def to_number(word: str, kind: type[Number]) -> Number:
    """As in OpenCV, an integer is spelt as in C, and a fraction is rounded where an integer belongs."""
    try:
        in_c = re.fullmatch(r"[-+]?0(?:(x[\da-f]+)|[0-7]+)", word, re.IGNORECASE)
        value = int(word, 16 if in_c[1] else 8) if in_c else float(word)
        return kind(round(value) if kind is int else value)
    except (ValueError, OverflowError):
        raise ValueError(f"expected {'an integer' if kind is int else 'a number'}, got {word[:40]!r}") from None


@contextlib.contextmanager
def within(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _from_xml(text: str) -> Element:
    plain = _IGNORED.sub(lambda match: "\n" * match[0].count("\n") or " ", text)
    body, end, _ = re.sub("&(?!#)", "&amp;", plain).partition(f"</{_ROOT}>")
    try:
        return ElementTree.fromstring(body + end)
    except ElementTree.ParseError as error:
        is_cut_off = f"<{_ROOT}" in body and not end
        raise ValueError(f"{'the file is cut off' if is_cut_off else 'not valid XML'} ({error})") from None


def _from_yaml(text: str) -> Element:
    """JSON is YAML too. OpenCV's `%YAML:1.0` is not, nor are its comments in JSON."""
    if text.lstrip().startswith(("{", "//")):
        text = _JSON_COMMENT.sub(lambda match: match[1] or "", text)
    try:
        events = yaml.parse(re.sub(r"%YAML[: ][\d.]+", "", text, count=1), yaml.CBaseLoader)
        first = next((event for event in events if isinstance(event, yaml.NodeEvent)), None)
        return _fill(Element(_ROOT), first, events, 0)
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML or JSON ({' '.join(str(error).split())})") from None


def _fill(element: Element, first: yaml.Event | None, events: Iterator[yaml.Event], depth: int) -> Element:
    """Gives the element the value that begins with `first`."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"nested deeper than the limit of {_MAX_DEPTH} levels")
    if isinstance(first, yaml.ScalarEvent):
        element.text = first.value
    elif isinstance(first, yaml.CollectionStartEvent):
        while not isinstance(event := next(events), yaml.CollectionEndEvent):
            if isinstance(first, yaml.MappingStartEvent):
                _fill(SubElement(element, getattr(event, "value", "_")), next(events), events, depth + 1)
            else:
                _fill(SubElement(element, "_"), event, events, depth + 1)
    return element
