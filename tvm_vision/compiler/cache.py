"""Modules built on first use, and kept on disk."""

import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from tvm_vision import writing
from tvm_vision.lifetime import garbage_collector_paused, uninterrupted
from tvm_vision.runtime import ManifestError, Operator, load
from tvm_vision.runtime.manifest import checksum

from .sources import sources_digest
from .targets import Target
from .tools import BuildError
from .variant import Variant


class CacheError(BuildError, OSError):
    """The cache cannot be made or written."""


def cache_folder() -> Path:
    """It is made if it is missing."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tvm_vision"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        raise _no_cache(error) from error
    return folder


def entry_folder(variant: Variant, target: Target) -> Path:
    key = hashlib.sha256(f"{toolchain()} {target!r} {variant}".encode()).hexdigest()
    return cache_folder() / f"{variant.operator}-{key[:24]}"


@uninterrupted()
def load_or_build(variant: Variant, target: Target, before_building: Callable[[], None] = lambda: None) -> Operator:
    """An entry appears by one rename, so it is whole or absent. One that does not load is built again."""
    entry = entry_folder(variant, target)
    with contextlib.suppress(ManifestError):
        return load(entry)[variant.operator]
    # Importing TVM and building make many objects, and each collection would go through all of PyTorch's too.
    with garbage_collector_paused():
        before_building()
        try:
            with _locked(entry):
                with contextlib.suppress(ManifestError):
                    return load(entry)[variant.operator]
                _build_entry(variant, target, entry)
        except OSError as error:
            raise _no_cache(error) from error
    return load(entry)[variant.operator]


def cached_library(name: str, key: str, build: Callable[[Path], None]) -> Path:
    """A shared library that `build` writes once for each key. It is named by its checksum, so damage is a miss."""
    stem = cache_folder() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    for path in stem.parent.glob(f"{stem.name}.*.so"):
        if path.name == f"{stem.name}.{checksum(path)[:16]}.so":
            return path
    with writing.temporary(stem) as partial:
        build(partial)
        path = stem.with_name(f"{stem.name}.{checksum(partial)[:16]}.so")
        writing.commit(partial, path)
    return path


def remove_abandoned_builds(held: Path | None = None) -> None:
    """Deletes what builds that were killed have left. `held` is an entry whose lock the caller has."""
    with contextlib.suppress(OSError):
        for partial in cache_folder().glob("[!.]*.partial"):  # Hidden ones are files that `writing` is at work on.
            entry = partial.with_name(partial.name.partition(".")[0])
            lock = contextlib.nullcontext() if entry == held else _locked(entry, fcntl.LOCK_NB)
            with contextlib.suppress(BlockingIOError), lock:
                shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def _locked(entry: Path, flags: int = 0) -> Iterator[None]:
    """On a file of the entry's own, so that builds of other entries go on, and so that it holds over NFS."""
    with entry.with_suffix(".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | flags)
        yield


def _build_entry(variant: Variant, target: Target, entry: Path) -> None:
    from .build import build

    remove_abandoned_builds(entry)
    shutil.rmtree(entry, ignore_errors=True)
    # The compiler of a killed build may still be writing to that build's folder.
    partial = entry.with_suffix(f".{os.getpid()}.partial")
    try:
        build({variant.operator: variant}, target, partial)
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _no_cache(cause: Exception) -> CacheError:
    return CacheError(f"cannot keep compiled modules ({cause}): set XDG_CACHE_HOME to a folder that can be written")


@functools.cache
def toolchain() -> str:
    """A digest of everything but the variant and the target that decides what is built."""
    import importlib.metadata

    versions = [importlib.metadata.version(name) for name in ("apache-tvm", "apache-tvm-ffi")]
    # A module needs the glibc that it was linked with, and machines with different ones may share a home folder.
    return hashlib.sha256(f"{versions} {os.confstr('CS_GNU_LIBC_VERSION')} {sources_digest()}".encode()).hexdigest()
