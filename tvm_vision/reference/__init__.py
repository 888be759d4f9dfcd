"""The operators in plain NumPy: slow, obvious, and sharing no arithmetic with the kernels.

They take the arguments of the public functions, and do not check them.
"""

from .cascade import cascade_detect
from .haar import best_stumps, haar_feature_set, haar_features, integral_image
from .hog import hog, hog_detect, hog_scores
from .proposal import proposal
from .sorting import argsort, sort, topk
from .suppression import batched_nms, multiclass_nms, nms
from .yolo import region, unletterbox, yolo_detect, yolov8_detect, yolox_detect

__all__ = [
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
