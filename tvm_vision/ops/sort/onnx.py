"""ONNX's TopK for onnxruntime. It takes any rank and axis as they are, and refuses a `K` past the end of the axis."""

from tvm_vision.language.definition import Inputs, Results, Schedule, register

from .sorting import Sort, positions_along, sort_keys


@register
def onnx_topk(inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", rank: int = 2, axis: int = 1) -> Results:
    x = inputs.tensor("X", [f"size{i}" for i in range(rank)], dtype)
    k = inputs.count("K")
    length = x.shape[axis]
    inputs.require(k <= length, f"K: expected at most {{}}, the length of axis {axis}, got {{}}", length, k)
    keys = sort_keys(x, inputs.scalar("largest", "int32"))
    values, indices = schedule(Sort(keys, [x, positions_along(x, axis, "int64")], axis, top_k=k))
    return {"values": values, "indices": indices}
