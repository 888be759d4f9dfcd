"""A place is where arrays live: one library on one device, or a graph that is being built."""

import ctypes
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from . import driver
from .python_call import PythonCall
from .signature import SCRATCH_DTYPE, Shape, check_size

Array = Any
"""A NumPy, PyTorch, CuPy or TVM array, or a tensor of a graph."""

NEEDS_COMPACT_COPIES = -2
"""From a module's `call`, for which -1 is a refusal, and any lower number asks for so many words of scratch."""
_SCALARS = {int, float, bool, type(None)}
KEPT_PADDING_BYTES = 1 << 16
"""On a GPU a result that is cut short stays in its memory if that is no larger, because a copy would cost a launch."""
PRECOMPILED_VARIABLE = "TVM_VISION_PRECOMPILED"
RECORD_VARIABLE = "TVM_VISION_RECORD"


class NeedsDispatcher(TypeError):
    """A PyTorch tensor has no memory to read, so the call has to go through `torch.ops`."""


class Runner(Protocol):
    """One variant of an operator at one place. Every call of an operator, direct or in a graph, goes through one."""

    def run(self, arguments: Sequence[Any]) -> list[Array]:
        """The results, from the arguments of the operator's definition. A "constant" may be a NumPy array."""

    def run_trimmed(self, arguments: Sequence[Any]) -> Array:
        """For an operator whose results are lists [1, N] and their length [1]: the list or lists, cut to that."""

    def run_counted(self, arguments: Sequence[Any]) -> list[Any]:
        """As `run`, but it synchronizes, and gives the last result, which is int32 [1], as an `int`."""


class Place(ABC):
    """What a public function needs of the place where its arrays are."""

    is_host = False
    """Whether values can be read without synchronizing."""
    prefers_scalars = False
    """Whether a few numbers are better sent with a launch than in an array, which would have to be copied."""
    torch_tensor: Any = None
    """The class of PyTorch's ordinary tensors, where the arrays are those."""

    def __init__(self) -> None:
        self.runners: dict[tuple[Any, ...], Runner] = {}
        """Those that have been used here, by operator and options."""

    @abstractmethod
    def take(self, name: str, array: Any) -> tuple[Array, str]:
        """An argument, which has to be of this place's kind, and the name of its type."""

    @abstractmethod
    def reshape(self, array: Array, shape: Sequence[Any]) -> Array: ...

    @abstractmethod
    def from_numpy(self, values: Any) -> Array: ...

    def send(self, values: Any) -> Array:
        """As `from_numpy`, for use on the current stream alone, so that it need not synchronize."""
        return self.from_numpy(values)

    @abstractmethod
    def to_numpy(self, array: Array) -> Any:
        """Synchronizes."""


class ArrayPlace(Place):
    """A library's arrays on one device. It allocates results, and knows the caller's stream."""

    library: str
    uses_tvm_ffi = True
    """Whether its `call` takes a module's function from tvm-ffi, or from `bare_call`."""

    def __init__(self, gpu: int | None) -> None:
        super().__init__()
        self.gpu = gpu
        self.is_host = gpu is None
        # Scalars make other variants, and a precompiled folder serves the same ones on every device.
        is_ahead_of_time = os.environ.get(PRECOMPILED_VARIABLE) or os.environ.get(RECORD_VARIABLE)
        self.prefers_scalars = not (self.is_host or is_ahead_of_time)
        self.target = "cpu:native" if gpu is None else f"cuda:{driver.architecture(gpu)}"

    def __str__(self) -> str:
        return f"a {self.library} array on {'the CPU' if self.gpu is None else f'cuda:{self.gpu}'}"

    def refuse(self, name: str, array: Any) -> Exception:
        """The error for an argument that is not of this place."""
        expected = f"{name}: expected {self}, like the first argument"
        if not hasattr(array, "device"):
            return TypeError(f"{expected}, got {type(array).__name__}")
        library = {"numpy": "NumPy", "torch": "PyTorch", "cupy": "CuPy"}.get(type(array).__module__.partition(".")[0])
        device = "the CPU" if str(array.device).startswith("cpu") else array.device
        return ValueError(f"{expected}, got a {library or type(array).__name__} array on {device}")

    def allocator(self, dtype: str) -> Callable[..., Array]:
        """A function from sizes, one for each axis, to a new array."""
        return lambda *shape: self.empty(shape, dtype)

    def scratch(self, shape: Shape, dtype: str) -> Array:
        """Memory for one call on the current stream."""
        return self.empty(shape, dtype)

    def stream(self) -> int:
        return 0

    def call(self, native: Callable[..., int], *values: Any) -> int:
        """A module's `call` on its arguments and results, with scratch memory if it asks for any."""
        stream = self.stream()
        exported = [v if type(v) in _SCALARS else self.export(v) for v in values]
        if (outcome := native(stream, None, *exported)) < NEEDS_COMPACT_COPIES:
            outcome = native(stream, self.export(self.scratch((-outcome,), SCRATCH_DTYPE)), *exported)
        return outcome

    def enter(self, native: Callable[..., int]) -> Callable[..., int]:
        """The quickest form of `call`. It may leave a request for scratch memory unanswered."""
        return functools.partial(self.call, native)

    def python_call(self, module: ctypes.CDLL, dtypes: Sequence[str]) -> PythonCall | None:
        """The module's own Python function, if this library can use it. `dtypes` are those of what it allocates."""
        return None

    def export(self, value: Any) -> Any:
        """A value as tvm-ffi can take it."""
        return value

    def reshape(self, array: Array, shape: Sequence[Any]) -> Array:
        return array.reshape(shape)

    def leading(self, array: Array, count: int) -> Array:
        """The first `count` rows of a result [1, N, ...], in its memory. The result itself is not to be used again."""
        return array[0, :count]

    def trim(self, array: Array, count: int) -> Array:
        """The first `count` items of a result [1, N], holding on to little more memory than theirs."""
        is_small = not self.is_host and array.nbytes <= KEPT_PADDING_BYTES
        return self.leading(array, count) if is_small else self.copy(self.leading(array, count))

    def compact(self, name: str, array: Array) -> Array:
        """The array in row-major order and aligned, copied only if it has to be."""
        if self.is_compact(array):
            return array
        check_size(name, array.shape)
        return self.copy(array)

    @abstractmethod
    def holds(self, array: Array) -> bool:
        """Whether an array that `take` has let through is on this device."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: str) -> Array: ...

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def is_compact(self, array: Array) -> bool: ...

    @abstractmethod
    def copy(self, array: Array) -> Array:
        """A compact one."""


class _DTypeNames(dict[Any, str]):
    def __missing__(self, dtype: Any) -> str:
        return self.setdefault(dtype, str(getattr(dtype, "name", dtype)).removeprefix("torch."))


dtype_name = _DTypeNames().__getitem__
"""The name of any library's type of number."""
