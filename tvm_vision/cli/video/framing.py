"""Whether a video file holds the bytes that its container declares.

FFmpeg takes the end of the file for the end of the video, and skips what it cannot parse. So a file that was cut
between two packets, or whose download left zeros at its end, would pass for a shorter one.
"""

import mmap
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

_FOURCC = re.compile(rb"[ -~]{4}")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_EBML_SEGMENT = 0x18538067
_EBML_VOID = 0xEC
_EBML_CRC32 = b"\xbf\x84"
_START_CODE = b"\0\0\1"
_TS_SYNC = b"\x47"


def is_intact(path: Path, demuxer: str, metadata: Mapping[str, str]) -> bool:
    check = _CHECKS.get(demuxer.partition(",")[0])
    if check is None:
        return True
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        declared = metadata.get("filesize", "") if demuxer == "flv" else ""
        return check(data) and not (declared.isdecimal() and int(declared) > len(data))


def _big(data: mmap.mmap, at: int, size: int) -> int:
    return int.from_bytes(data[at : at + size], "big")


def _little(data: mmap.mmap, at: int, size: int) -> int:
    return int.from_bytes(data[at : at + size], "little")


def _mp4(data: mmap.mmap) -> bool:
    """The boxes that hold media fit the file. Phones append other data, which is not in boxes."""
    at = 0
    is_fragmented = False
    while at < len(data):
        size, kind = _big(data, at, 4), data[at + 4 : at + 8]
        if not _FOURCC.fullmatch(kind):
            return not is_fragmented
        if size == 1:
            size = _big(data, at + 8, 8)
        if size < 8:  # 0 means "to the end of the file".
            return True
        if at + size > len(data):
            return kind not in (b"mdat", b"moof", b"moov", b"mfra")
        is_fragmented |= kind == b"moof"
        at += size
    return True


def _avi(data: mmap.mmap) -> bool:
    """The chunks at the top of each RIFF fit the file. A writer that cannot seek leaves the largest size."""
    at = 0
    while data[at : at + 4] == b"RIFF" and (size := _little(data, at + 4, 4)) != 0xFFFFFFFF:
        end = at + 8 + size
        at += 12
        while at + 8 < end:
            size = _little(data, at + 4, 4)
            if not _FOURCC.fullmatch(data[at : at + 4]) or at + 8 + size > len(data):
                return False
            at += 8 + size + size % 2
    return True


def _flv(data: mmap.mmap) -> bool:
    """Audio, video and script tags fill the file. Each has a header of 11 bytes, and 4 more follow it."""
    at = _big(data, 5, 4) + 4
    while at < len(data) and data[at] & 0x1F in (8, 9, 18):
        at += 11 + _big(data, at + 1, 3) + 4
    return at == len(data)


def _asf(data: mmap.mmap) -> bool:
    """The data object holds as many packets as it declares, and none begins with zeros."""
    start = _little(data, 16, 8)
    properties = data.find(_ASF_FILE_PROPERTIES, 0, start)
    is_broadcast = _little(data, properties + 88, 4) & 1
    packet_size = _little(data, properties + 92, 4)
    if properties < 0 or is_broadcast or not packet_size:
        return True
    first = start + 50
    end = first + packet_size * _little(data, start + 40, 8)
    return end <= len(data) and all(any(data[at : at + 8]) for at in range(first, end, packet_size))


def _ogg(data: mmap.mmap) -> bool:
    """The last page is whole, and is marked as the end of a stream."""
    page = data.rfind(b"OggS\0")
    body = page + 27 + _big(data, page + 26, 1)
    return bool(_big(data, page + 5, 1) & 4) and body + sum(data[page + 27 : body]) <= len(data)


def _transport_stream(data: mmap.mmap) -> bool:
    """Packets of 188 bytes fill the file, each with its sync byte. M2TS puts 4 bytes before each, and DVB 16 after."""
    for size, lead in ((188, 0), (192, 4), (204, 0)):
        first = (len(data) + lead) % size
        if not data[first::size].strip(_TS_SYNC):
            return True
    return False


def _program_stream(data: mmap.mmap) -> bool:
    """The packets of the last pack are whole, and less than a disk block of padding follows them."""
    at = data.find(_START_CODE, data.rfind(_START_CODE + b"\xba") + 4)
    if at < 0:
        return False
    while data[at : at + 3] == _START_CODE and data[at + 3 : at + 4] != b"\xb9":  # That is the end code.
        at += 6 + _big(data, at + 4, 2)
    return 0 <= len(data) - at < 4096


def _matroska(data: mmap.mmap) -> bool:
    """The segment fits the file, and its elements match their CRC-32s. FFmpeg writes those, but never checks them."""
    at = 0
    while at < len(data):
        kind, body, size = _ebml_element(data, at)
        if size is None:  # A live recording does not know its sizes.
            return True
        if body + size > len(data):
            return False
        if kind == _EBML_SEGMENT:
            return _checksums_match(data, body, body + size)
        at = body + size
    return True


def _checksums_match(data: mmap.mmap, at: int, end: int) -> bool:
    while at < end:
        kind, body, size = _ebml_element(data, at)
        if size is None:
            return True
        at = body + size
        has_checksum = kind != _EBML_VOID and data[body : body + 2] == _EBML_CRC32
        if has_checksum and _crc32(data, body + 6, min(at, end)) != _little(data, body + 2, 4):
            return False
    return True


def _crc32(data: mmap.mmap, start: int, end: int) -> int:
    with memoryview(data) as view, view[start:end] as part:
        return zlib.crc32(part)


def _ebml_element(data: mmap.mmap, at: int) -> tuple[int, int, int | None]:
    """Its id, where its body starts, and the body's size if that is known."""
    id_length = 9 - _big(data, at, 1).bit_length()
    size_length = 9 - _big(data, at + id_length, 1).bit_length()
    unknown = (1 << 7 * size_length) - 1
    size = _big(data, at + id_length, size_length) & unknown
    return _big(data, at, id_length), at + id_length + size_length, None if size == unknown else size


_CHECKS = {
    "asf": _asf,
    "avi": _avi,
    "flv": _flv,
    "matroska": _matroska,
    "mov": _mp4,
    "mpeg": _program_stream,
    "mpegts": _transport_stream,
    "ogg": _ogg,
}
"""By the first name of FFmpeg's demuxer."""
