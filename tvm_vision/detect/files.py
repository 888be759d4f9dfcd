"""Reading the files that hold detectors and their class names."""

import gzip
import io
import json
import os
import zlib

MAX_BYTES = 32 << 20
_MAX_COMPRESSION_RATIO = 20
"""Parsing costs time and memory for each unpacked byte. OpenCV's cascades compress by a factor of 9 at most."""
_ANY_RATIO_BYTES = 1 << 20


def read_file(path: str | os.PathLike[str], limit: int = MAX_BYTES) -> bytes:
    """A file's bytes, unpacked if it is gzipped. There may be at most `limit` of them."""
    with open(path, "rb") as file:
        data = file.read(limit + 1)
    if data.startswith(b"\x1f\x8b") and len(data) <= limit:
        data = _unpacked(data, limit)
    if len(data) > limit:
        raise ValueError(f"larger than the limit of {limit / (1 << 20):g} MiB")
    return data


def _unpacked(packed: bytes, limit: int) -> bytes:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(limit + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"the gzip file is damaged or cut off ({error})") from None
    if max(_ANY_RATIO_BYTES, _MAX_COMPRESSION_RATIO * len(packed)) < len(data) <= limit:
        raise ValueError(
            f"it unpacks to more than {_MAX_COMPRESSION_RATIO} times its size; if that is right, gunzip it"
        )
    return data


def as_text(data: bytes) -> str:
    """Decodes UTF-8, -16 or -32. Other bytes are replaced: outside its comments, a detector's file is ASCII."""
    if not data:
        raise ValueError("the file is empty")
    return data.decode(json.detect_encoding(data), errors="replace")
