"""`libtvm_vision.so`: the functions of a folder's header, each a few lines on top of `host/dispatch.h`."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tvm_vision.runtime.fit import capabilities
from tvm_vision.runtime.manifest import Entry, Manifest, describe_targets
from tvm_vision.runtime.signature import Parameter, Range, Signature

from . import c_header, host
from .host import braced
from .tools import find_compiler, run_tool

FILE_NAME = "libtvm_vision.so"
RELAY_HEADER = "tvm_vision_relay.h"


def write(manifest: Manifest, folder: Path, earlier_names: Iterable[str] = ()) -> None:
    """Writes the headers and the library.

    The name that programs record when they link comes from the entries' names, so that one program can link several
    folders. The library is also written under that name, and under `earlier_names` for programs linked before.
    """
    builds = manifest.native.builds
    left_out = [entry for name, own in manifest.builds.items() for entry in own if entry not in builds.get(name, ())]
    digest = hashlib.sha256(" ".join(sorted(builds)).encode()).hexdigest()[:8]
    (folder / c_header.FILE_NAME).write_text(c_header.header(builds, left_out, f"TVM_VISION_{digest.upper()}_H"))
    shutil.copyfile(Path(host.__file__).with_name(RELAY_HEADER), folder / RELAY_HEADER)
    linked_name = f"{FILE_NAME}.{digest}"
    with tempfile.TemporaryDirectory(dir=folder) as work:
        Path(work, "entries.cc").write_text(_source(manifest, builds))
        flags = *host.FLAGS, f"-I{folder.absolute()}", f"-Wl,-soname,{linked_name}"
        library = folder.absolute() / FILE_NAME
        run_tool(*find_compiler(manifest.host), *flags, "entries.cc", "-ldl", "-o", library, folder=Path(work))
    for name in {linked_name, *earlier_names}:
        shutil.copy(folder / FILE_NAME, folder / name)


def declare_entry(identifier: str, name: str, signature: Signature, builds: Sequence[Entry]) -> str:
    """The definition of an Entry of `entry.h`. Messages call it `name`."""
    texts = json.dumps(name), json.dumps(describe_targets(builds))
    fields = *texts, f"{identifier}_signature", len(builds), f"{identifier}_builds"
    return (
        f"{host.declare_signature(f'{identifier}_signature', signature)}\n"
        f"constexpr Build {identifier}_builds[] = {braced(map(_build, builds))};\n"
        f"static Entry {identifier} = {braced(fields)};"
    )


def _source(manifest: Manifest, builds: Mapping[str, Sequence[Entry]]) -> str:
    definitions = "\n".join(_definitions(name, own) for name, own in builds.items())
    listed = [_listed(name, manifest.identity(name), own[0].signature) for name, own in builds.items()]
    return f"""#include "dispatch.h"
{definitions}
constexpr tvm_vision_entry kEntries[] = {braced([*listed, "{}"])};
const tvm_vision_entry* tvm_vision_entries() {{ return kEntries; }}
Status tvm_vision_entry_result_shapes(const tvm_vision_entry* entry, const Value* values, int64_t* extents) {{
  Entry* const entries[] = {braced([*(f"&entry_{name}::entry" for name in builds), "nullptr"])};
  return result_shapes_of(entry, kEntries, entries, values, extents);
}}
"""


def _definitions(name: str, builds: Sequence[Entry]) -> str:
    # Earlier releases declared no ranges, and a name may have libraries of several releases.
    signature = max((e.signature for e in builds), key=lambda s: any(p.range != Range() for p in s.arguments))
    functions = c_header.Functions(name, signature)
    parameters = [parameter._replace(label=called) for called, parameter in functions.parameters()]
    count = len(signature.arguments)
    labelled = signature._replace(arguments=tuple(parameters[:count]), results=tuple(parameters[count:]))
    listed = [braced([f'"{p.called}"', f'"{p.dtype}"', -1 if p.shape is None else len(p.shape)]) for p in parameters]
    values = [_value(parameter, signature) for parameter in parameters]
    call = f"CCall{{entry_{name}::entry, (int64_t*)&sizes"  # The sizes and the shapes are plain rows of int64_t.
    return f"""
namespace entry_{name} {{
{declare_entry("entry", name, labelled, builds)}
constexpr tvm_vision_parameter listed[] = {braced(listed)};
}}
{functions.result_shapes()} {{ return {call}}}.result_shapes((int64_t*)shapes); }}
{functions.scratch_bytes()} {{ return {call}}}.scratch_bytes(device, bytes); }}
{functions.run()} {{
  const Value all_values[] = {braced(values)};
  return {call}, all_values}}.run(device, scratch, scratch_bytes, stream);
}}"""


def _value(parameter: Parameter, signature: Signature) -> str:
    """A `tvm_vision_value` from the parameters of an entry's `run`."""
    if parameter.shape is not None:
        return f"{{(void*){parameter.called}}}"
    number = f"sizes.{parameter.name}" if parameter.name in signature.symbols() else parameter.called
    return f"{{nullptr, nullptr, double({number})}}"


def _build(entry: Entry) -> str:
    runs_on = capabilities(entry.target) or [0]
    return braced([json.dumps(entry.library), braced([runs_on[0], *entry.needs]), runs_on[-1]])


def _listed(name: str, identity: str, signature: Signature) -> str:
    counts = f"{len(signature.arguments)}, {len(signature.results)}"
    return f'listed<entry_{name}::entry>("{name}", "{identity}", {counts}, entry_{name}::listed)'
