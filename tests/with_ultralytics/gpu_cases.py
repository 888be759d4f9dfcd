"""Half precision, streams and memory of an accelerated `YOLO`."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.backends import needs_gpu
from tvm_vision.pytorch import accelerate

from .models import TASKS, assert_same, frame, pair, small

pytestmark = needs_gpu


@pytest.mark.parametrize("task", TASKS)
def test_half(task):
    """Ultralytics rounds the corners to half precision, and tied scores are common, so rows are matched by distance."""
    stock, fast = pair(True, task)
    image = frame(160, 128)
    for half in (True, False, True):
        results = (model(image, half=half, iou=1.0, conf=0.3125, max_det=1000)[0] for model in (fast, stock))
        found, expected = ((result.obb if task == "obb" else result.boxes).data for result in results)
        assert fast.predictor.model.fp16 == half
        assert found.dtype == expected.dtype
        assert len(found) == pytest.approx(len(expected), abs=2)
        assert (expected[:, None] - found).abs().amax(2).amin(1).quantile(0.95) < 0.13


def test_threads_on_their_own_streams_while_another_model_captures():
    stock = small("pose")
    models = [accelerate(stock, cuda_graph=True, max_graphs=2) for _ in range(2)]
    images = [frame(160, 32 * (1 + number % 5), number) for number in range(30)]
    expected = [stock(image)[0] for image in images]

    def predict(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            image = torch.tensor(images[number], device="cuda") if number % 3 else images[number]
            return models[number % 2](image)[0]

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(predict, range(len(images)))), expected)


def test_new_sizes_do_not_leak_and_a_dropped_model_frees_its_memory(rng):
    def allocated_after(model, calls):
        for width, height in rng.integers(20, 400, (calls, 2)).tolist():
            model(frame(width, height))
        for height in (96, 128):
            model(frame(160, height))
        return torch.cuda.memory_allocated()

    stock = small("segment")
    allocated_after(accelerate(stock, cuda_graph=True), 1)
    gc.collect()
    before = torch.cuda.memory_allocated()
    fast = accelerate(stock, cuda_graph=True, max_graphs=2)
    assert allocated_after(fast, 5) >= allocated_after(fast, 40) - 2**20
    del fast
    gc.collect()  # A fused layer refers to itself.
    assert torch.cuda.memory_allocated() <= before


def test_cupy_frames():
    cupy = pytest.importorskip("cupy")
    stock, fast = pair(True)
    assert_same(fast(cupy.asarray(frame(480, 270))), stock(frame(480, 270)))


def test_host_frames_of_which_only_some_rows_are_sent():
    """Those whose height shrinks by a whole factor."""
    stock, fast = pair(True)
    for size in [(160, 96), (320, 192), (480, 270), (640, 360), (270, 480), (333, 211)]:
        images = [frame(*size, seed) for seed in range(2)]
        for source in (images, images[0], images[1][::-1]):
            assert_same(fast(source), stock(source))


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_a_repeated_call_takes_new_frames_and_leaves_earlier_results(task):
    stock, fast = pair(True, task)
    images = [frame(*size, seed) for seed, size in enumerate([(320, 192)] * 4 + [(192, 320)] * 3 + [(320, 192)] * 3)]
    found = [fast(torch.tensor(image, device="cuda") if i % 2 else image)[0] for i, image in enumerate(images)]
    assert_same(found, [stock(image)[0] for image in images])
    for model in (stock, fast):
        model.predictor.model.model.model[0].register_forward_hook(lambda layer, inputs, output: output * 0.9)
    assert_same(fast(images[0]), stock(images[0]))


def test_a_graph_follows_the_precision_settings():
    _, fast = pair(True)
    image = frame(160, 128)
    exact = fast(image)[0].boxes.data
    for _ in range(2):
        with torch.autocast("cuda"):
            assert not torch.equal(fast(image)[0].boxes.data, exact)
        for _ in range(2):
            assert torch.equal(fast(image)[0].boxes.data, exact)
