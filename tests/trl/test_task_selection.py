"""Adaptive sampling and refill. A task whose prompt says "Equal" always gives its group equal rewards."""

import collections
import json
import statistics

import pytest

from agentenv_trl import SetupError
from agentenv_trl.trl.task_selection import STATE_KEY
from tests.support.replay import dice_env
from tests.support.training import call, make_trainer, train


def script(view):
    return "Bye." if view.turn else call("earn", amount=0.7 if "Equal" in view.text else view.row % 2, note="")


def is_equal(rollout):
    return "Equal" in rollout.prompt[0]["content"]


def tasks_of(rollouts):
    return [rollout.row["task_id"] for rollout in rollouts[::2]]


def test_tasks_that_teach_nothing_are_drawn_less_often_and_still_come_back():
    with dice_env(equal=0.5) as env:
        few = {"train_dataset": env.dataset.take(12), "adaptive_sampling": True}
        run = train(env, script, steps=40, rollouts=4, trainer_kwargs=few)
        share = statistics.fmean("Equal" in row[0]["content"] for row in few["train_dataset"]["prompt"])
    assert 0 < statistics.fmean(map(is_equal, run.rollouts[60:])) < share / 2
    assert all(len(set(tasks_of(run.rollouts[at : at + 4]))) == 2 for at in range(0, 160, 4))


def test_both_are_off_by_default_and_evaluation_stays_uniform():
    with dice_env(equal=1) as env:
        assert tasks_of(train(env, script, steps=2).rollouts) == ["0", "1", "2", "3"]
        trainer = make_trainer(env, script, steps=4, trainer_kwargs={"adaptive_sampling": True, "refill": 1})
        trainer.train()
        trainer.run.rollouts.clear()
        trainer.evaluate(env.dataset)
    assert sorted(tasks_of(trainer.run.rollouts)) == sorted(env.tasks)


def test_a_resumed_run_draws_what_an_unbroken_one_does(tmp_path):
    def run(folder, resume=None):
        with dice_env(equal=0.6) as env:
            options = {"train_dataset": env.dataset.take(6), "adaptive_sampling": True, "refill": 1}
            saving = {"output_dir": str(tmp_path / folder), "save_strategy": "steps", "save_steps": 4}
            trainer = make_trainer(env, script, steps=8, trainer_kwargs=options, **saving)
            trainer.train(resume_from_checkpoint=resume)
        return tasks_of(trainer.run.rollouts)

    whole, checkpoint = run("whole"), tmp_path / "whole/checkpoint-4"
    resumed = run("resumed", str(checkpoint))
    assert 8 <= len(resumed) < len(whole)
    assert resumed == whole[-len(resumed) :]
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    assert state["stateful_callbacks"].pop(STATE_KEY)["streaks"]
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    assert run("older", str(checkpoint)) != resumed


def test_refill_replaces_equal_groups_and_logs_all_that_was_played():
    with dice_env(equal=0.5) as env:
        run = train(env, script, rollouts=16, trainer_kwargs={"refill": 3})
    [batch], played = run.batches, run.rollouts
    assert len(played) > 16
    assert max(collections.Counter(tasks_of(played)).values()) == 1
    assert batch["advantages"].view(8, 2).sign().tolist() == [[-1, 1]] * 8
    assert batch["num_items_in_batch"] == (batch["completion_mask"] * batch["tool_mask"]).sum()
    trained = [
        ids[mask.bool()].tolist() for ids, mask in zip(batch["completion_ids"], batch["completion_mask"], strict=True)
    ]
    assert sorted(trained) == sorted(rollout.ids for rollout in played if not is_equal(rollout))
    assert run.log["reward"] == pytest.approx(statistics.fmean(run.rewards))
    assert run.log["frac_reward_zero_std"] == pytest.approx(statistics.fmean(map(is_equal, played)))
    assert run.log["refill_rollouts"] == len(played) - 16


@pytest.mark.parametrize(("refill", "played"), [(0.5, 12), (2, 24)])
def test_refill_stops_at_its_budget(refill, played):
    with dice_env(equal=1) as env:
        run = train(env, script, rollouts=8, trainer_kwargs={"refill": refill})
    assert (len(run.rollouts), run.log["grad_norm"]) == (played, 0)


def test_an_outage_is_not_refilled():
    with dice_env() as env:
        assert train(env, [call("earn", amount=-1, note="")], trainer_kwargs={"refill": 2}).rewards == [None] * 4


def test_a_group_that_the_users_reward_tells_apart_is_kept():
    def alternating(completions, **columns):
        return [row % 2 for row in range(len(completions))]

    with dice_env(equal=1) as env:
        assert len(train(env, script, trainer_kwargs={"refill": 1, "reward_funcs": [alternating]}).rollouts) == 4


def test_what_cannot_work_is_refused():
    with dice_env() as env:
        with pytest.raises(SetupError, match="multiple of a batch"):
            make_trainer(env, script, trainer_kwargs={"refill": -1})
        with pytest.raises(SetupError, match='scale_rewards="group"'):
            make_trainer(env, script, trainer_kwargs={"refill": 1}, scale_rewards="batch")
        stream = {"train_dataset": env.dataset.to_iterable_dataset(), "adaptive_sampling": True}
        with pytest.raises(SetupError, match=r"datasets\.Dataset"):
            make_trainer(env, script, trainer_kwargs=stream)
