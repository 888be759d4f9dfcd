"""Viola-Jones cascades: detection, Haar features and decision stumps."""

from tvm_vision.moved import forwarder

__getattr__ = forwarder(__name__)
