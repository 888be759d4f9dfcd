"""The host code that every module has around TVM's `main`: the headers here, and tables made from its signature."""

import ast
import json
from collections.abc import Iterable
from pathlib import Path

import tvm_ffi
from tvm_ffi import libinfo

from tvm_vision.runtime.signature import MAX_ELEMENTS, Parameter, Signature

FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-O1", "-w", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing"),
    *(f"-I{folder}" for folder in (Path(__file__).parent, libinfo.find_include_path())),
    f"-I{libinfo.find_dlpack_include_path()}",
    "-D_GLIBCXX_INCLUDE_NEXT_C_HEADERS",  # The C++ form of math.h would take a quarter of the compiler's time.
    "-Wl,--wrap=TVMFFIErrorSetRaisedFromCStrParts",
)

_SIGNS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.USub: "-", ast.And: "&&", ast.Or: "||", ast.Not: "!"},
    **{ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
}
_FUNCTIONS = {ast.FloorDiv: "floor_divide", ast.Mod: "floor_modulo"}


def source(signature: Signature, device_header: str, main: str = "") -> str:
    """One C++ file. `main` is TVM's function, unless that comes as an object file."""
    return "\n".join(
        [f'#include "{device_header}"', main, _tables(signature), '#include "call.h"\n#include "exports.h"\n']
    )


def embed(images: dict[str, bytes], folder: Path) -> Path:
    """Writes an assembly file that gives `launch.h` each kernel's machine code."""
    lines = ['.section .note.GNU-stack,"",%progbits', ".section .rodata"]
    for name, image in images.items():
        (folder / name).write_bytes(image)
        lines += [f".globl {name}_image", f".hidden {name}_image", ".balign 16", f'{name}_image: .incbin "{name}"']
    (folder / "images.s").write_text("\n".join([*lines, ""]))
    return Path("images.s")


def _tables(signature: Signature) -> str:
    """What `signature.h` leaves to be defined."""
    parameters, symbols = signature.arguments + signature.results, signature.symbols()
    numbers = {name: number for number, name in enumerate(symbols)}

    def translated(formula: str) -> str:
        return _translate(ast.parse(formula, mode="eval").body, numbers)

    def refusal(holds: str, message: str, *values: str) -> str:
        text = message.replace("%", "%%").replace("{}", "%ld")
        return f'if (!{holds}) return plan.refuse("{text}"{"".join(f", long({value})" for value in values)});'

    def fits(name: str, *shape: str) -> str:
        return refusal(f"fits({{{', '.join(shape)}}})", f"{name}: expected at most {MAX_ELEMENTS:,} elements")

    steps = [refusal(translated(r.holds), r.message, *map(translated, r.values)) for r in signature.requirements]
    for number, parameter in enumerate(parameters):
        if shape := [f"plan.shapes[{number}][{axis}]" for axis in range(len(parameter.shape or ()))]:
            steps += [f"{x} = {translated(size)};" for x, size in zip(shape, parameter.shape or (), strict=True)]
            steps.append(fits(parameter.called, *shape))
    steps += [fits("the working memory for these sizes", translated(size)) for size in signature.temporaries]
    body = "\n  ".join([*steps, f"plan.scratch = {translated(signature.scratch)};", "return true;"])
    planner = f"static bool make_plan(const Size* symbols, Plan& plan) {{\n  {body}\n}}"
    return f"{declare_signature('kSignature', signature)}\n{planner}"


def declare_signature(name: str, signature: Signature) -> str:
    """The definition of a Signature of `signature.h`."""
    parameters = [_parameter_row(parameter) for parameter in signature.arguments + signature.results]
    symbols = [
        braced([f'"{symbol}"', argument, -1 if axis is None else axis])
        for symbol, (argument, axis) in signature.symbols().items()
    ]
    fields = len(signature.arguments), len(parameters), len(symbols), f"{name}_parameters", f"{name}_symbols"
    return (
        f"constexpr Parameter {name}_parameters[] = {braced(parameters)};\n"
        f"constexpr Symbol {name}_symbols[] = {braced(symbols)};\n"
        f"constexpr Signature {name} = {braced(fields)};"
    )


def braced(items: Iterable[object]) -> str:
    """A C++ initializer list."""
    return f"{{{', '.join(map(str, items))}}}"


def _parameter_row(parameter: Parameter) -> str:
    dtype = tvm_ffi.dtype(parameter.dtype)
    kind = parameter.access if parameter.shape is not None else "integer" if "int" in parameter.dtype else "real"
    element = braced([int(dtype.type_code), dtype.bits, 1])
    row = [json.dumps(parameter.called), f"k{kind.title()}", element, len(parameter.shape or ())]
    return braced([*row, _range(parameter, kind == "integer")])


def _range(parameter: Parameter, is_integer: bool) -> str:
    least, most, allows_nan = parameter.range
    lowest, highest = ("INT32_MIN", "INT32_MAX") if is_integer else ("-kUnbounded", "kUnbounded")
    bounds = lowest if least is None else float(least), highest if most is None else float(most)
    return braced([*bounds, int(allows_nan and not is_integer)])


def _translate(node: ast.expr, symbols: dict[str, int]) -> str:
    def each(*operands: ast.expr) -> list[str]:
        return [_translate(operand, symbols) for operand in operands]

    match node:
        case ast.Name(name):
            return f"symbols[{symbols[name]}]"
        case ast.Constant(int(number)):
            return f"Size({number})"
        case ast.IfExp(condition, yes, no):
            return "({} ? {} : {})".format(*each(condition, yes, no))
        case ast.Call(ast.Name(name), operands):
            return f"{name}_of({', '.join(each(*operands))})"
        case ast.BinOp(left, sign, right) if type(sign) in _FUNCTIONS:
            return f"{_FUNCTIONS[type(sign)]}({', '.join(each(left, right))})"
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return f"({f' {_SIGNS[type(sign)]} '.join(each(left, right))})"
        case ast.BoolOp(word, operands):
            return f"({f' {_SIGNS[type(word)]} '.join(each(*operands))})"
        case ast.UnaryOp(prefix, operand):
            return f"({_SIGNS[type(prefix)]}{each(operand)[0]})"
    raise ValueError(f"{ast.unparse(node)!r} is not a formula")
