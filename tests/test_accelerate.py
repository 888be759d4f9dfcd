"""`accelerate` against the stock models, on tiny backbones. With a GPU, the tests run there, and in CUDA graphs too."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, keypoint_rcnn, mask_rcnn, ssdlite

from tests.backends import HAS_GPU, needs_gpu
from tvm_vision.pytorch import accelerate

DEVICE = "cuda" if HAS_GPU else "cpu"
FAMILIES = ["faster", "mask", "keypoint", "retinanet", "fcos", "ssd", "ssdlite"]
CHANNELS, CLASSES = 64, 4


class Pyramid(nn.Module):
    out_channels = CHANNELS

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(3, CHANNELS, 4, 4) for _ in range(5))

    def forward(self, x):
        x = (
            x + torch.arange(x[0].numel(), device=x.device).view(x.shape[1:]).sqrt().mul(50).sin()
        )  # No ties in padding.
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


def build(family):
    """With weights that spread the scores, so that near-ties are rare."""
    torch.manual_seed(0)
    sizes, limits = {"min_size": 64, "max_size": 96}, {"topk_candidates": 30, "detections_per_img": 25}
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
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    for pool in model.modules():
        if hasattr(pool, "canonical_scale"):
            pool.canonical_scale = 40
    return model.to(DEVICE).eval()


def random_images(*shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(3, *shape, generator=generator).to(DEVICE) for shape in shapes]


def assert_same(found, expected):
    """Rows whose scores nearly tie may have changed places."""
    assert [list(fields) for fields in found] == [list(fields) for fields in expected]
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours["scores"], theirs["scores"], rtol=0, atol=1e-4)
        a, b = (torch.column_stack([f["boxes"], f["labels"], 100 * f["scores"]]) for f in (theirs, ours))
        rows = (a[:, None] - b).abs().sum(2).argmin(1) if len(a) else []
        torch.testing.assert_close({name: value[rows] for name, value in ours.items()}, theirs, rtol=1e-4, atol=2e-3)


def compare(fast, model, images):
    found = fast(images)
    with torch.no_grad():
        assert_same(found, model(images))
    return [len(fields["boxes"]) for fields in found]


@pytest.fixture(params=[False, pytest.param(True, marks=needs_gpu)], ids=["eager", "graph"])
def cuda_graph(request):
    """TF32 would magnify the last digits in which pooled features differ."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stock_results_with_any_sizes_and_limits(family, cuda_graph):
    model, images = build(family), random_images((64, 96), (150, 111), (40, 70))
    fast, heads = accelerate(model, cuda_graph=cuda_graph), getattr(model, "roi_heads", model)
    assert min(compare(fast, model, images)) > 5
    assert min(compare(fast, model, torch.stack(random_images((70, 70), (70, 70))))) > 5
    heads.nms_thresh, heads.score_thresh, heads.detections_per_img = 0.3, 0.3, 10**6
    assert max(compare(fast, model, images)) > 5
    heads.score_thresh = 1.0
    assert compare(fast, model, images) == [0, 0, 0]


def test_few_proposals_and_none(cuda_graph):
    model, images = build("mask"), random_images((64, 96), (80, 64))
    fast = accelerate(model, cuda_graph=cuda_graph)
    model.roi_heads.nms_thresh, model.roi_heads.detections_per_img = 1.0, 200
    model.rpn.score_thresh, model.rpn.min_size = 0.7, 10
    assert 0 < min(compare(fast, model, images)) < 100
    model.rpn.score_thresh = 1.1
    assert compare(fast, model, images) == [0, 0]


