"""Where arrays live: a library and a device. A place allocates results, and launches on the caller's stream."""

import functools
import importlib
import math
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi

from . import driver
from .dltensor import describe
from .signature import Shape, check_size

Array = Any
"""A NumPy, PyTorch, CuPy or TVM array."""

_CACHED_CONSTANT_BYTES = 1 << 16
_recorded: dict[bytes, bytes] = {}
"""Constants that CUDA graphs copy from. Nothing tells us when a graph is gone, so each distinct one is kept."""


class Place(ABC):
    library: str

    def __init__(self, gpu: int | None) -> None:
        self.gpu = gpu
        self.is_host = gpu is None
        """Whether values can be looked at without waiting for anything."""
        self.target = "cpu:native" if gpu is None else f"cuda:{driver.architecture(gpu)}"
        self._cached_upload = functools.lru_cache(maxsize=256)(self._upload)

    def __str__(self) -> str:
        return f"a {self.library} array on {'the CPU' if self.gpu is None else f'cuda:{self.gpu}'}"

    def take(self, name: str, array: Array) -> tuple[Array, str]:
        """An argument in a form that kernels can read, copied only if it has to be, and the name of its type."""
        if (found := place_of(array, name)) is not self:
            raise ValueError(f"{name}: expected {self}, like the first argument, got {found}")
        return self._compact(name, array), dtype_name(array.dtype)

    def constant(self, values: Any) -> Array:
        """A compact NumPy array, brought here without waiting for the GPU. It must not be written to."""
        if self.gpu is None:
            return self.from_numpy(values)
        data, dtype, stream = values.tobytes(), dtype_name(values.dtype), self.stream()
        if driver.is_capturing(stream):
            return self._upload(_recorded.setdefault(data, data), values.shape, dtype, stream)
        upload = self._cached_upload if len(data) <= _CACHED_CONSTANT_BYTES else self._upload
        return upload(data, values.shape, dtype, stream)

    def scratch(self, shape: Shape, dtype: str) -> Array:
        """Memory for one launch on the current stream."""
        return self.empty(shape, dtype)

    def stand_in(self, value: Any) -> Any:
        """For an array with no elements, a description of it: libraries give those strides that TVM refuses."""
        if 0 in getattr(value, "shape", ()):
            return describe(0, value.shape, dtype_name(value.dtype), self.gpu)
        return value

    def launch(self, function: Callable[..., None], arguments: Sequence[Any]) -> None:
        function(*arguments)

    def stream(self) -> int:
        return 0

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array.reshape(shape)

    def leading(self, array: Array, count: int) -> Array:
        """A view of the first `count` rows of the array's first item."""
        return array[0, :count]

    def number(self, array: Array) -> int:
        """The value of an array with one integer. Waits for the GPU."""
        return int(array.item())

    @abstractmethod
    def empty(self, shape: Shape, dtype: str) -> Array: ...

    @abstractmethod
    def from_numpy(self, values: Any) -> Array: ...

    @abstractmethod
    def to_numpy(self, array: Array) -> Any:
        """Waits for the GPU."""

    @abstractmethod
    def _compact(self, name: str, array: Array) -> Array: ...

    def _pointer(self, array: Array) -> int:
        return array.data_ptr()

    def _upload(self, data: bytes, shape: Shape, dtype: str, stream: int) -> Array:
        array = self.empty(shape, dtype)
        if data and self.gpu is not None:
            driver.upload(self.gpu, self._pointer(array), data, stream)
        return array


