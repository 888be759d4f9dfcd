"""A whole Faster R-CNN in one Relay graph, from convolutions to final detections.

Run it with the Python that has Relay. It compiles tvm_vision's operators, builds the graph for each target, and runs
it on each device that is present. The weights are random, so the detections show only that the targets agree.
"""

import argparse
import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tvm
from tvm import relay
from tvm.contrib import graph_executor
from tvm.contrib.cuda_graph.cuda_graph_executor import GraphModuleCudaGraph

import tvm_vision as tv

WIDTH, HEIGHT = 1000, 600
STRIDE = 16
SCALES, RATIOS = (8.0, 16.0, 32.0), (0.5, 1.0, 2.0)
PROPOSALS = 300
POOLED_SIZE = 7
CLASSES = 21
ANCHORS = len(SCALES) * len(RATIOS)

BACKBONE = {"conv1": (16, 3, 3, 3), "conv2": (32, 16, 3, 3), "conv3": (64, 32, 3, 3), "conv4": (128, 64, 3, 3)}
HEADS = {
    "rpn": (128, 128, 3, 3),
    "rpn_scores": (2 * ANCHORS, 128, 1, 1),
    "rpn_deltas": (4 * ANCHORS, 128, 1, 1),
    "hidden": (256, 128 * POOLED_SIZE**2),
    "class_scores": (CLASSES, 256),
    "class_deltas": (4 * CLASSES, 256),
}
OPERATORS = "proposal", "roi_align", "rcnn_detect:has_count=false"
OUTPUTS = "boxes", "scores", "classes", "count"

Arrays = dict[str, np.ndarray]


def random_weights(rng: np.random.Generator) -> Arrays:
    """He initialization, which is scaled down where a layer predicts box deltas."""
    weights = {}
    for name, shape in (BACKBONE | HEADS).items():
        deviation = math.sqrt(2 / math.prod(shape[1:])) * (0.1 if name.endswith("deltas") else 1)
        weights[name] = rng.normal(0, deviation, shape).astype("float32")
    return weights


