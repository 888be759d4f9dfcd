"""How a YOLO's output is to be read.

Several families share a shape. So each reading that fits the shape is tested on what the network gives for a blank
image, and one that is not alone in passing is not used.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

FAMILIES = "yolox", "yolox-decoded", "yolov5", "yolov6", "yolov8", "nms-free"
TASKS = "detect", "segment", "pose", "obb"

_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)
_ANCHORS = 3
_MOST_OFFSET = 12
"""Offsets in cells, logarithms of sizes and fractions of the input stay below this. Pixels do not."""
_RAW_HEAD_RANK, _PROTOTYPES_RANK = 5, 4
_ASK_FAMILY = "--family (`family=` in Python)"
_ASK_TASK = "--task (`task=` in Python)"


class Claims(NamedTuple):
    """What the user or the model's file says. None is unknown."""

    family: str | None = None
    task: str | None = None
    classes: int | None = None
    keypoint_shape: tuple[int, int] | None = None
    is_final: bool = False
    """Whether the model suppresses by itself, or needs no NMS."""


class Family(NamedTuple):
    name: str
    task: str
    classes: int | None
    """An NMS-free output does not tell."""
    keypoint_shape: tuple[int, int]
    strides: tuple[int, ...] | None = None
    """Those of a YOLOX that leaves its boxes to be decoded."""
    is_transposed: bool = False
    """Whether a YOLOv8 output has a row for each box, as the other families' have."""

    @property
    def preparation(self) -> dict[str, Any]:
        """The options of `letterbox`. YOLOX takes BGR from 0 to 255, and the others RGB from 0 to 1."""
        if self.name.startswith("yolox"):
            return {"letterbox": "top_left", "swap_rb": True, "scale": 1.0}
        return {"letterbox": "ultralytics", "swap_rb": False, "scale": 1 / 255}

    def rows(self, output: np.ndarray) -> np.ndarray:
        return output.T if self.name == "yolov8" and not self.is_transposed else output


def identify(outputs: Sequence[np.ndarray], input_wh: Sequence[int], claims: Claims) -> Family:
    """The one reading that fits the network's outputs for a blank image. A `ValueError` says what would settle it."""
    task, extra = _task(outputs, claims)
    if not (readings := _by_shape(outputs[0].shape, input_wh, claims, task, extra)):
        raise _unknown_shape(outputs[0].shape, input_wh, claims, task)
    output = np.nan_to_num(outputs[0][0].astype("float32"))
    faults = {
        r: _box_fault(r, r.rows(output), claims) or _score_fault(r, r.rows(output), claims, extra) for r in readings
    }
    passed = [reading for reading in readings if not faults[reading]]
    if claims.family:
        chosen = (passed or readings)[0]
        if not claims.task and (fault := _score_fault(chosen, chosen.rows(output), claims, extra)):
            raise ValueError(f"read as {chosen.name}, {fault}; say what the model finds with {_ASK_TASK}")
        return chosen
    if not passed:
        reasons = "; ".join(f"as {reading.name}, {fault}" for reading, fault in faults.items())
        raise ValueError(
            f"cannot read an output of shape {list(outputs[0].shape)} for the task {task!r}: {reasons}. "
            f"Say what the model finds with {_ASK_TASK}, and how it is laid out with {_ASK_FAMILY}"
        )
    signs: list[Callable[[Family], bool]] = [
        lambda reading: reading.name == "nms-free" and (claims.is_final or output.any()),
        lambda reading: reading.classes is not None and reading.classes == claims.classes,
        lambda reading: reading.name == "yolox-decoded" and _shows_objectness(output),
    ]
    for sign in signs:
        passed = list(filter(sign, passed)) or passed
    if len(names := dict.fromkeys(reading.name for reading in passed)) > 1:
        raise ValueError(
            f"an output of shape {list(outputs[0].shape)} may be that of {' or '.join(names)}; "
            f"say which with {_ASK_FAMILY}"
        )
    return passed[0]


def _task(outputs: Sequence[np.ndarray], claims: Claims) -> tuple[str, int]:
    """The task, and how many values it adds to each box. Raw heads, which some exports also give, are ignored."""
    others = [output for output in outputs[1:] if output.ndim != _RAW_HEAD_RANK]
    has_prototypes = len(others) == 1 and [output.ndim for output in outputs[:2]] == [3, _PROTOTYPES_RANK]
    if others and not has_prototypes:
        shapes = ", ".join(str(list(output.shape)) for output in outputs)
        raise ValueError(f"expected one output with all the boxes, and at most the masks' prototypes, got {shapes}")
    task = claims.task or ("segment" if has_prototypes else "pose" if claims.keypoint_shape else "detect")
    if has_prototypes != (task == "segment"):
        raise ValueError(f"the task is {task!r}, but the model gives {'' if others else 'no '}prototypes of masks")
    points, values = _keypoint_shape(claims)
    return task, others[0].shape[1] if others else {"detect": 0, "obb": 1, "pose": points * values}[task]


def _keypoint_shape(claims: Claims) -> tuple[int, int]:
    return claims.keypoint_shape or (17, 3)


