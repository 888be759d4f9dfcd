"""The kinds of argument that public functions are annotated with. PyTorch's schemas are made from them."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

Array = Annotated[Any, "Array"]
"""A NumPy, PyTorch, CuPy or TVM array, a tensor of a graph, or a list of numbers."""
Detached = Annotated[Any, "Detached"]
"""An `Array` that must not require a gradient while autograd is on: torchvision's function is differentiable in it,
and ours is not."""
Differentiable = Annotated[Any, "Differentiable"]
"""An `Array` through which gradients flow in PyTorch."""
Trimmed = Annotated[Any, "Trimmed"]
"""An array whose length depends on the data. The call synchronizes, so no CUDA graph can hold it."""
Constant = Annotated[Any, "Constant"]
"""A small array of numbers. It may be a list or a NumPy array, wherever the other arrays are."""
Constants = Annotated[Any, "Constants"]
"""A list of `Constant`s, or a NumPy array whose first axis runs over them."""
DType = Annotated[Any, "DType"]
"""A type of number: by name, or as NumPy or PyTorch spell it."""
Size = Annotated[Sequence[int], "Size"]
"""Two integers: (width, height), or (x, y)."""


def is_differentiable(function: Callable[..., Any]) -> bool:
    """Only a first argument can be."""
    return function.__annotations__[function.__code__.co_varnames[0]] in (Differentiable, Sequence[Differentiable])
