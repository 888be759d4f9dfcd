"""Checking an argument that is a list of boxes."""

from tvm_vision.options import box_columns
from tvm_vision.runtime.place import Place

from .. import checks
from ..kinds import Array


def list_of_boxes(place: Place, name: str, boxes: Array, box_format: str) -> tuple[Array, str]:
    """As `checks.tensor`. An empty list arrives with shape [0], and is reshaped to [0, 4] or [0, 5]."""
    boxes, dtype = checks.tensor(place, name, boxes, checks.NUMBERS)
    return place.reshape(boxes, (0, box_columns(box_format))) if boxes.shape == (0,) else boxes, dtype
