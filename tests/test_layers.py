"""Imports point inward. docs/architecture.md has the table that this holds the code to."""

import ast
import sys

import pytest

from tests.support.recipes import ROOT

PACKAGE = ROOT / "agentenv_trl"
LAYERS = [
    {"core"},
    {"trl", "extras"},
    {"loading", "bundle", "backends"},
    {"env"},
    {"inspect", "serve", "textarena"},
    {"recipe", "cli", "__main__"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
OUTWARD = {("env.py", "agentenv_trl.inspect.traces")}
MODULES = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]


def imports(node):
    """What a module imports when it runs, inside functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        if node.level:
            assert node.level == 1, "reach other packages by their full names"
        elif node.module != "agentenv_trl":
            yield node.module
        else:
            yield from (
                f"agentenv_trl.{each.name}" if each.name in {*DEPTH, "worlds"} else "agentenv_trl"
                for each in node.names
            )
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def is_allowed(path, imported):
    relative = path.relative_to(PACKAGE)
    part, (top, _, rest) = relative.parts[0].removesuffix(".py"), imported.partition(".")
    target = rest.partition(".")[0]
    if top != "agentenv_trl":
        return part != "core" or top in {*sys.stdlib_module_names, "pydantic", "pydantic_core", "typing_extensions"}
    if part == "worlds":
        return target in ("", "worlds") or (relative.name, target) == ("__init__.py", "core")
    if target == "worlds":
        return DEPTH[part] >= DEPTH["bundle"]
    return (relative.as_posix(), imported) in OUTWARD or DEPTH.get(target, len(LAYERS)) <= DEPTH[part]


def test_imports_point_inward():
    found = [(path, name) for path in MODULES for name in imports(ast.parse(path.read_text("utf-8")))]
    assert [f"{path.relative_to(PACKAGE)} imports {name}" for path, name in found if not is_allowed(path, name)] == []


@pytest.mark.parametrize(
    ("module", "imported"),
    [("core/task.py", "agentenv_trl.env"), ("core/task.py", "torch"), ("worlds/wordle.py", "agentenv_trl.core.task")],
)
def test_the_check_catches_an_outward_import(module, imported):
    assert not is_allowed(PACKAGE / module, imported)
