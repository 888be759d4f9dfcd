"""The public names."""

from .api.hog import hog, hog_detect, hog_scores
from .api.hog_params import HogParams
from .api.proposal import proposal
from .api.sorting import argsort, sort, topk
from .api.suppression import batched_nms, multiclass_nms, nms
from .api.yolo import region, unletterbox, yolo_detect, yolov8_detect, yolox_detect
from .compiler.targets import BuildError
from .pytorch import offer_to_torch
from .results import Detections, Proposals
from .runtime import load

__all__ = [
    "BuildError",
    "Detections",
    "HogParams",
    "Proposals",
    "argsort",
    "batched_nms",
    "hog",
    "hog_detect",
    "hog_scores",
    "load",
    "multiclass_nms",
    "nms",
    "proposal",
    "region",
    "sort",
    "topk",
    "unletterbox",
    "yolo_detect",
    "yolov8_detect",
    "yolox_detect",
]

offer_to_torch(globals()[name] for name in __all__)
