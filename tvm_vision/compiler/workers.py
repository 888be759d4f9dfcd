"""Processes that compile in parallel, which threads cannot: TVM holds Python's lock while it works."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


@contextlib.contextmanager
def worker_pool(jobs: int, temporary_folder: Path) -> Iterator[ProcessPoolExecutor]:
    """However the block ends, no worker is left, nor any compiler that one started.

    The workers are forked at the first job, so they need not import TVM again.
    """
    others = set(multiprocessing.active_children())
    count = min(jobs, len(os.sched_getaffinity(0)))
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (temporary_folder,))
    try:
        yield pool
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:
            _kill_group(worker)
        raise
    finally:
        pool.shutdown()


def _start(temporary_folder: Path) -> None:
    """A worker leads a process group, which its compilers join."""
    os.setpgid(0, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _end_group)
    tempfile.tempdir = os.environ["TMPDIR"] = str(temporary_folder)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_group(*_: object) -> None:
    os.killpg(0, signal.SIGKILL)


def _end_with_parent() -> None:
    """For a parent that is killed outright."""
    if parent := multiprocessing.parent_process():
        parent.join()
        _end_group()


def _kill_group(worker: multiprocessing.process.BaseProcess) -> None:
    worker.kill()  # It may not lead its group yet.
    if worker.pid:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
