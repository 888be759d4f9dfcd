"""The pass that puts our operators in place of Relay's own."""

import warnings
from typing import Any

import tvm
from tvm import relay
from tvm.relay import dataflow_pattern

from tvm_vision.api.graph import GraphArray

from .converters import CONVERTERS
from .library import Library, RelayPlace
from .shapes import TensorType


def UseVisionOps(library: Library) -> tvm.transform.Pass:
    """Replaces Relay's proposal, RoIAlign, SSD decoding, sorting and NMS calls, each if the library has that operator.

    A call for which ours would not give Relay's result is left as it is, with a warning that says why. One where
    Relay's is as fast is left silently. That depends on the current target, which by default is taken to be CUDA if
    the library has CUDA code.
    """

    @relay.transform.function_pass(opt_level=0, name="UseVisionOps")
    def replace(function: relay.Function, module: tvm.IRModule, context: Any) -> relay.Function:
        return dataflow_pattern.rewrite(_Replacer(library), function, module)

    return tvm.transform.Sequential([relay.transform.InferType(), replace], name="UseVisionOps")


class _Replacer(dataflow_pattern.DFPatternCallback):
    """TVM's rewriter walks the graph without recursion, so a deep network cannot overflow the stack."""

    def __init__(self, library: Library) -> None:
        super().__init__(rewrite_once=True)
        self._library = library
        target = tvm.target.Target.current(allow_none=True)
        targets = library.targets if target is None else [target.kind.name]
        self._is_for_cuda = any(name.startswith("cuda") for name in targets)
        self.pattern = dataflow_pattern.wildcard()(None)

    def callback(self, original: relay.Call, rewritten: relay.Call, _: Any) -> relay.Expr:
        """Only the `original` call has types. The arguments of the `rewritten` one have been through the pass."""
        converter = CONVERTERS.get(getattr(original.op, "name", ""))
        if converter is None or converter.operator not in self._library.operators:
            return rewritten
        if not converter.is_faster(original, self._is_for_cuda):
            return rewritten
        place = RelayPlace(self._library)
        arrays = [
            GraphArray(place, value, *TensorType.of(typed.checked_type))
            for value, typed in zip(rewritten.args, original.args, strict=True)
        ]
        try:
            return converter.convert(place, original, *arrays)
        except (TypeError, ValueError) as refusal:
            warnings.warn(f"{original.op.name} is left to Relay: {refusal}", stacklevel=1)
            return rewritten
