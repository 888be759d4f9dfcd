"""`accelerate` against the stock models. With a GPU, the tests run there, and in CUDA graphs too."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torchvision.models import detection

from tests.backends import HAS_GPU
from tests.torchvision_models import (
    DEVICE,
    FAMILIES,
    Pyramid,
    assert_same,
    build,
    compare,
    full_precision,  # noqa: F401
    in_both_modes,
    random_images,
)
from tvm_vision.pytorch import accelerate


@pytest.mark.parametrize("family", FAMILIES)
@in_both_modes
def test_the_stock_results_with_any_sizes_and_limits(family, cuda_graph):
    model, images = build(family), random_images((64, 96), (150, 111), (40, 70))
    fast, heads = accelerate(model, cuda_graph=cuda_graph), getattr(model, "roi_heads", model)
    assert min(compare(fast, model, images)) > 5
    assert min(compare(fast, model, torch.stack(random_images((70, 70), (70, 70))))) > 5
    heads.nms_thresh, heads.score_thresh, heads.detections_per_img = 0.3, 0.3, 10**6
    assert max(compare(fast, model, images)) > 5
    heads.score_thresh = 1.0
    assert compare(fast, model, images) == [0, 0, 0]


@in_both_modes
def test_few_proposals_and_none(cuda_graph):
    model, images = build("mask"), random_images((64, 96), (80, 64))
    fast = accelerate(model, cuda_graph=cuda_graph)
    model.roi_heads.nms_thresh, model.roi_heads.detections_per_img = 1.0, 200
    model.rpn.score_thresh, model.rpn.min_size = 0.7, 10
    assert 0 < min(compare(fast, model, images)) < 100
    model.rpn.score_thresh = 1.1
    assert compare(fast, model, images) == [0, 0]


@pytest.mark.parametrize("family", ["faster", "mask", "keypoint", "fcos", "ssd"] if HAS_GPU else ["faster"])
@in_both_modes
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


@in_both_modes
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


def test_levels_are_those_of_the_first_call_also_in_a_copy():
    """The second image is so low that its own feature maps would suggest other scales."""
    model = build("mask")
    model.transform.size_divisible = 64
    stock, fast = copy.deepcopy(model), accelerate(model)
    square, low = random_images((64, 64), (12, 192))
    compare(fast, stock, [square])
    for same in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert min(compare(same, stock, [low])) > 5
    compare(accelerate(model), model, [low])
    assert model.roi_heads.box_roi_pool.scales != stock.roi_heads.box_roi_pool.scales


@in_both_modes
def test_nothing_keeps_a_dropped_model_or_a_replaced_layer(cuda_graph):
    model, images = build("mask"), random_images((64, 96))
    fast = accelerate(model, cuda_graph=cuda_graph)
    fast(images)
    replaced = weakref.ref(model.backbone)
    model.backbone = copy.deepcopy(model.backbone)
    fast(images)
    assert replaced() is None
    parts = [weakref.ref(part) for part in model.modules()]
    del model, fast
    assert not any(part() for part in parts)


class OwnProposals(detection.rpn.RegionProposalNetwork):
    def filter_proposals(self, *arguments):
        return super().filter_proposals(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.roi_heads.train(), "model.roi_heads: is in training mode"),
        (lambda model: setattr(model, "transform", nn.Identity()), "transform: expected torchvision's Gen.*Identity"),
        (lambda model: setattr(model.rpn, "__class__", OwnProposals), "model.rpn: .* own `filter_proposals`"),
        (lambda model: setattr(model.roi_heads, "postprocess_detections", print), "own `postprocess_detections`"),
        (lambda model: model.roi_heads.box_roi_pool.register_forward_hook(print), "box_roi_pool: has a forward hook"),
        (lambda model: setattr(model.rpn.box_coder, "bbox_xform_clip", 3), "box_coder: expected a bbox_xform_clip"),
        (lambda model: setattr(model.rpn, "nms_thresh", -1), "model.rpn.nms_thresh: expected a number of at least 0"),
        (lambda model: setattr(model.roi_heads, "detections_per_img", "5"), "detections_per_img: expected a number"),
    ],
)
def test_a_step_that_we_cannot_reproduce_is_refused(change, message):
    model = build("faster")
    fast = accelerate(model)
    change(model)
    for call in (lambda: accelerate(model), lambda: fast(random_images((64, 64)))):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_patched_class_is_refused(monkeypatch):
    fast = accelerate(build("faster"))
    monkeypatch.setattr(detection.roi_heads.RoIHeads, "postprocess_detections", lambda *_: None)
    with pytest.raises(TypeError, match="own `postprocess_detections`"):
        fast(random_images((64, 64)))


def test_wrong_inputs_are_named():
    with pytest.raises(TypeError, match=r"model: expected torchvision's GeneralizedRCNN or .*, got Pyramid"):
        accelerate(Pyramid())
    fast, image = accelerate(build("ssd"), cuda_graph=True), torch.rand(3, 8, 8)
    for images, message in [
        ([], "images: expected a list"),
        ([image, image.numpy()], r"images\[1\]: expected a tensor"),
        ([image, image.byte()], "images: expected tensors of floats, got torch.uint8"),
        (image, r"images\[0\]: expected shape"),
        ([image.clone().requires_grad_()], r"images\[0\]: requires a gradient"),
        ([image], "expected tensors on a CUDA device"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fast(images)
