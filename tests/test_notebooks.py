"""Each notebook runs in a real kernel, at small sizes, with every cell run twice."""

import json
import subprocess
import sys
import types
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.recipes import ROOT, SMALL

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# The threads that could leak: ours, a server's and TRL's loop. The last stops when its trainer is collected.
COUNT_LEAKS = """
import gc, threading, psutil
from agentenv_trl.rollout import shutdown
gc.collect()
for thread in threading.enumerate():
    if "GRPOTrainer" in thread.name or "serv" in thread.name.lower():
        thread.join(30)
        assert not thread.is_alive(), thread
assert not shutdown._open, shutdown._open
assert not psutil.Process().children()
assert not [each for each in gc.get_objects() if type(each).__name__ in ("AgentGRPOTrainer", "Qwen3ForCausalLM")]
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
    """Runs the install cell in an empty folder, and returns what it asked pip for."""
    (cell,) = {tagged(nbformat.read(path, 4), "install").source for path in NOTEBOOKS}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def install(package, extra="vllm", failing=()):
        asked = []

        def pip(command, **options):
            asked.append(command[-1])
            return subprocess.CompletedProcess(command, any(word in command[-1] for word in failing), "", "")

        monkeypatch.setattr(subprocess, "run", pip)
        monkeypatch.setattr("shutil.which", lambda program: "/usr/bin/nvidia-smi")
        exec(cell, {"PACKAGE": package, "EXTRA": extra})
        return asked

    return install


def test_the_install_cell_never_asks_for_a_bare_name(install):
    assert install("git+file:///repo", "serve") == ["agentenv-trl[serve] @ git+file:///repo"]
    assert install(str(ROOT), failing=["[vllm]"]) == [f"{ROOT}[vllm]", str(ROOT)]
    with pytest.raises(FileNotFoundError):
        install("agentenv-trl")
    with pytest.raises(RuntimeError, match="Set PACKAGE"):
        install("")


def test_on_colab_the_install_cell_offers_an_upload(install, monkeypatch):
    wheel = "agentenv_trl-0.1.0-py3-none-any.whl"
    monkeypatch.setitem(sys.modules, "google.colab", types.ModuleType("google.colab"))
    monkeypatch.setitem(sys.modules, "google.colab.files", types.SimpleNamespace(upload=lambda: {wheel: b""}))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert install("") == [f"{Path(wheel).resolve()}[vllm]"]
