import json

import cv2
import ml_dtypes
import numpy as np
import pytest
import torch
import torchvision

import tvm_vision as tv
from tests.backends import HAS_GPU, Backend
from tvm_vision.selfcheck.samples import clustered_boxes, scores

A, F = [0, 0, 10, 10], [50, 50, 60, 60]
NAN, INF = float("nan"), float("inf")

SMALL_CASES = {
    "a limit of 0": ([A, F], [0.9, 0.8], {"max_output": 0}, []),
    "negative scores": ([A, F], [-2, -1], {}, [1, 0]),
    "a score of -inf": ([A, F], [-INF, 0], {}, [1, 0]),
    "a tie": ([A, [1, 0, 11, 10]], [0.5, 0.5], {}, [0]),
    "a tie of zeros": ([A, [1, 0, 11, 10]], [-0.0, 0.0], {}, [0]),
    "IoU at the threshold": ([A, [0, 0, 10, 5]], [0.9, 0.8], {}, [0, 1]),
    "a score at the threshold": ([A, F], [0.3, 0.7], {"score_threshold": 0.3}, [1]),
    "a threshold of 0": ([A, A, F], [3, 2, 1], {"iou_threshold": 0}, [0, 2]),
    "edges that meet": ([A, [10, 0, 20, 10]], [2, 1], {"iou_threshold": 0}, [0, 1]),
    "a threshold of 1": ([A, A], [2, 1], {"iou_threshold": 1}, [0, 1]),
    "a NaN score": ([A, F, [20, 20, 30, 30]], [0.5, NAN, 0.9], {}, [2, 0]),
    "empty boxes": ([[5, 5, 5, 5], [5, 5, 5, 5], A], [3, 2, 1], {"iou_threshold": 0}, [0, 1, 2]),
    "flipped boxes": ([[10, 10, 0, 0], [10, 10, 0, 0], A], [3, 2, 1], {"iou_threshold": 0}, [0, 1, 2]),
    "NaN and infinite boxes": ([[NAN, 0, 10, 10], [-INF, -INF, INF, INF], A, A], [4, 3, 2, 1], {}, [0, 1, 2]),
    "areas that underflow to one value": ([[0, 0, 44e-24, 44e-24], [26e-24, 0, 70e-24, 44e-24]], [2, 1], {}, [0]),
    "a suppressed box suppresses nothing": ([A, [3, 0, 13, 10], [6, 0, 16, 10]], [3, 2, 1], {}, [0, 2]),
}


def chain(n):
    """Each box is suppressed by the one before it, if that one was kept."""
    return np.float32(A) + 3 * np.arange(n, dtype="float32")[:, None] * np.float32([1, 0, 1, 0])


def falling(n):
    return np.arange(n, 0, -1, dtype="float32")


@pytest.mark.parametrize("name", SMALL_CASES)
def test_small_cases(once, name):
    boxes, values, options, expected = SMALL_CASES[name]
    boxes, values, options = np.float32(boxes), np.float32(values), {"iou_threshold": 0.5, **options}
    assert once.check("nms", boxes, values, **options).tolist() == expected
    found = once.check("multiclass_nms", boxes[None], values[None, :, None], **options)
    assert found.indices[0, : found.count[0]].tolist() == expected


def test_a_huge_limit_sizes_nothing(once):
    boxes, values = np.float32([A, F]), falling(2)
    assert once.nms(boxes, values, 0.5, max_output=2**63 - 1).tolist() == [0, 1]
    assert once.multiclass_nms(boxes[None], values[None, :, None], 0.5, max_per_class=2**63 - 1).count == [2]


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_half_precision_is_computed_in_float32(once, dtype):
    boxes = np.array([[0, 0, 400, 400]] * 2, dtype)
    assert once.nms(boxes, np.array([0.9, 0.8], dtype), 0.5).tolist() == [0]


def test_float64_is_computed_in_float64(once, rng):
    boxes = np.array([A, [0, 0, 10, 5 + 1e-12], F, F])
    assert once.nms(boxes, np.array([4, 3, 1, 1 + 1e-12]), 0.5).tolist() == [0, 3]
    boxes = clustered_boxes(rng, 1500).astype("float64")
    once.check("nms", boxes, rng.random(1500), 0.5)
    once.check("multiclass_nms", boxes[None], rng.random((1, 1500, 2)), 0.5)


