"""Times `OnnxDetector` against onnxruntime's network alone, and our DETR steps against transformers'.

    yolo export model=yolov8n.pt format=onnx
    python scripts/benchmark_detectors.py yolov8n.onnx street.jpg

The image is resized to 1080p. Times are medians in milliseconds, with a synchronization after each call.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmarks.timing import Call, in_turn, interleaved_medians, wall_time
from PIL import Image

import tvm_vision as tv
from tvm_vision.families import Layout, preprocess
from tvm_vision.onnx.sessions import CPU, CUDA, import_onnxruntime
from tvm_vision.selfcheck.samples.detr import detr_outputs

Rows = Iterator[tuple[str, float]]

_FRAME_WH = 1920, 1080
_FRAMES = 16
"""Calls go through so many different frames, which together exceed the GPU's cache."""
_FIRST_RESULT = """
import sys, numpy, tvm_vision
tvm_vision.OnnxDetector(sys.argv[1], sys.argv[2], channel_order="rgb")(numpy.zeros((1080, 1920, 3), "uint8"))
"""


def on_the_gpu(model: Path, frames: list[np.ndarray]) -> Rows:
    detector = tv.OnnxDetector(model, "cuda", channel_order="rgb")
    network = _stock_network(model, _network_input(detector, frames[0]), detector.has_cuda_graph)
    yield f"onnxruntime's network{' in a CUDA graph' * detector.has_cuda_graph}", _timed(network)
    yield "OnnxDetector, frame on the GPU", _timed(in_turn(detector, _uploaded(frames)))
    yield "OnnxDetector, frame on the host", _timed(in_turn(detector, frames))


def on_the_cpu(model: Path, frames: list[np.ndarray]) -> Rows:
    detector = tv.OnnxDetector(model, channel_order="rgb")
    options = import_onnxruntime().SessionOptions()
    # Threads that spin after a run would take the cores from the other contestant.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = import_onnxruntime().InferenceSession(model, options, providers=[CPU])
    feed = {session.get_inputs()[0].name: _network_input(detector, frames[0])}
    calls = {"onnxruntime's network": lambda: session.run(None, feed), "OnnxDetector": in_turn(detector, frames)}
    for name, microseconds in interleaved_medians(calls, lambda: None, 2 * _FRAMES).items():
        yield f"On the CPU: {name}", microseconds / 1000


def first_result(model: Path, frames: list[np.ndarray]) -> Rows:
    """From the start of a process to its end."""
    target = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            start = time.perf_counter()
            command = [sys.executable, "-c", _FIRST_RESULT, str(model), target]
            subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": cache}, check=True)
            yield f"First result on {target}, {state} cache", (time.perf_counter() - start) * 1000


def detr_steps(model: Path, frames: list[np.ndarray]) -> Rows:
    """Frames and outputs are on the GPU. The outputs are made up, with an object for a tenth of the queries."""
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    images = _uploaded(frames, device)
    for family, processor, queries, classes in (
        ("detr", transformers.DetrImageProcessor(), 100, 92),
        ("rt-detr", transformers.RTDetrImageProcessor(), 300, 80),
    ):
        yield from _preprocessing(family, processor, images)
        outputs = detr_outputs(np.random.default_rng(0), 1, queries, classes)
        yield from _postprocessing(family, processor, *(torch.from_numpy(output).to(device) for output in outputs))


def _preprocessing(family: str, processor: Any, images: list[torch.Tensor]) -> Rows:
    def theirs(image: torch.Tensor) -> torch.Tensor:
        return processor(images=image.permute(2, 0, 1), return_tensors="pt")["pixel_values"]

    def ours(image: torch.Tensor) -> torch.Tensor:
        return preprocess(image, (width, height), preprocessing, "rgb")

    height, width = theirs(images[0]).shape[2:]
    preprocessing = Layout(family).preprocessing
    torch.testing.assert_close(ours(images[0]), theirs(images[0]), rtol=0, atol=0.02)
    for name, function in (("transformers", theirs), ("ours", ours)):
        yield f"{family} preprocessing to {width} x {height}: {name}", _timed(in_turn(function, images))


def _postprocessing(family: str, processor: Any, logits: torch.Tensor, boxes: torch.Tensor) -> Rows:
    outputs = types.SimpleNamespace(logits=logits, pred_boxes=boxes)
    activation: Any = "softmax" if family == "detr" else "sigmoid"

    def theirs(threshold: float) -> Any:
        return processor.post_process_object_detection(outputs, threshold, [_FRAME_WH[::-1]])

    def ours(threshold: float) -> tv.Detections:
        return tv.detr_detect(logits, boxes, _FRAME_WH, activation=activation, score_threshold=threshold)

    for threshold in (0.3, 0.0):
        expected = theirs(threshold)[0]["scores"].sort(descending=True).values
        torch.testing.assert_close(ours(threshold).trimmed()[0].scores, expected)
        for name, function in (("transformers", theirs), ("ours", ours)):
            yield f"{family} post-processing above {threshold}: {name}", _timed(lambda: function(threshold))


def _network_input(detector: tv.OnnxDetector, frame: np.ndarray) -> np.ndarray:
    dtype = "float16" if "16" in detector.session.get_inputs()[0].type else "float32"
    return preprocess(frame, detector.input_wh, detector.preprocessing, "rgb", dtype)


def _stock_network(model: Path, pixels: np.ndarray, has_cuda_graph: bool) -> Call:
    """A session of its own, with its input and outputs bound on the GPU."""
    onnxruntime = import_onnxruntime()
    session = onnxruntime.InferenceSession(model, providers=[(CUDA, {"enable_cuda_graph": int(has_cuda_graph)})])
    binding = session.io_binding()
    binding.bind_ortvalue_input(session.get_inputs()[0].name, onnxruntime.OrtValue.ortvalue_from_numpy(pixels, "cuda"))
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")
    return lambda: session.run_with_iobinding(binding)


def _uploaded(frames: list[np.ndarray], device: str = "cuda") -> list[torch.Tensor]:
    return [torch.from_numpy(frame).to(device) for frame in frames]


def _timed(call: Call) -> float:
    call()
    return wall_time(call, torch.cuda.synchronize if torch.cuda.is_available() else lambda: None, 0.3) / 1000


PARTS = {"gpu": on_the_gpu, "cpu": on_the_cpu, "start": first_result, "detr": detr_steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    frame = np.asarray(Image.open(args.image).convert("RGB").resize(_FRAME_WH))
    frames = [np.roll(frame, 8 * i, axis=1) for i in range(_FRAMES)]
    for part in args.parts:
        for name, milliseconds in PARTS[part](args.model, frames):
            print(f"{name:64} {milliseconds:10.3f}", flush=True)


if __name__ == "__main__":
    main()
