"""Detections in COCO's format for results."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vision.writing import replace_file

from .detectors import Detection
from .videos import is_video

_COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
"""Those of the data set's own 80 categories, which models number from 0 without the gaps."""


class CocoResults:
    """Gathers detections for one file. With a data set's annotations, images and categories get its ids."""

    def __init__(self, path: Path, inputs: Sequence[Path], annotations: Path | None, names: Sequence[str]) -> None:
        if not os.access(path.parent, os.W_OK) or path.is_dir():
            raise ValueError(f"--coco: cannot write {path}")
        if path.exists() and not (path.is_file() and _holds_results(path)):
            raise ValueError(f"--coco: {path} is not a file of results, so it is left as it is")
        self._path, self._results = path, list[dict[str, Any]]()
        self._images: dict[str, Any] | None = None
        self._categories: dict[str, Any] | None = None
        if annotations:
            self._images, self._categories = _read_ids(annotations)
        is_coco = len(names) == len(_COCO_IDS) and (names[0], names[-1]) == ("person", "toothbrush")
        self._in_order = _COCO_IDS if is_coco else None
        if self._categories is not None:
            self._in_order = sorted(self._categories.values()) if len(names) == len(self._categories) else None
        owners: dict[Any, Path] = {}
        for source in inputs:
            if (other := owners.setdefault(self._image_id(source, 0 if is_video(source) else None), source)) != source:
                raise ValueError(f"--coco: {other} and {source} would have the same image_id")

    def add(self, source: Path, frame: int | None, found: Sequence[Detection]) -> None:
        image_id = self._image_id(source, frame)
        self._results += [{"image_id": image_id, **self._result(detection)} for detection in found]

    def save(self) -> None:
        replace_file(self._path, json.dumps(self._results).encode() + b"\n")

    def _image_id(self, source: Path, frame: int | None) -> Any:
        if self._images is not None:
            if source.name not in self._images:
                raise ValueError(f"--annotations: expected one image called {source.name!r}")
            return self._images[source.name]
        if frame is not None:
            return f"{source.name}#{frame}"
        return int(source.stem) if source.stem.isdecimal() else source.stem

    def _category_id(self, detection: Detection) -> Any:
        number = detection.number or 0
        if self._categories is None:
            return self._in_order[number] if self._in_order else number
        if detection.label in self._categories:
            return self._categories[detection.label]
        if detection.label == str(number) and self._in_order:
            return self._in_order[number]
        raise ValueError(f"--annotations has no category called {detection.label!r}; give the model's with --names")

    def _result(self, detection: Detection) -> dict[str, Any]:
        x1, y1, x2, y2 = detection.box
        box = [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)]
        result = {"category_id": self._category_id(detection), "bbox": box, "score": detection.score}
        if detection.mask is not None:
            result["segmentation"] = run_lengths(detection.mask)
        if detection.keypoints is not None:
            result["keypoints"] = [value for point in detection.keypoints for value in [*point, 1][:3]]
        if detection.rotated_box is not None:
            result["rotated_box"] = detection.rotated_box
        return result


def run_lengths(mask: np.ndarray) -> dict[str, Any]:
    """COCO's uncompressed form: down each column in turn, the lengths of the runs, of which the first is outside."""
    changes = np.flatnonzero(np.diff(mask.ravel(order="F"), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff(changes, prepend=0, append=mask.size).tolist()}


def _holds_results(path: Path) -> bool:
    """So that a slip such as `--coco *.jpg`, or naming the annotations, destroys nothing."""
    with open(path, "rb") as file:
        start = b"".join(file.read(64).split())
    return not start or start.startswith((b"[]", b"[{"))


def _read_ids(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """By the names of images, without those that several share, and by the names of categories."""
    try:
        tree, images = json.loads(path.read_bytes()), dict[str, list[Any]]()
        for image in tree["images"]:
            images.setdefault(image["file_name"].replace("\\", "/").rpartition("/")[2], []).append(image["id"])
        categories = {category["name"]: category["id"] for category in tree["categories"]}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path}: expected COCO annotations, with 'images' and 'categories' ({error})") from None
    return {name: ids[0] for name, ids in images.items() if len(ids) == 1}, categories
