"""The pass that puts our operators in place of Relax's own."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from tvm_vision.api import checks
from tvm_vision.api.call import call
from tvm_vision.api.graph import GraphArray
from tvm_vision.api.sort import sorting
from tvm_vision.runtime.signature import MAX_ELEMENTS

from .calls import PENDING, resolve
from .place import RelaxPlace
from .suppression import all_class_nms


@tvm.transform.module_pass(opt_level=0, name="UseVisionOps")
class UseVisionOps:
    """A pass that replaces Relax's sort, argsort, topk and NMS calls by ours. Apply it before `tvm.compile`.

    Args:
        target: The one that the module will be compiled for.
    """

    def __init__(self, target: Target) -> None:
        self._target = Target(target)

    def transform_module(self, module: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
        replacer = _Replacer(module, self._target)
        for name, function in module.functions_items():
            if isinstance(function, relax.Function):
                replacer.builder_.update_func(name, replacer.visit_expr(function))
        return replacer.builder_.finalize()


@relax.expr_functor.mutator
class _Replacer(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, target: Target) -> None:
        super().__init__(module)
        self._target = target

    def visit_call_(self, node: relax.Call) -> relax.Expr:
        node = self.visit_expr_post_order(node)
        name = node.op.name if isinstance(node.op, tvm.ir.Op) else None
        if name == PENDING:
            return resolve(self.builder_, node, self._target)
        if name not in _REPLACEMENTS:
            return node
        if name == "relax.vision.non_max_suppression" and node.attrs.soft_nms_sigma > 0:
            if self._target.kind.name == "cuda":
                raise ValueError("soft NMS runs only on the CPU: expected soft_nms_sigma=0 for CUDA")
            return node
        place = RelaxPlace(self.builder_, self._target)
        results = [result.value for result in _REPLACEMENTS[name](place, node.attrs, *map(place.wrap, node.args))]
        return relax.Tuple(results) if isinstance(node.ty, relax.TupleType) else results[0]


def _sort(place: RelaxPlace, attrs: Any, x: GraphArray) -> list[GraphArray]:
    return [sorting.sort(x, attrs.axis, descending=attrs.descending, index_dtype="int32")[0]]


def _argsort(place: RelaxPlace, attrs: Any, x: GraphArray) -> list[GraphArray]:
    indices = sorting.argsort(x, attrs.axis, descending=attrs.descending, index_dtype=_index_dtype(attrs))
    return [place.astype(indices, str(attrs.dtype))]


def _topk(place: RelaxPlace, attrs: Any, x: GraphArray) -> list[GraphArray]:
    k = attrs.k if attrs.k > 0 else x.shape[attrs.axis]
    values, indices = sorting.topk(x, k, attrs.axis, largest=attrs.largest, index_dtype=_index_dtype(attrs))
    if attrs.ret_type == "values":
        return [values]
    indices = place.astype(indices, str(attrs.dtype))
    return [indices] if attrs.ret_type == "indices" else [values, indices]


def _index_dtype(attrs: Any) -> str:
    return "int64" if attrs.dtype == "int64" else "int32"


def _all_class_nms(place: RelaxPlace, attrs: Any, *inputs: Any) -> list[GraphArray]:
    values = [value.value if isinstance(value, GraphArray) else value for value in inputs]
    if attrs.output_format == "tensorflow":
        return all_class_nms(place, values, per_image=True)
    # Relax's type for the rows is the padded one, but its own implementation trims them.
    rows, count = all_class_nms(place, values)
    return [place.reshape(rows, [place.number(count), 3]), count]


def _valid_rows(place: RelaxPlace, attrs: Any, data: GraphArray) -> list[GraphArray]:
    _, dtype = checks.tensor(place, "data", data, checks.FLOATS, "B", "N", "K")
    columns = {"score_index": attrs.score_index, "id_index": attrs.id_index}
    return call(place, "valid_rows", data, attrs.score_threshold, dtype=dtype, **columns)


def _table_nms(place: RelaxPlace, attrs: Any, data: GraphArray, *integers: GraphArray) -> list[GraphArray]:
    _, dtype = checks.tensor(place, "data", data, checks.FLOATS, "B", "N", "K")
    return call(
        place,
        "table_nms",
        data,
        *(place.astype(array, "int32") for array in integers),
        checks.real("iou_threshold", attrs.iou_threshold, 0),
        0.0,  # Relax marks invalid rows by their scores, and keeps only positive ones.
        *(limit if limit > 0 else MAX_ELEMENTS for limit in (attrs.top_k, attrs.max_output_size)),
        dtype=dtype,
        coord_start=attrs.coord_start,
        score_index=attrs.score_index,
        id_index=-1 if attrs.force_suppress else attrs.id_index,
        result="indices" if attrs.return_indices else "rows" if attrs.invalid_to_bottom else "ranked",
    )


_REPLACEMENTS: dict[Any, Callable[..., list[GraphArray]]] = {
    "relax.sort": _sort,
    "relax.argsort": _argsort,
    "relax.topk": _topk,
    "relax.vision.all_class_non_max_suppression": _all_class_nms,
    "relax.vision.get_valid_counts": _valid_rows,
    "relax.vision.non_max_suppression": _table_nms,
}
