"""Real trainers against real servers."""

import json
import os
import subprocess
import textwrap

import pytest

from agentenv_trl import AgentEnv, SetupError
from agentenv_trl.serve import serving
from tests.support.openenv_servers import TASKS, plain
from tests.support.training import call, train

WORLD = '''
from agentenv_trl import ToolError, World, tool

class Tally(World):
    def reset(self, task):
        self.count, self.target = 0, task.config["target"]

    @tool
    def add(self, amount: int) -> str:
        """Add to the counter."""
        if amount < 1:
            raise ToolError("amount must be positive")
        self.count += amount
        return f"count = {self.count}"

    @tool
    def peek(self) -> int:
        """Look at the target."""
        return self.target

    def score(self, reply):
        return (self.count == self.target) + len(self.calls) / 100 + len(reply) / 1000
'''
BUNDLE_TASKS = [
    {"id": "open", "prompt": "Count.", "config": {"target": 3}},
    {
        "id": "blind",
        "prompt": "Count blindly.",
        "turns": ["Again."],
        "config": {"target": 4},
        "access": [{"role": "*", "action": "disable", "tools": ["peek"]}],
    },
]


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_a_bundle_trains_the_same_locally_and_served(tmp_path, trainer):
    (tmp_path / "bundle.toml").write_text('world = "world.py:Tally"')
    (tmp_path / "world.py").write_text(WORLD)
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, BUNDLE_TASKS)))
    script = [call("peek"), call("add", amount=0), call("add", amount=3), call("end_turn", response="One."), "Two."]
    with AgentEnv.local(tmp_path) as local, serving(tmp_path) as url, AgentEnv(url) as served:
        assert len(served.factory) == 2
        here, there = (train(env, script, trainer).rollouts for env in (local, served))
    assert there == here
    assert [round(rollout.reward) for rollout in there] == [1, 1, 0, 0]


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_a_grpo_step_trains_against_a_plain_server(trainer):
    def script(view):
        moves = [{"amount": 3}, {"amount": 1}, {"amount": 4}, {"amount": 1, "trick": "crash"}]
        return "Done." if view.turn else call("step", **moves[view.row])

    with plain() as running, AgentEnv(running.url, TASKS) as env:
        run = train(env, script, trainer)
    assert run.rewards == [1, 0.25, 1, 0]
    assert run.rollouts[0].advantage > 0 > run.rollouts[1].advantage
    assert run.rollouts[3].advantage < 0
    assert run.log["grad_norm"] > 0


@pytest.mark.parametrize(("trainer", "observe"), [("ours", False), ("trl", True)])
def test_a_server_too_small_for_the_batch_stops_training(trainer, observe):
    with (
        plain(sessions=3) as running,
        AgentEnv(running.url, TASKS, observe=observe) as env,
        pytest.raises(SetupError, match="MAX_CONCURRENT_ENVS=6"),
    ):
        train(env, [call("step", amount=1)], trainer)


FRAMEWORK_SERVER = """
    import pathlib, socket, sys, uvicorn
    from agent_env.openenv import build_app

    app, listener = build_app(pathlib.Path(sys.argv[1])), socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
"""


@pytest.mark.skipif(
    "AGENTENV_FRAMEWORK_PYTHON" not in os.environ,
    reason="set AGENTENV_FRAMEWORK_PYTHON to a Python that has agentenv-framework and openenv",
)
def test_a_grpo_step_trains_against_agentenv_framework(tmp_path):
    (tmp_path / "say/tasks").mkdir(parents=True)
    for word in ("crane", "slate"):
        criteria = [{"type": "response_contains", "criterion": "says", "needles": [word]}]
        steps = [
            {"id": "agent", "type": "deploy_agent", "agent_name": "player", "env_ids": []},
            {"id": "ask", "type": "prompt_agent", "agent_name": "player", "prompt_id": "p", "prompt": f"Say {word}."},
            {"id": "v", "type": "agent_prompt_response_verifier", "prompt_id": "p", "verifier_id": "v"},
        ]
        steps[-1]["criteria"] = criteria
        (tmp_path / f"say/tasks/{word}.json").write_text(json.dumps(steps))
    turns = [call("end_turn", response="crane"), "No.", call("end_turn", response="crane"), "It is slate."]
    command = [os.environ["AGENTENV_FRAMEWORK_PYTHON"], "-c", textwrap.dedent(FRAMEWORK_SERVER), tmp_path / "say"]
    offline = {"HOME": str(tmp_path), "LITELLM_LOCAL_MODEL_COST_MAP": "True", "AWS_EC2_METADATA_DISABLED": "true"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path, env=os.environ | offline) as server:
        try:
            with AgentEnv(f"http://127.0.0.1:{int(server.stdout.readline())}") as env:
                run = train(env, lambda view: turns[view.row])
        finally:
            server.terminate()
    assert run.rewards == [1, 0, 0, 1]
    assert run.log["grad_norm"] > 0
