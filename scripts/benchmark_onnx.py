"""Times stock onnxruntime sessions against `tvm_vision.onnx.session`, in milliseconds, and compares their results.

Inputs and outputs stay on the device, by I/O binding. Each figure is a median, and includes the synchronization.
"""

import argparse
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import model_builders
import numpy as np
import onnx
import torch
from benchmarks.timing import interleaved_medians
from PIL import Image

import tvm_vision as tv
from tvm_vision.onnx.sessions import CPU, CUDA, import_onnxruntime

onnxruntime = import_onnxruntime()

INPUT_WH, FRAME_WH = (640, 640), (1920, 1080)
NMS = """nms (float[B, N, 4] boxes, float[B, C, N] scores) => (int64[M, 3] selected)
    <int64[1] limit = {%d}, float[1] iou = {0.45}, float[1] threshold = {%g}> {
    selected = NonMaxSuppression<center_point_box = 1>(boxes, scores, limit, iou, threshold)
}"""
TOP_K = "top (float[R, N] x) => (float[] v, int64[] i) <int64[1] k = {%d}> { v, i = TopK(x, k) }"
ROI_ALIGN = """pool (float[1, C, H, W] x, float[K, 4] rois, int64[K] images) => (float[] y) {
    y = RoiAlign<output_height = %d, output_width = %d, sampling_ratio = %d, spatial_scale = 0.25>(x, rois, images)
}"""
TOP_K_SIZES = (
    *((1, 100, 5), (1, 1000, 5), (32, 1000, 5), (1, 8400, 300), (8, 24000, 300), (1, 200_000, 1000)),
    *((1, 5000, 5000), (8400, 80, 1), (8400, 80, 5), (4096, 8, 2), (64, 128_256, 50)),
)
"""Rows, their length, and k."""
ROI_ALIGN_SIZES = (
    (1000, 256, 7, 2),
    (250, 256, 7, 2),
    (100, 256, 14, 2),
    (300, 256, 7, 0),
    (5, 256, 7, 2),
    (300, 64, 7, 2),
    (300, 16, 7, 2),
    (300, 3, 7, 2),
)
"""Boxes, channels, the side of the output, and the sampling ratio."""


class Row(NamedTuple):
    name: str
    stock: float
    ours: float
    agreement: str


class Bound:
    """A session with its inputs and outputs on the device."""

    def __init__(self, session: Any, arrays: Sequence[np.ndarray], outputs: Sequence[np.ndarray] = ()) -> None:
        """A CUDA graph needs `outputs` of the right shapes beforehand."""
        self._session, self._binding = session, session.io_binding()
        device = "cuda" if CUDA in session.get_providers() else "cpu"
        self.inputs = [onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(a), device) for a in arrays]
        for declared, value in zip(session.get_inputs(), self.inputs, strict=True):
            self._binding.bind_ortvalue_input(declared.name, value)
        for declared in session.get_outputs():
            self._binding.bind_output(declared.name, device)
        for declared, array in zip(session.get_outputs(), outputs, strict=False):
            self._binding.bind_ortvalue_output(declared.name, onnxruntime.OrtValue.ortvalue_from_numpy(array, device))

    def __call__(self) -> None:
        self._session.run_with_iobinding(self._binding)

    def results(self) -> list[np.ndarray]:
        self()
        return self._binding.copy_outputs_to_cpu()


