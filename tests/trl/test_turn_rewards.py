"""Rewards per turn, and what the user's reward functions can see and weigh."""

import json

import datasets
import pytest
from peft import LoraConfig

from agentenv_trl import AgentEnv, SetupError, Task, evaluate, outcomes_of, read_traces, serving, tool
from agentenv_trl.inspect.reports.transcripts import _rollout
from agentenv_trl.trl.learning.regrouping import DIVISORS
from tests.support.mine import MINE_TASKS, Mine, assert_rewards_add_up
from tests.support.replay import dice_env, train_both
from tests.support.training import call, tiny_model, tiny_tokenizer, train


def test_rewards_add_to_the_score_and_show_beside_their_calls(tmp_path):
    with AgentEnv.local(Mine, MINE_TASKS, trace_dir=tmp_path) as env:
        assert_rewards_add_up(env)
    blocks = _rollout(read_traces(tmp_path)[0])["blocks"]
    assert [text for kind, text in blocks if kind in ("reward", "reason")][:2] == ["+2", "-0.25"]


def test_a_served_world_earns_the_same():
    with serving(Mine, tasks=MINE_TASKS) as url, AgentEnv(url) as env:
        assert_rewards_add_up(env)


def test_a_tool_called_add_reward_needs_a_method_of_another_name():
    class Hiding(Mine):
        @tool
        def add_reward(self, points: int) -> str:
            """Give points."""
            return "given"

    class Loyalty(Mine):
        @tool(name="add_reward")
        def give(self, points: int) -> str:
            """Give points."""
            return "given"

    with pytest.raises(SetupError, match=r"hides World\.add_reward"):
        AgentEnv.local(Hiding, MINE_TASKS)
    with AgentEnv.local(Loyalty, MINE_TASKS) as env:
        assert env.episode("0").call("add_reward", points=3) == "given"


def test_a_folder_of_traces_without_reasons_goes_on_without_them(tmp_path):
    file = tmp_path / "traces/episodes-rank0.jsonl"
    for is_old in (True, False):
        with AgentEnv.local(Mine, MINE_TASKS, trace_dir=file.parent) as env:
            evaluate(env, policy="random", limit=1, rollouts=1, progress=False)
        if is_old:
            file.write_text(
                json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "reason"} | {"version": 1})
                + "\n"
            )
    assert len(datasets.load_dataset("json", data_files=str(file), chunksize=10, cache_dir=tmp_path)["train"]) == 2
    assert [trace.transcript().reason for trace in read_traces(file)] == ["", ""]


def digger(*plans):
    def script(view):
        plan, replies = plans[view.row % len(plans)], view.text.count("Again.")
        return call("dig", gold=plan[view.turn]) if view.turn < len(plan) else "Done" + "!" * (replies and view.row % 2)

    return script


def advantages_by_turn(run, row):
    batch = run.batches[0]
    has_loss = [0, *(batch["tool_mask"] * batch["completion_mask"])[row].tolist()]
    starts = [at for at in range(len(has_loss) - 1) if has_loss[at + 1] > has_loss[at]]
    assert not batch["advantages"][row][batch["tool_mask"][row] == 0].any()
    return batch["advantages"][row][starts].tolist()


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize("weight", [1, 2])
def test_each_turn_gets_the_advantage_of_the_reward_from_there_on(template, weight):
    """The returns are [4.5, 0.5, 0.5, 0.5] and [3.5, 3.5, 1.5, 1.5]. With Qwen3, the last turn is a second segment."""
    options = {"turn_advantages": True, "world_weight": weight}
    with AgentEnv.local(Mine, MINE_TASKS, offer_end_turn=False) as env:
        script = digger([4, 0], [0, 2])
        run = train(
            env, script, rollouts=2, path="eager", template=template, scale_rewards="none", trainer_kwargs=options
        )
    assert run.log["segments"] == 1 + (template == "qwen3")
    assert advantages_by_turn(run, 0) == [weight * each for each in (0.5, -1.5, -0.5, -0.5)]
    assert advantages_by_turn(run, 1) == [weight * each for each in (-0.5, 1.5, 0.5, 0.5)]


