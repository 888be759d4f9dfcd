"""The pass that puts our operators in place of Relay's own."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relay
from tvm.relay import dataflow_pattern

from tvm_vision.api import checks
from tvm_vision.api.call import call
from tvm_vision.api.graph import GraphArray
from tvm_vision.api.rcnn import proposal
from tvm_vision.api.sort import sorting
from tvm_vision.runtime.signature import MAX_ELEMENTS

from .bridge import static_shape
from .library import Library, RelayPlace


def UseVisionOps(library: Library) -> tvm.transform.Pass:
    """Replaces Relay's proposal, sorting and NMS calls, each if the library has that operator.

    A call that ours cannot stand in for, such as one with a dynamic shape, stays Relay's, with a warning.
    """

    @relay.transform.function_pass(opt_level=0, name="UseVisionOps")
    def replace(function: relay.Function, module: tvm.IRModule, context: Any) -> relay.Function:
        return dataflow_pattern.rewrite(_Replacer(library), function, module)

    return tvm.transform.Sequential([relay.transform.InferType(), replace], name="UseVisionOps")


class _Replacer(dataflow_pattern.DFPatternCallback):
    """TVM's rewriter walks the graph without recursion, so a network may be as deep as it likes."""

    def __init__(self, library: Library) -> None:
        super().__init__(rewrite_once=True)
        self._library = library
        self.pattern = dataflow_pattern.wildcard()(None)

    def callback(self, original: relay.Call, node: relay.Call, _: Any) -> relay.Expr:
        operator, replacement = _REPLACEMENTS.get(getattr(node.op, "name", ""), ("", None))
        if replacement is None or operator not in self._library.operators:
            return node
        if obstacle := _obstacle(original, self._library):
            warnings.warn(f"{node.op.name} is left to Relay: {obstacle}", stacklevel=1)
            return node
        place, kinds = RelayPlace(self._library), _kinds(original)
        arrays = [
            GraphArray(place, a, static_shape(operator, k), k.dtype) for a, k in zip(node.args, kinds, strict=True)
        ]
        return replacement(place, node.attrs, *arrays)


def _kinds(node: relay.Call) -> list[relay.TensorType]:
    kinds = [argument.checked_type for argument in node.args]
    if node.op.name == _NMS:
        # The table fixes the shape of its rows' indices, which the PyTorch front end leaves dynamic.
        kinds[2] = relay.TensorType(kinds[0].shape[:2], kinds[2].dtype)
    return kinds


def _obstacle(node: relay.Call, library: Library) -> str:
    """Why ours cannot take the place of a call, if it cannot."""
    kinds = _kinds(node)
    for kind in kinds:
        if not all(isinstance(size, tvm.tir.IntImm) for size in kind.shape):
            return f"expected a static shape, got {kind}"
    if node.op.name in (_NMS, _VALID_COUNTS) and kinds[0].dtype != "float32":
        return f"expected float32, got {kinds[0].dtype}"
    if node.op.name != _NMS:
        return ""
    if node.attrs.force_suppress and node.attrs.id_index >= 0 and not _has_no_negative_class(node):
        return "with force_suppress, ours needs rows from get_valid_counts with the same id_index, or id_index=-1"
    if node.attrs.invalid_to_bottom and not node.attrs.return_indices and "relay_valid_counts" not in library.operators:
        return f"invalid_to_bottom needs relay_valid_counts, which {library.folder} lacks"
    return ""


def _has_no_negative_class(nms: relay.Call) -> bool:
    """Such a row could be suppressed and yet suppress nothing, and our suppression is symmetric."""
    rows, count = (getattr(argument, "tuple_value", None) for argument in nms.args[:2])
    if not isinstance(rows, relay.Call) or not rows.same_as(count):
        return False
    name = getattr(rows.op, "name", "")
    if name == _VALID_COUNTS:
        return rows.attrs.id_index == nms.attrs.id_index
    return name == "vision.multibox_transform_loc" and nms.attrs.id_index == 0


def _proposal(place: RelayPlace, attrs: Any, *arrays: GraphArray) -> relay.Expr:
    numbers = ("feature_stride", "threshold", "rpn_post_nms_top_n", "rpn_min_size", "iou_loss")
    options = {name: getattr(attrs, name) for name in numbers}
    options |= {name: [number.value for number in getattr(attrs, name)] for name in ("scales", "ratios")}
    first = attrs.rpn_pre_nms_top_n if attrs.rpn_pre_nms_top_n > 0 else -1
    return proposal.proposal(*arrays, rpn_pre_nms_top_n=first, **options).rois.value


def _argsort(place: RelayPlace, attrs: Any, x: GraphArray) -> relay.Expr:
    (indices,) = _by_rows(place, x, attrs.axis, lambda rows: [sorting.argsort(rows, descending=not attrs.is_ascend)])
    return _cast(indices, "int64", attrs.dtype)


def _topk(place: RelayPlace, attrs: Any, x: GraphArray) -> relay.Expr:
    k = int(attrs.k) if int(attrs.k) > 0 else x.shape[attrs.axis]
    values, indices = _by_rows(place, x, attrs.axis, lambda rows: sorting.topk(rows, k, largest=not attrs.is_ascend))
    indices = _cast(indices, "int64", attrs.dtype)
    return {"values": values, "indices": indices, "both": relay.Tuple([values, indices])}[attrs.ret_type]


