import gzip
import json
import pickle
import subprocess
import sys
import typing
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from agentenv_trl import AgentEnv, SetupError, Task
from agentenv_trl.data.bundles import load_bundle
from agentenv_trl.data.tasks import load_tasks
from agentenv_trl.worlds.grid import Grid

EXAMPLE = Path(__file__).parents[2] / "examples" / "counter"
WORLD = '''
from __future__ import annotations
import dataclasses
from agentenv_trl import World, tool
from helpers import Point
from . import helpers

@dataclasses.dataclass
class Note:
    text: str

class Named(World):
    @tool
    def name(self, at: Point) -> str:
        """Say who you are."""
        import parts.late
        assert isinstance(at, helpers.Point)
        return f"{helpers.NAME} {parts.late.NAME} {at.x}"

    def score(self, reply):
        return 1
'''
ONE = '{"id": "a", "prompt": "p"}'


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def named_bundle(folder):
    helpers = f"import pydantic\nNAME = {folder.name!r}\nclass Point(pydantic.BaseModel):\n    x: int"
    code = {"world.py": WORLD, "helpers.py": helpers, "parts/late.py": "from helpers import NAME", "pydantic/x.txt": ""}
    return write(folder, {"bundle.toml": 'world = "world.py:Named"', "train.jsonl": ONE, **code})


def test_the_example_bundle():
    with AgentEnv.local(EXAMPLE) as env:
        assert sorted(env.factory) == ["Counter", "Counter_without_double"]
        assert [task.id for task in env.tasks.values() if task.split == "eval"] == ["to-8", "to-13", "to-28"]
        assert [message["role"] for message in env.tasks["to-28"].messages] == ["system", "user"]
        episode = env.episode("to-7")
        assert episode.next_turn().prompt == "Bring the counter to exactly 7."
        assert "no tool" in episode.call("double")
        assert "from 1 to 5" in episode.call("add", amount=7)
        assert [episode.call("add", amount=n) for n in (5, 2)] == ["count = 5", "count = 7"]
        assert episode.result().reward == 1


SPAWN = """
import asyncio, multiprocessing, sys
from agentenv_trl import AgentEnv

def ask(factory):
    seat = factory()
    seat.reset(task_id="a")
    return asyncio.run(seat.name(at={"x": 1}))

if __name__ == "__main__":
    factories = [AgentEnv.local(folder).factory for folder in sys.argv[1:]]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(ascii([*map(ask, factories), *pool.map(ask, factories)]))
"""


def test_two_bundles_with_the_same_file_names_survive_a_spawn(tmp_path):
    folders = [named_bundle(tmp_path / name) for name in ("één v1.0", "two")]
    script = write(tmp_path, {"main.py": SPAWN}) / "main.py"
    ran = subprocess.run([sys.executable, script, *folders], capture_output=True, text=True, timeout=120)
    assert ran.stdout.strip() == ascii(["één v1.0 één v1.0 1", "two two 1"] * 2), ran.stderr


def test_a_world_from_a_file_keeps_its_hints_and_leaves_imports_alone(tmp_path):
    path = list(sys.path)
    world = load_bundle(named_bundle(tmp_path)).world
    assert typing.get_type_hints(world.name)["at"](x=1).x == 1
    assert sys.path == path and "parts" not in sys.modules


def test_a_module_in_the_current_directory_is_found_without_sys_path(tmp_path):
    script = "from agentenv_trl.data.bundles import *; print(load_bundle('world:Named', 'train.jsonl').world.__name__)"
    ran = subprocess.run([sys.executable, "-I", "-c", script], cwd=named_bundle(tmp_path), capture_output=True)
    assert ran.stdout.strip() == b"Named", ran.stderr


