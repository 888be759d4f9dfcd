"""Training: assigning targets to anchors, sampling, losses, and the backward pass of RoIAlign."""

from tvm_vision.moved import forwarder

__getattr__ = forwarder(__name__)
