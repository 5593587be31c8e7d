"""A run that cannot learn says so, early and once. One that can says nothing."""

import pytest

from agentenv_trl import AgentEnv, Task, check, expert_dataset
from tests.support.training import call, tiny_model, tiny_tokenizer, train
from tests.support.worlds import Counter, counter_tasks

NOTHING = "taught the model nothing"
WIN, LOSE, IDLE = [call("add", amount=3)], [call("add", amount=99)], ["No."]
TASKS = [Task(id=n, prompt="Count to 3.", config={"target": 3}) for n in range(16)]


def by_row(*scripts):
    return lambda view: scripts[view.row % len(scripts)][0]


class Constant(Counter):
    def score(self, reply):
        return 0.5


class ChargesForTrying(Counter):
    def score(self, reply):
        return 1 if self.count == self.target else -0.1 * bool(self.calls)


class NeverWins(Counter):
    def expert(self, rng):
        yield "add", {"amount": 99}


class Wins(Counter):
    def expert(self, rng):
        yield "add", {"amount": self.target}


def test_a_constant_reward_is_named_at_the_first_step_and_only_once(caplog):
    with AgentEnv.local(Constant, TASKS) as env:
        train(env, by_row(WIN, LOSE), rollouts=32, steps=2)
    assert caplog.text.count(NOTHING) == 1
    assert "The last 16 groups" in caplog.text
    assert "Every rollout earned 0.5." in caplog.text


@pytest.mark.parametrize(
    ("script", "options", "cause"),
    [
        (by_row(WIN), {}, "Every rollout solved its task"),
        (by_row(LOSE), {}, "Every rollout earned 0."),
        (by_row(WIN, LOSE), {"reward_weights": [-1.0], "reward_funcs": [1, 0, 1, 0]}, "Every rollout earned 0."),
        (
            by_row(["a " * 200], ["b " * 200]),
            {"mask_truncated_completions": True, "max_completion_length": 20, "reward_funcs": [0, 1, 0, 1]},
            "`mask_truncated_completions`",
        ),
    ],
)
def test_a_short_run_that_never_had_a_gradient_says_why_at_its_end(script, options, cause, caplog):
    config = {name: value for name, value in options.items() if name != "reward_funcs"}
    extra = {"reward_funcs": lambda **_: options["reward_funcs"]} if "reward_funcs" in options else {}
    with AgentEnv.local(Counter, TASKS) as env:
        train(env, script, trainer_kwargs=extra, **config)
    assert caplog.text.count(NOTHING) == 1
    assert cause in caplog.text


def test_a_run_with_a_signal_gets_no_warning_even_if_the_signal_is_the_users_own(caplog):
    with AgentEnv.local(ChargesForTrying, TASKS) as env:
        train(env, by_row(WIN, IDLE, LOSE, IDLE), rollouts=32, path="eager")
    with AgentEnv.local(Constant, TASKS) as env:
        train(env, by_row(WIN), rollouts=32, path="eager", trainer_kwargs={"reward_funcs": lambda **_: [0, 1] * 16})
    assert [record for record in caplog.records if record.name == "agentenv_trl"] == []


def test_a_run_that_pays_for_doing_nothing_says_so_once(caplog):
    with AgentEnv.local(ChargesForTrying, TASKS) as env:
        train(env, by_row(LOSE, IDLE), rollouts=16, steps=2)
    assert caplog.text.count("Doing nothing beat every try in 8 groups") == 1
    assert caplog.text.count("Doing nothing") == 1


def test_a_prompt_past_the_context_is_named_once(caplog):
    model = tiny_model(tiny_tokenizer())
    model.config.max_position_embeddings = 50
    with AgentEnv.local(Counter, TASKS) as env:
        train(env, by_row(WIN, LOSE), model=model, steps=2)
    assert caplog.text.count("the model's context is 50") == 1


def test_check_finds_a_prompt_past_the_context_in_a_world_with_no_expert(tmp_path):
    tokenizer = tiny_tokenizer()
    config = tiny_model(tokenizer).config
    config.max_position_embeddings = 2000
    config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    long = Task(id="long", prompt="Count. " * 2000, config={"target": 3})
    with AgentEnv.local(Counter, [*counter_tasks(200), long]) as env:
        found = check(env, tmp_path)["budget"]
    assert (found.status, "context is 2,000" in found.cause) == ("failed", True)


def test_a_warm_start_names_each_expert_that_never_wins(caplog):
    worlds = {"good": AgentEnv.local(Wins, TASKS), "bad": AgentEnv.local(NeverWins, TASKS)}
    with AgentEnv.mix(worlds) as env:
        assert len(expert_dataset(env, tiny_tokenizer())) == 32
    assert caplog.text.count("solved none") == 1
    assert "bad: the expert solved none of its 16 games" in caplog.text


@pytest.mark.parametrize("quick", [True, False])
def test_check_warns_of_a_constant_reward_where_no_expert_can_tell(quick):
    with AgentEnv.local(Constant, TASKS) as env:
        found = check(env, quick=quick)
    assert (found.ok, found["signal"].status) == (True, "warning")
    assert "The reward never changed. Doing nothing earns 0.5" in found["signal"].cause
