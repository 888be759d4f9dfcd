"""Refusing the output of another kind of YOLO, which would otherwise decode silently to wrong boxes.

The input size shows which axis runs over the boxes: a YOLO predicts one or three for each cell of its grids.
"""

from tvm import te, tirx

from tvm_vision.language.definition import Inputs
from tvm_vision.language.expr import Expr
from tvm_vision.tables import YOLO_STRIDES

from ..images.placement import Pair

_MAX_USUAL_CHANNELS = 128
"""Fewer may equal a number of boxes by chance: COCO's 84 channels are also the cells of a 64 x 64 input."""
_NMS_FREE_ROWS = 300
_NMS_FREE_COLUMNS = 6


def require_boxes_along(inputs: Inputs, output: te.Tensor, axis: int, input_size: Pair, layout: str) -> None:
    """Refuses an output [B, _, _] whose boxes evidently run along the other axis. `layout` is the expected shape."""
    boxes = output.shape[axis]
    channels = output.shape[3 - axis]
    is_longer = channels > tirx.max(boxes, _MAX_USUAL_CHANNELS)
    is_transposed = tirx.all(is_longer, _counts_boxes(channels, input_size))
    if axis == 2:
        is_transposed = tirx.any(is_transposed, tirx.all(channels == _NMS_FREE_ROWS, boxes == _NMS_FREE_COLUMNS))
    message = (
        f"output: expected shape {layout}, got [{{}}, {{}}, {{}}], whose boxes run along the other axis for an input "
        "of {} x {}. Transpose it, or use the function for its kind of model"
    )
    inputs.require(tirx.Not(is_transposed), message, *output.shape, *input_size)


def require_selected_rows(inputs: Inputs, output: te.Tensor, input_size: Pair) -> None:
    """Refuses, in place of an NMS-free model's rows, a row of class scores for every box of the grids."""
    require_boxes_along(inputs, output, 1, input_size, "[B, N, 6 or more]")
    _, rows, columns = output.shape
    is_dense = tirx.all(rows > _NMS_FREE_ROWS, columns > _NMS_FREE_COLUMNS, _counts_boxes(rows, input_size))
    message = (
        "output: expected the selected boxes of an NMS-free model, got [{}, {}, {}], which has every box for an input "
        "of {} x {}. Use the function for its kind of model"
    )
    inputs.require(tirx.Not(is_dense), message, *output.shape, *input_size)


def _counts_boxes(length: Expr, input_size: Pair) -> Expr:
    width, height = input_size
    cells = [sum(tirx.ceildiv(width, s) * tirx.ceildiv(height, s) for s in strides) for strides in YOLO_STRIDES]
    return tirx.any(*(length == count * anchors for count in cells for anchors in (1, 3)))
