import csv
import gzip
import json
import math

import pyarrow
import pytest
import yaml
from datasets import Dataset, DatasetDict
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from agentenv_trl import SetupError, Task
from agentenv_trl.data.bundles import load_bundle
from agentenv_trl.data.tasks import load_tasks

RULE = {"role": "default", "action": "disable", "tools": ["simulate"]}
ROWS = [
    {"id": "007", "prompt": 'Café; say "hi",\nthen stop.', "config": {"n": 3, "rate": 1.5}, "access": [RULE]},
    {"id": "8", "prompt": "[1] No.", "split": "eval", "turns": ["a", "b"], "max_calls": 4, "config": {"tags": ["x"]}},
]
TASKS = [Task(**row) for row in ROWS]
CSV = """id,prompt,split,turns,max_calls,access,config.n,config.rate,config.tags
007,"Café; say ""hi"",
then stop.",,,,"[{""role"": ""default"", ""action"": ""disable"", ""tools"": [""simulate""]}]",3,1.5,
8,[1] No.,eval,"[""a"", ""b""]",4,,,,"[""x""]"
"""
TEXTS = {
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "yaml": yaml.safe_dump(ROWS, allow_unicode=True),
    "csv": CSV,
}
SAVED = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n\n{text}\n \n\n".encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.fixture
def read(tmp_path):
    def read(kind, content):
        path = tmp_path / f"t.{kind}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_tasks(path)

    return read


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("kind", TEXTS)
def test_every_format_gives_the_same_tasks_however_it_was_saved(read, kind, saved):
    assert read(kind, SAVED[saved](TEXTS[kind])) == TASKS


@pytest.mark.parametrize("kind", TEXTS)
def test_windows_1252_is_read_with_a_warning(read, kind):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(kind, TEXTS[kind].encode("cp1252")) == TASKS


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["é", "ü", "£5", "5 €", "“it\u2019s”", "½ ÀÉ", "\x1b[0m"])
def test_a_short_file_keeps_its_letters(read, text, encoding):
    assert read("csv", f"id,prompt\na,{text}".encode(encoding))[0].prompt == text


def test_utf_16_with_a_big_endian_mark(read):
    assert read("csv", f"\ufeff{CSV}".encode("utf-16-be")) == TASKS


@pytest.mark.parametrize("kind", TEXTS)
def test_a_gzipped_file_is_read_by_the_suffix_before_gz(read, kind):
    assert read(f"{kind}.gz", gzip.compress(TEXTS[kind].encode())) == TASKS


def test_arrow_fills_in_nothing(tmp_path):
    columns = {name for row in ROWS for name in row}
    table = pyarrow.Table.from_pylist([{name: row.get(name) for name in columns} for row in ROWS])
    assert table.to_pylist()[0]["config"]["tags"] is None
    parquet.write_table(table, tmp_path / "t.parquet")
    assert load_tasks(tmp_path / "t.parquet") == TASKS
    assert load_tasks(Dataset(table)) == TASKS
    assert load_tasks(Dataset(table).with_format("numpy").select([1])) == TASKS[1:]


def test_fields_that_datasets_keeps_as_json_come_back(tmp_path):
    rows = [{"id": "a", "prompt": "p", "config": {"x": 1}}, {"id": "b", "prompt": "p", "config": {"x": ["y"]}}]
    dataset = Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.to_parquet(tmp_path / "t.parquet")
    assert load_tasks(dataset) == load_tasks(tmp_path / "t.parquet") == [Task(**row) for row in rows]


def test_a_none_that_a_user_wrote_stays(read):
    assert read("jsonl", '{"id": 1, "prompt": "p", "role": null, "config": {"x": null}}')[0].config == {"x": None}


def test_tasks_by_split(read):
    splits = {"train": [{"id": "a", "prompt": "p"}], "Eval": [{"id": "b", "prompt": "p"}]}
    expected = [Task(id="a", prompt="p"), Task(id="b", prompt="p", split="eval")]
    assert load_tasks(splits) == read("json", json.dumps(splits)) == read("yaml", yaml.dump(splits, sort_keys=False))
    assert load_tasks(DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()})) == expected
    assert load_tasks({"train": expected[:1], "eval": [Task(id="b", prompt="p")]}) == load_tasks(splits) == expected
    assert read("json", json.dumps({"tasks": ROWS})) == read("json", TEXTS["jsonl"]) == TASKS


