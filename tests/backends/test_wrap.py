"""`AgentEnv.wrap`, beside the same classes under plain TRL."""

import abc
import asyncio
import copy
import dataclasses
import functools
import gc
import math
import pickle
import sqlite3
import threading
import typing
from types import SimpleNamespace

import pytest
from datasets import Dataset

from agentenv_trl import (
    AgentEnv,
    SetupError,
    Task,
    TooManyFaultsError,
    World,
    check,
    evaluate,
    read_traces,
    skip_faults,
    tool,
)
from tests.support.training import call, train

WAIT = 30
TRAINERS = ["trl", "ours"]


def rows(*targets, **columns):
    return [{"prompt": [{"role": "user", "content": f"Reach {n}."}], "target": n, **columns} for n in targets]


class Unscored:
    def reset(self, target, **row):
        self.row, self.target, self.count, self._steps = row, target, 0, []
        return " You are at 0."

    def add(self, amount: int, note: str = "") -> dict:
        """Add to the counter.

        Args:
            amount: How much.
            note: Why. (choices: ["", "luck"])

        Returns:
            The new count.
        """
        if amount < 0:
            raise ValueError("it's negative")
        if self.target == 13:
            raise ConnectionError("the server is gone")
        self.count += amount
        self._steps.append(amount)
        return {"count": self.count}

    async def peek(self):
        """Look at the counter."""
        await asyncio.sleep(0)
        return self.count, None

    @staticmethod
    def end_turn(text: str) -> None:
        """A tool of the game's own.

        Args:
            text: Anything.
        """

    @property
    def distance(self):
        return abs(self.target - self.count)

    def _total(self, scale):
        return scale * sum(self._steps)


class Counter(Unscored):
    def get_reward(self):
        return self.count / self.target


class AsyncReward(Unscored):
    async def get_reward(self):
        return 0 if self.target == 4 else self.count / self.target


class Database:
    """Its connection works on one thread alone, and is gone after `close`."""

    built = []

    def __init__(self):
        self.db, self.closes = sqlite3.connect(":memory:"), 0
        self.db.execute("create table t (n)")
        self.built.append(self)

    def reset(self, **row) -> None:
        self.db.execute("delete from t")

    def insert(self, n: int) -> str:
        """Insert a number.

        Args:
            n: The number.
        """
        self.db.execute("insert into t values (?)", (n,))
        return "ok"

    @property
    def total(self):
        return self.db.execute("select sum(n) from t").fetchone()[0]

    def close(self):
        self.db.close()
        self.closes += 1


@pytest.fixture(autouse=True)
def _forget_databases():
    Database.built.clear()


def started(env, index=0):
    rollout = env.factory()
    rollout.reset(**env.dataset[index])
    return rollout


@pytest.mark.parametrize("cls", [Counter, AsyncReward])
def test_the_model_and_the_rewards_cannot_tell_a_wrapped_class_from_a_plain_one(cls):
    data = Dataset.from_list(rows(2, 4, task_id=7, environment="lab"))
    script = [
        call("add", amount=2),
        call("add", amount=-1),
        call("add", wrong=1),
        call("end_turn", text="hi"),
        call("peek"),
    ]

    def run(env, trainer):
        seen = []

        def closeness(environments, task_id, environment, target, **_):
            seen.append((task_id, environment, target, [each.row for each in environments]))
            assert all(isinstance(each, cls) for each in environments)
            return [each._total(10) + len(each._steps) - each.distance for each in environments]

        done = train(env, script, trainer, trainer_kwargs={"reward_funcs": closeness})
        played = [(rollout.prompt_ids, rollout.ids, rollout.results, rollout.reward) for rollout in done.rollouts]
        return played, seen, done.trainer.reward_func_names

    plain = run(SimpleNamespace(dataset=data, factory=cls), "trl")
    assert plain[0][0][2][:2] == ["{'count': 2}", """{'error': "it's negative"}"""]
    assert [each[3] for each in plain[0]] == [22, 22, *[19.5 if cls is Counter else 19] * 2]
    for trainer in TRAINERS:
        with AgentEnv.wrap(cls, data) as env:
            assert run(env, trainer) == plain
            assert env.counts["unscored"] == 0


class Flaky(Unscored):
    def reset(self, target, **row):
        if target == 99:
            raise OSError("no capacity")
        super().reset(target, **row)
        self.word = "crane"


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_faulted_rollout_neither_crashes_a_reward_function_nor_gets_a_reward(trainer, is_async):
    def picky(environments, completions, log_extra, **_):
        log_extra("word", [each.word for each in environments])
        return [float(each.word in "a crane") + each._steps[-1] for each in environments]

    async def picky_async(**columns):
        return picky(**columns)

    function = picky_async if is_async else picky
    with AgentEnv.wrap(Flaky, rows(2, 13, 99), faults=ConnectionError, reset_retries=0) as env:
        given = {"reward_funcs": skip_faults(function) if trainer == "trl" else function}
        run = train(env, [call("add", amount=2)], trainer, rollouts=6, trainer_kwargs=given)
        assert run.rewards == [3, 3, None, None, None, None]
        assert run.rollouts[2].results == ["The episode is over."]
        assert run.trainer.reward_func_names == [function.__name__]
        assert (env.counts["unscored/tool_error"], env.counts["unscored/reset_error"]) == (2, 2)


