import pytest
import torch


@pytest.fixture(autouse=True)
def _full_precision():
    """TF32 would magnify the last digit in which the inputs may differ."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
