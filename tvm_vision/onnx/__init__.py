"""Our operators as ONNX nodes, and running them in onnxruntime."""

from .sessions import session

__all__ = ["session"]
