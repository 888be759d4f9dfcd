"""Tuning the user's own calls, and showing which settings they take."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm_vision.api import checks
from tvm_vision.api.call import Launch, watched
from tvm_vision.compiler.logs import size_of
from tvm_vision.compiler.settings import choose

from .outcome import TuningOutcome


class SettingsUsed(NamedTuple):
    """What one call of a compiled module ran with."""

    operator: str
    """The module's name. A detector calls several."""
    elements: int
    """The size of the call: how many elements its arrays have."""
    settings: dict[str, dict[str, Any]]
    """The values that differ from the defaults, by config class and field."""
    source: str
    """The log and the workloads that decided, or "the defaults", or the precompiled folder."""


def tune(function: Callable[[], object], *, budget: float = 300.0) -> list[TuningOutcome]:
    """Autotunes the calls that a function makes, and writes the fastest settings to your tuning logs.

    Later calls of about the same size take those settings, in this process too. A candidate whose result differs from
    that of your call is rejected. It needs the `tune` extra.

    Args:
        function: Calls operators on your own arrays, as in `lambda: tv.nms(boxes, scores, 0.5)`. It is run once.
        budget: Seconds to spend at most. The defaults and the settings now in use are timed however short it is.

    Returns:
        What was found for each call that has settings to tune.
    """
    _require_function(function)
    if not checks.real("budget", budget) > 0:
        raise ValueError(f"budget: expected a number of seconds above 0, got {budget}")
    from .search import Search  # It imports TVM.

    return Search(jobs=len(os.sched_getaffinity(0))).run({"": function}, budget)


def settings_used(function: Callable[[], object]) -> list[SettingsUsed]:
    """Runs a function once, and says which tuned settings each of its calls took.

    Args:
        function: Calls operators on your own arrays, as for `tune`.

    Returns:
        An item for each call of a compiled module, in order.
    """
    _require_function(function)
    used = []

    def note(launch: Launch) -> None:
        variant = launch.variant
        elements = size_of(launch.arguments) or 0
        source = str(launch.precompiled or choose(variant, str(launch.target), elements).source)
        used.append(SettingsUsed(variant.operator, elements, variant.settings, source))

    with watched(note):
        function()
    return used


def _require_function(function: Any) -> None:
    if not callable(function):
        raise TypeError(f"function: expected one such as `lambda: tv.sort(x)`, got {type(function).__name__}")
