"""Finding a command's inputs, and naming the copies that `detect -o` draws."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_IMAGE = re.compile(r"\.(avif|bmp|gif|hei[cf]|jfif|jp2|jpe|jpe?g|p[bgnp]m|png|tiff?|webp)", re.IGNORECASE)
_VIDEO = re.compile(r"\.(3gp|avi|flv|m2?ts|m4v|mkv|mov|mp4|mpe?g|ogv|ts|webm|wmv)", re.IGNORECASE)
_RESULT = re.compile(r"(?P<source>.*)\.detections(-\d+)?\.(jpg|mp4|png)", re.DOTALL)


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Each file as it was named, and for each folder the images anywhere below it.

    A result that is named along with its source, as by `photos/*`, is left out.
    """
    found: list[Path] = []
    for path in paths:
        found += sorted(_search(path, set(path.resolve().parents))) if os.path.isdir(path) else [path]
    stems = {path.stem for path in found}
    return [path for path in dict.fromkeys(found) if _source_of(path) not in stems]


def is_video(path: Path) -> bool:
    return bool(_VIDEO.fullmatch(path.suffix))


def result_suffix(source: Path) -> str:
    if is_video(source):
        return ".mp4"
    return ".jpg" if source.suffix.lower() in (".jpg", ".jpeg", ".jfif") else ".png"


def result_names(source: Path) -> Iterator[str]:
    """What the drawn copy may be called, best first."""
    stem, suffix = source.stem, result_suffix(source)
    return (f"{stem}.detections{f'-{n}' * (n > 1)}{suffix}" for n in itertools.count(1))


def _source_of(path: Path) -> str | None:
    """The stem of the image that this one was drawn from, if it is a result."""
    return match["source"] if (match := _RESULT.fullmatch(path.name)) else None


def _search(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, but enters no folder twice. What cannot be opened is given too, so that reading it says why."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        yield folder
        return
    for path in entries:
        if os.path.isdir(path):
            yield from _search(path, seen)
        elif _IMAGE.fullmatch(path.suffix) and not _source_of(path) and not _is_special(path):
            yield path


def _is_special(path: Path) -> bool:
    """A pipe or a device, which could be waited on for ever."""
    return os.path.exists(path) and not os.path.isfile(path)
