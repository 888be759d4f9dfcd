"""Running an operator where its arrays live."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from tvm_vision.compiler import precompiled
from tvm_vision.compiler.cache import load_or_build
from tvm_vision.compiler.logs import size_of
from tvm_vision.compiler.recording import Recorder
from tvm_vision.compiler.settings import forget_logs, tuned
from tvm_vision.compiler.targets import Target, target_of
from tvm_vision.compiler.variant import Variant
from tvm_vision.lifetime import uninterrupted
from tvm_vision.options import CHOICES
from tvm_vision.runtime import Operator
from tvm_vision.runtime.manifest import Entry
from tvm_vision.runtime.place import RECORD_VARIABLE, Array, ArrayPlace, Place, Runner
from tvm_vision.runtime.runners import explain

from . import checks
from .graph import GraphPlace, Node


class Launch(NamedTuple):
    """One call of a module. A detector makes several."""

    place: ArrayPlace
    target: Target
    variant: Variant
    """With the settings that it took."""
    arguments: Sequence[Any]
    precompiled: Path | None = None
    """The folder that its module came from, unless that was the cache."""


_METHODS = "run", "run_trimmed", "run_counted"
_SIZE_BITS = 33
"""Calls of more elements than so many bits can count all take the same settings."""
_watchers: list[Callable[[Launch], None]] = []
_every_tuned: list["_Tuned"] = []


def call(place: Place, operator: str, *arguments: Any, **options: Any) -> list[Array]:
    """`arguments` are those of the operator's definition, in order, and `options` are its structural options."""
    return runner(place, operator, options).run(arguments)


def runner(place: Place, operator: str, options: dict[str, Any]) -> Runner:
    """The options, which an operator always gives in the same order, are checked when a place first meets them."""
    try:
        return place.runners[operator, *options.values()]
    except (KeyError, TypeError):
        pass
    options = {key: checks.choice(key, value) if key in CHOICES else value for key, value in options.items()}
    variant = Variant(operator, options)
    made = Node(place, variant) if isinstance(place, GraphPlace) else _Tuned(place, variant)  # type: ignore[arg-type]
    return place.runners.setdefault((operator, *options.values()), made)


@contextlib.contextmanager
def watched(watcher: Callable[[Launch], None]) -> Iterator[None]:
    """Within it, `watcher` is told of each launch that any thread has made. Outside it, calls pay nothing for that."""
    _watchers.append(watcher)
    try:
        choose_again()
        yield
    finally:
        _watchers.remove(watcher)
        choose_again()


def choose_again() -> None:
    """Later calls take their settings from the logs as they are by then."""
    forget_logs()
    for own in _every_tuned:
        own.reset()


class _Tuned:
    """A variant's modules: one for each range of sizes that has settings of its own, loaded when it is first needed.

    The methods of a `Runner` are replaced as modules are loaded, at best by the only module's own.
    """

    def __init__(self, place: ArrayPlace, variant: Variant) -> None:
        self._place = place
        self._target = target_of(place)
        self._variant = variant
        self._loaded: dict[Variant, Runner] = {}
        self._precompiled: dict[Variant, Entry] = {}
        self._first = {name: functools.partial(self._run_first, name) for name in _METHODS}
        self._recorder = _recorder(path) if (path := os.environ.get(RECORD_VARIABLE)) else None
        self.reset()
        _every_tuned.append(self)

    def reset(self) -> None:
        self._variants: list[Variant] = []
        """By the number of bits in a call's size."""
        self.run, self.run_trimmed, self.run_counted = self._first.values()

    def _run_first(self, method: str, arguments: Sequence[Any]) -> Any:
        elements = size_of(arguments) or 0
        variants = self._variants = self._variants or self._choose()
        variant = variants[min(elements.bit_length(), _SIZE_BITS)]
        if variant not in self._loaded:
            self._load(variant, arguments)
        watchers = list(_watchers)
        if not (watchers or self._recorder):
            self.run, self.run_trimmed, self.run_counted = (self._by_size(m, variants, arguments) for m in _METHODS)
        results = getattr(self._loaded[variant], method)(arguments)
        if self._recorder:
            self._recorder.add(self._variant, elements)
        folder = precompiled.folder() if self._precompiled else None
        for watcher in watchers:
            watcher(Launch(self._place, self._target, variant, arguments, folder))
        return results

    def _choose(self) -> list[Variant]:
        """The variant with its settings, for each number of bits in a call's size."""
        sizes = [1 << bits >> 1 for bits in range(_SIZE_BITS + 1)]
        if candidates := precompiled.entries(self._variant, self._place.gpu):
            entries = [precompiled.nearest(candidates, size) for size in sizes]
            variants = [attrs.evolve(self._variant, settings=entry.settings) for entry in entries]
            self._precompiled = dict(zip(variants, entries, strict=True))
            return variants
        with precompiled.advising(self._variant, self._place.gpu):
            return [tuned(self._variant, str(self._target), size) for size in sizes]

    @uninterrupted()
    def _load(self, variant: Variant, arguments: Sequence[Any]) -> None:
        if variant in self._precompiled and (folder := precompiled.folder()):
            module = Operator(folder, self._precompiled[variant])
        else:
            with precompiled.advising(self._variant, self._place.gpu):
                module = load_or_build(variant, self._target, functools.partial(self._check, variant, arguments))
        self._parameters = module.signature.arguments
        self._loaded[variant] = module.runner(self._place)

    def _by_size(self, method: str, variants: list[Variant], arguments: Sequence[Any]) -> Any:
        """`size_of` takes microseconds, so it is written out for these arguments, each counted in its quickest way."""
        table = [getattr(self._loaded[v], method) if v in self._loaded else self._first[method] for v in variants]
        if all(variant == variants[0] for variant in variants):
            return table[0]
        counts = [
            f"prod(a[{i}].shape)" if parameter.access == "constant"
            else f"a[{i}].numel()" if hasattr(arguments[i], "numel") else f"a[{i}].size"
            for i, parameter in enumerate(self._parameters) if parameter.shape is not None
        ]  # fmt: skip
        names = {"table": table + table[-1:] * 64, "prod": math.prod}
        return eval(f"lambda a: table[({' + '.join(counts)}).bit_length()](a)", names)

    def _check(self, variant: Variant, arguments: Sequence[Any]) -> None:
        """So that a wrong call or a missing tool shows at once, and not after seconds of importing and compiling."""
        self._target.require_tools()
        explain(self._place, precompiled.signature_of(variant), arguments)


@functools.cache
def _recorder(path: str) -> Recorder:
    return Recorder(Path(path))
