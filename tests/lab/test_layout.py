import ast
from graphlib import TopologicalSorter
from pathlib import Path

import nesterov.lab

LAB = Path(nesterov.lab.__file__).parent
SHARED = {"devices", "errors", "output", "task"}
MAY_ALSO_IMPORT = {"reproduce": {"compare"}, "__main__": {"cli"}}


def lab_imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("nesterov.lab."):
            module = LAB.joinpath(*node.module.split(".")[2:])
            for alias in node.names:
                places = (module / f"{alias.name}.py", module / alias.name / "__init__.py", module / "__init__.py")
                yield next((place for place in places if place.exists()), module.with_suffix(".py"))


def part(file):
    return file.relative_to(LAB).parts[0].removesuffix(".py")


def test_imports_point_one_way():
    imports = {file: set(lab_imports(file)) for file in LAB.rglob("*.py")}
    assert set(TopologicalSorter(imports).static_order()) == set(imports)
    for file, imported in imports.items():
        assert set(map(part, imported)) <= {part(file), *SHARED, *MAY_ALSO_IMPORT.get(part(file), ())}, file
