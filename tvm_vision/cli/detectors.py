"""The detectors of `tvm-vision detect`, each as a function from an RGB image to its detections."""

import argparse
import contextlib
import functools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

import tvm_vision as tv
from tvm_vision.detect.hog import load_hog
from tvm_vision.detect.onnx_model.errors import ProviderError

from . import model_flags
from .devices import choose_device, choose_place
from .messages import printable

_FATAL = 4
"""onnxruntime logs harmless warnings, and the errors that we report anyway."""
_FRONTAL_FACES = "haarcascade_frontalface_default.xml"


class Detection(NamedTuple):
    box: list[float]
    """x1, y1, x2, y2"""
    score: float
    label: str
    number: int | None = None
    """That of its class, where the detector has classes."""
    mask: np.ndarray | None = None
    keypoints: list[list[float]] | None = None
    rotated_box: list[float] | None = None


class Detector(NamedTuple):
    detect: Callable[[np.ndarray], list[Detection]]
    names: Sequence[str]
    """Those of its classes."""
    device: str = "the CPU"
    """Where it runs, in words."""


_NEEDS = dict.fromkeys(model_flags.ALL, "model") | {"svm": "people", "annotations": "coco"}


def choose_detector(args: argparse.Namespace) -> Detector:
    for flag, needed in _NEEDS.items():
        if getattr(args, flag) is not None and not getattr(args, needed):
            raise ValueError(f"{model_flags.spelled(flag)} goes with --{needed}")
    if args.threshold is not None and math.isnan(args.threshold):
        raise ValueError("--threshold: expected a number, got nan")
    return _model(args) if args.model else _people(args) if args.people else _cascade(args)


def _people(args: argparse.Namespace) -> Detector:
    if args.svm:
        svm, params = load_hog(args.svm)
    else:
        svm, params = _opencv("--people", "--svm").HOGDescriptor_getDefaultPeopleDetector(), tv.HogParams()
    threshold = args.threshold or 0
    return _windows(lambda image: tv.hog_detect(image, svm, params, hit_threshold=threshold), "person", args.target)


def _cascade(args: argparse.Namespace) -> Detector:
    path = args.cascade or Path(_opencv("--faces", "--cascade").data.haarcascades, _FRONTAL_FACES)
    cascade = tv.Cascade.load(path)
    neighbors = 3 if args.threshold is None else args.threshold
    if not (neighbors >= 0 and neighbors % 1 == 0):
        raise ValueError(f"--threshold: expected a whole number of neighbors, got {neighbors}")
    label = Path(path.name.removesuffix(".gz")).stem.removeprefix("haarcascade_") if args.cascade else "face"
    return _windows(lambda image: cascade.detect(image, min_neighbors=int(neighbors)), label, args.target)


def _windows(scan: Callable[[Any], tuple[Any, Any]], label: str, target: str | None) -> Detector:
    place, device = choose_place(target)

    def detect(image: np.ndarray) -> list[Detection]:
        boxes, scores = map(place.to_numpy, scan(place.from_numpy(image[..., ::-1].copy())))
        rows = zip(boxes.tolist(), scores.tolist(), strict=True)
        found = [Detection([x, y, x + w, y + h], round(score, 5), label) for (x, y, w, h), score in rows]
        return sorted(found, key=lambda detection: -detection.score)

    return Detector(detect, [label], device)


def _model(args: argparse.Namespace) -> Detector:
    if args.iou is not None and not 0 <= args.iou <= 1:
        raise ValueError(f"--iou: expected a number from 0 to 1, got {args.iou}")
    if args.max_output is not None and args.max_output < 1:
        raise ValueError(f"--max-output: expected a number of at least 1, got {args.max_output}")
    model, device = _open_model(args)
    model.preprocessing = attrs.evolve(model.preprocessing, **model_flags.given(args, model_flags.PREPROCESSING))
    options = _call_options(args, model)
    return Detector(lambda image: _detections(model(image, **options)), model.names.tolist(), device)


def _open_model(args: argparse.Namespace) -> tuple[tv.OnnxDetector, str]:
    """The model, and a description of its device."""
    options = {"names": args.names, "family": args.family, "task": args.task, "keypoint_shape": args.keypoints}
    open_on = functools.partial(tv.OnnxDetector, args.model, channel_order="rgb", input_wh=args.input_size, **options)
    is_gpu, device = choose_device(args.target)
    with contextlib.suppress(ModuleNotFoundError):  # `OnnxDetector` says what to install.
        from tvm_vision.onnx.sessions import import_onnxruntime

        import_onnxruntime().set_default_logger_severity(_FATAL)
    try:
        return open_on(target="cuda" if is_gpu else "cpu"), device
    except ProviderError as error:
        if args.target or not is_gpu:
            raise
        model = open_on(target="cpu")
        print(printable(f"tvm-vision: using the CPU, because {error}"), file=sys.stderr)
        return model, "the CPU"


def _call_options(args: argparse.Namespace, model: tv.OnnxDetector) -> dict[str, Any]:
    """They are checked now, so that a wrong flag is one error and not one for each image."""
    options = model_flags.given(args, model_flags.NMS)
    if ignored := model.layout.ignored(options):
        reason = f"{args.model} chooses its boxes itself, or has its NMS inside"
        raise ValueError(f"{model_flags.spelled(ignored[0])} would have no effect: {reason}")
    options |= {"iou_threshold": options.pop("iou", None), "max_output": args.max_output}
    if args.threshold is not None:
        options["score_threshold"] = args.threshold
    if args.classes:
        options["classes"] = model.class_numbers([word.strip() for word in args.classes.split(",")])
    return options


def _detections(found: tv.Found) -> list[Detection]:
    columns = [
        *(_rounded(found.boxes, 3), _rounded(found.scores, 5), found.labels.tolist(), found.classes.tolist()),
        *(found.masks, _rounded(found.keypoints, 3), _rounded(found.rotated_boxes, 3)),
    ]
    return [Detection._make(c if c is None else c[i] for c in columns) for i in range(len(found))]


def _rounded(values: np.ndarray | None, digits: int) -> Any:
    return None if values is None else values.astype("float64").round(digits).tolist()


def _opencv(flag: str, alternative: str) -> Any:
    """Imports OpenCV 4, for the face cascade and the people SVM that it ships. OpenCV 5 has dropped them."""
    try:
        import cv2

        cv2.HOGDescriptor_getDefaultPeopleDetector  # noqa: B018
    except (ImportError, AttributeError):
        command = "pip install 'opencv-python-headless<5'"
        raise ValueError(f"{flag} takes its model from OpenCV 4: run `{command}`, or give {alternative}") from None
    return cv2