class Bench:
    def __init__(self, provider: str, repeats: int, image: Path) -> None:
        self.provider, self.repeats, self.image = provider, repeats, Image.open(image).convert("RGB")

    def pixels(self, size_wh: Sequence[int]) -> np.ndarray:
        """The image, resized, as floats [3, H, W] from 0 to 1."""
        width, height = size_wh
        return np.asarray(self.image.resize((width, height)), "float32").transpose(2, 0, 1) / np.float32(255)

    def compare(
        self, name: str, model: Path | bytes, *arrays: np.ndarray, reference: str | None = None, **options: bool
    ) -> Row:
        """Results are compared with the `reference` provider's, by default with those of the one that is timed."""
        ours = Bound(tv.onnx.session(model, [self.provider], **options), arrays)
        stock = Bound(onnxruntime.InferenceSession(model, providers=[self.provider]), arrays)
        expected = Bound(onnxruntime.InferenceSession(model, providers=[reference]), arrays) if reference else stock
        return self.time(name, stock, ours, agreement(ours.results(), expected.results()))

    def time(self, name: str, stock: Bound, ours: Bound, agreed: str) -> Row:
        times = interleaved_medians({"stock": stock, "ours": ours}, lambda: None, self.repeats)
        return Row(name, times["stock"] / 1000, times["ours"] / 1000, agreed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="what the models are run on")
    parser.add_argument("models", type=Path, nargs="*", help="detectors with NMS inside, and one RGB input from 0 to 1")
    parser.add_argument("--yolov8", type=Path, metavar="MODEL", help="a 640 x 640 YOLOv8 without NMS")
    parser.add_argument("--faster-rcnn", type=Path, metavar="FILE", help="its export, which is made if missing")
    parser.add_argument("--operators", action="store_true", help="also time TopK and RoiAlign, on random data")
    parser.add_argument("--cpu", action="store_true", help="time them on the CPU instead of CUDA")
    parser.add_argument("--repeats", type=int, default=50, help="how many runs each median is of")
    args = parser.parse_args()
    if not (args.cpu or CUDA in onnxruntime.get_available_providers()):
        sys.exit("this onnxruntime has no CUDA provider: install onnxruntime-gpu, or try --cpu")
    bench = Bench(CPU if args.cpu else CUDA, args.repeats, args.image)
    groups = [whole_models(bench, args.models)]
    groups += [faster_rcnn(bench, args.faster_rcnn)] if args.faster_rcnn else []
    groups += [nms_alone(bench, args.yolov8), whole_frame(bench, args.yolov8)] if args.yolov8 else []
    groups += [other_operators(bench)] if args.operators else []
    print("| Model | Stock | Ours | Results |\n| --- | ---: | ---: | --- |")
    for name, stock, ours, agreed in (row for group in groups for row in group):
        print(f"| {name} | {stock:.3f} | {ours:.3f} | {agreed} |", flush=True)
    return 0


