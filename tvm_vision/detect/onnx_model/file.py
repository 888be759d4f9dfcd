"""Reading a detector's ONNX file: its inputs and outputs, and what its metadata says."""

import ast
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import onnx

from tvm_vision.api.images.letterbox import MAX_LISTED_IMAGES
from tvm_vision.families import TASKS
from tvm_vision.onnx.graphs import function_nodes, nested_nodes, read_model

from ..models.names import numbered
from ..models.networks import known_names

Shape = tuple[int, ...]

_DEFAULT_SIDE = 640
_DTYPES = {onnx.TensorProto.FLOAT: "float32", onnx.TensorProto.FLOAT16: "float16"}
_MASK, _SIZES = "pixel_mask", "orig_target_sizes"
"""Further inputs of transformers' DETR and of the original RT-DETR and D-FINE. Both get ones: no pixel is padding, and
boxes stay fractions."""
_STANDARD_DOMAINS = "", "ai.onnx"
_OLDEST_OPSET = 13
"""Every onnxruntime that we support knows it, so there is no need to go further back."""
_DATA_DEPENDENT = {"NonMaxSuppression", "NonZero", "Compress", "Unique", "If", "Loop", "Scan"}


@attrs.frozen(eq=False)
class OnnxFile:
    path: Path
    input_name: str
    input_shape: Shape
    dtype: str
    other_inputs: dict[str, np.ndarray]
    open_sizes: dict[str, int]
    """The values that we choose for the inputs' symbolic sizes."""
    output_names: list[str]
    """Those to decode, in order."""
    output_shapes: list[Shape]
    """Empty unless the file states them all."""
    operators: set[str]
    names: dict[int, str]
    """Those of the classes, if the model has them."""
    task: str | None
    keypoint_shape: tuple[int, int] | None
    is_final: bool
    """Whether the model runs NMS itself, or says that it needs none."""

    @property
    def input_wh(self) -> tuple[int, int]:
        return self.input_shape[3], self.input_shape[2]

    @property
    def family(self) -> str | None:
        return "rt-detr" if _SIZES in self.other_inputs else None

    @property
    def has_fixed_work(self) -> bool:
        """Whether it launches the same kernels for every image, as a CUDA graph needs."""
        return not self.operators & _DATA_DEPENDENT

    @classmethod
    def read(cls, path: Path, batch_size: int, input_wh: tuple[int, int] | None) -> "OnnxFile":
        model = _read(path)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        if (task := metadata.get("task")) not in (*TASKS, None):
            raise ValueError(f"expected a model whose task is one of {', '.join(TASKS)}, got {task!r}")
        operators = {node.op_type for node in (*nested_nodes(model.graph.node), *function_nodes(model))}
        has_nms = "NonMaxSuppression" in operators
        if has_nms:  # An exporter unrolls the loop over the images, and the rest of a larger batch would be lost.
            batch_size = min(batch_size, _exported_batch(metadata))
        image, others = _inputs(model.graph)
        shape = _image_shape(image, batch_size, input_wh, metadata)
        other_inputs = {value.name: _ones(value, shape) for value in others}
        outputs = {value.name: value for value in model.graph.output}
        output_names = list(known_names(outputs) or outputs)
        return cls(
            path=path,
            input_name=image.name,
            input_shape=shape,
            dtype=_DTYPES[image.type.tensor_type.elem_type],
            other_inputs=other_inputs,
            open_sizes=_open_sizes([image, *others], [shape, *(ones.shape for ones in other_inputs.values())]),
            output_names=output_names,
            output_shapes=_stated_shapes([outputs[name] for name in output_names]),
            operators=operators,
            names=_names(metadata),
            task=task,
            keypoint_shape=_keypoint_shape(metadata),
            is_final=has_nms or metadata.get("end2end") == "True",
        )


def with_oldest_versions(path: Path) -> onnx.ModelProto:
    """The same model, stamped with the oldest opset in which all its operators mean what they do now.

    `onnx` stamps a new model with its own newest versions, which onnxruntime may not know yet.
    """
    model = onnx.load(path, format="protobuf")
    operators = {node.op_type for node in nested_nodes(model.graph.node) if node.domain in _STANDARD_DOMAINS}
    for opset in model.opset_import:
        if opset.domain in _STANDARD_DOMAINS and not model.functions:
            known = [name for name in operators if onnx.defs.has(name, opset.version)]
            versions = [onnx.defs.get_schema(name, opset.version).since_version for name in known]
            opset.version = min(opset.version, max([*versions, _OLDEST_OPSET]))
    model.ir_version = min(model.ir_version, onnx.helper.find_min_ir_version_for(model.opset_import, True))
    return model


