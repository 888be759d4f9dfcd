"""RoIAlign and pasted masks. Each variant costs seconds to compile, so types and forms of boxes are tested in pairs."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
import torchvision
from torchvision.models.detection.roi_heads import paste_masks_in_image

import tvm_vision as tv
from tests.backends import map_arrays, to_numpy, to_torch
from tvm_vision.runtime.place import ArrayPlace
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import scores
from tvm_vision.selfcheck.samples.rois import FPN_SCALES, feature_pyramid, indexed_proposals, proposals

NAN, INF = np.nan, np.inf
EDGE_BOXES = np.float32(
    [
        [30, 20, 30, 20],
        [30, 20, 30.5, 90],
        [90, 70, 10, 5],
        [90, 5, 10, 70],
        [-40, -30, 50, 40],
        [120, 60, 400, 300],
        [-4, -4, 164, 100],
        [900, 900, 990, 990],
        [-900, -700, 1100, 800],
    ]
)
"""Empty, thin, inverted both ways and one way, and partly or wholly off an image of 160 x 96."""
UNDEFINED_BOXES = np.float32([[NAN, 0, 9, 9], [0, 0, 9, NAN], [0, 0, INF, 9], [0, -INF, 9, INF], [-3e38, 0, 3e38, NAN]])
FEW_AND_MANY = 1, 17
"""Numbers of channels that take different kernels on a GPU."""


def on_image(index, boxes):
    return np.insert(boxes, 0, index, axis=1)


def channels_last(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def in_place(backend, operator, *arguments):
    """As `backend.check`, but a GPU's tensors get the arrays' strides too."""

    def moved(array):
        tensor = to_torch(array)
        return torch.empty_strided(
            array.shape, [s // array.itemsize for s in array.strides], dtype=tensor.dtype, device="cuda"
        ).copy_(tensor)

    function, expected = getattr(tv, operator), getattr(tv.reference, operator)(*arguments)
    found = to_numpy(function(*map_arrays(moved, arguments))) if backend.name == "gpu" else function(*arguments)
    assert_same(found, expected, {"float16": 1e-3, "bfloat16": 8e-3}.get(expected.dtype.name, 1e-5))
    return found


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("ratio", "channels"), [(-1, 3), (1, 3), (2, 3), (2, 17), (3, 3)])
def test_roi_align_is_torchvisions(either, rng, ratio, aligned, channels):
    features = rng.standard_normal((2, channels, 24, 40), "float32")
    boxes = np.vstack([indexed_proposals(rng, 2, 4, 160, 96), on_image(1, EDGE_BOXES)])
    if aligned and ratio < 0:  # torchvision sizes a table by a negative number of samples.
        boxes = boxes[(boxes[:, 3:] >= boxes[:, 1:3]).all(1)]
    expected = torchvision.ops.roi_align(torch.tensor(features), torch.tensor(boxes), (5, 7), 0.25, ratio, aligned)
    assert_same(either.roi_align(features, boxes, (5, 7), 0.25, ratio, aligned), expected.numpy(), 1e-5)


@pytest.mark.parametrize(("strides", "scale"), [((4, 8, 16, 32), 224), ((4, 8, 16, 32), 56), ((8, 16, 32, 32), 56)])
def test_multiscale_roi_align_is_torchvisions(either, rng, strides, scale):
    features = [rng.standard_normal((2, 2, 96 // s, 160 // s), "float32") for s in strides]
    sides = np.outer([28, 56, 112, 224, 448], [1 - 1e-5, 1, 1 + 1e-5]).reshape(-1, 1)
    boxes = [np.vstack([proposals(rng, 6, 160, 96), EDGE_BOXES]), (sides * [0, 0, 1, 1]).astype("float32")]
    pooler = torchvision.ops.MultiScaleRoIAlign(list("0123"), 3, 2, canonical_scale=scale)
    named = dict(zip("0123", map(torch.tensor, features), strict=True))
    expected = pooler(named, list(map(torch.tensor, boxes)), [(96, 160)] * 2)
    indexed = np.vstack([on_image(i, own) for i, own in enumerate(boxes)])
    found = either.multiscale_roi_align(features, indexed, 3, pooler.scales, 2, canonical_scale=scale)
    assert_same(found, expected.numpy(), 1e-5)


@pytest.mark.parametrize("layout", [np.ascontiguousarray, channels_last])
@pytest.mark.parametrize(
    ("channels", "size", "ratio"),
    [
        *[(131, 7, 2), (33, 14, 2), (65, (1, 2), 0), (17, (19, 1), 0), (18, (2, 35), 0), (17, 2, 9), (17, 8, 1)],
        *[(8, (8, 17), 2), (16, (21, 1), 2), (6, 3, 2)],
        *[(3, (19, 1), 0), (2, (2, 35), 0), (5, 2, 9), (1, 8, 1), (4, (3, 4), 0), (1, 1, 70), (7, (5, 6), 0)],
    ],
)
def test_tiles_and_rounds_in_both_layouts_with_no_copy(on, rng, monkeypatch, layout, channels, size, ratio):
    features = layout(rng.standard_normal((2, channels, 41, 64), "float32"))[..., 1:-2]
    boxes = np.float32([[1, 3.3, 2.1, 20, 11], [0, -2, -3, 64, 43], [1, 55, 38, 4, 1]])
    monkeypatch.setattr(ArrayPlace, "compact", lambda *_: pytest.fail("an argument was copied"))
    in_place(on, "roi_align", features, boxes, size, 1.0, ratio, True)


def test_many_small_boxes_on_a_wide_map_take_little_scratch_memory(once, rng):
    """Terms for all of them, each with the capacity of a box that covers the map, would take 120 MB."""
    features = np.broadcast_to(rng.standard_normal((1, 1, 3, 100_000), "float32"), (1, 17, 3, 100_000))
    boxes = on_image(0, (rng.uniform(0, 99_000, (150, 1)) * [1, 0, 1, 0] + [0, 0, 8, 2]).astype("float32"))
    expected = torchvision.ops.roi_align(torch.tensor(features[:, :1]), torch.tensor(boxes), 2).repeat(1, 17, 1, 1)
    features = features.copy()
    once.roi_align(features, boxes[:1], 2)
    tracemalloc.start()
    found = once.roi_align(features, boxes, 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_same(found, expected.numpy(), 1e-5)
    assert peak < 34 << 20


@pytest.mark.parametrize("channels", FEW_AND_MANY)
@pytest.mark.parametrize("ratio", [0, 2])
def test_boxes_that_torchvision_has_no_answer_for(once, rng, ratio, channels):
    features = feature_pyramid(rng, 2, channels, 160, 96)
    strays = [on_image(index, EDGE_BOXES[4:5]) for index in (-1, 2, 1e9, -INF, NAN)]
    nothing = np.vstack([on_image(0, UNDEFINED_BOXES), *strays])
    assert not once.roi_align(features[0], nothing, 3, 0.25, ratio).any()
    assert not once.multiscale_roi_align(features, nothing, 3, FPN_SCALES, ratio).any()
    huge = np.float32([[1, -n * before, 0, n, 50] for n in (1e4, 1e7, 1e12, 1e38) for before in (0, 1)])
    found = once.check("roi_align", features[0] + 1000, huge, 3, 0.25, ratio, tolerance=1e-5)
    assert found[2].any() == (ratio == 0)
    once.check("multiscale_roi_align", features, huge, 3, FPN_SCALES, ratio, tolerance=1e-5)


@pytest.mark.parametrize("channels", FEW_AND_MANY)
def test_bins_that_rounding_mixes_up_give_the_same_bytes_in_any_order(emulate, rng, channels):
    """So far from the origin, positions are rounded to many cells, and neighboring bins overlap."""
    features, reach = rng.standard_normal((1, channels, 4, 300), "float32"), rng.uniform(1e8, 1e9, (20, 1))
    boxes = (reach * [0, -3, 0, 4, 0] + [0, 0, 0, 350, 4]).astype("float32")
    found = []
    for order in ("forward", "backward"):
        emulate(order)
        found.append(tv.roi_align(features, boxes, (1, 7)))
    assert found[0].any()
    assert_same(*found)


@pytest.mark.parametrize("channels", FEW_AND_MANY)
def test_a_cell_that_is_not_finite_stays_in_the_bins_that_read_it(once, channels):
    features = np.ones((1, channels, 32, 32), "float32")
    features[0, 0, 1, 1], features[0, 0, 0, 0] = INF, NAN
    found = once.roi_align(features, np.float32([[0, 0, 0, 28, 28], [0, 40, 40, 50, 50]]), 7, 1.0, 2)
    assert np.argwhere(~np.isfinite(found)).tolist() == [[0, 0, 0, 0]]


@pytest.mark.parametrize("layout", [np.ascontiguousarray, channels_last])
def test_float16_features_with_a_list_of_float32_boxes(once, rng, layout):
    features = layout(rng.standard_normal((4, 64, 12, 20)).astype("float16"))
    boxes = [proposals(rng, n, 160, 96) for n in (2, 0, 3)]
    assert in_place(once, "roi_align", features, boxes, 3, 1 / 8).shape == (5, 64, 3, 3)
    in_place(once, "roi_align", features[:, :3], boxes, 3, 1 / 8)
    in_place(once, "roi_align", features, boxes, 3, 1 / 8, 2)
    with pytest.raises(ValueError, match="boxes: expected a list for at most 2 images, got 3"):
        once.roi_align(features[:2], boxes, 3)


@pytest.mark.parametrize("layout", [np.ascontiguousarray, channels_last])
def test_bfloat16_features_with_padded_float16_boxes(once, rng, layout):
    """The area of a 400 x 400 box is past float16's range, which would send it to the last level."""
    noise = feature_pyramid(rng, 2, 64, 416, 416)
    features = [layout((x / 20 + level).astype(ml_dtypes.bfloat16)) for level, x in enumerate(noise)]
    boxes = np.float16([[[0, 0, 400, 400], [9, 9, 60, 70]], [[5, 8, 150, 130], [0, 0, 0, 0]]])
    found = in_place(once, "multiscale_roi_align", features, boxes, 2, FPN_SCALES, 2)
    assert found.astype("float32").mean((1, 2, 3)).round().tolist() == [2, 0, 1, 0]
    in_place(once, "multiscale_roi_align", [level[:, :3] for level in features], boxes, 2, FPN_SCALES, 2)


