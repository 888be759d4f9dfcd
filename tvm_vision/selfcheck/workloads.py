"""The workloads of `tvm-vision tune`: calls of any size, on synthetic data that resembles a detector's.

An operator that has no `Form` here is tuned on its sample.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvm_vision.runtime.place import ArrayPlace
from tvm_vision.runtime.signature import check_size

from . import samples
from .run import problem
from .samples import SAMPLES, Sample, cascades, clustered_boxes, detr, heads, rois, scores, training, yolo_tasks

Generator = np.random.Generator
Maker = Callable[[Generator], Sample]

_FIELDS = {"{}": r"([1-9]\d*)", "{:g}": r"(0\.\d+|0)", "{:s}": r"(\w+)"}


class Form(NamedTuple):
    """A template for workloads that differ only in their sizes."""

    name: str
    """It begins with the operator, and has a `{}` for each size, a `{:g}` for a fraction and a `{:s}` for a word."""
    make: Callable[..., Sample]
    """Takes a generator, and then those values."""
    listed: tuple[tuple[Any, ...], ...]

    def parse(self, word: str) -> list[Any] | None:
        parts = re.split(r"({.*?})", self.name)
        match = re.fullmatch("".join(_FIELDS.get(part) or re.escape(part) for part in parts), word, re.ASCII)
        kinds = [{"{}": int, "{:g}": float, "{:s}": str}[field] for field in parts[1::2]]
        return match and [kind(text) for kind, text in zip(kinds, match.groups(), strict=True)]

    def workload(self, values: Sequence[Any]) -> tuple[str, Maker]:
        return self.name.format(*values), lambda rng: self.make(rng, *values)


FORMS: list[Form] = []


def find(words: Sequence[str]) -> dict[str, Maker]:
    """Workloads by name. A word is a prefix of listed names, or a whole name with any sizes. No words means all."""
    listed = dict(form.workload(values) for form in FORMS for values in form.listed)
    sized = {name.split()[0] for name in listed}
    listed |= {f"{operator} sample": make for operator, make in SAMPLES.items() if operator not in sized}
    found: dict[str, Maker] = {}
    for word in (" ".join(word.split()) for word in words):
        matches = {name: make for name, make in listed.items() if f"{name} ".startswith((f"{word} ", f"{word},"))}
        found |= matches or _with_own_sizes(word)
    return found or listed


def run(name: str, make: Maker, place: ArrayPlace) -> None:
    """Makes a workload's call, and raises unless its result is the reference's."""
    try:
        wrong = problem(place, name.split()[0], make)
    except (ValueError, MemoryError) as error:
        raise ValueError(f"{name}: {error}") from error
    if wrong:
        raise RuntimeError(f"{name} does not give the reference's result: {wrong}")


def _with_own_sizes(word: str) -> dict[str, Maker]:
    for form in FORMS:
        if values := form.parse(word):
            for shape in re.findall(r"(?<= )\d+(?:x\d+)*", word):
                check_size(word, list(map(int, shape.split("x"))))
            return dict([form.workload(values)])
    alike = [form.name.format(*form.listed[0]) for form in FORMS if form.name.split()[:1] == word.split()[:1]]
    advice = f"write it like {' or '.join(map(repr, alike))}, with sizes above 0" if alike else "see --list"
    raise ValueError(f"no workload starts with {word!r}: {advice}")


def _form(name: str, *listed: tuple[Any, ...]) -> Callable[[Callable[..., Sample]], Callable[..., Sample]]:
    def register(make: Callable[..., Sample]) -> Callable[..., Sample]:
        FORMS.append(Form(name, make, listed))
        return make

    return register


_SORTS = (1, 20000), (80, 10000), (1, 300000), (1, 1000000), (1, 6000000), (8000, 1000), (1000, 7000)


@_form("sort {}x{}", (80, 10000))
@_form("argsort {}x{}", *_SORTS)
def _sort(rng: Generator, rows: int, length: int) -> Sample:
    return Sample((scores(rng, rows, length) ** 4,))


@_form("topk {} of {}x{}", (100, 1, 100000), (1000, 8, 200000))
def _topk(rng: Generator, k: int, rows: int, length: int) -> Sample:
    return Sample((scores(rng, rows, length) ** 4, k))


@_form("nms {}", (1000,), (5000,), (15000,), (30000,))
def _nms(rng: Generator, n: int) -> Sample:
    return Sample((clustered_boxes(rng, n), scores(rng, n), 0.5))


@_form("soft_nms {}", (2000,))
def _soft_nms(rng: Generator, n: int) -> Sample:
    return Sample((clustered_boxes(rng, n), scores(rng, n)))


@_form("box_iou {}x{}", (4000, 4000))
def _box_iou(rng: Generator, n: int, m: int) -> Sample:
    return Sample((clustered_boxes(rng, n), clustered_boxes(rng, m)))


@_form("batched_nms {}", (5000,))
def _batched_nms(rng: Generator, n: int) -> Sample:
    return Sample((clustered_boxes(rng, n), scores(rng, n), rng.integers(5, size=n), 0.5))


@_form("multiclass_nms {}x{}x{}", (1, 8400, 80))
def _multiclass_nms(rng: Generator, batch: int, n: int, classes: int) -> Sample:
    return Sample((*_predictions(rng, batch, n, classes), 0.5), {"score_threshold": 0.25})


@_form("multiclass_nms {}x{}x{}, {} candidates", (1, 8400, 80, 8000))
def _validation_multiclass_nms(rng: Generator, batch: int, n: int, classes: int, candidates: int) -> Sample:
    """The threshold is low enough for so many scores of an image to pass."""
    boxes, confidences = _predictions(rng, batch, n, classes)
    threshold = np.quantile(confidences, max(1 - candidates / (n * classes), 0))
    return Sample((boxes, confidences, 0.5), {"score_threshold": float(threshold)})


@_form("proposal {}x{}x{}, batch {}", (38, 60, 9, 1), (38, 60, 9, 8))
def _proposal(rng: Generator, height: int, width: int, anchors: int, batch: int) -> Sample:
    """High scores gather in a few places, as they do around objects."""
    cls_prob, bbox_pred, im_info = samples.rpn_outputs(rng, batch, anchors, width, height)
    nearness = np.sin(np.arange(width) / 5) * np.cos(np.arange(height) / 4)[:, None]
    ratios = (0.5, 1, 2) if anchors % 3 == 0 else (1,)
    options = {"scales": tuple(np.geomspace(8, 32, anchors // len(ratios)).round().tolist()), "ratios": ratios}
    return Sample(((cls_prob / 4 + nearness).astype("float32"), bbox_pred / 4, im_info), options, 1e-5)


@_form("fpn_proposal {}x{}, batch {}", (800, 1216, 1), (800, 1216, 8))
def _fpn_proposal(rng: Generator, height: int, width: int, batch: int) -> Sample:
    return Sample(heads.fpn_outputs(rng, batch, width, height), {}, 1e-5)


@_form("rcnn_detect {}x{}x{}", (1, 1000, 91), (8, 1000, 91))
def _rcnn_detect(rng: Generator, batch: int, n: int, classes: int) -> Sample:
    return Sample((*heads.box_head_outputs(rng, batch, n, classes), [n] * batch), {}, 1e-5)


@_form("dense_detect {}x{}, {} classes, batch {}", (800, 1216, 91, 1))
def _dense_detect(rng: Generator, height: int, width: int, classes: int, batch: int) -> Sample:
    outputs, level_sizes = heads.dense_outputs(rng, batch, width, height, classes, per_cell=9)
    return Sample(outputs, {"level_sizes": level_sizes}, 1e-5)


@_form("region {}x{}x{}x{}, {:s}", (8, 64, 64, 255, "NHWC"))
def _region(rng: Generator, batch: int, height: int, width: int, channels: int, layout: str) -> Sample:
    if layout not in ("NCHW", "NHWC") or channels % 3 or channels < 18:
        raise ValueError("expected BxHxWxC with 3 * (5 + classes) channels, and then NCHW or NHWC")
    x = samples.yolo_head(rng, batch, 3, channels // 3 - 5, width, height)
    x = np.ascontiguousarray(x.transpose(["NCHW".index(axis) for axis in layout]))
    return Sample((x, samples.YOLO_ANCHORS[2]), {"layout": layout}, 1e-5)


@_form("yolo_detect score {:g}, batch {}", (0.25, 1), (0.001, 1), (0.25, 8), (0.001, 8))
def _yolo(rng: Generator, score: float, batch: int) -> Sample:
    outputs = [samples.yolo_head(rng, batch, 3, 80, side, side) for side in (13, 26, 52)]
    for head in outputs:
        head[:, 4::85] = rng.normal(-14, 4, head[:, 4::85].shape)
        # Scores are then equal or well apart, so that rounding cannot change their order.
        logits = head.reshape(batch, 3, 85, -1)[:, :, 4:]
        logits[...] = logits.round()
    options = {"score_threshold": score, "max_output": 10000 if score < 0.01 else 300}
    return Sample((outputs, samples.YOLO_ANCHORS, (416, 416)), options, 1e-5)


@_form("yolox_detect {}x{}, batch {}, score {:g}", (416, 416, 1, 0.001))
@_form("yolox_detect {}x{}, batch {}", (416, 416, 1))
def _yolox(rng: Generator, height: int, width: int, batch: int, score: float = 0.25) -> Sample:
    rows = sum(math.ceil(height / stride) * math.ceil(width / stride) for stride in (8, 16, 32))
    output = samples.yolox_output(rng, batch, rows, 80)
    output[..., 4], output[..., 5:] = 1, _predictions(rng, batch, rows, 80)[1]
    return Sample((output, (width, height)), {"score_threshold": score}, 1e-5)


@_form("yolov8_detect {}x{}x{}, score {:g}", (1, 84, 8400, 0.001))
@_form("yolov8_detect {}x{}x{}", (1, 84, 8400))
def _yolov8(rng: Generator, batch: int, channels: int, rows: int, score: float = 0.25) -> Sample:
    if channels < 5:
        raise ValueError("expected BxCxN with 4 + classes channels")
    return Sample((_yolov8_output(rng, batch, rows, channels - 4), (640, 640)), {"score_threshold": score}, 1e-5)


@_form("yolov8_segment {}x{}, {} classes", (1, 8400, 80))
def _yolov8_segment(rng: Generator, batch: int, rows: int, classes: int) -> Sample:
    output = yolo_tasks.with_extras(rng, _yolov8_output(rng, batch, rows, classes), 32, -1, 1)
    return Sample((output, yolo_tasks.prototypes(rng, batch, 32, 160, 160), (640, 640)), {"max_output": 100}, 1e-5)


@_form("yolov8_pose {}x{}, {} classes, score {:g}", (1, 8400, 1, 0.001))
@_form("yolov8_pose {}x{}, {} classes", (1, 8400, 1))
def _yolov8_pose(rng: Generator, batch: int, rows: int, classes: int, score: float = 0.25) -> Sample:
    output = yolo_tasks.with_extras(rng, _yolov8_output(rng, batch, rows, classes), 51, 0, 640)
    return Sample((output, (640, 640)), {"score_threshold": score}, 1e-5)


@_form("yolov8_obb {}x{}, {} classes, score {:g}", (1, 8400, 15, 0.001))
@_form("yolov8_obb {}x{}, {} classes", (1, 8400, 15))
def _yolov8_obb(rng: Generator, batch: int, rows: int, classes: int, score: float = 0.25) -> Sample:
    output = yolo_tasks.with_extras(rng, _yolov8_output(rng, batch, rows, classes), 1, -0.7, 2.3)
    return Sample((output, (640, 640)), {"score_threshold": score}, 1e-5)


def _yolov8_output(rng: Generator, batch: int, rows: int, classes: int) -> np.ndarray:
    boxes, confidences = _predictions(rng, batch, rows, classes)
    corner, other = np.split(boxes * (640 / boxes.max()), 2, -1)
    output = np.concatenate([(corner + other) / 2, other - corner, confidences], -1)
    return output.transpose(0, 2, 1).astype("float32", "C")


@_form("letterbox {}p to {}x{}, batch {}", (1080, 640, 640, 1), (1080, 640, 640, 8))
def _letterbox(rng: Generator, rows: int, height: int, width: int, batch: int) -> Sample:
    return Sample((np.stack([_frame(rng, rows, "BGR")] * batch), (width, height)))


@_form("letterbox {}p to {}x{}, antialiased", (1080, 750, 1333))
def _antialiased_letterbox(rng: Generator, rows: int, height: int, width: int) -> Sample:
    options = {"letterbox": "stretch", "mean": 0.45, "std": 0.225, "antialias": True}
    return Sample((_frame(rng, rows, "BGR"), (width, height)), options, 1e-5)


@_form("detr_detect {}x{}x{}", (1, 300, 80))
def _detr_detect(rng: Generator, batch: int, queries: int, classes: int) -> Sample:
    return Sample((*detr.detr_outputs(rng, batch, queries, classes), (1920, 1080)), {}, 1e-5)


@_form("prototype_masks {} to {}x{}", (100, 640, 640))
def _prototype_masks(rng: Generator, n: int, height: int, width: int) -> Sample:
    planes = yolo_tasks.prototypes(rng, 32, math.ceil(height / 4), math.ceil(width / 4))
    boxes = rois.proposals(rng, n, width, height)
    return Sample((rng.standard_normal((n, 32), "float32"), planes, boxes, (width, height)))


@_form("roi_align {} at {}x{} of {}x{}x{}", (300, 7, 7, 1024, 38, 63))
def _roi_align(rng: Generator, n: int, rows: int, columns: int, channels: int, height: int, width: int) -> Sample:
    features = rng.standard_normal((1, channels, height, width), "float32")
    boxes = rois.indexed_proposals(rng, 1, n, 16 * width, 16 * height)
    return Sample((features, boxes, (rows, columns), 1 / 16, 2), {}, 1e-5)


@_form("multiscale_roi_align {} at {}x{} of {}x{}x{}, batch {}", (1000, 7, 7, 256, 800, 1216, 1))
def _multiscale_roi_align(
    rng: Generator, n: int, rows: int, columns: int, channels: int, height: int, width: int, batch: int
) -> Sample:
    """The height and width are the image's."""
    features = rois.feature_pyramid(rng, batch, channels, width, height)
    boxes = rois.indexed_proposals(rng, batch, n, width, height)
    return Sample((features, boxes, (rows, columns), rois.FPN_SCALES, 2), {}, 1e-5)


