"""Tests that import Ultralytics. Each takes it from `offline`."""
