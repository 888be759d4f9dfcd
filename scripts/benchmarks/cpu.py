"""The CPU schedules against NumPy, torchvision, onnxruntime and OpenCV 4. Each may use every core."""

import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnx
import skimage.data
import torch
import torchvision

import tvm_vision as tv
from tvm_vision.selfcheck.samples import clustered_boxes, random_image, scores

from .cascades import photographs
from .frames import Frames, compared
from .frames_to_results import sparse_output
from .suppression import as_columns, check_kept
from .timing import Call, wall_time
from .workload import require, seeded

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

_HAAR_FACES = cv2.data.haarcascades + "haarcascade_frontalface_default.xml"
_SECONDS = 4
_ROUND_SECONDS = 0.02
_MIN_ROUNDS = 5
_INPUT = (640, 640)
_SCORE = 0.25
_IOU = 0.45


class Pair(NamedTuple):
    ours: Call
    baseline_name: str
    baseline: Call
    agree: Callable[[Any, Any], bool] = np.array_equal


def _argsort(rows: int, length: int) -> Pair:
    x = scores(seeded(), rows, length)
    return Pair(partial(tv.argsort, x), "NumPy", partial(np.argsort, x, kind="stable"))


def _topk(k: int, rows: int, length: int) -> Pair:
    x = torch.from_numpy(seeded().standard_normal((rows, length), "float32"))
    return Pair(partial(tv.topk, x, k), "PyTorch", partial(torch.topk, x, k), lambda a, b: torch.equal(a[0], b[0]))


def _batched_nms(n: int, classes: int) -> Pair:
    """No two scores are equal, since torchvision does not define their order."""
    rng = seeded()
    arrays = clustered_boxes(rng, n), (rng.permutation(n) / n).astype("float32"), rng.integers(classes, size=n)
    inputs = *map(torch.from_numpy, arrays), 0.5
    return Pair(partial(tv.batched_nms, *inputs), "torchvision", partial(torchvision.ops.batched_nms, *inputs))


def _onnxruntime_nms(boxes: np.ndarray, values: np.ndarray, iou: float, threshold: float) -> Call:
    """For boxes [1, N, 4] and scores [1, C, N]."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        nms (float[1, N, 4] boxes, float[1, C, N] scores) => (int64[K, 3] kept)
        <int64 most = {{{boxes.shape[1]}}}, float iou = {{{iou}}}, float threshold = {{{threshold}}}>
        {{ kept = NonMaxSuppression(boxes, scores, most, iou, threshold) }}""")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return partial(session.run, None, {"boxes": boxes, "scores": values})


def _nms(n: int) -> Pair:
    boxes = clustered_boxes(seeded(), n)
    values = scores(seeded(), n)
    baseline = _onnxruntime_nms(boxes[None], values[None, None], 0.5, -1.0)
    return Pair(
        partial(tv.nms, boxes, values, 0.5), "onnxruntime", baseline, lambda a, b: np.array_equal(a, b[0][:, 2])
    )


def _keeps(found: Any, rows: np.ndarray) -> bool:
    """Whether one image's detections are these rows, in any order."""
    return len(rows) > 0 and sorted(found.indices[0, : found.count[0]]) == sorted(rows)


def _multiclass_nms(layout: Callable[[np.ndarray], np.ndarray]) -> Pair:
    output = sparse_output(80)
    centers, sizes = output[0, :2].T, output[0, 2:4].T
    boxes = np.ascontiguousarray(np.hstack([centers - sizes / 2, centers + sizes / 2])[None])
    ours = partial(tv.multiclass_nms, boxes, layout(output[:, 4:].swapaxes(1, 2)), _IOU, score_threshold=_SCORE)
    baseline = _onnxruntime_nms(boxes, output[:, 4:], _IOU, _SCORE)
    return Pair(ours, "onnxruntime", baseline, lambda a, b: _keeps(a, b[0][:, 2]))


def _yolov8_detect() -> Pair:
    output = sparse_output(80)

    def baseline() -> np.ndarray:
        values = output[0, 4:]
        best = values.max(0)
        rows = np.flatnonzero(best > _SCORE)
        boxes = output[0, :4, rows]
        boxes[:, :2] -= boxes[:, 2:] / 2
        return rows[cv2.dnn.NMSBoxesBatched(boxes, best[rows], values[:, rows].argmax(0), _SCORE, _IOU)]

    ours = partial(tv.yolov8_detect, output, _INPUT, score_threshold=_SCORE, iou_threshold=_IOU)
    return Pair(ours, "NumPy, OpenCV", baseline, _keeps)


def _letterbox() -> Pair:
    frame = random_image(seeded(), 1920, 1080, 3)

    def baseline() -> np.ndarray:
        """This is faster than `blobFromImage`."""
        padded = cv2.copyMakeBorder(cv2.resize(frame, (640, 360)), 140, 140, 0, 0, cv2.BORDER_CONSTANT, value=[114] * 3)
        return np.multiply(np.stack(cv2.split(padded)[::-1]), 1 / 255, dtype="float32")[None]

    return Pair(partial(tv.letterbox, frame, _INPUT), "OpenCV, NumPy", baseline, np.allclose)