def test_iou_is_rounded_exactly(once, rng):
    """With the threshold at a pair's IoU, or one step below, any fused or approximate operation changes the answer."""
    for pair in rng.uniform([0, 0, 60, 60], [40, 40, 100, 100], (150, 2, 4)).astype("float32"):
        (iou,) = tv.reference.box_iou(pair[:1], pair[1:])[0]
        assert len(once.nms(pair, falling(2), iou)) == 2
        assert len(once.nms(pair, falling(2), np.nextafter(iou, np.float32(0)))) == 1


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("iou", [1e-4, 0.003, 0.3, 0.5, 0.7, 0.9999])
def test_pairs_that_barely_overlap_enough_at_every_scale(once, rng, iou, offset):
    """Equal heights and a shift along x leave the least intersection for an IoU, so a careless shortcut shows."""
    width, height = np.tile(10 ** rng.uniform(-24, 19, 150), (2, 2)) * rng.uniform(1, 9, (2, 300))
    left = width * rng.choice([0, -0.5, 1e3, 1e6], 300)
    shift = (width + offset) * (1 - iou) / (1 + iou) * (1 + rng.normal(0, 1, 300) * 10 ** rng.uniform(-8, -1, 300))
    boxes = np.float32([[x, 0 * x, x + width, height] for x in (left, left + shift)]).transpose(2, 0, 1)
    found = once.check("multiclass_nms", boxes, np.ones((300, 2, 1), "float32"), iou, offset=offset, max_output=2)
    assert set(found.count) == {1, 2}


@pytest.mark.parametrize("n", [0, 1, 31, 33, 127, 129, 255, 256, 257, 513, 1025, 4097])
def test_sizes_beside_a_tile(on, rng, n):
    boxes = clustered_boxes(rng, n)
    on.check("nms", boxes, scores(rng, n).round(2), 0.5)
    on.check("multiclass_nms", boxes[None], scores(rng, 1, n, 2).round(2), 0.5, max_output=1000)


@pytest.mark.parametrize("options", [{}, {"max_output": 450}, {"score_threshold": 0.6}], ids=str)
def test_several_chunks(on, rng, options):
    on.check("nms", clustered_boxes(rng, 9000), scores(rng, 9000), 0.4, **options)


def test_a_long_chain(on):
    assert on.nms(chain(4200), falling(4200), 0.5).tolist() == list(range(0, 4200, 2))
    on.check("multiclass_nms", chain(700)[None], falling(700)[None, :, None], 0.5, max_output=400)


def test_no_overlap(once, rng):
    assert len(once.check("nms", chain(8500), scores(rng, 8500), 0.9)) == 8500


def test_many_copies_of_a_box(once):
    n = 70_000 if "emulator" in once.name else 371_000
    assert once.nms(np.tile(np.float32(A), (n, 1)), falling(n), 0.5).tolist() == [0]


def test_many_copies_in_many_classes(once):
    n = 2000 if "emulator" in once.name else 51_150
    found = once.multiclass_nms(np.tile(np.float32(A), (1, n, 1)), np.ones((1, n, 90), "float32"), 0.5)
    assert found.count == [90]
    assert found.classes[0, :90].tolist() == list(range(90))
    assert not found.indices[0, :90].any()


@pytest.mark.parametrize(("box_format", "offset"), [("xywh", 0), ("cxcywh", 1)])
def test_box_formats(once, rng, box_format, offset):
    boxes = rng.uniform([0, 0, -1, -1], [40, 40, 12, 12], (600, 4)).round(1).astype("float32")
    once.check("nms", boxes, scores(rng, 600), 0.1, box_format=box_format, offset=offset)
    once.check("multiclass_nms", boxes[None], scores(rng, 1, 600, 2), 0.1, box_format=box_format, offset=offset)


def test_batched(on, rng):
    labels = rng.choice([-1, 0, 7, 2**40, 2**40 + 2**32], 4500)
    on.check("batched_nms", clustered_boxes(rng, 4500), scores(rng, 4500), labels, 0.5)


@pytest.mark.parametrize("max_output", [None, 700])
def test_labels_that_share_a_bucket_on_the_cpu_do_not_compete(rng, max_output):
    arguments = clustered_boxes(rng, 3000, 1500), scores(rng, 3000), rng.integers(1500, size=3000), 0.5
    np.testing.assert_equal(*(run.batched_nms(*arguments, max_output=max_output) for run in (tv, tv.reference)))


def test_labels_may_be_floats(once, rng):
    once.check("batched_nms", clustered_boxes(rng, 300), scores(rng, 300), scores(rng, 300).round(1), 0.5)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_per_class": 7}, {"max_output": 2000, "score_threshold": 0.5}, {"class_agnostic": True}],
    ids=str,
)
def test_multiclass(on, rng, options):
    boxes, values = np.stack([clustered_boxes(rng, 420, 2) for _ in range(2)]), scores(rng, 2, 420, 18).round(2)
    values[rng.random(values.shape) < 0.05] = NAN
    values[1, :50] = NAN
    on.check("multiclass_nms", boxes, values, 0.5, **options)


