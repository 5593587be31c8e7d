"""What `core/` and `worlds/` may import. The order of the layers is checked by import-linter, in `make lint`."""

import ast
import subprocess
import sys

import pytest

from tests.support.recipes import ROOT


def imports(folder):
    for path in (ROOT / "agentenv_trl" / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_the_core_needs_only_the_standard_library_and_pydantic_and_pillow_for_images():
    packages = {name.partition(".")[0] for name in imports("core")} - set(sys.stdlib_module_names)
    assert packages == {"agentenv_trl", "pydantic", "pydantic_core", "typing_extensions", "PIL"}
    code = "import sys, agentenv_trl.core.episode; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("folder", ["core", "worlds"])
def test_the_core_stands_alone_and_worlds_use_only_the_public_api(folder):
    inner = {name.split(".")[1] for name in imports(folder) if name.startswith("agentenv_trl.")}
    assert inner <= {folder}
