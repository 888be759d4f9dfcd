"""RoIAlign's backward pass. Each variant costs seconds to compile, so types, layouts and forms of boxes go together."""

import numpy as np
import pytest
import torch
import torchvision

import tvm_vision as tv
from tests.backends import HAS_GPU, Backend, needs_gpu, to_numpy
from tests.test_rois import EDGE_BOXES, UNDEFINED_BOXES, on_image
from tests.test_torch_compile import DEVICE, tensors
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples.rois import FPN_SCALES, feature_pyramid, indexed_proposals, proposals
from tvm_vision.selfcheck.samples.training import level_sizes

PYRAMID = 2, *level_sizes(160, 96), FPN_SCALES


def gradients(pooled, features):
    weights = torch.linspace(-1, 1, pooled.numel()).mul(999).sin().view(pooled.shape).to(pooled)
    return torch.autograd.grad(pooled, features, weights)


def assert_close(found, expected, tolerance=1e-5):
    assert_same(tuple(map(to_numpy, found)), tuple(map(to_numpy, expected)), tolerance)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 1, 2, 3])
def test_one_level_is_torchvisions(either, rng, ratio, aligned):
    boxes = np.vstack([indexed_proposals(rng, 2, 4, 160, 96), on_image(1, EDGE_BOXES)])
    gradient = rng.standard_normal((len(boxes), 3, 5, 7), "float32")
    arguments = torch.tensor(gradient), torch.tensor(boxes), 0.25, 5, 7, 2, 3, 24, 40, ratio, aligned
    expected = torch.ops.torchvision._roi_align_backward(*arguments).numpy()
    assert_same(either.roi_align_backward(gradient, boxes, 2, [24], [40], [0.25], ratio, aligned), (expected,), 1e-5)


@pytest.mark.parametrize(
    ("count", "channels", "size", "ratio"),
    [(9, 37, (7, 7), 2), (3, 32, (14, 14), 0), (530, 1, (2, 1), 2), (4, 2, (1, 35), 9)],
)
def test_chunks_of_channels_and_of_boxes(on, rng, count, channels, size, ratio):
    boxes = indexed_proposals(rng, 2, count, 160, 96)
    gradient = rng.standard_normal((len(boxes), channels, *size), "float32")
    on.check("roi_align_backward", gradient, boxes, *PYRAMID, ratio, True, canonical_scale=112, tolerance=1e-5)


@pytest.mark.parametrize("ratio", [0, 2])
def test_boxes_that_torchvision_has_no_answer_for(once, ratio):
    strays = [on_image(index, EDGE_BOXES[4:5]) for index in (-1, 2, 1e9, -np.inf, np.nan)]
    nothing = np.vstack([on_image(0, UNDEFINED_BOXES), on_image(0, EDGE_BOXES[[3, 7]]), *strays])
    gradient = np.full((len(nothing), 1, 3, 3), np.nan, "float32")
    assert not any(level.any() for level in once.roi_align_backward(gradient, nothing, *PYRAMID, ratio))
    huge = np.float32([[1, -n * before, 0, n, 50] for n in (1e4, 1e7, 1e12, 1e38) for before in (0, 1)])
    once.check("roi_align_backward", np.full((8, 1, 3, 3), 1000, "float32"), huge, *PYRAMID, ratio, tolerance=1e-5)


def test_the_same_bytes_in_any_order_of_threads(emulate, rng):
    """So far from the origin, positions are rounded to many cells, and neighboring bins overlap."""
    far = rng.uniform(1e8, 1e9, (20, 1)) * [0, -3, 0, 4, 0] + [0, 0, 0, 350, 4]
    boxes = np.vstack([far, indexed_proposals(rng, 1, 40, 300, 4)]).astype("float32")
    gradient = rng.standard_normal((60, 1, 1, 7), "float32")
    found = []
    for order in ("forward", "backward", "shuffled"):
        emulate(order)
        found.append(Backend("emulator").roi_align_backward(gradient, boxes, 1, [4], [300], [1.0])[0].tobytes())
    assert len(set(found)) == 1


@needs_gpu
def test_the_same_bytes_on_every_run(rng):
    arrays = tensors(rng.standard_normal((2000, 64, 7, 7), "float32"), indexed_proposals(rng, 2, 1000, 160, 96))
    first, *others = (tv.roi_align_backward(*arrays, *PYRAMID, 2) for _ in range(5))
    for other in others:
        assert_close(other, first, 0)


@pytest.mark.parametrize("channels", [3, 40])
def test_float64_channels_last_with_a_list_of_boxes(once, rng, channels):
    boxes = [proposals(rng, n, 100, 60) for n in (2, 0, 3)]
    gradient = rng.standard_normal((5, channels, 3, 2))
    once.check("roi_align_backward", gradient, boxes, 4, [7], [13], [1 / 8], layout="NHWC", tolerance=1e-13)


