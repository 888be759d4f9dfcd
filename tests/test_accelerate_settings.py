"""`accelerate` on unusual models, and through seeded sequences of image sizes and changed settings."""

import copy
import math
import random

import pytest
import torch
from torch import nn
from torchvision.models.detection import anchor_utils, rpn, transform
from torchvision.ops import MultiScaleRoIAlign

from tests.torchvision_models import (
    CHANNELS,
    DEVICE,
    FAMILIES,
    build,
    compare,
    full_precision,  # noqa: F401
    in_both_modes,
    random_images,
    randomize,
)
from tvm_vision.pytorch import accelerate


def heads_of(model):
    return getattr(model, "roi_heads", model)


def generator_of(model):
    return getattr(model, "rpn", model).anchor_generator


def poolers_of(model):
    return [module for module in model.modules() if isinstance(module, MultiScaleRoIAlign)]


def anchor_tables(model):
    generator = generator_of(model)
    return generator.cell_anchors if hasattr(generator, "cell_anchors") else generator._wh_pairs


def change_thresholds(model, draw):
    heads_of(model).score_thresh = draw.choice([0.0, 0.05, 0.3])
    heads_of(model).nms_thresh = draw.uniform(0.2, 0.8)
    if hasattr(model, "rpn"):
        model.rpn.nms_thresh = draw.uniform(0.4, 0.9)
        model.rpn.min_size = draw.choice([0.001, 2])


def change_limits(model, draw):
    heads_of(model).detections_per_img = draw.choice([3, 20, None, -2])
    if hasattr(model, "rpn"):
        model.rpn._pre_nms_top_n["testing"] = draw.randint(5, 40)
        model.rpn._post_nms_top_n["testing"] = draw.choice([10, 30, None])
    else:
        model.topk_candidates = draw.randint(5, 40)


def change_transform(model, draw):
    model.transform.image_mean[draw.randrange(3)] = draw.random()
    model.transform.min_size = (draw.randint(40, 70),)


def replace_anchors(model, draw):
    tables, level = anchor_tables(model), draw.randrange(2)
    tables[level] = tables[level] * draw.uniform(0.7, 1.4)


def scale_anchors_in_place(model, draw):
    """In a way that leaves no trace in the tensor's version."""
    with torch.inference_mode():
        anchor_tables(model)[0].data.mul_(draw.uniform(0.7, 1.4))


def change_decoding(model, draw):
    heads_of(model).box_coder.weights = tuple(draw.uniform(2, 10) for _ in range(4))
    generator_of(model).clip = draw.random() < 0.5
    generator_of(model).steps = draw.choice([None, [4, 8, 16, 32, 64]])


def change_poolers(model, draw):
    """The stock pooler ignores a canonical scale that is set after its first call."""
    for pooler in poolers_of(model):
        pooler.sampling_ratio = draw.choice([-1, 1, 2])
        pooler.canonical_scale = draw.randint(20, 60)


def replace_poolers(model, draw):
    for name, old in heads_of(model).named_children():
        if isinstance(old, MultiScaleRoIAlign):
            levels = list("01234"[draw.randint(0, 1) : draw.randint(2, 5)])
            new = MultiScaleRoIAlign(levels, old.output_size, 2, canonical_scale=draw.randint(60, 120))
            setattr(model.roi_heads, name, new.eval())


def change_weights(model, draw):
    first, second = model.backbone.levels[:2]
    first.weight.data.mul_(draw.uniform(0.8, 1.2))
    second.weight = nn.Parameter(second.weight.detach().roll(1, 0))


def change_layers(model, draw):
    gain = draw.uniform(0.8, 1.2)
    model.backbone.levels[1].register_forward_hook(lambda _, __, output: output * gain)
    model.backbone.levels[0].stride = draw.choice([(4, 4), (8, 8)])


CHANGES = [
    change_thresholds,
    change_limits,
    change_transform,
    replace_anchors,
    scale_anchors_in_place,
    change_decoding,
    change_poolers,
    replace_poolers,
    change_weights,
    change_layers,
]
SHAPES = [(64, 96), (150, 111), (40, 70), (70, 70), (24, 192), (192, 24)]


@in_both_modes
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shares_calls", [False, True], ids=["alone", "shared"])
def test_a_sequence_of_calls_gives_the_stock_results(family, shares_calls, cuda_graph):
    """A twin gets the same calls and changes. With `shares_calls`, the accelerated model is also called directly."""
    draw = random.Random(f"{family} {shares_calls}")
    model = build(family)
    model.transform.size_divisible = 64
    twin, fast = copy.deepcopy(model), accelerate(model, cuda_graph=cuda_graph, max_graphs=2)

    def call(images):
        with torch.inference_mode(draw.random() < 0.5), torch.no_grad():
            if shares_calls:
                model(images)
            return sum(compare(fast, twin, images))

    detections = 0
    for step, change in enumerate(draw.sample(CHANGES, len(CHANGES))):
        images = random_images(*draw.choices(SHAPES, k=draw.randint(1, 2)), seed=step)
        detections += call(images)
        for each in (model, twin):
            change(each, random.Random(f"{family} {step}"))
        detections += call(images)
    assert detections > 50


class ShiftedAnchors(anchor_utils.AnchorGenerator):
    offset = 0.0

    def grid_anchors(self, grid_sizes, strides):
        return [anchors + self.offset for anchors in super().grid_anchors(grid_sizes, strides)]


