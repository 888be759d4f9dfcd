"""`tvm-vision compile --onnx`: a rewritten model and its custom-operator library, for programs without Python."""

import contextlib
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path

import onnx

from tvm_vision import writing
from tvm_vision.compiler.export import export
from tvm_vision.compiler.folder_update import install, made_folder
from tvm_vision.compiler.settings import Size
from tvm_vision.compiler.targets import Target
from tvm_vision.runtime.fit import capabilities
from tvm_vision.runtime.manifest import Manifest

from . import external_data
from .graphs import read_model
from .library import Library, link
from .replacements import standard_operators
from .rewrite import DOMAIN_PREFIX, rewrite

MODEL_NAME = "model.onnx"
LIBRARY_NAME = "libtvm_vision_onnxruntime.so"


def compile_model(
    source: Path, targets: Sequence[Target], folder: Path, size: Size = None, replace_roi_align: bool = False
) -> Generator[tuple[str, str], None, None]:
    """Yields each operator and target when it is compiled. The folder changes once all are."""
    model = read_model(source)
    if _is_rewritten(model):
        raise ValueError(f"{source} was written by `tvm-vision compile`: give it the original model")
    if (folder / MODEL_NAME).exists() and (folder / MODEL_NAME).samefile(source):
        raise FileExistsError(f"{source} would be replaced by its own result: name another folder")
    data = external_data.rename_by_contents(model, external_data.resolve(model, source))
    is_gpu_only = all(capabilities(str(target)) for target in targets)
    library = rewrite(model, targets, standard_operators(is_gpu_only, replace_roi_align))
    with made_folder(folder), tempfile.TemporaryDirectory() as name:
        _check_replaceable(folder)
        work = Path(name)
        yield from _build(library, targets, size, work)
        (work / MODEL_NAME).write_bytes(model.SerializeToString())
        files = data | {name: work / name for name in (LIBRARY_NAME, MODEL_NAME)}
        with writing.locked(folder):
            _check_replaceable(folder)
            unused = _earlier_data(folder) - {folder / name for name in data} - set(data.values())
            install({folder / name: path for name, path in files.items()})
            for path in unused:
                path.unlink()


def _build(
    library: Library, targets: Sequence[Target], size: Size, work: Path
) -> Generator[tuple[str, str], None, None]:
    variants = {f"{variant.operator}_{number}": variant for number, variant in enumerate(library.variants)}
    modules, folder = {}, work / "modules"
    if variants:
        with contextlib.closing(export(variants, targets, folder, size)) as compiled:
            yield from ((variants[name].operator, target) for name, target in compiled)
        builds = Manifest.read(folder).builds
        modules = {variant: [(entry, folder) for entry in builds[name]] for name, variant in variants.items()}
    link(library, modules, work / LIBRARY_NAME, targets[0].host)


def _is_rewritten(model: onnx.ModelProto) -> bool:
    return any(entry.domain.startswith(DOMAIN_PREFIX) for entry in model.opset_import)


def _is_our_model(path: Path) -> bool:
    try:
        return _is_rewritten(read_model(path))
    except ValueError:
        return False


def _is_our_library(path: Path) -> bool:
    contents = path.read_bytes()
    return contents.startswith(b"\x7fELF") and DOMAIN_PREFIX.encode() in contents


def _check_replaceable(folder: Path) -> None:
    for name, is_ours in ((MODEL_NAME, _is_our_model), (LIBRARY_NAME, _is_our_library)):
        writing.check_writable(folder / name, writing.FileKind("a result of `tvm-vision compile --onnx`", is_ours))


def _earlier_data(folder: Path) -> set[Path]:
    """The copies of external data that the folder's present model reads."""
    path = folder / MODEL_NAME
    if not (path.exists() and _is_our_model(path)):
        return set()
    used = {entry.value for entry in external_data.locations(read_model(path))}
    return {copy for copy in folder.glob(external_data.COPY_PATTERN) if copy.name in used}
