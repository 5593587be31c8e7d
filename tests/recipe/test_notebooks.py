"""Each notebook runs in a real kernel, at small sizes, with every cell run twice."""

import importlib.metadata
import json
import shutil
import sys
import types
from pathlib import Path

import nbformat
import pytest
from IPython import InteractiveShell
from nbclient import NotebookClient

from tests.support.recipes import ROOT, SMALL

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# The threads that could leak: ours, a server's and TRL's loop. The last stops when its trainer is collected.
COUNT_LEAKS = """
import gc, threading, psutil
from agentenv_trl.core import shutdown
gc.collect()
for thread in threading.enumerate():
    if "GRPOTrainer" in thread.name or "serv" in thread.name.lower():
        thread.join(30)
        assert not thread.is_alive(), thread
assert not shutdown._open, shutdown._open
assert not psutil.Process().children()
assert not [each for each in gc.get_objects() if type(each).__name__ in ("AgentGRPOTrainer", "Qwen3ForCausalLM")]
"""
MAKE_BASE = f"""
import sys, agentenv_trl
assert "site-packages" in agentenv_trl.__file__
sys.path.insert(0, {str(ROOT)!r})
from tests.support.training import tiny_model, tiny_tokenizer
tiny_tokenizer().save_pretrained("base")
tiny_model(tiny_tokenizer()).save_pretrained("base")
"""


def tagged(notebook, tag):
    return next(cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))


@pytest.mark.parametrize(
    ("path", "expected"),
    list(zip(NOTEBOOKS, ["after GRPO: reward", "Safe_without_listen", "None because of connection_lost"], strict=True)),
    ids=[path.stem for path in NOTEBOOKS],
)
def test_a_notebook_runs_and_running_cells_twice_leaks_nothing(path, expected, tmp_path):
    notebook = nbformat.read(path, 4)
    settings = {**SMALL, "output_dir": str(tmp_path)}
    tagged(notebook, "parameters").source += f"\nSETTINGS = {settings!r}"
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code" for _ in range(2)]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in [*sources, COUNT_LEAKS]]
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": path.parent}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    printed = "".join(output.get("text", "") for output in outputs)
    assert expected in printed
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == SMALL["max_steps"]


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Runs the install cell in IPython, in an empty folder, and returns what it asked pip for."""
    (cell,) = {tagged(nbformat.read(path, 4), "install").source for path in NOTEBOOKS}
    python, asked = tmp_path / "python", tmp_path / "asked"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell puts its own there
    shell = InteractiveShell()

    def install(package, extra="vllm", failing=(), installed=(), installs=True):
        fails = "".join(f'case "$4" in *"{word}"*) exit 1;; esac\n' for word in failing)
        python.write_text(f'#!/bin/sh\necho "$4" >> "{asked}"\necho "Collecting it"\n{fails}')
        python.chmod(0o755)
        asked.write_text("")
        shell.push({"PACKAGE": package, "EXTRA": extra})
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(python))
            patch.setattr("shutil.which", lambda program: program)
            patch.setattr("importlib.metadata.distributions", lambda name: [name] * (name in installed))
            if not installs:
                patch.setattr("importlib.metadata.version", lambda name: importlib.metadata.distribution(f"no-{name}"))
            shell.run_cell(cell).raise_error()
        return asked.read_text().splitlines()

    return install


def test_the_install_cell_shows_progress_and_leaves_an_installed_package_alone(install, capfd):
    assert install("", installed=["agentenv-trl"]) == []
    install("git+file:///repo")
    assert "Collecting it" in capfd.readouterr().out


def test_the_install_cell_never_asks_for_a_bare_name(install):
    assert install("git+file:///repo", "serve") == ["agentenv-trl[serve] @ git+file:///repo"]
    assert install(str(ROOT), failing=["[vllm]"]) == [f"{ROOT}[vllm]", str(ROOT)]
    with pytest.raises(FileNotFoundError):
        install("agentenv-trl")
    with pytest.raises(RuntimeError, match="Set PACKAGE"):
        install("")


def test_in_a_clone_the_install_cell_installs_it_and_adds_a_missing_extra(install, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert install("") == [f"{ROOT}[vllm]"]
    assert install("", "serve", installed=["agentenv-trl"]) == [f"{ROOT}[serve]"]


def test_the_install_cell_fails_if_pip_does(install):
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        install("git+file:///repo", failing=["repo"], installs=False)


def test_on_colab_the_install_cell_offers_an_upload(install, monkeypatch):
    wheel = "agentenv_trl-0.1.0-py3-none-any.whl"
    Path(wheel).touch()  # an upload is saved in the current folder
    monkeypatch.setitem(sys.modules, "google.colab", types.ModuleType("google.colab"))
    monkeypatch.setitem(sys.modules, "google.colab.files", types.SimpleNamespace(upload=lambda: {wheel: b""}))
    assert install("") == [f"{Path(wheel).resolve()}[vllm]"]


@pytest.mark.timeout(1800)
def test_the_wordle_notebook_installs_and_trains_over_the_packages_of_colab(request, tmp_path):
    if not request.config.getoption("--colab"):
        pytest.skip("needs --colab, since it installs into this environment: make test-colab")
    assert importlib.metadata.version("torchao") == "0.10.0"
    shutil.copytree(ROOT / "agentenv_trl", tmp_path / "checkout/agentenv_trl")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "checkout")
    notebook = nbformat.read(NOTEBOOKS[0], 4)
    settings = {**SMALL, "model_name_or_path": "base", "output_dir": "run"}
    tagged(notebook, "parameters").source += f"\nPACKAGE = 'checkout'\nSETTINGS = {settings!r}"
    notebook.cells.insert(notebook.cells.index(tagged(notebook, "install")) + 1, nbformat.v4.new_code_cell(MAKE_BASE))
    NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()
    assert (tmp_path / "run/adapter_model.safetensors").exists()
