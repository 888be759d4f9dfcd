"""Reading the files of detectors."""

import gzip
import io
import json
import os
import zlib

MAX_BYTES = 32 << 20


def read_file(path: str | os.PathLike[str]) -> bytes:
    """A file's bytes, unpacked if it is gzipped."""
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if data.startswith(b"\x1f\x8b") and len(data) <= MAX_BYTES:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"the gzip file is damaged or cut off ({error})") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
    return data


def as_text(data: bytes) -> str:
    """Decodes UTF-8, -16 or -32. Other bytes are replaced: outside its comments, a detector's file is ASCII."""
    return data.decode(json.detect_encoding(data), errors="replace")
