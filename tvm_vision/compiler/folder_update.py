"""Changing many files of a folder as one step."""

import contextlib
import os
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from tvm_vision.writing import commit, temporary


def install(files: Mapping[Path, Path]) -> None:
    """Copies a source to each path. No path changes until all the data is on the disk, and then all of them do.

    The last path changes last. A process that has mapped a replaced file keeps the old one.
    """
    with contextlib.ExitStack() as stack:
        partials = {}
        for path, source in files.items():
            stack.enter_context(made_folder(path.parent))
            partials[path] = stack.enter_context(temporary(path))
            _copy(source, partials[path])
        *others, last = files
        with _signals_deferred():
            # New names first: only they can need more space, and nothing refers to them yet.
            for path in (*sorted(others, key=os.path.lexists), last):
                commit(partials[path], path)


@contextlib.contextmanager
def made_folder(folder: Path) -> Iterator[None]:
    """Makes a folder and its parents. Those that were missing are removed again if they stay empty."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()


def _copy(source: Path, destination: Path) -> None:
    with destination.open("wb") as file:
        file.write(source.read_bytes())
        file.flush()
        os.fsync(file.fileno())
    shutil.copymode(source, destination)


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Ctrl-C and termination take effect after the block. Python interrupts only the main thread."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ()
    handlers = {number: signal.signal(number, lambda caught, _: received.append(caught)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in received:
            signal.raise_signal(caught)