def _integral() -> Pair:
    image = photographs()
    return Pair(partial(tv.integral_image, image), "OpenCV", partial(cv2.integral, image))


def _same_boxes(ours: Any, theirs: Any) -> bool:
    return sorted(ours[0].tolist()) == sorted(np.reshape(theirs[0], (-1, 4)).tolist())


def _hog(*channels: int) -> Pair:
    image = photographs()
    svm = cv2.HOGDescriptor_getDefaultPeopleDetector()
    hog = cv2.HOGDescriptor()
    image = np.dstack([image, image[::-1], image // 2]) if channels else image
    hog.setSVMDetector(svm)
    return Pair(partial(tv.hog_detect, image, svm), "OpenCV", partial(hog.detectMultiScale, image), _same_boxes)


def _portrait() -> np.ndarray:
    """Gray, 512 wide and 600 high."""
    return cv2.resize(cv2.cvtColor(skimage.data.astronaut()[:, 12:449], cv2.COLOR_RGB2GRAY), (512, 600))


def _cascade(make_image: Callable[[], np.ndarray], path: str = _HAAR_FACES) -> Pair:
    """OpenCV is given our copy of the file, since it cannot read scikit-image's."""
    image = make_image()
    cascade = tv.Cascade.load(path)
    with tempfile.TemporaryDirectory() as folder:
        cascade.save(f"{folder}/cascade.xml")
        baseline = partial(cv2.CascadeClassifier(f"{folder}/cascade.xml").detectMultiScale2, image)
    return Pair(partial(cascade.detect, image), "OpenCV", baseline, _same_boxes)


FRAMES = [
    Frames(
        "nms of 5 to 125 boxes, as columns",
        (5, 125),
        lambda rng, n: (*as_columns(rng, n, "cpu"), 0.5),
        tv.nms,
        check_kept,
        {"torchvision": torchvision.ops.nms},
    )
]
WORKLOADS: dict[str, Callable[[], Pair]] = {
    **{f"argsort f32 {r}x{n}": partial(_argsort, r, n) for r, n in ((1, 21546), (80, 10647), (1, 1048576))},
    **{
        f"topk {k} of {r}x{n}": partial(_topk, k, r, n)
        for k, r, n in ((5, 256, 365), (5, 32, 1000), (300, 1, 8400), (50, 64, 128256))
    },
    **{f"batched_nms {n} in 80 classes": partial(_batched_nms, n, 80) for n in (10000, 30000)},
    **{f"nms {n}": partial(_nms, n) for n in (1000, 6000, 20000)},
    "multiclass_nms 8400x80, 20 objects": partial(_multiclass_nms, np.ascontiguousarray),
    "multiclass_nms 8400x80, 20 objects, transposed scores": partial(_multiclass_nms, np.asarray),
    "yolov8_detect 8400x80, 20 objects": _yolov8_detect,
    "letterbox 1080p to 640x640": _letterbox,
    "integral 1x1080x1920": _integral,
    "hog 1080p gray, 44 levels": _hog,
    "hog 1080p BGR, 44 levels": partial(_hog, 3),
    "cascade frontalface_default 1080p, scale 1.1": partial(_cascade, photographs),
    "cascade frontalface_default 512x600 portrait": partial(_cascade, _portrait),
    "cascade LBP frontalface 1080p": partial(_cascade, photographs, skimage.data.lbp_frontal_face_cascade_filename()),
}


def _interleaved(pair: Pair) -> list[float]:
    """Our median and the baseline's. They alternate in short rounds, which spreads the machine's noise over both."""
    rounds: list[list[float]] = []
    end = time.perf_counter() + _SECONDS
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < end:
        rounds.append([wall_time(call, lambda: None, _ROUND_SECONDS) for call in (pair.ours, pair.baseline)])
    return np.median(rounds, 0).tolist()


def measure(names: Sequence[str]) -> dict[str, Any]:
    frames = [{"name": row.name, **row.compile().measure(lambda: None)} for row in FRAMES if row.name in names]
    rows = []
    for name in filter(names.__contains__, WORKLOADS):
        print(f"measuring {name}", file=sys.stderr, flush=True)
        pair = WORKLOADS[name]()
        require(pair.agree(pair.ours(), pair.baseline()), f"{name}: the results differ")
        us, baseline_us = _interleaved(pair)
        rows.append({"name": name, **compared({"us": us}, {pair.baseline_name: {"us": baseline_us}})})
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["CPU"]
    libraries = {"NumPy": np, "PyTorch": torch, "onnxruntime": onnxruntime, "OpenCV": cv2}
    versions = ", ".join(f"{name} {library.__version__}" for name, library in libraries.items())
    processor = f"{models[0]}, {len(os.sched_getaffinity(0))} cores"
    return {"processor": processor, "versions": versions, "frames": frames, "rows": rows}
