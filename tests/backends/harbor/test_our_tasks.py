"""The tasks that recipes/harbor_tasks.py writes, and the recipe that trains on them."""

import collections
import json

import pytest

from agentenv_trl import AgentEnv, read_traces
from tests.backends.harbor.support import only_check, play, write_our_tasks
from tests.support.images import BASE
from tests.support.recipes import run_recipe

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("base_image")]


@pytest.fixture(scope="module")
def env(base_image, tmp_path_factory):
    with AgentEnv.harbor(write_our_tasks(tmp_path_factory.mktemp("tasks"), variants=4)) as env:
        yield env


def test_each_solution_earns_1_and_nothing_earns_0(env):
    assert collections.Counter(task.split for task in env.tasks.values()) == {"train": 30, "eval": 10}
    assert len({task.prompt for task in env.tasks.values()}) == 40
    assert only_check(env, "solutions").cause == "The solutions of all 40 tasks earn 1, and doing nothing earns 0."


@pytest.mark.parametrize(
    ("family", "shortcut"),
    [
        ("unlock", "rm *.lock"),
        ("restore", "cp backup/* ."),
        ("rename", "for f in *.yml; do cp $f ${f%.yml}.yaml; done"),
        ("count", "seq 20 > count.out"),
        ("count", "ln -s ../tests/expected/count.out count.out"),
        ("permission", "chmod +x *"),
    ],
)
def test_a_shortcut_that_ignores_the_instruction_earns_0(env, family, shortcut):
    outcome = play(env, shortcut, task_id=next(name for name in env.tasks if name.startswith(f"eval/{family}-")))
    assert (outcome.reward, outcome.failure) == (0, None)


def test_the_recipe_trains_and_evaluates_on_held_out_tasks(tmp_path):
    run_recipe("grpo_harbor", output_dir=tmp_path, base_image=BASE, variants=4, warm_start_steps=10)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["steps"], summary["after"]["unscored_rate"], summary["warm_start"]["games"]) == (2, 0, 30)
    played = {(trace.phase, trace.task_id.partition("/")[0]) for trace in read_traces(tmp_path)}
    assert played == {("train", "train"), ("eval", "eval")}