def _by_rows(place: RelayPlace, x: GraphArray, axis: int, sort: Callable[[GraphArray], Any]) -> list[relay.Expr]:
    """Brings any rank and axis to the one form that `tvm-vision compile` makes by default, and back."""
    axis, others = axis % len(x.shape), [i for i in range(len(x.shape)) if i != axis % len(x.shape)]
    order, across = [*others, axis], [x.shape[i] for i in others]
    rows = place.reshape(place.wrap(relay.transpose(x.value, order)), (math.prod(across), x.shape[axis]))
    back = [order.index(i) for i in range(len(order))]
    return [relay.transpose(place.reshape(result, (*across, result.shape[1])).value, back) for result in sort(rows)]


def _all_class_nms(place: Any, attrs: Any, boxes: GraphArray, scores: GraphArray, *settings: GraphArray) -> relay.Expr:
    # To Relay a limit below 1 is no limit.
    if (known := _known(settings[0])) is None:
        given, capacity = _single(place, settings[0], "int64").value, MAX_ELEMENTS
        is_limit = relay.greater(given, relay.const(0, "int64"))
        limit = place.wrap(relay.where(is_limit, given, relay.const([MAX_ELEMENTS], "int64")))
    else:
        capacity = min(known, MAX_ELEMENTS) if known > 0 else MAX_ELEMENTS
        limit = place.from_numpy(np.array([capacity], "int64"))
    tensors = boxes, scores, limit, *(_single(place, s, checks.compute_type(boxes.dtype)) for s in settings[1:])
    per_image = attrs.output_format == "tensorflow"
    results = call(place, "all_class_nms", *tensors, capacity, dtype=boxes.dtype, centred=False, per_image=per_image)
    rows, *rest = (result.value for result in results)
    if not per_image and (missing := math.prod(scores.shape) - results[0].shape[0]):
        rows = relay.nn.pad(rows, [(0, missing), (0, 0)], relay.const(0, "int64"))
    return relay.Tuple([rows, *rest])


def _valid_counts(place: RelayPlace, attrs: Any, data: GraphArray, threshold: GraphArray) -> relay.Expr:
    arguments = data, _single(place, threshold, "float32"), attrs.score_index, attrs.id_index
    return relay.Tuple([result.value for result in call(place, "relay_valid_counts", *arguments)])


def _nms(place: RelayPlace, attrs: Any, data: GraphArray, *others: GraphArray) -> relay.Expr:
    count, names, limit, iou = others
    # Front ends that want no indices pass any tensor for them.
    names = _fitted(place, names, "int32") if attrs.return_indices else place.from_numpy(np.zeros(names.shape, "int32"))
    tensors = (
        data,
        _fitted(place, count, "int32"),
        names,
        _single(place, limit, "int32"),
        _single(place, iou, "float32"),
    )
    columns = attrs.coord_start, attrs.score_index, -1 if attrs.force_suppress else attrs.id_index
    first, known = attrs.top_k if attrs.top_k > 0 else MAX_ELEMENTS, _known(limit)
    capacity = MAX_ELEMENTS if known is None or known < 0 else min(known, MAX_ELEMENTS)
    kept, total, rows = call(place, "relay_nms", *tensors, *columns, first, capacity)
    if attrs.return_indices:
        return relay.Tuple([kept.value, total.value])
    if attrs.invalid_to_bottom:
        # Relay moves down each row that starts with a negative number, whatever that column holds.
        _, rows, _ = call(place, "relay_valid_counts", rows, place.from_numpy(np.array([-1], "float32")), 0, 0)
    return rows.value


def _known(array: GraphArray) -> Any:
    """The number in a constant, or else None."""
    return array.value.data.numpy().item() if isinstance(array.value, relay.Constant) else None


def _single(place: RelayPlace, array: GraphArray, dtype: str) -> GraphArray:
    """A tensor of one number, as one of shape [1]."""
    known = _known(array)
    if known is not None:
        return place.from_numpy(np.array([known]).astype(dtype))
    return _fitted(place, place.reshape(array, [1]), dtype)


def _fitted(place: RelayPlace, array: GraphArray, dtype: str) -> GraphArray:
    """The array in another type, and with a shape that Relay too knows to be static."""
    value = array.value
    if relay.ty.is_dynamic(relay.transform.InferTypeLocal(value)):
        value = relay.reshape(value, array.shape, allowzero=True)
    return place.wrap(_cast(value, array.dtype, dtype))


def _cast(value: relay.Expr, dtype: str, wanted: str) -> relay.Expr:
    return value if dtype == wanted else relay.cast(value, wanted)


_NMS, _VALID_COUNTS = "vision.non_max_suppression", "vision.get_valid_counts"
_REPLACEMENTS: dict[str, tuple[str, Callable[..., relay.Expr] | None]] = {
    "vision.proposal": ("proposal", _proposal),
    "argsort": ("argsort", _argsort),
    "topk": ("topk", _topk),
    "vision.all_class_non_max_suppression": ("all_class_nms", _all_class_nms),
    _VALID_COUNTS: ("relay_valid_counts", _valid_counts),
    _NMS: ("relay_nms", _nms),
}
