"""Tuning logs: a file for each target, with a line of JSON for each measurement."""

import contextlib
import json
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
from attrs.validators import deep_mapping, gt, in_, instance_of, lt, optional

from tvm_vision.runtime.upgrades import upgrade_record
from tvm_vision.writing import locked, replace_file

from . import json_lines
from .variant import Settings

FORMAT = 3
SIZE_CLASSES = {"small": 1 << 17, "medium": 1 << 22, "large": math.inf}
"""A call is in the first class whose bound is above the number of elements in its arguments."""

_POSITIVE: list[Any] = [instance_of((int, float)), gt(0), lt(1e12)]


@attrs.frozen(kw_only=True)
class Record:
    operator: str = attrs.field(validator=instance_of(str))
    size: str = attrs.field(validator=in_(tuple(SIZE_CLASSES)))
    elements: int | None = attrs.field(default=None, validator=optional([instance_of(int), gt(0)]))
    options: dict[str, Any] = attrs.field(factory=dict, validator=instance_of(dict))
    workload: str = attrs.field(validator=instance_of(str))
    config: Settings = attrs.field(validator=deep_mapping(instance_of(str), instance_of(dict), instance_of(dict)))
    us: float | None = attrs.field(validator=optional(_POSITIVE))
    """The time of one call, or None if the candidate failed."""
    error: str | None = attrs.field(default=None, validator=optional(instance_of(str)))
    device: str = attrs.field(validator=instance_of(str))
    tvm: str = attrs.field(validator=instance_of(str))


def size_class(elements: int) -> str:
    return next(name for name, bound in SIZE_CLASSES.items() if elements < bound)


def size_of(arguments: Sequence[Any]) -> int | None:
    """The number of elements in a call's arrays, or None if a graph has left a size open."""
    shapes = [argument.shape for argument in arguments if hasattr(argument, "shape")]
    return sum(map(math.prod, shapes)) if all(isinstance(n, int) for shape in shapes for n in shape) else None


def as_logged(options: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(options))


def log_path(folder: Path, target: str) -> Path:
    return folder / f"{target.replace(':', '-')}.jsonl"


def read(path: Path) -> list[Record]:
    """A log that does not exist is empty. A `ValueError` names the line that is wrong."""
    try:
        return list(json_lines.parse(path.read_text("utf-8-sig"), _record)) if os.path.exists(path) else []
    except ValueError as error:
        raise ValueError(f"cannot read the tuning log {path}: {error}") from error


def read_what_is_whole(path: Path) -> list[Record]:
    """For a build, which a damaged log must not stop: a warning, and the records of the valid lines."""
    try:
        return read(path)
    except (ValueError, OSError) as error:
        warnings.warn(f"{error}; what cannot be read is ignored", stacklevel=1)
    records: list[Record] = []
    with contextlib.suppress(OSError):
        for line in path.read_text("utf-8-sig", errors="replace").splitlines():
            with contextlib.suppress(ValueError):
                records += json_lines.parse(line, _record)
    return records


def append(path: Path, record: Record) -> None:
    """The log is replaced as a whole, so that an interruption or a full disk leaves no partial line."""
    fields = attrs.asdict(record, filter=lambda field, value: field.name != "error" or value is not None)
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.parent):
        earlier = path.read_bytes() if path.exists() else b""
        separator = b"\n" if earlier and not earlier.endswith(b"\n") else b""
        replace_file(path, earlier + separator + json_lines.encode([{"format": FORMAT, **fields}]))


def _record(format: Any = None, **fields: Any) -> Record:
    if format not in range(1, FORMAT + 1):
        raise ValueError(f"the record has format {format!r}, and this release reads formats 1 to {FORMAT}")
    record = Record(**fields)
    return record if format == FORMAT else Record(**upgrade_record(attrs.asdict(record, recurse=False)))
