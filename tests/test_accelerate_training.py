"""Training through `accelerate`, against the stock models. With a GPU, the tests run there."""

import copy
import functools
import math
import multiprocessing
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import ops, tv_tensors
from torchvision.models import detection
from torchvision.models.detection import _utils, anchor_utils, faster_rcnn, transform

from tests.backends import needs_gpu
from tests.examples import example
from tests.torchvision_models import (
    CHANNELS,
    CLASSES,
    DEVICE,
    build,
    compare,
    full_precision,  # noqa: F401
    in_both_modes,
    random_images,
    randomize,
)
from tvm_vision.pytorch import accelerate
from tvm_vision.pytorch.torchvision_models import sampled_cells

TRAINED = ["faster", "mask", "keypoint", "retinanet"]
SHAPES = (64, 96), (150, 111), (40, 70)
EVERYTHING = 10**6


def trainable(family, sample=EVERYTHING):
    """By default, its samplers take every box."""
    model = build(family).train()
    if family == "retinanet":
        for head in (model.head.classification_head, model.head.regression_head):
            head.conv = head.conv[:1]
        return model
    model.rpn._pre_nms_top_n["training"] = 40
    model.rpn._post_nms_top_n["training"] = 50
    for part in (model.rpn, model.roi_heads):
        part.fg_bg_sampler = _utils.BalancedPositiveNegativeSampler(sample, 0.5)
    return model


def random_target(image, count, generator):
    height, width = image.shape[1:]
    size = torch.tensor([width, height])
    sides = (0.15 + 0.5 * torch.rand(count, 2, generator=generator)) * size
    corners = torch.rand(count, 2, generator=generator) * (size - sides)
    points = corners[:, None] + sides[:, None] * (1.4 * torch.rand(count, 3, 2, generator=generator) - 0.2)
    points[:, 0] = corners + sides
    target = {
        "boxes": torch.cat([corners, corners + sides], 1),
        "labels": torch.randint(1, CLASSES, (count,), generator=generator),
        "masks": torch.randint(2, (count, height, width), generator=generator, dtype=torch.uint8),
        "keypoints": torch.cat([points, torch.randint(3, (count, 3, 1), generator=generator)], 2),
    }
    return {name: value.to(DEVICE) for name, value in target.items()}


def batch(*counts, seed=0):
    images = random_images(*SHAPES[: len(counts)], seed=seed)
    generator = torch.Generator().manual_seed(seed)
    return images, [random_target(image, count, generator) for image, count in zip(images, counts, strict=True)]


def step(model, images, targets, autocast=None):
    """The losses and the gradients. Each loss has a weight of its own, so that none can stand in for another."""
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        losses = model(images, targets)
    sum(loss * weight for weight, loss in enumerate(losses.values(), 1)).backward()
    return losses, {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_gradients(found, expected, tolerance=1e-3):
    assert [name for name in found if found[name] is None] == [name for name in expected if expected[name] is None]
    for name, gradient in expected.items():
        if gradient is not None:
            assert (found[name] - gradient).norm() <= tolerance * gradient.norm() + 1e-6, name


def compare_step(model, images, targets):
    stock = copy.deepcopy(model)
    given = copy.deepcopy(targets)
    losses, gradients = step(accelerate(model), images, targets)
    torch.testing.assert_close(targets, given, rtol=0, atol=0)
    stock_losses, stock_gradients = step(stock, images, targets)
    assert list(losses) == list(stock_losses)
    torch.testing.assert_close(losses, stock_losses, rtol=1e-4, atol=1e-6)
    assert_same_gradients(gradients, stock_gradients)
    torch.testing.assert_close(dict(model.named_buffers()), dict(stock.named_buffers()), rtol=1e-4, atol=1e-5)
    return losses


@pytest.mark.parametrize("family", TRAINED)
@pytest.mark.parametrize("counts", [(3, 0, 7), (0, 0)], ids=["mixed", "no targets"])
def test_the_stock_losses_and_gradients(family, counts):
    losses = compare_step(trainable(family), *batch(*counts))
    assert all(losses.values()) == any(counts)


@pytest.mark.parametrize("family", ["mask", "retinanet"])
def test_a_thousand_targets(family):
    model = trainable(family)
    if family == "mask":
        model.roi_heads.mask_roi_pool.output_size = 3, 3
    compare_step(model, *batch(1000, 2))


def test_a_sample_that_the_proposals_do_not_fill_is_padded():
    model = trainable("mask")
    model.roi_heads.fg_bg_sampler.batch_size_per_image = model.rpn._post_nms_top_n["training"] = 150
    model.rpn.nms_thresh = 0.2
    rows = []
    model.roi_heads.box_head.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    compare_step(model, *batch(3, 0, 5))
    assert rows[0] > 2 * rows[1]


class Centered(nn.Module):
    def forward(self, rows):
        return rows - rows.mean(0)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(16), Centered()], ids=["batch norm", "unknown"])