def test_empty_input(once):
    gradient, box = np.ones((1, 3, 2, 2), "float32"), np.float32([[0, 0, 0, 2, 2]])
    for arguments in [(gradient[:0], box[:0], 1), (gradient[:, :0], box, 1), (gradient, box, 0)]:
        once.check("roi_align_backward", *arguments, [4], [5], [1.0])


def test_autograd_gives_torchvisions_gradients(rng):
    features = [torch.tensor(level, requires_grad=True) for level in feature_pyramid(rng, 2, 4, 160, 96)]
    boxes = indexed_proposals(rng, 2, 12, 160, 96)
    pooler = torchvision.ops.MultiScaleRoIAlign(list("0123"), 3, 2, canonical_scale=112)
    theirs = pooler(dict(zip("0123", features, strict=True)), list(torch.tensor(boxes[:, 1:]).chunk(2)), [(96, 160)])
    moved = [level.to(DEVICE) for level in features]
    (boxes,) = tensors(boxes)
    ours = tv.multiscale_roi_align(moved, boxes, 3, FPN_SCALES, 2, canonical_scale=112)
    assert_close(gradients(ours, features), gradients(theirs, features))

    # Only a later level is trained, the boxes come from a network, and the gradient is a broadcast number.
    moved = [level if i == 1 else level.detach() for i, level in enumerate(moved)]
    tv.multiscale_roi_align(moved, boxes.requires_grad_(), 3, FPN_SCALES, 2, canonical_scale=112).sum().backward()
    assert features[1].grad.any()
    assert boxes.grad is None


def test_float64_channels_last_passes_gradcheck(rng):
    features, *boxes = tensors(rng.standard_normal((2, 2, 3, 4)), *(proposals(rng, n, 40, 30) for n in (2, 1)))
    features = features.contiguous(memory_format=torch.channels_last).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: tv.roi_align(x, boxes, 2, 0.1, aligned=True), [features])
    assert gradients(tv.roi_align(features, boxes, 2, 0.1), features)[0].stride() == features.stride()


def test_under_autocast_with_padded_boxes(rng):
    dtype = torch.float16 if HAS_GPU else torch.bfloat16
    layer = torch.nn.Conv2d(3, 20, 1).to(DEVICE)
    images, boxes = tensors(rng.standard_normal((2, 3, 12, 20), "float32"), proposals(rng, 6, 160, 96).reshape(2, 3, 4))
    with torch.autocast(DEVICE, dtype):
        features = layer(images)
        pooled = tv.roi_align(features, boxes, 3, 1 / 8, 2)
    exact = torchvision.ops.roi_align(features.float(), list(boxes), 3, 1 / 8, 2).to(dtype)
    assert_close(gradients(pooled, features), gradients(exact, features), 8e-3)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@torch._inductor.config.patch({"cpp.vec_isa_ok": False})
def test_compiled_with_changing_sizes(rng, backend):
    def pool(features, boxes):
        return tv.multiscale_roi_align(features, boxes, 3, FPN_SCALES, 2, canonical_scale=112)

    compiled = torch.compile(pool, backend=backend, fullgraph=True, dynamic=True)
    for width, height, count in ((160, 96, 9), (200, 130, 14)):
        features, boxes = tensors(feature_pyramid(rng, 2, 4, width, height), indexed_proposals(rng, 2, count, 160, 96))
        features = [level.requires_grad_() for level in features]
        assert_close(gradients(compiled(features, boxes), features), gradients(pool(features, boxes), features), 0)


def test_a_second_derivative_is_refused():
    features = torch.ones(1, 1, 4, 4, requires_grad=True)
    loss = tv.roi_align(features, torch.tensor(BOX), 2).square().sum()
    with pytest.raises(ValueError, match="the gradient of RoIAlign: requires a gradient"):
        torch.autograd.grad(loss, features, create_graph=True)


GRADIENT, BOX = np.ones((1, 2, 2, 2), "float32"), np.float32([[0, 0, 0, 2, 2]])
REFUSED = {
    "gradient: expected a row for each of 0 boxes": (GRADIENT, BOX[:0], 1, [4], [4], [1]),
    "gradient: expected at least one bin": (GRADIENT[..., :0], BOX, 1, [4], [4], [1]),
    "boxes: expected those of 2 images": (GRADIENT, BOX[None, :, 1:], 2, [4], [4], [1]),
    "heights: expected a list of 1 to 8": (GRADIENT, BOX, 1, 4, 4, 1),
    "widths: expected a list of 1 numbers": (GRADIENT, BOX, 1, [4], [4, 2], [1]),
    "widths: expected an integer from 1": (GRADIENT, BOX, 1, [4], [0], [1]),
    "the result gradient0: expected at most": (GRADIENT, BOX, 1, [50000], [50000], [1]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=message):
        tv.roi_align_backward(*REFUSED[message])
