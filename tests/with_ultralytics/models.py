"""Models with random weights that give many detections, and comparing their results."""

import functools

import numpy as np
import torch
import yaml
from scipy.optimize import linear_sum_assignment

from tests.backends import HAS_GPU
from tvm_vision.pytorch import accelerate
from tvm_vision.selfcheck.samples import random_image

from .offline import FOLDER, YOLO

TASKS = "detect", "segment", "pose", "obb"
MODES = [False, True] if HAS_GPU else [False]
"""The values of `cuda_graph`."""
_HEADS = {
    "detect": ["Detect", ["nc"]],
    "segment": ["Segment", ["nc", 8, 16]],
    "pose": ["Pose", ["nc", "kpt_shape"]],
    "obb": ["OBB", ["nc", 1]],
}


def frame(width, height, seed=0, channels=3):
    return random_image(np.random.default_rng(seed), width, height, channels)


def calibrated(model, channels=3):
    """Untrained layers fade to a constant, which would tie all scores, unless their statistics are set."""
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    pixels = torch.tensor(np.stack([frame(160, 160, seed, channels) for seed in range(2)])).permute(0, 3, 1, 2) / 255
    pixels[0, :, :20] = 114 / 255
    with torch.no_grad():
        model.model.train()(pixels)
    return model.eval()


@functools.cache
def published(name):
    """One of Ultralytics' own architectures. Its scores are tiny."""
    torch.manual_seed(0)
    return calibrated(YOLO(f"{name}.yaml"))


def small(task="detect", nms_free=False, channels=3, keypoint_shape=(5, 3)):
    """Five convolutions under one of Ultralytics' heads. Boxes overlap, and scores lie on both sides of 0.25."""
    layers = [[-1, 1, "Conv", [16, 3, 2]] for _ in range(5)]
    design = {"nc": 3, "kpt_shape": list(keypoint_shape), "end2end": nms_free, "reg_max": 4}
    design |= {"backbone": layers, "head": [[[2, 3, 4], 1, *_HEADS[task]]]}
    path = FOLDER / "small.yaml"
    path.write_text(yaml.safe_dump(design))
    torch.manual_seed(0)
    model = YOLO(path, task)
    if channels != 3:
        model.model = type(model.model)(design, channels, verbose=False)
    model.overrides |= {"imgsz": 160, "verbose": False} | ({"nms": False} if nms_free else {})
    with torch.no_grad():
        for name, branches in model.model.model[-1].named_children():
            for branch in branches if name.endswith(("cv2", "cv3", "cv4")) else ():
                branch[-1].weight *= 3
                branch[-1].bias.fill_(-2.5 * name.endswith("cv3"))
    return calibrated(model, channels)


def pair(cuda_graph, *design, **more):
    model = small(*design, **more)
    return model, accelerate(model, cuda_graph=cuda_graph)


def assert_same(found, expected, least=1, pixels=0.05):
    """Lists of `Results`. The expected ones have at least `least` detections.

    A few resized pixels differ from OpenCV's by one level, which moves the boxes a little and may swap near-ties.
    """
    assert len(found) == len(expected)
    assert sum(map(len, expected)) >= least
    for ours, theirs in zip(found, expected, strict=True):
        assert isinstance(ours, type(theirs))
        assert (ours.path, ours.names, ours.orig_shape) == (theirs.path, theirs.names, theirs.orig_shape)
        np.testing.assert_array_equal(ours.orig_img, theirs.orig_img)
        assert list(ours.speed) == list(theirs.speed)
        assert len(ours) == len(theirs)
        ours = _in_order_of(theirs, ours) if len(ours) else ours
        for name in ("boxes", "keypoints", "obb", "masks"):
            part, wanted = getattr(ours, name), getattr(theirs, name)
            assert type(part) is type(wanted)
            if wanted is not None:
                _assert_same_part(name, part.data, wanted.data, pixels)


def _in_order_of(expected, found):
    rows, wanted = (result.boxes if result.obb is None else result.obb for result in (found, expected))
    torch.testing.assert_close(rows.conf, wanted.conf, rtol=0, atol=2e-3)
    distances = (wanted.data[:, None] - rows.data).abs().sum(2) + 10 * (wanted.conf[:, None] - rows.conf).abs()
    return found[linear_sum_assignment(distances.cpu())[1].tolist()]


def _assert_same_part(name, found, expected, pixels):
    assert (found.shape, found.dtype, found.device) == (expected.shape, expected.dtype, expected.device)
    if name == "masks":
        assert (found != expected).sum() <= 1e-3 * expected.sum() + 2
    else:
        torch.testing.assert_close(found, expected, rtol=0, atol=pixels)
