"""Who may import what, and what gets installed."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = [path for folder in ("", "schedules/", "tuning_logs/") for path in ROOT.glob(f"tvm_vision/{folder}**/*.py")]

# From the bottom up. A part imports only from lower layers. `import tvm_vision` stands for `public`.
LAYERS = [
    {"discovery", "lifetime", "moved", "options", "results", "tables", "tuning_logs", "writing"},
    {"language"},
    {"ops", "reference", "runtime"},
    {"schedules"},
    {"compiler"},
    {"api"},
    {"families", "onnx"},
    {"pytorch", "relax", "relay"},
    {"detect", "tuning"},
    {"public"},
    {"selfcheck"},
    {"cli"},
]
LAYER_OF = {part: number for number, layer in enumerate(LAYERS) for part in layer}

FORBIDDEN = {
    "": ["tvm.topi", "torchvision"],
    "schedules.cpu": ["tvm_vision.schedules.cuda"],
    "schedules.cuda": ["tvm_vision.schedules.cpu"],
    "reference": ["tvm", "tvm_ffi", "cv2"],
    **{part: ["tvm_vision.reference", "cv2", "torch"] for part in ("api", "compiler", "detect", "schedules")},
    "runtime": ["tvm", "numpy", "attrs", *(f"tvm_vision.{part}" for part in LAYERS[0])],
}


def package_of(path):
    return ".".join(path.relative_to(ROOT).parent.parts)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package_of(path))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def part_of(name):
    """The folder or file at the top of the package that a dotted name lies in."""
    part = f"{name}.".split(".")[1]
    return part if part in LAYER_OF else "public"


def folder_of(name):
    """The innermost package that a dotted name lies in."""
    return name if (ROOT / name.replace(".", "/")).is_dir() else folder_of(name.rpartition(".")[0])


def own_imports():
    """Pairs of a module and one of our names that it imports, inside functions too."""
    modules = {f"{package_of(path)}.{path.stem}": path for path in FILES}
    del modules["tvm_vision.__init__"]
    pairs = [(module, name) for module, path in modules.items() for name in imports_of(path)]
    return [(module, name) for module, name in pairs if name.split(".")[0] == "tvm_vision"]


def test_every_part_has_a_layer():
    assert {path.relative_to(ROOT).parts[1].removesuffix(".py") for path in FILES} == {*LAYER_OF, "__init__"}


def test_imports_go_down_the_layers():
    between_parts = [(module, name) for module, name in own_imports() if part_of(module) != part_of(name)]
    assert len(between_parts) > 100
    assert [
        (module, name) for module, name in between_parts if LAYER_OF[part_of(name)] >= LAYER_OF[part_of(module)]
    ] == []


def test_folders_form_no_circle():
    """The layers rule out circles between parts, so this looks inside each."""
    order = graphlib.TopologicalSorter()
    for module, name in own_imports():
        if part_of(module) == part_of(name) and folder_of(module) != folder_of(name):
            order.add(folder_of(module), folder_of(name))
    assert "tvm_vision.schedules.cuda.primitives" in list(order.static_order())


def test_the_manual_shows_the_layers():
    page = (ROOT / "docs" / "architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    assert [set(re.findall(r"`(\w+)", row)) for row in reversed(rows)] == LAYERS


@pytest.mark.parametrize("part", FORBIDDEN)
def test_imports(part):
    files = [path for path in FILES if package_of(path).startswith(f"tvm_vision.{part}".rstrip("."))]
    barred = tuple(f"{name}." for name in FORBIDDEN[part])
    assert files
    assert [(path.name, name) for path in files for name in imports_of(path) if f"{name}.".startswith(barred)] == []


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tvm_vision.cli", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "detect" in done.stdout
    assert not {"tvm", "tvm_ffi", "numpy", "PIL"} & set(done.stderr.split())
