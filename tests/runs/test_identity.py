"""An evaluation resumes only on the world, tasks and model that began it. Runs use the same record."""

import functools
import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from agentenv_trl import AgentEnv, SetupError, Task, compare, evaluate, read_traces, serving
from agentenv_trl.inspect import provenance
from tests.support.recipes import ROOT
from tests.support.runs import Echo
from tests.support.training import tiny_model, tiny_tokenizer
from tests.support.worlds import Counter, counter_tasks

CELL = '''
import dataclasses, functools, numpy, re, threading
from agentenv_trl import World, tool

BONUS, PRICES, PATTERN = 0.5, {"win": 1, "draw": {"a", "b"}}, re.compile("yes")
HERE, API_KEY, CACHE, EPISODES, LOCK = "/home/me/project", "first", {}, 0, threading.Lock()
UNUSED = 1
TABLE = numpy.arange(7)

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
        self.count = 0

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
        return "Pressed."

    def score(self, reply):
        if PATTERN.match(reply):
            return PRICES["win"] + TABLE[0]
        return worth(self.count) + BONUS + self.extra + JUDGE.grade()
'''
TASKS = [Task(id="a", prompt="Press."), Task(id="b", prompt="Press now.")]


def world_of(source):
    """As in a notebook's cell, the class has no file."""
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["Game"]


def play(env, output, **options):
    with env:
        return evaluate(env, **{"policy": "random", "rollouts": 1, "progress": False} | options, output=output)


def edited(old, new):
    assert old in CELL
    return AgentEnv.local(world_of(CELL.replace(old, new)), TASKS)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("+ BONUS", "- BONUS", "the code of Game.score changed"),
        ("self.count = 0", "self.count = 1", "the code of Base.reset changed"),
        ("count * scale", "count + scale", "the code of worth changed"),
        ("scale=2", "scale=3", "the code of worth changed"),
        ("range(4)", "range(5)", "the code of Base.extra changed"),
        ("n for n", "-n for n", "the code of Base.extra changed"),
        ("0.5", "0.6", "the code of BONUS changed"),
        ("len(self.rubric)", "0", "the code of Judge.grade changed"),
        ("= 3, []", "= 4, []", "the code of Base.lives changed"),
        ("level=1", "level=2", "the code of Game.__init__ changed"),
        ("Press it.", "Push it.", "the tool press changed"),
        ("hard: bool", "hard: int", "the tool press changed"),
        ("@tool", "@tool(mistakes=ValueError)", "the tool press changed"),
        ("    @tool", "    needs_reply = False\n    @tool", "the code of Game.needs_reply is new"),
    ],
)
def test_a_change_of_the_code_is_named_and_nothing_is_overwritten(old, new, said, tmp_path):
    play(AgentEnv.local(world_of(CELL), TASKS), tmp_path)
    stored = {path: path.read_bytes() for path in tmp_path.rglob("*.json*")}
    with pytest.raises(SetupError, match=f"another evaluation: {said}. Choose"):
        play(edited(old, new), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.json*")} == stored


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("        if PATTERN", "        # Why.\n\n        if PATTERN"),
        ("        if PATTERN", '        """How it is scored."""\n        pass\n        if PATTERN'),
        ("worth(self.count) + BONUS", "worth(\n self.count,\n) + BONUS"),
        ("n for n", "each for each"),
        ("UNUSED = 1", "UNUSED = 2"),
        ("/home/me/project", "/mnt/other/place"),
        ('"first"', '"second"'),
    ],
)
def test_what_cannot_change_a_game_is_no_change(old, new, tmp_path):
    play(AgentEnv.local(world_of(CELL), TASKS), tmp_path)
    assert play(edited(old, new), tmp_path).resumed == 2


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ('"win": 1', '"win": 2', "PRICES"),
        ("arange(7)", "arange(1, 8)", "TABLE"),
        ('"yes"', '"no"', "PATTERN"),
        ("Be fair.", "Be harsh.", "JUDGE"),
        ("Rules(1)", "Rules(2)", "RULES"),
        ("1.8e9", "1.9e9", "STARTED"),
    ],
)
def test_a_value_that_may_be_harmless_is_neither_refused_nor_mixed(old, new, name, tmp_path, caplog):
    play(AgentEnv.local(world_of(CELL), TASKS), tmp_path)
    result = play(edited(old, new), tmp_path)
    assert (result.resumed, result.mixed, len(read_traces(tmp_path))) == (0, (), 2)
    assert f"since the value of {name} may have changed." in caplog.text
    with zipfile.ZipFile(tmp_path / "earlier-1.zip") as kept:
        assert kept.read("traces/episodes-rank0.jsonl").count(b"\n") == 2


def test_the_code_that_runs_counts_and_not_what_its_file_says_by_now(tmp_path):
    (tmp_path / "game.py").write_text(CELL)
    play(AgentEnv.local(f"{tmp_path}/game.py:Game", TASKS), tmp_path / "out")
    (tmp_path / "game.py").write_text(CELL.replace("+ BONUS", "- BONUS"))  # a kernel keeps the module that it imported
    assert play(AgentEnv.local(f"{tmp_path}/game.py:Game", TASKS), tmp_path / "out").resumed == 2


def test_state_that_playing_leaves_behind_is_no_change(tmp_path):
    world = world_of(CELL)
    assert [play(AgentEnv.local(world, TASKS), tmp_path).resumed for _ in range(2)] == [0, 2]


def test_keywords_and_limits_count_but_deadlines_and_keys_do_not(tmp_path):
    local = functools.partial(AgentEnv.local, world_of(CELL), TASKS)
    play(local(world_kwargs={"level": 1, "api_key": "sk-first"}), tmp_path)
    assert "sk-first" not in (tmp_path / "eval.json").read_text()
    assert play(local(world_kwargs={"level": 1, "api_key": "sk-second"}, tool_timeout=5), tmp_path).resumed == 2
    with pytest.raises(SetupError, match="the keyword level changed; the option max_turns is new"):
        play(local(world_kwargs={"level": 2}, max_turns=3), tmp_path)


