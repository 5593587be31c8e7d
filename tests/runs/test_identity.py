"""An evaluation resumes only on the world, tasks and model that began it. Runs use the same comparison."""

import functools
import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from IPython import InteractiveShell
from traitlets.config import Config

from agentenv_trl import AgentEnv, SetupError, Task, compare, evaluate, read_traces, serving
from agentenv_trl.runs.identity import describe_worlds
from agentenv_trl.workers.imports import import_file
from tests.support.recipes import ROOT
from tests.support.runs import Echo
from tests.support.training import tiny_model, tiny_tokenizer
from tests.support.worlds import Counter, counter_tasks

CELL = '''
import dataclasses, functools, numpy, os, re, threading
from agentenv_trl import World, tool

BONUS, PRICES, PATTERN = 0.5, {"win": 1, "draw": {"a", "b"}}, re.compile("yes")
API_KEY = "first"
HERE, CACHE, EPISODES, LOCK = os.getcwd(), {}, 0, threading.Lock()
ANSWER = "Pressed."
UNUSED = 1
TABLE = numpy.arange(7)
TABLE[1] = 9
SCALE = float(os.environ.get("GAME_SCALE", 1))
config = {"max_steps": 5}

@dataclasses.dataclass
class Judge:
    rubric: str
    calls: int = 0

    def grade(self):
        self.calls += 1
        return len(self.rubric)

JUDGE = Judge("Be fair.")

@dataclasses.dataclass(slots=True)
class Rules:
    _extra: int

RULES, STARTED, GRADER, BUILT = Rules(1), 1.8e9, None, []

def grader(memo={}):
    global GRADER
    GRADER = memo[0] = GRADER or functools.partial(len, "")
    return RULES, STARTED

@functools.cache
def worth(count, scale=2):
    return count * scale

class Base(World):
    lives, played = 3, []

    def reset(self, task):
        global EPISODES
        EPISODES += 1
        CACHE[task.id, EPISODES] = HERE, API_KEY, LOCK
        self.played.append(task.id)
        config = task.config
        self.count = 0 + len(config)

    @property
    def extra(self):
        return sum(n for n in range(4))

class Game(Base):
    def __init__(self, level=1, api_key=""):
        super().__init__()
        BUILT.append(grader())

    @tool
    def press(self, hard: bool) -> str:
        """Press it."""
        self.count += 1
        self.lives -= 1
        self.finish()
        return ANSWER

    def score(self, reply):
        if PATTERN.match(reply):
            return PRICES["win"] + TABLE[0] * SCALE
        return worth(self.count) + BONUS + self.extra + JUDGE.grade()
'''
TASKS = [Task(id="a", prompt="Press."), Task(id="b", prompt="Press now.")]


@pytest.fixture
def in_file(tmp_path_factory):
    """Each world is in a folder of its own, as if its project had moved."""

    def world_of(source):
        (path := tmp_path_factory.mktemp("project") / "game.py").write_text(source)
        return import_file(path).Game

    return world_of


@pytest.fixture
def in_cell(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path_factory.getbasetemp()))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # A shell puts its own there.
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}))

    def world_of(source):
        shell.run_cell(source, store_history=True).raise_error()
        return shell.user_ns["Game"]

    return world_of


@pytest.fixture(params=["in_file", "in_cell"])
def world_of(request):
    return request.getfixturevalue(request.param)


def play(env, output, **options):
    with env:
        return evaluate(env, **{"policy": "random", "rollouts": 1, "progress": False} | options, output=output)


