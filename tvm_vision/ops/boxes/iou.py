"""The pairwise IoU of two lists of boxes."""

import attrs
from tvm import te

from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type
from tvm_vision.language.tabulate import Tabulate
from tvm_vision.options import box_columns

from .boxes import Overlap, corners


@attrs.frozen(eq=False)
class PairwiseIou(Request[te.Tensor]):
    """[N, M], for N boxes in `rows` and M in `columns`."""

    rows: te.Tensor
    columns: te.Tensor
    overlap: Overlap
    """Its threshold is 0, so the IoU is 0 for every pair that fails the prefilter."""

    @property
    def shape(self) -> tuple[Expr, Expr]:
        return self.rows.shape[0], self.columns.shape[0]

    def compute(self, schedule: Schedule) -> te.Tensor:
        iou = self.overlap.iou
        read = self.overlap.read
        table = Tabulate(self.shape, lambda _, i, j: {"iou": iou(read(self.rows, i), read(self.columns, j))})
        return schedule(table)["iou"]


@register
def box_iou(
    inputs: Inputs,
    schedule: Schedule,
    *,
    boxes1_dtype: str = "float32",
    boxes2_dtype: str = "float32",
    box_format: str = "xyxy",
    offset: int = 0,
) -> Results:
    dtype = compute_type(boxes1_dtype, boxes2_dtype)
    rows, columns = (
        corners(inputs.tensor(name, [size, box_columns(box_format)], given, "strided"), box_format, dtype)
        for name, size, given in (("boxes1", "n", boxes1_dtype), ("boxes2", "m", boxes2_dtype))
    )
    return {"iou": schedule(PairwiseIou(rows, columns, Overlap.of(box_format, cast(0, dtype), offset)))}
