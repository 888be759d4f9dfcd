"""The operators in PyTorch's dispatcher, and `accelerate` for torchvision's detectors.

Importing this package registers each operator as `torch.ops.tvm_vision.<name>`.
"""

from .acceleration import accelerate
from .operators import dispatch

__all__ = ["accelerate", "dispatch"]