class NumPyPlace(Place):
    library = "NumPy"

    def __init__(self) -> None:
        super().__init__(None)
        self._numpy = importlib.import_module("numpy")

    def launch(self, function: Callable[..., None], arguments: Sequence[Any]) -> None:
        function(*[self._export(a) if isinstance(a, self._numpy.ndarray) else a for a in arguments])

    def empty(self, shape: Shape, dtype: str) -> Array:
        return self._numpy.empty(shape, dtype)

    def from_numpy(self, values: Any) -> Array:
        return values

    def to_numpy(self, array: Array) -> Any:
        return array

    def _compact(self, name: str, array: Array) -> Array:
        if (
            type(array) is self._numpy.ndarray
            and array.flags.c_contiguous
            and array.flags.aligned
            and array.dtype.isnative
        ):
            return array
        check_size(name, array.shape)
        return self._numpy.require(array, array.dtype.newbyteorder("="), "CAE")

    def _export(self, array: Array) -> Any:
        if dtype_name(array.dtype) == "bfloat16":
            return describe(array.ctypes.data, array.shape, "bfloat16", None)
        # Only the versioned protocol can export a read-only array.
        return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))


class TorchPlace(Place):
    """tvm-ffi finds PyTorch's current stream by itself."""

    library = "PyTorch"

    def __init__(self, device: Any) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"expected a tensor on the CPU or a CUDA device, got one on {device}")
        super().__init__(device.index if device.type == "cuda" else None)
        self._torch, self._device = sys.modules["torch"], device
        self._local = threading.local()

    def stream(self) -> int:
        # What `torch.cuda.current_stream` wraps, at a twentieth of the time.
        return self._torch._C._cuda_getCurrentRawStream(self.gpu)

    def empty(self, shape: Shape, dtype: str) -> Array:
        return self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=self._device)

    def is_current(self) -> bool:
        return not self.is_host and self._torch._C._cuda_getDevice() == self.gpu

    def allocator(self, shape: Shape, dtype: str) -> Callable[[], Array]:
        """`empty` for the current device, by the entry that PyTorch's own compiler uses, in a third of the time."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        allocate = getattr(self._torch._C._dynamo.guards, f"_empty_strided_{self._device.type}")
        return functools.partial(allocate, shape, strides, getattr(self._torch, dtype))

    def likeness(self, tensors: Sequence[Array]) -> Callable[..., bool]:
        """That compiler's test of whether others have these tensors' devices, types, sizes, strides and flags."""
        return self._torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check

    def mailbox(self) -> Any:
        """As a kernel's int32[1] result, a number in host memory that belongs to this thread."""
        if not hasattr(self._local, "number"):
            self._local.number = self._torch.zeros(1, dtype=self._torch.int32, device="cpu").pin_memory().numpy()
            self._local.argument = describe(self._local.number.ctypes.data, (1,), "int32", self.gpu)
        return self._local.argument

    def read_mailbox(self) -> int:
        """Waits for the GPU, which has to be the current one."""
        driver.wait(self.stream())
        return self._local.number.item()

    def from_numpy(self, values: Any) -> Array:
        return self._torch.tensor(values, device=self._device)

    def to_numpy(self, array: Array) -> Any:
        return array.detach().cpu().numpy()

    def _compact(self, name: str, array: Array) -> Array:
        if array.requires_grad:
            array = array.detach()
        if array.is_contiguous() and not array.is_neg() and array.data_ptr() % array.itemsize == 0:
            return array
        check_size(name, array.shape)
        return array.clone(memory_format=self._torch.contiguous_format)


class CuPyPlace(Place):
    library = "CuPy"

    def __init__(self, gpu: int) -> None:
        super().__init__(gpu)
        self._cupy, self._device = sys.modules["cupy"], tvm_ffi.device("cuda", gpu)

    def launch(self, function: Callable[..., None], arguments: Sequence[Any]) -> None:
        # A stream of -1 tells CuPy that no synchronisation is needed.
        views = [
            tvm_ffi.from_dlpack(a.__dlpack__(stream=-1)) if isinstance(a, self._cupy.ndarray) else a for a in arguments
        ]
        with tvm_ffi.use_raw_stream(self._device, self.stream()):
            function(*views)

    def stream(self) -> int:
        return self._cupy.cuda.get_current_stream(self.gpu).ptr

    def empty(self, shape: Shape, dtype: str) -> Array:
        with self._cupy.cuda.Device(self.gpu):
            return self._cupy.empty(shape, dtype)

    def from_numpy(self, values: Any) -> Array:
        with self._cupy.cuda.Device(self.gpu):
            return self._cupy.asarray(values)

    def to_numpy(self, array: Array) -> Any:
        return array.get()

    def _compact(self, name: str, array: Array) -> Array:
        if array.flags.c_contiguous and array.data.ptr % array.itemsize == 0:
            return array
        check_size(name, array.shape)
        with self._cupy.cuda.Device(self.gpu):
            return array.copy(order="C")

    def _pointer(self, array: Array) -> int:
        return array.data.ptr