def test_every_way_to_name_a_world(tmp_path, monkeypatch):
    monkeypatch.chdir(named_bundle(tmp_path))
    write(tmp_path, {"my-world.v2.py": WORLD, "grid/run.log": ""})
    sources = [".", tmp_path / "bundle.toml", "world.py", f"{tmp_path}/world.py:Named", "world:Named"]
    assert len({load_bundle(source, "train.jsonl").world for source in sources}) == 1
    odd = load_bundle("my-world.v2.py:Named", []).world
    assert pickle.loads(pickle.dumps(odd)) is odd
    assert {load_bundle(source, []).world for source in (Grid, "grid", "agentenv_trl.worlds.grid:Grid")} == {Grid}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("sudoko", "Did you mean 'sudoku'"),
        ("wrld.py:Named", "Did you mean 'world.py'"),
        ("world.py:Nmaed", "Did you mean 'Named'"),
        ("world.py:Note", "not a subclass of World"),
        ("helpers.py", "defines 0 worlds"),
        ("absent_module:X", "No module named 'absent_module'"),
        ("broken.py:X", r"broken.py, line 2\): ZeroDivisionError"),
        ("parts", "has no bundle.toml"),
        ("train.jsonl", "is a task file"),
        (Grid(), "not an instance"),
    ],
)
def test_a_bad_source_names_the_fix(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(write(named_bundle(tmp_path), {"broken.py": "\n1 / 0"}))
    with pytest.raises(SetupError, match=message):
        load_bundle(source)


SHARED = """
world = "grid"
system_prompt = "Be brief."
prompt = 'Day {config.day}: {"json": 1}'
max_calls = 3
files = ["data.txt"]
config = {day = 0, fee = 1}
access = [{role = "*", action = "disable", tools = "simulate"}]
"""


def test_tasks_inherit_from_the_bundle_and_win_over_it(tmp_path):
    rule = {"role": "*", "action": "enable", "tools": ["simulate"]}
    own = {"id": "b", "prompt": [{"role": "system", "content": "{config.day}"}], "max_calls": 9, "access": [rule]}
    rows = [{"id": "a", "config": {"day": 5}}, own]
    write(tmp_path, {"bundle.toml": SHARED, "data.txt": "", "train.json": json.dumps(rows)})
    first, second = load_bundle(tmp_path).tasks
    assert [message["content"] for message in first.messages] == ["Be brief.", 'Day 5: {"json": 1}']
    assert (first.config, first.max_calls) == ({"day": 5, "fee": 1}, 3)
    assert first.files[0].src == str(tmp_path / "data.txt")
    assert (second.prompt, second.max_calls) == (own["prompt"], 9)
    assert [rule.action for rule in second.access] == ["disable", "enable"]
    assert load_bundle(tmp_path, [rows[0], Task(**own)]).tasks == [first, second]


def test_a_placeholder_without_config_is_pointed_out(tmp_path):
    write(tmp_path, {"bundle.toml": 'world = "grid"\nprompt = "{n}"', "train.csv": "id,config.n\na,1"})
    with pytest.warns(UserWarning, match="Did you mean {config.n}"):
        assert load_bundle(tmp_path).tasks[0].prompt == "{n}"


def test_a_bundle_without_task_files_restyles_the_worlds_own(tmp_path):
    task = load_bundle(write(tmp_path, {"bundle.toml": SHARED, "data.txt": ""})).tasks[1]
    assert (task.messages[1]["content"][:5], task.config["fee"], task.max_calls) == ("Day 0", 1, 3)
    assert (len(task.config["prices"]), task.access[-1].role) == (24, "*")


@pytest.mark.parametrize(
    ("listing", "splits"),
    [
        ("", {"Eval.CSV": "eval", "train-00000-of-00002.csv": "train", "train_2.csv": "train"}),
        ("", {"tasks.csv": "train", "tasks/level-2.csv": "level-2", "data.csv": None, "tasks/~lock.csv": None}),
        ('tasks = "all.csv"', {"all.csv": "train", "eval.csv": None}),
        (
            '[tasks]\ntrain = ["a/*.csv", "b.csv"]\neval = "c.csv"',
            {"a/1.csv": "train", "b.csv": "train", "c.csv": "eval"},
        ),
    ],
)
def test_task_files_are_found_by_name_or_listed(tmp_path, listing, splits):
    write(tmp_path, {"bundle.toml": f'world = "grid"\nprompt = "p"\n{listing}', **{n: f"id\n{n}" for n in splits}})
    assert {task.id: task.split for task in load_bundle(tmp_path).tasks} == {n: s for n, s in splits.items() if s}


def test_a_gzipped_task_file_is_found_unless_it_is_also_there_unpacked(tmp_path):
    write(tmp_path, {"bundle.toml": 'world = "grid"', "train.jsonl": ONE})
    (tmp_path / "train.jsonl.gz").write_bytes(gzip.compress(ONE.encode()))
    (tmp_path / "eval-00000-of-00001.csv.gz").write_bytes(gzip.compress(b"id,prompt\nb,p"))
    assert {task.id: task.split for task in load_bundle(tmp_path).tasks} == {"a": "train", "b": "eval"}


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("version = 2", "toml, line 2, field `version`"),
        ("promt = 'x'", "toml, line 2, field `promt`.*Did you mean 'prompt'"),
        ("prompt = x", "not valid TOML.*line 2"),
        ("[[access]]\nrole = 'a'\naction = 'deny'\ntools = []", r"toml, line 2, field `access\[0\].action`"),
        ("[[access]]\nrole = 'a'\naction = 'enable'\ntools = ['sim']", r"toml, line 2, field `access\[0\].tools`"),
        ("system_prompt = '{config.x}'", "train.jsonl, line 1, field `config.x`: It is missing"),
        ("tasks = 'trian.jsonl'", "Did you mean 'train.jsonl'"),
        ("tasks = 3", "toml, line 2, field `tasks`"),
        ("[tasks]\ntrain = 'train.jsonl'\neval = 'train.jsonl'", "Two tasks have the id"),
        ("files = ['..']", r"toml, line 2, field `files\[0\].src`.*out of the bundle"),
    ],
)
def test_a_bad_bundle_says_where(tmp_path, toml, message):
    with pytest.raises(SetupError, match=message):
        load_bundle(write(tmp_path, {"bundle.toml": f'world = "grid"\n{toml}', "train.jsonl": ONE}))


