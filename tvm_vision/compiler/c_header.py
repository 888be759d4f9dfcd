"""`tvm_vision.h`: the C declarations of a folder's entries."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from tvm_vision.runtime.manifest import Entry
from tvm_vision.runtime.signature import Parameter, Signature

FILE_NAME = "tvm_vision.h"
_WIDTH = 120
_LONGEST_SHAPE = 70
_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t", "bool": "uint8_t"}
_TAKEN = ("device", "sizes", "scratch", "scratch_bytes", "stream")
_OPENING = """\
/* Operators compiled by `tvm-vision compile`, which writes this file. Link with libtvm_vision.so in this folder.
 *
 * For each entry, fill in its sizes, ask for the shapes of the results and the bytes of scratch memory, allocate them,
 * and run it. Arrays are in row-major order with no gaps, and in the memory of `device`. So is the scratch memory,
 * which is aligned to 16 bytes and may hold anything. On a GPU a run is queued on `stream`, a cudaStream_t or null, and
 * does not synchronize. Threads may call at the same time, each with its own scratch memory and results.
 */
"""


@attrs.frozen
class Functions:
    """The C names and prototypes of one entry."""

    name: str
    signature: Signature

    @property
    def prefix(self) -> str:
        return f"tvm_vision_{self.name}"

    def parameters(self) -> list[tuple[str, Parameter]]:
        """Each argument and result, with its name in C."""
        arguments = [(p.name + "_" * (p.name in _TAKEN), p) for p in self.signature.arguments]
        return [*arguments, *((f"out_{p.name}", p) for p in self.signature.results)]

    def result_shapes(self) -> str:
        return self._prototype("result_shapes", f"{self.prefix}_sizes sizes", f"{self.prefix}_shapes* shapes")

    def scratch_bytes(self) -> str:
        return self._prototype("scratch_bytes", "int device", f"{self.prefix}_sizes sizes", "size_t* bytes")

    def run(self) -> str:
        """Integer arguments are among the sizes."""
        rows = []
        symbols = self.signature.symbols()
        for number, (name, parameter) in enumerate(self.parameters()):
            kind = _TYPES.get(parameter.dtype, f"{parameter.dtype}_t")
            if parameter.shape is not None:
                constness = "const " * (number < len(self.signature.arguments))
                rows.append((f"{constness}{kind}* {name},", _described(parameter)))
            elif parameter.name not in symbols:
                rows.append((f"{kind} {name},", _described_range(parameter)))
        return (
            f"tvm_vision_status {self.prefix}_run(\n    int device, {self.prefix}_sizes sizes,\n"
            f"{_table(rows, '    ')}    void* scratch, size_t scratch_bytes, void* stream)"
        )

    def types(self) -> str:
        arguments = self.signature.arguments
        sizes = [
            (f"int64_t {name};", _described_size(arguments[number], axis))
            for name, (number, axis) in self.signature.symbols().items()
        ]
        shapes = [(f"int64_t {p.name}[{len(p.shape)}];", "") for p in self.signature.results if p.shape]
        return "".join(
            f"typedef struct {{\n{_table(rows, '  ')}}} {self.prefix}_{name};\n\n"
            for name, rows in (("sizes", sizes), ("shapes", shapes))
        )

    def _prototype(self, name: str, *parameters: str) -> str:
        opening, rest = f"tvm_vision_status {self.prefix}_{name}(", f"{', '.join(parameters)})"
        return opening + "\n    " * (len(opening + rest) >= _WIDTH) + rest


def header(builds: Mapping[str, Sequence[Entry]], left_out: Sequence[Entry], guard: str) -> str:
    """`left_out` are the libraries that have no entry for C."""
    parts = [
        f"{_OPENING}#ifndef {guard}\n#define {guard}\n\n#include <stddef.h>\n#include <stdint.h>\n",
        '#ifdef __cplusplus\nextern "C" {\n#endif\n',
        (Path(__file__).parent / "host" / "common.h").read_text(),
        *(_declarations(name, own) for name, own in builds.items()),
        *(
            _comment(f"{e.library} for {e.target} is from release 0.1.0. Compile it again to call it from C.")
            for e in left_out
        ),
        "#ifdef __cplusplus\n}\n#endif\n#endif\n",
    ]
    return "\n".join(parts)


def _declarations(name: str, builds: Sequence[Entry]) -> str:
    entry = builds[0]
    functions = Functions(name, entry.signature)
    options = ", ".join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in entry.options.items())
    targets = ", ".join(sorted(build.target for build in builds))
    title = _comment(f"{name}: the operator {entry.operator}({options}), for {targets}.")
    prototypes = functions.result_shapes(), functions.scratch_bytes(), functions.run()
    return f"{title}\n{functions.types()}" + "".join(f"{prototype};\n" for prototype in prototypes)


def _described(parameter: Parameter) -> str:
    """Formulas too long to read are left to `result_shapes`."""
    shape = ", ".join(parameter.shape or ())
    return f"{parameter.dtype} [{shape if len(shape) <= _LONGEST_SHAPE else f'shapes.{parameter.name}'}]"


def _described_size(argument: Parameter, axis: int | None) -> str:
    return _described_range(argument) if axis is None else f"axis {axis} of {argument.name}"


def _described_range(scalar: Parameter) -> str:
    bounds = ("at least", scalar.range.least), ("at most", scalar.range.most)
    return ", ".join(f"{words} {bound}" for words, bound in bounds if bound is not None)


def _table(rows: Sequence[tuple[str, str]], indent: str) -> str:
    width = max((len(code) for code, _ in rows), default=0)
    return "".join(f"{indent}{code:<{width}} /* {note} */\n" if note else f"{indent}{code}\n" for code, note in rows)


def _comment(text: str) -> str:
    lines = textwrap.wrap(text.replace("*/", "* /"), _WIDTH - 6, break_on_hyphens=False)
    return "/* " + "\n * ".join(lines) + " */\n"
