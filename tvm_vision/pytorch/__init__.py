"""The public functions under `torch.compile`. Importing this package does not import PyTorch."""

import inspect
from collections.abc import Iterable
from typing import Any


def offer_to_torch(members: Iterable[Any]) -> None:
    """Gives each function a stand-in for `torch.compile` to trace, which costs a direct call nothing.

    PyTorch's public ways to do this need either PyTorch imported first or a test in every call. These attributes are
    how it sees through its own wrappers: the first inside compiled code, the others in `torch.compile(function)`.
    """
    for function in filter(inspect.isfunction, members):
        traced = _stand_in(function.__name__)
        vars(function).update(
            _torchdynamo_inline=traced, _torchdynamo_orig_callable=traced, _torchdynamo_wrapper_id=id(function)
        )


def _stand_in(name: str) -> Any:
    def traced(*arguments: Any, **options: Any) -> Any:
        from tvm_vision.pytorch.operators import emit

        return emit(name, arguments, options)

    # PyTorch counts recompilations by code object, so each stand-in needs its own.
    traced.__code__ = traced.__code__.replace(co_name=name)
    return traced