@pytest.mark.parametrize("layout", [np.ascontiguousarray, channels_last])
@pytest.mark.parametrize("channels", FEW_AND_MANY)
def test_float64_features_with_one_images_integer_boxes(once, emulate, rng, layout, channels):
    if once.name.startswith("emulator"):
        emulate("shuffled", "sm_75")  # It has the least shared memory.
    features, boxes = layout(rng.standard_normal((1, channels, 24, 40))), EDGE_BOXES.astype("int64")
    for given, ratio in ((boxes, -1), ([boxes], 2)):
        expected = torchvision.ops.roi_align(torch.tensor(features), [torch.tensor(boxes).double()], 4, 0.3, ratio)
        assert_same(once.roi_align(features, given, 4, 0.3, ratio), expected.numpy(), 1e-13)


def test_empty_input(once):
    features, box = np.ones((1, 3, 4, 5), "float32"), np.float32([[0, 0, 0, 2, 2]])
    assert once.roi_align(features, box[:0], 2).shape == (0, 3, 2, 2)
    assert once.roi_align(features[:, :0], box, 2).shape == (1, 0, 2, 2)
    assert once.roi_align(features[:0], box, 1).tolist() == [[[[0]]] * 3]
    assert once.paste_masks(np.ones((0, 3, 3), "float32"), box[:0, 1:], (5, 4)).shape == (0, 4, 5)