def edited(old, new):
    assert old in CELL
    return CELL.replace(old, new)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("+ BONUS", "- BONUS", "Game"),
        ("self.count = 0", "self.count = 1", "Base"),
        ("count * scale", "count + scale", "worth"),
        ("scale=2", "scale=3", "worth"),
        ("range(4)", "range(5)", "Base"),
        ("0.5", "0.6", "BONUS"),
        ("len(self.rubric)", "0", "Judge"),
        ("= 3, []", "= 4, []", "Base"),
        ("level=1", "level=2", "Game"),
        ("Press it.", "Push it.", "Game"),
        ("hard: bool", "hard: int", "Game"),
        ("@tool", "@tool(mistakes=ValueError)", "Game"),
        ('"win": 1', '"win": 2', "PRICES"),
        ("arange(7)", "arange(1, 8)", "TABLE"),
        ("TABLE[1] = 9", "TABLE[1] = 8", "TABLE"),
        ('"yes"', '"no"', "PATTERN"),
        ("Be fair.", "Be harsh.", "JUDGE"),
        ("Rules(1)", "Rules(2)", "RULES"),
    ],
)
def test_a_change_of_the_source_is_named_and_nothing_is_overwritten(old, new, name, world_of, tmp_path):
    play(AgentEnv.local(world_of(CELL), TASKS), tmp_path)
    stored = {path: path.read_bytes() for path in tmp_path.rglob("*.json*")}
    with pytest.raises(SetupError, match=f"another evaluation: .*the source of ({name}|game.py) changed"):
        play(AgentEnv.local(world_of(edited(old, new)), TASKS), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.json*")} == stored


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("        if PATTERN", "        # Why.\n\n        if PATTERN"),
        ("worth(self.count) + BONUS", "worth(\n self.count,\n) + BONUS"),
    ],
)
def test_what_cannot_change_a_game_is_no_change(old, new, world_of, tmp_path):
    play(AgentEnv.local(world_of(CELL), TASKS), tmp_path)
    assert play(AgentEnv.local(world_of(edited(old, new)), TASKS), tmp_path).resumed == 2


@pytest.mark.parametrize("edit", [("UNUSED = 1", "UNUSED = 2"), ('steps": 5', 'steps": 50'), ('"first"', '"second"')])
def test_the_rest_of_a_script_or_notebook_is_no_change(edit, in_cell, tmp_path):
    play(AgentEnv.local(in_cell(CELL), TASKS), tmp_path)
    assert play(AgentEnv.local(in_cell(edited(*edit)), TASKS), tmp_path).resumed == 2


SCRIPT = """
import argparse, dataclasses, functools, pathlib
from agentenv_trl import World

@dataclasses.dataclass
class Part:
    inner: object

args = argparse.Namespace(level=1, max_steps=5)
nested, ROOT, HF_TOKEN, ANSWER_TOKEN = Part(Part(Part([1, 0.5]))), pathlib.Path.cwd(), "first", "<a>"

class Game(World):
    _WIN = 7

    @staticmethod
    def _grade():
        return 11

    @functools.cached_property
    def bonus(self):
        return 13

    def score(self, reply):
        from my_grader import GRADE
        return args.level + len([nested.inner, ROOT, HF_TOKEN, ANSWER_TOKEN])
"""


@pytest.mark.parametrize(
    ("old", "new", "is_change"),
    [
        *((old, old + "0", True) for old in ("= 7", "11", "13", "level=1", "[1", "<a", "GRADE = 1")),
        *((old, old + "0", False) for old in ("max_steps=5", "first")),
    ],
)
def test_a_script_counts_by_what_its_world_uses_wherever_it_lies(old, new, is_change, in_cell, tmp_path, monkeypatch):
    def described(name, edit):
        (folder := tmp_path / name).mkdir()
        (folder / "my_grader.py").write_text(edit("GRADE = 1"))
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        with AgentEnv.local(in_cell(edit(SCRIPT)), TASKS) as env:
            return describe_worlds(env.suites)

    assert (described("first", str) != described("moved", lambda text: text.replace(old, new))) == is_change


def test_a_subclass_of_task_counts_with_its_own_fields():
    class Levelled(Task):
        level: int

    def described(level):
        with AgentEnv.local(Counter, [Levelled(id="a", prompt="Count.", level=level)]) as env:
            return describe_worlds(env.suites)

    assert described(1) == described(1) != described(2)


def test_a_number_counts_wherever_it_came_from(world_of, tmp_path, monkeypatch):
    play(AgentEnv.local(world_of(CELL), TASKS), tmp_path)
    monkeypatch.setenv("GAME_SCALE", "2")
    with pytest.raises(SetupError, match=r"evaluation: the source of (SCALE|game\.py) changed"):
        play(AgentEnv.local(world_of(CELL), TASKS), tmp_path)


@pytest.mark.parametrize("cell", ["PRICES = {}", "PRICES['win'] = 2", "def worth(count): return 0"])
def test_a_later_cell_counts_if_it_changes_what_the_world_uses(cell, in_cell, tmp_path):
    play(AgentEnv.local(in_cell(CELL), TASKS), tmp_path)
    in_cell(CELL)
    assert play(AgentEnv.local(in_cell("print([PRICES for PRICES in 'ab'])"), TASKS), tmp_path).resumed == 2
    in_cell(CELL)
    with pytest.raises(SetupError, match=r"the source of (PRICES|worth) changed"):
        play(AgentEnv.local(in_cell(cell), TASKS), tmp_path)


