"""The places of NumPy, PyTorch, CuPy and TVM arrays. A library is imported by then, since one of its arrays came."""

import ctypes
import functools
import importlib
import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from . import bare_call, driver, python_call
from .place import KEPT_PADDING_BYTES, NEEDS_COMPACT_COPIES, Array, ArrayPlace, NeedsDispatcher, dtype_name
from .python_call import PythonCall
from .signature import SCRATCH_DTYPE, Shape, check_size

_NO_STREAM_OR_SCRATCH = bare_call.pack((0, None), [])


class NumPyPlace(ArrayPlace):
    library = "NumPy"
    uses_tvm_ffi = False

    def __init__(self) -> None:
        super().__init__(None)
        self._numpy = sys.modules["numpy"]

    def take(self, name: str, array: Any) -> tuple[Array, str]:
        if not isinstance(array, self._numpy.ndarray):
            raise self.refuse(name, array)
        dtype = dtype_name(array.dtype)
        if type(array) is self._numpy.ndarray and array.flags.aligned and array.dtype.isnative and dtype != "bfloat16":
            return array, dtype
        check_size(name, array.shape)
        return self._numpy.require(array, array.dtype.newbyteorder("="), "CAE"), dtype

    def call(self, native: Callable[..., int], *values: Any) -> int:
        owners: list[Any] = []
        packed = bare_call.pack(values, owners)
        if (outcome := native(_NO_STREAM_OR_SCRATCH + packed)) < NEEDS_COMPACT_COPIES:
            outcome = native(bare_call.pack((0, self.empty((-outcome,), SCRATCH_DTYPE)), owners) + packed)
        return outcome

    def holds(self, array: Array) -> bool:
        return True

    def empty(self, shape: Shape, dtype: str) -> Array:
        return self._numpy.empty(shape, dtype)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def is_compact(self, array: Array) -> bool:
        return array.flags.c_contiguous

    def copy(self, array: Array) -> Array:
        return array.copy()

    def from_numpy(self, values: Any) -> Array:
        return values

    def to_numpy(self, array: Array) -> Any:
        return array