def _read(path: Path) -> onnx.ModelProto:
    try:
        model = read_model(path)
    except ValueError:
        raise ValueError("not an ONNX model, or not a whole one") from None
    if not (model.graph.node and model.graph.output):
        raise ValueError("not an ONNX model: it has no nodes or no outputs")
    return model


def _dims(value: onnx.ValueInfoProto) -> list[Any]:
    return list(value.type.tensor_type.shape.dim)


def _with_defaults(value: onnx.ValueInfoProto, defaults: Shape) -> Shape:
    """A size that the model leaves open is ours to choose."""
    return tuple(dim.dim_value if dim.dim_value > 0 else n for dim, n in zip(_dims(value), defaults, strict=False))


def _inputs(graph: onnx.GraphProto) -> tuple[onnx.ValueInfoProto, list[onnx.ValueInfoProto]]:
    """The image, and those others that we know how to fill."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    images = [value for value in inputs if value.name not in (_MASK, _SIZES)]
    if len(images) != 1:
        raise ValueError(f"expected one input, the image, got {[value.name for value in inputs]}")
    return images[0], [value for value in inputs if value.name in (_MASK, _SIZES)]


def _image_shape(
    image: onnx.ValueInfoProto, batch_size: int, input_wh: tuple[int, int] | None, metadata: dict[str, str]
) -> Shape:
    width, height = input_wh or _trained_wh(_literal(metadata, "imgsz"))
    shape = _with_defaults(image, (batch_size, 1 if metadata.get("channels") == "1" else 3, height, width))
    if len(_dims(image)) != 4 or shape[1] not in (1, 3) or image.type.tensor_type.elem_type not in _DTYPES:
        raise ValueError(f"expected an input of floats [B, 1 or 3, H, W], got {onnx.helper.printable_type(image.type)}")
    if shape[0] > MAX_LISTED_IMAGES:
        raise ValueError(f"expected a batch of at most {MAX_LISTED_IMAGES} images, got {shape[0]}")
    if input_wh and shape[2:] != (height, width):
        raise ValueError(f"its input is fixed at {shape[3]} x {shape[2]}, so it cannot be {width} x {height}")
    return shape


def _ones(value: onnx.ValueInfoProto, image_shape: Shape) -> np.ndarray:
    batch, _, height, width = image_shape
    shape = _with_defaults(value, (batch, height, width) if value.name == _MASK else (batch, 2))
    return np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def _open_sizes(inputs: list[onnx.ValueInfoProto], shapes: list[Shape]) -> dict[str, int]:
    """Without a name that an exporter has given to several sizes, such as "?"."""
    sizes: dict[str, set[int]] = {}
    for value, shape in zip(inputs, shapes, strict=True):
        for dim, size in zip(_dims(value), shape, strict=False):
            sizes.setdefault(dim.dim_param, set()).add(size)
    return {name: min(values) for name, values in sizes.items() if name and len(values) == 1}


def _stated_shapes(outputs: list[onnx.ValueInfoProto]) -> list[Shape]:
    """The batch counts as 1, so that it may be open."""
    shapes = [(1, *(dim.dim_value for dim in _dims(value)[1:])) for value in outputs]
    return shapes if all(len(shape) > 1 and min(shape) > 0 for shape in shapes) else []


def _literal(metadata: dict[str, str], key: str) -> Any:
    """Ultralytics writes its metadata as Python literals."""
    try:
        return ast.literal_eval(metadata.get(key, "None"))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"cannot read {key!r} in the model's metadata: {metadata[key][:80]!r}") from error


def _exported_batch(metadata: dict[str, str]) -> int:
    batch = _literal(metadata, "batch")
    return batch if type(batch) is int and batch > 0 else 1


def _trained_wh(imgsz: Any) -> tuple[int, int]:
    match imgsz:
        case int(side) if side > 0:
            return side, side
        case [int(height), int(width)] if min(height, width) > 0:
            return width, height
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
