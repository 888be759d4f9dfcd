"""The CUDA schedule and its programs. `primitives` is the lowest layer, `sort` builds on it, and `nms` on both."""

from tvm_vision.discovery import import_modules

from .schedule import CudaSchedule

__all__ = ["CudaSchedule"]

import_modules(__name__)