class TorchPlace(ArrayPlace):
    library = "PyTorch"

    def __init__(self, device: Any) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"expected a tensor on the CPU or a CUDA device, got one on {device}")
        super().__init__(device.index if device.type == "cuda" else None)
        self._torch = sys.modules["torch"]
        self._device = device
        self._tensor = self.torch_tensor = self._torch.Tensor
        # What Inductor's code calls. These skip the dispatcher, and are private, so each may be missing.
        self._inductor = getattr(getattr(self._torch._C, "_dynamo", None), "guards", None)
        self._reinterpret = getattr(self._inductor, "_reinterpret_tensor", None)

    def take(self, name: str, array: Any) -> tuple[Array, str]:
        if type(array) is not self._tensor:
            if not isinstance(array, self._tensor):
                raise self.refuse(name, array)
            self._require_memory(name, array)
        return array.resolve_neg() if array.is_neg() else array, dtype_name(array.dtype)

    def allocator(self, dtype: str) -> Callable[..., Array]:
        """`new_empty` with bare sizes takes half the time of `torch.empty`."""
        self._require_memory("a result", model := self.empty((0,), dtype))
        return model.new_empty

    def stream(self) -> int:
        return 0 if self.gpu is None else self._torch.cuda.current_stream(self.gpu).cuda_stream

    def enter(self, native: Callable[..., int]) -> Callable[..., int]:
        """tvm-ffi finds PyTorch's stream and allocator by itself."""
        return functools.partial(native, None, None)

    def python_call(self, module: ctypes.CDLL, dtypes: Sequence[str]) -> PythonCall | None:
        exchange_api = getattr(self._tensor, "__dlpack_c_exchange_api__", None)
        if not (exchange_api and (empty_strided := self.strided_allocator())):
            return None
        types = tuple(getattr(self._torch, dtype) for dtype in dtypes)
        if not (
            call := python_call.bind(module, python_call.Library(self._tensor, exchange_api, empty_strided, types))
        ):
            return None
        gpu, dispatch_modes = self.gpu, self._torch._C._len_torch_dispatch_stack
        current_gpu = (lambda: None) if gpu is None else self._torch._C._cuda_getDevice
        return lambda arguments, returns_length: (
            call(arguments, returns_length) if current_gpu() == gpu and not dispatch_modes() else None
        )

    def strided_allocator(self) -> Callable[..., Array] | None:
        """It takes half the time of `new_empty`, but knows no dispatch modes, and only the current GPU."""
        return getattr(self._inductor, f"_empty_strided_{self._device.type}", None)

    def reshape(self, array: Array, shape: Sequence[Any]) -> Array:
        return (array.detach() if array.requires_grad else array).reshape(*shape or [()])

    def leading(self, array: Array, count: int) -> Array:
        return array.resize_(count, *array.shape[2:])

    def trim(self, array: Array, count: int) -> Array:
        if self.is_host or array.nbytes > KEPT_PADDING_BYTES:
            return array.resize_(count).clone()
        return self._reinterpret(array, (count,), (1,), 0) if self._reinterpret else array.resize_(count)

    def holds(self, array: Array) -> bool:
        if array.layout != self._torch.strided:
            raise TypeError(f"expected a dense tensor, got one of layout {array.layout}")
        try:
            has_memory = array.device != self._device or array.data_ptr() or not array.numel()
        except RuntimeError:
            has_memory = False
        if not has_memory:
            raise NeedsDispatcher("expected a tensor with memory of its own, got one that a transform has wrapped")
        return array.device == self._device

    def empty(self, shape: Shape, dtype: str) -> Array:
        return self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=self._device)

    def address(self, array: Array) -> int:
        return array.data_ptr()

    def is_compact(self, array: Array) -> bool:
        return array.is_contiguous() and not array.data_ptr() % array.itemsize

    def copy(self, array: Array) -> Array:
        return array.detach().clone(memory_format=self._torch.contiguous_format)

    def from_numpy(self, values: Any) -> Array:
        return self._torch.tensor(values, device=self._device)

    def send(self, values: Any) -> Array:
        """PyTorch keeps pinned memory until the stream has copied it, but not for as long as a CUDA graph lives."""
        if self.is_host or self._torch.cuda.is_current_stream_capturing():
            return self.from_numpy(values)
        dtype = getattr(self._torch, values.dtype.name)
        pinned = self._torch.empty(values.shape, dtype=dtype, device="cpu", pin_memory=True)
        pinned.numpy()[...] = values
        return pinned.to(self._device, non_blocking=True)

    def to_numpy(self, array: Array) -> Any:
        return array.detach().cpu().numpy()

    def _require_memory(self, name: str, tensor: Array) -> None:
        if type(tensor).__torch_dispatch__ is not self._tensor.__torch_dispatch__:
            raise NeedsDispatcher(f"{name}: expected a tensor with memory of its own, got a {type(tensor).__name__}")


