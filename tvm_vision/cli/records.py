"""Detections as text: rows of a table, or lines of JSON."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .detectors import Detection
from .messages import printable
from .rle import encode_mask

HEADING = f"{'x1':>7} {'y1':>7} {'x2':>7} {'y2':>7} {'score':>8}  {'label':<16} image"


def is_finite(detection: Detection) -> bool:
    """Whether it has a position and a score. A model that overflows in half precision gives NaN."""
    return all(map(math.isfinite, [*detection.box, detection.score, *(detection.rotated_box or [])]))


def as_rows(path: Path, frame: int | None, found: Sequence[Detection]) -> str:
    rows = [f"{' '.join(f'{v:7.0f}' for v in d.box)} {d.score:8.4g}  {printable(d.label):<16}" for d in found]
    source = printable(path if frame is None else f"{path}#{frame}")
    return "\n".join(f"{row} {source}" for row in rows or [f"{'':42}{'(nothing)':<16}"])


def as_json(path: Path, frame: int | None, found: Sequence[Detection]) -> str:
    line = {"image": str(path), "frame": frame, "detections": [_fields(detection) for detection in found]}
    return json.dumps(_present(line), allow_nan=False)


def _fields(detection: Detection) -> dict[str, Any]:
    optional = {
        "class": detection.number,
        "mask": None if detection.mask is None else encode_mask(detection.mask),
        "keypoints": _json_numbers(detection.keypoints),
        "rotated_box": _json_numbers(detection.rotated_box),
    }
    box, score = _json_numbers([detection.box, detection.score])
    return {"box": box, "score": score, "label": detection.label, **_present(optional)}


def _json_numbers(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, list):
        return [_json_numbers(item) for item in value]
    return value if value is not None and math.isfinite(value) else None


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
