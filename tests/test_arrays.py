"""The rules that hold for every function: kinds of array, awkward arrays, threads and compiling."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tvm

import tvm_vision as tv
from tests.backends import HAS_GPU, map_arrays, needs_gpu, to_torch
from tvm_vision.api import call as calls
from tvm_vision.ops import DEFINITIONS
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import SAMPLES, clustered_boxes, scores

KINDS = {
    "torch": lambda array: to_torch(array, "cpu"),
    "tvm": tvm.runtime.tensor,
    "torch-gpu": to_torch,
    "tvm-gpu": lambda array: tvm.runtime.tensor(array, tvm.cuda()),
    "cupy-gpu": lambda array: pytest.importorskip("cupy").asarray(array),
}


def unaligned(array, offset):
    result = np.empty(array.nbytes + 64, "uint8")[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


AWKWARD = {
    "strided": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "transposed": np.asfortranarray,
    "read-only": read_only,
    "off by an element": lambda array: unaligned(array, array.itemsize),
    "off by a byte": lambda array: unaligned(array, 1),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
}

AWKWARD_TENSORS = {
    "strided": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    "off by an element": lambda tensor: torch.cat([tensor.ravel()[:1], tensor.ravel()])[1:].view(tensor.shape),
    "with gradients": lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()),
}


def parts(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


@pytest.mark.parametrize("operator", SAMPLES)
def test_sample_is_right_and_leaves_its_inputs_alone(once, rng, operator):
    arguments, options, tolerance = SAMPLES[operator](rng)
    once.check(operator, *arguments, tolerance=tolerance, **options)
    np.testing.assert_equal(arguments, SAMPLES[operator](np.random.default_rng(0)).arguments)


def test_every_public_operator_has_a_sample_and_a_reference():
    assert set(DEFINITIONS) & set(tv.__all__) <= set(SAMPLES) <= set(tv.reference.__all__)


@pytest.mark.parametrize("operator", SAMPLES)
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[needs_gpu] * ("gpu" in kind)) for kind in KINDS])
def test_results_are_of_the_kind_that_came(rng, kind, operator):
    arguments, options, tolerance = SAMPLES[operator](rng)
    place = place_of(KINDS[kind](np.zeros(1)), "x")
    found = parts(getattr(tv, operator)(*map_arrays(KINDS[kind], arguments), **options))
    assert {place_of(part, "result") for part in found} == {place}
    assert_same(tuple(map(place.to_numpy, found)), parts(getattr(tv, operator)(*arguments, **options)), tolerance)


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[needs_gpu] * ("gpu" in kind)) for kind in KINDS])
def test_reshaped_and_empty_arrays_of_every_kind(rng, kind):
    x = scores(rng, 2, 5, 3, 2)
    place = place_of(KINDS[kind](x), "x")
    assert_same(place.to_numpy(tv.sort(KINDS[kind](x), 1)[1]), tv.reference.argsort(x, 1))
    assert tuple(tv.topk(KINDS[kind](x), 0)[0].shape) == (2, 5, 3, 0)
    assert tuple(tv.nms(KINDS[kind](scores(rng, 0, 4)), KINDS[kind](scores(rng, 0)), 0.5).shape) == (0,)


@pytest.mark.parametrize("operator", SAMPLES)
def test_awkward_arrays(rng, operator):
    arguments, options, _ = SAMPLES[operator](rng)
    function = getattr(tv, operator)
    expected = function(*arguments, **options)
    for name, awkward in AWKWARD.items():
        assert_same(function(*map_arrays(awkward, arguments), **options), expected, name=name)
    for device in ["cpu", "cuda"][: 1 + HAS_GPU]:
        tensors = map_arrays(lambda array: to_torch(array, device), arguments)
        expected = parts(function(*tensors, **options))
        for name, awkward in AWKWARD_TENSORS.items():
            with torch.set_grad_enabled("Detached" not in str(function.__annotations__)):
                found = parts(function(*map_arrays(awkward, tensors), **options))
            assert all(map(torch.equal, found, expected)), name


def test_a_compact_array_is_not_copied():
    for array in (np.zeros(9, "float32")[1:], read_only(np.zeros(3)), torch.zeros(9)[1:]):
        assert place_of(array, "x").take("x", array)[0] is array


def test_new_sizes_and_thresholds_compile_nothing(once, rng, monkeypatch):
    def call(n, threshold):
        boxes = clustered_boxes(rng, n)
        once.nms(boxes, scores(rng, n), threshold, score_threshold=threshold, max_output=n)
        once.topk(scores(rng, n % 7, n), n // 2, largest=n > 10)
        once.multiclass_nms(boxes[None], scores(rng, 1, n, n % 5), threshold, max_output=n)

    call(4, 0.5)
    monkeypatch.setattr(calls, "load_or_build", lambda *_: pytest.fail("another module was wanted"))
    call(1500, 0.25)


def test_calls_from_several_threads(once, rng):
    jobs = [(clustered_boxes(rng, n), scores(rng, n)) for n in range(100, 900, 50)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: once.nms(*job, 0.5).tolist(), jobs))
    assert found == [tv.reference.nms(*job, 0.5).tolist() for job in jobs]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_calls_after_a_fork(rng):
    x = scores(rng, 40, 300)
    expected = tv.argsort(x)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(tv.argsort, (x,)).get(60), expected)
