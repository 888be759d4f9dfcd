"""The file of `detect --coco`: COCO results, which pycocotools' `loadRes` takes."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_vision.writing import FileKind, check_writable, replace_file

from .coco_ids import AnnotatedIds, Id, NamedIds
from .detectors import Detection
from .records import is_finite
from .rle import encode_mask

_KEYS = ["image_id", "category_id", "bbox", "score"]
_OPTIONAL_KEYS = {"segmentation", "keypoints", "rotated_box", "turned_box"}
"""The last is 0.1.0's name for a rotated box."""


class CocoResults:
    def __init__(self, path: Path, inputs: Sequence[Path], annotations: Path | None, names: Sequence[str]) -> None:
        check_writable(path, _OUR_RESULTS)
        self._path = path
        self._ids = AnnotatedIds(annotations, names) if annotations else NamedIds(names)
        self._image_ids = self._ids.images(inputs)
        self._results: list[dict[str, Any]] = []
        self._searched: set[Id] = set()

    def add(self, source: Path, frame: int | None, found: Sequence[Detection]) -> None:
        image_id = self._image_ids[source] if frame is None else f"{self._image_ids[source]}#{frame}"
        self._results += [self._result(image_id, detection) for detection in found if is_finite(detection)]
        self._searched.add(image_id)

    def save(self) -> None:
        replace_file(self._path, _serialized(self._results), _OUR_RESULTS)

    def save_after_failure(self) -> None:
        """Loses neither the earlier results for an image that was not searched now, nor this run's."""
        if not self._searched:
            return
        earlier = _read_results(self._path) if self._path.is_file() else None
        if all(result["image_id"] in self._searched for result in earlier or []):
            self.save()
            return
        beside = self._path.with_stem(f"{self._path.stem}.incomplete")
        replace_file(beside, _serialized(self._results), _OUR_RESULTS)
        raise ValueError(f"{self._path} has images that this run lacks, so it stays; the new results are in {beside}")

    def _result(self, image_id: Id, detection: Detection) -> dict[str, Any]:
        x1, y1, x2, y2 = detection.box
        bbox = [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)]
        result: dict[str, Any] = dict(
            zip(_KEYS, (image_id, self._ids.category(detection), bbox, detection.score), strict=True)
        )
        if detection.mask is not None:
            result["segmentation"] = encode_mask(detection.mask)
        if detection.keypoints is not None:
            result["keypoints"] = [value for point in detection.keypoints for value in _triple(point)]
        if detection.rotated_box is not None:
            result["rotated_box"] = detection.rotated_box
        return result


def _triple(keypoint: list[float]) -> list[float]:
    """x, y and a confidence. Zeros are COCO's mark for a keypoint without a position."""
    return [*keypoint, 1][:3] if all(map(math.isfinite, keypoint)) else [0, 0, 0]


def _serialized(results: Any) -> bytes:
    return json.dumps(results).encode() + b"\n"


def _read_results(path: Path) -> list[dict[str, Any]] | None:
    """None unless the file is exactly as this command writes one, but for the kind of line end.

    The format has no place for a marker, and other programs' results have the same keys. They lack the line end.
    """
    with open(path, "rb") as file:
        start = file.read(64)
        if start.strip() == b"[]" and not file.peek():
            return []
        if not start.startswith(b'[{"image_id": '):
            return None
        data = start + file.read()
    if data.endswith((b"\n", b"\r")):
        data = data.rstrip() + b"\n"
    try:
        results = json.loads(data)
        return results if _serialized(results) == data and all(map(_has_our_keys, results)) else None
    except (ValueError, RecursionError):
        return None


def _has_our_keys(result: Any) -> bool:
    keys = list(result) if isinstance(result, dict) else []
    return keys[:4] == _KEYS and _OPTIONAL_KEYS.issuperset(keys[4:]) and isinstance(result["image_id"], int | str)


_OUR_RESULTS = FileKind("an unchanged file of this command's results", lambda path: _read_results(path) is not None)
