import pytest

from agentenv_trl import AgentEnv, SetupError, Task
from tests.support.training import call, train
from tests.support.worlds import Counter, Office, counter_tasks, rule

ROLES = {"clerk": ["read", "write"], "guest": ["read"], "boss": ["read", "sell", "write"], "nobody": []}
RULES = [rule("clerk", "disable", "sell"), rule("guest", "disable", "sell", "write"), rule("nobody", "disable", "*")]


@pytest.fixture
def office():
    with AgentEnv.local(Office, [Task(id=role, prompt="Work.", role=role, access=RULES) for role in ROLES]) as env:
        yield env


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_a_mixed_batch_shows_each_rollout_exactly_its_own_tools(office, trainer):
    run = train(office, [call("sell")], trainer, rollouts=8)
    for rollout, view in zip(run.rollouts, run.views[:8], strict=True):
        role = rollout.row["task_id"]
        assert [each["name"] for each in view.tools] == ROLES[role]
        assert view.tools == [each["function"] for each in office.episode(role).tools]
        assert (rollout.results == ["ran"]) == (role == "boss")
    assert run.rewards == [0] * 8


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_a_row_sent_to_the_wrong_class_stops_training(office, trainer):
    dataset = office.dataset.map(lambda row: {"environment": "Office"})
    with pytest.raises(SetupError, match=r"'clerk'.*missing: sell"):
        train(office, [], trainer, trainer_kwargs={"train_dataset": dataset})


def test_a_mix_logs_each_world_and_the_whole():
    envs = {"easy": AgentEnv.local(Counter, counter_tasks(1)), "words": AgentEnv.local("wordle")}
    with AgentEnv.mix(envs, [1, 1]) as env:
        log = train(env, [call("add", amount=3)]).log
    assert [log[f"solve_rate{world}"] for world in ("/easy", "/words", "")] == [1, 0, 0.5]
    assert [log[f"reward{world}"] for world in ("/easy", "/words", "")] == [1, 0, 0.5]
    assert log["world/words/guesses"] == 0
