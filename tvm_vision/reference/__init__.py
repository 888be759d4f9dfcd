"""The operators in plain NumPy: slow, obvious, and sharing no arithmetic with the kernels.

They take the arguments of the public functions, and do not check them.
"""

from .hog import hog, hog_detect, hog_scores
from .proposal import proposal
from .sorting import argsort, sort, topk
from .suppression import batched_nms, multiclass_nms, nms
from .yolo import region, unletterbox, yolo_detect, yolov8_detect, yolox_detect

__all__ = [
    "argsort",
    "batched_nms",
    "hog",
    "hog_detect",
    "hog_scores",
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