def test_a_head_that_may_mix_boxes_sees_no_padding(layer):
    model = trainable("faster")
    model.roi_heads.fg_bg_sampler.batch_size_per_image = model.rpn._post_nms_top_n["training"] = 150
    model.rpn.nms_thresh = 0.2
    model.roi_heads.box_head = nn.Sequential(model.roi_heads.box_head, layer.to(DEVICE))
    compare_step(model, *batch(3, 5))


@pytest.mark.parametrize("loss", ["smooth_l1", "giou", "ciou"])
def test_retinanets_other_box_losses(loss):
    model = trainable("retinanet")
    model.head.regression_head._loss_type = loss
    model.head.regression_head.box_coder.weights = 2.0, 3.0, 0.4, 0.2
    compare_step(model, *batch(3, 0, 7))


class Mirroring(transform.GeneralizedRCNNTransform):
    def resize(self, image, target=None):
        return super().resize(image, target | {"masks": target["masks"].flip(2)})


class ShiftedAnchors(anchor_utils.AnchorGenerator):
    def grid_anchors(self, *arguments):
        return [level + 2 for level in super().grid_anchors(*arguments)]


def unusual_matchers(model):
    model.roi_heads.proposal_matcher = _utils.Matcher(0.6, 0.2, allow_low_quality_matches=True)
    model.rpn.proposal_matcher = _utils.Matcher(0.4, 0.4)


@pytest.mark.parametrize(
    "change",
    [
        unusual_matchers,
        lambda model: model.rpn.eval(),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: model.backbone.requires_grad_(False),
        lambda model: setattr(model.transform, "min_size", (48, 56, 64, 72)),
        lambda model: setattr(model.transform, "fixed_size", (80, 48)),
        lambda model: setattr(model.transform, "_skip_resize", True),
        lambda model: setattr(model.transform, "__class__", Mirroring),
        lambda model: setattr(model.rpn.anchor_generator, "__class__", ShiftedAnchors),
    ],
)
def test_training_follows_the_models_settings(change):
    model = trainable("mask")
    change(model)
    compare_step(model, *batch(3, 5))


@pytest.mark.parametrize("names", [["1"], ["0", "2"]], ids=["one level", "a skipped level"])
def test_poolers_with_other_levels(names):
    model = trainable("faster")
    model.roi_heads.box_roi_pool.featmap_names = names
    compare_step(model, *batch(3, 5))


def test_targets_as_data_sets_give_them():
    images, (first, second, empty) = batch(4, 3, 0)
    first["boxes"] = tv_tensors.BoundingBoxes(first["boxes"], format="XYXY", canvas_size=SHAPES[0])
    first["masks"] = tv_tensors.Mask(first["masks"].bool())
    first["labels"][:2] = torch.tensor([0, -1])  # Background, and ignored.
    second["boxes"] = second["boxes"].long()
    empty["labels"] = torch.zeros(4, dtype=torch.int64, device=DEVICE)
    model = trainable("mask")
    compare_step(model, tuple(map(tv_tensors.Image, images)), (first, second, empty))
    second["masks"] = second["masks"][:, :100]
    compare_step(model, images, (first, second, empty))


def test_images_get_their_gradient_also_after_inference_mode():
    model = trainable("retinanet")
    fast = accelerate(model)
    images, targets = batch(3)
    with torch.inference_mode():
        fast(images, targets)
    images[0].requires_grad_()
    found, expected = (torch.autograd.grad(sum(own(images, targets).values()), images) for own in (fast, model))
    assert_same_gradients({"image": found[0]}, {"image": expected[0]})


