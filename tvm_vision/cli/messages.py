"""What the commands say about a file, each in one line."""

from pathlib import Path


def complaint(path: Path, error: Exception) -> str:
    """The line that a command prints for an image that it goes on without."""
    return printable(f"tvm-vision: {path}: {cause(error).removeprefix(f'{path}: ')}")


def printable(value: object) -> str:
    """One line that any terminal shows as it is."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))


def cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
