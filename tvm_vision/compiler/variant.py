"""The name of one compiled module."""

import hashlib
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

    def word(self) -> str:
        """As `tvm-vision compile` takes it: OPERATOR[:OPTION=VALUE,...]."""
        options = ",".join(
            f"{name}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
            for name, value in sorted(self.options.items())
        )
        return f"{self.operator}:{options}" if options else self.operator

    def unique_name(self) -> str:
        """A name for its entry in a folder, where the user has given none."""
        return f"{self.operator}_{hashlib.sha256(self.word().encode()).hexdigest()[:6]}"