def test_a_lambda_counts_with_the_names_that_it_uses_and_no_others(in_cell, tmp_path):
    def table(source):
        reward = in_cell(f"{source}\nGame.mark = lambda reply, row: worth(0) and row.config").mark
        return AgentEnv.from_dataset([{"prompt": "Say."}], reward=reward)

    play(table(CELL), tmp_path)
    assert play(table(edited('"max_steps": 5', '"max_steps": 50')), tmp_path).resumed == 1
    with pytest.raises(SetupError, match="the source of worth changed"):
        play(table(edited("scale=2", "scale=3")), tmp_path)


def test_code_with_no_text_is_known_by_what_was_compiled(tmp_path):
    def world_of(source):
        exec(source, namespace := {"__name__": "__main__"})
        return AgentEnv.local(namespace["Game"], TASKS)

    assert [play(world_of(CELL), tmp_path).resumed for _ in range(2)] == [0, 2]
    for old, new in (("count * scale", "count + scale"), ('"win": 1', '"win": 2'), ("Press it", "Push it")):
        with pytest.raises(SetupError, match="changed"):
            play(world_of(edited(old, new)), tmp_path)


@pytest.mark.parametrize("edit", [("+ BONUS", "- BONUS"), ("0.5", "0.6"), ("Pressed.", "Pushed.")])
def test_a_file_that_was_edited_after_its_import_never_passes_for_the_new_code(edit, in_file, tmp_path):
    stale, new = in_file(CELL), edited(*edit)
    Path(inspect.getfile(stale)).write_text(new)
    play(AgentEnv.local(stale, TASKS), tmp_path)
    with pytest.raises(SetupError, match=r"the source of game.py changed"):
        play(AgentEnv.local(in_file(new), TASKS), tmp_path)


def test_a_reward_counts_with_what_it_was_given(tmp_path):
    class Marker:
        def __init__(self, marks):
            self.marks = marks

        def __call__(self, reply, row):
            return self.marks["any"]

    def closure(marks):
        return lambda reply, row: marks["any"]

    for make in (Marker, closure):
        table, output = functools.partial(AgentEnv.from_dataset, [{"prompt": "Say."}]), tmp_path / make.__name__
        assert [play(table(reward=make({"any": 1})), output).resumed for _ in range(2)] == [0, 1]
        with pytest.raises(SetupError, match="changed"):
            play(table(reward=make({"any": 0})), output)


def test_keywords_and_limits_count_but_deadlines_and_keys_do_not(in_file, tmp_path):
    def local(**options):
        return AgentEnv.local(in_file(CELL), TASKS, **options)

    play(local(world_kwargs={"level": 1, "api_key": "sk-first"}), tmp_path)
    assert "sk-first" not in (tmp_path / "eval.json").read_text()
    assert play(local(world_kwargs={"level": 1, "api_key": "sk-second"}, tool_timeout=5), tmp_path).resumed == 2
    with pytest.raises(SetupError, match=r"max_turns is new; world_kwargs\.level changed"):
        play(local(world_kwargs={"level": 2}, max_turns=3), tmp_path)


def test_a_change_can_be_allowed_and_the_figures_say_so_from_then_on(in_file, tmp_path):
    play(AgentEnv.local(in_file(CELL), TASKS), tmp_path)
    changed = edited("range(4)", "range(5)")
    play(AgentEnv.local(in_file(changed), TASKS), tmp_path, allow_changes=True, rollouts=2)
    result = play(AgentEnv.local(in_file(changed), TASKS), tmp_path, rollouts=2)
    assert (result.resumed, result.mixed) == (4, ("the source of game.py changed",))
    assert "mix rollouts from before and after a change: the source of game.py" in str(result)
    assert len({trace.run for trace in read_traces(tmp_path)}) == 1


def test_a_bundle_may_move_but_its_files_and_helpers_may_not_change(tmp_path):
    def bundle(name, data="1", helper="1", word="a"):
        (folder := tmp_path / name).mkdir()
        (folder / "bundle.toml").write_text('world = "world.py:Game"')
        source = f"import rules\nfrom rules import WORDS as NAMED\n{CELL}"
        (folder / "world.py").write_text(source.replace("+ BONUS", "+ rules.bonus() + len(NAMED)"))
        (folder / "rules.py").write_text(f"WORDS = [{word!r}]\ndef bonus():\n    return {helper}")
        (folder / "data.txt").write_text(data)
        (folder / "train.jsonl").write_text('{"id": "a", "prompt": "Press.", "files": [{"src": "data.txt"}]}\n')
        return AgentEnv.local(folder)

    play(bundle("first"), tmp_path / "out")
    assert play(bundle("moved"), tmp_path / "out").resumed == 1
    with pytest.raises(SetupError, match="the train tasks changed"):
        play(bundle("data", data="2"), tmp_path / "out")
    with pytest.raises(SetupError, match=r"the source of rules\.py changed"):
        play(bundle("helper", helper="2"), tmp_path / "out")
    with pytest.raises(SetupError, match=r"the source of rules\.py changed"):
        play(bundle("constant", word="b"), tmp_path / "out")


