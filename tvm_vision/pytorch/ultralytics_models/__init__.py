"""Ultralytics' `YOLO`, with our preprocessing, NMS and masks in its predictor and our NMS in its validator.

Importing this package imports Ultralytics. It subclasses that library's public classes, and holds none of its code.
"""

from .model import AcceleratedYOLO

__all__ = ["AcceleratedYOLO"]