def test_a_change_can_be_allowed_and_the_figures_say_so_from_then_on(tmp_path):
    play(AgentEnv.local(world_of(CELL), TASKS), tmp_path)
    play(edited("0.5", "0.6"), tmp_path, allow_changes=True, rollouts=2)
    result = play(edited("0.5", "0.6"), tmp_path, rollouts=2)
    assert (result.resumed, result.mixed) == (4, ("the code of BONUS changed",))
    assert "mix rollouts from before and after a change: the code of BONUS" in str(result)


def test_a_bundle_may_move_but_its_files_and_helpers_may_not_change(tmp_path):
    def bundle(name, data="1", helper="1"):
        (folder := tmp_path / name).mkdir()
        (folder / "bundle.toml").write_text('world = "world.py:Game"')
        (folder / "world.py").write_text(f"import rules\n{CELL}".replace("+ BONUS", "+ rules.bonus()"))
        (folder / "rules.py").write_text(f"def bonus():\n    return {helper}")
        (folder / "data.txt").write_text(data)
        (folder / "train.jsonl").write_text('{"id": "a", "prompt": "Press.", "files": [{"src": "data.txt"}]}\n')
        return AgentEnv.local(folder)

    play(bundle("first"), tmp_path / "out")
    assert play(bundle("moved"), tmp_path / "out").resumed == 1
    with pytest.raises(SetupError, match="the set of train tasks was 1"):
        play(bundle("data", data="2"), tmp_path / "out")
    with pytest.raises(SetupError, match="the code of bonus changed"):
        play(bundle("helper", helper="2"), tmp_path / "out")


def test_a_wrapped_class_is_known_by_its_code_and_its_arguments(tmp_path):
    class Scaled(Echo):
        def __init__(self, scale):
            self.scale = scale

    def wrapped(scale):
        return AgentEnv.wrap(functools.partial(Scaled, scale=scale), [{"prompt": "Yes?", "answer": True}])

    assert [play(wrapped(1), tmp_path).resumed for _ in range(2)] == [0, 1]
    with pytest.raises(SetupError, match="the option environment changed"):
        play(wrapped(2), tmp_path)
    Scaled.get_reward = lambda self: 1.0
    with pytest.raises(SetupError, match=r"the code of Scaled\.get_reward is new"):
        play(wrapped(1), tmp_path)


def test_a_local_server_may_take_another_port_but_not_offer_other_tools(tmp_path):
    with serving(world_of(CELL), tasks=TASKS) as first, serving(world_of(CELL), tasks=TASKS) as second:
        assert [play(AgentEnv(url), tmp_path).resumed for url in (first, second)] == [0, 2]
        with pytest.raises(SetupError, match="the option reward is new"):
            play(AgentEnv(first, reward="sum"), tmp_path)
    with serving(world_of(CELL.replace("Press it", "Push it")), tasks=TASKS) as url:
        env = AgentEnv(url)
        with pytest.raises(SetupError, match="the tool press changed"):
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


def test_the_built_in_worlds_have_the_same_record_in_every_process_and_after_playing():
    script = """
import json, sys
from agentenv_trl import AgentEnv, evaluate
from agentenv_trl.inspect import provenance
with AgentEnv.mix({name: AgentEnv.local(name) for name in ("wordle", "sudoku", "grid", "catch", "sql")}) as env:
    if sys.argv[1] == "2":
        evaluate(env, policy="expert", limit=5, rollouts=1, progress=False)
    print(json.dumps(provenance.record(env)))
"""
    first, second = (
        json.loads(subprocess.check_output([sys.executable, "-c", script, n], env=os.environ | {"PYTHONHASHSEED": n}))
        for n in "12"
    )
    assert provenance.changes(first, second) == []
    assert {"the code of feedback", "the code of Wordle.score"} <= first["worlds"]["wordle"].keys()
    assert "the code of CatchSimulator.step" in first["worlds"]["catch"]
    # The package's own machinery is no part of a world, so that a new release changes none.
    assert not [name for parts in first["worlds"].values() for name in parts if "World." in name]


def test_another_python_is_named_in_place_of_all_the_code(tmp_path, caplog):
    play(AgentEnv.local(world_of(CELL), TASKS), tmp_path)
    settings = json.loads((tmp_path / "eval.json").read_text())
    settings["made_from"]["python"] = "3.0"
    (tmp_path / "eval.json").write_text(json.dumps(settings))
    assert play(edited("+ BONUS", "- BONUS"), tmp_path).resumed == 0
    assert "again, since Python was 3.0" in caplog.text


def test_an_evaluation_of_the_first_release_resumes(tmp_path):
    shutil.copytree(ROOT / "tests/stored/first_release/counter_eval", tmp_path / "out")
    with pytest.raises(SetupError, match="tasks was"):
        play(AgentEnv.local(Counter, counter_tasks(3)), tmp_path / "out")
    result = play(AgentEnv.local(Counter, counter_tasks(2)), tmp_path / "out", rollouts=2)
    assert (result.resumed, result.summary.rollouts) == (2, 4)
    assert "A has no record of its world's code" in str(compare(tmp_path / "out", tmp_path / "out"))


def test_an_evaluation_leaves_a_training_run_s_summary_alone(tmp_path):
    (tmp_path / "summary.json").write_text('{"version": 1, "steps": 2}')
    with pytest.raises(SetupError, match="not an evaluation's"):
        play(AgentEnv.local(Counter, counter_tasks(2)), tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == 2
