"""Tasks without end."""

import gc
import itertools
import random

import datasets
import pytest

from agentenv_trl import AgentEnv, SetupError, Task, check, evaluate, expert_dataset
from agentenv_trl.recipe import Run, configure
from tests.support.training import call, make_trainer, tiny_tokenizer, train
from tests.support.worlds import Counter, counter_tasks


def by_index(index):
    return {"prompt": f"Count to {index % 3 + 1}, task {index}.", "config": {"target": index % 3 + 1}}


def generated():
    yield from map(by_index, itertools.count())


def counting(view):
    return call("add", amount=int(view.text.split("Count to ")[1][0]))


@pytest.fixture(params=["function", "generator function", "IterableDataset"])
def endless(request):
    if request.param == "IterableDataset":
        return datasets.IterableDataset.from_generator(generated)
    return by_index if request.param == "function" else generated


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_it_trains_on_tasks_that_it_does_not_hold(endless, trainer):
    with AgentEnv.local(Counter, endless) as env:
        run = train(env, counting, trainer, steps=3, shuffle_dataset=True)
        played = {rollout.row["task_id"] for rollout in run.rollouts}
        assert (len(env.tasks), len(played)) == (100, 6)
        assert played - env.tasks.keys()
    assert run.rewards == [1] * 12


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_resumed_run_goes_on_at_its_place(endless, shuffle, tmp_path):
    def played(checkpoint):
        options = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
        with AgentEnv.local(Counter, endless) as env:
            trainer = make_trainer(env, counting, steps=4, output_dir=tmp_path, shuffle_dataset=shuffle, **options)
            trainer.train(checkpoint)
        return [rollout.row["task_id"] for rollout in trainer.run.rollouts]

    whole = played(None)
    assert played(str(tmp_path / "checkpoint-2")) == whole[16:]
    assert len(set(whole)) == 16


def test_no_task_is_kept():
    def live_tasks():
        gc.collect()
        return sum(type(each) is Task for each in gc.get_objects())

    with AgentEnv.local(Counter, by_index) as env:
        rows, rollout, before = iter(env.dataset), env.factory(), live_tasks()
        for row in itertools.islice(rows, 500):
            rollout.reset(**row)
            rollout.get_reward()
        assert live_tasks() - before < 5


def test_a_prompt_keeps_its_own_answer_even_if_the_function_does_not_repeat():
    def unseeded(index):
        number = random.randrange(10**9)
        return {"question": f"Say {number}", "answer": number}

    with AgentEnv.from_dataset(unseeded, reward="numeric") as env:
        assert train(env, lambda view: view.text.split("Say ")[1].split("<")[0]).rewards == [1] * 4


def test_a_stream_that_ends_starts_again_and_never_trains_on_held_out_rows():
    rows = [{"question": f"{n}?", "answer": n, "split": "test" if n == 1 else "train"} for n in range(3)]
    with AgentEnv.from_dataset(datasets.Dataset.from_list(rows).to_iterable_dataset(), reward="exact") as env:
        assert [row["prompt"][0]["content"] for row in env.dataset.take(5)] == ["0?", "2?", "0?", "2?", "0?"]


def test_a_bad_row_or_a_late_held_out_one_is_left_out_with_a_warning(caplog):
    def row(index):
        return {"question": f"{index}?", "answer": None if index == 101 or index > 200 else 1, "split": "train"} | (
            {"split": "test"} if index == 102 else {}
        )

    with AgentEnv.from_dataset(row, reward="exact") as env:
        assert [each["task_id"] for each in env.dataset.skip(100).take(2)] == ["stream-100", "stream-103"]
        assert "index 101" in caplog.text
        assert "neither trained on nor evaluated" in caplog.text
        with pytest.raises(SetupError, match="index 300"):
            list(env.dataset.take(300))


def test_an_iterable_dataset_is_streamed_for_training_and_anything_else_is_loaded_whole():
    rows = [{"id": n, **by_index(n)} for n in range(150)]
    iterable = datasets.Dataset.from_list(rows).to_iterable_dataset()
    with AgentEnv.local(Counter, iterable) as env:
        assert env.is_endless
    with AgentEnv.local(Counter, {"eval": iterable}) as env:
        assert len(env.dataset_for("eval")) == 150
    for tasks in (list(iterable), iter(rows)):
        with AgentEnv.local(Counter, tasks) as env:
            assert len(env.dataset) == 150


def test_a_mix_keeps_its_weights():
    worlds = {"endless": AgentEnv.local(Counter, by_index), "fixed": AgentEnv.local(Counter, counter_tasks())}
    with AgentEnv.mix(worlds, [3, 1]) as env:
        assert sum(row["task_id"].startswith("fixed/") for row in env.dataset.take(400)) == 100
        assert None not in train(env, [call("add", amount=1)], rollouts=8).rewards


def test_check_eval_the_warm_start_and_a_run(tmp_path):
    held_out = [Task(id=f"far-{n}", prompt=f"Count to {n}.", config={"target": n}) for n in range(4, 8)]
    sizes = {"warm_start_steps": 2, "max_steps": 2, "eval_games": 4, "base_games": 0, "max_completion_length": 16}
    options, config = configure("endless", model_name_or_path="scratch", output_dir=str(tmp_path), **sizes)

    class Taught(Counter):
        def expert(self, rng):
            yield "add", {"amount": self.target}

    with AgentEnv.local(Taught, {"train": by_index, "eval": held_out}) as env:
        assert check(env).ok
        assert evaluate(env, policy="expert", progress=False).summary.tasks == 4
        assert len(expert_dataset(env, tiny_tokenizer(), 120)) == 120
        with Run(env, options, config) as run:
            run.all_steps()
    assert (run.summary["steps"], run.summary["eval_split"]) == (2, "eval")


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (generated(), "pass the generator's function without calling it"),
        ({"train": by_index, "eval": by_index}, "only for `train`"),
        (lambda index: [by_index(0)][index], "none at the index 1"),
        (lambda index: index, "index 0: A task has named fields"),
    ],
)
def test_what_cannot_be_streamed_is_refused(tasks, message):
    with pytest.raises(SetupError, match=message):
        AgentEnv.local(Counter, tasks)