@pytest.fixture
def with_src(tmp_path):
    write(tmp_path, {"outside.txt": "", "b-twin/x": ""})
    bundle = write(tmp_path / "b", {"bundle.toml": 'world = "grid"', "data/x": "", "leaky/in/y": "", "far/z": ""})
    links = {"out": "../outside.txt", "up": "..", "leaky/in/out": tmp_path, "far/hop": "../leaky", "alias": "data/x"}
    for name, target in {**links, "data/again": "."}.items():
        (bundle / name).symlink_to(target)
    return lambda src: write(bundle, {"tasks/train.json": json.dumps({"id": "a", "prompt": "", "files": [src]})})


@pytest.mark.parametrize("src", ["../outside.txt", "../b-twin", "ABSOLUTE", "out", "up/outside.txt", "leaky", "far"])
def test_a_bundles_src_cannot_lead_out(tmp_path, with_src, src):
    bundle = with_src(src.replace("ABSOLUTE", str(tmp_path / "outside.txt")))
    for tasks in (None, bundle / "tasks/train.json"):
        with pytest.raises(SetupError, match=r"line 1, field `files\[0\].src`.*out of the bundle"):
            load_bundle(bundle, tasks)


def test_a_src_in_bytes_cannot_lead_out(tmp_path):
    row = {"id": "a", "prompt": "", "files": [{"src": bytes(tmp_path.parent)}]}
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "train.parquet")
    with pytest.raises(SetupError, match="out of the bundle"):
        load_bundle(write(tmp_path, {"bundle.toml": 'world = "grid"'}))


@pytest.mark.parametrize(
    ("src", "path", "dest"), [("data", "data", ""), ("data\\x", "data/x", ""), ("alias", "data/x", "alias")]
)
def test_a_bundles_src_starts_from_the_bundle(with_src, src, path, dest):
    bundle = with_src(src)
    (file,) = load_bundle(bundle).tasks[0].files
    assert (file.src, file.dest) == (str(bundle / path), dest)


def test_outside_a_bundle_src_may_name_any_file(tmp_path, with_src):
    outside = str(tmp_path / "outside.txt")
    bundle = with_src("../../outside.txt")
    assert load_tasks(bundle / "tasks/train.json")[0].files[0].src == outside
    assert load_bundle(bundle, [Task(id="a", prompt="", files=[{"src": outside}])]).tasks[0].files[0].src == outside


@pytest.mark.parametrize("name", ["training.csv", "Train.xlsx", "eval_set.jsonl", "train.csv.txt", "tasks/eval.xlsx"])
def test_a_task_file_that_is_not_found_by_its_name_gives_a_warning(tmp_path, name):
    write(tmp_path, {"bundle.toml": 'world = "wordle"', "train.jsonl": ONE, "values.csv": "1,2", name: ONE})
    with pytest.warns(UserWarning, match="is not read as tasks") as caught:
        assert len(load_bundle(tmp_path).tasks) == 1
    assert [name in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("source", [json.JSONDecoder, "json:JSONDecoder"])
def test_a_plain_class_is_pointed_to_wrap(source):
    with pytest.raises(SetupError, match=r"AgentEnv\.wrap"):
        load_bundle(source)