def test_without_skip_faults_the_numbers_of_a_faulted_rollout_are_nan():
    def plain(environments, **_):
        return [each.count / each.target + each.distance + float(each._total(1) == 2) for each in environments]

    with AgentEnv.wrap(Flaky, rows(2, 13, 99), faults=[ConnectionError], reset_retries=0) as env:
        run = train(env, [call("add", amount=2)], "trl", rollouts=6, trainer_kwargs={"reward_funcs": plain})
    assert run.rewards == [2, 2, None, None, None, None]


def test_skip_faults_serves_any_world_and_fault_reward_needs_no_get_reward():
    class Broken(World):
        needs_reply = True

        def score(self, reply):
            return 1 / self.task.config["n"]

    def bonus(completions, **_):
        return [0.5] * len(completions)

    given = {"reward_funcs": skip_faults(bonus)}
    with AgentEnv.local(
        Broken, [Task(id=n, prompt="Hi", config={"n": n}) for n in (1, 0)], faults=ZeroDivisionError
    ) as env:
        assert train(env, [], "trl", trainer_kwargs=given).rewards == [1.5, 1.5, None, None]
    with AgentEnv.wrap(Flaky, rows(2, 99), fault_reward=-1, reset_retries=0) as env:
        assert train(env, [], "trl", trainer_kwargs=given).rewards == [0.5, 0.5, -1, -1]


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(("reuse", "instances"), [(None, 8), (True, 4)])
def test_close_runs_once_and_only_after_reward_functions_have_read_the_instance(trainer, reuse, instances):
    def total(environments, **_):
        return [each.total for each in environments]

    with AgentEnv.wrap(Database, rows(1, 2, 3, 4), reuse=reuse) as env:
        run = train(env, [call("insert", n=5)], trainer, steps=2, trainer_kwargs={"reward_funcs": total})
        assert run.rewards == [5] * 8
        assert [each["name"] for each in run.views[0].tools] == ["insert"]
    assert [each.closes for each in Database.built] == [1] * instances


@pytest.mark.parametrize(("trainer", "annotation"), [("ours", str), ("trl", None)])
def test_resets_and_blocking_tools_of_a_batch_overlap(trainer, annotation):
    everyone = threading.Barrier(4, timeout=WAIT)

    class Meeting(Counter):
        def reset(self, **row) -> annotation:
            everyone.wait()
            view = super().reset(**row)
            return view if annotation else None

        def meet(self) -> str:
            """Wait for the others."""
            everyone.wait()
            return "met"

    with AgentEnv.wrap(Meeting, rows(1, 2), reset_retries=0) as env:
        assert [rollout.results for rollout in train(env, [call("meet")], trainer).rollouts] == [["met"]] * 4


def test_a_mix_gives_reset_and_reward_functions_the_users_own_columns():
    class Other(World):
        @tool
        def wait(self) -> str:
            """Wait."""

        def score(self, reply):
            return 0.0

    seen = []

    def note(environments, task_id, environment, **_):
        mine = [index for index, each in enumerate(environments) if isinstance(each, Counter)]
        seen.extend((task_id[index], environment[index], environments[index].row) for index in mine)
        return [0.0] * len(environments)

    data = rows(2, task_id=7, environment="lab")
    envs = {"plain": AgentEnv.wrap(Counter, data), "other": AgentEnv.local(Other, [Task(id="a", prompt="Hi")])}
    with AgentEnv.mix(envs) as env:
        assert train(env, [call("add", amount=2)], trainer_kwargs={"reward_funcs": note}).rewards == [1, 1, 0, 0]
    assert seen == [(7, "lab", {"prompt": data[0]["prompt"], "task_id": 7, "environment": "lab"})] * 2


def test_an_instance_is_built_once_and_replaced_only_after_a_fault():
    built = []

    def costly():
        built.append(Counter())
        return built[-1]

    with AgentEnv.wrap(costly, rows(2, 13), faults=ConnectionError, max_fault_rate=None) as env:
        rollout, sizes = env.factory(), []
        for index in (0, 0, 1, 0):
            rollout.reset(**env.dataset[index])
            asyncio.run(rollout.add(amount=-1))
            asyncio.run(rollout.add(amount=1))
            sizes.append((rollout.get_reward(), len(built)))
    assert sizes == [(0.5, 1), (0.5, 1), (None, 1), (0.5, 2)]


