"""YOLO post-processing: the region layer, decoding, masks and poses."""

from tvm_vision.moved import forwarder

__getattr__ = forwarder(__name__)
