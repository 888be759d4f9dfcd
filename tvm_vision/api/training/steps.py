"""The parts of a training step that `accelerate` fuses. They are not public, and leave checking to their modules.

A function of losses gives a class loss and a box loss, and then the first's gradient for the logits and the second's
for the deltas. All have the type of the boxes, which is float32 or float64.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tvm_vision.runtime.place import dtype_name
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import call
from ..kinds import Array


class Matching(NamedTuple):
    """The arguments of `match_boxes` after the boxes."""

    count: Array
    high: float
    low: float
    allow_low_quality: bool


class Sampling(NamedTuple):
    random: Array
    """int64 [B, S]: a uniform number for each slot of an image's sample."""
    most_positives: int


class SampledAnchors(NamedTuple):
    """[B, S, ...]: each image's positives, then its negatives, and then padding."""

    cells: Array
    """Each anchor's cell, numbered by level, row and column."""
    shapes: Array
    """Which of its cell's anchors it is."""
    deltas: Array
    counts: Array
    """[2, B]: each image's number of positives, and of negatives."""


class SampledRois(NamedTuple):
    """B * S rows: the positives of all images, then their negatives, and then padding, whose image and label are -1."""

    rois: Array
    labels: Array
    matches: Array
    deltas: Array
    counts: Array
    """[2, B]: each image's number of positives, and of negatives."""


def grid_anchors(levels: Sequence[tuple[Array, int, int, int, int]]) -> Array:
    """[N, 4]. A level is the anchors [A, 4] of its first cell, its height and width, and its strides along x and y."""
    cells = levels[0][0]
    arguments = (value for level in levels for value in level)
    return call(place_of(cells, "cells"), "grid_anchors", *arguments, levels=len(levels), dtype=_type(cells))[0]


def sample_anchors(
    anchors: Array, per_cell: int, targets: Array, matching: Matching, sampling: Sampling, weights: Sequence[float]
) -> SampledAnchors:
    arguments = anchors, per_cell, targets, *matching, *sampling, *weights
    return SampledAnchors(*call(place_of(targets, "targets"), "sample_anchors", *arguments, dtype=_type(targets)))


def gather_patches(features: Sequence[Array], cells: Array) -> Array:
    """[B, S, 9C]: the 3 x 3 cells around each of `cells`, ordered as a convolution's weights. Off the map is 0."""
    options = {"levels": len(features), "dtype": _type(features[0])}
    return call(place_of(cells, "cells"), "gather_patches", *features, cells, **options)[0]


def gather_patches_backward(gradient: Array, cells: Array, grids: Sequence[Sequence[int]]) -> list[Array]:
    """From the patches' gradient [B, S, C, 9], that of each level, whose height and width are in `grids`."""
    arguments = gradient, cells, *(side for grid in grids for side in grid)
    options = {"levels": len(grids), "dtype": _type(gradient)}
    return call(place_of(cells, "cells"), "gather_patches_backward", *arguments, **options)


def rpn_losses(logits: Array, deltas: Array, sampled: SampledAnchors) -> list[Array]:
    """The objectness and the box loss of logits [B, S, A] and deltas [B, S, 4A]. The last gradient is [B, S, A, 4]."""
    arguments = logits, deltas, sampled.shapes, sampled.deltas, sampled.counts
    options = {"dtype": _type(logits), "box_dtype": _type(sampled.deltas)}
    return call(place_of(logits, "logits"), "rpn_losses", *arguments, **options)


def sample_rois(
    proposals: Array,
    count: Array,
    targets: Array,
    labels: Array,
    matching: Matching,
    sampling: Sampling,
    weights: Sequence[float],
) -> SampledRois:
    """From RoIs [B, M, 5], of which `count` are real, and from the targets themselves, whose padding has to be 0."""
    arguments = proposals, count, targets, labels, *matching, *sampling, *weights
    options = {"dtype": _type(targets), "proposal_dtype": _type(proposals)}
    return SampledRois(*call(place_of(targets, "targets"), "sample_rois", *arguments, **options))


def box_head_losses(logits: Array, deltas: Array, sampled: SampledRois) -> list[Array]:
    """The class and the box loss of logits [K, C] and deltas [K, 4C]."""
    arguments = logits, deltas, sampled.labels, sampled.deltas, sampled.counts
    options = {"dtype": _type(logits), "box_dtype": _type(sampled.deltas)}
    return call(place_of(sampled.deltas, "deltas"), "box_head_losses", *arguments, **options)


def mask_targets(masks: Array, rois: Array, matches: Array, resized_hw: Sequence[int], size: Sequence[int]) -> Array:
    """[K, 1, *size]: each RoI's part of the mask that it matches, were an image's masks [G, H, W] resized first."""
    place = place_of(rois, "rois")
    masks, dtype = checks.tensor(place, "masks", masks, checks.ORDERED)
    return call(place, "mask_targets", masks, rois, matches, *resized_hw, *size, dtype=dtype, box_dtype=_type(rois))[0]


def retinanet_losses(
    logits: Array,
    deltas: Array,
    anchors: Array,
    matches: Array,
    targets: Array,
    labels: Array,
    weights: Sequence[float],
    beta: float,
) -> list[Array]:
    """The focal and the smooth L1 loss of logits [B, N, C] and deltas [B, N, 4]."""
    arguments = logits, deltas, anchors, matches, targets, labels, *weights, beta
    options = {"dtype": _type(logits), "box_dtype": _type(targets)}
    return call(place_of(targets, "targets"), "retinanet_losses", *arguments, **options)


def _type(array: Array) -> str:
    return dtype_name(array.dtype)