def _cells(input_wh: Sequence[int]) -> dict[int, tuple[int, ...]]:
    """The usual sets of strides, by the number of cells in their grids."""
    return {sum(-(-input_wh[0] // s) * -(-input_wh[1] // s) for s in strides): strides for strides in _STRIDES}


def _by_shape(shape: Sequence[int], input_wh: Sequence[int], claims: Claims, task: str, extra: int) -> list[Family]:
    """A family that is claimed may have any number of boxes, except where the grids are needed to decode them."""
    if len(shape) != 3:
        return []
    (_, rows, columns), cells, is_claimed = shape, _cells(input_wh), claims.family is not None

    def reading(name: str, classes: int | None, **layout: Any) -> Family:
        return Family(name, task, classes, _keypoint_shape(claims), **layout)

    has_rows, has_columns = rows in cells, columns in cells
    if is_claimed and not (has_rows or has_columns):
        has_rows, has_columns = rows > columns, rows <= columns
    fits = {
        reading("yolov8", rows - 4 - extra): has_columns,
        reading("yolox", columns - 5, strides=cells.get(rows)): rows in cells and not extra,
        reading("yolox-decoded", columns - 5): (has_rows or is_claimed) and not extra,
        reading("yolov6", columns - 5): (has_rows or is_claimed) and not extra,
        reading("yolov5", columns - 5): (rows / _ANCHORS in cells or is_claimed) and not extra,
        reading("yolov8", columns - 4 - extra, is_transposed=True): has_rows,
        reading("nms-free", None): columns == 6 + extra,
    }
    allowed = [claims.family] if is_claimed else FAMILIES
    return [r for r, fit in fits.items() if fit and r.name in allowed and (r.classes is None or r.classes > 0)]


def _unknown_shape(shape: Sequence[int], input_wh: Sequence[int], claims: Claims, task: str) -> ValueError:
    cells = next(iter(_cells(input_wh)))
    return ValueError(
        f"for an input of {input_wh[0]} x {input_wh[1]}, expected an output of shape [1, {cells}, 5+C] (YOLOX), "
        f"[1, {_ANCHORS * cells}, 5+C] (YOLOv5, v7), [1, 4+C+E, {cells}] (YOLOv8, 11) or [1, N, 6+E] (NMS-free), where "
        f"the task {task!r} adds E values, got {list(shape)}{f' for {claims.family}' if claims.family else ''}; "
        f"export the model with its heads joined, or give {_ASK_TASK}, --keypoints or {_ASK_FAMILY}"
    )


def _box_fault(reading: Family, rows: np.ndarray, claims: Claims) -> str | None:
    largest = np.abs(rows[:, :4]).max()
    if reading.name == "yolox":
        return "its boxes are already in pixels" if largest > _MOST_OFFSET else None
    if largest <= _MOST_OFFSET and (largest or reading.is_transposed or reading.name in ("yolox-decoded", "yolov6")):
        return "its boxes are not in pixels"
    if reading.name == "nms-free":
        if (rows[:, 5] % 1).any() or rows[:, 5].min() < 0:
            return "its classes are not whole numbers"
        is_flipped = (rows[:, 2] < rows[:, 0]) | (rows[:, 3] < rows[:, 1])
        are_flipped = is_flipped[rows[:, 4].argmax()] or 2 * is_flipped.sum() > rows.any(axis=1).sum()
        return "its boxes are not corners" if are_flipped and reading.task != "obb" and not claims.is_final else None
    if reading.name != "yolov5" and (rows[:, 4] == 1).all() != (reading.name == "yolov6"):
        return f"its fifth value is {'not ' * (reading.name == 'yolov6')}always 1"
    return None


def _score_fault(reading: Family, rows: np.ndarray, claims: Claims, extra: int) -> str | None:
    scores = rows[:, 4 : 5 if reading.classes is None else rows.shape[1] - extra]
    if scores.min() < 0 or scores.max() > 1:
        return f"its scores would run from {scores.min():.3g} to {scores.max():.3g}"
    if reading.task == "pose" and not claims.keypoint_shape and 0 < np.abs(rows[:, -extra]).max() <= 1:
        return "it does not have 17 keypoints of 3 values (give --keypoints)"
    if reading.name != "yolov8" or reading.task != "detect" or claims.task or claims.classes == reading.classes:
        return None
    if claims.classes is not None and claims.classes < scores.shape[1]:
        return f"it has {scores.shape[1]} values for the {claims.classes} classes that have names"
    # An angle may well lie between 0 and 1, but no class is seen all over a blank image.
    *others, last = np.median(scores, axis=0)
    return "its last value looks like an angle" if others and last > max(0.05, 10 * max(others)) else None


def _shows_objectness(rows: np.ndarray) -> bool:
    """A class's probability that is conditional on an object is high where objectness is, and also where it is not."""
    objectness, best = rows[:, 4], rows[:, 5:].max(axis=1)
    return bool(((objectness > 0.25) & (best > 0.5)).any() or np.median(best) > max(0.05, 10 * np.median(objectness)))
