"""RoIAlign as two matrices of weights for each box, and pasted masks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..precision import widened
from ..registry import register


@register
def roi_align(
    input: np.ndarray,
    boxes: Any,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> np.ndarray:
    return multiscale_roi_align([input], boxes, output_size, [spatial_scale], sampling_ratio, aligned)


@register
@np.errstate(all="ignore")
def multiscale_roi_align(
    features: Sequence[np.ndarray],
    boxes: Any,
    output_size: int | Sequence[int],
    scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> np.ndarray:
    maps = widened(*features)
    size = np.broadcast_to(output_size, 2)
    rows = _with_indices(boxes).astype(maps[0].dtype)
    levels = _levels(rows[:, 1:], scales, canonical_scale, canonical_level)
    pooled = np.zeros((len(rows), maps[0].shape[1], *size))
    for k, planes, cells, down, across in _poolings(maps, rows, levels, size, scales, sampling_ratio, aligned):
        pooled[k] = down @ planes[cells] @ across.T
    return pooled.astype(features[0].dtype)


@register
@np.errstate(all="ignore")
def roi_align_backward(
    gradient: np.ndarray,
    boxes: Any,
    batch_size: int,
    heights: Sequence[int],
    widths: Sequence[int],
    scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    layout: str = "NCHW",
) -> tuple[np.ndarray, ...]:
    (pooled,) = widened(gradient)
    _, channels, *size = gradient.shape
    rows = _with_indices(boxes).astype(pooled.dtype)
    levels = _levels(rows[:, 1:], scales, canonical_scale, canonical_level)
    maps = [np.zeros((batch_size, channels, *sides)) for sides in zip(heights, widths, strict=True)]
    for k, planes, cells, down, across in _poolings(maps, rows, levels, size, scales, sampling_ratio, aligned):
        planes[cells] += down.T @ pooled[k] @ across
    return tuple(x.transpose(["NCHW".index(axis) for axis in layout]).astype(gradient.dtype, "C") for x in maps)


def _poolings(
    maps: Sequence[np.ndarray],
    rows: np.ndarray,
    levels: np.ndarray,
    size: Any,
    scales: Sequence[float],
    sampling_ratio: int,
    aligned: bool,
) -> Iterator[tuple[Any, ...]]:
    """For each box on a map: its number, its map, the index of the cells that it reads, and their two matrices."""
    number = rows.dtype.type
    for k, (row, level) in enumerate(zip(rows, levels, strict=True)):
        if np.isnan(level) or not -1 < row[0] < len(maps[0]):
            continue
        planes = maps[int(level)][int(row[0])]
        x1, y1, x2, y2 = row[1:] * number(scales[int(level)]) - number(0.5 * aligned)
        down = _weights(y1, y2, size[0], planes.shape[1], sampling_ratio, aligned)
        across = _weights(x1, x2, size[1], planes.shape[2], sampling_ratio, aligned)
        y, x = np.flatnonzero(down.any(0)), np.flatnonzero(across.any(0))
        yield k, planes, np.s_[:, y[:, None], x], down[:, y], across[:, x]


def _with_indices(boxes: Any) -> np.ndarray:
    """[K, 5], from any form."""
    if not (isinstance(boxes, list | tuple) and boxes and hasattr(boxes[0], "shape")):
        boxes = np.asarray(boxes)
        if boxes.shape[-1] != 4:
            return boxes.reshape(-1, 5)
        boxes = boxes if boxes.ndim == 3 else [boxes]
    return np.vstack([np.empty((0, 5)), *(np.insert(own.astype(float), 0, i, axis=1) for i, own in enumerate(boxes))])


def _levels(boxes: np.ndarray, scales: Sequence[float], canonical_scale: float, canonical_level: int) -> np.ndarray:
    """Each box's position in `scales`, or NaN."""
    if len(scales) == 1:
        return np.zeros(len(boxes))
    first, last = int(-np.log2(scales[0])), int(-np.log2(scales[-1]))
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1).astype(float))
    return np.floor(canonical_level + np.log2(sides / canonical_scale) + 1e-6).clip(first, last) - first


def _weights(low: Any, high: Any, bins: int, length: int, sampling_ratio: int, aligned: bool) -> np.ndarray:
    """[bins, length]: each cell's weight in each bin, along one axis."""
    weights = np.zeros((bins, length))
    number = type(low)
    if not np.isfinite(high - low):
        return weights
    size = (high - low if aligned else max(high - low, number(1))) / number(bins)
    count = sampling_ratio if sampling_ratio > 0 else int(np.clip(np.ceil(size), 0, 2**30))
    for i in range(bins if count else 0):
        start, first, stop = low + number(i) * size, 0, count
        if sampling_ratio <= 0 and count > 1:
            # These samples are between a half and one cell apart, so only so many can be near the map.
            first = int(np.clip(-float(start) * count / float(size) - 256, 0, count))
            stop = min(first + 2 * length + 512, count)
        positions = start + (np.arange(first, stop).astype(number) + 0.5) * size / number(count)
        fractions, cells = np.modf(positions[(positions >= -1) & (positions <= length)].clip(0, length - 1))
        np.add.at(weights[i], cells.astype(int), (1 - fractions) / count)
        np.add.at(weights[i], np.minimum(cells.astype(int) + 1, length - 1), fractions / count)
    return weights


@register
@np.errstate(all="ignore")
def paste_masks(
    masks: np.ndarray, boxes: np.ndarray, image_wh: Sequence[int], *, threshold: float | None = None
) -> np.ndarray:
    (masks,) = widened(masks)
    (boxes,) = widened(np.reshape(boxes, (-1, 4)))
    number = masks.dtype.type
    sides = masks.shape[2] + 2, masks.shape[1] + 2
    centers, halves = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2 * (sides[0] / (sides[0] - 2))
    firsts, lasts = np.trunc(centers - halves), np.trunc(centers + halves)
    counts = (lasts - firsts + 1).astype(number)
    pasted = np.zeros((len(masks), *image_wh[::-1]), number)
    for k in np.flatnonzero(np.isfinite(counts).all(1)):
        mask = np.pad(masks[k], 1)
        covered = []
        for first, last, count, side, length in zip(firsts[k], lasts[k], counts[k], sides, image_wh, strict=True):
            pixels = np.arange(length, dtype=boxes.dtype)
            pixels = pixels[(first <= pixels) & (pixels <= last)]
            positions = number(side) / count * ((pixels - first).astype(number) + 0.5) - 0.5
            weights, low = np.modf(positions.clip(0, side - 1))
            before, after = (mask[:, np.minimum(low.astype(int) + i, side - 1)] for i in (0, 1))
            mask = ((1 - weights) * before + weights * after).T
            covered.append(pixels.astype(int))
        pasted[k][np.ix_(*covered[::-1])] = mask
    return pasted if threshold is None else pasted > number(threshold)
