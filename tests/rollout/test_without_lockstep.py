"""No rollout waits for another: for its turn, or, on a small server or fleet, for everyone to have a place."""

import threading

import pytest

from agentenv_trl import AgentEnv, SetupError, Task, World, evaluate, tool
from tests.backends.openenv.test_waiting import fleet, server
from tests.support.openenv_servers import TASKS
from tests.support.training import call, tiny_model, tiny_tokenizer, train
from tests.support.worlds import WAIT

TWO_STEPS = [call("step", amount=1), call("step", amount=3)]


def test_one_rollout_plays_to_its_end_while_anothers_first_call_still_runs():
    finished = threading.Event()

    class Uneven(World):
        @tool
        def work(self) -> bool:
            """Work."""
            return self.task.id == "quick" or finished.wait(WAIT)

        def score(self, reply):
            finished.set()
            return len(self.calls)

    with AgentEnv.local(Uneven, [Task(id=name, prompt="Go.") for name in ("slow", "quick")]) as env:
        run = train(env, [call("work")] * 3, path="eager")
    assert [rollout.results for rollout in run.rollouts] == [["true"] * 3] * 4


@pytest.mark.parametrize(("small", "options"), [(server, {}), (server, {"observe": True}), (fleet, {})])
def test_training_waits_for_places_with_one_notice(small, options, caplog):
    with small(**options) as pool:
        env, rows = pool.env, pool.env.dataset.select([0] * 4)
        run = train(env, TWO_STEPS, path="eager", rollouts=8, steps=2, trainer_kwargs={"train_dataset": rows})
    assert run.rewards == [0.25 if small is server else 1] * 16
    assert len([record for record in caplog.records if record.module == "waiting"]) == 1


@pytest.mark.parametrize(("small", "advice"), [(server, "max_concurrent_envs"), (fleet, "slots=")])
def test_in_lockstep_too_few_places_are_an_early_error(small, advice):
    with small() as pool, pytest.raises(SetupError, match=advice):
        rows = pool.env.dataset.select([0] * 4)
        train(pool.env, TWO_STEPS, rollouts=8, trainer_kwargs={"train_dataset": rows})


@pytest.mark.parametrize("player", ["cached", "uncached"])
def test_eval_with_its_defaults_gets_through_a_server_with_one_session(player):
    tokenizer = tiny_tokenizer()
    model = tiny_model(tokenizer)
    if player == "uncached":
        model.generate = model.generate
    with server(observe=True) as pool:
        summary = evaluate(pool.env, model, tokenizer=tokenizer, limit=2, max_completion_length=8).summary
    assert (summary.rollouts, summary.unscored) == (4 * min(2, len(TASKS)), {})
