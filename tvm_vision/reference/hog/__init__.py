"""Histograms of oriented gradients, and detection with a linear SVM."""

from tvm_vision.moved import forwarder

__getattr__ = forwarder(__name__)
