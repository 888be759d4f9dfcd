"""The files beside a model that hold its large tensors."""

import hashlib
import os
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo

from .graphs import all_graphs

COPY_PATTERN = f"model.{'[0-9a-f]' * 16}.data"
"""Matches the names that `rename_by_contents` gives."""


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    graphs = all_graphs(model)
    attributes = [a for holder in (*graphs, *model.functions) for node in holder.node for a in node.attribute]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    sparse += [tensor for a in attributes for tensor in (a.sparse_tensor, *a.sparse_tensors)]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [tensor for a in attributes for tensor in (a.t, *a.tensors)]
    tensors += [part for tensor in sparse for part in (tensor.values, tensor.indices)]
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def locations(model: onnx.ModelProto) -> list[onnx.StringStringEntryProto]:
    """For each external tensor, the entry whose value names its file."""
    return [entry for tensor in external_tensors(model) for entry in tensor.external_data if entry.key == "location"]


def resolve(model: onnx.ModelProto, path: Path) -> Path:
    """Returns a folder that holds the data of the model at `path`, and makes its locations relative to that.

    As in onnxruntime, it is the model's folder or, if the model is a symbolic link as in Hugging Face's cache, that of
    its target. A model cannot name files anywhere else.
    """
    entries = locations(model)
    files = {entry.value: (path.parent / entry.value).resolve() for entry in entries}
    for folder in (path.parent.resolve(), path.resolve().parent):
        if all(file.is_relative_to(folder) for file in files.values()):
            break
    else:
        name = next(name for name, file in files.items() if not file.is_relative_to(path.parent.resolve()))
        raise ValueError(f"{path}: its external data {name!r} lies outside its folder")
    if missing := [name for name, file in files.items() if not file.is_file()]:
        raise FileNotFoundError(f"{path}: its external data {missing[0]!r} is missing")
    for entry in entries:
        entry.value = os.fspath(files[entry.value].relative_to(folder))
    return folder


def total_bytes(model: onnx.ModelProto, folder: Path) -> int:
    return sum((folder / location).stat().st_size for location in {entry.value for entry in locations(model)})


def embed(model: onnx.ModelProto, folder: Path) -> None:
    """Moves the data into the model. `onnx` would refuse the hard links that onnxruntime reads."""
    for tensor in external_tensors(model):
        info = ExternalDataInfo(tensor)
        with (folder / info.location).open("rb") as file:
            file.seek(info.offset or 0)
            tensor.raw_data = file.read(info.length)
        if len(tensor.raw_data) < (info.length or 0):
            raise ValueError(f"{folder / info.location} is cut short: it ends within the tensor {tensor.name!r}")
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def rename_by_contents(model: onnx.ModelProto, folder: Path) -> dict[str, Path]:
    """Points the model at copies named by their digests, and returns the source of each copy by its name.

    Writing a copy then never changes what an earlier model reads.
    """
    entries = locations(model)
    names = {location: f"model.{_digest(folder / location)}.data" for location in {e.value for e in entries}}
    for entry in entries:
        entry.value = names[entry.value]
    return {name: folder / location for location, name in names.items()}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
