"""Arguments as programs really pass them. No call depends on an earlier one."""

import pickle
import weakref

import numpy as np
import pytest
import torch

import tvm_vision as tv
from tests.backends import HAS_GPU, map_arrays, needs_gpu, to_numpy, to_torch
from tvm_vision.runtime import libraries
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import YOLO_ANCHORS, clustered_boxes, scores, yolo_head

DEVICE = "cuda" if HAS_GPU else "cpu"
BOXES, SCORES = [[0, 0, 10, 10], [1, 0, 11, 10], [50, 50, 60, 60]], [0.8, 0.9, 0.7]


def move(array):
    return to_torch(np.asarray(array), DEVICE)


def test_values_in_tensors_are_read_every_time(rng):
    x, boxes, values = move([3.0, 1, 2]), clustered_boxes(rng, 300), scores(rng, 300)
    flag, k, iou = move(False), move(1), move(0.25)
    for largest, count, threshold in [(False, 1, 0.25)] * 4 + [(True, 2, 0.75)]:
        flag.fill_(largest), k.fill_(count), iou.fill_(threshold)
        assert torch.equal(tv.topk(x, k, largest=flag).values, x.topk(count, largest=largest).values)
        assert torch.equal(tv.argsort(x, descending=flag), x.argsort(descending=largest))
        assert tv.nms(move(boxes), move(values), iou).tolist() == tv.reference.nms(boxes, values, threshold).tolist()
        found = tv.multiclass_nms(move([BOXES]), move([[[0.9, 0.8]] * 3]), 0.5, class_agnostic=flag)
        assert found.count.item() == (2 if largest else 4)


def test_constants_that_change_in_place_are_seen(rng):
    head, listed = yolo_head(rng, 1, 3, 4, 5, 3), [list(pair) for pair in YOLO_ANCHORS[0]]
    for anchors in (listed, np.float32(listed), torch.tensor(listed, dtype=torch.float32)):
        for width in (5, 5, 7, 5):
            anchors[0][0] = width
            assert_same(to_numpy(tv.region(move(head), anchors)), tv.reference.region(head, np.asarray(anchors)), 1e-5)


@pytest.mark.parametrize("n", [1, 70, 700])
def test_columns_of_a_table_are_not_copied(once, rng, monkeypatch, n):
    table = np.column_stack([clustered_boxes(rng, n), scores(rng, n), rng.integers(3, size=n).astype("float32")])
    expected = tv.reference.batched_nms(table[:, :4], table[:, 4], table[:, 5], 0.5).tolist()
    for place in (libraries.NumPyPlace, libraries.TorchPlace):
        monkeypatch.setattr(place, "compact", lambda *_: pytest.fail("an argument was copied"))
    for laid_out in (table, np.asfortranarray(table)):
        t = torch.from_numpy(laid_out).cuda() if once.name == "gpu" else laid_out
        assert tv.batched_nms(t[:, :4], t[:, 4], t[:, 5], 0.5).tolist() == expected


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint16"])
def test_integer_boxes(once, dtype):
    assert once.check("nms", np.array(BOXES, dtype), np.float32(SCORES), 0.5).tolist() == [1, 2]


def test_lists():
    assert tv.nms(BOXES, SCORES, 0.5).tolist() == [1, 2]
    assert tv.nms(BOXES, [8, 9, 7], 0.5).tolist() == [1, 2]
    assert tv.batched_nms(move(np.float32(BOXES)), SCORES, [0, 1, 0], 0.5).tolist() == [1, 0, 2]
    assert tv.argsort((3.0, 1, 2)).tolist() == [1, 2, 0]


def test_no_boxes_at_all():
    nothing = torch.tensor([], device=DEVICE)
    for kept in (tv.nms(nothing, nothing, 0.5), tv.batched_nms(nothing, nothing, nothing, 0.5), tv.nms([], [], 0.5)):
        assert tuple(kept.shape) == (0,)
        assert "int64" in str(kept.dtype)


def test_bools(once):
    labels = np.array([True, False, True])
    assert once.batched_nms(np.float32(BOXES), np.float32(SCORES), labels, 0.5).tolist() == [1, 0, 2]
    assert once.check("sort", labels).values.tolist() == [False, True, True]


@pytest.mark.parametrize("convert", [np.asarray, move], ids=["numpy", "torch"])
def test_a_small_result_holds_little(convert):
    kept = tv.nms(convert(np.float32(BOXES[:1] * 100_000)), convert(np.ones(100_000, "float32")), 0.5)
    assert kept.tolist() == [0]
    assert (kept.untyped_storage().nbytes() if convert is move else kept.nbytes) == 8
    assert getattr(kept, "base", None) is None
    assert len(pickle.dumps(kept)) < 1000


