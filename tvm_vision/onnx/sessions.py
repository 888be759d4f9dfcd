"""onnxruntime sessions in which our operators run."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from tvm_vision.compiler import cache
from tvm_vision.compiler.settings import tuned
from tvm_vision.compiler.targets import Target, gpu_target, parse_target
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime import driver
from tvm_vision.runtime.elf import THIS_HOST
from tvm_vision.runtime.manifest import Entry, Manifest

from . import external_data
from .graphs import Model, read_model
from .library import HEADERS, Library, link
from .replacements import standard_operators
from .rewrite import rewrite

if TYPE_CHECKING:
    import onnxruntime

Provider = str | tuple[str, Mapping[str, Any]]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_MOST_MODEL_BYTES = 2_000_000_000
"""Protocol buffers hold less than 2 GiB."""


def session(
    model_or_path: Model,
    providers: Sequence[Provider] | None = None,
    options: "onnxruntime.SessionOptions | None" = None,
    *,
    replace_roi_align: bool = False,
) -> "onnxruntime.InferenceSession":
    """An `onnxruntime.InferenceSession` that runs our nodes, and the model's `NonMaxSuppression` with our kernels.

    On CUDA it also replaces `TopK`. The kernels are compiled on first use, and cached.

    Args:
        model_or_path: A path, the bytes of a model, or an `onnx.ModelProto`. It is not changed.
        providers: As for `InferenceSession`. By default CUDA if onnxruntime has it and there is a GPU, else the CPU.
        options: As for `InferenceSession`. Our library is registered with them, and they can be used again.
        replace_roi_align: Whether to replace `RoiAlign` on CUDA too. That is faster, and differs by rounding.
    """
    onnxruntime = import_onnxruntime()
    model = read_model(model_or_path)
    providers = _default_providers() if providers is None else _checked(providers)
    gpu = _gpu_of(providers)
    if gpu is not None:
        _preload_cuda_libraries()
    # The CPU's modules are always there, for `set_providers` and for the nodes that onnxruntime keeps on the host.
    targets = [*([] if gpu is None else [gpu_target(gpu)]), parse_target("cpu:native")]
    library = rewrite(model, targets, standard_operators(gpu is not None, replace_roi_align))
    if not library.operators:
        original = model_or_path.SerializeToString() if isinstance(model_or_path, onnx.ModelProto) else model_or_path
        return onnxruntime.InferenceSession(original, options, providers, enable_fallback=False)
    options = options or onnxruntime.SessionOptions()
    with _external_data_found(model, model_or_path, options):
        options.register_custom_ops_library(str(_cached_library(library, targets)))
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=False)


def import_onnxruntime() -> Any:
    """The module, with its telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: install tvm-vision[onnx], or tvm-vision[onnx-gpu] for CUDA") from None
    onnxruntime.disable_telemetry_events()
    return onnxruntime


@contextlib.contextmanager
def _external_data_found(model: onnx.ModelProto, source: Model, options: Any) -> Iterator[None]:
    """onnxruntime gets the rewritten model as bytes, so it does not know the model's folder.

    The options can name it, but every other session made with them would then read its weights from there too.
    So the data goes into the model if it fits, and otherwise the options name the folder only for the moment.
    """
    if not (isinstance(source, str | os.PathLike) and external_data.locations(model)) or _names_data_folder(options):
        yield
        return
    folder = external_data.resolve(model, Path(source))
    if model.ByteSize() + external_data.total_bytes(model, folder) < _MOST_MODEL_BYTES:
        external_data.embed(model, folder)
        yield
        return
    options.add_session_config_entry(_DATA_FOLDER, str(folder))
    try:
        yield
    finally:
        options.add_session_config_entry(_DATA_FOLDER, "")


def _names_data_folder(options: Any) -> bool:
    try:
        return bool(options.get_session_config_entry(_DATA_FOLDER))
    except RuntimeError:
        return False


def _default_providers() -> list[Provider]:
    if CUDA in import_onnxruntime().get_available_providers():
        with contextlib.suppress(driver.DriverError):
            gpu_target(0)
            return [CUDA, CPU]
    return [CPU]


def _checked(providers: Sequence[Provider]) -> list[Provider]:
    if isinstance(providers, list | tuple):
        is_pair = [isinstance(p, tuple) and len(p) == 2 and isinstance(p[1], dict) for p in providers]
        if all(pair or isinstance(p, str) for p, pair in zip(providers, is_pair, strict=True)):
            return list(providers)
    raise TypeError(f"providers: expected a list of names or (name, options) pairs, got {providers!r}")


def _gpu_of(providers: Sequence[Provider]) -> int | None:
    """The CUDA device that runs our nodes, unless the CPU comes first."""
    available = import_onnxruntime().get_available_providers()
    for provider in providers:
        name, settings = (provider, {}) if isinstance(provider, str) else provider
        if name == CPU:
            break
        if name == CUDA and name in available:
            return int(settings.get("device_id", 0))
    return None


@functools.cache
def _preload_cuda_libraries() -> None:
    """onnxruntime does not find pip's cuBLAS and cuDNN by itself. What it prints about them is no program's output."""
    with contextlib.redirect_stdout(sys.stderr):
        import_onnxruntime().preload_dlls()


def _cached_library(library: Library, targets: Sequence[Target]) -> Path:
    jobs = {v: [(_with_settings(v, target), target) for target in targets] for v in library.variants}
    entries = [cache.entry_folder(*job) for own in jobs.values() for job in own]
    headers = [header.read_bytes() for header in sorted(HEADERS.glob("*.h"))]

    def build(path: Path) -> None:
        link(library, {variant: [_module(*job) for job in own] for variant, own in jobs.items()}, path, THIS_HOST)

    return cache.cached_library("onnxruntime", repr((library, entries, headers)), build)


def _with_settings(variant: Variant, target: Target) -> Variant:
    """The forms of standard operators have no tuning records, and looking for similar ones would import TVM."""
    return variant if variant.operator.startswith("onnx_") else tuned(variant, str(target))


def _module(variant: Variant, target: Target) -> tuple[Entry, Path]:
    cache.load_or_build(variant, target)
    folder = cache.entry_folder(variant, target)
    return Manifest.read(folder).entries[variant.operator], folder
