"""Servers that others wrote go through `check`, `eval` and two training steps. `make test` installs them."""

import shutil
import sqlite3
import subprocess
from pathlib import Path

import pytest

from agentenv_trl import AgentEnv, Task, check, evaluate
from tests.support.training import call, train

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[3] / ".venv-mcp-servers"
NAMES = ["ada", "bo", "cy", "di"]


def command(name):
    if not (found := shutil.which(name, path=f"{FOLDER}/bin:{FOLDER}/node_modules/.bin")):
        pytest.skip(f"{name} is not installed. Run `make .venv-mcp-servers/installed`.")
    return found


def git(baseline):
    for arguments in ("init -q -b main", "commit -q --allow-empty -m First"):
        subprocess.run(
            ["git", "-c", "user.name=A", "-c", "user.email=a@b", *arguments.split()], cwd=baseline, check=True
        )
    return (
        {"command": command("mcp-server-git"), "args": ["--repository", "${workspace}"]},
        lambda name: ("git_create_branch", {"repo_path": "/workspace", "branch_name": name}),
        lambda world: world.call("git_branch", repo_path=".", branch_type="local").replace("* main", "").split(),
        ("git_checkout", {"repo_path": "/workspace", "branch_name": "none"}),
    )


def sqlite(baseline):
    sqlite3.connect(baseline / "shop.db").execute("CREATE TABLE people (name TEXT)").connection.close()
    return (
        {"command": command("mcp-server-sqlite"), "args": ["--db-path", "shop.db"]},
        lambda name: ("write_query", {"query": f"INSERT INTO people VALUES ('{name}')"}),
        lambda world: world.call("read_query", query="SELECT name FROM people").split("'")[3::4],
        ("write_query", {"query": "DROP TABLE people"}),
    )


def filesystem(baseline):
    return (
        # This tool shows the time, of which `check` rightly warns whenever a second passes between two games.
        {"command": command("mcp-server-filesystem"), "args": ["${workspace}"], "excludeTools": ["get_file_info"]},
        lambda name: ("write_file", {"path": f"/workspace/{name}", "content": "Hello."}),
        lambda world: [path.name for path in world.workspace.iterdir()],
        ("read_text_file", {"path": "/workspace/none"}),
    )


@pytest.mark.parametrize("kind", [git, sqlite, filesystem])
def test_a_real_server_is_checked_evaluated_and_trained_on(kind, tmp_path):
    server, adding, found, blunder = kind(tmp_path)

    def expert(world, rng):
        yield adding(world.task.id)

    def model(view):
        name, arguments = blunder if view.row % 2 else adding(view.text.split("Add ")[-1].split(".")[0])
        return "Done." if view.results else call(name, **arguments)

    tasks = [Task(id=name, prompt=f"Add {name}.") for name in NAMES]
    options = {"score": lambda world, reply: float(found(world) == [world.task.id]), "expert": expert}
    with AgentEnv.mcp({kind.__name__: server}, tasks, baseline=tmp_path, **options) as env:
        # A full check starts some hundred servers, one after another.
        findings = check(env, skip=["arguments", "baselines", "teardown", "signal", "isolation"])
        assert (findings.ok, findings["determinism"].status, findings["expert"].status) == (True, "passed", "passed")
        assert evaluate(env, policy="expert", rollouts=1, progress=False).summary.solve_rate.value == 1
        run = train(env, model, steps=2, path="eager")
    assert run.rewards == [1, 0] * 4
    assert run.log["grad_norm"] > 0
