"""`manifest.json`: what a folder of compiled operators holds."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .elf import THIS_HOST
from .fit import Needs, preference
from .signature import Parameter, Range, Requirement, Signature
from .upgrades import upgrade_manifest

FORMAT = 3
FILE_NAME = "manifest.json"


class ManifestError(ValueError):
    """A folder of compiled operators is incomplete, damaged, for another machine, or from a later release."""


class Entry(NamedTuple):
    """One library: a variant of an operator, compiled for one target."""

    operator: str
    options: dict[str, Any]
    library: str
    sha256: str
    source: str
    signature: Signature
    target: str
    needs: Needs = Needs()
    is_format_1: bool = False
    """Such a library has only `main`, and does not load without tvm-ffi."""
    defaults: dict[str, Any] = {}  # noqa: RUF012
    """The values of the options that a call leaves out."""
    settings: dict[str, Any] = {}  # noqa: RUF012
    """The tuned settings that it was compiled with."""
    sizes: tuple[int, ...] = ()
    """The sizes of the calls that those settings were chosen for, if any were named."""
    compiled_by: str = ""
    """A digest of the sources of tvm_vision that compiled it."""

    def serves(self, operator: str, options: dict[str, Any]) -> bool:
        """Whether it is the variant that a call with these structural options asks for."""
        return operator == self.operator and self.defaults | json.loads(json.dumps(options)) == self.options


class Manifest(NamedTuple):
    builds: dict[str, list[Entry]]
    """For each name, a library for each target. A device takes the first that fits it."""
    host: str = THIS_HOST
    """The architecture of the CPU that loads the libraries, as `uname -m` prints it."""

    @property
    def entries(self) -> dict[str, Entry]:
        """One library for each name. Their scratch formulas may differ, but not their parameters."""
        return {name: builds[0] for name, builds in self.builds.items()}

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(entry.target for builds in self.builds.values() for entry in builds))

    @property
    def native(self) -> "Manifest":
        """The libraries that C can call."""
        builds = {name: [entry for entry in own if not entry.is_format_1] for name, own in self.builds.items()}
        return self._replace(builds={name: own for name, own in builds.items() if own})

    def identity(self, name: str) -> str:
        """A digest of those of a name's libraries that C can call."""
        checksums = sorted(entry.sha256 for entry in self.native.builds.get(name, ()))
        return hashlib.sha256("".join(checksums).encode()).hexdigest()[:8]

    def with_entry(self, name: str, entry: Entry) -> "Manifest":
        """It takes the place of the name's library for the same target."""
        builds = [entry, *(other for other in self.builds.get(name, ()) if other.target != entry.target)]
        return self._replace(builds=self.builds | {name: sorted(builds, key=lambda build: preference(build.target))})

    def encode(self) -> bytes:
        document = {"format": FORMAT, "host": self.host, "operators": _plain(self.builds)}
        return f"{json.dumps(document, indent=1)}\n".encode()

    @classmethod
    def read(cls, folder: Path, wanted: Callable[[str], bool] = lambda operator: True) -> "Manifest":
        """Checking formulas takes most of the time, which is saved for the operators that are not `wanted`."""
        path = folder / FILE_NAME
        try:
            document = json.loads(path.read_bytes())
            if document["format"] not in range(1, FORMAT + 1):
                raise ValueError(f"it has format {document['format']!r}, and this release reads formats 1 to {FORMAT}")
            if document["format"] < FORMAT:
                document = upgrade_manifest(document, folder)
            builds = {
                _name(name): [_entry(**entry) for entry in (first, *rest)]
                for name, (first, *rest) in document["operators"].items()
                if wanted(first["operator"])
            }
            return cls(builds, _name(document["host"]))
        except KeyError as error:
            raise ManifestError(f"{path} lacks the field {error}") from error
        except (OSError, ValueError, TypeError, AttributeError, OverflowError, SyntaxError, RecursionError) as error:
            raise ManifestError(f"cannot read {path}: {error}") from error


def require_this_host(folder: Path, host: str) -> None:
    if host != THIS_HOST:
        raise ManifestError(f"{folder} was compiled for {host}, and this machine is {THIS_HOST}")


def describe_targets(builds: Iterable[Entry]) -> str:
    return ", ".join(entry.needs.describe(entry.target) for entry in builds)


def checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value


def _entry(**fields: Any) -> Entry:
    entry = Entry(**fields)
    for text in (entry.operator, entry.library, entry.sha256, entry.source, entry.target, entry.compiled_by):
        _text(text)
    return entry._replace(
        options=dict(entry.options),
        signature=_signature(entry.signature),
        needs=Needs(**{key: int(value) for key, value in fields.get("needs", {}).items()}),
        is_format_1=bool(entry.is_format_1),
        defaults=dict(entry.defaults),
        settings=dict(entry.settings),
        sizes=tuple(map(int, entry.sizes)),
    )


def _signature(fields: Any) -> Signature:
    arguments, results = (tuple(_parameter(**p) for p in fields[part]) for part in ("arguments", "results"))
    requirements = tuple(_requirement(**requirement) for requirement in fields.get("requirements", ()))
    temporaries = tuple(map(_text, fields["temporaries"]))
    signature = Signature(arguments, results, _text(fields["scratch"]), temporaries, requirements)
    signature.validate()
    return signature


def _parameter(
    name: str, dtype: str, shape: list[str] | None, access: str = "compact", label: str = "", range: Any = ()
) -> Parameter:
    sizes = None if shape is None else tuple(map(_text, shape))
    return Parameter(_name(name), _name(dtype), sizes, _text(access), _text(label), _range(**dict(range)))


def _range(least: float | None = None, most: float | None = None, allows_nan: bool = True) -> Range:
    if not all(bound is None or math.isfinite(bound) for bound in (least, most)):
        raise ValueError(f"expected a finite range, got {least} to {most}")
    return Range(least, most, bool(allows_nan))


def _requirement(holds: str, message: str, values: list[str]) -> Requirement:
    return Requirement(_text(holds), _text(message), tuple(map(_text, values)))


def _name(value: Any) -> str:
    """It goes into the C header."""
    if not f"_{_text(value)}".isidentifier():
        raise ValueError(f"expected a name, got {value!r}")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected a string, got {value!r}")
    return value
