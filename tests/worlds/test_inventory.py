import pytest

from agentenv_trl import AgentEnv, SetupError, Task
from tests.support.recipes import run_recipe

TASK = Task(id="t", prompt="?", config={"machines": ["ant", "bee"], "field": "port", "hops": 1})


@pytest.mark.parametrize(
    ("reply", "reward"), [("port {port}", 1), ("It is {port}.", 1), ("{rack}", 0), ("{port} or {rack}", 0), ("", 0)]
)
def test_only_the_right_number_alone_earns(reply, reward):
    with AgentEnv.local("inventory", [TASK]) as env:
        episode = env.episode("t")
        turn = episode.next_turn()
        assert turn.call("look_up", machine="ant").endswith("backup bee")
        turn.end(reply.format(**dict(part.split() for part in turn.call("look_up", machine="bee").split(", "))))
        metrics = {"found_the_record": 1, "solved_with_two_look_ups": reward}
        assert (episode.result().reward, episode.result().metrics) == (reward, metrics)


def test_the_splits_share_no_machine():
    with AgentEnv.local("inventory") as env:
        train, held_out = (
            {name for task in env.tasks.values() if task.split == split for name in task.config["machines"]}
            for split in ("train", "eval")
        )
    assert held_out and not train & held_out


def test_a_task_without_its_config_is_refused():
    with AgentEnv.local("inventory", [Task(id="t", prompt="?")]) as env, pytest.raises(SetupError, match="machines"):
        env.episode("t").result()


def test_the_recipe_runs(tmp_path):
    run_recipe("grpo_inventory", model="scratch", output_dir=tmp_path)
    assert '"eval_split": "eval"' in (tmp_path / "summary.json").read_text()
