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
    **{ast.RShift: ">>", ast.BitAnd: "&"},
}
_TABLE_TYPES = {"int32": "int32_t", "float32": "float", "float64": "double"}
_FUNCTIONS = {ast.FloorDiv: "floor_divide", ast.Mod: "floor_modulo"}


def source(signature: Signature, device_header: str, main: str = "") -> str:
    """One C++ file. `main` is TVM's function, unless that comes as an object file."""
    entry_points = [f'#include "{name}"' for name in ("call.h", "python.h", "exports.h")]
    return "\n".join([f'#include "{device_header}"', main, _tables(signature), *entry_points, ""])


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
    parameters = signature.arguments + signature.results
    symbols = signature.symbols()
    names = {name: f"symbols[{number}]" for number, name in enumerate(symbols)}

    def translated(formula: str) -> str:
        return _translate(ast.parse(formula, mode="eval").body, names)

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
    return f"{declare_signature('kSignature', signature)}\n{planner}\n{_table_checker(signature)}"


def _table_checker(signature: Signature) -> str:
    """A function that evaluates each row requirement whose tables are all in host memory."""
    tables = {p.name: (number, _TABLE_TYPES.get(p.dtype)) for number, p in enumerate(signature.arguments) if p.shape}
    names = {name: f"Table<{dtype}>{{tensors[{number}]}}" for name, (number, dtype) in tables.items()}
    for name, (number, axis) in signature.symbols().items():
        names[name] = f"values[{number}].v_int64" if axis is None else f"tensors[{number}].shape[{axis}]"
    names["row"] = "row"
    steps = []
    for requirement in signature.row_requirements:
        holds, rows = (ast.parse(formula, mode="eval").body for formula in (requirement.holds, requirement.rows))
        used = sorted({ast.unparse(node.value) for node in ast.walk(holds) if isinstance(node, ast.Subscript)})
        on_host = " && ".join(f"tensors[{tables[name][0]}].device.device_type == kDLCPU" for name in used)
        steps += [
            f"if ({on_host}) for (long row = 0, rows = {_translate(rows, names)}; row < rows; ++row)",
            f'  if (!{_translate(holds, names)}) return plan.refuse("{requirement.message.format("%ld")}", row);',
        ]
    body = "\n  ".join([*steps, "return true;"])
    return f"static bool check_tables(const TVMFFIAny* values, const DLTensor* tensors, Plan& plan) {{\n  {body}\n}}"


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


def _translate(node: ast.expr, names: dict[str, str]) -> str:
    """A formula in C++. `names` has the C++ for each of its names."""

    def each(*operands: ast.expr) -> list[str]:
        return [_translate(operand, names) for operand in operands]

    match node:
        case ast.Name(name):
            return names[name]
        case ast.Subscript(ast.Name(name), ast.Tuple(indices)):
            return f"{names[name]}.at({', '.join(each(*indices))})"
        case ast.Constant(float(number)):
            return repr(number)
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
