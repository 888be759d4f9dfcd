"""Reading a detector's ONNX file: its image input, and what its metadata says."""

import ast
from pathlib import Path
from typing import Any

import attrs
import onnx
import onnx_ir  # noqa: F401  (The importer needs it, and a missing extra is reported on importing this file.)
from google.protobuf.message import DecodeError

from .family import TASKS
from .names import numbered

_DEFAULT_SIDE = 640
_MOST_IMAGES = 64
_DTYPES = {onnx.TensorProto.FLOAT: "float32", onnx.TensorProto.FLOAT16: "float16"}


@attrs.frozen(eq=False)
class OnnxFile:
    model: onnx.ModelProto
    input_name: str
    input_shape: tuple[int, ...]
    dtype: str
    names: dict[int, str]
    """Those of the classes, if the model has them."""
    task: str | None
    keypoint_shape: tuple[int, int] | None
    is_final: bool
    """Whether the model suppresses by itself, or says that it needs no NMS."""

    @classmethod
    def read(cls, path: Path, batch_size: int) -> "OnnxFile":
        try:
            model = onnx.load(path, format="protobuf")
        except (DecodeError, onnx.checker.ValidationError) as error:
            raise ValueError(f"not a whole ONNX model: {error}") from error
        if not model.graph.node:
            raise ValueError("not an ONNX model: it has no nodes")
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        if (task := metadata.get("task")) not in (*TASKS, None):
            raise ValueError(f"expected a model whose task is one of {', '.join(TASKS)}, got {task!r}")
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        if len(inputs) != 1:
            raise ValueError(f"expected one input, the image, got {[value.name for value in inputs]}")
        kind = inputs[0].type.tensor_type
        # A size that the model leaves open is ours to choose.
        free = batch_size, 3, *_trained_size(_literal(metadata, "imgsz"))
        shape = [dim.dim_value if dim.dim_value > 0 else size for dim, size in zip(kind.shape.dim, free, strict=False)]
        if len(kind.shape.dim) != 4 or shape[1] != 3 or kind.elem_type not in _DTYPES:
            raise ValueError(
                f"expected an input of floats [B, 3, H, W], got {onnx.helper.printable_type(inputs[0].type)}"
            )
        if shape[0] > _MOST_IMAGES:
            raise ValueError(f"expected a batch of at most {_MOST_IMAGES} images, got {shape[0]}")
        is_final = metadata.get("end2end") == "True" or any(n.op_type == "NonMaxSuppression" for n in model.graph.node)
        facts = _names(metadata), task, _keypoint_shape(metadata), is_final
        return cls(model, inputs[0].name, tuple(shape), _DTYPES[kind.elem_type], *facts)


def _literal(metadata: dict[str, str], key: str) -> Any:
    """Ultralytics writes its metadata as Python literals."""
    try:
        return ast.literal_eval(metadata.get(key, "None"))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"cannot read {key!r} in the model's metadata: {metadata[key][:80]!r}") from error


def _trained_size(value: Any) -> tuple[int, int]:
    """(height, width)"""
    match value:
        case int(side) if side > 0:
            return side, side
        case [int(height), int(width)] if min(height, width) > 0:
            return height, width
    return _DEFAULT_SIDE, _DEFAULT_SIDE


def _names(metadata: dict[str, str]) -> dict[int, str]:
    names = _literal(metadata, "names") or {}
    try:
        return numbered(names)
    except ValueError as error:
        raise ValueError(f"'names' in the model's metadata: {error}") from None


def _keypoint_shape(metadata: dict[str, str]) -> tuple[int, int] | None:
    match _literal(metadata, "kpt_shape"):
        case None:
            return None
        case [int(points), 2 | 3 as values] if points > 0:
            return points, values
    raise ValueError(
        f"expected 'kpt_shape' in the model's metadata to be [K, 2 or 3], got {metadata['kpt_shape'][:80]}"
    )