@pytest.mark.parametrize("family", ["faster", "mask", "keypoint", "fcos", "ssd"] if HAS_GPU else ["faster"])
def test_under_autocast(family, cuda_graph):
    """The stock model decodes in half precision too, so boxes differ a little, and some are not kept."""
    model, images = build(family), random_images((64, 96))
    fast = accelerate(model, cuda_graph=cuda_graph)
    for _ in range(2):
        with torch.no_grad(), torch.autocast(DEVICE, torch.float16):
            (found,), (expected,) = fast(images), model(images)
        is_same = (found["boxes"][:, None] - expected["boxes"]).abs().amax(2) < 0.5
        is_same &= (found["scores"][:, None] - expected["scores"]).abs() < 0.02
        assert is_same.any(1).float().mean() > 0.7
        assert {value.dtype for value in found.values()} == {torch.float32, torch.int64}


def test_the_model_is_shared_and_left_as_it_was(cuda_graph):
    model, images = build("faster"), random_images((64, 96))
    tables, fast = model.rpn.anchor_generator.cell_anchors, accelerate(model, cuda_graph=cuda_graph)
    with torch.inference_mode():
        first = fast(images)
    kept = copy.deepcopy(first)
    assert model.roi_heads.box_roi_pool.scales is None
    assert model.rpn.anchor_generator.cell_anchors is tables
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))

    scorer = model.roi_heads.box_predictor.cls_score
    with torch.no_grad():
        scorer.bias[1] += 1
    compare(fast, model, images)
    scorer.weight = nn.Parameter(-scorer.weight)
    compare(fast, model, images)
    compare(copy.deepcopy(fast), model, random_images((64, 96), seed=1))
    assert_same(first, kept)


@needs_gpu
def test_graphs_are_bounded_and_serve_any_stream(cuda_graph):
    model = build("mask")
    fast = accelerate(model, cuda_graph=cuda_graph, max_graphs=2)
    square, wide, tall = (64, 64), (64, 96), (96, 64)
    for seed, shapes in enumerate([[square], [wide], [tall], [wide, tall], [square], [tall, wide], [(64, 90)]]):
        with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode(seed % 2 == 0):
            compare(fast, model, random_images(*shapes, seed=seed))
        assert not cuda_graph or len(fast._graphs._graphs) == min(seed + 1, 2)


@needs_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_waits_once(family, cuda_graph):
    fast, images = accelerate(build(family), cuda_graph=cuda_graph), random_images((64, 96), (80, 64))
    fast(images)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            fast([image[:, 1:] for image in images])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


class OwnProposals(detection.rpn.RegionProposalNetwork):
    def filter_proposals(self, *arguments):
        return super().filter_proposals(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.train(), "model: is in training mode"),
        (lambda model: model.roi_heads.train(), "model.roi_heads: is in training mode"),
        (lambda model: setattr(model, "transform", nn.Identity()), "transform: expected torchvision's Gen.*Identity"),
        (lambda model: setattr(model.rpn, "__class__", OwnProposals), "model.rpn: .* own `filter_proposals`"),
        (lambda model: setattr(model.roi_heads, "postprocess_detections", print), "own `postprocess_detections`"),
        (lambda model: model.roi_heads.box_roi_pool.register_forward_hook(print), "box_roi_pool: has a forward hook"),
        (lambda model: setattr(model.rpn.box_coder, "bbox_xform_clip", 3), "box_coder: expected a bbox_xform_clip"),
    ],
)
def test_what_we_do_not_know_is_refused(change, message):
    model = build("faster")
    fast = accelerate(model)
    change(model)
    for call in (lambda: accelerate(model), lambda: fast(random_images((64, 64)))):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_wrong_inputs_are_named():
    with pytest.raises(TypeError, match=r"model: expected torchvision's GeneralizedRCNN or .*, got Pyramid"):
        accelerate(Pyramid())
    fast, image = accelerate(build("ssd"), cuda_graph=True), torch.rand(3, 8, 8)
    for images, message in [
        ([], "images: expected a list"),
        ([image, image.byte()], r"images\[1\]: expected a tensor of floats"),
        (image, r"images\[0\]: expected shape"),
        ([image.clone().requires_grad_()], r"images\[0\]: requires a gradient"),
        ([image], "expected tensors on a CUDA device"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fast(images)