@pytest.mark.parametrize("family", ["mask", "retinanet"])
def test_under_autocast(family):
    """The stock model rounds its proposals too, so each is compared with float32, where ours may not be much worse."""
    model = trainable(family)
    images, targets = batch(6, 0, 7)
    exact_losses, exact = step(copy.deepcopy(model), images, targets)
    stock = step(copy.deepcopy(model), images, targets, torch.float16)[1]
    losses, gradients = step(accelerate(model), images, targets, torch.float16)
    torch.testing.assert_close(losses, exact_losses, rtol=0.03, atol=0)
    for name, gradient in exact.items():
        assert (gradients[name] - gradient).norm() <= 2 * (stock[name] - gradient).norm() + 0.1 * gradient.norm(), name


@pytest.mark.parametrize(
    ("change", "uses_patches"),
    [
        (lambda head: None, True),
        (lambda head: setattr(head.conv[0][0], "padding_mode", "replicate"), False),
        (lambda head: head.conv[0].__setitem__(1, nn.Tanh()), False),
        (lambda head: setattr(head.conv[0][1], "forward", torch.tanh), False),
        (lambda head: head.conv.append(copy.deepcopy(head.conv[0])), False),
        (lambda head: head.cls_logits.register_forward_hook(lambda _, __, logits: logits * 2), False),
    ],
)
def test_only_the_default_rpn_head_learns_from_patches(change, uses_patches, monkeypatch):
    """The other tests compare the backward pass over whole maps with the stock model's. Here the sample is small."""
    model = trainable("faster", sample=40)
    change(model.rpn.head)
    inputs = batch(3, 0, 7)
    with mock.patch.object(sampled_cells, "_on_patches", wraps=sampled_cells._on_patches) as on_patches:
        losses, gradients = step(accelerate(model), *inputs)
    assert on_patches.called == uses_patches
    monkeypatch.setattr(sampled_cells, "_is_default", lambda _: False)
    expected_losses, expected = step(accelerate(model), *inputs)
    torch.testing.assert_close(losses, expected_losses, rtol=1e-5, atol=0)
    assert_same_gradients(gradients, expected)


def test_patches_under_autocast():
    model = trainable("faster", sample=40)
    inputs = batch(3, 0, 7)
    exact = step(accelerate(copy.deepcopy(model)), *inputs)[1]
    gradients = step(accelerate(model), *inputs, torch.float16)[1]
    of_rpn = [{name: value for name, value in own.items() if name.startswith("rpn.")} for own in (gradients, exact)]
    assert_same_gradients(*of_rpn, tolerance=0.05)


def test_sampling_follows_the_seed_and_has_the_stock_mean():
    model = trainable("faster", sample=16)
    fast = accelerate(model)
    images, targets = batch(9)

    @torch.no_grad()
    def losses(model, seed):
        torch.manual_seed(seed)
        return torch.stack(list(model(images, targets).values()))

    ours, stock = (torch.stack([losses(own, seed) for seed in range(24)]) for own in (fast, model))
    assert torch.equal(losses(fast, 3), ours[3])
    assert len(ours.unique(dim=0)) == 24
    assert ((ours.mean(0) - stock.mean(0)).abs() < 4 * ((ours.var(0) + stock.var(0)) / 24).sqrt()).all()


def with_entry(value, index, entry):
    return value.index_put(tuple(torch.tensor(index, device=DEVICE)), value.new_tensor(entry))


