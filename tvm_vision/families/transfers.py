"""Moving images to the network's device and library, and results back to the host."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from tvm_vision.runtime.place import Array, ArrayPlace, dtype_name
from tvm_vision.runtime.places import place_of

from . import cuda
from .preprocessing import Rows

_COPYING_THREADS = 4
"""One thread copies at about a quarter of the speed of PCIe."""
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
    bands: list[_Band] = []
    band_bytes = cuda.BUFFER_BYTES // (2 if len(images) == 1 else 1)  # A single frame is shared among threads too.
    for image in images:
        source = place_of(image, "image")
        if source is place:
            moved.append(image)
        elif place.gpu is None:
            moved.append(place.from_numpy(np.ascontiguousarray(source.to_numpy(image))))
        elif source.gpu == place.gpu:
            moved.append(_from_another_library(image, source, place))
        else:
            pixels = source.to_numpy(image)
            moved.append(place.empty(pixels.shape, "uint8"))
            bands += _bands(pixels, place.address(moved[-1]), rows(pixels.shape[1::-1]), band_bytes)
    if bands:
        _upload_all(place, bands)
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


def _bands(pixels: np.ndarray, target: int, rows: Rows, band_bytes: int) -> Iterator[_Band]:
    row_bytes = pixels[0].size
    if rows.length * row_bytes > band_bytes:  # Such long rows are cut anywhere.
        pixels, rows, row_bytes = pixels.reshape(-1), Rows(), 1
    runs = pixels.reshape(-1, rows.period, *pixels.shape[1:])[:, rows.first : rows.first + rows.length]
    pitch = rows.period * row_bytes
    step = band_bytes // (rows.length * row_bytes)
    for first in range(0, len(runs), step):
        yield _Band(runs[first : first + step], target + first * pitch + rows.first * row_bytes, pitch)


def _upload_all(place: ArrayPlace, bands: list[_Band]) -> None:
    """The caller's thread takes the first band, while the others wake up."""
    upload = functools.partial(_upload, place.gpu or 0, place.stream())
    others = [_copying_threads().submit(upload, band) for band in bands[1:]]
    try:
        upload(bands[0])
    finally:
        wait(others)
    for other in others:
        other.result()


def _upload(gpu: int, stream: int, band: _Band) -> None:
    with cuda.on_device(gpu), cuda.pinned_buffer(gpu) as buffer:
        np.copyto(np.ndarray(band.runs.shape, "uint8", buffer.bytes), band.runs)
        buffer.upload(band.target, band.pitch, band.runs[0].size, len(band.runs), stream)


@functools.cache
def _copying_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_COPYING_THREADS, "tvm_vision_upload")
