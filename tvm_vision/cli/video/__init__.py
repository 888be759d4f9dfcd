"""Reading and writing videos with PyAV. Import this only once a video is met, since PyAV is an extra."""

try:
    import av  # noqa: F401
except ImportError:
    raise ImportError("reading a video needs the video extra: pip install av") from None

from .reader import Frame, Video
from .writer import VideoWriter, read_header

__all__ = ["Frame", "Video", "VideoWriter", "read_header"]
