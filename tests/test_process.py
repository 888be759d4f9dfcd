"""Forks, exits and poorly furnished machines, each in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.backends import needs_gpu

START = """
import os, sys, threading, time
sys.modules["torch"] = None
import numpy as np
import tvm_vision as tv
def call(): return tv.argsort(np.float32([3, 1, 2])).tolist()
"""


@pytest.fixture
def run(tmp_path):
    def run(code, **variables):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)} | variables
        done = subprocess.run(
            [sys.executable, "-W", "ignore::DeprecationWarning", "-c", START + textwrap.dedent(code)],
            cwd=Path(__file__).parents[1],
            env={name: value for name, value in environment.items() if value is not None},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


def test_forks_while_another_thread_imports_and_compiles(run):
    code = """
        compiling = threading.Thread(target=call)
        compiling.start()
        statuses = []
        while compiling.is_alive():
            if not (child := os.fork()):
                os._exit(call() != [1, 2, 0])
            statuses.append(os.waitpid(child, 0)[1])
        print(set(statuses))
    """
    assert run(code) == "{0}"


@pytest.mark.parametrize("first", ["", "call()"], ids=["compiling", "calling"])
def test_exit_while_daemon_threads_work(run, first):
    code = f"""
        {first}
        def work(x=np.random.rand(30000).astype("float32")):
            while True:
                tv.argsort(x)
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(1)
        print("done")
    """
    assert run(code) == "done"


def test_a_thread_that_outlives_the_main_one(run):
    assert run("call(); threading.Timer(0.2, lambda: print(call())).start()") == "[1, 2, 0]"


def test_no_home_and_a_compiler_with_flags(run):
    code = """
        import pwd
        pwd.getpwuid = {}.__getitem__
        print(call())
    """
    assert run(code, HOME=None, TVM_VISION_TUNING_LOGS=None, CXX="g++ -pthread") == "[1, 2, 0]"


def test_a_cache_that_cannot_be_made(run):
    code = """
        try:
            call()
        except tv.BuildError as error:
            print(error)
    """
    assert "set XDG_CACHE_HOME to a folder that can be written" in run(code, XDG_CACHE_HOME="/dev/null/cache")


def test_a_disk_that_fills_during_a_build(run, tmp_path):
    code = """
        import errno, pathlib
        write, has_space = pathlib.Path.write_bytes, False
        def write_bytes(path, data):
            if not has_space:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(path, data)
        pathlib.Path.write_bytes = write_bytes
        try:
            call()
        except tv.BuildError as error:
            print(error)
        has_space = True
        print(call())
    """
    refusal, result = run(code).splitlines()
    assert "No space left on device" in refusal
    assert result == "[1, 2, 0]"
    assert not list(tmp_path.rglob("*.partial"))


def test_a_python_without_memfd_create(run):
    """As conda-forge's is."""
    assert run("del os.memfd_create; print(call())") == "[1, 2, 0]"


@needs_gpu
@pytest.mark.parametrize("first", ["import tvm; tv.nms", "call(); import tvm"], ids=["by the program", "by a build"])
def test_tvm_may_be_imported_before_the_cuda_runtime(run, first):
    code = f"{first}; print(tv.argsort(tvm.runtime.tensor(np.float32([3, 1, 2]), tvm.cuda(0))).numpy().tolist())"
    assert run(code) == "[1, 2, 0]"
