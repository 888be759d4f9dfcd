"""What the commands print. File names and file contents may hold control characters, so all are escaped."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path


def printable(value: object) -> str:
    """One line, with control characters escaped."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))


def cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def complaint(path: Path, error: Exception) -> str:
    """The line for an input that a command skips."""
    return printable(f"tvm-vision: {path}: {cause(error).removeprefix(f'{path}: ')}")


def fatal(error: Exception) -> str:
    """The message for an error that ends a command. A `RuntimeError` may quote a compiler, and keeps its lines."""
    message = f"tvm-vision: {error}"
    return "\n".join(map(printable, message.split("\n") if isinstance(error, RuntimeError) else [message]))


@contextlib.contextmanager
def one_line_warnings() -> Iterator[None]:
    def one_line(message: Warning | str, *_: object, **__: object) -> str:
        return printable(f"tvm-vision: warning: {message}") + "\n"

    previous, warnings.formatwarning = warnings.formatwarning, one_line
    try:
        yield
    finally:
        warnings.formatwarning = previous
