"""Makes a fork, and the end of the process, wait for other threads that are importing or compiling.

A child would inherit their locks with no thread to release them, and an exit would take the compiler apart under them.
"""

import atexit
import gc
import importlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_idle = threading.Condition()
_busy_threads: list[int] = []
_is_exiting = False


class Terminated(KeyboardInterrupt):
    """What a command raises for a signal that ends the process."""

    def __init__(self, number: int | str) -> None:
        self.number = int(number)  # One that passes through TVM is made again from its message.


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For importing and compiling, which several threads may do at once."""
    with _idle:
        if _is_exiting and threading.current_thread() is not threading.main_thread():
            raise SystemExit  # It ends a daemon thread in silence.
        _busy_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _idle:
            _busy_threads.remove(threading.get_ident())
            _idle.notify_all()


@contextmanager
def garbage_collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _others_are_idle() -> bool:
    return set(_busy_threads) <= {threading.get_ident()}


def _before_fork() -> None:
    _idle.acquire()
    _idle.wait_for(_others_are_idle)


def _before_exit() -> None:
    global _is_exiting
    with _idle:
        _is_exiting = True
        _idle.wait_for(_others_are_idle)


# Before a fork these take locks that a build needs. The hook that is registered last runs first.
for _module in ("concurrent.futures.thread", "logging"):
    importlib.import_module(_module)
os.register_at_fork(before=_before_fork, after_in_parent=_idle.release, after_in_child=_idle.release)
atexit.register(_before_exit)
