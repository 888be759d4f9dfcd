"""Models in ONNX files, as whole detectors that run in onnxruntime."""

from ..models import Found
from .detector import OnnxDetector

__all__ = ["Found", "OnnxDetector"]
