"""Cascades of Haar features or local binary patterns: OpenCV's detector, its files, and training."""

from tvm_vision.api.cascade.plan import plan_windows

from .detector import Cascade, cascade_detect

__all__ = ["Cascade", "cascade_detect", "plan_windows"]
