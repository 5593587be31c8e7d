import collections
import pickle

import pytest

from agentenv_trl import AgentEnv, SetupError
from tests.support.worlds import Counter, counter_tasks


def mix(weights=None):
    envs = {"big": AgentEnv.local(Counter, counter_tasks(60)), "small": AgentEnv.local(Counter, counter_tasks(3))}
    return AgentEnv.mix(envs, weights)


def test_ids_and_classes_are_prefixed():
    with mix() as env:
        assert list(env.factory) == ["big_Counter", "small_Counter"]
        assert len(env.dataset) == len(set(env.dataset["task_id"])) == 63
        assert all(row["environment"].startswith(row["task_id"].split("/")[0]) for row in env.dataset)
        assert pickle.loads(pickle.dumps(env.factory)) == env.factory
        episode = env.episode("small/to-4")
        episode.call("add", amount=4)
        assert episode.result().reward == 1
        with pytest.raises(SetupError, match="not one of big's"):
            env.factory["big_Counter"]().reset(task_id="small/to-4")
    with pytest.raises(SetupError, match="closed"):
        env.episode("big/to-4")


@pytest.mark.parametrize("weights", [{"small": 3, "big": 1}, [1, 3]])
def test_weights_are_shares_of_the_rows_and_no_task_is_lost(weights):
    with mix(weights) as env:
        assert collections.Counter(env.dataset["environment"]) == {"big_Counter": 60, "small_Counter": 180}
        assert len(set(env.dataset["task_id"])) == len(env.dataset_for("train")) == 63
        assert env.dataset[:8]["environment"].count("big_Counter") == 2


@pytest.mark.parametrize("weights", [{"big": 1}, [1, 2, 3], [0, 0], [1, -1], [1, float("nan")], [1e-9, 1]])
def test_bad_weights(weights):
    with pytest.raises(SetupError, match=r"[wW]eight"), mix(weights) as env:
        _ = env.dataset


def test_the_worlds_of_a_list_keep_their_own_names():
    questions = AgentEnv.from_dataset([{"question": "1 + 1?", "answer": "2"}], reward="exact", name="Sums")
    with AgentEnv.mix([AgentEnv.local(Counter, counter_tasks(3)), questions], weights=[1, 3]) as env:
        worlds = collections.Counter(task_id.partition("/")[0] for task_id in env.dataset["task_id"])
        assert worlds["Sums"] == 3 * worlds["Counter"] > 0
        episode = env.episode("Counter/to-4")
        episode.call("add", amount=4)
        assert episode.result().reward == 1


def test_a_list_that_cannot_be_mixed_says_what_to_pass():
    with AgentEnv.local(Counter, counter_tasks(3)) as env:
        with pytest.raises(SetupError, match="Two worlds are named 'Counter'"):
            AgentEnv.mix([env, env])
        for wrong in (env, ["wordle"], "wordle"):
            with pytest.raises(SetupError, match="takes a list of AgentEnvs"):
                AgentEnv.mix(wrong)
        with pytest.raises(SetupError, match="at least one"):
            AgentEnv.mix([])
