"""Whole detectors against PyTorch. `tests/test_relay.py` runs this under TVM 0.19, and lends it PyTorch."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from tvm import relay

import tvm_vision as tv
from tests.relay.graphs import called, replaced, runner
from tvm_vision.selfcheck.compare import assert_same

sys.path.append(os.environ["TORCH_FOLDER"])
sys.modules["triton"] = None  # Its LLVM would clash with TVM's.
torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")


class Detections(torch.nn.Module):
    """A trace cannot return a list of dicts."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        (found,) = self.model(images)
        return found["boxes"], found["scores"], found["labels"]


def small_faster_rcnn():
    detection = torchvision.models.detection
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 32, 8, stride=8)
    backbone.out_channels = 32
    model = detection.FasterRCNN(
        backbone,
        min_size=96,
        max_size=128,
        rpn_anchor_generator=detection.rpn.AnchorGenerator([(16, 32)], [(0.5, 1.0, 2.0)]),
        rpn_pre_nms_top_n_test=200,
        rpn_post_nms_top_n_test=150,
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 3, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(32 * 3 * 3, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 4),
        box_detections_per_img=20,
    )
    for parameter in model.rpn.parameters():  # Scores would otherwise differ only in their last digits.
        torch.nn.init.normal_(parameter, std=0.05)
    return Detections(model).eval().requires_grad_(False)


@pytest.mark.filterwarnings("ignore")
def test_torchvisions_faster_rcnn_through_the_pytorch_front_end():
    """Its RoIAlign and both of its NMS calls have dynamic shapes, and the NMS calls are inside conditionals."""
    model = small_faster_rcnn()
    traced_image, image = torch.rand(2, 1, 3, 96, 128)
    traced = torch.jit.trace(model, traced_image, check_trace=False)
    module, parameters = relay.frontend.from_pytorch(traced, [("image", image.shape)])
    module["main"] = relay.build_module.bind_params_by_name(module["main"], parameters)
    assert {"topk", "vision.non_max_suppression", "vision.roi_align"} <= called(module)

    expected = tuple(result.numpy() for result in model(image))
    assert len(expected[0]) == 20
    assert_same(runner(replaced(module), "vm")(image.numpy()), expected, 1e-4)


def test_the_examples_detections():
    """`test_relay.py` has run the example. This computes the same network with PyTorch and the NumPy reference."""
    example = runpy.run_path(Path(__file__).parents[2] / "examples/relay/faster_rcnn.py")
    rng = np.random.default_rng(0)
    weights = {name: torch.from_numpy(values) for name, values in example["random_weights"](rng).items()}
    features = torch.from_numpy(rng.standard_normal((1, 3, 600, 1000), "float32"))
    for name in example["BACKBONE"]:
        features = torch.conv2d(features, weights[name], stride=2, padding=1).relu()

    rpn = torch.conv2d(features, weights["rpn"], padding=1).relu()
    heads = torch.conv2d(rpn, weights["rpn_scores"]).sigmoid().numpy(), torch.conv2d(rpn, weights["rpn_deltas"]).numpy()
    rois = tv.reference.proposal(*heads, np.float32([[600, 1000, 1]]), scales=(8, 16, 32))[0]
    pooled = torchvision.ops.roi_align(features, torch.from_numpy(rois), 7, 1 / 16, 2)
    hidden = (pooled.flatten(1) @ weights["hidden"].T).relu()
    logits, deltas = ((hidden @ weights[name].T).numpy() for name in ("class_scores", "class_deltas"))
    expected = tv.reference.rcnn_detect(logits, deltas, rois[None, :, 1:], (1000, 600))

    assert expected.count > 0
    example["check_agreement"](np.load("detections.npz"), expected._asdict())
