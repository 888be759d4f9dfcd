"""Fixtures for the cases, which cannot use those of `tests/conftest.py`: that imports TVM 0.27."""

import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)
