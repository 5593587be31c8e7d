"""`tools=` and plain TRL classes under our trainer give what they give under TRL's."""

import threading
from types import SimpleNamespace

import pytest
from datasets import Dataset

from tests.support.training import call, train
from tests.support.worlds import probe_env

ROWS = Dataset.from_list([{"prompt": [{"role": "user", "content": "Go."}], "goal": goal} for goal in (3, 4)])


class Plain:
    def reset(self, goal, **row):
        self.goal, self.count = goal, 0
        return f" Reach {goal}."

    def add(self, amount: int) -> int:
        """Add.

        Args:
            amount: How much.
        """
        assert threading.current_thread() is threading.main_thread(), "a signal handler needs this thread"
        self.count += amount
        return self.count

    async def peek(self) -> dict:
        """Look."""
        return {"count": self.count}

    def get_reward(self):
        return float(self.count == self.goal)


def divide(by: int) -> float:
    """Divide one.

    Args:
        by: The divisor.
    """
    return 1 / by


def length(completions, **columns):
    return [float(len(completion)) for completion in completions]


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize(
    ("factory", "turns"), [(Plain, [call("add", amount=3), call("peek"), call("add")]), (None, [])]
)
def test_results_rewards_and_tokens_are_trls(factory, turns):
    env, script = SimpleNamespace(dataset=ROWS, factory=factory), [*turns, call("divide", by=0), call("divide", by=2)]
    options = {"trainer_kwargs": {"tools": [divide], "reward_funcs": length}}
    ours, theirs = (train(env, script, trainer, **options) for trainer in ("ours", "trl"))
    for name in ("prompt", "completion", "prompt_ids", "ids", "reward"):
        assert [getattr(each, name) for each in ours.rollouts] == [getattr(each, name) for each in theirs.rollouts]
    for name in ("tools/call_frequency", "tools/failure_frequency", "completions/clipped_ratio"):
        assert ours.log[name] == theirs.log[name]


@pytest.mark.usefixtures("each_path")
def test_a_subclass_of_the_factory_can_wrap_a_tool():
    with probe_env() as env:

        class Loud(env.factory):
            async def echo(self, text: str) -> str:
                """Say it back.

                Args:
                    text: What to say.
                """
                return (await super().echo(text=text)).upper()

        run = train(env, [call("echo", text="hi")], trainer_kwargs={"environment_factory": Loud})
    assert (run.rollouts[0].results, run.rewards) == (["HI"], pytest.approx([0.1] * 4))


@pytest.mark.usefixtures("each_path")
def test_the_model_sees_the_datasets_own_prompt():
    system = {"role": "system", "content": "Be brief."}
    with probe_env() as env:
        rows = env.dataset.map(lambda row: {"prompt": [system, *row["prompt"]]})
        run = train(env, [], trainer_kwargs={"train_dataset": rows})
    assert (run.rollouts[0].prompt[0], "Be brief." in run.views[0].text) == (system, True)


def test_text_that_no_tokenizer_takes_does_not_stop_training():
    def echo(text: str) -> str:
        """Say it back.

        Args:
            text: Anything.
        """
        return text

    env, options = SimpleNamespace(dataset=ROWS, factory=None), {"tools": [echo], "reward_funcs": length}
    run = train(
        env, ['<tool_call>\n{"name": "echo", "arguments": {"text": "\\ud83d"}}\n</tool_call>'], trainer_kwargs=options
    )
    assert run.rollouts[0].results == ["?"]