def test_no_tensor_is_kept_alive(rng):
    x = move(scores(rng, 5, 13))
    references = [weakref.ref(x), *(weakref.ref(tv.argsort(x)) for _ in range(3))]
    del x
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.parametrize("has_inductor", [True, False])
def test_results_are_separate_tensors_with_or_without_inductors_helpers(rng, monkeypatch, has_inductor):
    x = scores(rng, 5, 13)
    place = place_of(move(x), "x")
    monkeypatch.setattr(place, "runners", {})
    if has_inductor:
        monkeypatch.setattr(place, "allocator", lambda _: lambda *_: pytest.fail("Python has allocated a result"))
    else:
        monkeypatch.setattr(place, "strided_allocator", lambda: None)
        monkeypatch.setattr(place, "_reinterpret", None)
    found = tv.sort(move(x))
    assert_same(map_arrays(to_numpy, found), tv.reference.sort(x))
    assert all(part.is_contiguous() and part.untyped_storage().nbytes() == part.nbytes for part in found)
    assert tv.nms(move(np.float32(BOXES)), move(np.float32(SCORES)), 0.5).tolist() == [1, 2]


def test_awkward_tensors_after_a_clean_one(rng):
    x = move(scores(rng, 9, 9))
    for awkward in (x.T, torch._neg_view(x), x.clone().requires_grad_(), torch.nn.Parameter(x), x.double(), x[:8]):
        tv.argsort(x)
        assert torch.equal(tv.argsort(awkward), awkward.argsort(stable=True))


def test_dim_and_named_results(rng):
    x = scores(rng, 4, 5, 3)
    for found, expected in [(tv.sort(x, dim=1), tv.sort(x, 1)), (tv.topk(x, 2, dim=0), tv.topk(x, 2, axis=0))]:
        assert_same((found.values, found.indices), tuple(expected))
    assert_same(tv.argsort(x, dim=-2), tv.reference.argsort(x, 1))


@pytest.mark.parametrize("options", [{}, {"dim": 0}, {"axis": 1, "index_dtype": "int32"}], ids=str)
def test_sorted_values_have_pytorchs_gradient(rng, options):
    x, dim = move(scores(rng, 4, 5, 3)).requires_grad_(), options.get("dim", options.get("axis", -1))
    for ours, theirs in [(tv.sort(x, **options), x.sort(dim)), (tv.topk(x, 2, **options), x.topk(2, dim))]:
        weights = torch.rand_like(theirs.values)
        assert not ours.indices.requires_grad
        assert torch.equal(*(torch.autograd.grad(found.values, x, weights)[0] for found in (ours, theirs)))
    with torch.no_grad():
        assert not tv.sort(x).values.requires_grad


def test_a_default_device_changes_nothing(rng):
    x = scores(rng, 3, 9)
    with torch.device(DEVICE):
        assert_same(map_arrays(to_numpy, tv.sort(move(x))), tv.sort(x))


def test_functions_pickle():
    assert pickle.loads(pickle.dumps(tv.nms)) is tv.nms


def many_features(rng, count):
    """The arguments of `haar_features`. A feature has 64 bytes, which the module itself sends."""
    integral = tv.reference.integral_image(rng.integers(256, size=(2, 8, 8), dtype="uint8"))
    return integral, rng.integers(5, size=(count, 2, 2, 4), dtype="int32")


def many_anchors(rng, count):
    """The arguments of `decode_boxes`, whose anchors PyTorch sends."""
    return rng.normal(0, 0.2, (count, 4)).astype("float32"), clustered_boxes(rng, count)


def test_large_constants_from_the_host(once, rng):
    """Past 64 KiB they go through pinned buffers, which later calls use again."""
    for count in (1024, 1025, 5000, 1500):
        integral, features = many_features(rng, count)
        found = tv.haar_features(to_torch(integral) if once.name == "gpu" else integral, features)
        assert_same(to_numpy(torch.as_tensor(found)), tv.reference.haar_features(integral, features))


@needs_gpu
@pytest.mark.parametrize("stream", [torch.cuda.default_stream, torch.cuda.Stream], ids=["default", "own"])
@pytest.mark.parametrize(
    ("operator", "make", "count"),
    [
        *(("haar_features", many_features, count) for count in (1024, 1025, 163_840)),
        *(("decode_boxes", many_anchors, count) for count in (10, 655_360)),
    ],
)
def test_constants_from_the_host_do_not_synchronize(rng, operator, make, count, stream):
    """The caller may change its array as soon as a call returns."""
    data, constant = make(rng, count)
    function, on_gpu = getattr(tv, operator), to_torch(data)
    versions = [np.roll(constant, shift, axis=0) for shift in range(3)]
    expected = [function(on_gpu, to_torch(version)) for version in versions]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream()):
        for _ in range(2):
            torch.cuda._sleep(2_000_000_000)
            (slept := torch.cuda.Event()).record()
            found = []
            for version in versions:
                constant[:] = version
                found.append(function(on_gpu, constant))
            assert not slept.query()
            assert all(map(torch.equal, found, expected))
