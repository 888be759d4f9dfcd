"""Which settings a build gets. This only reads logs: nothing is measured here."""

import difflib
import functools
import json
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from .logs import Record, as_logged, log_path, read_what_is_whole, size_class
from .targets import parse_target
from .tunables import changes
from .variant import Settings, Variant

SHIPPED_LOGS = Path(__file__).parents[1] / "tuning_logs"
_LEAST_GAIN = 1.05
"""Less than this may be noise, and is not worth a module of its own."""
_GAIN_OF_A_CHANGE = 1.02
"""A change that does nothing for the workloads can still win by noise, and then slow other shapes down."""


Size = int | str | None
"""A number of elements, the name of a size class, or None where it is not known."""


class Choice(NamedTuple):
    settings: Settings
    source: str
    """The log and the workloads that decided."""


class _Log(NamedTuple):
    path: Path
    records: dict[str, list[Record]]
    """By operator."""

    def in_class(self, operator: str, size: str) -> list[Record]:
        return [record for record in self.records.get(operator, []) if record.size == size]


def user_logs() -> Path:
    """For a user with no home folder it is a path that does not exist."""
    data = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"))
    return Path(os.environ.get("TVM_VISION_TUNING_LOGS") or data / "tvm_vision" / "tuning_logs")


def tuned(variant: Variant, target: str, size: Size = None) -> Variant:
    """The variant with the best settings on record for calls of a size."""
    return attrs.evolve(variant, settings=choose(variant, target, size).settings)


def choose(variant: Variant, target: str, size: Size) -> Choice:
    """From an operator's own records, or else from its siblings'. Sizes with equally many bits get the same answer."""
    own, shipped = (_read(_find(folder, target)) for folder in (user_logs(), SHIPPED_LOGS))
    name = size_class(size) if isinstance(size, int) else size or "medium"

    def relatives() -> Iterator[tuple[str, set[str] | None]]:
        yield variant.operator, None
        # Finding siblings takes a moment on first use, which an operator with shipped records is spared.
        if variant.operator not in shipped.records:
            yield from _siblings(Variant(variant.operator, variant.options), target, own.path, shipped.path)

    def evidence() -> Iterator[tuple[_Log, list[Record], set[str] | None]]:
        """From the strongest to the weakest."""
        for operator, shared in relatives():
            if not isinstance(size, str):
                yield own, _nearest(own.records.get(operator, []), variant, size), shared
            # A record of format 1 does not say where in its class it lies.
            yield own, [r for r in own.in_class(operator, name) if size == name or r.elements is None], shared
            yield shipped, shipped.in_class(operator, name), shared
        for operator, shared in relatives():
            yield own, own.in_class(operator, name), shared

    for log, records, shared in evidence():
        if any(record.us for record in records):
            settings = {kind: fields for kind, fields in best(records).items() if shared is None or kind in shared}
            return Choice(settings, f"{log.path}: {'; '.join(dict.fromkeys(r.workload for r in records))}")
    return Choice({}, "the defaults")


def forget_logs() -> None:
    """They are read again when they are next needed."""
    for cached in (_find, _read, _siblings):
        cached.cache_clear()


def best(records: Sequence[Record]) -> Settings:
    """Among the records of one operator and size class. The defaults stand unless they are clearly beaten."""
    found = gains(records)

    def merit(key: str) -> float:
        return found[key] / _GAIN_OF_A_CHANGE ** sum(map(len, json.loads(key).values()))

    return json.loads(max((key for key in found if found[key] >= _LEAST_GAIN), key=merit, default="{}"))


def gains(records: Sequence[Record]) -> dict[str, float]:
    """How many times faster than the defaults each config is, by its `config_key`: a geometric mean over workloads.

    Only the device measured last counts, and only configs that were right on every workload.
    """
    times: dict[str, dict[str, float | None]] = defaultdict(dict)
    for record in records:
        if record.device == records[-1].device:
            times[config_key(record.config)][record.workload] = record.us
    default = {workload: us for workload, us in times["{}"].items() if us}
    return {
        key: statistics.geometric_mean(us / (own[workload] or us) for workload, us in default.items())
        for key, own in times.items()
        if default and all(own.values()) and own.keys() >= default.keys()
    }


def config_key(settings: Settings) -> str:
    return json.dumps(settings, sort_keys=True)


def _nearest(records: Sequence[Record], variant: Variant, elements: int | None) -> list[Record]:
    """Those of one workload, whose size has at most one bit more or less: the nearest, most alike, and latest."""
    options = as_logged(variant.options)

    def distance(record: Record) -> tuple[int, int]:
        bits = 0 if elements is None else abs(elements.bit_length() - (record.elements or 0).bit_length())
        return bits, sum(record.options.get(key, value) != value for key, value in options.items())

    workloads = {record.workload: record for record in records if record.elements and record.us}
    nearest = min(reversed(workloads.values()), key=distance, default=None)
    if nearest is None or distance(nearest)[0] > 1:
        return []
    return [record for record in records if (record.workload, record.elements) == (nearest.workload, nearest.elements)]


@functools.cache
def _siblings(variant: Variant, target: str, *paths: Path) -> list[tuple[str, set[str]]]:
    """Logged operators that read any of the variant's configs, and which. The most alike come first."""
    logged: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        for operator, records in _read(path).records.items():
            logged[operator].update(kind for record in records for kind in record.config)
    if not any(kinds for operator, kinds in logged.items() if operator != variant.operator):
        return []
    read = {kind for kind, _, _ in changes(variant, parse_target(target))}

    def likeness(operator: str) -> tuple[float, float]:
        share = len(read & logged[operator]) / len(read | logged[operator])
        return share, difflib.SequenceMatcher(None, operator, variant.operator).ratio()

    related = [operator for operator, kinds in logged.items() if kinds & read and operator != variant.operator]
    return [(operator, read & logged[operator]) for operator in sorted(related, key=likeness, reverse=True)]


@functools.cache
def _find(folder: Path, target: str) -> Path:
    """A processor with no log of its own takes this machine's, since that is where the user has autotuned."""
    path = log_path(folder, target)
    is_missing = target.startswith("cpu") and not os.path.exists(path)
    return log_path(folder, str(parse_target("cpu:native"))) if is_missing else path


@functools.cache
def _read(path: Path) -> _Log:
    log = _Log(path, {})
    for record in read_what_is_whole(path):
        log.records.setdefault(record.operator, []).append(record)
    return log
