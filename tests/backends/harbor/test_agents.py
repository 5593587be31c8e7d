"""A program plays Harbor's tasks. This one asks the policy once, and runs the reply."""

import base64
import pickle

import pytest

from agentenv_trl import AgentEnv, SetupError, evaluate
from agentenv_trl.runs.identity import describe_worlds
from tests.backends.harbor.support import TEST, write_task
from tests.backends.harbor.test_playing import CHEATS, SEPARATE, SLOW_TEST
from tests.support.chat_server import chat_server

pytestmark = pytest.mark.usefixtures("base_image")

SCRIPT = r"""
body='{"model": "'$OPENAI_MODEL'", "messages": [{"role": "user", "content": "'$(cat)'"}]}'
key="Authorization: Bearer $OPENAI_API_KEY"
wget -qO /tmp/reply --header "$key" --post-data "$body" $OPENAI_BASE_URL/chat/completions
sed 's/.*"content": *"\([^"]*\)".*/\1/' /tmp/reply | base64 -d | sh
"""
AGENT = ["sh", "-c", SCRIPT]


def played(env, command):
    with chat_server(lambda request: base64.b64encode(command.encode()).decode()) as server:
        (result,) = evaluate(env, **server.options, rollouts=1, progress=False).results
    assert server.requests[0]["messages"] == [{"role": "user", "content": "Write the word to out."}]
    return result.reward, result.crash, result.fault


@pytest.mark.parametrize("config", ["", SEPARATE], ids=["shared", "separate"])
def test_a_program_earns_by_its_work_alone(tmp_path, config):
    with AgentEnv.harbor(write_task(tmp_path, config, SLOW_TEST), AGENT) as env:
        assert played(env, "echo secret > out") == (1, None, None)
        assert played(env, "\n".join(CHEATS[name] for name in ("peek later", "forge later"))) == (0, None, None)


def test_a_task_that_pays_a_program_for_nothing_is_named(tmp_path, caplog):
    with AgentEnv.harbor(write_task(tmp_path, files={"tests/test.sh": TEST.replace("r=0", "r=0.9")}), AGENT) as env:
        assert played(env, "echo secret > out") == (1, None, None)
    assert "doing nothing earns 0.9" in caplog.text


def test_the_tasks_time_limit_is_the_programs(tmp_path):
    with AgentEnv.harbor(write_task(tmp_path, "[agent]\ntimeout_sec = 77\n"), AGENT, name="Mine") as env:
        backend = pickle.loads(pickle.dumps(env.suites[0].backend))
        assert (backend.name, backend.run_timeout(env.tasks[tmp_path.name])) == ("Mine", 77)


def test_the_program_and_the_network_are_part_of_a_runs_identity(tmp_path):
    def identity(agent, **options):
        with AgentEnv.harbor(tmp_path, agent, **options) as env:
            return str(describe_worlds(env.suites))

    write_task(tmp_path)
    assert len({identity(AGENT), identity(AGENT, network=True), identity(["sh"]), identity(None)}) == 4


def test_an_unknown_program_is_refused_before_any_image_is_built(tmp_path):
    with pytest.raises(SetupError, match="Did you mean 'codex'"):
        AgentEnv.open(f"harbor:{tmp_path}", agent="codx")
