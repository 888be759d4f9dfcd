"""The network of an ONNX file in an onnxruntime session, with its inputs and outputs on the host or on a GPU."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import numpy as np
import onnx

from tvm_vision.families import Preprocessing, cuda, to_host
from tvm_vision.onnx.sessions import CPU, CUDA, Provider, import_onnxruntime, session
from tvm_vision.runtime.place import Array, ArrayPlace
from tvm_vision.runtime.places import place_of

from ..models.networks import Network
from .device_arrays import DeviceArray, Stream
from .errors import ProviderError
from .file import OnnxFile, with_oldest_versions

_BLANK = 114 / 255
_GPU_PROVIDERS = CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"
"""Those that can run on our stream."""
_FATAL = 4
"""onnxruntime also logs the errors that it raises, and warns about ordinary models."""
_CPP_LOCATION = re.compile(r"/onnxruntime_src/\S+ [^(]*\([^()]*\)( const)?")
_INSTALL = "install tvm-vision[onnx-gpu], after `pip uninstall onnxruntime` if that is there"


class _OnnxruntimeError(ValueError):
    """onnxruntime has refused the model, or has failed to run it."""


class OnnxNetwork(Network):
    """Its inputs and outputs are NumPy arrays. A subclass keeps them on a GPU."""

    has_cuda_graph = False

    def __init__(self, file: OnnxFile, providers: Sequence[Provider]) -> None:
        self._file = file
        self.session = _open_session(file, providers)
        if (first := _name_of(providers[0])) not in self.session.get_providers():
            raise ProviderError(f"onnxruntime could not load the libraries of its {first}: {_advice(first)}")
        self.blank_outputs = self._start(np.full(file.input_shape, _BLANK, file.dtype))

    def input_kind(self, image: Array) -> tuple[ArrayPlace, str]:
        return place_of(np.empty(0), "x"), self._file.dtype

    def fitted(self, preprocessing: Preprocessing) -> Preprocessing:
        if self._file.input_shape[1] == 1:
            return attrs.evolve(preprocessing, channel_order="gray")
        if preprocessing.channels == 1:
            raise ValueError("preprocessing: the model takes three channels, and channel_order='gray' makes one")
        return preprocessing

    def outputs(self, pixels: Array, family: str, task: str) -> list[Array]:
        return self(pixels)

    def __call__(self, pixels: Array) -> list[Array]:
        with _explained():
            return self.session.run(self._file.output_names, {self._file.input_name: pixels, **self._file.other_inputs})

    def _start(self, blank: np.ndarray) -> list[np.ndarray]:
        """Makes the first run."""
        outputs = self(blank)
        if not all(isinstance(output, np.ndarray) and output.dtype.kind in "fiu" for output in outputs):
            raise ValueError("expected outputs that are tensors of numbers")
        return outputs


class CudaNetwork(OnnxNetwork):
    """Our operators and the session share one stream, and the session is bound to arrays on the device.

    onnxruntime keeps a CUDA graph, and cuDNN's handles, for each thread that has ever run it. So the thread that made
    the network replays its own, and all other threads share that of one worker.
    """

    def __init__(self, file: OnnxFile, gpu: int, providers: Sequence[Provider], has_cuda_graph: bool) -> None:
        self.has_cuda_graph = has_cuda_graph
        self._stream = Stream(gpu)
        self._owner = threading.current_thread()
        self._worker = ThreadPoolExecutor(1, "tvm_vision_onnxruntime")
        self._run_options = import_onnxruntime().RunOptions()
        # Without an id, onnxruntime raises and catches an exception in every run.
        self._run_options.add_run_config_entry("gpu_graph_id", "0")
        if has_cuda_graph:
            self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        with self._stream.current():
            super().__init__(file, [self._configured(provider) for provider in providers])

    def batch(self) -> contextlib.AbstractContextManager[Any]:
        return self._stream.current()

    def input_kind(self, image: Array) -> tuple[ArrayPlace, str]:
        return place_of(self._input, "x"), self._file.dtype

    def borrowed(self, image: Array) -> Array:
        """The caller keeps the image until the batch has synchronized."""
        source = place_of(image, "image")
        if source.gpu != self._stream.gpu or not source.is_compact(source.take("image", image)[0]):
            return image
        cuda.wait_for(self._stream.handle, source.stream())
        return DeviceArray(source.address(image), tuple(image.shape), "uint8", source.gpu, image)

    def __call__(self, pixels: Array) -> list[Array]:
        cuda.copy(self._input.address, pixels.address, pixels.nbytes, self._stream.handle)
        if self._reads_on_the_host:  # Binding then takes a copy, which is not in the stream's order.
            cuda.synchronize(self._stream.handle)
            self._bind(self._file.input_name)
        if not self.has_cuda_graph:
            return self._run_with_new_outputs()
        if threading.current_thread() is self._owner:
            self._run()
        else:
            self._worker.submit(self._run_in_worker).result()
        return self._outputs

    def _start(self, blank: np.ndarray) -> list[np.ndarray]:
        """With a CUDA graph, a thread's first run captures it. That is done now, before the caller starts threads."""
        self._reads_on_the_host = _is_read_on_the_host(self.session, self._file.input_name)
        if self._reads_on_the_host and self.has_cuda_graph:
            raise _OnnxruntimeError("a CUDA graph cannot replay the nodes that run on the CPU")
        self._binding = self.session.io_binding()
        inputs = {self._file.input_name: blank, **self._file.other_inputs}
        self._inputs = {name: self._stream.place.from_numpy(values) for name, values in inputs.items()}
        self._input = self._inputs[self._file.input_name]
        for name in self._inputs:
            self._bind(name)
        self._outputs = self._run_with_new_outputs()
        if self.has_cuda_graph:
            self._worker.submit(self._run_in_worker).result()
        return to_host(self._outputs)

    def _bind(self, name: str) -> None:
        array = self._inputs[name]
        with _explained():
            self._binding.bind_input(name, "cuda", array.device, array.dtype.type, array.shape, array.address)

    def _run(self) -> None:
        try:
            with _explained():
                self.session.run_with_iobinding(self._binding, self._run_options)
        except _OnnxruntimeError:
            cuda.abandon_capture(self._stream.handle)
            raise

    def _run_in_worker(self) -> None:
        with cuda.on_device(self._stream.gpu):
            self._run()

    def _run_with_new_outputs(self) -> list[DeviceArray]:
        """onnxruntime allocates them, so their shapes may depend on the image. They then stay bound."""
        for name in self._file.output_names:
            self._binding.bind_output(name, "cuda", self._stream.gpu)
        self._run()
        return [self._as_array(value) for value in self._binding.get_outputs()]

    def _as_array(self, value: Any) -> DeviceArray:
        if not value.is_tensor():
            raise ValueError("expected outputs that are tensors of numbers")
        shape = tuple(value.shape())
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
        return DeviceArray(0 if 0 in shape else value.data_ptr(), shape, dtype, self._stream.gpu, value)

    def _configured(self, provider: Provider) -> Provider:
        name, options = (provider, {}) if isinstance(provider, str) else provider
        if name not in _GPU_PROVIDERS:
            return provider
        options = {**options, "device_id": str(self._stream.gpu), "user_compute_stream": str(self._stream.handle)}
        if name == CUDA:
            options["enable_cuda_graph"] = str(int(self.has_cuda_graph))
        return name, options


