"""Files with a JSON object on each line. An object may also span lines, as it does after a formatter."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")

_BLANK = re.compile(r"\s*")


def parse(text: str, make: Callable[..., Item]) -> Iterator[Item]:
    """`make(**fields)` of each object. A `ValueError` names the line that is wrong."""
    decoder, end = json.JSONDecoder(), 0
    while (start := _BLANK.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            fields, end = decoder.raw_decode(text, start)
            yield make(**fields)
        except (TypeError, ValueError, RecursionError) as error:
            line = text.count("\n", 0, start) + 1
            raise ValueError(f"line {line}: {error.args[0]}") from error


def encode(objects: Iterable[dict[str, Any]]) -> bytes:
    return "".join(f"{json.dumps(fields)}\n" for fields in objects).encode()
