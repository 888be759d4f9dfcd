"""The parts of a training step that `accelerate` fuses, in float64. Like the operators, they are not exported."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..rcnn.rois import roi_align
from .matching import encode_boxes, match_boxes

_RCNN_BETA = 1 / 9


def grid_anchors(levels: Sequence[tuple[np.ndarray, int, int, int, int]]) -> np.ndarray:
    shifted = [
        cells + np.array([x * stride_x, y * stride_y] * 2, cells.dtype)
        for cells, height, width, stride_x, stride_y in levels
        for y, x in np.ndindex(height, width)
    ]
    return np.concatenate(shifted)


def sample_anchors(
    anchors: np.ndarray, per_cell: int, targets: np.ndarray, matching: Any, sampling: Any, weights: Sequence[float]
) -> tuple[np.ndarray, ...]:
    matches = _matches(anchors, targets, matching)
    encoded = _encoded(targets, matches, anchors, weights)
    indices = np.zeros_like(sampling.random)
    deltas = np.zeros((*indices.shape, 4), targets.dtype)
    counts = np.zeros((2, len(targets)), "int32")
    for b, own in enumerate(matches):
        positives, negatives = _sample(own >= 0, own == -1, sampling.random[b], sampling.most_positives)
        counts[:, b] = len(positives), len(negatives)
        indices[b, : counts[:, b].sum()] = positives + negatives
        deltas[b, : len(positives)] = encoded[b, positives]
    return indices // per_cell, (indices % per_cell).astype("int32"), deltas, counts


def gather_patches(features: Sequence[np.ndarray], cells: np.ndarray) -> np.ndarray:
    padded = [np.pad(level, [(0, 0), (0, 0), (1, 1), (1, 1)]) for level in features]
    return np.array([[patch.ravel() for patch in image] for image in _patches(padded, cells)])


def gather_patches_backward(gradient: np.ndarray, cells: np.ndarray, grids: Sequence[Any]) -> list[np.ndarray]:
    batch, _, channels, _ = gradient.shape
    padded = [np.zeros((batch, channels, height + 2, width + 2)) for height, width in grids]
    for b, image in enumerate(_patches(padded, cells)):
        for slot, patch in enumerate(image):
            patch += gradient[b, slot].reshape(patch.shape)
    return [level[..., 1:-1, 1:-1].astype(gradient.dtype) for level in padded]


def rpn_losses(logits: np.ndarray, deltas: np.ndarray, sampled: Any) -> list[np.ndarray]:
    _, slots, per_cell = logits.shape
    is_positive, is_real = np.arange(slots)[:, None] < sampled.counts.cumsum(0)[..., None, None]
    shares = (is_real & (sampled.shapes[..., None] == np.arange(per_cell))) / sampled.counts.sum()
    objectness, for_logits = _weighted(_cross_entropy(logits.astype("float64"), is_positive), shares)
    errors = deltas.astype("float64").reshape(*logits.shape, 4) - sampled.deltas[:, :, None]
    box_loss, for_deltas = _weighted(_smooth_l1(errors, _RCNN_BETA), (shares * is_positive)[..., None])
    return [result.astype(sampled.deltas.dtype) for result in (objectness, box_loss, for_logits, for_deltas)]


def sample_rois(
    proposals: np.ndarray,
    count: np.ndarray,
    targets: np.ndarray,
    labels: np.ndarray,
    matching: Any,
    sampling: Any,
    weights: Sequence[float],
) -> tuple[np.ndarray, ...]:
    samples, fields = [], []
    for b, random in enumerate(sampling.random):
        boxes = np.concatenate([proposals[b, : count[b], 1:], targets[b, : matching.count[b]]], dtype=targets.dtype)
        (matches,) = _matches(boxes, targets[b, None], matching._replace(count=matching.count[b, None]))
        nearest = matches.clip(0)
        classes = np.select([matches >= 0, matches == -1], [labels[b, nearest], 0], -1)
        deltas = np.where(classes[:, None] > 0, encode_boxes(targets[b, nearest], boxes, weights=weights), 0)
        fields.append((np.insert(boxes, 0, b, 1), classes, nearest.astype("int32"), deltas))
        samples.append(_sample(classes > 0, classes == 0, random, sampling.most_positives))
    by_kind = list(zip(*samples, strict=True))
    counts = np.array([[len(rows) for rows in kind] for kind in by_kind], "int32")
    results = []
    for field, fill in zip(zip(*fields, strict=True), ([-1, 0, 0, 0, 0], -1, 0, 0), strict=True):
        padding = np.full((sampling.random.size - counts.sum(), *field[0].shape[1:]), fill, field[0].dtype)
        results.append(np.concatenate([*(field[b][rows] for kind in by_kind for b, rows in enumerate(kind)), padding]))
    return *results, counts


def box_head_losses(logits: np.ndarray, deltas: np.ndarray, sampled: Any) -> list[np.ndarray]:
    logits, deltas = logits.astype("float64"), deltas.astype("float64")
    labels = sampled.labels[:, None]
    is_own = labels == np.arange(logits.shape[1])
    with np.errstate(invalid="ignore"):
        surprise = np.logaddexp.reduce(logits, 1, keepdims=True) - logits
    entropy = np.where(is_own, surprise, 0), np.exp(-surprise) - is_own
    class_loss, for_logits = _weighted(entropy, (labels >= 0) / sampled.counts.sum())
    errors = deltas.reshape(*logits.shape, 4) - sampled.deltas[:, None]
    is_regressed = (is_own & (labels > 0))[..., None]
    box_loss, for_deltas = _weighted(_smooth_l1(errors, _RCNN_BETA), is_regressed / sampled.counts.sum())
    results = class_loss, box_loss, for_logits, for_deltas.reshape(deltas.shape)
    return [result.astype(sampled.deltas.dtype) for result in results]


def mask_targets(
    masks: np.ndarray, rois: np.ndarray, matches: np.ndarray, resized_hw: Sequence[int], size: Sequence[int]
) -> np.ndarray:
    for axis, new in enumerate(resized_hw, 1):
        nearest = np.arange(new, dtype="float32") * (np.float32(masks.shape[axis]) / np.float32(new))
        masks = masks.take(nearest.astype(int), axis, mode="clip")
    return roi_align(masks[:, None].astype(rois.dtype), np.insert(rois[:, 1:], 0, matches, 1), size)


def retinanet_losses(
    logits: np.ndarray,
    deltas: np.ndarray,
    anchors: np.ndarray,
    matches: np.ndarray,
    targets: np.ndarray,
    labels: np.ndarray,
    weights: Sequence[float],
    beta: float,
) -> list[np.ndarray]:
    logits, deltas = logits.astype("float64"), deltas.astype("float64")
    is_positive = (matches >= 0)[..., None]
    shares = 1 / (is_positive.sum(1, keepdims=True).clip(1) * len(matches))
    is_true = is_positive & (np.take_along_axis(labels, matches.clip(0), 1)[..., None] == np.arange(logits.shape[2]))
    class_loss, for_logits = _weighted(_focal_loss(logits, is_true), (matches != -2)[..., None] * shares)
    errors = deltas - _encoded(targets, matches, anchors, weights)
    box_loss, for_deltas = _weighted(_smooth_l1(errors, beta), is_positive * shares)
    return [result.astype(targets.dtype) for result in (class_loss, box_loss, for_logits, for_deltas)]


def _matches(anchors: np.ndarray, targets: np.ndarray, matching: Any) -> np.ndarray:
    count, high, low, allow_low_quality = matching
    return match_boxes(anchors, targets, count, high, low, allow_low_quality=allow_low_quality)


def _encoded(targets: np.ndarray, matches: np.ndarray, anchors: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    return encode_boxes(np.take_along_axis(targets, matches.clip(0)[..., None], 1), anchors, weights=weights)


def _sample(
    is_positive: np.ndarray, is_negative: np.ndarray, random: np.ndarray, most_positives: int
) -> tuple[list[int], list[int]]:
    positives = _floyd(np.flatnonzero(is_positive), random[:most_positives])
    return positives, _floyd(np.flatnonzero(is_negative), random[len(positives) :])


def _floyd(items: np.ndarray, random: np.ndarray) -> list[int]:
    """One item for each random number, as long as there are items."""
    numbers = random[: len(items)].tolist()
    taken: list[int] = []
    for last, number in enumerate(numbers, len(items) - len(numbers)):
        taken.append(last if number % (last + 1) in taken else number % (last + 1))
    return items[taken].tolist()


def _patches(padded: Sequence[np.ndarray], cells: np.ndarray) -> list[list[np.ndarray]]:
    """Views [C, 3, 3] of levels that have a border of one cell, for each image and slot."""
    places = [(level, y, x) for level in padded for y, x in np.ndindex(level.shape[2] - 2, level.shape[3] - 2)]
    chosen = ([places[cell] for cell in own] for own in cells)
    return [[level[b, :, y : y + 3, x : x + 3] for level, y, x in own] for b, own in enumerate(chosen)]


@np.errstate(invalid="ignore")
def _weighted(terms: tuple[np.ndarray, np.ndarray], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From each prediction's loss and slope, the total loss [1] and its gradient."""
    losses, slopes = (np.where(weights > 0, part * weights, 0) for part in terms)
    return losses.sum().reshape(1), slopes


@np.errstate(invalid="ignore")
def _cross_entropy(logits: np.ndarray, is_true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.logaddexp(0, logits) - logits * is_true, np.exp(-np.logaddexp(0, -logits)) - is_true


def _focal_loss(logits: np.ndarray, is_true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    entropy, error = _cross_entropy(logits, is_true)
    probability = error + is_true
    alpha = np.where(is_true, 0.25, 0.75)
    return alpha * error**2 * entropy, alpha * (error**3 + 2 * error * probability * (1 - probability) * entropy)


@np.errstate(all="ignore")
def _smooth_l1(errors: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray]:
    is_near = abs(errors) < beta
    losses = np.where(is_near, errors**2 / (2 * beta), abs(errors) - beta / 2)
    return losses, np.where(is_near, errors / beta, np.sign(errors))
