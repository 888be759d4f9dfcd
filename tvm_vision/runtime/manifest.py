"""`manifest.json`: what a folder of compiled operators holds."""

import hashlib
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .fit import Needs, preference
from .signature import Parameter, Range, Requirement, Signature

FORMAT = 2
"""Format 1 has one target for the whole folder, and no requirements, access or labels in its signatures."""
FILE_NAME = "manifest.json"


class ManifestError(ValueError):
    """A folder of compiled operators is incomplete, damaged, or from a later release."""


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
    """Whether release 0.1.0 compiled it. Such a library has only `main`, and does not load without tvm-ffi."""


class Manifest(NamedTuple):
    builds: dict[str, list[Entry]]
    """For each name, a library for each target. A device takes the first that fits it."""

    @property
    def entries(self) -> dict[str, Entry]:
        """One library for each name. Their scratch formulas may differ, but not their parameters."""
        return {name: builds[0] for name, builds in self.builds.items()}

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(entry.target for builds in self.builds.values() for entry in builds))

    def identity(self, name: str) -> str:
        """A digest of those of a name's libraries that C can call."""
        checksums = sorted(entry.sha256 for entry in self.builds[name] if not entry.is_format_1)
        return hashlib.sha256("".join(checksums).encode()).hexdigest()[:8]

    def with_entry(self, name: str, entry: Entry) -> "Manifest":
        """It takes the place of the name's library for the same target."""
        builds = [entry, *(other for other in self.builds.get(name, ()) if other.target != entry.target)]
        return Manifest(self.builds | {name: sorted(builds, key=lambda build: preference(build.target))})

    def write(self, folder: Path) -> None:
        document = {"format": FORMAT, "operators": _plain(self.builds)}
        partial = folder / f"{FILE_NAME}.partial"
        partial.write_text(json.dumps(document, indent=1) + "\n")
        partial.replace(folder / FILE_NAME)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / FILE_NAME
        try:
            document = json.loads(path.read_bytes())
            if document["format"] not in (1, FORMAT):
                raise ValueError(f"it has format {document['format']!r}, and this release reads formats 1 to {FORMAT}")
            operators = document["operators"].items()
            if document["format"] == 1:
                operators = [(name, [e | {"target": document["target"], "is_format_1": True}]) for name, e in operators]
            return cls({_name(name): [_entry(**e) for e in (first, *rest)] for name, (first, *rest) in operators})
        except KeyError as error:
            raise ManifestError(f"{path} lacks the field {error}") from error
        except (OSError, ValueError, TypeError, AttributeError, OverflowError, SyntaxError, RecursionError) as error:
            raise ManifestError(f"cannot read {path}: {error}") from error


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


def _entry(
    operator: str,
    options: dict[str, Any],
    library: str,
    sha256: str,
    source: str,
    signature: Any,
    target: str,
    needs: Any = (),
    is_format_1: bool = False,
) -> Entry:
    files = _text(library), _text(sha256), _text(source)
    wanted = Needs(**{key: int(value) for key, value in dict(needs).items()})
    return Entry(
        _text(operator), dict(options), *files, _signature(signature), _text(target), wanted, bool(is_format_1)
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