@pytest.mark.parametrize("shape", [(1, 1), (7, 7), (28, 28), (4, 6), (9, 2)])
def test_paste_masks_is_torchvisions(either, rng, shape):
    boxes = np.vstack([proposals(rng, 8, 160, 96), EDGE_BOXES[[0, 1, 4, 5, 6, 8]]])
    masks = scores(rng, len(boxes), 1, *shape)
    expected = paste_masks_in_image(torch.tensor(masks), torch.tensor(boxes), (96, 160))
    assert_same(either.paste_masks(masks[:, 0], boxes, (160, 96)), expected[:, 0].numpy(), 1e-5)


@pytest.mark.parametrize("size", [(161, 97), (1, 1), (3, 40), (700, 9)])
def test_pasting_any_box_gives_the_references_bits(on, rng, size):
    huge = np.float32([[-n, -n, n, n] for n in (1e5, 1e10, 1e30)])
    boxes = np.vstack([UNDEFINED_BOXES, EDGE_BOXES, huge])
    found = on.check("paste_masks", scores(rng, len(boxes), 6, 6) + 1, boxes, size)
    assert not found[[*range(len(UNDEFINED_BOXES)), 7, 8, 12]].any()
    assert (found[-3:] >= 1).all()


def test_pasting_float16_masks_with_a_threshold(once, rng):
    masks, boxes = scores(rng, 7, 9, 9).astype("float16"), proposals(rng, 7, 203, 77)
    assert 0 < once.check("paste_masks", masks, boxes, (203, 77), threshold=0.5).mean() < 0.5


