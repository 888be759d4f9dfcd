"""Waiting for all of an image's groups, from a module whose results have a fixed shape."""

from collections.abc import Callable
from typing import Any

from tvm_vision.runtime.place import Array, ArrayPlace

_FIRST_ROWS = 2048


def all_groups(
    place: ArrayPlace, group: Callable[[int, int], list[Any]], max_hits: int, threshold: int
) -> tuple[Array, Array]:
    """The boxes and their merits, from `group(max_hits, max_output)`, which is a `run_counted` on one image.

    It is called again if the image turns out to need more room.
    """
    rows = _first_rows(place, max_hits)
    while True:
        most = max_hits // (threshold + 1)
        boxes, merits, count = group(max_hits, rows := min(rows, most))
        if count < 0:
            max_hits = rows = -count
        elif count == rows < most:
            rows = most
        else:
            break
    boxes, merits = place.leading(boxes, count), place.leading(merits, count)
    return (place.copy(boxes), place.copy(merits)) if place.is_host or rows > _FIRST_ROWS else (boxes, merits)


def _first_rows(place: ArrayPlace, max_hits: int) -> int:
    """On a GPU, filling many unused rows would take longer than the grouping."""
    return max_hits if place.is_host else _FIRST_ROWS
