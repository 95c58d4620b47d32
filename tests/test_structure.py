"""The layout that docs/architecture.md describes."""

import ast
import re
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src"
TREES = {
    ".".join(file.relative_to(SOURCE).with_suffix("").parts): ast.parse(file.read_bytes())
    for file in SOURCE.rglob("*.py")
}
LAYERS = {"schedules": 0, "rules": 1, "kernels": 2, "torch": 3, "numpy": 3, "optax": 4, "keras": 4, "lab": 5}
LAYERS |= {"huggingface": 4, "lightning": 4}
LAB_SHARES = {"devices", "errors", "output", "task"}
LAB_MAY_ALSO_IMPORT = {"reproduce": {"compare"}, "__main__": {"cli"}}


def imports_of(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names = [name if (name := f"{origin}.{alias.name}") in TREES else origin for alias in node.names]
        else:
            continue
        yield from (f"{name}.__init__" if f"{name}.__init__" in TREES else name for name in names)


IMPORTS = {module: set(imports_of(module)) for module in TREES}
OWN_IMPORTS = {module: imported & TREES.keys() for module, imported in IMPORTS.items()}


def part(module, depth=1):
    return module.split(".")[depth]


def test_there_is_no_circle():
    assert set(TopologicalSorter(OWN_IMPORTS).static_order()) == set(TREES)


def test_imports_point_down_the_layers():
    for module, imported in OWN_IMPORTS.items():
        if part(module) in LAYERS:
            assert all(LAYERS.get(part(other), 0) <= LAYERS[part(module)] for other in imported), module


def test_the_labs_commands_share_only_a_few_modules():
    for module, imported in OWN_IMPORTS.items():
        if part(module) == "lab" and part(module, 2) != "cli":
            allowed = {part(module, 2), "__init__", *LAB_SHARES, *LAB_MAY_ALSO_IMPORT.get(part(module, 2), ())}
            assert {part(other, 2) for other in imported if part(other) == "lab"} <= allowed, module


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [each for name, listed in project["optional-dependencies"].items() if name != "dev" for each in listed]
    declared = {re.match(r"\w+", requirement)[0] for requirement in project["dependencies"] + extras}
    imported = {part(name, 0) for names in IMPORTS.values() for name in names} - sys.stdlib_module_names
    chosen_as_keras_back_end = {"tensorflow"}
    assert imported - chosen_as_keras_back_end - {"nesterov"} <= declared


def test_private_names_of_torch_stand_in_one_module():
    private = re.compile(r"(torch|Tensor|Optimizer|dist)(\.\w+)*\._(?!_)\w+")
    for module in TREES.keys() - {"nesterov._torch_compat"}:
        used = [ast.unparse(node) for node in ast.walk(TREES[module]) if isinstance(node, ast.Attribute)]
        assert not [*filter(private.match, [*used, *IMPORTS[module]])], module
