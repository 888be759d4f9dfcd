"""A disk that fills up."""

import contextlib
import resource


@contextlib.contextmanager
def full_disk(capacity=1000):
    """No file grows past this many bytes. As on a full disk, one write is short, and the next fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (capacity, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
