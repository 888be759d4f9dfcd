"""The name of one compiled module."""

from typing import Any

import attrs


@attrs.frozen
class Variant:
    """An operator with values for its structural options. Those left out keep their defaults."""

    operator: str
    options: dict[str, Any] = attrs.field(factory=dict, hash=False)

    def __str__(self) -> str:
        options = ",".join(f"{name}={value}" for name, value in sorted(self.options.items()))
        return f"{self.operator}:{options}" if options else self.operator
