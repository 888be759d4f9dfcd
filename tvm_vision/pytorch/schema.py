"""A public function's annotations as a PyTorch schema, and its arguments to and from that schema's.

`torch.compile` traces `to_schema`, so that is plain Python on plain values. PyTorch 2.7 cannot trace `list | tuple`.
"""

import inspect
import json
import typing
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch

from tvm_vision.api import checks, kinds
from tvm_vision.api.untraced import holds

_TYPES: dict[Any, tuple[str, str]] = {
    kinds.Array: ("array", "Tensor"),
    kinds.Detached: ("array", "Tensor"),
    kinds.Differentiable: ("array", "Tensor"),
    kinds.Constant: ("constant", "Tensor"),
    Sequence[kinds.Array]: ("arrays", "Tensor[]"),
    Sequence[kinds.Detached]: ("arrays", "Tensor[]"),
    Sequence[kinds.Differentiable]: ("arrays", "Tensor[]"),
    kinds.Constants: ("constants", "Tensor[]"),
    kinds.DType: ("dtype", "str"),
    kinds.Size: ("list", "SymInt[]"),
    Sequence[int]: ("list", "SymInt[]"),
    Sequence[int] | None: ("list or empty", "int[]"),  # An optional list can have no default but None.
    int | Sequence[int]: ("one or more integers", "SymInt[]"),
    Sequence[float]: ("reals", "float[]"),
    float | Sequence[float]: ("one or more reals", "float[]"),
    float | Sequence[float] | None: ("one or more reals", "float[]?"),
    kinds.Array | Sequence[kinds.Array]: ("one or more arrays", "Tensor[]"),
    bool: ("flag", "bool"),
    int: ("number", "SymInt"),
    float: ("number", "Scalar"),
    str: ("plain", "str"),
}
"""For each annotation: how a value is converted, and its type in a schema."""


class Argument(NamedTuple):
    name: str
    conversion: str
    declaration: str
    record: str
    """The parameter that this is a field of, if any. A class of settings is spread over several arguments."""


class Schema:
    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.parameters = [parameter.name for parameter in parameters]
        self.positional = sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters)
        self.records = {p.name: p.annotation for p in parameters if _is_record(p.annotation)}
        self.detached = [p.name for p in parameters if p.annotation in (kinds.Detached, Sequence[kinds.Detached])]
        self.arguments = [argument for parameter in parameters for argument in _arguments(parameter)]
        self.numbers = [argument.name for argument in self.arguments if not argument.declaration.startswith("Tensor")]
        self.results = function.__annotations__["return"]
        self.is_named = hasattr(self.results, "_fields")
        self.is_list = self.results == tuple[kinds.Array, ...]
        self.differentiable = self.parameters[0] if kinds.is_differentiable(function) else None

    def __str__(self) -> str:
        results = f"({', '.join(f'Tensor {name}' for name in self.results._fields)})" if self.is_named else "Tensor"
        return f"({', '.join(argument.declaration for argument in self.arguments)}) -> {results}{'[]' * self.is_list}"

    def to_schema(self, given: dict[str, Any], device: torch.device) -> dict[str, Any]:
        values = {}
        for name, conversion, _, record in self.arguments:
            if (record or name) in given:
                value = getattr(given[record], name) if record else given[name]
                values[name] = _converted(name, conversion, value, device)
        return values

    def from_schema(self, arguments: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """PyTorch leaves out the last arguments where they have their defaults."""
        values = {argument.name: value for argument, value in zip(self.arguments, arguments, strict=False)} | named
        for name, conversion, _, _ in self.arguments:
            if conversion.startswith("one or more") and len(values.get(name) or ()) == 1:
                values[name] = values[name][0]
        for record, kind in self.records.items():
            fields = [argument.name for argument in self.arguments if argument.record == record]
            values[record] = kind(**{field: values.pop(field) for field in fields if field in values})
        return values


def _is_record(annotation: Any) -> bool:
    return attrs.has(annotation) or hasattr(annotation, "_fields")


def _arguments(parameter: inspect.Parameter) -> list[Argument]:
    if not _is_record(parameter.annotation):
        return [_argument(parameter.name, parameter.annotation, parameter.default)]
    fields = inspect.signature(parameter.annotation).parameters.values()
    return [_argument(field.name, field.annotation, field.default, parameter.name) for field in fields]


def _argument(name: str, annotation: Any, default: Any, record: str = "") -> Argument:
    choices = typing.get_args(annotation) if typing.get_origin(annotation) in (typing.Union, UnionType) else ()
    annotation = choices[0] if (is_optional := NoneType in choices and annotation not in _TYPES) else annotation
    if typing.get_origin(annotation) is typing.Literal:
        conversion, kind = "plain", type(typing.get_args(annotation)[0]).__name__
    else:
        conversion, kind = _TYPES[annotation]
    declaration = f"{kind}{'?' * is_optional} {name}"
    if default is not inspect.Parameter.empty:
        default = _converted(name, conversion, default, torch.device("cpu"))
        declaration += f"={json.dumps(default) if isinstance(default, str) else default}"
    return Argument(name, conversion, declaration, record)


def _converted(name: str, conversion: str, value: Any, device: torch.device) -> Any:
    if conversion == "flag":
        return checks.flag(name, value)
    if conversion == "list or empty":
        return [] if value is None else list(value)
    if value is None or conversion == "plain":
        return value
    if conversion in ("array", "constant"):
        return _tensor(value, device, may_move=conversion == "constant")
    if conversion in ("arrays", "constants"):
        return [_tensor(item, device, may_move=conversion == "constants") for item in value]
    if conversion == "one or more arrays":
        return _converted(name, "arrays", value if isinstance(value, (list, tuple)) else [value], device)
    if conversion == "one or more integers":
        return list(value) if isinstance(value, (list, tuple)) else [value]
    if conversion == "dtype":
        return checks.dtype_name(value)
    if conversion == "number":
        return value.item() if isinstance(value, (torch.Tensor, np.ndarray, np.generic)) else value
    if conversion == "list":
        return list(value)
    return [float(item) for item in (value if checks.is_host_value(value) else [value])]


def _tensor(value: Any, device: torch.device, may_move: bool) -> torch.Tensor:
    """On the data's device, because a tensor on the host would keep a compiled graph out of CUDA graphs."""
    if isinstance(value, torch.Tensor):
        return value.to(device) if may_move else value
    if not isinstance(value, (list, tuple)):
        return torch.as_tensor(value).to(device)
    if holds(value, (torch.Tensor, torch.SymInt, torch.SymFloat)):
        return _stacked(value, device)
    tensor = torch.tensor(value, device=device)
    return torch.tensor(value, dtype=torch.float64, device=device) if tensor.is_floating_point() else tensor


def _stacked(value: Any, device: torch.device) -> torch.Tensor:
    """For a list with traced sizes in it, which `torch.tensor` would freeze at their present values."""
    if isinstance(value, (list, tuple)):
        return torch.stack([_stacked(item, device) for item in value])
    if isinstance(value, torch.Tensor):
        return value.to(device)
    is_real = isinstance(value, (float, np.floating, torch.SymFloat))
    return torch.scalar_tensor(value, dtype=torch.float64 if is_real else torch.int64, device=device)
