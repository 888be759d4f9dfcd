"""Modules for the public functions, from the folder that `TVM_VISION_PRECOMPILED` names. Nothing here imports TVM.

The folder's modules keep the settings that they were compiled with, and tuning logs are not read. So one module serves
every size, where a call would otherwise compile another for a size with settings of its own.
"""

import contextlib
import functools
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from tvm_vision.runtime.elf import THIS_HOST
from tvm_vision.runtime.fit import Gpu, capabilities, preference
from tvm_vision.runtime.manifest import Entry, Manifest, ManifestError, describe_targets, require_this_host
from tvm_vision.runtime.place import PRECOMPILED_VARIABLE
from tvm_vision.runtime.signature import Signature

from .logs import size_class
from .sources import sources_digest
from .tools import BuildError
from .variant import Variant


def folder() -> Path | None:
    return _absolute(setting) if (setting := os.environ.get(PRECOMPILED_VARIABLE)) else None


def entries(variant: Variant, gpu: int | None) -> list[Entry]:
    """The folder's libraries of a variant that a device can run: those of the target that suits it best."""
    if not (current := _current(variant)):
        return []
    device = None if gpu is None else Gpu.at(gpu)
    fitting = [entry for entry in current if entry.needs.are_met(entry.target, device)]
    best = min((entry.target for entry in fitting), key=preference, default=None)
    return [entry for entry in fitting if entry.target == best]


def nearest(candidates: Sequence[Entry], elements: int) -> Entry:
    """The library whose settings suit a size: one compiled for its size class, or else for no size, or the nearest."""

    def distance(entry: Entry) -> tuple[int, int]:
        own = [
            (0 if size_class(size) == size_class(elements) else 2, abs(size.bit_length() - elements.bit_length()))
            for size in entry.sizes
        ]
        return min(own, default=(1, 0))

    return min(candidates, key=distance)


def signature_of(variant: Variant) -> Signature:
    """For a variant's arguments and results. TVM is imported only if the folder lacks it."""
    if current := _current(variant):
        return current[0].signature
    from .lower import interface

    return interface(variant)


@contextlib.contextmanager
def advising(variant: Variant, gpu: int | None) -> Iterator[None]:
    """Around compiling a variant that the folder lacks. If this machine cannot, the error says how to add it."""
    try:
        yield
    except (BuildError, ImportError) as error:
        if not (path := folder()):
            raise
        raise BuildError(
            f"{_what_is_missing(path, variant)}, and it cannot be compiled here ({error}). "
            f"On a machine with a compiler, add it with:\n{_command(path, variant, gpu)}"
        ) from error


def _what_is_missing(path: Path, variant: Variant) -> str:
    if current := _current(variant):
        return f"{path} has this variant of {variant.operator} only for {describe_targets(current)}"
    if _by_name(variant):
        return f"{path} has this variant of {variant.operator} from another version of tvm_vision"
    return f"{path} lacks this variant of {variant.operator}"


def _command(path: Path, variant: Variant, gpu: int | None) -> str:
    """For all the folder's targets, and for this device if none of them is its own."""
    manifest = Manifest.read(path)
    device = None if gpu is None else Gpu.at(gpu)
    builds = [entry for own in manifest.builds.values() for entry in own]
    targets = manifest.targets
    if device is None and all(map(capabilities, targets)):
        targets.append("cpu")
    if device and not any(entry.needs.are_met(entry.target, device) for entry in builds):
        targets.append(f"cuda:sm_{device.capability}")
    name = next(iter(_by_name(variant)), variant.unique_name())
    words = ["tvm-vision", "compile", f"{name}={variant.word()}"]
    words += [word for target in dict.fromkeys(targets) for word in ("--target", target)]
    if (device and device.cuda == 12) or any(entry.needs.cuda == 12 for entry in builds):
        words += "--cuda", "12"
    if THIS_HOST != "x86_64":
        words += "--host", THIS_HOST
    return shlex.join([*words, "-o", str(path)])


def _current(variant: Variant) -> list[Entry]:
    """Another version's library may take other arguments than this version's public function passes."""
    return [entry for own in _by_name(variant).values() for entry in own if entry.compiled_by == sources_digest()]


def _by_name(variant: Variant) -> dict[str, list[Entry]]:
    builds = _manifest(path, variant.operator).builds if (path := folder()) else {}
    return {name: own for name, own in builds.items() if own[0].serves(variant.operator, variant.options)}


def _manifest(path: Path, operator: str) -> Manifest:
    try:
        manifest = Manifest.read(path, operator.__eq__)
        require_this_host(path, manifest.host)
    except ManifestError as error:
        raise ManifestError(f"{PRECOMPILED_VARIABLE}: {error}") from error
    return manifest


@functools.cache
def _absolute(setting: str) -> Path:
    """The program may change its directory later."""
    return Path(setting).absolute()