@_form("paste_masks {} into {}x{}", (100, 800, 1216))
def _paste_masks(rng: Generator, n: int, height: int, width: int) -> Sample:
    return Sample((scores(rng, n, 28, 28), rois.proposals(rng, n, width, height), (width, height)))


@_form("roi_align_backward {} at {}x{} of {}x{}x{}, batch {}", (512, 7, 7, 256, 800, 1216, 2))
def _roi_align_backward(
    rng: Generator, n: int, rows: int, columns: int, channels: int, height: int, width: int, batch: int
) -> Sample:
    gradient = rng.standard_normal((batch * n, channels, rows, columns), "float32")
    boxes = rois.indexed_proposals(rng, batch, n, width, height)
    return Sample((gradient, boxes, batch, *training.level_sizes(width, height), rois.FPN_SCALES, 2), {}, 1e-5)


@_form("match_boxes {} targets in {}x{}, batch {}", (20, 800, 1216, 2))
def _match_boxes(rng: Generator, count: int, height: int, width: int, batch: int) -> Sample:
    anchors, targets = training.pyramid_anchors(width, height), training.target_boxes(rng, batch, count, width, height)
    return Sample((anchors, targets, np.full(batch, count, "int32"), 0.7, 0.3), {"allow_low_quality": True})


@_form("task_aligned_assign {} targets at {}, {} classes, batch {}", (20, 640, 80, 16))
def _task_aligned_assign(rng: Generator, count: int, side: int, classes: int, batch: int) -> Sample:
    return Sample(training.assignment_inputs(rng, batch, side, classes, count), {}, 1e-5)


