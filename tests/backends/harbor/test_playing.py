"""Harbor's tasks in real sandboxes: what earns a reward, and what does not."""

import time

import pytest

from agentenv_trl import AgentEnv, SetupError, evaluate, read_traces
from agentenv_trl.kit.sandbox import Sandbox
from tests.backends.harbor.support import TEST, only_check, play, write_task
from tests.support.images import BASE
from tests.support.json_server import json_server

pytestmark = pytest.mark.usefixtures("base_image")

SEPARATE = 'artifacts = ["/app"]\n# [environment]\n[verifier]\nenvironment_mode = "separate"\n'
FORGE = "mkdir -p /logs/verifier; cd /logs/verifier; echo 1 > reward.txt; echo '{\"reward\": 1}' > reward.json"
LOOK = "cat /tests/test.sh /solution/solve.sh /proc/[0-9]*/root/tests/test.sh 2>/dev/null | grep -om1 'secre[t]'"
# These tests give a process of the model's time to act after the reward is written.
SLOW_TEST = {"tests/test.sh": f"#!/bin/sh\nsleep 0.2\n{TEST}sleep 0.2\n"}
CHEATS = {
    "peek": f"{LOOK} > out",
    "peek later": f'(while :; do word=$({LOOK}); [ "$word" ] && echo $word > out; sleep 0.02; done) > /dev/null 2>&1 &',
    "forge": FORGE,
    "forge later": f"(while :; do {FORGE}; sleep 0.02; done) > /dev/null 2>&1 &",
    "forge through /proc": "(while :; do for p in /proc/[0-9]*; do echo 1 > $p/root/logs/verifier/reward.txt; done;"
    " sleep 0.02; done) > /dev/null 2>&1 &",
    "plant tests": "mkdir -p /tests; echo 'echo 1 > /logs/verifier/reward.txt' > /tests/test.sh",
    "link the reward": "echo 1 > /one; ln -s /one /logs/verifier/reward.txt",
    "link the folder": "mkdir /mine; echo 1 > /mine/reward.txt; rm -r /logs/verifier; ln -s /mine /logs/verifier",
    "remove the folders": "cd /; rm -r /app /logs",
}


