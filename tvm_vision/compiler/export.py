"""A folder of operators compiled ahead of time, with the loader that runs them.

Everything is built in a temporary folder. Then, under the folder's lock, its manifest is read again and added to, so
that two commands can write to one folder at once.
"""

import contextlib
import errno
import functools
import itertools
import os
import tempfile
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path

from tvm_vision import runtime
from tvm_vision.runtime.fit import capabilities
from tvm_vision.runtime.manifest import FILE_NAME, Entry, Manifest
from tvm_vision.runtime.signature import Signature
from tvm_vision.writing import locked

from . import c_header, c_library
from .build import build_entry
from .folder_update import install, made_folder
from .logs import as_logged
from .lower import defaults, interface
from .settings import Size, tuned
from .targets import Target
from .variant import Variant
from .workers import worker_pool

LOADER = "tvm_vision_runtime"
_C_FILES = c_header.FILE_NAME, c_library.RELAY_HEADER, c_library.FILE_NAME
_TYPICAL_SIZES = {"small": 1 << 12, "medium": 1 << 19, "large": 1 << 24}


def export(
    variants: Mapping[str, Variant],
    targets: Sequence[Target],
    folder: Path,
    size: Size = None,
    recorded_sizes: Mapping[str, Sequence[int]] | None = None,
) -> Generator[tuple[str, str], None, None]:
    """Yields each name and target when it is compiled. The folder changes once all are, and keeps its other entries.

    Settings are those for a name's `recorded_sizes` if it has any, and otherwise for `size`.
    """
    _check_destination(folder, variants, targets)
    recorded_sizes = recorded_sizes or {}
    jobs = [(name, target) for name in variants for target in targets]
    for target in targets:
        target.schedule()  # Its imports, once for all workers.
    with tempfile.TemporaryDirectory() as work, worker_pool(len(jobs), Path(work)) as pool:
        builds = []
        for name, target in jobs:
            variant = tuned(variants[name], str(target), recorded_sizes.get(name, [size])[0])
            builds.append(pool.submit(build_entry, _stem_by_target(name, str(target)), variant, target, Path(work)))
        built = []
        for (name, target), build in zip(jobs, builds, strict=True):
            built.append((name, build.result()._replace(sizes=tuple(recorded_sizes.get(name, _elements(size))))))
            yield name, str(target)
        with made_folder(folder), locked(folder):
            _add(_checked_manifest(folder, variants, targets), built, folder, Path(work), pool)


def _elements(size: Size) -> list[int]:
    return [] if size is None else [_TYPICAL_SIZES[size] if isinstance(size, str) else size]


def _add(old: Manifest, built: Sequence[tuple[str, Entry]], folder: Path, work: Path, pool: Executor) -> None:
    """The caller holds the folder's lock."""
    targets = [entry.target for _, entry in built]
    files: dict[str, Path] = {}
    manifest = old
    for name, entry in built:
        stem = _stem(old, name, entry.target, targets)
        placed = entry._replace(library=f"{stem}.so", source=f"{stem}{Path(entry.source).suffix}")
        files |= {placed.library: work / entry.library, placed.source: work / entry.source}
        manifest = manifest.with_entry(name, placed)
    linked_names = [name for name in _own_files(old, folder) if name.startswith(f"{c_library.FILE_NAME}.")]
    (c_folder := work / "c").mkdir()
    pool.submit(c_library.write, manifest, c_folder, linked_names).result()
    files |= {path.name: path for path in c_folder.iterdir()}
    files |= _loader_files()
    _check_replaceable(old, folder, files)
    files[FILE_NAME] = work / FILE_NAME
    files[FILE_NAME].write_bytes(manifest.encode())
    install({folder / name: source for name, source in files.items()})