class CuPyPlace(ArrayPlace):
    """CuPy's pool knows nothing of CUDA graphs, so what a captured call allocates is kept for as long as its graph."""

    library = "CuPy"
    gpu: int

    def __init__(self, gpu: int) -> None:
        super().__init__(gpu)
        self._cupy = sys.modules["cupy"]

    def take(self, name: str, array: Any) -> tuple[Array, str]:
        if not isinstance(array, self._cupy.ndarray):
            raise self.refuse(name, array)
        if math.gcd(*array.strides) % array.itemsize:
            array = self.compact(name, array)
        return array, dtype_name(array.dtype)

    def stream(self) -> int:
        return self._cupy.cuda.get_current_stream(self.gpu).ptr

    def export(self, value: Any) -> Any:
        if not isinstance(value, self._cupy.ndarray):
            return value
        # A stream of -1 tells CuPy not to synchronize.
        return sys.modules["tvm_ffi"].from_dlpack(value.__dlpack__(stream=-1))

    def reshape(self, array: Array, shape: Sequence[Any]) -> Array:
        return self.compact("an argument", array).reshape(shape)

    def holds(self, array: Array) -> bool:
        return array.device.id == self.gpu

    def empty(self, shape: Shape, dtype: str) -> Array:
        return self._made(self._cupy.ndarray, shape, dtype)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def is_compact(self, array: Array) -> bool:
        return array.flags.c_contiguous and not array.data.ptr % array.itemsize

    def copy(self, array: Array) -> Array:
        return self._made(array.copy, "C")

    def from_numpy(self, values: Any) -> Array:
        return self._made(self._cupy.asarray, values)

    def to_numpy(self, array: Array) -> Any:
        return array.get()

    def _made(self, make: Callable[..., Array], *arguments: Any) -> Array:
        if self._cupy.cuda.runtime.getDevice() != self.gpu:
            with self._cupy.cuda.Device(self.gpu):
                return self._made(make, *arguments)
        array = make(*arguments)
        if stream := self.stream():
            driver.keep_for_graph(self.gpu, stream, array)
        return array


class TvmPlace(ArrayPlace):
    """TVM has no caching allocator and `cudaFree` synchronizes, so each thread and stream keeps its scratch array."""

    library = "TVM"

    def __init__(self, device: Any) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"expected a tensor on the CPU or a CUDA device, got one on {device}")
        super().__init__(device.index if device.type == "cuda" else None)
        self._ffi = sys.modules["tvm_ffi"]
        self._runtime = importlib.import_module("tvm.runtime")
        self._device = device
        self._local = threading.local()

    def take(self, name: str, array: Any) -> tuple[Array, str]:
        if not isinstance(array, self._ffi.Tensor):
            raise self.refuse(name, array)
        if not array.is_contiguous():
            raise ValueError(f"{name}: expected a compact TVM tensor, as TVM makes them, got strides {array.strides}")
        return array, dtype_name(array.dtype)

    def scratch(self, shape: Shape, dtype: str) -> Array:
        kept = self._local.__dict__
        stream = str(self.stream())
        if stream not in kept or kept[stream].shape[0] < shape[0]:
            kept[stream] = self.empty(shape, dtype)
        return self.reshape(kept[stream], shape)

    def stream(self) -> int:
        return self._ffi.get_raw_stream(self._device)

    def reshape(self, array: Array, shape: Sequence[Any]) -> Array:
        view = self._ffi.get_global_func("runtime.TVMTensorCreateView")
        return view(array, self._ffi.Shape(shape), array.dtype, 0)

    def leading(self, array: Array, count: int) -> Array:
        return self.reshape(array, (count, *array.shape[2:]))

    def trim(self, array: Array, count: int) -> Array:
        return self.from_numpy(self.to_numpy(self.leading(array, count)))

    def holds(self, array: Array) -> bool:
        return array.device == self._device

    def empty(self, shape: Shape, dtype: str) -> Array:
        return self._runtime.empty(shape, dtype, self._device)

    def address(self, array: Array) -> int:
        return array.data_ptr()

    def is_compact(self, array: Array) -> bool:
        return not self.address(array) % array.dtype.itemsize

    def copy(self, array: Array) -> Array:
        return self.from_numpy(self.to_numpy(array))

    def from_numpy(self, values: Any) -> Array:
        return self._runtime.tensor(values, self._device)

    def to_numpy(self, array: Array) -> Any:
        if self.gpu is None:
            return array.numpy()
        numpy = importlib.import_module("numpy")
        data = driver.download(self.gpu, array.data_ptr(), array.numel() * array.dtype.itemsize, self.stream())
        return numpy.frombuffer(data, str(array.dtype)).reshape(array.shape)
