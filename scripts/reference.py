"""Writes the two files that are made from the public functions: the API reference, and the stub for type checkers.

Run it after changing a public signature or docstring. A docstring explains each argument under `Args:`, where
"As in `other`." stands for the words of another function.
"""

import ast
import dataclasses
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm_vision
from tvm_vision import HogParams, public
from tvm_vision.api import kinds

ROOT = Path(__file__).parents[1]
_IN_SUBMODULES = {
    "accelerate": "tvm_vision.pytorch",
    "from_onnx": "tvm_vision.relax",
    "session": "tvm_vision.onnx",
}
_NOTICE = "Written by `python scripts/reference.py`"


def _entries() -> Iterator[tuple[str, Any]]:
    """Each public function, class and method, by name."""
    for name in [*sorted(public.__all__, key=lambda name: (name[0].isupper(), name)), *_IN_SUBMODULES]:
        yield name, (value := pkgutil.resolve_name(f"{_IN_SUBMODULES.get(name, 'tvm_vision')}:{name}"))
        for member in vars(value) if inspect.isclass(value) else ():
            if (member == "__call__" or member[0] != "_") and callable(getattr(value, member)):
                yield f"{name}.{member}", getattr(value, member)


def _source(value: Any) -> Any:
    return ast.parse(inspect.getsource(value)).body[0]


def _sections(value: Any) -> dict[str, str]:
    opening, *rest = re.split(r"^(Args|Returns):\n", inspect.getdoc(value) or "", flags=re.MULTILINE)
    return {"": opening.strip(), **dict(zip(rest[::2], map(textwrap.dedent, rest[1::2]), strict=True))}


def _explained(value: Any) -> dict[str, str]:
    items = re.findall(r"^(\w[\w, ]*):(.*(?:\n .*)*)", _sections(value).get("Args", ""), re.MULTILINE)
    return {name: " ".join(text.split()) for names, text in items for name in names.split(", ")}


def _meaning(entry: str, argument: str, entries: dict[str, Any]) -> str:
    if not (text := _explained(entries[entry]).get(argument)):
        raise ValueError(f"the docstring of {entry} does not explain {argument}")
    if other := re.fullmatch(r"As in `([\w.]+)`\.", text):
        return _meaning(other[1], argument, entries)
    return text


def _arguments(name: str, entries: dict[str, Any]) -> tuple[str, list[str]]:
    """The parameters as a call shows them, and a row of the table for each."""
    parameters = [p for p in inspect.signature(entries[name]).parameters.values() if p.name != "self"]
    if unknown := set(_explained(entries[name])) - {p.name for p in parameters}:
        raise ValueError(f"the docstring of {name} explains {min(unknown)}, which is not an argument")
    rows = [_row(f"`{p.name}`", f"`{_type_name(p.annotation)}`", _meaning(name, p.name, entries)) for p in parameters]
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return str(bare).replace(repr(HogParams()), "HogParams()").replace("'", '"'), rows


def _type_name(annotation: Any) -> str:
    """Without modules, with our kinds of argument by name, and with `|` between choices."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"\b(\w+\.)+", "", text).replace("NoneType", "None").replace("'", '"')
    text = re.sub(r'Annotated\[[^"]*"(\w+)"\]', r"\1", text)
    text = re.sub(r"^Optional\[(.*)\]$", r"\1 | None", text)
    return re.sub(r"^(?:Union|Literal)\[(.*)\]$", lambda match: match[1].replace(", ", " | "), text)


def _described_names(body: list[ast.stmt]) -> Iterator[str]:
    """A row for each assignment in a module or class, with the string that follows it."""
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if not isinstance(following, ast.Expr):
                raise ValueError(f"no docstring explains the field {name}")
            yield _row(f"`{name}`", ast.literal_eval(following.value))


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _table(headings: tuple[str, ...], rows: list[str]) -> str:
    return "\n".join([_row(*headings), _row(*["---"] * len(headings)), *rows]) if rows else ""


def _section(name: str, entries: dict[str, Any]) -> list[str]:
    value, words = entries[name], _sections(entries[name])
    if hasattr(value, "_fields") or dataclasses.is_dataclass(value):
        return [f"## {name}", words[""], _table(("Field", "Meaning"), list(_described_names(_source(value).body)))]
    if inspect.isclass(value) and issubclass(value, Exception):
        return [f"## {name}", words[""]]
    parameters, rows = _arguments(name, entries)
    code, result = textwrap.fill(name + parameters, 110, subsequent_indent="    "), ""
    if name in _IN_SUBMODULES:
        code = f"from {_IN_SUBMODULES[name]} import {name}\n\n{code}"
    if "Returns" in words:
        kind = inspect.signature(value).return_annotation
        link = f"[`{kind.__name__}`](#{kind.__name__.lower()})" if hasattr(kind, "_fields") else ""
        result = f"**Returns**{link and ' '}{link}: {words['Returns'].strip()}"
    heading = name.replace("__call__", r"\_\_call\_\_")
    return [f"## {heading}", f"```\n{code}\n```", words[""], _table(("Argument", "Type", "Meaning"), rows), result]


def reference() -> str:
    entries = dict(_entries())
    blocks = [
        "# API reference",
        f"{_NOTICE} from the docstrings. Names are in `tvm_vision`, unless an\n"
        "import is shown. [These rules](operators.md#rules-for-every-function) hold for every function.",
        _table(("Type", "Meaning"), list(_described_names(ast.parse(inspect.getsource(kinds)).body))),
        *(block for name in entries for block in _section(name, entries)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def stub() -> str:
    """The package finds its names as it runs, where no type checker can follow."""
    homes = [(inspect.unwrap(getattr(public, name)).__module__, name) for name in public.__all__]
    homes.sort(key=lambda home: (home[0], re.sub(r"\d+", lambda number: number[0].zfill(4), home[1])))  # As ruff does.
    imports = [("tvm_vision.", name) for name in ("detect", "onnx", "pytorch", "reference", "relax", "relay")] + homes
    lines = [f"from {module.removeprefix(tvm_vision.__name__)} import {name} as {name}" for module, name in imports]
    return "\n".join([f"# {_NOTICE}.", "", *lines, "", "__version__: str", ""])


def files() -> dict[Path, str]:
    return {ROOT / "docs" / "reference.md": reference(), ROOT / "tvm_vision" / "__init__.pyi": stub()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
