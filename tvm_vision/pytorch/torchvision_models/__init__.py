"""torchvision's detection models, with our operators in place of their post-processing, proposals and RoIAlign."""

from .module import Accelerated, accelerate_torchvision

__all__ = ["Accelerated", "accelerate_torchvision"]
