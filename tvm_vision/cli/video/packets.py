"""Opening a video, and one quick pass over its packets that counts them and finds damage to the container."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av

from .framing import is_intact

_RESYNCHRONIZING = "asf", "flv", "matroska,webm", "ogg"
"""These demuxers skip damaged data, and only log an error."""
_HOLE = re.compile(bytes(256) + rb"[^\0\1]")
"""H.265 escapes runs of zeros, except before a start code. Its decoder takes a zeroed disk sector for data."""


class Survey(NamedTuple):
    packets: int
    """How many of the video stream's packets come before any that is known to be damaged."""
    is_whole: bool


def open_container(path: Path) -> av.container.InputContainer:
    """Neither a name that looks like a URL nor a playlist under a video's name can reach the network."""
    # `genpts` would invent timestamps in decoding order for an AVI with B-frames.
    options = {"protocol_whitelist": "file", "fflags": "-genpts", "flv_full_metadata": "1"}
    try:
        return av.open(f"file:{path}", options=options, metadata_errors="replace")
    except av.FFmpegError as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise
        raise ValueError("not a video, or one that is damaged or cut off") from None


def video_stream(container: av.container.InputContainer) -> av.VideoStream:
    stream = container.streams.best("video")
    if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
        raise ValueError("not a video: it has no video stream")
    if stream.codec_context is None:
        raise ValueError("PyAV has no decoder for its codec")
    return stream


def packets_of(container: av.container.InputContainer, *streams: av.VideoStream) -> Iterator[av.Packet]:
    """Without empty packets, which repeat a frame, and which a decoder would take for the end."""
    # PyAV ends with a blank packet for each stream, and fails there if one has appeared since the file was opened.
    stored = itertools.takewhile(lambda packet: packet.size or packet.dts is not None, container.demux(*streams))
    return (packet for packet in stored if packet.size)


def survey(path: Path) -> Survey:
    """A header's duration and frame count are not used: edit lists and dropped frames make them differ."""
    with _logged_errors() as log, open_container(path) as container:
        demuxer = container.format.name
        stream = video_stream(container)
        # The AVI demuxer skips damaged chunks in silence, but its index lists them.
        indexed = len(stream.index_entries) if demuxer == "avi" else 0
        is_whole = not _has_logged_damage(log, demuxer) and is_intact(path, demuxer, container.metadata)
        count, is_complete = _count_until_damage(container, stream, log)
    return Survey(count, is_whole and is_complete and count >= indexed)


def _count_until_damage(container: av.container.InputContainer, stream: av.VideoStream, log: list) -> tuple[int, bool]:
    """The video packets before the first sign of damage, and whether the end came without one."""
    demuxer = container.format.name
    count = 0
    jump = None  # The packet at which a transport stream's continuity counter jumped.
    try:
        for packet in packets_of(container):
            is_video = packet.stream is stream
            if _has_logged_damage(log, demuxer) or (packet.is_corrupt and not (is_video and demuxer == "mpegts")):
                return count, False
            if not is_video:
                continue
            if stream.codec_context.name == "hevc" and _HOLE.search(packet):
                return count, False
            # It also jumps where two whole streams were joined. A keyframe then follows within two packets.
            if packet.is_corrupt:
                jump = count
            elif packet.is_keyframe:
                jump = None
            if jump is not None and count >= jump + 2:
                return jump, False
            count += 1
    except av.FFmpegError:
        return count, False
    return count, jump is None and not _has_logged_damage(log, demuxer)


def _has_logged_damage(log: list, demuxer: str) -> bool:
    """Since the last call."""
    names = [name for _, name, _ in log]
    log.clear()
    return demuxer in _RESYNCHRONIZING and demuxer in names


@contextlib.contextmanager
def _logged_errors() -> Iterator[list]:
    """FFmpeg's error messages, each as (level, component, text)."""
    level, skips = av.logging.get_level(), av.logging.get_skip_repeated()
    with av.logging.Capture() as log:
        try:
            av.logging.set_level(av.logging.ERROR)
            av.logging.set_skip_repeated(False)
            yield log
        finally:
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skips)
