"""OpenCV's groupRectangles, which both multi-scale detectors use."""

import numpy as np


def group_rectangles(
    boxes: np.ndarray, threshold: int, mean_dtype: str, size: tuple[int, int]
) -> tuple[np.ndarray, list[list[int]]]:
    """Groups (x, y, w, h) boxes, then clips them to an image's `size`. Also returns each group's box indices."""
    groups = [(box, [i]) for i, box in enumerate(boxes)]
    if threshold > 0:
        real = np.dtype(mean_dtype).type
        sets = [members for members in _similar_sets(boxes) if len(members) > threshold]
        groups = [(np.rint(boxes[s].sum(0).astype(real) * (real(1) / real(len(s)))).astype(int), s) for s in sets]
        groups = [a for a in groups if not any(b is not a and _absorbs(*b, *a) for b in groups)]
    clipped, kept = [], []
    for (x, y, w, h), members in groups:
        left, top, right, bottom = max(x, 0), max(y, 0), min(x + w, size[0]), min(y + h, size[1])
        if left < right and top < bottom:
            clipped.append((left, top, right - left, bottom - top))
            kept.append(members)
    return np.array(clipped, "int32").reshape(-1, 4), kept


def in_rows(found: list[tuple[np.ndarray, np.ndarray]], rows: int, dtype: str) -> tuple[np.ndarray, ...]:
    """Each frame's first boxes and their scores or neighbor counts, padded with 0, and their count."""
    boxes = np.zeros((len(found), rows, 4), "int32")
    confidences = np.zeros((len(found), rows), dtype)
    count = np.array([min(len(own), rows) for own, _ in found], "int32")
    for b, (frame_boxes, frame_confidences) in enumerate(found):
        boxes[b, : count[b]] = frame_boxes[:rows]
        confidences[b, : count[b]] = frame_confidences[:rows]
    return boxes, confidences, count


def _similar_sets(boxes: np.ndarray) -> list[list[int]]:
    edges = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    labels = np.arange(len(boxes))
    for box, own in zip(boxes, edges, strict=True):
        similar = np.abs(edges - own).max(1) <= 0.2 * np.minimum(boxes[:, 2:], box[2:]).sum(1) * 0.5
        labels[np.isin(labels, labels[similar])] = labels[similar].min()
    return [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]


def _absorbs(outer: np.ndarray, outer_members: list[int], inner: np.ndarray, inner_members: list[int]) -> bool:
    slack = np.rint(outer[2:] * 0.2)
    starts_inside = (inner[:2] >= outer[:2] - slack).all()
    ends_inside = (inner[:2] + inner[2:] <= outer[:2] + outer[2:] + slack).all()
    return starts_inside and ends_inside and (len(outer_members) > max(3, len(inner_members)) or len(inner_members) < 3)
