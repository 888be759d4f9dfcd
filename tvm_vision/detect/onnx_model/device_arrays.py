"""Arrays on a GPU that need only the CUDA driver. Importing PyTorch or TVM for them would take seconds."""

import functools
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np

from tvm_vision.families import cuda, to_host
from tvm_vision.runtime import bare_call, driver
from tvm_vision.runtime.dltensor import describe
from tvm_vision.runtime.place import NEEDS_COMPACT_COPIES, ArrayPlace, dtype_name
from tvm_vision.runtime.places import place_of, register_library
from tvm_vision.runtime.signature import SCRATCH_DTYPE, Shape

_MIN_BLOCK_BYTES = 512
_MAX_KEPT_BYTES = 64 << 20
"""Larger blocks, such as those of many masks, go back to the driver after each batch."""

_described = functools.lru_cache(maxsize=1024)(describe)
"""Blocks are reused, so the same arrays recur in every frame."""
_current = threading.local()
_idle_streams: dict[int, list[int]] = defaultdict(list)
"""By GPU. They are not destroyed, because a session may still refer to one while it is being freed."""


class DeviceArray:
    """A compact array. `owner` keeps its memory alive."""

    def __init__(self, address: int, shape: Shape, dtype: Any, gpu: int, owner: Any) -> None:
        self.address = address
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.device = gpu
        self.size = math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize
        self._owner = owner

    def reshape(self, shape: Shape) -> "DeviceArray":
        return DeviceArray(self.address, tuple(shape), self.dtype, self.device, self._owner)

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, _ = rows.indices(self.shape[0])
        address = self.address + start * self.nbytes // self.shape[0]
        return DeviceArray(address, (stop - start, *self.shape[1:]), self.dtype, self.device, self._owner)


class _Block:
    """Memory that returns to a free list with its last array. All work on it is on one stream, and so in order."""

    def __init__(self, address: int, free: list[int]) -> None:
        self.address = address
        self._free = free

    def __del__(self) -> None:
        self._free.append(self.address)


class Stream:
    """A CUDA stream with its own cache of memory, which one thread uses at a time."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self.place: DevicePlace = place_of(DeviceArray(0, (0,), "uint8", gpu, None), "x")
        try:
            self.handle = _idle_streams[gpu].pop()
        except IndexError:
            self.handle = driver.create_stream(gpu)
        self._lock = threading.Lock()
        self._free: dict[int, list[int]] = defaultdict(list)
        self._allocated: set[int] = set()
        weakref.finalize(self, _release, gpu, self.handle, self._allocated).atexit = False

    @contextmanager
    def current(self) -> Iterator[None]:
        """Within it, this thread's `DeviceArray`s and operators use this stream."""
        with self._lock, cuda.on_device(self.gpu):
            _current.stream = self
            try:
                yield
            finally:
                del _current.stream
                self._free_large_blocks()

    def allocate(self, nbytes: int) -> _Block:
        size = max(1 << (nbytes - 1).bit_length(), _MIN_BLOCK_BYTES)
        free = self._free[size]
        if not free:
            pointer = c_void_p()
            driver.call("cuMemAlloc_v2", byref(pointer), c_size_t(size))
            free.append(pointer.value or 0)
            self._allocated.add(free[-1])
        return _Block(free.pop(), free)

    def _free_large_blocks(self) -> None:
        for size, free in self._free.items():
            while size > _MAX_KEPT_BYTES and free:
                cuda.synchronize(self.handle)
                self._allocated.remove(free[-1])
                driver.call("cuMemFree_v2", c_void_p(free.pop()))


def _release(gpu: int, stream: int, addresses: set[int]) -> None:
    with cuda.on_device(gpu):
        cuda.synchronize(stream)
        for address in addresses:
            driver.call("cuMemFree_v2", c_void_p(address))
    _idle_streams[gpu].append(stream)


class DevicePlace(ArrayPlace):
    library = "CUDA"
    uses_tvm_ffi = False
    gpu: int

    def take(self, name: str, array: Any) -> tuple[DeviceArray, str]:
        if not isinstance(array, DeviceArray):
            raise self.refuse(name, array)
        return array, dtype_name(array.dtype)

    def stream(self) -> int:
        return _current.stream.handle

    def call(self, native: Callable[..., int], *values: Any) -> int:
        owners: list[Any] = []
        exported = [self.export(value) for value in values]
        packed = bare_call.pack(exported, owners)
        if (outcome := native(bare_call.pack((self.stream(), None), owners) + packed)) < NEEDS_COMPACT_COPIES:
            scratch = self.empty((-outcome,), SCRATCH_DTYPE)
            exported.append(self.export(scratch))
            outcome = native(bare_call.pack((self.stream(), exported[-1]), owners) + packed)
        return outcome

    def export(self, value: Any) -> Any:
        if type(value) is not DeviceArray:
            return value
        return _described(value.address, value.shape, dtype_name(value.dtype), self.gpu)

    def holds(self, array: DeviceArray) -> bool:
        return array.device == self.gpu

    def empty(self, shape: Shape, dtype: str) -> DeviceArray:
        block = _current.stream.allocate(math.prod(shape) * np.dtype(dtype).itemsize)
        return DeviceArray(block.address, shape, dtype, self.gpu, block)

    def address(self, array: DeviceArray) -> int:
        return array.address

    def is_compact(self, array: DeviceArray) -> bool:
        return True

    def copy(self, array: DeviceArray) -> DeviceArray:
        result = self.empty(array.shape, array.dtype.name)
        cuda.copy(result.address, array.address, array.nbytes, self.stream())
        return result

    def from_numpy(self, values: np.ndarray) -> DeviceArray:
        values = np.ascontiguousarray(values)
        result = self.empty(values.shape, values.dtype.name)
        cuda.copy(result.address, values.ctypes.data, values.nbytes, self.stream())
        cuda.synchronize(self.stream())
        return result

    def to_numpy(self, array: DeviceArray) -> np.ndarray:
        return to_host([array])[0]


register_library(__name__, DeviceArray.__name__, DevicePlace)
