"""Whether PyTorch is tracing, and functions that cannot be traced because they do part of their work on the host."""

import functools
import sys
from typing import Any, cast

from .registry import Function

# Every call asks these three questions. PyTorch is usually imported by now, and is then asked directly.
if _torch := sys.modules.get("torch"):
    is_compiling, is_jit_tracing = _torch.compiler.is_dynamo_compiling, _torch._C._is_tracing
    has_mode = _torch.overrides.has_torch_function_unary
else:

    def is_compiling() -> bool:
        return (torch := sys.modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling()

    def is_jit_tracing() -> bool:
        return (torch := sys.modules.get("torch")) is not None and torch.jit.is_tracing()

    def has_mode(value: None) -> bool:
        return (torch := sys.modules.get("torch")) is not None and torch.overrides.has_torch_function_unary(value)


def is_making_fx() -> bool:
    """Whether `make_fx` is running real tensors. It always has a function mode, which is quicker to ask about."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(proxies and proxies.get_proxy_mode())


def holds(value: Any, kinds: Any) -> bool:
    """Whether a value is of one of some types, or is a nested list that has such an item."""
    if isinstance(value, (list, tuple)):
        return any(holds(item, kinds) for item in value)
    return isinstance(value, kinds)


def refuse_frozen(name: str, value: Any) -> None:
    """For an argument that is numbers. `torch.jit.trace` gives sizes as tensors, and would record only their values."""
    if is_jit_tracing() and holds(value, sys.modules["torch"].Tensor):
        raise TypeError(
            f"{name}: torch.jit.trace would freeze this size or tensor at its present value; use torch.export to keep "
            "it dynamic, or pass a Python number"
        )


def untraced(function: Function) -> Function:
    """A decorator for a function that no graph can hold.

    `torch.compile` breaks its graph around the call. `jit.trace` and `make_fx`, which would take its results for
    constants, get an error.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if is_compiling():
            return sys.modules["torch"].compiler.disable(function)(*arguments, **options)
        if is_jit_tracing() or (has_mode(None) and is_making_fx()):
            raise RuntimeError(f"{function.__name__} does part of its work on the host, so it cannot be traced")
        return function(*arguments, **options)

    return cast(Function, call)
