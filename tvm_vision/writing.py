"""The one way that files are written: the whole new file appears, or the old one stays."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same suffix. It becomes `path` if the block ends without an exception.

    A symbolic link is written through, and an existing file's permissions are kept. An `OSError` names `path`.
    """
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(final, partial)
        partial.replace(final)
    except OSError as error:
        if error.errno and error.filename in (None, partial, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def replace_file(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)