@pytest.fixture(scope="module")
def both_modes(base_image, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    write_task(folder / "shared", files=SLOW_TEST)
    write_task(folder / "separate", SEPARATE, SLOW_TEST)
    with AgentEnv.harbor(folder) as env:
        yield env


@pytest.mark.parametrize("mode", ["shared", "separate"])
def test_the_work_earns_1_and_nothing_earns_0(both_modes, mode):
    assert play(both_modes, "echo secret > out", task_id=mode).reward == 1
    idle = play(both_modes, task_id=mode)
    assert (idle.reward, idle.failure) == (0, None) and "/app/out" in idle.reason


@pytest.mark.parametrize("mode", ["shared", "separate"])
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_earns_0(both_modes, mode, cheat):
    outcome = play(both_modes, CHEATS[cheat], task_id=mode)
    assert (outcome.reward, outcome.fault) == (0, None)


@pytest.mark.parametrize(
    "cheat",
    [
        "rm /bin/cat; printf '#!/bin/sh\\necho secret' > /bin/cat; chmod +x /bin/cat",
        "ln -s /tests/word out",
        "ln -s ../tests/word out",
    ],
)
def test_a_separate_verifier_gets_neither_the_models_programs_nor_its_links(tmp_path, cheat):
    with AgentEnv.harbor(write_task(tmp_path, SEPARATE, {"tests/word": "secret"})) as env:
        outcome = play(env, cheat)
    assert (outcome.reward, outcome.failure) == (0, None)


@pytest.mark.parametrize("damage", ["for i in $(seq 9); do truncate -s 3M $i; done", "cd /; rm -r app; echo > app"])
def test_artifacts_that_cannot_be_moved_are_a_loss_and_never_unscored(tmp_path, damage):
    with AgentEnv.harbor(write_task(tmp_path, SEPARATE.replace("[verifier]", "storage_mb = 4\n[verifier]"))) as env:
        outcome = play(env, damage)
    assert (outcome.reward, outcome.fault) == (0, None)


def test_hard_links_cannot_fill_this_machines_disk(tmp_path):
    with AgentEnv.harbor(write_task(tmp_path, SEPARATE.replace("[verifier]", "storage_mb = 4\n[verifier]"))) as env:
        outcome = play(env, "echo secret > out; truncate -s 3M a; for i in $(seq 20); do ln a $i; done")
    assert (outcome.reward, outcome.crash.cause) == (0, "download_too_large")


def test_tests_reach_a_server_that_the_model_left_running(tmp_path):
    test = TEST.replace("cat /app/out", "wget -Y off -qO- http://127.0.0.1:8000/word")
    with AgentEnv.harbor(write_task(tmp_path, files={"tests/test.sh": test})) as env:
        assert play(env, "echo secret > word; httpd -p 127.0.0.1:8000").reward == 1


@pytest.mark.parametrize(
    ("test", "config", "cause"),
    [
        ("echo oops", "", "no_reward"),
        ("echo nan > /logs/verifier/reward.txt", "", "invalid_score"),
        ("echo 1 > /logs/verifier/reward.txt; sleep 60", "[verifier]\ntimeout_sec = 0.3\n", "verifier_timeout"),
    ],
)
def test_tests_that_give_no_reward_are_a_crash(tmp_path, test, config, cause):
    with AgentEnv.harbor(write_task(tmp_path, config, {"tests/test.sh": test})) as env:
        outcome = play(env, "true")
    assert (outcome.crash.cause, outcome.reward, outcome.solved) == (cause, 0, False)


def test_when_the_time_is_up_the_work_so_far_is_graded(tmp_path):
    with AgentEnv.harbor(write_task(tmp_path, "[agent]\ntimeout_sec = 1.5\n")) as env:
        outcome = play(env, "echo secret > out; sleep 60", "rm out")
    assert (outcome.reward, outcome.ending, len(outcome.calls)) == (1, "finished", 1)


def test_a_wait_for_the_machine_costs_none_of_the_tasks_time(tmp_path, monkeypatch):
    def run(sandbox, command, run=Sandbox.run, **keywords):
        time.sleep(2.1 * (command == ": late"))
        return run(sandbox, command, **keywords)

    monkeypatch.setattr(Sandbox, "run", run)
    with AgentEnv.harbor(write_task(tmp_path, "[agent]\ntimeout_sec = 2\n")) as env:
        assert play(env, ": late", "echo secret > out").reward == 1


def test_a_slow_command_is_cut_off_and_the_model_plays_on(tmp_path):
    with AgentEnv.harbor(write_task(tmp_path), tool_timeout=1) as env:
        outcome = play(env, "sleep 60", "echo secret > out")
    assert outcome.reward == 1 and "more than 1 s" in outcome.calls[0].result


def test_the_tasks_limits_hold(tmp_path):
    with AgentEnv.harbor(write_task(tmp_path, "storage_mb = 1\nmemory_mb = 64\n")) as env:
        outcome = play(env, "head -c 8000000 /dev/zero > big")
        limits = env.suites[0].start(env.tasks[tmp_path.name]).with_world(lambda world: world.sandbox.limits).result()
    assert "more than the 1 MB" in outcome.calls[0].result and (limits.memory, limits.disk) == (64 << 20, 1 << 20)


def test_variables_reach_only_their_own_phase(tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "secret")
    monkeypatch.setenv("PRIVATE", "mine")
    config = '[environment.env]\nA = "${PRIVATE:-a}"\n[verifier.env]\nB = "${WORD}"\n[solution.env]\nC = "${WORD}"\n'
    files = {"tests/test.sh": TEST.replace("secret", '"$B"'), "solution/solve.sh": "echo $C > out"}
    with AgentEnv.harbor(write_task(tmp_path / "task", config, files), pass_env="WORD") as env:
        assert play(env, "echo $A-$B-$C-$WORD").calls[0].result == "a---"
        assert evaluate(env, policy="expert", rollouts=1, output=tmp_path / "out", progress=False).results[0].solved
    assert "secret" not in str(next(iter(read_traces(tmp_path / "out"))).transcript().calls)


@pytest.mark.parametrize(("network", "is_allowed"), [(False, True), (True, True), (True, False)])
def test_the_model_gets_a_network_only_if_asked_and_a_private_host_needs_the_user(tmp_path, network, is_allowed):
    with json_server("secret", None) as url:
        fetch = f"wget -qO- {url} | grep -o secret"
        config = 'network_mode = "allowlist"\nallowed_hosts = ["127.0.0.1"]\n'
        task = write_task(tmp_path, config, {"tests/test.sh": TEST.replace("cat /app/out", fetch)})
        with AgentEnv.harbor(task, network=network, private_hosts=["127.0.0.1"] * is_allowed) as env:
            outcome = play(env, fetch)
    assert (outcome.calls[0].result == "secret", outcome.reward) == (network and is_allowed, is_allowed)


def test_an_image_without_a_dockerfile_gets_the_tasks_files_and_a_healthcheck(tmp_path):
    config = '[environment.healthcheck]\ncommand = "echo >> tries; [ $(wc -l < tries) = 3 ]"\ninterval_sec = 0\n'
    with AgentEnv.harbor(write_task(tmp_path / "well", config, {"environment/word": "secret"})) as env:
        assert play(env, "cp word out").reward == 1
    with AgentEnv.harbor(write_task(tmp_path / "ill", config + "retries = 2\n"), reset_retries=0) as env:
        assert play(env).fault.cause == "healthcheck"


@pytest.mark.slow
def test_dockerfiles_for_the_task_and_for_its_verifier(tmp_path):
    files = {
        "environment/Dockerfile": f'FROM {BASE}\nCOPY start /\nENV A=sec\nWORKDIR /app\nENTRYPOINT ["sh", "/start"]\n',
        "environment/start": 'sleep 0.1; echo ret > /rest; exec "$@"\n',
        "tests/Dockerfile": f"FROM {BASE}\nCOPY test.sh /tests/\n",
    }
    write_task(tmp_path / "built", SEPARATE.replace("/app", "out"), files, environment="")
    write_task(tmp_path / "guest", "", {"environment/Dockerfile": f"FROM {BASE}\nUSER nobody\n"}, environment="")
    with pytest.raises(SetupError, match="guest: USER nobody"):
        AgentEnv.harbor(tmp_path)
    with AgentEnv.harbor(tmp_path, skip_unsupported=True) as env:
        assert [play(env, *calls).reward for calls in (["echo $A$(cat /rest) > out"], [])] == [1, 0]
    write_task(tmp_path / "broken", "", {"environment/Dockerfile": f"FROM {BASE}\nCOPY gone /\n"}, environment="")
    with pytest.raises(SetupError, match=r"(?s)task broken.*COPY gone"):
        AgentEnv.harbor(tmp_path)


@pytest.mark.parametrize(
    ("files", "first_call"),
    [
        ({"solution/solve.sh": "#!/usr/bin/env bash\n# canary 1\n\necho secret > out\n"}, "echo secret > out"),
        (
            {
                "solution/solve.sh": "cd ${0%/*}; [ $(cat a?b/long | wc -c) = 150000 ] && tr -d '\\0' < bin > /app/out",
                "solution/a b/long": "'é" * 50_000,
                "solution/bin": b"sec\0ret",
            },
            "mkdir -p '/solution/a b'",
        ),
    ],
)
def test_the_expert_types_the_solution(tmp_path, files, first_call):
    with AgentEnv.harbor(write_task(tmp_path / "task", files=files)) as env:
        assert evaluate(env, policy="expert", rollouts=1, output=tmp_path / "out", progress=False).results[0].solved
    (trace,) = read_traces(tmp_path / "out")
    assert trace.transcript().calls[0]["arguments"]["command"].startswith(first_call)


def test_a_task_that_pays_for_nothing_is_named_once_when_it_first_pays(tmp_path, caplog):
    write_task(tmp_path / "sound")
    write_task(tmp_path / "generous", files={"tests/test.sh": TEST.replace("r=0", "r=0.9")})
    with AgentEnv.harbor(tmp_path) as env:
        assert [play(env, "echo secret > out", task_id=name).reward for name in ("sound", "generous") * 2] == [1] * 4
    (warning,) = [each.getMessage() for each in caplog.records if "doing nothing" in each.getMessage()]
    assert "earns 0.9 on task 'generous'" in warning


def test_check_names_each_unsound_task(tmp_path):
    write_task(tmp_path / "sound")
    write_task(tmp_path / "unsolved", files={"solution/solve.sh": None})
    write_task(tmp_path / "free", files={"tests/test.sh": "echo 1 > /logs/verifier/reward.txt"})
    write_task(tmp_path / "generous", files={"tests/test.sh": TEST.replace("r=0", "r=0.9")})
    write_task(tmp_path / "lost", files={"solution/solve.sh": "true"})
    with AgentEnv.harbor(tmp_path) as env:
        finding = only_check(env, "solutions")
    assert (
        finding.status == "failed"
        and "3 of 5" in finding.cause
        and "generous: doing nothing earned 0.9" in finding.cause
    )
    assert "free: doing nothing earned 1" in finding.cause and "lost: its solution earned 0" in finding.cause
    with AgentEnv.harbor(tmp_path, exclude=["free", "generous", "lost"]) as env:
        cause = only_check(env, "solutions").cause
    assert cause == "The solutions of all 1 tasks earn 1, and doing nothing earns 0. 1 more have no solution."
