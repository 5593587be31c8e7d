import pytest

from agentenv_trl import AgentEnv, SetupError, Task
from agentenv_trl.backends.openenv.extension import KEY
from tests.support.openenv_servers import Counting, plain, play


def with_tasks(**splits):
    """A server that has only `num_tasks` and `get_task` of the Task API."""

    class Listed(Counting):
        def list_splits(self):
            return list(splits)

        def num_tasks(self, split):
            return len(splits[split])

        def get_task(self, split, index):
            return splits[split][index]

        def reset(self, split=None, index=None, **kwargs):
            return super().reset(target=f"{split} {index}")

    return plain(Listed)


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        (
            {"all": [{"id": "a"}, {"id": "b"}], "hard": [{"id": "b"}]},
            {"all/a": "all", "all/b": "all", "hard/b": "hard"},
        ),
        ({"test": [{"answer": 1}, 7]}, {"test/0": "test", "test/1": "test"}),
    ],
)
def test_tasks_get_ids_of_their_own_and_no_held_out_split_is_trained_on(splits, expected):
    with with_tasks(**splits) as running, AgentEnv(running.url) as env:
        assert {task.id: task.split for task in env.tasks.values()} == expected
        split, rows = list(splits.items())[-1]
        assert play(env, list(expected)[-1]).observation.startswith(f"target {split} {len(rows) - 1},")
        with pytest.raises(SetupError, match="no task in the split 'train'"):
            env._catalog.rows(None)


def with_preview(count, page=None, gives_one=True):
    """Its `list_tasks` is a sample of 100. `page` is the most that a range gives, if it has ranges."""

    def rows(numbers):
        return [{"id": f"q{number}", "prompt": f"Question {number}?"} for number in numbers]

    class Previewed(Counting):
        def list_splits(self):
            return ["train"]

        def num_tasks(self, split):
            return count

        def list_tasks(self, split):
            return rows(reversed(range(100)))

        def get_task_range(self, split, start=None, stop=None):
            if page is None:
                raise NotImplementedError
            return rows(range(count)[start:stop][:page])

        def get_task(self, split, index):
            if not gives_one:
                raise NotImplementedError
            return rows([index])[0]

        def reset(self, split=None, index=None, **kwargs):
            return super().reset(target=f"{split} {index}")

    return plain(Previewed)


@pytest.mark.parametrize(("count", "page"), [(7595, 10_000), (7595, 1000), (120, None)])
def test_a_list_that_is_only_a_preview_is_completed(count, page):
    with with_preview(count, page) as running, AgentEnv(running.url, observe=True) as env:
        assert [task.prompt for task in env.tasks.values()] == [f"Question {number}?" for number in range(count)]
        assert f"target train {count - 1}," in play(env, f"q{count - 1}").observation


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ((10**9, 1000), "the limit is 1,000,000"),
        ((9000, 1000), "more than the limit"),
        ((120, None, False), "only some"),
    ],
)
def test_a_split_that_cannot_be_read_whole_needs_tasks_of_your_own(server, message, monkeypatch):
    monkeypatch.setattr("agentenv_trl.backends.openenv.discovery.MAX_BODY_BYTES", 100_000)
    with with_preview(*server) as running:
        with pytest.raises(SetupError, match=message):
            AgentEnv(running.url)
        with AgentEnv(running.url, [Task(id="a", prompt="", config={"split": "train", "index": 110})]) as env:
            assert play(env, "a").observation.startswith("target train 110,")


def test_a_prompt_that_cannot_be_used_matters_only_without_tasks_of_your_own():
    with with_tasks(train=[{"id": "a", "prompt": {"image": "..."}}]) as running:
        with pytest.raises(SetupError, match="task 'a' cannot be used"):
            AgentEnv(running.url)
        with AgentEnv(running.url, [Task(id="a", prompt="")]) as env:
            assert play(env, "a").observation.startswith("target train 0,")


def test_another_version_of_this_package_is_refused():
    with with_tasks(train=[{"id": "a", KEY: {"version": 0}}]) as running, pytest.raises(SetupError, match="version"):
        AgentEnv(running.url)
