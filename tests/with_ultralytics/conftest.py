import types

import pytest
import torch


@pytest.fixture(autouse=True)
def _full_precision():
    """TF32 would magnify the last digit in which the inputs may differ."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def _no_time_limit(monkeypatch):
    """After two seconds, Ultralytics' NMS gives the rest of a batch no detections. A busy machine takes that long."""
    monkeypatch.setattr("ultralytics.utils.nms.time", types.SimpleNamespace(time=lambda: 0))
