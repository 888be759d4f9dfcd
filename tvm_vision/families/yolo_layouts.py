"""The layouts with one output for all the boxes: the YOLOs', and that of Ultralytics' RT-DETR.

Several of them share a shape. So each layout that fits the shape is tested on the output's values, and one that is not
alone in passing is not used.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm_vision.tables import YOLO_STRIDES

from .layout import ASK_FAMILY, ASK_TASK, COCO_KEYPOINTS, Claims, Layout
from .pair_layouts import are_corners

Shape = Sequence[int]

_ANCHORS = 3
_MAX_OFFSET = 12
"""Offsets in cells, logarithms of sizes and fractions of the input stay below this. Pixels do not."""
_ROUNDING = 0.01
"""How far a quantized model's scores may lie outside 0 to 1."""


def by_shape(shapes: Sequence[Shape], input_wh: Sequence[int], claims: Claims) -> list[Layout]:
    task, extra = _task(shapes, claims)
    if len(shapes[0]) == 3 and (layouts := _fitting(shapes[0], _cells(input_wh), claims, task, extra)):
        return layouts
    cells = next(iter(_cells(input_wh)))
    raise ValueError(
        f"for an input of {input_wh[0]} x {input_wh[1]}, expected an output of shape [1, {cells}, 5+C] (YOLOX), "
        f"[1, {_ANCHORS * cells}, 5+C] (YOLOv5, v7), [1, 4+C+E, {cells}] (YOLOv8, 11) or [1, N, 6+E] (NMS-free), where "
        f"the task {task!r} adds E values, got {list(shapes[0])}{f' for {claims.family}' if claims.family else ''}; "
        f"export the model with its heads joined, or give {ASK_TASK}, --keypoints or {ASK_FAMILY}"
    )


def choose(candidates: Sequence[Layout], output: np.ndarray, claims: Claims) -> Layout:
    """`output` is that of one image."""
    if not output.size:
        return candidates[0]
    faults = {c: _box_fault(c, rows_of(c, output), claims) or _score_fault(c, output, claims) for c in candidates}
    passed = [layout for layout in candidates if not faults[layout]]
    if claims.family:
        return passed[0] if passed else _least_wrong(candidates, output, claims)
    shape = [1, *output.shape]
    if not passed:
        reasons = "; ".join(dict.fromkeys(f"as {layout.family}, {fault}" for layout, fault in faults.items()))
        raise ValueError(
            f"cannot read an output of shape {shape} for the task {candidates[0].task!r}: {reasons}. "
            f"Say what the model finds with {ASK_TASK}, and how it is laid out with {ASK_FAMILY}"
        )
    signs: list[Callable[[Layout], bool]] = [
        lambda layout: layout.family == "nms-free" and bool(claims.is_final or output.any()),
        lambda layout: layout.classes is not None and layout.classes == claims.classes,
        lambda layout: layout.family == "yolox-decoded" and _shows_objectness(output),
    ]
    for sign in signs:
        passed = list(filter(sign, passed)) or passed
    if len(names := dict.fromkeys(layout.family for layout in passed)) > 1:
        raise ValueError(f"an output of shape {shape} may be that of {' or '.join(names)}; say which with {ASK_FAMILY}")
    return passed[0]


def rows_of(layout: Layout, output: np.ndarray) -> np.ndarray:
    """One image's output, with a row for each box."""
    return output.T if layout.family == "yolov8" and not layout.is_transposed else output


def _task(shapes: Sequence[Shape], claims: Claims) -> tuple[str, int]:
    """The task, and how many values it adds to each box."""
    has_prototypes = [len(shape) for shape in shapes] == [3, 4]
    if len(shapes) > 1 and not has_prototypes:
        raise ValueError(
            "expected one output with all the boxes, and at most the masks' prototypes, or else boxes [B, N, 4] and "
            f"scores [B, N, C]; got {', '.join(str(list(shape)) for shape in shapes)}"
        )
    task = claims.task or ("segment" if has_prototypes else "pose" if claims.keypoint_shape else "detect")
    if has_prototypes != (task == "segment"):
        raise ValueError(f"the task is {task!r}, but the model gives {'' if has_prototypes else 'no '}mask prototypes")
    points, values = claims.keypoint_shape or COCO_KEYPOINTS
    return task, shapes[1][1] if has_prototypes else {"detect": 0, "obb": 1, "pose": points * values}[task]


