"""Repeated calls on GPU tensors skip their checks. Without a GPU, CPU tensors stand in for them."""

import weakref

import numpy as np
import pytest
import torch

import tvm_vision as tv
from tests.backends import HAS_GPU, map_arrays, to_numpy, to_torch
from tvm_vision.api import checks
from tvm_vision.api.graph import graph_operators
from tvm_vision.runtime import driver
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import SAMPLES, YOLO_ANCHORS, clustered_boxes, scores, yolo_head

REPLAYED = graph_operators()


@pytest.fixture
def move(monkeypatch):
    if HAS_GPU:
        return to_torch
    place = place_of(torch.zeros(1), "x")
    for name, value in {"is_host": False, "is_current": lambda: not place.is_host, "stream": lambda: 0}.items():
        monkeypatch.setattr(place, name, value)
    monkeypatch.setattr(driver, "wait", lambda stream: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    return lambda array: to_torch(array, "cpu")


@pytest.mark.parametrize("operator", REPLAYED)
def test_a_third_call_checks_nothing_and_reads_its_own_data(move, monkeypatch, operator):
    (first, options, tolerance), (second, _, _) = (SAMPLES[operator](np.random.default_rng(seed)) for seed in (0, 1))
    function = getattr(tv, operator)
    expected = [function(*arguments, **options) for arguments in (first, second)]
    function(*map_arrays(move, second), **options)
    found = [function(*map_arrays(move, first), **options)]
    monkeypatch.setattr(checks, "tensor", None)
    found.append(function(*map_arrays(move, second), **options))
    assert type(found[1]) is (type(expected[1]) if isinstance(expected[1], tuple) else torch.Tensor)
    assert_same(tuple(map_arrays(to_numpy, found)), tuple(expected), tolerance)


def test_hog_detect_replays_its_way_to_the_hits(move, monkeypatch):
    for seed in range(3):
        if seed == 2:
            monkeypatch.setattr(checks, "tensor", None)
        arguments, options, tolerance = SAMPLES["hog_detect"](np.random.default_rng(seed))
        found = tv.hog_detect(*map_arrays(move, arguments), **options)
        assert len(found[0])
        assert_same(map_arrays(to_numpy, found), tv.reference.hog_detect(*arguments, **options), tolerance)


def test_constants_that_change_in_place_are_seen(move, rng):
    head, listed = yolo_head(rng, 1, 3, 4, 5, 3), [list(pair) for pair in YOLO_ANCHORS[0]]
    for anchors in (listed, np.float32(listed)):
        for width in (5, 5, 7, 5):
            anchors[0][0] = width
            assert_same(to_numpy(tv.region(move(head), anchors)), tv.reference.region(head, anchors), 1e-5)


def test_a_threshold_in_a_tensor_is_read_every_time(move, rng):
    boxes, values = clustered_boxes(rng, 300), scores(rng, 300)
    for iou in (0.25, 0.25, 0.75):
        found = tv.nms(move(boxes), move(values), move(np.array(iou)))
        assert found.tolist() == tv.reference.nms(boxes, values, iou).tolist()


def test_keywords_in_any_order(move, rng):
    x = scores(rng, 4, 4)
    for options in ({"k": 1, "axis": 0}, {"axis": 1, "k": 0}, {"axis": 1, "k": 2}) * 2:
        assert_same(map_arrays(to_numpy, tv.topk(move(x), **options)), tv.reference.topk(x, **options))


def test_what_was_refused_is_still_refused_after_a_good_call(move, rng):
    x = move(scores(rng, 3, 9))
    tv.topk(x, 3), tv.topk(x, 3)
    with pytest.raises(TypeError, match="unexpected keyword"):
        tv.topk(x, 3, **{"'); raise SystemExit #": 1})
    with pytest.raises(TypeError, match="k: expected an integer"):
        tv.topk(x, 3.0)


def test_awkward_tensors_after_a_clean_one(move, rng):
    x = move(scores(rng, 9, 9))
    for awkward in (x.T, torch._neg_view(x), x.clone().requires_grad_(), torch.nn.Parameter(x), x.double(), x[:8]):
        tv.argsort(x), tv.argsort(x)
        assert torch.equal(tv.argsort(awkward), awkward.argsort(stable=True))


def test_calls_that_take_turns_are_all_replayed(move, monkeypatch, rng):
    calls = [(move(scores(rng, 2, length)), k) for length in (11, 12) for k in (1, 2)]
    for turn in range(3):
        if turn == 2:
            monkeypatch.setattr(checks, "tensor", None)
        for x, k in calls:
            assert torch.equal(tv.topk(x, k)[0], x.topk(k).values)


def test_no_tensor_is_kept_alive(move, rng):
    x = move(scores(rng, 5, 13))
    references = [weakref.ref(x), *(weakref.ref(tv.argsort(x)) for _ in range(3))]
    del x
    assert [reference() for reference in references] == [None] * 4


def test_one_tensor_twice_and_a_long_list(move, rng):
    head, (image, svm) = yolo_head(rng, 1, 3, 4, 5, 3), SAMPLES["hog_scores"](rng).arguments
    moved, options = move(head), {"anchors": YOLO_ANCHORS, "input_wh": (96, 160), "score_mode": "objectness"}
    for _ in range(3):
        found = tv.yolo_detect([moved] * 3, **options)
        assert found.indices.tolist() == tv.yolo_detect([head] * 3, **options).indices.tolist()
        assert_same(to_numpy(tv.hog_scores(move(image), svm.tolist())), tv.hog_scores(image, svm), 1e-5)
