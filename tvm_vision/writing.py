"""The one way that files are written: the whole new file appears, or the old one stays.

`replacing` and `replace_file` do it all. A writer that picks the name last uses their parts: `temporary`, and then
`commit` inside `locked`.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple


class FileKind(NamedTuple):
    """The existing files that a writer may replace, besides empty ones."""

    description: str
    """Completes "it is not ...", as "a cascade" does."""
    matches: Callable[[Path], bool]


@contextlib.contextmanager
def replacing(path: Path, kind: FileKind | None = None) -> Iterator[Path]:
    """Yields a temporary path with the same suffix. It becomes `path` if the block ends without an exception.

    A symbolic link is written through, and an existing file's permissions are kept. An `OSError` names `path`.
    Give a `kind` wherever the user chose the name. The folder is then locked at the end, so do not hold its lock.
    """
    with temporary(path) as partial:
        yield partial
        with locked(partial.parent) if kind else contextlib.nullcontext():
            _check_replaceable(path, kind)
            commit(partial, path)


def replace_file(path: Path, data: bytes, kind: FileKind | None = None) -> None:
    with replacing(path, kind) as partial:
        partial.write_bytes(data)


def check_writable(path: Path, kind: FileKind | None = None) -> None:
    """Raises what `replacing` would, so that a wrong path shows before a long job instead of after it."""
    _check_replaceable(path, kind)
    with temporary(path) as partial:
        partial.touch()


@contextlib.contextmanager
def temporary(path: Path) -> Iterator[Path]:
    """Yields a hidden, unused path beside `path`, and deletes it afterwards. An `OSError` about it names `path`."""
    partial = Path(os.path.realpath(path)).parent / f".{uuid.uuid4().hex}.partial{path.suffix}"
    try:
        yield partial
    except OSError as error:
        if error.errno and error.filename in (None, partial, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def commit(partial: Path, path: Path) -> None:
    """Flushes a temporary file to the disk, and renames it atomically."""
    final = os.path.realpath(path)
    with partial.open("rb") as written:
        os.fsync(written.fileno())
    with contextlib.suppress(FileNotFoundError):
        shutil.copymode(final, partial)
    partial.replace(final)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Excludes other threads and processes that lock this folder. It is not reentrant, and leaves no lock file."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if a forked child shares the descriptor.
        os.close(descriptor)


def _check_replaceable(path: Path, kind: FileKind | None) -> None:
    if not path.exists():
        return
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not path.is_file():
        raise FileExistsError(f"{path} is a device or a pipe; name a regular file")
    if kind and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    if kind and path.stat().st_size and not kind.matches(path):
        raise FileExistsError(f"{path} is not {kind.description}, so it is left as it is; delete it or name another")
