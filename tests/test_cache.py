"""The cache on disk, as separate processes use it."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tvm_vision.compiler import cache
from tvm_vision.compiler.build import build
from tvm_vision.compiler.targets import Cpu
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime import ManifestError, load
from tvm_vision.runtime.manifest import checksum
from tvm_vision.writing import replacing

CALL = """
import sys; sys.modules["torch"] = None  # Building imports it otherwise, which takes seconds.
import numpy as np, tvm_vision as tv
print(tv.argsort(np.float32([3, 1, 2])).tolist(), "built" if "tvm_vision.compiler.build" in sys.modules else "loaded")
"""
BUILT, LOADED = "[1, 2, 0] built\n", "[1, 2, 0] loaded\n"


@pytest.fixture
def start(tmp_path):
    def start(**variables):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)} | variables
        options = {"cwd": Path(__file__).parents[1], "text": True, "start_new_session": True, "env": environment}
        return subprocess.Popen(
            [sys.executable, "-c", CALL], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
        )

    return start


def output(process):
    return process.communicate(timeout=300)[0]


def test_two_processes_build_once_and_damage_is_repaired(start, tmp_path):
    assert sorted(map(output, [start(), start()])) == [BUILT, LOADED]
    for pattern in ("*.so", "manifest.json"):
        (path,) = tmp_path.rglob(pattern)
        path.write_bytes(path.read_bytes()[:200])
        assert output(start()) == BUILT
    assert output(start(CXX="no-such-compiler")) == LOADED


def test_a_killed_build_leaves_nothing_behind(start, tmp_path):
    compiler, started = tmp_path / "stuck", tmp_path / "started"
    compiler.write_text(f"#!/bin/sh\ntouch '{started}'\nsleep 300\n")
    compiler.chmod(0o755)
    process = start(CXX=str(compiler))
    while process.poll() is None and not started.exists():
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    assert output(process) == ""
    assert list(tmp_path.rglob("*.partial"))
    assert output(start()) == BUILT
    assert not list(tmp_path.rglob("*.partial"))


def test_machines_with_different_glibcs_keep_their_own_modules(monkeypatch):
    folders = set()
    monkeypatch.setattr(cache, "toolchain", cache.toolchain.__wrapped__)
    for version in ("glibc 2.31", "glibc 2.39"):
        monkeypatch.setattr(os, "confstr", lambda name: version)
        folders.add(cache.entry_folder(Variant("grey"), Cpu()))
    assert len(folders) == 2


def test_a_module_that_needs_a_newer_glibc_is_built_again(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    entry = cache.entry_folder(Variant("grey"), Cpu())
    build({"grey": Variant("grey")}, Cpu(), entry)
    library, manifest = entry / "grey.so", entry / "manifest.json"
    before = checksum(library)
    library.write_bytes(library.read_bytes().replace(b"\0GLIBC_2.", b"\0GLIBC_9."))
    manifest.write_text(manifest.read_text().replace(before, checksum(library)))
    with pytest.raises(ManifestError, match=r"cannot load .*GLIBC_9"):
        load(entry)
    assert cache.load_or_build(Variant("grey"), Cpu())(np.full((1, 1, 3), 9, "uint8"))[0].tolist() == [[9]]


def test_abandoned_builds_are_removed_and_running_ones_are_not(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    killed, running = (cache.entry_folder(Variant(name), Cpu()) for name in ("grey", "nms"))
    for entry in (killed, running):
        entry.with_suffix(".7.partial").mkdir()
    with cache._locked(running), replacing(cache.cache_folder() / "another file") as partial:
        partial.touch()
        cache.remove_abandoned_builds()
    assert list(tmp_path.rglob("*.partial")) == [running.with_suffix(".7.partial")]
