"""Windows cut out of an image, which training takes as its hard negatives."""

from tvm import te, tirx

from tvm_vision.language.definition import Inputs, Results, Schedule, register
from tvm_vision.language.expr import Expr
from tvm_vision.language.table_checks import CheckTables

from .hits import declare_window


@register
def crop_windows(inputs: Inputs, schedule: Schedule) -> Results:
    """[K, height, width]: the windows whose first pixels are at `origins` [K, 2], as x and y."""
    image = inputs.tensor("image", ["rows", "columns"], "uint8")
    given = inputs.tensor("origins", ["count", 2], "int32")
    width, height = declare_window(inputs)
    rows, columns = image.shape
    fits = tirx.any(given.shape[0] == 0, tirx.all(width <= columns, height <= rows))
    inputs.require(fits, "image: expected at least {} x {} pixels, got {} x {}", width, height, columns, rows)

    def is_inside(k: Expr) -> Expr:
        x, y = given[k, 0], given[k, 1]
        return tirx.all(x >= 0, x <= columns - width, y >= 0, y <= rows - height)

    inputs.require_rows(given.shape[0], is_inside, "origins: window {} is not inside the image")
    _, (origins,) = schedule(CheckTables(inputs.row_requirements, [given]))
    shape = origins.shape[0], height, width
    return {"windows": te.compute(shape, lambda k, y, x: image[origins[k, 1] + y, origins[k, 0] + x], "windows")}
