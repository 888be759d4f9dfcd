"""The operators inside Relax graphs.

For each public operator there is `tvm_vision.relax.<operator>(block_builder, *arguments, **options)`. It takes what
the public function takes, with Relax expressions for arrays, and returns one expression: a tuple if there are several
results.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tvm import IRModule, relax
from tvm.target import Target

from tvm_vision import api

from .place import RelaxPlace
from .replace import UseVisionOps

if TYPE_CHECKING:
    import onnx

OPERATORS = sorted(api.OPERATORS)
__all__ = ["UseVisionOps", "from_onnx", *OPERATORS]


def from_onnx(
    model: "onnx.ModelProto | str | os.PathLike[str]", target: Target, shapes: dict[str, list[Any]] | None = None
) -> IRModule:
    """An ONNX model as a module for `tvm.compile`, with our kernels for NMS, top-k and RoIAlign.

    Args:
        model: A loaded model, or its file.
        target: The one that the module will be compiled for.
        shapes: By the name of an input, a shape that overrides the one that the model declares.

    Returns:
        A module whose `main` takes the graph's inputs in order.

    Raises:
        ValueError: For a node that cannot be imported with onnxruntime's result. The message names it.
    """
    from .importer import import_model  # The onnx package is an extra.

    return import_model(model, Target(target), shapes or {})


def __getattr__(name: str) -> Callable[..., relax.Expr]:
    if name not in OPERATORS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = api.OPERATORS[name]

    def emit(builder: relax.BlockBuilder, *arguments: Any, target: Target | None = None, **options: Any) -> relax.Expr:
        if not isinstance(builder, relax.BlockBuilder):
            raise TypeError(f"{name}: expected a relax.BlockBuilder as first argument, got {type(builder).__name__}")
        result = RelaxPlace(builder, target and Target(target)).trace(function, arguments, options)
        return builder.normalize(relax.Tuple(list(result))) if isinstance(result, tuple) else result

    emit.__name__, emit.__qualname__, emit.__doc__ = name, name, function.__doc__
    return emit


def __dir__() -> list[str]:
    return __all__
