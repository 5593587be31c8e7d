import contextlib
import json
import sqlite3
import tracemalloc
from pathlib import Path

import pytest

from agentenv_trl import AgentEnv, SetupError, Task
from agentenv_trl.worlds import sql, sql_runner
from scripts import make_sql_data

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
DATA = Path(sql.__file__).parent / "data"


@pytest.fixture(scope="module")
def env():
    with AgentEnv.local("sql", world_kwargs={"max_steps": 2_000_000, "cpu_seconds": 1}) as made:
        yield made


def sheet_env(tmp_path, text, name="t.csv", **config):
    (tmp_path / name).write_text(text)
    task = Task(id="t", prompt="", files=[{"src": tmp_path / name}], config={"query": "VALUES (1)"} | config)
    return AgentEnv.local("sql", [task], reset_retries=0)


def test_the_right_rows_win_and_others_lose(env):
    reference = env.tasks["train-0"].config["query"]
    for query, reward in [(reference, 1), (f"SELECT * FROM ({reference}) ORDER BY 1 DESC", 1), ("SELECT -1", 0)]:
        episode = env.episode("train-0")
        assert episode.call("write_result", sql=query).startswith("Rows written")
        assert episode.over
        assert episode.result().reward == reward
    assert env.episode("train-0").result().reward == 0


def test_csv_files_are_tables_beside_the_database(env):
    with env.episode("train-0") as episode:
        assert "returns(order_id, reason)" in episode.call("tables")
        assert episode.call("query", sql="SELECT count(*) n FROM stock JOIN products ON id = product_id") == "n\n128"
        assert len(episode.call("query", sql="SELECT * FROM orders").splitlines()) == 22
        assert episode.call("query", sql="SELECT value FROM json_each('[7]')") == "value\n7"
        assert "city" in episode.call("query", sql="PRAGMA table_info(customers)")
        assert episode.call("query", sql="SELECT x'ff' a, CAST(x'ff' AS TEXT) b, NULL c") == "a,b,c\nff,\ufffd,"


@pytest.mark.parametrize(
    "query",
    [
        "DROP TABLE orders",
        "UPDATE sqlite_master SET name = 'x'",
        "CREATE TEMP TABLE t (a)",
        "ATTACH '{tmp}/made.db' AS other",
        "VACUUM INTO '{tmp}/made.db'",
        "PRAGMA writable_schema = ON",
        "SELECT * FROM pragma_database_list",
        "SELECT load_extension('{tmp}/none')",
        "SELECT random()",
        "SELECT 1; SELECT 2",
        "SELECT ?",
        "SELECT '\0'",
        "SELECT '\ud800'",
        "-- nothing",
        "SELECT " + "(" * 5000,
        "SELECT abs(-9223372036854775808)",
        f"{ENDLESS} SELECT count(*) FROM n",
        "WITH RECURSIVE n(s) AS (SELECT 'x' UNION ALL SELECT s || s FROM n) SELECT max(length(s)) FROM n",
        "SELECT zeroblob(50000000)",
        "SELECT instr(hex(zeroblob(9000000)), hex(zeroblob(4000000)) || 'x')",
    ],
    ids=lambda query: ascii(query[:30]),
)
def test_a_forbidden_or_runaway_query_is_a_scored_mistake(env, tmp_path, query):
    episode = env.episode("train-0")
    assert episode.call("query", sql=query.format(tmp=tmp_path)).startswith("Error: ")
    episode.call("write_result", sql=env.tasks["train-0"].config["query"])
    outcome = episode.result()
    assert (outcome.reward, outcome.metrics["failed_queries"]) == (1, 1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "query",
    [
        f'WITH t("{"é" * 5000}") AS (VALUES (1)) SELECT {",".join("*" * 2000)} FROM t',
        "SELECT json_extract('{}', hex(zeroblob(10000000)))",
    ],
    ids=["column names", "error"],
)
def test_a_query_cannot_fill_the_trainers_memory(env, query):
    with env.episode("train-0") as episode:
        episode.next_turn()
        tracemalloc.start()
        try:
            result = episode.call("query", sql=query)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert result.startswith("Error: ")
    assert peak < 5 << 20


def test_an_endless_result_can_be_previewed_but_not_written(env):
    with env.episode("train-0") as episode:
        assert episode.call("query", sql=f"{ENDLESS} SELECT i FROM n").endswith("(more rows follow)")
        assert "at most 10000 rows" in episode.call("write_result", sql=f"{ENDLESS} SELECT i FROM n")