def test_a_hung_tool_misses_its_deadline_and_its_instance_is_closed_not_reused():
    release, closed = threading.Event(), threading.Event()

    class Hanging(Counter):
        def hang(self) -> str:
            """Never answer."""
            release.wait(WAIT)

        def close(self):
            closed.set()

    with AgentEnv.wrap(Hanging, rows(2), tool_timeout=0.05, reuse=True) as env:
        episode = env.episode("0")
        episode.call("hang")
        assert episode.result(teardown=False).crash.cause == "DeadlineError"
        release.set()
        assert closed.wait(WAIT)


def test_a_failing_close_is_counted_and_the_reward_stands():
    class Leaky(Counter):
        async def close(self):
            raise OSError("still busy")

    with AgentEnv.wrap(Leaky, rows(2)) as env:
        rollout = started(env)
        assert rollout.get_reward() == 0
        rollout.reset(**env.dataset[0])
    assert env.counts["failed_teardowns"] == 1


def test_arguments_that_a_tool_does_not_take_are_never_a_fault():
    with AgentEnv.wrap(Counter, rows(2), faults=Exception) as env:
        episode = env.episode("0")
        assert "unexpected keyword argument 'world'" in episode.call("add", world=1)
        assert "multiple values" in episode.call("add", self=1, amount=1)
        assert episode.result().reward == 0


def test_a_class_without_get_reward_still_stops_a_run_in_which_all_fails():
    with AgentEnv.wrap(Flaky, rows(99), reset_retries=0) as env:
        rollouts = [started(env), started(env)]
        with pytest.raises(TooManyFaultsError, match="no capacity"):
            for rollout in rollouts:
                rollout.reset(**env.dataset[0])


def test_rows_reach_reset_as_the_user_wrote_or_mapped_them():
    with AgentEnv.wrap(Counter, [{"target": 1}]) as env:
        assert env.dataset[0]["prompt"] == [{"role": "user", "content": ""}]
        assert started(env).row == {}
    with AgentEnv.wrap(Counter, [{"target": 1, "prompt": "Go."}]) as env:
        assert env.episode("0").next_turn().prompt == "Go. You are at 0."
        rollout = env.factory()
        assert rollout.reset(**env.dataset.map(lambda row: {"target": 5, "hint": "up"})[0]) == " You are at 0."
        assert (rollout.target, rollout.row) == (5, {"prompt": "Go.", "hint": "up"})


class Mute(Counter):
    def reset(self, **row):
        super().reset(1)


class Asking(Counter):
    def reset(self, question, **row):
        super().reset(1)
        return question


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("prompt", [{}, {"prompt": [{"role": "system", "content": "Be brief."}]}])
def test_a_question_that_the_model_is_not_shown_is_pointed_out(caplog, trainer, prompt):
    data = [{"question": "Reach 1.", **prompt}] * 2
    with AgentEnv.wrap(Asking, data) as env:
        assert "Reach 1." in train(env, [], trainer).views[0].text
        assert check(env)["prompt"].status == "passed"
    with AgentEnv.wrap(Mute, data) as env:
        train(env, [], trainer)
        assert sum("not shown the column `question`" in message for message in caplog.messages) == 1
        found = check(env, quick=True)["prompt"]
        assert (found.status, found.fix) == ("warning" if prompt else "failed", "Rename `question` to `prompt`.")


def test_an_empty_prompt_with_nothing_to_put_there_is_a_warning():
    with AgentEnv.wrap(Mute, [{}]) as env:
        assert check(env, quick=True)["prompt"].status == "warning"


def test_what_a_reward_function_writes_goes_to_the_instance():
    with AgentEnv.wrap(Counter, rows(2)) as env:
        rollout = started(env)
        rollout.count = 1
        assert rollout.get_reward() == 0.5
        rollout.reset(**env.dataset[0])
        assert rollout.count == 0
        with pytest.raises(AttributeError, match="nothing"):
            _ = rollout.nothing


def test_skip_faults_shows_attributes_that_the_shell_would_hide():
    class Clashing(Counter):
        _episode = 3

        async def _judge(self):
            return self._episode

    async def read(environments):
        return [await each._judge() + each._episode + each.add(1)["count"] for each in environments]

    with AgentEnv.wrap(Clashing, rows(2)) as env:
        assert asyncio.run(skip_faults(read)(environments=[started(env)])) == [7]
    assert pickle.loads(pickle.dumps(skip_faults(functools.partial(dict, a=1))))(b=2) == {"a": 1, "b": 2}


class Game(typing.Protocol):
    def reset(self, **row): ...