@pytest.mark.parametrize(
    "text",
    [
        "ID;Prompt;Max Calls;Split;Config.Rate\n007;a, b;2;TRAIN;1,5\n;;;;\n",
        "sep=;\nid;prompt;max_calls;config.rate;;\n007;a, b;2;1.5;;\n",
        "My tasks\n\nid\tprompt\tmax_calls\tCONFIG.RATE\n007\ta, b\t2.0\t1,5\n",
        ",id, prompt, max_calls, config\n0,007, \"a, b\", 2, {'rate': 1.5}\n",
    ],
)
def test_csv_as_spreadsheets_and_pandas_write_it(read, text):
    assert read("csv", text) == [Task(id="007", prompt="a, b", max_calls=2, config={"rate": 1.5})]


@pytest.mark.parametrize(
    ("header", "cells", "values"),
    [
        ("config.x", ["1", "\u22122.5"], [1, -2.5]),
        ("config.x", ["007", "123"], ["007", "123"]),
        ("config.x", ["TRUE", "false"], [True, False]),
        ("config.x", ["crane", "false", "null"], ["crane", "false", "null"]),
        ("config.x", ["[a]", "[b]"], ["[a]", "[b]"]),
        ("config.x:text", ["1,000", "2"], ["1,000", "2"]),
        ("config.x:json", ['"1"', "2"], ["1", 2]),
        ("config.x", ["y" * 200_000], ["y" * 200_000]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_config_column_has_one_type(read, header, cells, values):
    lines = [f'{n},p,"{cell.replace(chr(34), chr(34) * 2)}"' for n, cell in enumerate(cells)]
    assert [task.config["x"] for task in read("csv", "\n".join([f"id,prompt,{header}", *lines]))] == values


def test_a_word_among_numbers_is_pointed_out(read):
    with pytest.warns(UserWarning, match="line 3.*'about 2' makes the whole column text"):
        read("csv", "id,prompt,config.x\na,p,1\nb,p,about 2\nc,p,3")


def test_config_keys_keep_their_case_and_may_nest(read):
    assert read("csv", "id,prompt,config.N,config.a.b\na,p,1,2")[0].config == {"N": 1, "a": {"b": 2}}


EXTRA = [{"id": f"00{n}", "prompt": "p", "Remarks": "hard", "idx": n, "tiles": [1, 2]} for n in range(2)]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("csv", 'id,prompt,Remarks,idx,tiles\n000,p,hard,0,"[1, 2]"\n001,p,hard,1,"[1, 2]"'),
        ("jsonl", "\n".join(map(json.dumps, EXTRA))),
        ("yaml", yaml.dump(EXTRA).replace("'", "")),
        ("yaml", yaml.dump({"train": EXTRA}).replace("'", "")),
        ("yaml", yaml.dump_all(EXTRA).replace("'", "")),
    ],
    ids=["csv", "jsonl", "yaml", "yaml by split", "yaml documents"],
)
def test_further_columns_go_into_config_with_one_notice(read, kind, text):
    with pytest.warns(UserWarning, match="`remarks`, `idx`, `tiles`.*`config`") as notices:
        tasks = read(kind, text)
    assert tasks == [
        Task(id=f"00{n}", prompt="p", config={"remarks": "hard", "idx": n, "tiles": [1, 2]}) for n in (0, 1)
    ]
    assert len(notices) == 1


def test_a_column_that_only_resembles_a_field_goes_into_config_too(read):
    with pytest.warns(UserWarning, match="`speed`, `filters`, `roel`"):
        (task,) = read("csv", "id,prompt,speed,filters,roel\na,p,3,none,clerk")
    assert task.config == {"speed": 3, "filters": "none", "roel": "clerk"}


def test_the_splits_of_a_dataset_share_that_notice():
    splits = DatasetDict(train=Dataset.from_list(EXTRA[:1]), eval=Dataset.from_list(EXTRA[1:]))
    with pytest.warns(UserWarning, match="`remarks`") as notices:
        assert [task.config["idx"] for task in load_tasks(splits)] == [0, 1]
    assert len(notices) == 1


@pytest.mark.parametrize("make", [dict, Task])
@pytest.mark.parametrize(
    ("role", "ruled", "warns"),
    [
        ("editr", "editor", True),
        ("editor", "edtior", True),
        (None, "defualt", True),
        ("viewer", "editor", False),
        ("player1", "player2", False),
        ("editor", "editor", False),
    ],
)
def test_a_misspelt_role_is_pointed_out_once(recwarn, make, role, ruled, warns):
    load_tasks([make(id=n, prompt="p", role=role, access=[{**RULE, "role": ruled}]) for n in range(3)])
    assert [f"rules for {ruled!r} do not apply" in str(each.message) for each in recwarn] == [True] * warns


def test_yaml_has_no_surprises(read):
    first, second = read(
        "yaml",
        """
- &base
  id: 1.10
  prompt: 42
  turns: [yes, 010]
  config: {land: no, code: 007, time: 1:30, day: 2024-01-02, small: 1e-3, on: true, n: -5, q: '5', top: .inf, no: ~}
- <<: *base
  id: 007
""",
    )
    assert (first.id, first.prompt, first.turns, second.id) == ("1.10", "42", ("yes", "010"), "007")
    texts = {"land": "no", "code": "007", "time": "1:30", "day": "2024-01-02", "q": "5"}
    assert first.config == second.config == {**texts, "small": 0.001, "on": True, "n": -5, "top": math.inf, "no": None}


GOOD = '{"id": "a", "prompt": "p"}\n'
BOMB = "- id: a\n  config:\n    k0: &k0 [x, x]\n" + "".join(
    f"    k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(40)
)
BAD = [
    ("jsonl", GOOD + '\n{"id": "b", "promt": "p"}', "line 3, field `prompt`: It is missing"),
    ("jsonl", GOOD + '{"id": "b"}', "line 2, field `prompt`: It is missing"),
    ("jsonl", GOOD + GOOD, "line 2, field `id`: Two tasks.*line 1"),
    ("jsonl", GOOD + '{"id": "b", "id": "c"}', "line 2, field `id`: It is given twice"),
    ("jsonl", GOOD + '{"id": "b", "ID": "c"}', "line 2, field `id`: It is given twice"),
    ("jsonl", '{"id": "b"\n' + GOOD, "line 1: This is not valid JSON"),
    ("jsonl", GOOD + "3", "line 2: A task has named fields"),
    ("jsonl", '{"id": "a", "prompt": [{"role": "bot", "content": ""}]}', r"line 1, field `prompt\[0\].role`"),
    ("jsonl", '{"id": "a", "prompt": "\\ud83d"}', "line 1, field `prompt`.*surrogate"),
    ("jsonl", '{"id": "a", "prompt": "p", "files": ["gone"]}', r"line 1, field `files\[0\].src`.*does not exist"),
    ("jsonl", json.dumps({"id": "a", "prompt": "", "role": "Default", "access": RULE}), "field `role`.*Spell them"),
    ("jsonl", "[" * 100_000, "line 1: This is nested too deeply"),
    ("jsonl", "9" * 5000, "line 1: .*too many digits"),
    ("jsonl", "é\n".encode() + b"\xff", "line 2: This is not valid UTF-8"),
    ("jsonl", b"\xef\xbb\xbfa\n\xe9", "line 2: This is not valid UTF-8"),
    ("jsonl", "\n", "no tasks"),
    ("json", f'[\n{GOOD},\n{{"id": "b", "prompt": "p", "max_calls": 0}}]', "line 4, field `max_calls`"),
    ("json", f'[\n{GOOD},\n{{"id": "b", "id": "c"}}]', "line 4, field `id`: It is given twice"),
    ("jsonl.gz", gzip.compress(GOOD.encode())[:-9], "cannot be unpacked"),
    ("jsonl", json.dumps({"id": "a", "prompt": "", "access": {**RULE, "tool": 1}}), r"`access\[0\].tool`.*no such"),
    ("json", f"[\n{GOOD}{GOOD}]", "line 3: This is not valid JSON"),
    ("json", '{"train": [], "train": []}', "field `train`: It is given twice"),
    ("json", '{"eval": [\n{"id": 1, "prompt": "", "split": "train"}]}', "line 2, field `split`"),
    ("yaml", "- id: a\n  prompt: p\n- id: b\n  prompt: p\n  seed: x", "line 3, field `seed`"),
    ("yaml", "- id: a\n  prompt: p\n  id: b", "line 3, field `id`: It is given twice"),
    ("yaml", "- id: a\n  prompt: Note: this", "line 2: This is not valid YAML"),
    ("yaml", "- id: a\n  prompt: \x07", "line 2: YAML forbids"),
    ("yaml", "- id: !!python/name:print a", "line 1: The tag"),
    ("yaml", "&a [*a]", "line 1: No anchor"),
    ("yaml", "[" * 99 + "]" * 99, "nested at most"),
    ("yaml", "[" * 100_000, "nest"),
    ("yaml", BOMB, "Aliases repeat"),
    ("csv", 'id,prompt,max_calls\na,"p\np",1\nb,p,x', "line 4, field `max_calls`"),
    ("csv", "id,prompt,x,config.x\na,p,1,2", "line 2, field `x`: `config` already has a value"),
    ("csv", "id,question\na,p", "line 2, field `prompt`: It is missing.*rename the column"),
    ("csv", "task_id,prompt\na,p", "line 1, field `id`.*task_id"),
    ("csv", "id,prompt,Prompt\na,p,q", "line 1, field `prompt`: Two columns"),
    ("csv", "id,prompt\na,Hello, world", "line 2: Cell 3"),
    ("csv", 'id,prompt\na,"open\nb,p', "line 2: This is not valid CSV"),
    ("csv", 'id,prompt,config\na,p,"{""x"": }"', "line 2, field `config`.*not valid JSON"),
    ("csv", "id,prompt,turns\na,p,['a' 'b']", "line 2, field `turns`.*not valid JSON"),
    ("csv", "id,prompt,config.x\na,p,[1]\nb,p,[2", "line 3, field `config.x`.*not valid JSON"),
    ("csv", "id;prompt;config.x\na;p;1,200", "line 2, field `config.x`.*a number or text"),
    ("csv", "id;prompt;config.x\na;p;3\nb;p;1.200", "line 3, field `config.x`.*thousands"),
    ("csv", "id,prompt,config.x\na,p,3\nb,p,N/A", "line 3, field `config.x`.*a number or text"),
    ("csv", b"PK\x03\x04", "workbook"),
    ("parquet", "version https://git-lfs", "cannot be read as Parquet"),
    ("xlsx", "", "ends in one of"),
]


@pytest.mark.parametrize(("kind", "content", "message"), BAD, ids=[f"{kind} {message}" for kind, _, message in BAD])
def test_a_bad_file_says_where(read, kind, content, message):
    with pytest.raises(SetupError, match=rf"t\.{kind}\b.*{message}"):
        read(kind, content)


def test_a_rule_for_no_real_tool_says_where(tmp_path):
    task = {"id": "b", "prompt": "p", "access": [RULE, {**RULE, "tools": ["submt"]}]}
    (tmp_path / "t.jsonl").write_text(GOOD + json.dumps(task))
    with pytest.raises(SetupError, match=r"t.jsonl, line 2, field `access\[1\].tools`.*Did you mean 'submit'"):
        load_bundle("grid", tmp_path / "t.jsonl")


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (ROWS[0], "single dict"),
        (TASKS[0], "not a Task"),
        ([ROWS[0], {"id": "x"}], "item 2, field `prompt`"),
        ("no-such-file.csv", "no such file"),
    ],
)
def test_bad_objects_are_refused(tasks, message):
    with pytest.raises(SetupError, match=message):
        load_tasks(tasks)


