"""The operators in PyTorch's dispatcher, and `accelerate` for the detectors of torchvision and Ultralytics.

Importing this package registers each operator as `torch.ops.tvm_vision.<name>`.
"""

from .acceleration import accelerate
from .operators import dispatch

__all__ = ["accelerate", "dispatch"]
