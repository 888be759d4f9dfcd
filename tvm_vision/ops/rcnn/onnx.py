"""ONNX's RoiAlign in its "avg" mode for onnxruntime. It has the boxes' image indices in a tensor of their own."""

from tvm import te, tirx

from tvm_vision.language.definition import Inputs, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type

from .roi_align import BoxSource, Level, Pyramid, declare_features, pool_rois


@register
def onnx_roi_align(inputs: Inputs, schedule: Schedule, *, dtype: str = "float32") -> Results:
    features, strides = declare_features(inputs, "X", dtype)
    rois = inputs.tensor("rois", ["k", 4], dtype)
    images = inputs.tensor("batch_indices", ["k"], "int64")
    compute_dtype = compute_type(dtype)
    count = rois.shape[0]

    def column(k: Expr, j: Expr) -> Expr:
        return tirx.if_then_else(j == 0, cast(images[k], compute_dtype), cast(rois[k, j - 1], compute_dtype))

    level = Level(features, strides, inputs.scalar("spatial_scale", compute_dtype))
    return pool_rois(inputs, schedule, Pyramid([level]), BoxSource([te.compute((count, 5), column, "boxes")], count))
