"""The detectors of `tvm-vision detect`, each as a function from an RGB image to its detections."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tvm_vision as tv
from tvm_vision.detect.hog import load_hog
from tvm_vision.runtime.place import ArrayPlace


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


_NEEDS = {
    **dict.fromkeys(("iou", "names", "classes", "family", "task", "keypoints"), "model"),
    **{"svm": "people", "annotations": "coco"},
}


def choose_detector(args: argparse.Namespace, place: ArrayPlace) -> Detector:
    for flag, needed in _NEEDS.items():
        if getattr(args, flag) is not None and not getattr(args, needed):
            raise ValueError(f"--{flag} goes with --{needed}")
    if args.threshold is not None and math.isnan(args.threshold):
        raise ValueError("--threshold: expected a number, got nan")
    if args.model:
        return _model(args, place)
    if args.people:
        if args.svm:
            svm, params = load_hog(args.svm)
        else:
            svm, params = _opencv("--people", "--svm").HOGDescriptor_getDefaultPeopleDetector(), tv.HogParams()
        threshold = args.threshold or 0
        return _windows(lambda image: tv.hog_detect(image, svm, params, hit_threshold=threshold), "person", place)
    path = args.cascade or Path(
        _opencv("--faces", "--cascade").data.haarcascades, "haarcascade_frontalface_default.xml"
    )
    cascade, neighbours = tv.Cascade.load(path), 3 if args.threshold is None else args.threshold
    if not (neighbours >= 0 and neighbours % 1 == 0):
        raise ValueError(f"--threshold: expected a whole number of neighbours, got {neighbours}")
    label = Path(path.name.removesuffix(".gz")).stem.removeprefix("haarcascade_") if args.cascade else "face"
    return _windows(lambda image: cascade.detect(image, min_neighbors=int(neighbours)), label, place)


def _windows(scan: Callable[[Any], tuple[Any, Any]], label: str, place: ArrayPlace) -> Detector:
    def detect(image: np.ndarray) -> list[Detection]:
        boxes, scores = map(place.to_numpy, scan(place.from_numpy(image[..., ::-1].copy())))
        rows = zip(boxes.tolist(), scores.tolist(), strict=True)
        found = [Detection([x, y, x + w, y + h], round(score, 5), label) for (x, y, w, h), score in rows]
        return sorted(found, key=lambda detection: -detection.score)

    return Detector(detect, [label])


def _model(args: argparse.Namespace, place: ArrayPlace) -> Detector:
    from tvm_vision.detect.onnx_model import OnnxDetector

    thresholds = 0.25 if args.threshold is None else args.threshold, 0.45 if args.iou is None else args.iou
    if not 0 <= thresholds[1] <= 1:
        raise ValueError(f"--iou: expected a number from 0 to 1, got {args.iou}")
    claims = {"names": args.names, "family": args.family, "task": args.task, "keypoint_shape": args.keypoints}
    model = OnnxDetector(args.model, place.target, **claims)
    classes = args.classes and model.class_numbers([word.strip() for word in args.classes.split(",")])

    def detect(image: np.ndarray) -> list[Detection]:
        found = model(image, *thresholds, classes=classes or None)
        columns = [
            *(_rounded(found.boxes, 3), _rounded(found.scores, 5), found.labels.tolist(), found.classes.tolist()),
            *(found.masks, _rounded(found.keypoints, 3), _rounded(found.rotated_boxes, 3)),
        ]
        return [Detection._make(c if c is None else c[i] for c in columns) for i in range(len(found.boxes))]

    return Detector(detect, model.names.tolist())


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