def detector(ops: tv.relay.Library, weights: Arrays) -> tvm.IRModule:
    def conv(x: relay.Expr, name: str, stride: int = 1) -> relay.Expr:
        channels, _, side, _ = weights[name].shape
        weight = relay.const(weights[name])
        return relay.nn.conv2d(x, weight, strides=stride, padding=side // 2, channels=channels, kernel_size=side)

    def dense(x: relay.Expr, name: str) -> relay.Expr:
        return relay.nn.dense(x, relay.const(weights[name]))

    image = features = relay.var("image", shape=(1, 3, HEIGHT, WIDTH))
    for name in BACKBONE:
        features = relay.nn.relu(conv(features, name, stride=2))

    # The first stage uses Relay's own operators, as an imported model would. The pass replaces them below.
    rpn = relay.nn.relu(conv(features, "rpn"))
    rois = relay.vision.proposal(
        cls_prob=relay.sigmoid(conv(rpn, "rpn_scores")),
        bbox_pred=conv(rpn, "rpn_deltas"),
        im_info=relay.const([[HEIGHT, WIDTH, 1]], "float32"),
        scales=SCALES,
        ratios=RATIOS,
        feature_stride=STRIDE,
        threshold=0.7,
        rpn_pre_nms_top_n=6000,
        rpn_post_nms_top_n=PROPOSALS,
        rpn_min_size=16,
        iou_loss=False,
    )
    pooled = relay.vision.roi_align(features, rois, (POOLED_SIZE, POOLED_SIZE), 1 / STRIDE, sample_ratio=2)

    # Relay has no operator for the second stage's softmax, decoding and NMS, so this calls ours by name.
    hidden = relay.nn.relu(dense(relay.nn.batch_flatten(pooled), "hidden"))
    proposals = relay.expand_dims(relay.strided_slice(rois, [1], [5], axes=[1]), 0)
    found = ops.rcnn_detect(dense(hidden, "class_scores"), dense(hidden, "class_deltas"), proposals, (WIDTH, HEIGHT))

    outputs = relay.Tuple([getattr(found, name) for name in OUTPUTS])
    return tv.relay.UseVisionOps(ops)(tvm.IRModule.from_expr(relay.Function([image], outputs)))


def compile_operators(compiler: str, targets: list[str], folder: Path) -> tv.relay.Library:
    flags = [f"--target={target}" for target in targets]
    subprocess.run([compiler, "compile", *OPERATORS, *flags, "-o", folder], check=True)
    return tv.relay.load(folder)


def build(module: tvm.IRModule, target: str, path: Path) -> tvm.runtime.Module:
    """Exports the graph, and loads it back as a deployed program would."""
    kind, _, arch = target.partition(":")
    relay_target = tvm.target.Target(f"cuda -arch={arch}" if kind == "cuda" else "llvm", host="llvm")
    with tvm.transform.PassContext(opt_level=3):
        if kind == "cuda":  # Without tuning logs, Relay's NCHW convolutions run with one thread per block.
            module = relay.transform.ConvertLayout({"nn.conv2d": ["NHWC", "HWIO"]})(module)
        relay.build(module, relay_target).export_library(path)
    return tvm.runtime.load_module(str(path))


def device_for(target: str) -> tvm.runtime.Device | None:
    if not target.startswith("cuda"):
        return tvm.cpu()
    gpu = tvm.cuda()
    return gpu if gpu.exist and target == f"cuda:sm_{gpu.compute_version.replace('.', '')}" else None


def executors(library: tvm.runtime.Module, device: tvm.runtime.Device) -> dict[str, graph_executor.GraphModule]:
    found = {"graph executor": graph_executor.GraphModule(library["default"](device))}
    if device == tvm.cuda() and tvm.get_global_func("tvm.graph_executor_cuda_graph.create", allow_missing=True):
        found["CUDA graph"] = GraphModuleCudaGraph(library["cuda_graph_create"](device))
    return found


def latency(run: Callable[[], None], device: tvm.runtime.Device) -> float:
    """The median time of a synchronized run, in milliseconds."""
    times: list[float] = []
    while sum(times) < 0.2:
        start = time.perf_counter()
        run()
        device.sync()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def check_agreement(found: Arrays, expected: Arrays) -> None:
    """Convolutions round differently on each target, so boxes and scores are equal only within a tolerance."""
    for name in OUTPUTS:
        np.testing.assert_allclose(found[name], expected[name], atol=0.01 if name == "boxes" else 1e-5, err_msg=name)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", metavar="TARGET", help="cpu, or an architecture such as cuda:sm_90")
    parser.add_argument("--compiler", default="tvm-vision", help="that command, in tvm_vision's own environment")
    parser.add_argument("-o", "--output", required=True, type=Path, help="a folder for the operators and the graphs")
    args = parser.parse_args()
    if "cuda" in args.targets:
        parser.error("Relay builds for one GPU architecture: name it, as in cuda:sm_90")
    return args


def main() -> None:
    args = parse_arguments()
    os.environ.setdefault("TOPHUB_LOCATION", "NONE")  # Otherwise Relay downloads tuning logs.
    rng = np.random.default_rng(0)
    weights = random_weights(rng)
    image = rng.standard_normal((1, 3, HEIGHT, WIDTH), "float32")
    module = detector(compile_operators(args.compiler, args.targets, args.output / "ops"), weights)

    results: list[Arrays] = []
    for target in args.targets:
        path = args.output / f"{target.replace(':', '-')}.so"
        library = build(module, target, path)
        if (device := device_for(target)) is None:
            print(f"{target}: built {path}, and found no device to run it on")
            continue
        for name, executor in executors(library, device).items():
            executor.run(image=image)
            # TVM warms a CUDA graph up on the default stream, and replays it on another that does not wait for that.
            device.sync()
            milliseconds = latency(executor.run, device)
            results.append({output: executor.get_output(i).numpy() for i, output in enumerate(OUTPUTS)})
            check_agreement(results[-1], results[0])
            print(f"{target}, {name}: {results[-1]['count'][0]} detections in {milliseconds:.2f} ms")
    if results:
        np.savez(args.output / "detections.npz", **results[0])


if __name__ == "__main__":
    main()
