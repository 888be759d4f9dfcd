"""torchvision's detectors on tiny backbones, and comparing their results. With a GPU, they live there."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, keypoint_rcnn, mask_rcnn, ssdlite

from tests.backends import HAS_GPU, needs_gpu

in_both_modes = pytest.mark.parametrize(
    "cuda_graph", [False, pytest.param(True, marks=needs_gpu)], ids=["eager", "graph"]
)
DEVICE = "cuda" if HAS_GPU else "cpu"
FAMILIES = ["faster", "mask", "keypoint", "retinanet", "fcos", "ssd", "ssdlite"]
CHANNELS, CLASSES = 64, 4


class Pyramid(nn.Module):
    out_channels = CHANNELS

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(3, CHANNELS, 4, 4) for _ in range(5))

    def forward(self, x):
        ripples = torch.arange(x[0].numel(), device=x.device).view(x.shape[1:]).sqrt().mul(50).sin()
        x = x + ripples  # Scores in the padding would tie.
        shrunk = (nn.functional.avg_pool2d(x, 1 << i) * (1 << i) for i in range(5))
        return OrderedDict((str(i), level(x)) for i, (level, x) in enumerate(zip(self.levels, shrunk, strict=True)))


def two_stage(family, **options):
    options |= {
        "rpn_anchor_generator": anchor_utils.AnchorGenerator((12, 24, 48, 96, 128), (0.5, 1, 2)),
        "box_head": faster_rcnn.TwoMLPHead(CHANNELS * 49, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, CLASSES),
        "rpn_pre_nms_top_n_test": 40,
        "rpn_post_nms_top_n_test": 50,
        "box_detections_per_img": 12,
    }
    if family == "mask":
        predictor = mask_rcnn.MaskRCNNPredictor(CHANNELS, 8, CLASSES)
        return detection.MaskRCNN(Pyramid(), mask_head=nn.Identity(), mask_predictor=predictor, **options)
    if family == "keypoint":
        predictor = keypoint_rcnn.KeypointRCNNPredictor(CHANNELS, 3)
        return detection.KeypointRCNN(Pyramid(), keypoint_head=nn.Identity(), keypoint_predictor=predictor, **options)
    return detection.FasterRCNN(Pyramid(), **options)


def randomize(module):
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return module


def build(family):
    """With weights that spread the scores, so that near-ties are rare."""
    torch.manual_seed(0)
    sizes = {"min_size": 64, "max_size": 96}
    limits = {"topk_candidates": 30, "detections_per_img": 25}
    if family.startswith("ssd"):
        anchors = anchor_utils.DefaultBoxGenerator([[2]] * 5)
        head = ssdlite.SSDLiteHead([CHANNELS] * 5, [4] * 5, CLASSES, nn.BatchNorm2d) if family == "ssdlite" else None
        backbone = Pyramid()
        backbone.out_channels = [CHANNELS] * 5
        model = detection.ssd.SSD(backbone, anchors, (64, 64), CLASSES, head=head, **limits)
    elif family in ("retinanet", "fcos"):
        model = (detection.FCOS if family == "fcos" else detection.RetinaNet)(Pyramid(), CLASSES, **sizes, **limits)
    else:
        model = two_stage(family, **sizes)
    randomize(model)
    for pool in model.modules():
        if hasattr(pool, "canonical_scale"):
            pool.canonical_scale = 40
    return model.to(DEVICE).eval()


def random_images(*shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(3, *shape, generator=generator).to(DEVICE) for shape in shapes]


def assert_same(found, expected):
    """Rows whose scores nearly tie may have changed places, and a rare keypoint may lie on an equally high peak."""
    assert [list(fields) for fields in found] == [list(fields) for fields in expected]
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours["scores"], theirs["scores"], rtol=0, atol=1e-4)
        a, b = (torch.column_stack([f["boxes"], f["labels"], 100 * f["scores"]]) for f in (theirs, ours))
        rows = (a[:, None] - b).abs().sum(2).argmin(1) if len(a) else []
        ours = {name: value[rows] for name, value in ours.items()}
        if "keypoints" in ours:
            has_moved = (ours["keypoints"] - theirs["keypoints"]).abs().amax(2) > 0.01
            assert has_moved.sum() <= 1 + has_moved.numel() // 100
            ours["keypoints"][has_moved] = theirs["keypoints"][has_moved]
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-3)


def compare(fast, model, images):
    found = fast(images)
    with torch.no_grad():
        assert_same(found, model(images))
    return [len(fields["boxes"]) for fields in found]


@pytest.fixture(autouse=True)
def full_precision():
    """TF32 would magnify the last digits in which pooled features differ."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
