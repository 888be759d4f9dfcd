"""The public functions under `torch.compile`. Importing this package does not import PyTorch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """For a function that does part of its work on the host: `torch.compile` calls it between two graphs."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if (torch := sys.modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling():
            from tvm_vision.pytorch.operators import outside_the_graph

            return outside_the_graph(function, arguments, options)
        return function(*arguments, **options)

    return cast(Function, call)