@pytest.mark.parametrize("value", ["char(0)", "char(13)", "'\"'", "''", "1e999", "hex(zeroblob(50000))", "'9e99'"])
def test_any_result_that_is_written_can_be_scored(tmp_path, value):
    with sheet_env(tmp_path, "a\n1\n", query=f"SELECT {value}") as env:
        episode = env.episode("t")
        episode.call("write_result", sql=f"SELECT {value} AS other")
        assert episode.result().reward == 1


def test_a_missed_deadline_is_a_mistake_and_stops_the_query(monkeypatch):
    children = []

    class Watched(sql.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            children.append(self)

    monkeypatch.setattr(sql, "Popen", Watched)
    with AgentEnv.local("sql", tool_timeout=0.3, world_kwargs={"max_steps": 10**15, "cpu_seconds": 999}) as env:
        episode = env.episode("train-0")
        assert episode.call("query", sql=f"{ENDLESS} SELECT count(*) FROM n").startswith("Error: no answer")
        assert episode.result().reward == 0
        assert children[-1].wait(30) != 0


@pytest.mark.parametrize(
    ("query", "ordered", "reward"),
    [
        ("VALUES (2.0), (0.1 + 0.2)", False, 1),
        ("VALUES (2.0), (0.1 + 0.2)", True, 0),
        ("VALUES (0.3), (2), (2)", False, 0),
        ("VALUES (0.3, 1), (2, 1)", False, 0),
    ],
)
def test_how_rows_are_compared(tmp_path, query, ordered, reward):
    with sheet_env(tmp_path, "a\n1\n", query="VALUES (0.3), (2)", ordered=ordered) as env:
        episode = env.episode("t")
        episode.call("write_result", sql=query)
        assert episode.result().reward == reward


def test_csv_columns_get_types_and_names_stay_names(tmp_path):
    with sheet_env(tmp_path, '\ufeffn,x,code,"a""); --"\n1,1.5,007,\n\n2,2,8,b\n', name='my "t".csv') as env:
        query = 'SELECT sum(n) n, sum(x) x, min(code) c, count("a""); --") k FROM "my ""t"""'
        assert env.episode("t").call("query", sql=query) == "n,x,c,k\n3,3.5,007,1"


@pytest.mark.parametrize(("name", "text"), [("t.csv", "a,b\n1\n"), ("t.csv", ""), ("t.db", "not a database " * 99)])
def test_a_broken_file_is_a_fault_that_names_it(tmp_path, name, text):
    with sheet_env(tmp_path, text, name) as env:
        fault = env.episode("t").result().fault
    assert fault.cause == "bad_file"
    assert name in fault.message


@pytest.mark.parametrize(
    ("options", "words"),
    [({"query": None}, "needs config.query"), ({"query": "SELEC"}, "syntax"), ({"name": "result.csv"}, "must stage")],
)
def test_a_task_that_cannot_work_stops_the_run(tmp_path, options, words):
    with sheet_env(tmp_path, "a\n1\n", **options) as env, pytest.raises(SetupError, match=words):
        env.episode("t").result()


def test_every_default_question_is_distinct_and_has_an_answer(env, tmp_path):
    tasks = list(env.tasks.values())
    assert len({task.prompt for task in tasks}) == len(tasks) > 150
    assert {task.split for task in tasks} == {"train", "eval"}
    assert all(file.checksum for file in tasks[0].files)
    with sql.Workspace(tmp_path) as workspace:
        workspace.stage(tasks[0].files)
    path, _ = sql._build_database(tmp_path, "t")
    with contextlib.closing(sqlite3.connect(path)) as database:
        answers = [sql_runner._fetch(database, task.config["query"], 999)["rows"][1:] for task in tasks]
    assert all(rows and rows != [[""]] for rows in answers)
    assert len(set(map(json.dumps, answers))) > 0.8 * len(tasks)


def test_the_shipped_data_is_what_its_script_writes(tmp_path):
    make_sql_data.write(tmp_path)

    def read(path):
        if path.suffix == ".csv":
            return path.read_text()
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            return list(database.iterdump())

    assert {path.name: read(path) for path in tmp_path.iterdir()} == {
        path.name: read(path) for path in DATA.glob("sql_*")
    }


def test_sql_trains_a_grpo_step(env):
    from tests.support.training import call, train

    def script(view):
        right = next(task.config["query"] for task in env.tasks.values() if task.prompt in view.text)
        return call("write_result", sql="DROP TABLE orders" if view.row % 2 else right) if not view.turn else "Done."

    run = train(env, script)
    assert run.rewards == [1, 0, 1, 0]
    assert run.log["grad_norm"] > 0
