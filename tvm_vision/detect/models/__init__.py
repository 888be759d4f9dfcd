"""Whole detectors around a network that runs in the user's own runtime."""

from .detector import Detector
from .found import Found

__all__ = ["Detector", "Found"]
