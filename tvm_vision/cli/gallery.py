"""The folder of `detect -o`. Each drawn copy carries a comment that names its source, so that no other is replaced."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, PngImagePlugin

from tvm_vision.writing import commit, locked, temporary

from .detectors import Detection
from .drawing import draw
from .folders import is_video, result_names, result_suffix
from .messages import cause

if TYPE_CHECKING:
    from .video import Frame, Video

FORMAT = 1


class Gallery:
    def __init__(self, folder: Path, inputs: Sequence[Path]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._inputs = {_identity(path) for path in inputs if os.path.exists(path)}
        self._comments: dict[str, str | None] = {}
        """By name, for the files that were passed over: thousands of inputs may share a name."""

    def add_image(self, source: Path, image: np.ndarray, found: Sequence[Detection]) -> Path | None:
        def write(partial: Path) -> bool:
            partial.write_bytes(_encode(draw(image, found), partial.suffix, _comment_for(source)))
            return True

        return self._add(source, write, lambda _earlier: True)

    def add_video(
        self, source: Path, video: "Video", results: Iterable[tuple["Frame", list[Detection]]]
    ) -> Path | None:
        """The copy of a damaged video does not replace a longer one. None if nothing was written."""
        from .video import VideoWriter, read_header

        def write(partial: Path) -> bool:
            with VideoWriter(partial, video.time_base, video.rate, _comment_for(source)) as writer:
                for frame, found in results:
                    writer.add(frame._replace(pixels=np.asarray(draw(frame.pixels, found))))
            return video.frames_read > 0

        return self._add(source, write, lambda earlier: video.is_whole or read_header(earlier)[1] <= video.frames_read)

    def _add(self, source: Path, write: Callable[[Path], bool], supersedes: Callable[[Path], bool]) -> Path | None:
        """The name is chosen last, under the folder's lock, since another run may be writing here too."""
        try:
            with temporary(self._folder / f".draft{result_suffix(source)}") as partial:
                if not write(partial):
                    return None
                with locked(self._folder):
                    path = self._path_for(source)
                    if path.exists() and not supersedes(path):
                        return None
                    commit(partial, path)
                    return path
        except OSError as error:
            raise ValueError(f"cannot write its copy to {self._folder}: {cause(error)}") from error

    def _path_for(self, source: Path) -> Path:
        comment = _comment_for(source)
        names = (name for name in result_names(source) if self._comments.get(name, comment) == comment)
        return self._folder / next(name for name in names if self._is_available(name, comment))

    def _is_available(self, name: str, comment: str) -> bool:
        path = self._folder / name
        if not os.path.lexists(path):
            return True
        is_replaceable = path.is_file() and not path.is_symlink() and os.access(path, os.W_OK)
        self._comments[name] = _comment_in(path) if is_replaceable and _identity(path) not in self._inputs else None
        return self._comments[name] == comment


def _comment_for(source: Path) -> str:
    """A digest, so that sharing the copy does not disclose the source's path."""
    digest = hashlib.sha256(os.fsencode(os.path.realpath(source))).hexdigest()
    return f"tvm-vision detect, format {FORMAT}, source {digest[:32]}"


def _comment_in(path: Path) -> str | None:
    try:
        if is_video(path):
            from .video import read_header

            return read_header(path)[0]
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            comment = image.info.get("comment")
        return comment.decode() if isinstance(comment, bytes) else comment
    except Exception:  # A decoder may raise anything at a file that is not ours.
        return None


def _encode(image: Image.Image, suffix: str, comment: str) -> bytes:
    """In memory: given a file, Pillow's JPEG encoder does not notice that the disk took only part of a write."""
    data = io.BytesIO()
    if suffix == ".jpg":
        image.save(data, "JPEG", quality=92, comment=comment)
    else:
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text("comment", comment)
        image.save(data, "PNG", pnginfo=chunks)
    return data.getvalue()


def _identity(path: Path) -> tuple[int, int]:
    """A value that is the same for every name of one file."""
    status = path.stat()
    return status.st_dev, status.st_ino