@pytest.mark.parametrize(("n", "classes", "threshold"), [(70, 150, None), (420, 3, 0.8), (0, 3, None), (5, 0, None)])
def test_only_the_best_class_of_a_box_competes(on, rng, n, classes, threshold):
    boxes, values = np.stack([clustered_boxes(rng, n, 2) for _ in range(2)]), scores(rng, 2, n, classes).round(2)
    values[rng.random(values.shape) < 0.05] = NAN
    values[1, :40] = NAN
    on.check("multiclass_nms", boxes, values, 0.5, score_threshold=threshold, multi_label=False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_classes_with_about_as_many_candidates_as_a_warp_has_lanes(on, rng, dtype):
    """They overlap and tie, and lie far apart among the boxes."""
    n, counts = 11000, [32, 0, 33, 1, 31, 70, 2]
    boxes, values = chain(40)[rng.integers(40, size=n)].astype(dtype), np.zeros((1, n, len(counts)), dtype)
    for c, count in enumerate(counts):
        values[0, [n - 1, *rng.choice(n - 1, count, replace=False)][:count], c] = rng.integers(1, 5, count)
    on.check("multiclass_nms", boxes[None], values, 0.5, score_threshold=0.5)
    on.check("multiclass_nms", boxes[None], values, 0.5, score_threshold=0.5, max_per_class=3)


@pytest.mark.parametrize(("classes", "survivors"), [(1100, 128), (1100, 129), (20, 241), (20, 4096), (20, 4097)])
def test_survivors_are_counted_or_searched_in_either_memory(on, rng, classes, survivors):
    n = survivors // classes * 2 + 2
    values = np.zeros((1, n, classes), "float32")
    values.flat[rng.choice(values.size, survivors, replace=False)] = rng.integers(1, 9, survivors)
    found = on.check("multiclass_nms", chain(n)[None], values, 0.9, score_threshold=0.5, max_output=4200)
    assert found.count.tolist() == [survivors]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("max_output", [30, 600])
def test_many_classes_with_far_more_survivors_than_rows(once, rng, dtype, max_output):
    """The lists are trimmed by bisection for few rows, and by radix select for more. The second image has only ties."""
    boxes, values = np.stack([chain(32)] * 2).astype(dtype), rng.random((2, 32, 140)).round(2).astype(dtype)
    values[1] = 0
    once.check("multiclass_nms", boxes, values, 0.9, max_output=max_output)


def test_a_class_with_more_candidates_than_its_share_of_memory(once, rng):
    boxes, values = chain(30000)[None], np.zeros((1, 30000, 500), "float32")
    values[0, :, 7], values[0, ::9000, 400] = scores(rng, 30000), 1
    options = {"score_threshold": 0.01, "max_output": 9}
    found = once.multiclass_nms(boxes, values, 0.9, **options)
    expected = tv.reference.multiclass_nms(boxes, values[..., [7, 400]], 0.9, **options)
    assert found.indices.tolist() == expected.indices.tolist()
    assert found.classes.tolist() == [[400] * 4 + [7] * 5]


@pytest.fixture
def concurrently(emulate):
    """CUDA with several blocks running at once, so that helpers take part."""
    if not HAS_GPU:
        emulate("interleaved")
    return Backend("gpu" if HAS_GPU else "emulator-interleaved")


@pytest.mark.parametrize(
    ("per_object", "max_output"), [(1, 5000), (15, 5000), (15, 300), (15, 0), (400, 300), (5000, 300)]
)
def test_a_crowded_class_is_shared_among_blocks(concurrently, rng, per_object, max_output):
    """Its 18 tiles take two merge passes. Beside it are a small class, a medium one and another crowded one."""
    boxes, values = clustered_boxes(rng, 5000, per_object)[None], scores(rng, 1, 5000, 4).round(2)
    values[0, rng.random((5000, 4)) > [0.003, 0.9, 0.1, 0.3]] = NAN
    concurrently.check("multiclass_nms", boxes, values, 0.5, max_output=max_output)


def test_a_chain_through_the_tiles_of_a_crowded_class(concurrently):
    found = concurrently.multiclass_nms(chain(1500)[None], falling(1500)[None, :, None], 0.5, max_output=750)
    assert found.indices[0].tolist() == list(range(0, 1500, 2))


def test_crowded_classes_that_have_one_owner(concurrently, rng):
    boxes, values = clustered_boxes(rng, 1400)[None], np.zeros((1, 1400, 1057), "float32")
    values[..., [0, 1056]], values[0, :200, 528] = scores(rng, 1, 1400, 2), scores(rng, 200)
    concurrently.check("multiclass_nms", boxes, values, 0.5, score_threshold=0.1, max_output=2000)


@pytest.mark.parametrize("others", [0, 599, 600])
def test_a_class_with_most_of_the_survivors(on, rng, others):
    values = np.zeros((1, 600, 40), "float32")
    values[0, :, 9], values[0, :others, 30] = rng.integers(1, 50, 600), rng.integers(1, 50, others)
    on.check("multiclass_nms", chain(600)[None], values, 0.9, score_threshold=0.5, max_output=1100)


def test_more_crowded_classes_than_are_shared(once, rng):
    boxes, values = clustered_boxes(rng, 1030, 100)[None], scores(rng, 1, 1030, 98).round(2)
    once.check("multiclass_nms", boxes, values, 0.5, max_per_class=3)


def test_more_classes_than_warps(once, rng):
    boxes = np.stack([clustered_boxes(rng, 9) for _ in range(30)])
    once.check("multiclass_nms", boxes, scores(rng, 30, 9, 150), 0.5, score_threshold=0.9, max_output=20)


@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0)], ids=str)
def test_multiclass_of_nothing(once, shape, agnostic):
    boxes, values = np.ones((*shape[:2], 4), "float32"), np.ones(shape, "float32")
    assert not once.check("multiclass_nms", boxes, values, 0.5, class_agnostic=agnostic).count.any()


