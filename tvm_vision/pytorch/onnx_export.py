"""Our operators under `torch.onnx.export`.

The exporter captures a program, and then traces it again to decompose what it cannot translate. In that second trace a
public function runs on an `OnnxPlace`, which writes ONNX nodes through `torch.onnx.ops`: standard ones where
`onnx_standard` has them, and otherwise one node of our own domain.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tvm_vision.api.graph import GraphArray
from tvm_vision.compiler.variant import Variant
from tvm_vision.onnx import domain
from tvm_vision.runtime.signature import Parameter

from . import onnx_standard
from .shapes import ShapePlace


class OnnxPlace(ShapePlace):
    def emit(self, variant: Variant, arguments: Sequence[Any]) -> list[GraphArray]:
        values = [argument.value if isinstance(argument, GraphArray) else argument for argument in arguments]
        results = onnx_standard.translate(variant, values) or self._domain_node(variant, values)
        return list(map(self.wrap, results))

    def trim(self, array: GraphArray, count: GraphArray) -> GraphArray:
        return self.wrap(onnx_standard.leading(array.value, count.value))

    def from_numpy(self, values: np.ndarray) -> GraphArray:
        return self.wrap(_constant(values).to(self.device, getattr(torch, values.dtype.name)))

    def reshape(self, array: GraphArray, shape: Sequence[Any]) -> GraphArray:
        return self.wrap(array.value.reshape(tuple(shape)))

    def trim_like(self, array: GraphArray, trimmed: GraphArray) -> GraphArray:
        return self.wrap(onnx_standard.first_items(array.value, trimmed.shape[0]))

    def _domain_node(self, variant: Variant, values: list[Any]) -> list[torch.Tensor]:
        signature = self.signature(variant, len(values))
        inputs, attributes = domain.encode(variant, list(map(self._operand, signature.arguments, values)))
        results = torch.onnx.ops.symbolic_multi_out(
            f"{domain.DOMAIN}::{variant.operator}",
            inputs,
            attributes,
            dtypes=[getattr(torch, result.dtype) for result in signature.results],
            shapes=self.result_shapes(signature, values),
            version=domain.VERSION,
        )
        return [result.to(self.device) for result in results]

    def _operand(self, parameter: Parameter, value: Any) -> Any:
        """A scalar that the model computes becomes a tensor."""
        if isinstance(value, torch.Tensor | int | float):
            return value
        return torch.scalar_tensor(value, dtype=getattr(torch, domain.scalar_input_type(parameter)))


def _constant(values: np.ndarray) -> torch.Tensor:
    """As a Constant node, because PyTorch 2.11 loses a `torch.tensor` that is made in this trace."""
    if not values.size:
        return torch.empty(values.shape)
    if values.dtype == np.float64:  # The node's floats are float32, and three of those add up to a float64.
        high = values.astype("float32")
        middle = (values - high).astype("float32")
        low = (values - high - middle).astype("float32")
        return _constant(high).double() + _constant(middle).double() + _constant(low).double()
    key, dtype = ("value_floats", torch.float32) if values.dtype.kind == "f" else ("value_ints", torch.int64)
    flat = torch.onnx.ops.symbolic("Constant", [], {key: values.ravel().tolist()}, dtype=dtype, shape=[values.size])
    return flat.reshape(values.shape)