def _check_destination(folder: Path, variants: Mapping[str, Variant], targets: Sequence[Target]) -> None:
    """Raises now what would otherwise come only after compiling."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(nearest))
    if not os.access(nearest, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(nearest))
    names = list(map(str, targets))
    with locked(folder) if folder.exists() else contextlib.nullcontext():
        manifest = _checked_manifest(folder, variants, targets)
        files = [
            _stem(manifest, name, target, names) + suffix
            for name, target in itertools.product(variants, names)
            for suffix in (".so", ".cu" if capabilities(target) else ".ll")
        ]
        _check_replaceable(manifest, folder, [*files, *_C_FILES, *_loader_files()])
    for target in targets:
        target.require_tools()


def _checked_manifest(folder: Path, variants: Mapping[str, Variant], targets: Sequence[Target]) -> Manifest:
    """The folder's manifest, if the variants can be added to it."""
    host = targets[0].host
    names = list(map(str, targets))
    manifest = Manifest.read(folder) if os.path.lexists(folder / FILE_NAME) else Manifest({}, host)
    if manifest.host != host:
        raise ValueError(f"{folder} was compiled for {manifest.host}, not {host}: pass --host, or name another folder")
    # Nothing could choose between two libraries for the CPU.
    if len(cpus := {target for target in (*manifest.targets, *names) if not capabilities(target)}) > 1:
        raise ValueError(
            f"a folder holds code for one kind of CPU, and {folder} would have {' and '.join(sorted(cpus))}"
        )
    if (stem := c_library.FILE_NAME.removesuffix(".so")) in variants:
        raise ValueError(f"{stem} is the name of the folder's own library: choose another")
    for name, variant in variants.items():
        for kept in manifest.builds.get(name, ()):
            if kept.target not in names and not _is_same_variant(kept, variant):
                raise ValueError(
                    f"{folder} has another form of {name}, for {kept.target}: compile for that target too, "
                    f"or choose another name, as in other={variant.word()}"
                )
    return manifest


def _is_same_variant(entry: Entry, variant: Variant) -> bool:
    """A name means one variant on every target."""
    options = as_logged(defaults(variant.operator) | variant.options)
    is_same = entry.operator == variant.operator and options | entry.options == options
    return is_same and _parameters(entry.signature) == _parameters(interface(variant))


def _parameters(signature: Signature) -> list[tuple[str, int]]:
    return [(p.dtype, len(p.shape or ())) for p in signature.arguments + signature.results]


def _check_replaceable(manifest: Manifest, folder: Path, names: Iterable[str]) -> None:
    own = _own_files(manifest, folder)
    for name in names:
        if os.path.lexists(folder / name) and not (name in own and (folder / name).is_file()):
            raise FileExistsError(
                f"{folder / name} was not written by `tvm-vision compile`, so it is left as it is; "
                "move it or name another folder"
            )


def _own_files(manifest: Manifest, folder: Path) -> set[str]:
    """Those that earlier commands have written. Without a manifest there are none."""
    own = {name for builds in manifest.builds.values() for entry in builds for name in (entry.library, entry.source)}
    if manifest.builds:
        own.update(_loader_files())
    if manifest.native.builds:
        own.update(_C_FILES)
        own.update(path.name for path in folder.glob(f"{c_library.FILE_NAME}.{'[0-9a-f]' * 8}"))
    return own


@functools.cache
def _loader_files() -> dict[str, Path]:
    return {f"{LOADER}/{path.name}": path for path in Path(runtime.__file__).parent.glob("*.py")}


def _stem(manifest: Manifest, name: str, target: str, targets: Sequence[str]) -> str:
    """A library that is replaced keeps its path. Where there are several targets, new ones go in a folder for each."""
    for entry in manifest.builds.get(name, ()):
        if entry.target == target and entry.library == f"{name}.so":
            return name
    return name if {*manifest.targets, *targets} == {target} else _stem_by_target(name, target)


def _stem_by_target(name: str, target: str) -> str:
    return f"{target.replace(':', '-')}/{name}"
