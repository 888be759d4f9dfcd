"""Sample calls of the operators for two-stage and dense detectors."""

import math
from collections.abc import Sequence

import numpy as np

from . import Sample, batch_of_boxes, clustered_boxes, register

Grids = Sequence[tuple[int, int]]
"""The (height, width) of each level."""


def pyramid(width: int, height: int, stride: int, levels: int = 5) -> Grids:
    return [(math.ceil(height / (stride << i)), math.ceil(width / (stride << i))) for i in range(levels)]


def pyramid_anchors(grids: Grids, stride: int, per_cell: int = 3) -> np.ndarray:
    """float32 [N, 4], by level, row, column and anchor. They are four cells large, and differ in shape."""
    aspect = np.geomspace(0.7, 1.4, per_cell)
    corners = 2 * np.column_stack([-aspect, -1 / aspect, aspect, 1 / aspect])
    cells = [np.tile(np.indices(grid).reshape(2, -1).T[:, None, ::-1], 2) for grid in grids]
    return np.concatenate(
        [((at + corners) * (stride << i)).reshape(-1, 4) for i, at in enumerate(cells)], dtype="float32"
    )


def fpn_outputs(rng: np.random.Generator, batch: int, width: int, height: int, levels: int = 5) -> tuple:
    """Logits, deltas, anchors and the images' sizes. High logits gather in a few places, as around objects."""
    grids = pyramid(width, height, 4, levels)
    logits = []
    for rows, columns in grids:
        nearness = np.sin(np.arange(columns) / 5) * np.cos(np.arange(rows) / 4)[:, None]
        logits.append(rng.normal(3 * nearness - 3, 1, (batch, 3, rows, columns)).astype("float32"))
    deltas = [rng.normal(0, 0.2, (batch, 12, *grid)).astype("float32") for grid in grids]
    return logits, deltas, pyramid_anchors(grids, 4), _sizes(batch, width, height)


def box_head_outputs(rng: np.random.Generator, batch: int, n: int, classes: int) -> tuple:
    """Logits, deltas, proposals and the images' sizes. Most proposals are background."""
    logits = rng.normal(0, 2, (batch * n, classes)).astype("float32")
    proposals = batch_of_boxes(rng, batch, n)
    logits[:, :1] += math.log(classes + 1) + 3
    deltas = rng.normal(0, 1, (batch * n, 4 * classes)).astype("float32")
    side = 100 + int(20 * n**0.5)
    return logits, deltas, proposals, _sizes(batch, side, side)


def dense_outputs(
    rng: np.random.Generator, batch: int, width: int, height: int, classes: int, per_cell: int = 3
) -> tuple[tuple, list[int]]:
    """Logits, deltas, anchors and the images' sizes. Then the sizes of the five levels."""
    grids = pyramid(width, height, 8)
    anchors = pyramid_anchors(grids, 8, per_cell)
    logits = rng.standard_normal((batch, len(anchors), classes), "float32") * 1.5 - 5
    deltas = rng.normal(0, 0.2, (batch, len(anchors), 4)).astype("float32")
    return (logits, deltas, anchors, _sizes(batch, width, height)), [per_cell * math.prod(grid) for grid in grids]


@register
def decode_boxes(rng: np.random.Generator) -> Sample:
    return Sample((rng.standard_normal((2, 300, 4), "float32"), clustered_boxes(rng, 300)), {}, 1e-5)


@register
def fpn_proposal(rng: np.random.Generator) -> Sample:
    return Sample(fpn_outputs(rng, 2, 104, 72), {"top_k": 100, "max_output": 150}, 1e-5)


@register
def rcnn_detect(rng: np.random.Generator) -> Sample:
    return Sample((*box_head_outputs(rng, 2, 150, 7), [150, 90]), {}, 1e-5)


@register
def dense_detect(rng: np.random.Generator) -> Sample:
    outputs, level_sizes = dense_outputs(rng, 2, 160, 96, 6)
    return Sample(outputs, {"level_sizes": level_sizes, "top_k": 100}, 1e-5)


@register
def heatmap_keypoints(rng: np.random.Generator) -> Sample:
    return Sample((rng.standard_normal((6, 3, 14, 12), "float32"), clustered_boxes(rng, 6, 1)))


def _sizes(batch: int, width: int, height: int) -> list[tuple[int, int]]:
    """Every other image is a little smaller."""
    return [(width - b % 2 * (width // 5), height - b % 2 * (height // 7)) for b in range(batch)]
