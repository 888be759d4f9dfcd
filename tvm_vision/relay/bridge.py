"""One entry of a folder as a Relay operator.

Its inputs are the entry's tensors, and its attribute holds the scalars. Its value is a tuple of the results and the
scratch array, which Relay plans like any other tensor. It is lowered to one call of a packed function.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relay, te, tir
from tvm.relay.op import op as registry

from tvm_vision.runtime.manifest import Entry, Manifest

from . import format_1
from .functions import function_name
from .shapes import TensorType, output_shapes, output_types

_TARGET_KINDS = {"cpu": "llvm", "cuda": "cuda"}
_registered: set[str] = set()


class Bridge:
    def __init__(self, manifest: Manifest, name: str) -> None:
        self.entry = manifest.entries[name]
        self._builds = manifest.builds[name]
        # The library is chosen when the graph runs, so the scratch array has to be enough for any of them.
        self._signatures = [entry.signature for entry in self._builds]
        # A library of format 1 is used only where there is no newer one.
        by_age = sorted(self._builds, key=lambda entry: not entry.is_format_1)
        self._by_kind = {_TARGET_KINDS[entry.target.partition(":")[0]]: entry for entry in by_age}
        self._function = functools.partial(function_name, manifest, name)
        self.name = "_".join(sorted(set(map(self._function, self._by_kind.values()))))
        if self.name not in _registered:
            self._register()
            _registered.add(self.name)

    def __call__(self, *arguments: Any) -> list[relay.Expr]:
        """The results, from the arguments that the manifest lists: expressions for tensors, and numbers."""
        parameters = self.entry.signature.arguments
        if len(arguments) != len(parameters):
            raise TypeError(f"expected the arguments {', '.join(parameter.name for parameter in parameters)}")
        given = list(zip(parameters, arguments, strict=True))
        scalars = [(int if "int" in p.dtype else float)(value) if p.shape is None else None for p, value in given]
        tensors = [value for parameter, value in given if parameter.shape is not None]
        call = relay.Call(relay.op.get(self.name), tensors, tvm.ir.make_node("DictAttrs", scalars=json.dumps(scalars)))
        return [relay.TupleGetItem(call, i) for i in range(len(self.entry.signature.results))]

    def output_types(self, arguments: Sequence[Any]) -> list[TensorType]:
        """Of the results and the scratch array. For a tensor, `arguments` has anything with its shape and type."""
        for parameter, argument in zip(self.entry.signature.arguments, arguments, strict=True):
            if parameter.shape is not None and argument.dtype != parameter.dtype:
                raise TypeError(
                    f"{parameter.name}: this module was compiled for {parameter.dtype}, got {argument.dtype}"
                )
        outputs = output_types(self._signatures, arguments)
        if any(entry.is_format_1 for entry in self._by_kind.values()):
            format_1.require_static(outputs)
        return outputs

    def _register(self) -> None:
        registry.register(self.name, f"tvm_vision's {self.entry.operator}")
        operator = relay.op.get(self.name)
        operator.set_num_inputs(sum(parameter.shape is not None for parameter in self.entry.signature.arguments))
        operator.set_attrs_type_key("DictAttrs")
        operator.add_type_rel(self.name, self._type_relation)
        registry.register_shape_func(self.name, False, self._shape_function)
        registry.register_pattern(self.name, registry.OpPattern.OPAQUE)
        # Otherwise constant folding, which runs on the CPU, would call a module that was compiled for the GPU.
        registry.register_stateful(self.name, True)
        strategy = tvm.target.get_native_generic_func(f"{self.name}_strategy")
        registry.register_strategy(self.name, strategy.set_default(self._strategy) or strategy)

    def _type_relation(self, types: Sequence[Any], attrs: Any) -> relay.Type | None:
        if not all(isinstance(own, relay.TensorType) for own in types):
            return None  # Relay asks again when it has inferred them.
        outputs = self.output_types(_arguments(attrs, list(map(TensorType.of, types))))
        return relay.TupleType([output.to_relay() for output in outputs])

    def _shape_function(self, attrs: Any, shapes: Sequence[te.Tensor], ranks: Any) -> list[te.Tensor]:
        return output_shapes(self._signatures, _arguments(attrs, shapes))

    def _strategy(self, attrs: Any, inputs: Any, result_type: Any, target: tvm.target.Target) -> Any:
        if (chosen := self._by_kind.get(target.kind.name)) is None:
            targets = ", ".join(entry.target for entry in self._builds)
            raise ValueError(f"{self.entry.operator} was compiled for {targets}, not for {target.kind.name}")
        strategy = registry.OpStrategy()
        compute = functools.partial(self._compute, chosen)
        strategy.add_implementation(compute, lambda _, outs, __: te.create_schedule(outs[0].op), self.name)
        return strategy

    def _compute(self, entry: Entry, attrs: Any, inputs: Sequence[te.Tensor], result_type: Any) -> list[te.Tensor]:
        def call(ins: Sequence[tir.Buffer], outs: Sequence[tir.Buffer]) -> tir.PrimExpr:
            *results, scratch = outs
            if entry.is_format_1:
                scratch = format_1.exact_scratch(entry, _arguments(attrs, list(map(TensorType.of, ins))), scratch)
            return tir.call_packed(self._function(entry), *map(_as_64_bits, _arguments(attrs, ins)), *results, scratch)

        shapes = [list(output.shape) for output in result_type.fields]
        dtypes = [output.dtype for output in result_type.fields]
        return te.extern(shapes, list(inputs), call, name=self.entry.operator, dtype=dtypes)


def _arguments(attrs: Any, tensors: Sequence[Any]) -> list[Any]:
    """A call's scalars and tensors, in the order of the entry's parameters."""
    rest = iter(tensors)
    return [next(rest) if scalar is None else scalar for scalar in json.loads(str(attrs["scalars"]))]


def _as_64_bits(value: Any) -> Any:
    """TVM would round a Python number to 32 bits."""
    return tir.const(value, f"{type(value).__name__}64") if isinstance(value, int | float) else value
