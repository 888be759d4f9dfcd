"""The names of a model's classes."""

import json
import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import yaml

from tvm_vision.api import checks
from tvm_vision.detect.files import read_file

_MAX_BYTES = 1 << 20
"""The 21,841 names of ImageNet-21k take about half of this."""
_MAX_CLASSES = 1 << 20
_MAX_YAML_DEPTH = 32
_KEYS = "names", "id2label"
"""Where Ultralytics' data set files and transformers' config.json have the names."""


@attrs.frozen
class ClassNames:
    by_number: dict[int, str]

    @classmethod
    def of(cls, names: Any) -> "ClassNames":
        """From None, a list, a mapping or a file."""
        if isinstance(names, ClassNames):
            return names
        if isinstance(names, str | os.PathLike):
            return cls(read_names(names))
        return cls({} if names is None else numbered(names))

    @property
    def count(self) -> int:
        return max(self.by_number, default=-1) + 1

    def check_count(self, classes: int | None) -> None:
        if self.by_number and classes not in (None, self.count):
            raise ValueError(f"the model has {classes} classes, but {self.count} names were given")

    def labels(self, classes: Iterable[int]) -> np.ndarray:
        names = self.by_number
        return np.array([names[number] if number in names else str(number) for number in classes], str)

    def numbers(self, classes: Sequence[int | str], count: int | None) -> list[int]:
        """From names and numbers, for a model that has `count` classes, if that is known."""
        if not hasattr(classes, "__iter__"):
            raise TypeError(f"classes: expected a list of class numbers or names, got {reprlib.repr(classes)}")
        numbers = []
        for wanted in [classes] if isinstance(classes, str) else classes:
            if isinstance(wanted, str) and (named := [n for n, name in self.by_number.items() if name == wanted]):
                numbers += named
            elif isinstance(wanted, str) and not wanted.isdecimal():
                raise ValueError(f"classes: the model has no class called {wanted!r}")
            else:
                number = int(wanted) if isinstance(wanted, str) else wanted
                numbers.append(checks.integer("classes", number, 0, (count or checks.MAX_ELEMENTS) - 1))
        return numbers


def numbered(names: Any) -> dict[int, str]:
    """From a list of names, or a mapping from class numbers to names."""
    given = dict(enumerate(names)) if isinstance(names, list | tuple | np.ndarray) else names
    is_mapping = isinstance(given, Mapping) and all(str(number).isdecimal() for number in given)
    if not is_mapping or not all(isinstance(name, str | int | float) for name in given.values()):
        raise ValueError(f"expected a list of names, or a mapping from class numbers to names, got {_brief(names)}")
    if (last := max(map(int, given), default=0)) >= _MAX_CLASSES:
        raise ValueError(f"expected class numbers below {_MAX_CLASSES:,}, got {last}")
    return {int(number): str(name) for number, name in given.items()}


def read_names(path: str | os.PathLike[str]) -> dict[int, str]:
    """From a name on each line, or from YAML or JSON: the names alone, or a file that has them under a known key."""
    suffix = Path(Path(path).name.lower().removesuffix(".gz")).suffix
    try:
        data = read_file(path, _MAX_BYTES)
        text = data.decode(json.detect_encoding(data))
        if suffix not in (".json", ".yaml", ".yml"):
            return numbered(_lines(text))
        tree = json.loads(text) if suffix == ".json" else _parse_yaml(text)
        return numbered(next((tree[key] for key in _KEYS if key in tree), tree) if isinstance(tree, dict) else tree)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def _parse_yaml(text: str) -> Any:
    """The base loader leaves a class called "no" or "007" as text, and does not copy what an alias names."""
    depth = 0
    for event in yaml.parse(text, yaml.CBaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_YAML_DEPTH:
            raise ValueError(f"nested more than {_MAX_YAML_DEPTH} deep")
    return yaml.load(text, yaml.CBaseLoader)


def _brief(value: Any) -> str:
    """It must not walk the whole value, which nested aliases can make exponentially large."""
    brief = reprlib.Repr()
    brief.maxlevel = 1
    return brief.repr(value)


def _lines(text: str) -> list[str]:
    names = [line.strip() for line in text.strip().splitlines()]
    if not names:
        raise ValueError("expected a name on each line, but the file is empty")
    if "" in names:
        raise ValueError(f"the line after {names[names.index('') - 1]!r} is blank; remove it, or name that class")
    return names
