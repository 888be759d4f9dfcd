"""The custom-operator library: the adapter in `adapter.h`, linked with the modules that a model needs."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tvm_vision.compiler.tools import find_compiler, run_tool
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime.fit import capabilities
from tvm_vision.runtime.manifest import Entry

HEADERS = Path(__file__).parent

Modules = Mapping[Variant, Sequence[tuple[Entry, Path]]]
"""For each variant, its entry and the folder of that entry on each target, in the order of a manifest."""


class Library(NamedTuple):
    domain: str
    operators: dict[str, tuple[Variant, ...]]
    """The passes of each, by the name that its nodes have."""

    @property
    def variants(self) -> list[Variant]:
        return list(dict.fromkeys(variant for passes in self.operators.values() for variant in passes))


def link(library: Library, modules: Modules, output: Path, cpu_architecture: str) -> None:
    """The modules are embedded, so the one file is all that a server needs. It is never unloaded."""
    from tvm_vision.compiler import host

    images: dict[str, bytes] = {}
    builds: dict[Variant, list[Entry]] = {variant: [] for variant in modules}
    for variant, own in modules.items():
        for entry, folder in own:
            name = f"{entry.operator}_{len(images)}"
            images[name] = (folder / entry.library).read_bytes()
            builds[variant].append(entry._replace(library=name))
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "adapter.cc").write_text(_source(library, builds, images))
        flags = *host.FLAGS, f"-I{HEADERS}", "-Wl,-z,nodelete"
        sources = "adapter.cc", host.embed(images, work)
        run_tool(*find_compiler(cpu_architecture), *flags, *sources, "-ldl", "-o", output.absolute(), folder=work)


def _source(library: Library, builds: Mapping[Variant, Sequence[Entry]], images: Mapping[str, bytes]) -> str:
    from tvm_vision.compiler.c_library import declare_entry
    from tvm_vision.compiler.host import braced

    identifiers = {variant: f"entry_{number}" for number, variant in enumerate(builds)}
    lines = ['#include "adapter.h"', *(f'extern "C" const char {name}_image[];' for name in images)]
    lines += [declare_entry(identifiers[v], v.operator, own[0].signature, own) for v, own in builds.items()]
    image_rows = [braced([json.dumps(name), f"{name}_image", len(data)]) for name, data in images.items()]
    operator_rows = [
        braced([json.dumps(name), *["nullptr"] * (len(passes) == 1), *(f"&{identifiers[v]}" for v in passes)])
        for name, passes in library.operators.items()
    ]
    kinds = {bool(capabilities(entry.target)) for own in builds.values() for entry in own}
    fields = json.dumps(library.domain), "operators", int(False in kinds), int(True in kinds)
    declarations = "\n".join(lines)
    return f"""{declarations}
namespace {{
Image images[] = {braced([*image_rows, "{}"])};
Image* all_images() {{ return images; }}
const Operator operators[] = {braced([*operator_rows, "{}"])};
Library library = {braced(fields)};
}}
extern "C" TVM_FFI_DLL_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {{
  return library.register_with(options, base);
}}
"""
