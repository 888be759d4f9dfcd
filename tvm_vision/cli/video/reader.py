"""A video's frames as a player shows them: upright, in RGB, and each with its time."""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, Self

import av
import numpy as np

from .packets import open_container, packets_of, survey, video_stream

_DEFAULT_RATE = Fraction(25)


class Frame(NamedTuple):
    pixels: np.ndarray
    """uint8 [H, W, 3] in RGB order"""
    start: int
    """In units of the video's `time_base`. The first frame starts at 0."""
    duration: int
    sample_aspect_ratio: Fraction
    """A pixel's width over its height, on the screen."""


class Video:
    """Iterating gives the frames before any damage. `check` then says whether there was some."""

    def __init__(self, path: Path, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self.expected_frames, self._is_whole = survey(path)
        self._container = open_container(path)
        self._stream = video_stream(self._container)
        self.frames_read = 0
        self.time_base: Fraction = self._stream.time_base
        self.rate: Fraction = self._stream.guessed_rate or _DEFAULT_RATE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    @property
    def is_whole(self) -> bool:
        return self._is_whole and self.frames_read > 0

    def check(self) -> None:
        if not self.is_whole:
            raise ValueError(f"damaged or cut off: {self.frames_read} of its frames could be read")

    def __iter__(self) -> Iterator[Frame]:
        default_duration = max(round(1 / (self.rate * self.time_base)), 1)
        clock = _Clock()
        for frame in self._decode():
            duration = frame.duration if frame.duration > 0 else default_duration
            pixels, is_sideways = _upright(frame)
            ratio = self._stream.sample_aspect_ratio or Fraction(1)
            self.frames_read += 1
            yield Frame(
                pixels,
                clock.start(frame.best_effort_timestamp, duration),
                duration,
                ratio ** (-1 if is_sideways else 1),
            )

    def _decode(self) -> Iterator[av.VideoFrame]:
        decoder = self._stream.codec_context
        if decoder.width * decoder.height > self._max_pixels:
            raise ValueError(f"its frames are larger than the limit of {self._max_pixels:,} pixels")
        decoder.thread_count = 1  # With more, errors in the last frames are lost.
        # "explode" makes errors of what would be concealed. H.264 marks such frames instead, and with "explode" it
        # would also fail where an open GOP was cut.
        checks = "crccheck" if decoder.name == "h264" else "crccheck+explode"
        decoder.options = {"err_detect": checks, "max_pixels": str(self._max_pixels)}
        packets = itertools.islice(packets_of(self._container, self._stream), self.expected_frames)
        has_begun = False  # A recording may start between keyframes. What comes before the first is not damage.
        for packet in itertools.chain(packets, [None]):
            has_begun = has_begun or packet is None or packet.is_keyframe or self.frames_read > 0
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                if not has_begun:
                    continue
                self._is_whole = False
                return
            for frame in frames:
                if frame.is_corrupt:
                    self._is_whole = False
                    return
                yield frame


class _Clock:
    """Makes timestamps start at 0 and rise. They may be missing, and start again where two streams were joined."""

    def __init__(self) -> None:
        self._offset: int | None = None
        self._last_start = -1
        self._last_end = 0

    def start(self, timestamp: int | None, duration: int) -> int:
        if timestamp is None:
            start = self._last_end
        elif self._offset is not None and timestamp + self._offset > self._last_start:
            start = timestamp + self._offset
        elif self._offset is not None and timestamp + self._offset > self._last_start - duration:
            start = self._last_start + 1  # A repeated timestamp must not delay all later frames.
        else:
            start = self._last_end
            self._offset = start - timestamp
        self._last_start, self._last_end = start, start + duration
        return start


def _upright(frame: av.VideoFrame) -> tuple[np.ndarray, bool]:
    """The pixels after the quarter turns and mirroring of its display matrix, and whether the axes were swapped."""
    pixels = frame.to_ndarray(format="rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return np.ascontiguousarray(pixels), False
    # A stored (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, "int32")[:5].tolist()
    is_sideways = abs(b) + abs(c) > abs(a) + abs(d)
    across, down = (c, b) if is_sideways else (a, d)
    pixels = pixels.swapaxes(0, 1) if is_sideways else pixels
    return np.ascontiguousarray(pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]), is_sideways