def test_random_boxes_on_a_coarse_grid(once, rng):
    """Whole numbers make ties, empty boxes and an IoU at the threshold common."""
    for _ in range(30):
        n, iou = int(2 ** rng.uniform(0, 10)), rng.choice([0, 0.2, 0.25, 0.5, 1 / 3])
        corner = rng.integers(12, size=(n, 2))
        boxes = np.hstack([corner, corner + rng.integers(-1, 7, (n, 2))]).astype("float32")
        values, most = rng.integers(-3, 4, (n, 3)).astype("float32"), rng.integers(2 * n)
        once.check("nms", boxes, values[:, 0], iou, max_output=most, score_threshold=rng.integers(-4, 3))
        once.check("multiclass_nms", boxes[None], values[None], iou, max_output=most)


def test_reference_against_torchvision(rng):
    boxes, values, labels = clustered_boxes(rng, 1500), scores(rng, 1500), rng.integers(4, size=1500)
    tensors = [torch.from_numpy(array) for array in (boxes, values, labels)]
    assert tv.reference.nms(boxes, values, 0.5).tolist() == torchvision.ops.nms(*tensors[:2], 0.5).tolist()
    assert (
        tv.reference.batched_nms(boxes, values, labels, 0.5).tolist()
        == torchvision.ops.batched_nms(*tensors, 0.5).tolist()
    )


def test_reference_against_opencv(rng):
    boxes, values = rng.integers([0, 0, 5, 5], [90, 90, 40, 40], (400, 4)), scores(rng, 400)
    found = tv.reference.nms(boxes.astype("float32"), values, 0.37, score_threshold=0.2, box_format="xywh")
    assert found.tolist() == cv2.dnn.NMSBoxes(boxes.tolist(), values.tolist(), 0.2, 0.37).tolist()


def test_reference_against_onnx_topk_cases(outside_data):
    cases = np.load(outside_data / "onnx_node_cases.npz")
    names = {key.split("/")[0] for key in cases if key.startswith("top_k")}
    assert len(names) == 7
    for name in names:
        attributes = json.loads(str(cases[f"{name}/params"]))
        x, (k,) = cases[f"{name}/in_x"], cases[f"{name}/in_k"]
        _, indices = tv.reference.topk(x, k, attributes.get("axis", -1), largest=attributes.get("largest", 1))
        np.testing.assert_array_equal(indices, cases[f"{name}/out_indices"])


@pytest.mark.parametrize("n", [1, 31, 32, 33, 200, 319, 320, 321, 2049])
def test_short_lists(on, rng, n):
    boxes, values = clustered_boxes(rng, n), scores(rng, n).round(1)
    on.check("nms", boxes, values, 0.5)
    on.check("nms", chain(n), falling(n), 0.5, score_threshold=n // 5, max_output=n // 3 + 1)
    on.check("batched_nms", boxes, values, rng.integers(3, size=n), 0.3, score_threshold=0.2)
