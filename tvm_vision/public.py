"""The public names."""

from .api.cascade import Cascade, cascade_detect
from .api.haar import best_stumps, haar_feature_set, haar_features
from .api.hog import hog, hog_detect, hog_scores
from .api.hog_params import HogParams
from .api.integral import integral_image
from .api.proposal import proposal
from .api.sorting import argsort, sort, topk
from .api.suppression import batched_nms, multiclass_nms, nms
from .api.training import train_cascade
from .api.yolo import region, unletterbox, yolo_detect, yolov8_detect, yolox_detect
from .compiler.targets import BuildError
from .results import Detections, Proposals, Stumps
from .runtime import load

__all__ = [
    "BuildError",
    "Cascade",
    "Detections",
    "HogParams",
    "Proposals",
    "Stumps",
    "argsort",
    "batched_nms",
    "best_stumps",
    "cascade_detect",
    "haar_feature_set",
    "haar_features",
    "hog",
    "hog_detect",
    "hog_scores",
    "integral_image",
    "load",
    "multiclass_nms",
    "nms",
    "proposal",
    "region",
    "sort",
    "topk",
    "train_cascade",
    "unletterbox",
    "yolo_detect",
    "yolov8_detect",
    "yolox_detect",
]