def test_a_wrapped_class_is_known_by_its_code_and_its_arguments(tmp_path):
    class Scaled(Echo):
        def __init__(self, scale):
            self.scale = scale

    def wrapped(scale):
        return AgentEnv.wrap(functools.partial(Scaled, scale=scale), [{"prompt": "Yes?", "answer": True}])

    assert [play(wrapped(1), tmp_path).resumed for _ in range(2)] == [0, 1]
    with pytest.raises(SetupError, match="environment changed"):
        play(wrapped(2), tmp_path)
    Scaled.get_reward = lambda self: 1.0
    with pytest.raises(SetupError, match=r"the source of test_identity\.py changed"):
        play(wrapped(1), tmp_path)


def test_a_local_server_may_take_another_port_but_not_offer_other_tools(in_file, tmp_path):
    with serving(in_file(CELL), tasks=TASKS) as first, serving(in_file(CELL), tasks=TASKS) as second:
        assert [play(AgentEnv(url), tmp_path).resumed for url in (first, second)] == [0, 2]
        with pytest.raises(SetupError, match="reward is new"):
            play(AgentEnv(first, reward="sum"), tmp_path)
    with serving(in_file(CELL.replace("Press it", "Push it")), tasks=TASKS) as url:
        env = AgentEnv(url)
        with pytest.raises(SetupError, match="the server's tools changed"):
            play(env, tmp_path)


@pytest.mark.parametrize("saved", [True, False])
def test_new_weights_under_the_same_name_are_another_model(saved, tmp_path):
    tokenizer = tiny_tokenizer()
    model = tiny_model(tokenizer)

    def played():
        model.save_pretrained(tmp_path / "model")
        options = {"model": tmp_path / "model" if saved else model, "tokenizer": tokenizer, "max_completion_length": 2}
        return play(AgentEnv.local(Counter, counter_tasks(1)), tmp_path / "out", policy=None, **options)

    assert [played().resumed for _ in range(2)] == [0, 1]
    next(model.parameters()).data += 0.01
    with pytest.raises(SetupError, match="the model's weights changed"):
        played()


def test_a_world_is_the_same_in_every_process(in_file):
    script = """
import json, sys
from agentenv_trl import AgentEnv, Task
from agentenv_trl.runs.identity import describe_worlds
built_in = {name: AgentEnv.local(name) for name in ("wordle", "sudoku", "grid", "catch", "sql")}
with AgentEnv.mix(built_in | {"own": AgentEnv.local(sys.argv[1], [Task(id="a", prompt="Press.")])}) as env:
    print(json.dumps(describe_worlds(env.suites)))
"""

    def described(seed):
        command = [sys.executable, "-c", script, f"{inspect.getfile(in_file(CELL))}:Game"]
        return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}))

    assert (worlds := described("1")) == described("2")
    # The package's own code is no part of a world, so that a new release changes none.
    assert {world for world, parts in worlds.items() if any("source" in name for name in parts)} == {"own"}


def test_an_evaluation_of_the_first_release_resumes_if_the_user_says_so(tmp_path):
    shutil.copytree(ROOT / "tests/stored/first_release/counter_eval", tmp_path / "out")
    with pytest.raises(SetupError, match=r"another release of agentenv_trl began it.*--allow-changes"):
        play(AgentEnv.local(Counter, counter_tasks(2)), tmp_path / "out")
    result = play(AgentEnv.local(Counter, counter_tasks(2)), tmp_path / "out", rollouts=2, allow_changes=True)
    assert (result.resumed, result.summary.rollouts) == (2, 4)
    assert "A was resumed in spite of changes: another release" in str(compare(tmp_path / "out", tmp_path / "out"))


def test_an_evaluation_leaves_a_training_run_s_summary_alone(tmp_path):
    (tmp_path / "summary.json").write_text('{"version": 1, "steps": 2}')
    with pytest.raises(SetupError, match="not an evaluation's"):
        play(AgentEnv.local(Counter, counter_tasks(2)), tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == 2
