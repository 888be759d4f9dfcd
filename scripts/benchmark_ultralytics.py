"""Times `accelerate(YOLO(...))` against Ultralytics' own `predict`, and against the model's layers in a CUDA graph.

    pip install ultralytics
    python scripts/benchmark_ultralytics.py yolov8n.pt street.jpg

The image is resized to 1080p. Times are medians in milliseconds, with a synchronization after each call.
"""

import argparse
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from benchmarks.timing import Call, graph_time, in_turn, wall_time
from PIL import Image

from tvm_vision.pytorch import accelerate

_FRAME_WH = 1920, 1080
_FRAMES = 32
"""Calls go through so many different frames, which together exceed the GPU's cache."""


def latencies(model: Any, frames: list[np.ndarray], batch: int, **options: Any) -> Iterator[tuple[str, float]]:
    on_host = [frames[start : start + batch] for start in range(0, len(frames), batch)]
    on_gpu = [[torch.from_numpy(frame).cuda() for frame in group] for group in on_host]
    stock = functools.partial(model.predict, verbose=False, **options)
    eager = functools.partial(accelerate(model).predict, verbose=False, **options)
    graphed = functools.partial(accelerate(model, cuda_graph=True).predict, verbose=False, **options)
    expected = stock(on_host[0])
    for results in (eager(on_host[0]), graphed(on_host[0]), graphed(on_gpu[0])):
        _check(results, expected)
    yield "Ultralytics, NumPy frames", _timed(in_turn(stock, on_host))
    yield "accelerate, NumPy frames", _timed(in_turn(eager, on_host))
    yield "with cuda_graph, NumPy frames", _timed(in_turn(graphed, on_host))
    yield "with cuda_graph, frames on the GPU", _timed(in_turn(graphed, on_gpu))
    with torch.inference_mode():
        layers = functools.partial(model.predictor.model, model.predictor.preprocess(on_host[0]))
        layers()
        yield "the layers alone, in a CUDA graph", graph_time(layers) / 1000


def _check(results: list[Any], expected: list[Any]) -> None:
    """Every box has one of ours within a pixel. In half precision, Ultralytics' corners are no more exact."""
    for ours, theirs in zip(results, expected, strict=True):
        distances = (theirs.boxes.data[:, None] - ours.boxes.data).abs().amax(2)
        if len(ours) != len(theirs) or (len(theirs) and distances.amin(1).max() > 1):
            raise SystemExit(f"the boxes differ:\n{ours.boxes.data}\n{theirs.boxes.data}")


def _timed(call: Call) -> float:
    return wall_time(call, seconds=0.5) / 1000


def read_frames(path: str) -> list[np.ndarray]:
    frame = np.asarray(Image.open(path).convert("RGB").resize(_FRAME_WH))[..., ::-1]
    return [np.ascontiguousarray(np.roll(frame, 8 * i, axis=1)) for i in range(_FRAMES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("image")
    parser.add_argument("--half", action="store_true")
    args = parser.parse_args()
    os.environ["YOLO_OFFLINE"] = "true"  # So it sends no analytics. It still downloads weights that it is asked for.
    from ultralytics import YOLO

    model = YOLO(args.model)
    frames = read_frames(args.image)
    for batch in (1, 8):
        for name, milliseconds in latencies(model, frames, batch, quantize=16 if args.half else None):
            print(f"Batch of {batch}: {name:40} {milliseconds:8.3f}", flush=True)


if __name__ == "__main__":
    main()
