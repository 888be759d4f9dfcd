"""Detection with HOG and a linear SVM: OpenCV's detector, and its files."""

from tvm_vision.api.hog.plan import plan_windows

from .detector import hog_detect
from .file import load_hog

__all__ = ["hog_detect", "load_hog", "plan_windows"]
