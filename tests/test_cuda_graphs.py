"""`accelerate` among threads and streams, its memory, and captures that fail. Nearly all of it needs a GPU."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.backends import needs_gpu
from tests.torchvision_models import (
    FAMILIES,
    assert_same,
    build,
    compare,
    full_precision,  # noqa: F401
    in_both_modes,
    random_images,
)
from tvm_vision.pytorch import accelerate
from tvm_vision.pytorch.cuda_graphs.snapshot import Snapshot

SHAPES = [[(64, 64)], [(64, 96)], [(96, 64)], [(64, 96), (96, 64)], [(70, 90)]]


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers.train(),
        lambda layers: layers.double(),
        lambda layers: layers.append(nn.ReLU()),
        lambda layers: layers[0].register_forward_hook(print),
        lambda layers: setattr(layers[0], "bias", nn.Parameter(torch.zeros(2))),
        lambda layers: setattr(layers[0].weight, "data", torch.zeros(2, 2)),
        lambda layers: setattr(layers[1], "eps", 0.1),
    ],
)
def test_a_snapshot_notices_what_a_graph_has_frozen(change):
    layers = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2)).eval()
    snapshot = Snapshot([layers])
    layers.load_state_dict(copy.deepcopy(layers.state_dict()))
    layers.eval()(torch.ones(1, 2))
    assert snapshot.matches([layers])
    assert not snapshot.matches([copy.deepcopy(layers)])
    change(layers)
    assert not snapshot.matches([layers])


def stock_results(model, batches):
    with torch.no_grad():
        return [model(images) for images in batches]


def during_capture(model, action):
    """Has a layer call `action` while it is being captured."""

    def hook(*_):
        if torch.cuda.is_current_stream_capturing():
            action()

    return model.backbone.register_forward_hook(hook)


def in_thread(action):
    """The exception that it raises there, or None."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(action).exception()


def memory():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@needs_gpu
@in_both_modes
@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_synchronizes_once(family, cuda_graph):
    fast, images = accelerate(build(family), cuda_graph=cuda_graph), random_images((64, 96), (80, 64))
    fast(images)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as warnings:
            fast([image[:, 1:] for image in images])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(warnings) == 1


@needs_gpu
def test_graphs_are_reused_and_bounded_and_serve_any_stream():
    model, captures = build("mask"), []
    twin, fast = copy.deepcopy(model), accelerate(model, cuda_graph=True, max_graphs=2)
    during_capture(model, lambda: captures.append(step))
    for step, shapes in enumerate(SHAPES[i] for i in (0, 0, 1, 0, 2, 0, 1, 1)):
        with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode(step % 2 == 0):
            compare(fast, twin, random_images(*shapes, seed=step))
    assert captures == [0, 2, 4, 6]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        fast(random_images(*shapes))
    assert len(captures) == 5
    assert len(fast._graphs) == 2


@needs_gpu
@in_both_modes
@pytest.mark.parametrize("family", ["mask", "ssd"])
@pytest.mark.parametrize("shape", [(63, 95), (96, 64)], ids=["new size", "new batch shape"])
def test_a_second_stream_meets_a_new_size_while_the_first_is_busy(family, shape, cuda_graph):
    model, images = build(family), random_images(shape)
    fast, streams = accelerate(model, cuda_graph=cuda_graph), [torch.cuda.Stream(), torch.cuda.Stream()]
    for stream in streams:
        with torch.cuda.stream(stream):
            compare(fast, model, random_images((64, 96)))
    (expected,) = stock_results(model, [images])
    resize, has_begun = model.transform.resize, threading.Event()

    def call(stream, cycles):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(cycles)
            assert_same(fast(images), expected)

    model.transform.resize = lambda *arguments: (has_begun.set(), resize(*arguments))[1]
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(call, streams[0], 10**9)
        has_begun.wait(60)
        threading.Event().wait(0.1)  # The first stream's uploads are queued by now, behind half a second of work.
        call(streams[1], 0)
        first.result()


