"""Getting all of an image's groups from a module whose results have a fixed shape. It synchronizes."""

from collections.abc import Callable
from typing import Any

from tvm_vision.runtime.place import Array, ArrayPlace

_FIRST_ROWS = 2048


def all_groups(
    place: ArrayPlace, group: Callable[[int, int], list[Any]], max_hits: int, threshold: int
) -> tuple[Array, Array]:
    """The boxes and their scores or neighbor counts, from `group(max_hits, max_output)`.

    `group` is a `run_counted` on one image. It is called again if the image turns out to need a larger capacity.
    """
    rows = _first_rows(place, max_hits)
    while True:
        max_groups = max_hits // (threshold + 1)
        boxes, confidences, count = group(max_hits, rows := min(rows, max_groups))
        if count < 0:
            max_hits = rows = -count
        elif count == rows < max_groups:
            rows = max_groups
        else:
            break
    boxes = place.leading(boxes, count)
    confidences = place.leading(confidences, count)
    return (place.copy(boxes), place.copy(confidences)) if place.is_host or rows > _FIRST_ROWS else (boxes, confidences)


def _first_rows(place: ArrayPlace, max_hits: int) -> int:
    """On a GPU, filling many unused rows would take longer than the grouping."""
    return max_hits if place.is_host else _FIRST_ROWS
