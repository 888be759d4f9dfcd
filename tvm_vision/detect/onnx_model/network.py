"""The network of an ONNX file, compiled once and kept in the cache."""

import hashlib
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm_ffi
from filelock import FileLock

from tvm_vision.compiler.cache import cache_folder, toolchain
from tvm_vision.compiler.nvrtc import load_cuda_runtime
from tvm_vision.compiler.targets import Cuda
from tvm_vision.lifetime import uninterrupted
from tvm_vision.runtime.manifest import checksum
from tvm_vision.runtime.place import Array, ArrayPlace
from tvm_vision.runtime.places import place_of

if TYPE_CHECKING:
    from .file import OnnxFile

_SOURCES = ("api/*.py", "relax/*.py", "detect/onnx_model/build.py")


class Network:
    """Its arrays are those of `place`: NumPy's on the CPU, and TVM's on the GPU."""

    def __init__(self, file: "OnnxFile", target: Any) -> None:
        if is_gpu := isinstance(target, Cuda):
            load_cuda_runtime()
        import tvm

        self._copy = tvm.runtime.tensor
        self.device = tvm.cuda() if is_gpu else tvm.cpu()
        self.machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(_built(file, target))), self.device)
        self.place: ArrayPlace = place_of(tvm.runtime.empty((1,), "int8", self.device) if is_gpu else np.empty(0), "x")
        self._functions = {name: self.machine[name] for name in ("main", "transposed")}

    def __call__(self, pixels: Array) -> list[Array]:
        return self._run("main", pixels)

    def transposed(self, output: Array) -> Array:
        """The first output, with its last two axes swapped. TVM's tensors have no strides to do that with."""
        return self._run("transposed", output)[0]

    def tensor(self, array: Array) -> Any:
        """An array of the host, copied, or a new one of any library on this GPU, shared once it is written."""
        if isinstance(array, np.ndarray):
            return self._copy(array, self.device)
        source = place_of(array, "image")
        # The network stays on TVM's stream, because that is the only one that its reads of sizes wait for.
        if (stream := source.stream()) != self.place.stream():
            self.device.sync(stream)
        shared = source.export(array)
        return shared if isinstance(shared, tvm_ffi.Tensor) else tvm_ffi.from_dlpack(shared)

    def _run(self, name: str, array: Array) -> list[Array]:
        result = self._functions[name](self.tensor(array))
        outputs = [result] if isinstance(result, tvm_ffi.Tensor) else list(result)
        return [output.numpy() for output in outputs] if self.place.is_host else outputs


def item(batch: Array, number: int, *, keep_axis: bool = False) -> Array:
    """A view of one item. TVM's tensors cannot be indexed."""
    shape = (1,) * keep_axis + tuple(batch.shape[1:])
    if not isinstance(batch, tvm_ffi.Tensor):
        return batch[number].reshape(shape)
    offset = number * math.prod(shape) * batch.dtype.itemsize
    return tvm_ffi.get_global_func("runtime.TVMTensorCreateView")(batch, tvm_ffi.Shape(shape), batch.dtype, offset)


@uninterrupted()
def _built(file: "OnnxFile", target: Any) -> Path:
    """The compiled module. Its checksum is written last, so an entry that is unfinished or damaged is built again."""
    digest = hashlib.sha256(f"{toolchain()} {target} {file.input_shape}".encode() + file.model.SerializeToString())
    for source in sorted(path for pattern in _SOURCES for path in Path(__file__).parents[2].glob(pattern)):
        digest.update(source.read_bytes())
    library = cache_folder() / f"model-{digest.hexdigest()[:24]}.so"
    record = library.with_suffix(".sha256")

    def is_whole() -> bool:
        return library.is_file() and record.is_file() and record.read_bytes() == checksum(library).encode()

    if not is_whole():
        with FileLock(library.with_suffix(".lock")):
            if not is_whole():
                from .build import build

                library.unlink(missing_ok=True)  # Another process may have it mapped.
                build(file, target, library)
                record.write_text(checksum(library))
    return library