@in_both_modes
@pytest.mark.parametrize("is_shared", [False, True], ids=["own models", "one model"])
def test_threads_capture_and_replay_at_once(is_shared, cuda_graph):
    """There are more shapes than graphs, so captures go on throughout."""
    model, batches = build("mask"), [random_images(*shapes) for shapes in SHAPES]
    expected = stock_results(model, batches)
    models = [accelerate(copy.deepcopy(model), cuda_graph=cuda_graph, max_graphs=2) for _ in range(3)]

    def work(number):
        fast = models[0 if is_shared else number]
        with torch.cuda.stream(torch.cuda.Stream() if number and batches[0][0].is_cuda else None):
            for step in range(12):
                i = (number + step // (number + 1)) % len(batches)
                assert_same(fast(batches[i]), expected[i])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))


@needs_gpu
def test_no_other_thread_is_given_the_stream_of_a_capture():
    model, sums = build("faster"), []

    def use_every_stream():
        for _ in range(40):
            with torch.cuda.stream(torch.cuda.Stream()):
                sums.append(torch.ones(3, device="cuda").sum().item())

    during_capture(model, lambda: in_thread(use_every_stream))
    compare(accelerate(model, cuda_graph=True), model, random_images((64, 96)))
    assert sums == [3] * 40


@needs_gpu
def test_another_thread_draws_random_numbers_if_plain_pytorch_lets_it():
    model, errors = build("faster"), []

    def draw():
        errors.append(in_thread(lambda: torch.rand(8, device="cuda")))

    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        torch.ones(1, device="cuda")
        draw()
    during_capture(model, draw)
    compare(accelerate(model, cuda_graph=True), model, random_images((64, 96)))
    draw()
    in_plain_capture, in_ours, afterwards = errors
    assert in_ours is None or in_plain_capture is not None
    assert afterwards is None


def synchronize():
    torch.ones(1, device="cuda").item()


def interrupt():
    raise KeyboardInterrupt


@needs_gpu
@pytest.mark.parametrize("has_graph", [False, True], ids=["first graph", "second graph"])
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (synchronize, RuntimeError, "cuda_graph=False"),
        (lambda: in_thread(torch.cuda.synchronize), RuntimeError, "cuda_graph=False"),
        (interrupt, KeyboardInterrupt, None),
    ],
    ids=["a layer synchronizes", "a thread synchronizes", "Ctrl-C"],
)
def test_a_failed_capture_leaves_the_process_usable(action, error, message, has_graph):
    model, actions = build("mask"), []
    fast, stream = accelerate(model, cuda_graph=True), torch.cuda.current_stream()
    wide, tall = random_images((64, 96), (96, 64))
    during_capture(model, lambda: [act() for act in actions])
    if has_graph:
        compare(fast, model, [wide])
    actions.append(action)
    usage = []
    for _ in range(3):
        with pytest.raises(error, match=message):
            fast([tall])
        usage.append(memory())
    assert usage[2] == usage[1]
    assert torch.cuda.current_stream() == stream
    assert gc.isenabled()
    assert 0.4 < torch.rand(1000, device="cuda").mean() < 0.6
    actions.clear()
    for image in (wide, tall, wide):
        compare(fast, model, [image])


@needs_gpu
@pytest.mark.parametrize("is_dropped", [False, True], ids=["new weights", "new model"])
def test_memory_does_not_grow(is_dropped):
    model, images = build("mask"), random_images((64, 96))
    fast, usage = accelerate(model, cuda_graph=True), []
    for _ in range(8):
        if is_dropped:
            del fast
            fast = accelerate(build("mask"), cuda_graph=True)
        else:
            model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        fast(images)
        usage.append(memory())
    (allocated, reserved), (first_allocated, first_reserved) = usage[-1], usage[1]
    assert allocated - first_allocated < 1 << 16
    assert reserved - first_reserved < 1 << 23


@needs_gpu
@in_both_modes
def test_a_dropped_model_frees_all_its_memory(cuda_graph):
    """The first one leaves PyTorch's cuBLAS workspaces, which the second reuses."""
    usage = []
    for height in (64, 80):
        accelerate(build("mask"), cuda_graph=cuda_graph)(random_images((height, 96), (96, height)))
        usage.append(memory()[0])
    assert usage[1] == usage[0]
