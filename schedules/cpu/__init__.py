"""The CPU schedule and its programs."""

from tvm_vision.discovery import import_modules

from .schedule import CpuSchedule

__all__ = ["CpuSchedule"]

import_modules(__name__)