def test_equal_totals_that_were_earned_at_other_turns_still_teach_at_a_sane_scale():
    with AgentEnv.local(Mine, [Task(id="t", prompt="Dig.")]) as env:
        run = train(env, digger([1], [0, 1]), rollouts=2, path="eager", trainer_kwargs={"turn_advantages": True})
    assert advantages_by_turn(run, 0) == pytest.approx([0, -0.707], abs=1e-3)
    assert advantages_by_turn(run, 1) == pytest.approx([0, 0.707, 0], abs=1e-3)
    assert run.log["grad_norm"] > 0


def test_a_fault_reward_is_the_return_of_every_turn():
    class Collapsing(Mine):
        def score(self, reply):
            raise OSError("it caved in")

    with AgentEnv.local(Collapsing, MINE_TASKS, fault_reward=0, max_fault_rate=None) as env:
        run = train(env, digger([4], [0]), rollouts=2, path="eager", trainer_kwargs={"turn_advantages": True})
    assert not run.batches[0]["advantages"].any()


@pytest.mark.parametrize("loss_type", DIVISORS)
def test_with_no_reward_on_the_way_the_gradient_is_trls_own(loss_type):
    options = {
        "scale_rewards": {"grpo": "batch", "bnpo": "none"}.get(loss_type, "group"),
        "importance_sampling_level": "sequence" if loss_type in ("luspo", "sapo") else "token",
    }
    with dice_env(equal=0.3) as env:
        model = tiny_model(tiny_tokenizer())
        trainer, error = train_both(env, model, ours={"turn_advantages": True}, loss_type=loss_type, **options)
    assert trainer.run.batches[0]["advantages"].dim() == 2
    assert error < 1e-4


@pytest.mark.parametrize(("config", "ours"), [({"beta": 0.1}, {}), ({}, {"fast_learning": False})])
def test_it_accumulates_gradients_over_micro_batches_that_trl_cut(config, ours):
    """TRL trims each micro-batch to its longest completion."""
    options = {"ours": ours | {"turn_advantages": True}, "gradient_accumulation_steps": 4, "rollouts": 2}
    with dice_env(equal=0) as env:
        lora = {"peft_config": LoraConfig(target_modules=["v_proj"], init_lora_weights=False)}
        _, error = train_both(env, tiny_model(tiny_tokenizer()), trainer_kwargs=lora, **options, **config)
    assert error < 1e-4


def test_it_works_with_refill_and_needs_one_total():
    options = {"turn_advantages": True, "refill": 1}
    with AgentEnv.local(Mine, MINE_TASKS) as env:
        run = train(env, digger([1], [1], [1], [0, 3]), path="eager", trainer_kwargs=options)
        assert run.log["grad_norm"] > 0
        with pytest.raises(SetupError, match="sum_then_normalize"):
            train(env, [], multi_objective_aggregation="normalize_then_sum", trainer_kwargs={"turn_advantages": True})


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_a_reward_function_reads_each_task_its_calls_and_its_outcome(trainer):
    def insight(environments, **columns):
        return [
            100 * each.task.config["depth"] + 10 * len(each.calls) + each.reward for each in outcomes_of(environments)
        ]

    with AgentEnv.local(Mine, MINE_TASKS) as env:
        run = train(env, [call("dig", gold=1)], trainer, trainer_kwargs={"reward_funcs": [insight]})
    assert run.rewards == [13, 13, 113, 113]


def test_the_worlds_reward_has_a_weight_beside_the_users():
    options = {"reward_funcs": [lambda prompts, **_: [3] * len(prompts)], "world_weight": 0.5}
    with AgentEnv.local(Mine, MINE_TASKS) as env:
        run = train(env, [call("dig", gold=1.5)], reward_weights=[10], trainer_kwargs=options)
    assert run.log["reward"] == 31