@_form("integral_image {}x{}x{}", (1, 1080, 1920), (1, 2160, 3840), (10000, 24, 24))
def _integral(rng: Generator, count: int, height: int, width: int) -> Sample:
    return Sample((cascades.textures(rng, count, width, height),))


@_form("hog_scores {}p {:s}", (1080, "grey"), (1080, "BGR"))
def _hog_scores(rng: Generator, height: int, color_format: str) -> Sample:
    return Sample((_frame(rng, height, color_format), samples.linear_svm(rng)), {}, 1e-5)


@_form("hog {}p {:s}", (360, "grey"))
def _hog(rng: Generator, height: int, color_format: str) -> Sample:
    return Sample((_frame(rng, height, color_format),), {}, 1e-5)


@_form("hog {} crops of {}x{}", (400, 128, 64), (2000, 128, 64))
def _hog_of_crops(rng: Generator, count: int, height: int, width: int) -> Sample:
    return Sample((cascades.textures(rng, count, width, height)[..., None],), {}, 1e-5)


@_form("hog_detect {}p {:s}", (360, "grey"))
def _hog_detect(rng: Generator, height: int, color_format: str) -> Sample:
    return Sample((_frame(rng, height, color_format), samples.linear_svm(rng)), {"hit_threshold": 0.3}, 1e-5)