X, BOX = np.ones((1, 2, 4, 4), "float32"), np.float32([[0, 0, 0, 2, 2]])
REFUSED = {
    r"input: expected shape \[B, C, H, W\]": lambda: tv.roi_align(X[0], BOX, 2),
    "input: expected one of float32": lambda: tv.roi_align(X.astype("uint8"), BOX, 2),
    "input: expected at least one cell": lambda: tv.roi_align(X[..., :0], BOX, 2),
    r"boxes: expected shape \[K, 5\]": lambda: tv.roi_align(X, BOX[:, :3], 2),
    r"boxes: expected shape \[1, K, 4\]": lambda: tv.roi_align(X, np.ones((2, 3, 4), "float32"), 2),
    r"boxes\[1\]: expected shape": lambda: tv.roi_align(X, [BOX[:, 1:], BOX], 2),
    "boxes: expected a list of at most 64": lambda: tv.roi_align(X, [BOX[:, 1:]] * 65, 2),
    "output_size: expected an integer from 1": lambda: tv.roi_align(X, BOX, (2, 0)),
    r"output_size: expected \(height, width\)": lambda: tv.roi_align(X, BOX, (2, 2, 2)),
    "the result pooled: expected at most": lambda: tv.roi_align(X, BOX, 2_000_000),
    "sampling_ratio: expected an integer": lambda: tv.roi_align(X, BOX, 2, 1.0, 5000),
    "features: expected a list": lambda: tv.multiscale_roi_align(X, BOX, 2, [1]),
    r"features\[1\]: expected shape \[1, 2,": lambda: tv.multiscale_roi_align([X, X[:, :1]], BOX, 2, [1, 0.5]),
    r"features\[1\]: expected one of float32,": lambda: tv.multiscale_roi_align([X, X.astype("f2")], BOX, 2, [1, 0.5]),
    "scales: expected a list of 2": lambda: tv.multiscale_roi_align([X, X], BOX, 2, [1]),
    "scales: expected positive numbers": lambda: tv.multiscale_roi_align([X, X], BOX, 2, [4, 8]),
    "scales: expected one for each level": lambda: tv.multiscale_roi_align([X, X], BOX, 2, [1 / 4, 1 / 16]),
    "canonical_scale: expected a positive": lambda: tv.multiscale_roi_align([X], BOX, 2, [1], canonical_scale=0),
    r"masks: expected shape \[K, S, S\]": lambda: tv.paste_masks(X, BOX[:, 1:], (9, 9)),
    "masks: expected at least one cell": lambda: tv.paste_masks(X[0, :1, :0, :0], BOX[:, 1:], (9, 9)),
    "threshold: expected a number of at least 0": lambda: tv.paste_masks(X[0, :1], BOX[:, 1:], (9, 9), threshold=-1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()


def test_pasting_refuses_a_gradient():
    with pytest.raises(ValueError, match="masks: requires a gradient"):
        tv.paste_masks(torch.ones(1, 4, 4, requires_grad=True), torch.tensor(BOX[:, 1:]), (9, 9))


def test_a_list_of_boxes_of_any_lengths_is_traced(rng):
    features = torch.tensor(rng.standard_normal((3, 2, 12, 20)).astype("float16"))
    pool = torch.compile(
        lambda boxes: tv.roi_align(features, boxes, 3, 1 / 8), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for counts in ((2, 5, 3), (4, 2, 6)):
        boxes = [torch.tensor(proposals(rng, n, 160, 96)) for n in counts]
        assert torch.equal(pool(boxes), tv.roi_align(features, boxes, 3, 1 / 8))
