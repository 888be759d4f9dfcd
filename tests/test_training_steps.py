"""The fused parts of a training step, on their own. `test_accelerate_training.py` compares whole steps."""

import numpy as np
import pytest
import torch
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler

from tests.backends import map_arrays, to_numpy, to_torch
from tvm_vision.api.training import steps
from tvm_vision.api.training.steps import Matching, SampledAnchors, SampledRois, Sampling
from tvm_vision.reference.training import steps as reference
from tvm_vision.selfcheck.samples.training import pyramid_anchors, target_boxes

WEIGHTS = 10.0, 9.0, 5.0, 4.0
GRIDS = (41, 35), (7, 9), (3, 5), (2, 1), (1, 1)


def check(backend, name, *arguments):
    function, expected = getattr(steps, name), getattr(reference, name)(*arguments)
    if backend.name == "gpu":
        found = map_arrays(to_numpy, function(*map_arrays(to_torch, arguments)))
    else:
        found = function(*arguments)
    pairs = [(found, expected)] if isinstance(expected, np.ndarray) else zip(found, expected, strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6 * abs(theirs).max(initial=0), strict=True)
    return found


def padded_targets(rng, counts, width, height):
    is_real = np.arange(max(counts)) < np.array(counts)[:, None]
    return target_boxes(rng, len(counts), max(counts), width, height) * is_real[..., None], np.int32(counts)


def sampling_of(rng, images, slots):
    return Sampling(rng.integers(2**63, size=(images, slots)), slots // 4)


def test_sampled_anchors_and_their_losses(once, rng):
    levels = [(target_boxes(rng, 1, 3, 60, 60)[0] - 30, *grid, 4 << i, 3 << i) for i, grid in enumerate(GRIDS)]
    anchors = check(once, "grid_anchors", levels)
    targets, count = padded_targets(rng, (40, 0, 1), 140, 120)
    for n in (len(anchors), 90):
        arguments = anchors[:n], 3, targets, Matching(count, 0.6, 0.3, True), sampling_of(rng, 3, 256), WEIGHTS
        sampled = SampledAnchors(*check(once, "sample_anchors", *arguments))
        logits, deltas = (4 * rng.standard_normal((3, 256, size), "float32") for size in (3, 12))
        assert np.count_nonzero(check(once, "rpn_losses", logits, deltas, sampled)[2]) == sampled.counts.sum()


def test_patches_that_overlap_repeat_and_cross_the_border(once, rng):
    features = [rng.standard_normal((2, 5, *grid), "float32") for grid in GRIDS]
    total = sum(height * width for height, width in GRIDS)
    cells = np.stack([rng.integers(total, size=150), rng.integers(total - 100, total, 150)])
    check(once, "gather_patches", features, cells)
    check(once, "gather_patches_backward", rng.standard_normal((2, 150, 5, 9), "float32"), cells, GRIDS)


@pytest.mark.parametrize(("n", "slots"), [(1, 2), (63, 60), (700, 512), (8200, 256)])
def test_sampled_rois_and_their_losses(once, rng, n, slots):
    proposals = np.insert(target_boxes(rng, 4, n, 64, 48), 0, 0, 2)
    targets, count = padded_targets(rng, (9, 0, 1, 30), 64, 48)
    labels = rng.integers(-1, 5, targets.shape[:2])
    arguments = targets, labels, Matching(count, 0.5, 0.1, False), sampling_of(rng, 4, slots), WEIGHTS
    sampled = SampledRois(*check(once, "sample_rois", proposals, np.int32([n, n, n // 2, 0]), *arguments))
    heads = [4 * rng.standard_normal((4 * slots, size), "float32") for size in (5, 20)]
    heads[0][sampled.labels < 0] = heads[1][sampled.labels <= 0] = np.nan
    check(once, "box_head_losses", *heads, sampled)


@pytest.mark.parametrize(("positives", "negatives"), [(9, 20), (1, 20), (9, 3), (0, 0)])
def test_a_sample_has_the_stock_counts_and_is_uniform(rng, positives, negatives):
    """A box has its index in its left edge. The target is the last positive."""
    draws = 2000
    kinds = np.append(rng.permutation([0] * positives + [1] * negatives + [2] * 15), 0)
    boxes = np.float32([(0, 0, 0, 10, 10), (0, 0, 20, 10, 30), (0, 0, 0, 10, 20)])[np.tile(kinds, (draws, 1))]
    boxes[..., 1] = np.arange(len(kinds)) / 256
    ones = np.ones(draws, "int32")
    proposals = boxes[:, :-1], ones * (len(kinds) - 1)
    targets = boxes[:, -1:, 1:], np.ones((draws, 1), "int64"), Matching(ones, 0.7, 0.3, False)
    rois = steps.sample_rois(*proposals, *targets, sampling_of(rng, draws, 16), WEIGHTS).rois
    times_taken = np.zeros((draws, len(kinds)))
    np.add.at(times_taken, tuple((rois[rois[:, 0] >= 0, :2] * (1, 256)).astype(int).T), 1)
    assert not times_taken[:, kinds == 2].any()
    for kind, (stock_mask,) in enumerate(BalancedPositiveNegativeSampler(16, 0.25)([1 - torch.tensor(kinds)])):
        own = times_taken[:, kinds == kind]
        count, size = int(stock_mask.sum()), own.shape[1]
        assert own.sum(1).tolist() == [count] * draws
        if size:  # How often each box is taken, and each pair.
            chances = np.where(np.eye(size), count / size, count * (count - 1) / max(size * (size - 1), 1))
            assert (abs(own.T @ own / draws - chances) <= 4.5 * np.sqrt(chances * (1 - chances) / draws)).all()


@pytest.mark.parametrize("resized_hw", [(37, 50), (90, 31)])
def test_mask_targets(once, rng, resized_hw):
    masks = rng.integers(2, size=(3, 37, 50), dtype="uint8")
    boxes = target_boxes(rng, 1, 9, *resized_hw[::-1], (0.5, 80))[0] * 1.4 - 5
    check(
        once,
        "mask_targets",
        masks,
        np.insert(boxes, 0, 0, 1),
        rng.integers(3, size=9, dtype="int32"),
        resized_hw,
        (7, 5),
    )


@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_retinanets_losses_with_extreme_logits(on, rng, beta):
    anchors, targets = pyramid_anchors(48, 32), target_boxes(rng, 2, 3, 48, 32)
    matches, labels = rng.integers(-2, 3, (2, len(anchors))), rng.integers(5, size=(2, 3))
    matches[1] = np.minimum(matches[1], -1)
    logits, deltas = (3 * rng.standard_normal((*matches.shape, size), "float32") for size in (5, 4))
    logits[:, :40] *= 50
    logits[matches == -2] = deltas[matches < 0] = np.nan
    check(on, "retinanet_losses", logits, deltas, anchors, matches, targets, labels, WEIGHTS, beta)
