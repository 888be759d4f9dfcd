"""The name of one compiled module."""

import json
from typing import Any

import attrs

Settings = dict[str, dict[str, Any]]
"""Departures from a schedule's defaults, as JSON has them: by the name of a config class, then of its field."""


@attrs.frozen
class Variant:
    """An operator with values for its structural options. Those left out keep their defaults."""

    operator: str
    options: dict[str, Any] = attrs.field(factory=dict, hash=False)
    settings: Settings = attrs.field(factory=dict, hash=False)

    def __str__(self) -> str:
        options = ",".join(f"{name}={value}" for name, value in sorted(self.options.items()))
        settings = f" {json.dumps(self.settings, sort_keys=True)}" if self.settings else ""
        return (f"{self.operator}:{options}" if options else self.operator) + settings
