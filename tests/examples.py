"""The examples in the manual."""

import re
import textwrap
from pathlib import Path


def example(page, heading):
    """The Python code of one section, joined."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    (section,) = (part for part in re.split(r"^## ", text, flags=re.MULTILINE) if part.startswith(f"{heading}\n"))
    return "\n".join(map(textwrap.dedent, re.findall(r"```python\n(.*?)```", section, re.DOTALL)))
