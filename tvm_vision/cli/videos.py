"""Reading and writing video files, through OpenCV."""

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

_VIDEO = re.compile(r"\.(3gp|avi|flv|m2?ts|m4v|mkv|mov|mp4|mpe?g|ogv|ts|webm|wmv)", re.IGNORECASE)
_COUNTED = ".avi", ".m4v", ".mov", ".mp4"
"""These say how many frames they hold. Edits may hide a few."""
_USUAL_RATE = 25.0


def is_video(path: Path) -> bool:
    return bool(_VIDEO.fullmatch(path.suffix))


@contextlib.contextmanager
def read_video(path: Path) -> Iterator[tuple[Iterator[np.ndarray], float]]:
    """Its upright RGB frames, and how many it shows in a second."""
    cv2 = _opencv()
    # Given a name, OpenCV would also take it as a URL, or as a pattern of numbered images.
    with open(path, "rb") as file:
        capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)

        def frames() -> Iterator[np.ndarray]:
            count, expected = 0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
            while (frame := capture.read()[1]) is not None:
                count += 1
                yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            if not count:
                raise ValueError("not a video that OpenCV can read, or one that is cut off")
            if path.suffix.lower() in _COUNTED and count < 0.9 * expected:
                raise ValueError(f"damaged or cut off: only {count} of its {expected} frames can be read")

        try:
            rate = capture.get(cv2.CAP_PROP_FPS)
            yield frames(), rate if 0 < rate <= 1000 else _USUAL_RATE
        finally:
            capture.release()


@contextlib.contextmanager
def write_video(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that adds an RGB frame to an MP4 file. The file appears at the end, with the frames that came."""
    cv2, partial, writers = _opencv(), path.absolute().with_name(f".{uuid.uuid4().hex}.mp4"), list[Any]()

    def add(frame: np.ndarray) -> None:
        if not writers:
            writers.append(cv2.VideoWriter(partial, cv2.VideoWriter.fourcc(*"mp4v"), rate, frame.shape[1::-1]))
        if not writers[0].isOpened():
            raise ValueError(f"cannot write its copy to {path.parent}")
        writers[0].write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    try:
        yield add
    finally:
        for writer in writers:
            writer.release()
        if partial.exists():
            partial.replace(path)


def _opencv() -> Any:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # A bad file gets one line, which is ours.
    try:
        import cv2
    except ImportError:
        raise ValueError("reading a video needs the opencv extra: pip install opencv-python-headless") from None
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    return cv2