@in_both_modes
def test_state_that_is_edited_after_the_model_has_run(cuda_graph):
    model, images = build("faster"), random_images((64, 96))
    model.rpn.anchor_generator.__class__ = ShiftedAnchors
    fast, pooler = accelerate(model, cuda_graph=cuda_graph), model.roi_heads.box_roi_pool
    for edit in (
        lambda: None,
        lambda: setattr(model.rpn.anchor_generator, "offset", 2.5),
        lambda: model.rpn.anchor_generator.cell_anchors[0].mul_(2),
        lambda: setattr(pooler.map_levels, "s0", 20),
        lambda: setattr(pooler.map_levels, "k_min", 3),
        lambda: vars(pooler).update(scales=None, featmap_names=["1", "2"], canonical_scale=30),
    ):
        edit()
        assert min(compare(fast, model, images)) > 5


class CoarsestFirst(nn.Module):
    def forward(self, levels):
        return dict(reversed(levels.items()))


class UnevenRpnHead(nn.Module):
    """Another number of anchors for each cell on each level."""

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(rpn.RPNHead(CHANNELS, anchors) for anchors in (1, 2, 3, 2, 1))

    def forward(self, features):
        outputs = [head([level]) for head, level in zip(self.levels, features, strict=True)]
        return [logits for (logits,), _ in outputs], [deltas for _, (deltas,) in outputs]


class OwnSteps(transform.GeneralizedRCNNTransform):
    def normalize(self, image):
        return image / 128 - 1

    def postprocess(self, results, sizes, original_sizes):
        return [result | {"boxes": result["boxes"] + size[0]} for result, size in zip(results, sizes, strict=True)]


def without_resizing(model):
    model.transform.resize = lambda image, target: (image, target)


def with_a_hook_on_the_transform(model):
    model.transform.register_forward_pre_hook(lambda _, given: ([image.flip(2) for image in given[0]], None))


def with_statistics_in_tensors(model):
    model.transform.image_mean = torch.tensor([0.3], device=DEVICE)


def with_oblong_masks(model):
    model.roi_heads.mask_roi_pool.output_size = (4, 6)


def with_a_skipped_level(model):
    for pooler in poolers_of(model):
        pooler.featmap_names = ["0", "2", "3"]


def with_the_coarsest_level_first(model):
    """The stock pooler then gives zeros, and all scores tie, so only the masks are pooled that way."""
    model.backbone = nn.Sequential(model.backbone, CoarsestFirst())
    model.roi_heads.box_roi_pool.featmap_names = ["1"]


def with_uneven_anchors(model):
    ratios = (1,), (0.5, 2), (0.5, 1, 2), (0.5, 2), (1,)
    model.rpn.anchor_generator = anchor_utils.AnchorGenerator((12, 24, 48, 96, 128), ratios)
    model.rpn.head = randomize(UnevenRpnHead())


def with_batch_statistics_over_boxes(model):
    model.roi_heads.box_head = nn.Sequential(model.roi_heads.box_head, nn.BatchNorm1d(16, track_running_stats=False))
    model.rpn._post_nms_top_n["testing"] = 500


def without_limits(model):
    heads_of(model).detections_per_img = None
    if hasattr(model, "rpn"):
        model.rpn._post_nms_top_n["testing"] = None


def without_top_k(model):
    model.topk_candidates = math.inf
    model.score_thresh = 0.6


@in_both_modes
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mask", without_resizing),
        ("retinanet", with_a_hook_on_the_transform),
        ("ssd", with_statistics_in_tensors),
        ("mask", with_oblong_masks),
        ("mask", with_a_skipped_level),
        ("mask", with_the_coarsest_level_first),
        ("faster", with_uneven_anchors),
        ("faster", with_batch_statistics_over_boxes),
        *((family, without_limits) for family in ("mask", "keypoint", "fcos", "ssd")),
        ("retinanet", without_top_k),
    ],
)
def test_a_model_that_torchvision_runs(family, change, cuda_graph):
    model = build(family)
    change(model)
    model.to(DEVICE).eval()
    assert min(compare(accelerate(model, cuda_graph=cuda_graph), model, random_images((64, 96), (80, 70)))) > 5


@in_both_modes
def test_a_transform_runs_the_steps_that_it_overrides(cuda_graph):
    model = build("mask")
    model.transform.__class__ = OwnSteps
    images = [255 * image for image in random_images((64, 96), (80, 70))]
    assert min(compare(accelerate(model, cuda_graph=cuda_graph), model, images)) > 5


@in_both_modes
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mask", lambda model: setattr(model.roi_heads, "detections_per_img", 0)),
        ("mask", lambda model: model.rpn._post_nms_top_n.update(testing=0)),
        ("mask", lambda model: model.rpn._pre_nms_top_n.update(testing=0)),
        ("retinanet", lambda model: setattr(model, "topk_candidates", 0)),
        ("ssd", lambda model: setattr(model, "topk_candidates", 0)),
    ],
)
def test_a_limit_of_zero(family, change, cuda_graph):
    model = build(family)
    change(model)
    assert compare(accelerate(model, cuda_graph=cuda_graph), model, random_images((64, 96))) == [0]


def test_a_setting_of_the_accelerated_module_is_the_models():
    model = build("retinanet")
    fast = accelerate(model)
    fast.detections_per_img = 3
    assert model.detections_per_img == fast.detections_per_img == 3
    assert len(fast(random_images((64, 96)))[0]["boxes"]) == 3
