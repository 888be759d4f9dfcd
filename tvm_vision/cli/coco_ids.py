"""The `image_id` and `category_id` of COCO results: a data set's own, or made from the files' names."""

import collections
import itertools
import json
import operator
import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .detectors import Detection
from .folders import is_video

Id = int | str

_COCO_CATEGORY_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
"""Those of COCO's own 80 categories, which models number from 0 without the gaps."""


class NamedIds:
    """For results without annotations."""

    def __init__(self, names: Sequence[str]) -> None:
        self._is_coco = len(names) == len(_COCO_CATEGORY_IDS) and (names[0], names[-1]) == ("person", "toothbrush")

    def images(self, inputs: Sequence[Path]) -> Mapping[Path, Id]:
        """By the shortest of three forms that tells all inputs apart. A video's id still lacks the frame's number."""
        by_name = {path: _name_as_id(path) for path in inputs}
        if _are_distinct(by_name):
            return by_name
        common = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in inputs])
        by_path = {path: os.path.relpath(path, common) for path in inputs}
        by_stem = {path: name if is_video(path) else os.path.splitext(name)[0] for path, name in by_path.items()}
        return by_stem if _are_distinct(by_stem) else by_path

    def category(self, detection: Detection) -> Id:
        number = detection.number or 0
        return _COCO_CATEGORY_IDS[number] if self._is_coco else number


class AnnotatedIds:
    """Those in a COCO annotation file."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self._path = path
        self._images = collections.defaultdict[str, list[tuple[list[str], Id]]](list)
        """By file name: the parts of each such image's path, and its id."""
        images, categories = _read_annotations(path)
        for file_name, image_id in images:
            parts = _parts(file_name)
            self._images[parts[-1]].append((parts, image_id))
        self._categories = self._match_categories(categories, names)

    def images(self, inputs: Sequence[Path]) -> Mapping[Path, Id]:
        ids = {path: self._image(path) for path in inputs}
        owners: dict[Id, Path] = {}
        for path, image_id in ids.items():
            if (other := owners.setdefault(image_id, path)) != path:
                raise ValueError(f"{self._path}: {other} and {path} would have the same image_id")
        return ids

    def category(self, detection: Detection) -> Id:
        return self._only(self._categories.get(_normal(detection.label), []), "category", detection.label)

    def _image(self, path: Path) -> Id:
        """Of the images with its name, the one whose folders agree best with its own."""
        if is_video(path):
            raise ValueError(f"--annotations gives ids to images only, and {path} is a video")
        parts = _parts(os.path.abspath(path))
        ranked = [(_agreement(listed, parts), image_id) for listed, image_id in self._images.get(parts[-1], [])]
        best = max((rank for rank, _ in ranked), default=None)
        return self._only([image_id for rank, image_id in ranked if rank == best], "image", path.name)

    def _match_categories(self, categories: list[tuple[str, Id]], names: Sequence[str]) -> dict[str, list[Id]]:
        """The ids for each label. All of a model's classes are matched in the same way: by name, or else in order."""
        by_name: dict[str, list[Id]] = {}
        for name, category_id in categories:
            by_name.setdefault(_normal(name), []).append(category_id)
        real_names = [name for number, name in enumerate(names) if name != str(number)]
        is_all_known = bool(names) and all(_normal(name) in by_name for name in names)
        if is_all_known or any(_normal(name) in by_name for name in real_names):
            return by_name
        if names and len(real_names) == len(names):
            raise ValueError(f"{self._path}: no category has the name of one of the classes, such as {names[0]!r}")
        if len(names) not in (0, len(categories)):
            raise ValueError(
                f"{self._path}: it has {len(categories)} categories, and the model {len(names)} classes; "
                "give the model's names with --names"
            )
        in_order = sorted((category_id for _, category_id in categories), key=lambda i: (isinstance(i, str), i))
        return {str(number): [category_id] for number, category_id in enumerate(in_order)}

    def _only(self, ids: list[Id], kind: str, name: str) -> Id:
        if len(set(ids)) != 1:
            raise ValueError(f"{self._path}: expected one {kind} called {name!r}, got {len(set(ids))}")
        return ids[0]


def _name_as_id(path: Path) -> Id:
    if is_video(path):
        return path.name
    return int(path.stem) if path.stem.isdecimal() else path.stem


def _are_distinct(ids: Mapping[Path, Id]) -> bool:
    return len(set(ids.values())) == len(ids)


def _agreement(listed: list[str], actual: list[str]) -> tuple[int, bool]:
    """How many parts at the end of two paths are equal, and whether those are all of the first."""
    count = sum(itertools.takewhile(bool, map(operator.eq, reversed(listed), reversed(actual))))
    return count, count == len(listed)


def _parts(path: str) -> list[str]:
    return [part for part in _normal(path).replace("\\", "/").split("/") if part != "."] or [""]


def _normal(name: str) -> str:
    """macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).strip()


def _read_annotations(path: Path) -> tuple[list[tuple[str, Id]], list[tuple[str, Id]]]:
    """The names and ids of the images, and of the categories."""
    try:
        tree = json.loads(path.read_bytes())
        return _entries(tree, "images", "file_name"), _entries(tree, "categories", "name")
    except RecursionError:
        cause = "it is nested too deeply"
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not UTF-8; save the file as UTF-8"
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON ({error})"
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"{path}: expected COCO annotations, but {cause}")


def _entries(tree: Any, section: str, key: str) -> list[tuple[str, Id]]:
    if not (isinstance(tree, dict) and isinstance(entries := tree.get(section), list)):
        raise ValueError(f"it has no list called {section!r}")
    found = []
    for index, entry in enumerate(entries):
        name, entry_id = (entry.get(key), entry.get("id")) if isinstance(entry, dict) else (None, None)
        if isinstance(entry_id, float) and entry_id.is_integer():  # As pandas leaves them.
            entry_id = int(entry_id)
        if not (isinstance(name, int | str) and isinstance(entry_id, int | str)):
            raise ValueError(f"{section}[{index}] needs a {key!r}, and an 'id' that is an integer or a string")
        found.append((str(name), entry_id))
    return found
