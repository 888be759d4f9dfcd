"""Moving images to the network's device and library, and results back to the host."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tvm_vision.runtime.place import Array, ArrayPlace, dtype_name
from tvm_vision.runtime.places import place_of

from . import cuda, staging
from .preprocessing import Rows

_ALIGNMENT = 64


class _Band(NamedTuple):
    """What one pinned buffer takes of an image: runs of whole rows, which lie `pitch` bytes apart on the device."""

    runs: np.ndarray
    target: int
    pitch: int


def to_place(
    images: Sequence[Array], place: ArrayPlace, rows: Callable[[tuple[int, int]], Rows] = lambda image_wh: Rows()
) -> list[Array]:
    """uint8 images [H, W, ...] from anywhere, as arrays of `place` that are ready on its current stream.

    Of a host image, a GPU gets only the `rows` for its size, and the others hold anything. The caller may change a
    host image as soon as this returns, and one on the GPU once that stream has reached this point.
    """
    moved = []
    for image in images:
        source = place_of(image, "image")
        if source is place:
            moved.append(image)
        elif place.gpu is None:
            moved.append(place.from_numpy(np.ascontiguousarray(source.to_numpy(image))))
        elif source.gpu == place.gpu:
            moved.append(_from_another_library(image, source, place))
        else:
            moved.append(_uploaded(source.to_numpy(image), place, rows))
    return moved


def to_host(arrays: Sequence[Array]) -> list[np.ndarray]:
    """Compact arrays of one place, as NumPy arrays that the caller may keep. Small ones share one synchronization."""
    place = place_of(arrays[0], "arrays")
    if place.gpu is None:
        return [place.to_numpy(array) for array in arrays]
    copies = [np.empty(array.shape, dtype_name(array.dtype)) for array in arrays]
    *offsets, total = itertools.accumulate((copy.nbytes + -copy.nbytes % _ALIGNMENT for copy in copies), initial=0)
    stream = place.stream()
    with cuda.on_device(place.gpu), cuda.pinned_buffer(place.gpu) as buffer:
        is_staged = total <= cuda.BUFFER_BYTES
        for array, copy, offset in zip(arrays, copies, offsets, strict=True):
            target = buffer.address + offset if is_staged else copy.ctypes.data
            cuda.copy(target, place.address(array), copy.nbytes, stream)
        cuda.synchronize(stream)
        for copy, offset in zip(copies, offsets, strict=True) if is_staged else ():
            copy[...] = np.ndarray(copy.shape, copy.dtype, buffer.bytes, offset)
    return copies


def item(batch: Array, number: int, *, keep_axis: bool = False) -> Array:
    """A view of one item of a batch."""
    ffi = sys.modules.get("tvm_ffi")
    if not (ffi and isinstance(batch, ffi.Tensor)):
        return batch[number : number + 1] if keep_axis else batch[number]
    # TVM's tensors cannot be indexed.
    shape = (1,) * keep_axis + tuple(batch.shape[1:])
    offset = number * math.prod(shape) * batch.dtype.itemsize
    return ffi.get_global_func("runtime.TVMTensorCreateView")(batch, ffi.Shape(shape), batch.dtype, offset)


def _from_another_library(image: Array, source: ArrayPlace, place: ArrayPlace) -> Array:
    compact = source.compact("image", source.take("image", image)[0])
    moved = place.empty(tuple(image.shape), "uint8")
    stream = place.stream()
    with cuda.on_device(place.gpu or 0):
        cuda.wait_for(stream, source.stream())
        cuda.copy(place.address(moved), source.address(compact), math.prod(image.shape), stream)
        if compact is not image:  # Its library is about to reuse the memory.
            cuda.wait_for(source.stream(), stream)
    return moved


def _uploaded(pixels: np.ndarray, place: ArrayPlace, rows: Callable[[tuple[int, int]], Rows]) -> Array:
    staging.wake()
    moved = place.empty(pixels.shape, "uint8")
    gpu, stream = place.gpu or 0, place.stream()
    with cuda.on_device(gpu):
        for runs, target, pitch in _bands(pixels, place.address(moved), rows(pixels.shape[1::-1])):
            with cuda.pinned_buffer(gpu) as buffer:
                staging.pack(runs, buffer)
                buffer.upload(target, pitch, runs.size // len(runs), len(runs), stream)
    return moved


def _bands(pixels: np.ndarray, target: int, rows: Rows) -> Iterator[_Band]:
    row_bytes = pixels[0].size
    if rows.length * row_bytes > cuda.BUFFER_BYTES:  # Such long rows are cut anywhere.
        pixels, rows, row_bytes = pixels.reshape(-1), Rows(), 1
    runs = pixels.reshape(-1, rows.period, *pixels.shape[1:])[:, rows.first : rows.first + rows.length]
    pitch = rows.period * row_bytes
    step = cuda.BUFFER_BYTES // (rows.length * row_bytes)
    for first in range(0, len(runs), step):
        yield _Band(runs[first : first + step], target + first * pitch + rows.first * row_bytes, pitch)