def agreement(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str:
    pairs = list(zip(found, expected, strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        return f"shapes {[a.shape for a in found]} instead of {[b.shape for b in expected]}"
    difference = max(np.abs(a.astype("float64") - b).max(initial=0) for a, b in pairs)
    return f"differ by up to {difference:.2g}" if difference else "equal"


def parse(text: str) -> bytes:
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}').SerializeToString()


def whole_models(bench: Bench, paths: Sequence[Path]) -> Iterator[Row]:
    for path in paths:
        axes = onnx.load(path, load_external_data=False).graph.input[0].type.tensor_type.shape.dim
        pixels = bench.pixels([axis.dim_value or INPUT_WH[0] for axis in (axes[-1], axes[-2])])
        yield bench.compare(path.name, path, pixels[None] if len(axes) == 4 else pixels)


def faster_rcnn(bench: Bench, path: Path) -> Iterator[Row]:
    """With the seeded weights and the image of `benchmark_models.py`."""
    image = model_builders.random_image()
    if not path.exists():
        device = "cuda" if bench.provider == CUDA else "cpu"
        model = model_builders.build("fasterrcnn", device)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, ([image.to(device)],), path, dynamo=False, opset_version=17)
    yield bench.compare("Faster R-CNN, ResNet-50 FPN", path, image.numpy())
    yield bench.compare("The same, with replace_roi_align", path, image.numpy(), replace_roi_align=True)


def nms_alone(bench: Bench, yolov8: Path) -> Iterator[Row]:
    """On the network's real output."""
    (output,) = Bound(tv.onnx.session(yolov8, [bench.provider]), [bench.pixels(INPUT_WH)[None]]).results()
    boxes, scores = output[:, :4].transpose(0, 2, 1), output[:, 4:]
    for batch, limit, threshold in ((1, 300, 0.25), (8, 300, 0.25), (8, 2**63 - 1, 0.25), (1, 2**63 - 1, 0.001)):
        name = f"NonMaxSuppression, 8400 x 80, batch {batch}, limit {limit:.3g}, scores over {threshold}"
        yield bench.compare(name, parse(NMS % (limit, threshold)), boxes.repeat(batch, 0), scores.repeat(batch, 0))
    best = scores.max(1, keepdims=True)
    yield bench.compare("NonMaxSuppression, 8400 x 1, every box", parse(NMS % (2**63 - 1, -1)), boxes, best)


class Preprocess(torch.nn.Module):
    def forward(self, frame: Any) -> Any:
        return tv.letterbox(frame, INPUT_WH)


class Postprocess(torch.nn.Module):
    def forward(self, output: Any) -> Any:
        return tuple(tv.yolov8_detect(output, INPUT_WH, image_wh=FRAME_WH))


def whole_frame(bench: Bench, yolov8: Path) -> Iterator[Row]:
    """The stock network alone, against a model that also holds our `letterbox` and `yolov8_detect`."""
    frame = np.asarray(bench.image.resize(FRAME_WH))[..., ::-1].copy()
    pixels = Preprocess()(frame)
    (output,) = Bound(tv.onnx.session(yolov8, [bench.provider]), [pixels]).results()
    expected = Postprocess()(output)
    model = chained(exported(Preprocess(), frame), onnx.load(yolov8), exported(Postprocess(), output))
    providers = [(CUDA, {"enable_cuda_graph": 1})] if bench.provider == CUDA else [CPU]
    stock = Bound(onnxruntime.InferenceSession(yolov8, providers=providers), [pixels], [output])
    ours = Bound(tv.onnx.session(model, providers), [np.zeros_like(frame)], [np.zeros_like(a) for a in expected])
    for _ in range(3):  # The graph is captured on a black frame, so the results are those of a replay.
        stock()
        ours()
    ours.inputs[0].update_inplace(frame)
    name = "YOLOv8 alone, against a 1080p frame to detections" + ", in CUDA graphs" * (bench.provider == CUDA)
    yield bench.time(name, stock, ours, agreement(ours.results(), expected))


def exported(module: torch.nn.Module, example: np.ndarray) -> onnx.ModelProto:
    return torch.onnx.export(module.eval(), (torch.from_numpy(example),), verbose=False).model_proto


def chained(before: onnx.ModelProto, network: onnx.ModelProto, after: onnx.ModelProto) -> onnx.ModelProto:
    """Each model feeds the next. The outer two hold only our nodes, so the network's opset serves all."""
    graphs = onnx.compose.add_prefix_graph(before.graph, "before/"), network.graph
    graph = onnx.compose.merge_graphs(*graphs, [(graphs[0].output[0].name, network.graph.input[0].name)])
    last = onnx.compose.add_prefix_graph(after.graph, "after/")
    graph = onnx.compose.merge_graphs(graph, last, [(graph.output[0].name, last.input[0].name)])
    opsets = [*network.opset_import, *(entry for entry in before.opset_import if entry.domain)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=network.ir_version)


def other_operators(bench: Bench) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for rows, length, k in TOP_K_SIZES:
        # onnxruntime's CUDA kernel does not order ties as ONNX says.
        values = rng.random((rows, length), "float32")
        yield bench.compare(f"TopK {k} of {rows} x {length}", parse(TOP_K % k), values, reference=CPU)
    for count, channels, side, ratio in ROI_ALIGN_SIZES:
        corners = rng.uniform(0, 650, (count, 2))
        rois = np.hstack([corners, corners + rng.uniform(16, 150, (count, 2))]).astype("float32")
        arrays = rng.random((1, channels, 200, 200), "float32"), rois, np.zeros(count, "int64")
        name = f"RoiAlign of {count} boxes in {channels} channels to {side} x {side}, sampling_ratio={ratio}"
        yield bench.compare(name, parse(ROI_ALIGN % (side, side, ratio)), *arrays, replace_roi_align=True)


if __name__ == "__main__":
    sys.exit(main())
