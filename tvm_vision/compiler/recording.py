"""The calls that a program makes, recorded so that `tvm-vision compile --calls` can compile just those.

The file has a line of JSON for each variant and size: `format`, `operator`, `options` and `elements`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tvm_vision.writing import locked, replace_file

from . import json_lines
from .logs import as_logged
from .variant import Variant

FORMAT = 1


class RecordedCall(NamedTuple):
    variant: Variant
    elements: int

    def stands_for(self, other: "RecordedCall") -> bool:
        """Sizes with equally many bits take the same settings."""
        return self.variant == other.variant and self.elements.bit_length() == other.elements.bit_length()


class Recorder:
    """Adds to a file as calls are made, so that it is complete however the program ends. Processes may share it."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._seen: set[tuple[Variant, int]] = set()

    def add(self, variant: Variant, elements: int) -> None:
        if (key := (variant, elements.bit_length())) in self._seen:
            return
        call = RecordedCall(Variant(variant.operator, as_logged(variant.options)), elements)
        with locked(self._path.parent):
            calls = read(self._path) if self._path.exists() else []
            if not any(earlier.stands_for(call) for earlier in calls):
                replace_file(self._path, _encode([*calls, call]))
        self._seen.add(key)


def read(path: Path) -> list[RecordedCall]:
    """A `ValueError` names the line that is wrong."""
    try:
        return list(json_lines.parse(path.read_text("utf-8-sig"), _call))
    except ValueError as error:
        raise ValueError(f"{path} is not a file of recorded calls: {error}") from error


def _call(format: Any, operator: Any, options: Any, elements: Any) -> RecordedCall:
    if format != FORMAT:
        raise ValueError(f"it has format {format!r}, and this release reads format {FORMAT}")
    if not (isinstance(operator, str) and isinstance(options, dict) and isinstance(elements, int)):
        raise TypeError("expected an operator's name, its options, and a number of elements")
    return RecordedCall(Variant(operator, options), elements)


def _encode(calls: Sequence[RecordedCall]) -> bytes:
    return json_lines.encode(
        {"format": FORMAT, "operator": variant.operator, "options": variant.options, "elements": elements}
        for variant, elements in calls
    )
