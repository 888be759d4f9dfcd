"""What a search has found."""

import json
from pathlib import Path
from typing import Any, NamedTuple


class TuningOutcome(NamedTuple):
    """What tuning has found for one call, in this run and in earlier ones. `print` gives it in a line."""

    workload: str
    """Its name in the log."""
    operator: str
    """The compiled module that it calls."""
    elements: int
    """How many elements its arrays have."""
    settings: dict[str, dict[str, Any]]
    """The winner's values that differ from the defaults, by config class and field."""
    us: float
    """The winner's latency, in microseconds."""
    default_us: float
    """The latency with the defaults."""
    trials: int
    """How many settings have been tried."""
    failed: int
    """How many of them were wrong, crashed or took too long."""
    log: Path
    """The file that has the trials."""

    def __str__(self) -> str:
        winner = f"{self.us:g} us with {json.dumps(self.settings)}" if self.settings else "they stand"
        trials = f"{self.elements} elements, {self.trials} trials, {self.failed} failed"
        return f"{self.workload}: {trials}; {self.default_us:g} us with the defaults, and {winner}"