@_form("cascade_detect {}p", (360,))
def _cascade_detect(rng: Generator, height: int) -> Sample:
    cascade = cascades.random_cascade(rng, (24, 24), (3, 5, 7, 9, 11, 13, 15, 17, 19, 21))
    return Sample((cascades.textures(rng, 1, height * 16 // 9, height)[0], cascade))


@_form("haar_features {}x{}", (4000, 5000))
def _haar_features(rng: Generator, features: int, patches: int) -> Sample:
    return Sample(cascades.haar_inputs(rng, features, patches, 24))


@_form("best_stumps {}x{}", (4000, 5000))
def _best_stumps(rng: Generator, features: int, patches: int) -> Sample:
    return Sample(cascades.stump_inputs(rng, features, patches))


def _predictions(rng: Generator, batch: int, n: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Boxes [B, N, 4] and scores [B, N, C]. As in a real output, about 3% of the boxes are confident of one class."""
    boxes = np.stack([clustered_boxes(rng, n) for _ in range(batch)])
    is_confident = (rng.random((batch, n, 1)) < 0.03) & (
        rng.integers(min(classes, 6), size=(batch, n, 1)) == range(classes)
    )
    return boxes, scores(rng, batch, n, classes) * np.where(is_confident, 1, 0.002).astype("float32")


def _frame(rng: Generator, height: int, color_format: str) -> np.ndarray:
    """An image of 16:9."""
    if color_format not in ("grey", "BGR"):
        raise ValueError(f"expected grey or BGR, got {color_format!r}")
    return samples.random_image(rng, height * 16 // 9, height, *[3] * (color_format == "BGR"))
