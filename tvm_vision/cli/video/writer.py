"""Writing frames as H.264 in an MP4 file, each at its own time."""

import contextlib
from fractions import Fraction
from pathlib import Path
from typing import Self

import av
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

from .packets import open_container, video_stream
from .reader import Frame

# Without B-frames, MP4 stores each frame's duration exactly, the last one's too.
_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0"}


class VideoWriter:
    """The first frame sets the size. Without any, no file is made."""

    def __init__(self, path: Path, time_base: Fraction, rate: Fraction, comment: str) -> None:
        self._container = av.open(f"file:{path}", "w", format="mp4")
        self._container.metadata["comment"] = comment
        self._stream = self._container.add_stream("libx264", rate, _ENCODER_OPTIONS, time_base=time_base)
        self._time_base = time_base
        self._durations: dict[int, int] = {}
        self.frames = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if self.frames and not error_type:
                self._encode(None)
                self._container.close()
        finally:
            with contextlib.suppress(av.FFmpegError):  # It would hide the first error, or Ctrl-C.
                self._container.close()

    def add(self, frame: Frame) -> None:
        if not self.frames:
            self._set_format(frame)
        stream = self._stream
        converted = av.VideoFrame.from_ndarray(frame.pixels, "rgb24").reformat(
            stream.width,
            stream.height,
            stream.pix_fmt,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        converted.pts, converted.time_base = frame.start, self._time_base
        self._durations[frame.start] = frame.duration
        self._encode(converted)
        self.frames += 1

    def _set_format(self, frame: Frame) -> None:
        encoder = self._stream.codec_context
        encoder.height, encoder.width = frame.pixels.shape[:2]
        # More players take 4:2:0, but it needs even sides.
        encoder.pix_fmt = "yuv444p" if encoder.width % 2 or encoder.height % 2 else "yuv420p"
        encoder.time_base = self._time_base
        encoder.sample_aspect_ratio = frame.sample_aspect_ratio
        encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        encoder.thread_type = "FRAME"

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)


def read_header(path: Path) -> tuple[str | None, int]:
    """The comment, and the number of frames, of a file that `VideoWriter` wrote."""
    with open_container(path) as container:
        return container.metadata.get("comment"), video_stream(container).frames