def open_network(file: OnnxFile, gpu: int | None, providers: Sequence[Provider] | None) -> OnnxNetwork:
    """A `ValueError` is about the model, and a `ProviderError` about the machine."""
    providers = _available([CPU if gpu is None else CUDA] if providers is None else providers)
    if gpu is None:
        return OnnxNetwork(file, providers)
    if _name_of(providers[0]) not in _GPU_PROVIDERS:
        raise ValueError(f"providers: for the target 'cuda', expected first one of {', '.join(_GPU_PROVIDERS)}")
    start = functools.partial(CudaNetwork, file, gpu, providers)
    if file.has_fixed_work and _may_capture(providers[0]):
        with contextlib.suppress(_OnnxruntimeError):  # Some of its nodes run on the CPU.
            return start(has_cuda_graph=True)
    try:
        return start(has_cuda_graph=False)
    except _OnnxruntimeError as error:
        OnnxNetwork(file, [CPU])  # This raises if the fault is the model's.
        raise ProviderError(f"{error}. It runs on the CPU; for the GPU, {_INSTALL}") from error


def _available(providers: Any) -> list[Provider]:
    """onnxruntime would skip a provider that it lacks, with a warning."""
    if not isinstance(providers, list | tuple) or not providers:
        raise TypeError(f"providers: expected a list of names or (name, options) pairs, got {providers!r}")
    try:
        available = import_onnxruntime().get_available_providers()
    except ModuleNotFoundError as error:
        raise ProviderError(str(error)) from error
    if (first := _name_of(providers[0])) not in available:
        raise ProviderError(f"this onnxruntime has no {first}: {_advice(first)}")
    return list(providers)


def _advice(provider: str) -> str:
    if provider == CUDA:
        return _INSTALL
    return f"{_INSTALL}, and TensorRT" if provider in _GPU_PROVIDERS else "install a build of onnxruntime that has it"


def _name_of(provider: Provider) -> str:
    return provider if isinstance(provider, str) else provider[0]


def _may_capture(provider: Provider) -> bool:
    """TensorRT has an option of its own for CUDA graphs, and the user may have turned them off."""
    name, options = (provider, {}) if isinstance(provider, str) else provider
    return name == CUDA and str(options.get("enable_cuda_graph", 1)).lower() not in ("0", "false")


def _is_read_on_the_host(session: Any, name: str) -> bool:
    """So it is if the first nodes have no CUDA kernels, as those of a dynamically quantized model have not."""
    inputs = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
    return any(value.name == name and memory.name != "Cuda" for value, memory in inputs)


def _open_session(file: OnnxFile, providers: Sequence[Provider]) -> Any:
    try:
        with _explained():
            return session(file.path, providers, _session_options(file))
    except _OnnxruntimeError as error:
        if not re.search("opset|IR version", str(error)):
            raise
    with _explained():
        return session(with_oldest_versions(file.path), providers, _session_options(file))


def _session_options(file: OnnxFile) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.log_severity_level = _FATAL
    # Its threads would otherwise spin after a run, on the cores that our operators need then.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, size in file.open_sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    return options


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """onnxruntime raises plain `RuntimeError`s, and classes of its own that have no base but `Exception`."""
    try:
        yield
    except Exception as error:
        if type(error) is not RuntimeError and not type(error).__module__.startswith("onnxruntime"):
            raise
        message = _CPP_LOCATION.sub("", " ".join(str(error).split()))
        raise _OnnxruntimeError(f"onnxruntime reports: {message[:800]}") from error
