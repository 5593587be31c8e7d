"""A built wheel and a git install each work from an empty folder. Their dependencies come from this environment."""

import importlib.metadata
import os
import shutil
import subprocess
import sys

import pytest

from agentenv_trl.utils import extras
from tests.support.recipes import ROOT

PROGRAM = """
import pathlib, sys, agentenv_trl
from agentenv_trl import AgentEnv, check, report
from agentenv_trl.recipe import Run, configure

package = pathlib.Path(agentenv_trl.__file__).parent
assert package.parent == pathlib.Path(sys.argv[1]), package
assert (package / "py.typed").exists() and (package / "worlds/data/SCOWL_NOTICE.txt").exists()
assert check("sql", quick=True).ok
small = dict(warm_start_steps=0, max_steps=1, per_device_train_batch_size=8, max_completion_length=8, use_cpu=True)
with AgentEnv.local("wordle", trace_dir="traces") as env:
    run = Run(env, *configure("wordle", **small))
    run.train()
assert run.summary["steps"] == 1 and report(".").exists()
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of its own, so that the build leaves nothing in this one."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "agentenv_trl", folder / "agentenv_trl")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


@pytest.mark.parametrize("kind", ["wheel", "git"])
@pytest.mark.slow
def test_an_install_runs_a_grpo_step_from_an_empty_folder(kind, checkout, tmp_path):
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    if kind == "wheel":
        pip("wheel", checkout, "--wheel-dir", tmp_path)
    pip("install", next(tmp_path.glob("*.whl"), f"git+{checkout.as_uri()}"), "--target", site)
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", PROGRAM, site], cwd=empty, env=environment, check=True)
    assert list((site / "bin").glob("agentenv-trl*"))
    (installed,) = importlib.metadata.distributions(path=[str(site)])
    assert installed.metadata["License-Expression"] == "Apache-2.0"
    assert "Version 2.0, January 2004" in installed.read_text("licenses/LICENSE")


@pytest.mark.parametrize(("extra", "command"), [("ray", 'pip install "ray'), ("serve", 'pip install "openenv')])
def test_a_missing_extra_gives_the_command_that_installs_it(extra, command):
    with pytest.raises(ImportError, match=command):
        extras.require("not_installed", extra)


def test_extras_that_conflict_say_so():
    with pytest.raises(ImportError, match="second virtual environment"):
        extras.require("not_installed", "vllm")