class TvmPlace(Place):
    """TVM has no caching allocator, and freeing GPU memory waits, so each thread and stream keeps its scratch array."""

    library = "TVM"

    def __init__(self, device: tvm_ffi.Device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"expected a tensor on the CPU or a CUDA device, got one on {device}")
        super().__init__(device.index if device.type == "cuda" else None)
        self._runtime, self._device = importlib.import_module("tvm.runtime"), device
        self._local = threading.local()

    def scratch(self, shape: Shape, dtype: str) -> Array:
        kept, stream = self._local.__dict__, str(self.stream())
        if stream not in kept or kept[stream].shape[0] < shape[0]:
            kept[stream] = self.empty(shape, dtype)
        return self.reshape(kept[stream], shape)

    def stream(self) -> int:
        return tvm_ffi.get_raw_stream(self._device)

    def reshape(self, array: Array, shape: Shape) -> Array:
        return tvm_ffi.get_global_func("runtime.TVMTensorCreateView")(array, tvm_ffi.Shape(shape), array.dtype, 0)

    def leading(self, array: Array, count: int) -> Array:
        return self.reshape(array, (count, *array.shape[2:]))

    def number(self, array: Array) -> int:
        return int(self.to_numpy(array).item())

    def empty(self, shape: Shape, dtype: str) -> Array:
        return self._runtime.empty(shape, dtype, self._device)

    def from_numpy(self, values: Any) -> Array:
        return self._runtime.tensor(values, self._device)

    def to_numpy(self, array: Array) -> Any:
        if self.gpu is None:
            return array.numpy()
        numpy = importlib.import_module("numpy")
        data = driver.download(self.gpu, array.data_ptr(), array.numel() * array.dtype.itemsize, self.stream())
        return numpy.frombuffer(data, str(array.dtype)).reshape(array.shape)

    def _compact(self, name: str, array: Array) -> Array:
        if not array.is_contiguous():
            raise ValueError(f"{name}: expected a compact TVM tensor, as TVM makes them, got strides {array.strides}")
        return array


def place_of(array: Array, name: str) -> Place:
    try:
        return _places[type(array), _device_key(array)]
    except (KeyError, AttributeError):
        pass
    for module, kind, make in _KINDS:
        if module in sys.modules and isinstance(array, getattr(sys.modules[module], kind)):
            key = _device_key(array)
            if (module, key) not in _places:
                _places.setdefault((module, key), make(array))
            return _places.setdefault((type(array), key), _places[module, key])
    if hasattr(array, "graph_place"):
        return array.graph_place
    raise TypeError(f"{name}: expected a NumPy, PyTorch, CuPy or TVM array, got {type(array).__name__}")


def _device_key(array: Array) -> Any:
    device = array.device
    return getattr(device, "id", device)


_KINDS: list[tuple[str, str, Callable[[Array], Place]]] = [
    ("numpy", "ndarray", lambda array: NumPyPlace()),
    ("torch", "Tensor", lambda array: TorchPlace(array.device)),
    ("cupy", "ndarray", lambda array: CuPyPlace(array.device.id)),
    ("tvm_ffi", "Tensor", lambda array: TvmPlace(array.device)),
]
_places: dict[tuple[Any, Any], Place] = {}


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")
