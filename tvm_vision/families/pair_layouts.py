"""The layouts with two outputs: boxes [B, N, 4], and logits or scores [B, N, C]."""

from collections.abc import Sequence

import numpy as np

from .layout import ASK_FAMILY, Claims, Layout

_FAMILIES = "detr", "rt-detr", "boxes-scores"
_MAX_FRACTION = 4
"""A box in fractions of the input may reach past it, but not so far. Boxes in pixels do."""
_MIN_ANCHORS = 100
"""Fewer rows say too little about whether a class is the background."""
_NEARLY_ALL = 0.9


def is_pair(shapes: Sequence[Sequence[int]]) -> bool:
    if [len(shape) for shape in shapes] != [3, 3]:
        return False
    first, second = shapes
    return first[:2] == second[:2] and 4 in (first[2], second[2])


def by_shape(shapes: Sequence[Sequence[int]], claims: Claims) -> list[Layout]:
    """Each family in its usual order first. Both orders fit only if there are four classes."""
    got = ", ".join(str(list(shape)) for shape in shapes)
    if not is_pair(shapes):
        raise ValueError(f"for {claims.family}, expected two outputs of shapes [B, N, 4] and [B, N, C], got {got}")
    if claims.family not in (*_FAMILIES, None) or claims.task not in ("detect", None):
        raise ValueError(
            f"outputs of shapes {got} are the boxes of {', '.join(_FAMILIES)}, not those of "
            f"{claims.family or f'the task {claims.task!r}'}"
        )
    layouts = []
    for family in [claims.family] if claims.family else _FAMILIES:
        for is_swapped in (False, True):
            boxes, scores = _boxes_and_scores(Layout(family, is_swapped=is_swapped), shapes)
            if boxes[2] == 4:
                layouts.append(Layout(family, classes=scores[2] - (family == "detr"), is_swapped=is_swapped))
    return layouts


def choose(candidates: Sequence[Layout], outputs: Sequence[np.ndarray], claims: Claims) -> Layout:
    """`outputs` are those of one image."""
    faults = {layout: _fault(layout, outputs, claims) for layout in candidates}
    passed = [layout for layout, fault in faults.items() if not fault]
    if not passed:
        reasons = "; ".join(dict.fromkeys(f"as {layout.family}, {fault}" for layout, fault in faults.items()))
        raise ValueError(f"cannot read the two outputs: {reasons}. Say how they are laid out with {ASK_FAMILY}")
    if passed[0].family != "boxes-scores":
        return passed[0]
    boxes, scores = _boxes_and_scores(passed[0], outputs)
    has_background = _shows_background(scores) if claims.has_background is None else claims.has_background
    are_fractions = bool(boxes.any()) and may_be_fractions(boxes)
    return passed[0]._replace(are_fractions=are_fractions, has_background=has_background)


def _boxes_and_scores(layout: Layout, pair: Sequence) -> Sequence:
    return pair if (layout.family == "boxes-scores") != layout.is_swapped else pair[::-1]


def _fault(layout: Layout, outputs: Sequence[np.ndarray], claims: Claims) -> str | None:
    """The families exclude one another. One that is claimed is refused only for what no image could explain."""
    boxes, scores = _boxes_and_scores(layout, outputs)
    are_probabilities = scores.min(initial=0) >= 0 and scores.max(initial=0) <= 1
    if layout.family == "boxes-scores":
        if not are_probabilities:
            return f"its scores would run from {scores.min():.3g} to {scores.max():.3g}"
        return None if claims.family or are_corners(boxes) else "its boxes are not corners"
    if not may_be_fractions(boxes):
        return "its boxes are not fractions of the image"
    if claims.family:
        return None
    if are_probabilities:
        return "it gives probabilities, not logits"
    # In a blank image a softmax says "no object" with its last class, and a sigmoid with every logit below 0.
    is_last_best = (scores.argmax(1) == scores.shape[1] - 1) & (scores[:, -1] > 0)
    if layout.family == "detr":
        return None if is_last_best.mean() > _NEARLY_ALL else "its last class does not mean 'no object'"
    return None if (scores.max(1) < 0).mean() > _NEARLY_ALL else "it finds objects all over a blank image"


def are_corners(boxes: np.ndarray) -> bool:
    return bool((boxes[:, 2:4] >= boxes[:, :2]).all(1).mean() > _NEARLY_ALL)


def may_be_fractions(boxes: np.ndarray) -> bool:
    return bool(np.abs(boxes).max(initial=0) <= _MAX_FRACTION)


def _shows_background(scores: np.ndarray) -> bool:
    """Whether the scores are a softmax, in which class 0 wins at nearly every anchor."""
    if len(scores) < _MIN_ANCHORS or scores.shape[1] < 2:
        return False
    return bool(np.allclose(scores.sum(1), 1, atol=0.01) and (scores[:, 0] > 0.5).mean() > _NEARLY_ALL)
