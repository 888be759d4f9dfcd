"""A pickle names the module of each class and function in it. This forwards the names of earlier releases."""

import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_HOMES: dict[str, dict[str, tuple[str, ...]]] = {
    "api.cascade": {"public": ("Cascade", "cascade_detect")},
    "api.cascade_batch": {"public": ("PackedCascade",)},
    "api.haar": {"public": ("best_stumps", "haar_feature_set", "haar_features")},
    "api.hog": {"public": ("hog", "hog_detect", "hog_scores")},
    "api.hog_params": {"public": ("HogParams",)},
    "api.integral": {"public": ("integral_image",)},
    "api.plans.atlas": {"api.sliding_window.atlas": ("Atlas",)},
    "api.plans.cascade": {"api.cascade.plan": ("Plan",)},
    "api.plans.grids": {"api.sliding_window.grids": ("Grids",)},
    "api.plans.hog": {"api.hog.plan": ("Plan",)},
    "api.proposal": {"public": ("proposal",)},
    "api.sorting": {"public": ("argsort", "sort", "topk")},
    "api.suppression": {"public": ("batched_nms", "multiclass_nms", "nms")},
    "api.training": {"public": ("train_cascade",)},
    "api.yolo": {"public": ("region", "unletterbox", "yolo_detect", "yolov8_detect", "yolox_detect")},
    "detect.cascade_model": {"detect.cascade.model": ("Feature", "Node", "Rectangle", "Stage")},
    "pytorch.detectors.module": {"pytorch.torchvision_models": ("Accelerated",), "pytorch": ("accelerate",)},
    "reference.cascade": {"reference": ("cascade_detect", "cascade_detect_batch")},
    "reference.haar": {"reference": ("best_stumps", "haar_feature_set", "haar_features", "integral_image")},
    "reference.heads": {
        "reference": ("decode_boxes", "dense_detect", "fpn_proposal", "heatmap_keypoints", "rcnn_detect")
    },
    "reference.hog": {"reference": ("hog", "hog_detect", "hog_scores")},
    "reference.hog_windows": {"reference": ("hog", "hog_detect", "hog_detect_batch", "hog_scores")},
    "reference.masks": {"reference": ("prototype_masks",)},
    "reference.overlaps": {"reference": ("box_iou", "soft_nms")},
    "reference.pictures": {"reference": ("letterbox",)},
    "reference.proposal": {"reference": ("proposal",)},
    "reference.proposals": {"reference": ("proposal",)},
    "reference.rois": {"reference": ("multiscale_roi_align", "paste_masks", "roi_align")},
    "reference.sorting": {"reference": ("argsort", "sort", "topk")},
    "reference.suppression": {"reference": ("batched_nms", "multiclass_nms", "nms")},
    "reference.yolo": {"reference": ("region", "unletterbox", "yolo_detect", "yolov8_detect", "yolox_detect")},
    "reference.yolo_tasks": {"reference": ("yolov10_detect", "yolov8_obb", "yolov8_pose", "yolov8_segment")},
}
"""For each module that a pickle may name: the modules that its names went to."""


def forwarder(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that names have left."""
    homes = _HOMES[module.removeprefix(f"{__package__}.")]

    def find(name: str) -> Any:
        for home, names in homes.items():
            if name in names:
                return getattr(importlib.import_module(f".{home}", __package__), name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def _is_package(module: str) -> bool:
    """An old name that is a package now takes its `__getattr__` from `forwarder` itself."""
    return os.path.exists(os.path.join(os.path.dirname(__file__), *module.split("."), "__init__.py"))


for _gone in (f"{__package__}.{name}" for name in _HOMES if not _is_package(name)):
    sys.modules[_gone] = ModuleType(_gone)
    vars(sys.modules[_gone])["__getattr__"] = forwarder(_gone)