def _cells(input_wh: Sequence[int]) -> dict[int, tuple[int, ...]]:
    """The usual sets of strides, by the number of cells in their grids."""
    return {sum(-(-input_wh[0] // s) * -(-input_wh[1] // s) for s in strides): strides for strides in YOLO_STRIDES}


def _fitting(shape: Shape, cells: dict[int, tuple[int, ...]], claims: Claims, task: str, extra: int) -> list[Layout]:
    """A family that is claimed may have any number of boxes, except where the grids are needed to decode them."""
    _, rows, columns = shape
    is_claimed = claims.family is not None
    has_anchors = rows / _ANCHORS in cells
    has_no_grid = not (rows in cells or columns in cells or has_anchors)

    def layout(family: str, classes: int | None, **form: Any) -> Layout:
        return Layout(family, task, classes, claims.keypoint_shape or COCO_KEYPOINTS, **form)

    may_be_queries = (has_no_grid or is_claimed) and not extra
    fits = {
        layout("yolov8", rows - 4 - extra): columns in cells or (is_claimed and not has_anchors),
        layout("yolox", columns - 5, strides=cells.get(rows)): rows in cells and not extra,
        layout("yolox-decoded", columns - 5): (rows in cells or is_claimed) and not extra,
        layout("yolov6", columns - 5): (rows in cells or is_claimed) and not extra,
        layout("yolov5", columns - 5): (has_anchors or is_claimed) and not extra,
        layout("yolov8", columns - 4 - extra, is_transposed=True): rows in cells or (is_claimed and has_no_grid),
        layout("nms-free", None): columns == 6 + extra,
        layout("rt-detr", None, export="ranked"): may_be_queries and columns == 6,
        layout("rt-detr", columns - 4, export="probabilities"): may_be_queries,
    }
    fitting = [each for each, fit in fits.items() if fit and (each.classes is None or each.classes > 0)]
    if rows in cells and columns not in cells:
        fitting.sort(key=lambda each: each.family == "yolov8" and not each.is_transposed)
    return [each for each in fitting if claims.family in (each.family, None)]


def _least_wrong(candidates: Sequence[Layout], output: np.ndarray, claims: Claims) -> Layout:
    """The boxes of a claimed family may look odd. It is refused only for what no image could explain."""
    faults = {layout: _score_fault(layout, output, claims) for layout in candidates}
    layout = min(candidates, key=lambda layout: bool(faults[layout]))
    if faults[layout]:
        raise ValueError(f"read as {layout.family}, {faults[layout]}; check {ASK_FAMILY} and {ASK_TASK}")
    if layout.family == "yolox" and output[:, 2:4].max() > _MAX_OFFSET:
        raise ValueError("read as yolox, its boxes are already in pixels; the family for that is yolox-decoded")
    if layout.family == "rt-detr" and output[:, :4].max() > _MAX_OFFSET:
        raise ValueError(f"read as rt-detr, its boxes are not fractions of the image; check {ASK_FAMILY}")
    return layout


def _box_fault(layout: Layout, rows: np.ndarray, claims: Claims) -> str | None:
    largest = np.abs(rows[:, :4]).max()
    if layout.family == "yolox":
        return "its boxes are already in pixels" if largest > _MAX_OFFSET else None
    if layout.family == "rt-detr":
        is_centered = 0 < largest <= 1 and not are_corners(rows)
        return None if is_centered else "its boxes are not centers and sizes, as fractions of the image"
    may_be_empty = not (layout.is_transposed or layout.family in ("yolox-decoded", "yolov6"))
    if largest <= _MAX_OFFSET and (largest or not may_be_empty):
        return "its boxes are not in pixels"
    if layout.family == "nms-free":
        is_flipped = (rows[:, 2] < rows[:, 0]) | (rows[:, 3] < rows[:, 1])
        are_flipped = is_flipped[rows[:, 4].argmax()] or 2 * is_flipped.sum() > rows.any(axis=1).sum()
        is_wrong = are_flipped and layout.task != "obb" and not claims.is_final
        return _label_fault(rows) or ("its boxes are not corners" if is_wrong else None)
    if layout.family != "yolov5" and (rows[:, 4] == 1).all() != (layout.family == "yolov6"):
        return f"its fifth value is {'not ' * (layout.family == 'yolov6')}always 1"
    return None


def _label_fault(rows: np.ndarray) -> str | None:
    return "its classes are not whole numbers" if (rows[:, 5] % 1).any() or rows[:, 5].min() < 0 else None


def _score_fault(layout: Layout, output: np.ndarray, claims: Claims) -> str | None:
    rows = rows_of(layout, output)
    has_objectness = layout.family in ("yolox", "yolox-decoded", "yolov5", "yolov6")
    scores = rows[:, 4 : 4 + (layout.classes or 1) + has_objectness]
    if scores.min() < -_ROUNDING or scores.max() > 1 + _ROUNDING:
        return f"its scores would run from {scores.min():.3g} to {scores.max():.3g}"
    if layout.export == "ranked":
        return _label_fault(rows)
    if layout.task == "pose" and not (claims.keypoint_shape or (claims.family and claims.task)):
        points, values = COCO_KEYPOINTS
        is_not_a_point = 0 < np.abs(rows[:, -points * values]).max() <= 1
        return "it does not have 17 keypoints of 3 values (give --keypoints)" if is_not_a_point else None
    if layout.family != "yolov8" or layout.task != "detect" or claims.task or claims.classes == layout.classes:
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
