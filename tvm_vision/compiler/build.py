"""Building variants into a folder that the runtime can load."""

from collections.abc import Mapping
from pathlib import Path

from tvm_vision.runtime import elf
from tvm_vision.runtime.manifest import FILE_NAME, Entry, Manifest, checksum
from tvm_vision.writing import replace_file

from .logs import as_logged
from .lower import defaults, lower
from .sources import sources_digest
from .targets import Target
from .tools import BuildError
from .variant import Variant


def build_entry(stem: str, variant: Variant, target: Target, folder: Path) -> Entry:
    """`stem` is the library's path within the folder, without its suffix."""
    lowered = lower(variant, target.schedule())
    library = folder / f"{stem}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    source = target.build(lowered.function, lowered.signature, library)
    if (host := elf.host_of(library.read_bytes())) != target.host:
        raise BuildError(
            f"CXX builds for {host}, and not for {target.host}: `tvm-vision compile --host` cross-compiles"
        )
    return Entry(
        operator=variant.operator,
        options=as_logged(defaults(variant.operator) | variant.options),
        library=f"{stem}.so",
        sha256=checksum(library),
        source=f"{stem}{source.suffix}",
        signature=lowered.signature,
        target=str(target),
        needs=target.needs(),
        defaults=as_logged(defaults(variant.operator)),
        settings=variant.settings,
        compiled_by=sources_digest(),
    )


def build(variants: Mapping[str, Variant], target: Target, folder: Path) -> None:
    """Writes a library and its source for each name, and last of all the manifest."""
    builds = {name: [build_entry(name, variant, target, folder)] for name, variant in variants.items()}
    replace_file(folder / FILE_NAME, Manifest(builds, target.host).encode())