@pytest.mark.parametrize("base", [object, dict, abc.ABC, Game, typing.Generic[typing.AnyStr]])
def test_what_reward_functions_get_is_of_the_users_class_and_runs_none_of_its_hooks(base):
    hooks = []

    class Hooked(*([] if base is object else [base])):
        def __new__(cls):
            hooks.append("new")
            return super().__new__(cls)

        def __init_subclass__(cls):
            hooks.append("subclass")

        def __del__(self):
            hooks.append("del")

    @dataclasses.dataclass
    class Stack(Hooked):
        size: int = 0

        def reset(self, **row) -> None:
            self.size = 3

        def close(self): ...

        def __len__(self):
            return self.size

    def size(environments):
        assert all(isinstance(each, Stack) and each.__class__ is type(each) for each in environments)
        return [each.size + len(each) for each in environments]

    with AgentEnv.wrap(Stack, rows(1)) as env:
        rollout = started(env)
        assert size([rollout]) == skip_faults(size)(environments=[rollout]) == [6]
        assert skip_faults(lambda environments: [vars(environments[0])["size"]])(environments=[rollout]) == [3]
        assert not callable(env.factory.close)
        gc.collect()
        assert hooks == ["subclass", "new"]


class Returning:
    def __init__(self, value):
        self.value = value

    def reset(self, **row) -> None:
        pass

    def show(self):
        """Show it."""
        return self.value

    def get_reward(self):
        return self.value


def test_lists_are_shown_as_text_and_a_missing_reward_is_a_crash():
    def play(value):
        with AgentEnv.wrap(functools.partial(Returning, value), [{}]) as env:
            episode = env.episode("0")
            return episode.call("show"), episode.result()

    assert play([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])[0] == "ab"
    assert play([1, "x"])[0] == "[1, 'x']"
    assert play(math.nan)[1].crash.cause == "invalid_score"
    shown, outcome = play(None)
    assert (shown, outcome.reward, outcome.crash.cause) == ("None", 0, "invalid_score")
    with pytest.raises(SetupError, match="not a PIL image"):
        play([{"type": "image", "image": object()}])


class Undocumented(Counter):
    def helper(self): ...


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((Counter(), rows(1)), {}, "takes a class"),
        (({"a": Counter}, rows(1)), {}, "AgentEnv.mix"),
        ((SimpleNamespace, rows(1)), {}, "has no `reset"),
        ((Returning, rows(1)), {}, "functools.partial"),
        ((Undocumented, rows(1)), {}, "Undocumented.helper is public"),
        ((Counter, iter(rows(1))), {}, "Dataset or a list"),
        ((Counter, {"train": rows(1)}), {}, "one split"),
        ((Counter, ["text"]), {}, "dict of columns"),
        ((Counter, [{"prompt": ["text"]}]), {}, "Row 0 has the prompt"),
        ((Counter, []), {}, "no tasks"),
        ((Counter, rows(1)), {"faults": OSError()}, "exception types"),
        ((Counter, rows(1)), {"observe": False}, "observe=True"),
        ((Counter, [{"prompt": "Go."}]), {}, "cannot take a row"),
    ],
)
def test_a_set_up_that_cannot_work_says_why(arguments, options, message):
    with pytest.raises(SetupError, match=message), AgentEnv.wrap(*arguments, **options) as env:
        env.episode("0").result()


def test_a_reward_function_sees_a_class_with_constants_items_and_a_registry_as_it_is():
    registry = {}

    class Registered(type):
        def __init__(cls, name, *others):
            registry[name] = cls

    class Board(dict, metaclass=Registered):
        MAX = 5

        def reset(self, **row) -> None:
            self["won"] = 1

    def look(environments, **columns):
        seen.extend((type(each).MAX, len(each), "won" in each, each["won"]) for each in environments)
        return [0]

    def keep_a_copy(environments, **columns):
        return seen.append(copy.deepcopy(environments[0])) or [0]

    seen = []
    with AgentEnv.wrap(Board, [{"prompt": "Play."}]) as env:
        (rollout := env.factory()).reset(**env.dataset[0])
        for function in (look, skip_faults(look), skip_faults(keep_a_copy)):
            function(environments=[rollout])
    assert (seen, type(seen[2]), registry) == ([(5, 1, True, 1), (5, 1, True, 1), {"won": 1}], Board, {"Board": Board})


def test_an_evaluation_shows_the_calls_in_a_rows_history(tmp_path):
    class Quiet:
        def reset(self, **row) -> None: ...

    asked = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {}}}],
    }
    prompt = [
        {"role": "user", "content": "Add."},
        asked,
        {"role": "tool", "content": "41"},
        {"role": "user", "content": "Go on."},
    ]
    with AgentEnv.wrap(Quiet, [{"prompt": prompt}]) as env:
        evaluate(env, policy="random", rollouts=1, output=tmp_path, progress=False)
    assert read_traces(tmp_path)[0].transcript().prompt == prompt