def test_limits(tmp_path, monkeypatch):
    with (tmp_path / "big.jsonl").open("wb") as file:
        file.truncate(300 * 2**20)
    with pytest.raises(SetupError, match="limit is 256 MiB"):
        load_tasks(tmp_path / "big.jsonl")
    (tmp_path / "bomb.csv.gz").write_bytes(gzip.compress(b"a" * 2**20) * 10_000)
    with pytest.raises(SetupError, match="limit is 256 MiB"):
        load_tasks(tmp_path / "bomb.csv.gz")
    with pytest.raises(SetupError, match=r"limit is 1,000,000 tasks\. For more"):
        load_tasks({"id": n, "prompt": ""} for n in range(10**9))
    monkeypatch.setattr("agentenv_trl.data.files.MAX_TASKS", 3)
    with pytest.raises(SetupError, match="item 2: The limit is 3 tasks"):
        load_tasks({split: [{"id": f"{split}{n}", "prompt": ""} for n in range(2)] for split in ("train", "eval")})
    with pytest.raises(SetupError, match="item 4: The limit is 3 tasks"):
        load_tasks([{"id": n, "prompt": ""} for n in range(9)])


_text = st.text(st.characters(exclude_categories=["Cs", "Cc", "Cf"], include_characters='\n",;'), max_size=12)
_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_text, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(prompt=_text.map("a{}z".format), config=st.dictionaries(_text, _values, max_size=3))
def test_what_standard_writers_write_comes_back(tmp_path_factory, prompt, config):
    folder, row = tmp_path_factory.mktemp("round"), {"id": "a", "prompt": prompt, "config": config}
    (folder / "t.json").write_text(json.dumps([row], ensure_ascii=False), encoding="utf-8")
    (folder / "t.yaml").write_text(yaml.safe_dump([row]))
    with (folder / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(row), ["a", prompt, json.dumps(config)]])
    assert [load_tasks(path) for path in folder.iterdir()] == [[Task(**row)]] * 3


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from(list(TEXTS)), st.integers(0, 330), st.integers(0, 9), st.text('[]{}",:;-\n *&!<?.1', max_size=4))
def test_a_damaged_file_loads_or_is_named(tmp_path_factory, kind, at, cut, noise):
    path = tmp_path_factory.getbasetemp() / f"damaged.{kind}"
    path.write_text(TEXTS[kind][:at] + noise + TEXTS[kind][at + cut :], encoding="utf-8")
    try:
        assert load_tasks(path)
    except SetupError as error:
        assert str(error).startswith(str(path))