@pytest.mark.parametrize("family", ["mask", "retinanet"])
def test_bad_targets_are_named_and_leave_the_model_usable(family):
    model = trainable(family)
    fast = accelerate(model)
    images, (first, second) = batch(2, 3)
    boxes, labels = second["boxes"], second["labels"]
    bad_box = r"targets\[1\]\['boxes'\]\[2\]: expected a finite box with positive height and width"
    for change, message in [
        ({"boxes": with_entry(boxes, (2, 2), boxes[2, 0].item())}, bad_box),
        ({"boxes": with_entry(boxes, (2, 3), -1)}, bad_box),
        ({"boxes": with_entry(boxes, (2, 0), math.nan)}, bad_box),
        ({"boxes": with_entry(boxes, (2, 3), math.inf)}, bad_box),
        ({"boxes": boxes[0]}, r"\['boxes'\]: expected shape \[N, 4\], got \[4\]"),
        ({"boxes": boxes.tolist()}, r"\['boxes'\]: expected a tensor, got list"),
        ({"boxes": boxes.to("meta")}, r"\['boxes'\]: expected a tensor on .*, got meta"),
        ({"labels": labels[:2]}, r"\['labels'\]: expected one for each of the 3 boxes, got 2"),
        ({"labels": labels.float()}, r"\['labels'\]: expected integers"),
        ({"labels": with_entry(labels, (1,), 4)}, r"targets\[1\]\['labels'\]: expected classes from 0 to 3, got 4"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fast(images, [first, second | change])
    for targets, message in [
        (None, "targets: expected a list of dicts in training mode, got NoneType"),
        ([first], "targets: expected one for each of the 2 images, got 1"),
        ([first, boxes], r"targets\[1\]: expected a dict"),
        ([first, {"boxes": boxes}], r"targets\[1\]: expected the key 'labels'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fast(images, targets)
    for own in (fast, model):
        with pytest.raises(AssertionError, match="positive height and width"):
            own(images, [first, second | {"boxes": boxes.flip(1) * 0}])
    assert all(loss.isfinite() for loss in fast(images, [first, second]).values())


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("faster", lambda model: model.roi_heads.eval(), "model.roi_heads: is in evaluation mode"),
        ("faster", lambda model: setattr(model.rpn, "compute_loss", print), "model.rpn: .* own `compute_loss`"),
        ("faster", lambda model: setattr(model.roi_heads, "subsample", print), "own `subsample`"),
        ("faster", lambda model: setattr(model.rpn, "box_similarity", ops.distance_box_iou), "box_similarity"),
        ("faster", lambda model: setattr(model.rpn, "fg_bg_sampler", print), "fg_bg_sampler: expected torchvision's"),
        ("faster", lambda model: setattr(model.rpn.fg_bg_sampler, "positive_fraction", 2), "from 0 to 1, got 2"),
        ("retinanet", lambda model: setattr(model, "proposal_matcher", _utils.SSDMatcher(0.5)), "got SSDMatcher"),
        ("retinanet", lambda model: setattr(model.head.regression_head, "compute_loss", print), "regression_head"),
    ],
)
def test_a_training_step_that_we_cannot_reproduce_is_refused(family, change, message):
    model = trainable(family)
    fast = accelerate(model)
    change(model)
    for call in (lambda: accelerate(model), lambda: fast(*batch(2))):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    accelerate(model.eval())


@pytest.mark.parametrize(
    ("family", "module", "name"),
    [
        ("faster", "roi_heads", "fastrcnn_loss"),
        ("mask", "roi_heads", "maskrcnn_loss"),
        ("retinanet", "retinanet", "sigmoid_focal_loss"),
    ],
)
def test_a_patched_loss_is_refused(family, module, name, monkeypatch):
    fast = accelerate(trainable(family))
    module = getattr(detection, module)
    monkeypatch.setattr(module, name, functools.partial(getattr(module, name)))
    with pytest.raises(TypeError, match=f"{name}: has been replaced"):
        fast(*batch(2))


@pytest.mark.parametrize(("family", "name"), [("fcos", "FCOS"), ("ssd", "SSD"), ("ssdlite", "SSD")])
def test_the_other_families_are_refused_by_name(family, name):
    fast = accelerate(build(family)).train()
    with pytest.raises(ValueError, match=f"{name} is accelerated only for inference"):
        fast(*batch(2))


@in_both_modes
def test_switching_between_training_and_evaluation(cuda_graph):
    model = trainable("mask", sample=16)
    fast = accelerate(model, cuda_graph=cuda_graph)
    optimizer = torch.optim.SGD(fast.parameters(), 1e-3)
    images, targets = batch(3, 5)
    totals = []
    for _ in range(2):
        assert fast.train() is fast
        assert (fast.training, model.rpn.training) == (True, True)
        totals.append(sum(step(fast, images, targets)[0].values()))
        optimizer.step()
        model.eval()
        assert not fast.training
        assert min(compare(fast, model, images)) > 0
    assert totals[1] < totals[0]


def test_checkpoints_load_into_the_stock_model_and_back(tmp_path):
    model = trainable("mask")
    model.register_buffer("epoch", torch.tensor(3))
    fast = accelerate(randomize(copy.deepcopy(model)))
    original = copy.deepcopy(model.state_dict())
    assert list(dict(fast.named_parameters())) == list(dict(model.named_parameters()))
    torch.save(fast.state_dict(), tmp_path / "fast.pt")
    model.load_state_dict(torch.load(tmp_path / "fast.pt"))
    torch.testing.assert_close(model.state_dict(), fast.state_dict(), rtol=0, atol=0)
    for outer, prefix in [(fast, ""), (fast, "model."), (nn.Sequential(fast), "0."), (nn.Sequential(fast), "0.model.")]:
        randomize(fast).epoch.zero_()
        outer.load_state_dict({prefix + name: value for name, value in original.items()})
        torch.testing.assert_close(fast.model.state_dict(), original, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r'Missing key.*"epoch"'):
        fast.load_state_dict({name: value for name, value in original.items() if name != "epoch"})


@pytest.mark.parametrize("family", ["faster", "retinanet"])
def test_losses_can_be_used_alone_and_changed_in_place(family):
    model = trainable(family)
    inputs = batch(3, 5)
    gradients = []
    for own in (accelerate(model), model):
        model.zero_grad()
        *_, loss = own(*inputs).values()
        loss *= 3
        for _ in range(2):
            loss.backward(retain_graph=True)
        gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert_same_gradients(*gradients)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(sum(accelerate(model)(*inputs).values()), [*model.parameters()], create_graph=True)


def test_a_layer_can_be_replaced_through_the_accelerated_module():
    model = trainable("faster")
    fast = accelerate(model)
    fast.roi_heads.box_head = faster_rcnn.TwoMLPHead(CHANNELS * 49, 16).to(DEVICE)
    step(fast, *batch(2))
    assert model.roi_heads.box_head.fc6.weight.grad.any()


RANK_COUNTS = (3, 5), (0, 0)
"""The second process has no positives, and still has to take part in reducing the mask head's gradients."""


def train_as_rank(rank, folder):
    torch.backends.cudnn.allow_tf32 = False
    store = f"file://{folder}/store"
    distributed.init_process_group("gloo", store, timedelta(minutes=5), world_size=2, rank=rank)
    for family in ("mask", "retinanet"):
        parallel = nn.parallel.DistributedDataParallel(accelerate(trainable(family)))
        for seed in range(2):  # A gradient that never arrived is an error only in the next step.
            _, gradients = step(parallel, *batch(*RANK_COUNTS[rank], seed=seed))
        torch.save(gradients, folder / f"{family}{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_under_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=train_as_rank, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    for family in ("mask", "retinanet"):
        first, second = (step(trainable(family), *batch(*counts, seed=1))[1] for counts in RANK_COUNTS)
        expected = {f"module.{name}": (first[name] + second[name]) / 2 for name in first}
        for rank in range(2):
            assert_same_gradients(torch.load(tmp_path / f"{family}{rank}.pt"), expected)


class Reads(TorchDispatchMode):
    """Lists the operations that synchronize on a GPU, because their result or its shape goes to the host."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        is_index = operation.__name__.startswith(("index.", "index_put"))
        if is_index:
            reads = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        else:
            reads = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operation.tags)
        if reads:
            self.names.append(operation.__name__)
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("family", TRAINED)
def test_no_operation_of_a_step_reads_from_the_device(family):
    model = trainable(family, sample=16)
    inputs = batch(3, 0, 7)
    with Reads() as ours:
        step(accelerate(model), *inputs)
    with Reads() as stock:
        step(model, *inputs)
    assert ours.names == ["_local_scalar_dense.default"] * 3  # The transform draws each image's size on the host.
    assert len(stock.names) > 10


@needs_gpu
@pytest.mark.parametrize("family", TRAINED)
def test_a_step_with_new_sizes_does_not_synchronize_its_stream(family):
    fast = accelerate(trainable(family, sample=16))
    step(fast, *batch(3))
    inputs = batch(2, 0, 7)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses, _ = step(fast, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss > 0 for loss in losses.values())


def test_the_manuals_example():
    exec(example("detectors.md", "Training"), {})
