"""Copying rows of an image to pinned memory, with the threads of `staging.cc`.

One thread takes 0.5 ms for the rows of a 1080p frame, which is ten times as long as PCIe. Python's threads take longer
still, as they pass the GIL around, and importing Ultralytics may leave PyTorch only one.
"""

import ctypes
import functools
import os
from ctypes import c_long, c_void_p
from pathlib import Path

import numpy as np

from tvm_vision.compiler.cache import cached_library
from tvm_vision.compiler.tools import BuildError, find_compiler, run_tool
from tvm_vision.lifetime import uninterrupted
from tvm_vision.runtime.elf import THIS_HOST

from .cuda import PinnedBuffer

_SOURCE = Path(__file__).with_suffix(".cc")
_MOST_THREADS = 6
"""With 4, 6 and 8, `predict` of eight frames takes 3.7, 3.4 and 3.3 ms on an H200. One frame gains no more after 6."""


def wake() -> None:
    """A sleeping thread takes long to start, so this comes as early before `pack` as it can."""
    if helpers := _helpers():
        helpers.wake()


def pack(runs: np.ndarray, buffer: PinnedBuffer) -> None:
    """Puts uint8 runs at the start of a buffer, with no gaps."""
    if (helpers := _helpers()) and (run := runs[0]).flags.c_contiguous:
        helpers.pack(buffer.address, runs.ctypes.data, runs.strides[0], run.size, len(runs))
    else:
        np.copyto(np.ndarray(runs.shape, "uint8", buffer.bytes), runs)


@functools.cache
@uninterrupted()
def _helpers() -> ctypes.CDLL | None:
    """None on a machine that cannot compile, where the operators come from a precompiled folder."""
    key = f"{THIS_HOST} {os.confstr('CS_GNU_LIBC_VERSION')} {_SOURCE.read_text()}"
    try:
        library = ctypes.CDLL(str(cached_library("staging", key, _compile)))
    except (BuildError, OSError):
        return None
    library.pack.argtypes = c_void_p, c_void_p, c_long, c_long, c_long
    setting = os.environ.get("TVM_NUM_THREADS", "")
    threads = int(setting) if setting.isdecimal() else len(os.sched_getaffinity(0))
    library.start(min(threads, _MOST_THREADS) - 1)
    return library


def _compile(library: Path) -> None:
    run_tool(*find_compiler(), "-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", _SOURCE, "-o", library)
