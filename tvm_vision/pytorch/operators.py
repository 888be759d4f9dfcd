"""Registering each public function with PyTorch, and calling it through the dispatcher."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from tvm_vision.api import OPERATORS, checks
from tvm_vision.api.graph import first_leaf, map_leaves
from tvm_vision.api.kinds import Trimmed
from tvm_vision.api.untraced import refuse_frozen
from tvm_vision.results import Rescored

from .gradients import FORMULAS
from .schema import Schema
from .shapes import ShapePlace

_SCHEMAS = {name: Schema(function) for name, function in OPERATORS.items()}


def dispatch(name: str, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A call of a public function as `torch.ops.tvm_vision.<name>`. `torch.compile` traces this."""
    schema = _SCHEMAS[name]
    given = {**{schema.parameters[i]: value for i, value in enumerate(arguments[: schema.positional])}, **options}
    first = first_leaf(given.get(schema.parameters[0]))
    is_bound = len(given) == len(arguments) + len(options) and set(given) <= set(schema.parameters)
    if not (is_bound and isinstance(first, torch.Tensor)):
        return _outside_the_graph(function, arguments, options)
    if torch.jit.is_tracing():
        _check_jit_trace(name, schema, given)
    for key in schema.detached:
        checks.detached(key, given.get(key))
    values = schema.to_schema(given, first.device)
    values = {
        key: value if key == schema.differentiable else map_leaves(_detached, value) for key, value in values.items()
    }
    results = getattr(torch.ops.tvm_vision, name).default(**values)
    if schema.is_named:
        return schema.results(*results)
    return tuple(results) if schema.is_list else results


def _check_jit_trace(name: str, schema: Schema, given: dict[str, Any]) -> None:
    if _is_exporting_onnx():
        raise RuntimeError(f"tvm_vision::{name} needs the torch.export-based ONNX exporter: pass dynamo=True")
    for key in schema.numbers:
        refuse_frozen(key, given.get(key))


def _is_exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


@torch.compiler.disable
def _outside_the_graph(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return function(*arguments, **options)


@torch.compiler.disable
def _run(name: str, *arguments: Any, **named: Any) -> Any:
    return OPERATORS[name](**_SCHEMAS[name].from_schema(arguments, named))


def _describe(name: str, *arguments: Any, **named: Any) -> Any:
    return _trace(ShapePlace, name, arguments, named)


def _functionalize(name: str, mode: Any, operator: Any, types: Any, arguments: Any, named: Any) -> Any:
    """The ONNX exporter's last trace passes through here, and takes no translations but its caller's."""
    if not _is_exporting_onnx():
        return mode.__torch_dispatch__(operator, types, arguments, named)
    from .onnx_export import OnnxPlace  # The onnx package is an extra.

    with mode:
        return _trace(OnnxPlace, name, arguments, named)


def _trace(kind: type[ShapePlace], name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    values = _SCHEMAS[name].from_schema(arguments, named)
    results = kind(first_leaf(arguments).device).trace(OPERATORS[name], (), values)
    return tuple(results) if isinstance(results, tuple) else results


def _remember(name: str, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    FORMULAS[name].remember(ctx, _SCHEMAS[name].from_schema(inputs, {}), output)


def _backward(name: str, ctx: Any, gradient: torch.Tensor, *_: Any) -> tuple[Any, ...]:
    """PyTorch wants a None for each other argument, and for each tensor of a list."""
    others = [[None] * len(needs) if isinstance(needs, list) else None for needs in ctx.needs_input_grad[1:]]
    return FORMULAS[name].backward(ctx, gradient), *others


def _register(name: str, schema: Schema) -> None:
    qualified = f"tvm_vision::{name}"
    tags = [torch.Tag.pt2_compliant_tag]
    if schema.results in (Trimmed, Rescored):
        tags += [
            getattr(torch.Tag, tag) for tag in ("dynamic_output_shape", "cudagraph_unsafe") if hasattr(torch.Tag, tag)
        ]
    torch.library.define(qualified, str(schema), tags=tags)
    torch.library.impl(qualified, ("cpu", "cuda"), functools.partial(_run, name))
    torch.library.register_fake(qualified, functools.partial(_describe, name))
    torch.library.register_torch_dispatch(qualified, FunctionalTensorMode, functools.partial(_functionalize, name))
    if schema.differentiable:
        backward, remember = (functools.partial(step, name) for step in (_backward, _remember))
        torch.library.register_autograd(qualified, backward, setup_context=remember)


for _name, _schema in _SCHEMAS.items():
    _register(_name, _schema)
