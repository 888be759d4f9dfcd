"""Relay cannot share a process with TVM 0.27, so its tests run in the environment that `.ci/relay-env` makes."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.examples import example
from tvm_vision.cli import main

ROOT = Path(__file__).parents[1]
OPERATORS = "proposal", "argsort", "topk", "nms", "region", "all_class_nms", "tensorflow=all_class_nms:per_image=true"

needs_relay = pytest.mark.skipif("RELAY_PYTHON" not in os.environ, reason="set RELAY_PYTHON: see .ci/relay-env")


@pytest.fixture(scope="module")
def in_relay(tmp_path_factory):
    """Runs Python with Relay, in a folder whose `ops` holds the compiled operators."""
    folder = tmp_path_factory.mktemp("relay")
    assert not main(["compile", *OPERATORS, "--target", "cpu", "-o", str(folder / "ops")])
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TOPHUB_LOCATION": "NONE"}

    def run(*arguments):
        command = os.environ["RELAY_PYTHON"], *arguments
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@needs_relay
def test_the_bridge(in_relay):
    report = in_relay("-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", ROOT / "tests/relay/cases.py")
    assert " passed" in report
    assert "skipped" not in report


@needs_relay
def test_the_manuals_example(in_relay):
    assert in_relay("-c", example("graphs.md", "Relay")).split() == ["(300,", "5)", "(2,", "5)"]


def test_without_relay_the_import_says_what_to_use():
    with pytest.raises(ImportError, match=r"needs a TVM that has Relay"):
        import tvm_vision.relay  # noqa: F401
