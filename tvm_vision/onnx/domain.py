"""The ONNX domain `tvm_vision`: how a call of any of our operators is stored as a node, and read back.

| Part of a node | Holds |
| --- | --- |
| `op_type` | The name of the operator's definition |
| attribute `options` | Every structural option, defaults included, as a JSON object |
| attribute `input_names` | For each input of the node, the name of the definition's argument that it is |
| inputs | The tensors, and each scalar that the graph computes: of rank 0, in `scalar_input_type` |
| other attributes | The constant scalars, by name: INT, FLOAT, or a decimal STRING for a float64 |
| outputs | The definition's results, in order. Those of `nms` and its kin are padded, and the last is their count. |

Users store these files, so every later release reads them. Arguments go by name, which lets a definition reorder them,
and gain an option whose default keeps its results. Any other change to a definition needs a new `VERSION`, and code in
`read_node` that converts the older nodes.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx

from tvm_vision.compiler.lower import defaults, interface
from tvm_vision.compiler.variant import Variant
from tvm_vision.compiler.variant_words import checked_variant
from tvm_vision.runtime.signature import MAX_ELEMENTS, Parameter

DOMAIN = "tvm_vision"
VERSION = 1


class Call(NamedTuple):
    """A node's meaning."""

    variant: Variant
    arguments: list[str | int | float]
    """In the definition's order: the name of an ONNX value for an input, and a number for a constant scalar."""


def scalar_input_type(parameter: Parameter) -> str:
    """The element type of a scalar that is an input. Integers are int64, as ONNX's sizes are."""
    return "int64" if "int" in parameter.dtype else parameter.dtype


def encode(variant: Variant, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """A node's inputs and attributes. Python numbers become attributes, and every other argument is an input."""
    inputs: dict[str, Any] = {}
    attributes: dict[str, Any] = {"options": json.dumps(defaults(variant.operator) | variant.options, sort_keys=True)}
    for parameter, value in zip(interface(variant).arguments, arguments, strict=True):
        if not isinstance(value, int | float):
            inputs[parameter.name] = value
        elif parameter.dtype == "float64":  # ONNX's FLOAT attributes are float32.
            attributes[parameter.name] = repr(float(value))
        else:
            attributes[parameter.name] = int(value) if "int" in parameter.dtype else float(value)
    return list(inputs.values()), attributes | {"input_names": list(inputs)}


def make_node(call: Call, outputs: Sequence[str], name: str = "") -> onnx.NodeProto:
    """The model that holds it has to import `DOMAIN` at `VERSION`."""
    inputs, attributes = encode(*call)
    return onnx.helper.make_node(call.variant.operator, inputs, outputs, name or None, domain=DOMAIN, **attributes)


def check_version(model: onnx.ModelProto) -> None:
    for entry in model.opset_import:
        if entry.domain == DOMAIN and entry.version > VERSION:
            raise ValueError(
                f"the model uses version {entry.version} of the ONNX domain {DOMAIN}, and this release reads versions "
                f"up to {VERSION}: upgrade tvm-vision"
            )


def read_node(node: onnx.NodeProto) -> Call:
    """Raises a `ValueError` for a node that is no call of this release. The caller adds the node's name."""
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    variant = checked_variant(node.op_type, _read_options(attributes.pop("options", None)))
    names = attributes.pop("input_names", None)
    if not (isinstance(names, list) and all(isinstance(name, bytes) for name in names)):
        raise ValueError("input_names: expected an attribute with a list of names")
    if len(names) != len(node.input) or not all(node.input):
        raise ValueError(f"expected the {len(names)} inputs that its attribute names, got {list(node.input)}")
    inputs = {name.decode(errors="replace"): value for name, value in zip(names, node.input, strict=True)}
    signature = interface(variant)
    if unknown := {*inputs, *attributes} - {parameter.name for parameter in signature.arguments}:
        raise ValueError(f"{node.op_type} has no argument {min(unknown)!r} in this release")
    if len(node.output) != len(signature.results):
        raise ValueError(f"expected {len(signature.results)} outputs, got {len(node.output)}")
    return Call(variant, [inputs.get(p.name) or _read_scalar(p, attributes.get(p.name)) for p in signature.arguments])


def _read_options(text: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (AttributeError, TypeError, ValueError):
        raise ValueError("options: expected an attribute with a JSON object") from None


def _read_scalar(parameter: Parameter, value: Any) -> int | float:
    if parameter.shape is not None or value is None:
        raise ValueError(f"it has no input for the argument {parameter.name!r}")
    if "int" in parameter.dtype:
        if type(value) is int and abs(value) <= MAX_ELEMENTS:
            return value
        raise ValueError(f"{parameter.name}: expected an integer of at most {MAX_ELEMENTS:,}, got {value!r}")
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{parameter.name}: expected a number, got {value!r}") from None
