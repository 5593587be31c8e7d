"""`AgentEnv.from_dataset`. The rows are our own, in the shapes of well-known datasets."""

import asyncio
import json
import pickle

import datasets
import httpx
import pandas
import pytest
from trl.rewards import accuracy_reward

from agentenv_trl import AgentEnv, Score, SetupError, WorldError, check, cli, read_traces, tool
from agentenv_trl.runs.identity import Identity, describe_worlds
from tests.support.training import call, train

QUESTION = "Ann has 3 pens, and buys 4. How many has she?"
BODY, ASK = "Ann has 3 pens, and buys 4.", "How many has she?"
ASKED = [{"role": "user", "content": QUESTION}]
SHAPES = {
    "gsm8k": {"question": QUESTION, "answer": "3+4 = <<3+4=7>>7 HIDDEN\n#### 7"},
    "svamp": {"ID": "chal-1", "Body": BODY, "Question": ASK, "Equation": "HIDDEN", "Answer": 7.0, "Type": "Addition"},
    "asdiv": {"body": BODY, "question": ASK, "solution_type": "Addition", "answer": "7 (pens)", "formula": "HIDDEN"},
    "aime": {"ID": "2024-I-1", "Problem": QUESTION, "Solution": "HIDDEN \\boxed{8}", "Answer": "007", "Year": 2024},
    "math": {"problem": QUESTION, "level": "Level 1", "solution": "HIDDEN, so $\\boxed{7}$."},
    "chat": {"messages": [*ASKED, {"role": "assistant", "content": "HIDDEN #### 7"}]},
    "chat as text": {"messages": json.dumps([*ASKED, {"role": "assistant", "content": "HIDDEN #### 7"}])},
    "chat with steps": {
        "messages": [
            *ASKED,
            *({"role": role, "content": "HIDDEN #### 7"} for role in ("assistant", "tool", "assistant")),
        ]
    },
    "names of a task's fields": {"prompt": QUESTION, "answer": 7, "files": "HIDDEN", "seed": "x", "role": 1, "id": 0},
}
WRITERS = {
    "q.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "q.json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "columns.json": lambda frame, path: frame.to_json(path),
    "q.csv": lambda frame, path: frame.to_csv(path),
    "q.csv.gz": lambda frame, path: frame.to_csv(path),
    "q.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "q.parquet": lambda frame, path: frame.to_parquet(path),
}
ROWS = [{"question": f"What is {n} + {n}?", "answer": 2 * n, "level": n} for n in range(1, 9)]


def add(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b


def play(env, reply, task="train-0", calls=()):
    episode = env.episode(task)
    results = [episode.call(name, **arguments) for name, arguments in calls]
    if turn := episode.next_turn():
        turn.end(reply)
    return episode.result(), results


@pytest.mark.parametrize("file", [*WRITERS, None])
@pytest.mark.parametrize("shape", SHAPES)
def test_files_are_read_as_they_come_and_answers_stay_out_of_the_prompt(shape, file, tmp_path):
    rows = [SHAPES[shape]] * 2
    if file:
        WRITERS[file](pandas.DataFrame(rows), tmp_path / file)
    with AgentEnv.from_dataset(tmp_path / file if file else datasets.Dataset.from_list(rows), reward="numeric") as env:
        assert env.dataset["task_id"] == ["train-0", "train-1"]
        assert env.dataset.column_names == ["prompt", "task_id"]
        ((role, text),) = (message.values() for message in env.dataset[0]["prompt"])
        assert (role, " ".join(text.split())) == ("user", QUESTION)
        assert SHAPES[shape].keys() <= env.tasks["train-0"].config.keys()
        assert [play(env, reply)[0].reward for reply in ("She has 7.", "She has 8.")] == [1, 0]


def test_a_csv_cell_is_a_number_only_where_that_loses_nothing(tmp_path):
    (tmp_path / "q.csv").write_text('Q;Price;Count;Big;Note\n"a; b";0.50;1;"1,000";\nc;2;2;7;x\n')
    with AgentEnv.from_dataset(tmp_path / "q.csv", reward="exact", prompt="Q", answer="Price") as env:
        row = {"Q": "a; b", "Price": "0.50", "Count": 1, "Big": "1,000", "Note": None, "answer": "0.50"}
        assert env.tasks["train-0"].config == row


def test_rows_whose_types_change_late_make_one_dataset(monkeypatch):
    class Plain:
        def reset(self, **row) -> None: ...

        def get_reward(self):
            return 0

    monkeypatch.setattr("agentenv_trl.env.catalog._BATCH", 1)
    rows = [{"prompt": ASKED, "x": 1, "tags": []}, {"prompt": ASKED, "x": 1.5, "tags": ["a"], "late": {"b": 1}}]
    with AgentEnv.wrap(Plain, rows) as env:
        assert env.dataset.remove_columns("task_id").to_list() == [rows[0] | {"late": None}, rows[1]]


def test_a_cell_that_is_named_like_a_column_is_no_header(tmp_path):
    (tmp_path / "q.csv").write_text("Text,Kind\nHi.,greeting\nWhy?,question\nGo!,order\n")
    with AgentEnv.from_dataset(tmp_path / "q.csv", reward="exact", prompt="Text", answer="Kind") as env:
        assert [task.config["answer"] for task in env.tasks.values()] == ["greeting", "question", "order"]


def test_a_functions_prompt_loses_its_answer_too_and_a_users_reward_needs_none():
    def exact(reply, row):
        return 1

    rows = [SHAPES["chat"], {"messages": ASKED}]
    with AgentEnv.from_dataset(rows, reward=exact, prompt=lambda row: row["messages"]) as env:
        assert env.dataset["prompt"] == [ASKED, ASKED]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"text": "a", "answer": 1}], {}, "No column is named like a question. Choose from `text`, `answer`"),
        ([{"instruction": "a", "input": "b", "answer": 1}], {}, r"could be made from `instruction`, `input`"),
        ([{"question": "a", "choices": ["b"], "answer": 1}], {}, r"\{question\}\\n\\n\{choices\}"),
        ([{"question": "a", "label": 1, "target": 2}], {}, "The answer could be `label`, `target`"),
        ([{"question": "a", "label": "algebra", "solution": 2}], {}, "The answer could be `label`, `solution`"),
        ([{"question": "a", "A": 1, "B": 2, "C": 3, "answer": "A"}], {}, "made from `question`, `A`, `B`, `C`"),
        ([{"question": "a", "option1": 1, "option2": 2, "answer": 1}], {}, "made from `question`, `option1`"),
        ([{"question": {"stem": "a", "key": 1}, "answer": 1}], {}, "A prompt is text, or messages"),
        ([{"context": "a", **SHAPES["chat"]}], {}, 'Use `prompt="messages"`'),
        ([SHAPES["chat as text"]], {"prompt": "Go on: {messages}"}, 'Use `prompt="messages"`'),
        ([{"messages": "[{'role': 'user'}\n {'role': 'assistant'}]", "answer": 1}], {}, "not valid JSON"),
        ([{"question": "a", "answer": {"text": ["b"]}}], {}, "A grader takes a text, a number or a list"),
        ([{"question": "a", "answer": float("nan")}], {}, "The grader needs an answer"),
        ([{"question": "a", "answer": "#DIV/0!"}], {}, "The grader needs an answer"),
        (ROWS, {"prompt": "{question} {level:.1f}"}, "make `prompt` a function"),
        ([{"question": "a", "gold": 1}], {}, "needs an answer.*answer="),
        ([*ROWS, {"question": "a", "answer": None}], {}, "item 9, field `answer`: The grader needs an answer"),
        ([*ROWS, {"answer": 1}], {}, "item 9, field `question`: It is empty"),
        (ROWS, {"prompt": "{question} {answer}"}, "would show the model its answer"),
        (ROWS, {"prompt": "questoin"}, "Did you mean 'question'"),
        (ROWS, {"prompt": "{question"}, "not a valid template"),
        (ROWS, {"answer": "gold"}, "no such column"),
        (["a", "b"], {}, "A row has named columns"),
        ([], {}, "no tasks"),
        (ROWS, {"reward": None}, "Give a `reward`"),
        (ROWS, {"reward": lambda reply: 1}, r"\(reply, row\)"),
        (ROWS, {"reward": lambda completion_ids, **_: [1]}, "reward_funcs"),
        (ROWS, {"tools": [add, add]}, "same name"),
        (ROWS, {"tools": [lambda a: a]}, "a `def` with a name"),
        (ROWS, {"tools": [3]}, "takes functions"),
        (ROWS, {"max_calls": -1}, "whole number"),
    ],
)
def test_bad_input_is_refused_with_its_fix(rows, options, message):
    with pytest.raises(SetupError, match=message):
        AgentEnv.from_dataset(rows, **{"reward": "numeric"} | options)


@pytest.mark.parametrize("answer", ["2,5", "n/a", "Yes"])
def test_an_answer_that_is_no_number_is_named_once(answer):
    with pytest.warns(UserWarning, match="item 9, field `answer`: .* is no number") as warned:
        AgentEnv.from_dataset([*ROWS, *[{"question": "a", "answer": answer}] * 2], reward="numeric").close()
    assert len(warned) == 1


@pytest.mark.parametrize("prompt", ["{{Level {level}}} {question}", lambda row: f"{{Level 1}} {row['question']}"])
def test_prompts_splits_and_the_system_prompt(prompt):
    rows = {"train": [{"question": "{answer}?", "level": 1, "answer": 5}], "Test": ROWS}
    with AgentEnv.from_dataset(rows, reward="exact", prompt=prompt, system_prompt="Be brief.") as env:
        assert [message["content"] for message in env.dataset[0]["prompt"]] == ["Be brief.", "{Level 1} {answer}?"]
        assert len(env.dataset_for("test")) == 8


def test_several_rewards_in_either_signature():
    def brief(completions, level, **columns):
        return [level[0] / len(completions[0][-1]["content"])]

    def only_for_hard(prompts, level):
        return [1 if level[0] > 5 else None]

    async def polite(reply, row):
        await asyncio.sleep(0)
        return Score(1, metrics={"bows": 2}, reason="Polite.")

    rewards = {"numeric": 1, brief: 0.5, only_for_hard: 1, polite: 0.1}
    with AgentEnv.from_dataset(ROWS, reward=rewards) as env:
        right, wrong = play(env, "4", "train-1")[0], play(env, "1234567", "train-6")[0]
    assert (right.reward, right.solved, right.metrics) == (
        2.1,
        True,
        {"numeric": 1, "brief": 2, "polite": 1, "bows": 2},
    )
    assert (wrong.reward, wrong.solved, wrong.reason.splitlines()[-1]) == (1.6, False, "Polite.")


def test_one_of_trls_own_reward_functions():
    with AgentEnv.from_dataset([{"problem": "Half?", "solution": "$\\frac{1}{2}$"}], reward=accuracy_reward) as env:
        assert [play(env, f"\\boxed{{{answer}}}")[0].reward for answer in ("0.5", "2")] == [1, 0]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "mistakes", "reward"),
    [
        (ZeroDivisionError("no"), (), 1),
        (ConnectionResetError("no"), (), 1),
        (httpx.ConnectError("no"), (), None),
        (WorldError("no"), (), None),
        (KeyError("no"), (ValueError,), 0),
    ],
)
def test_what_a_tool_raises_is_the_models_mistake_unless_it_is_named_a_fault(error, mistakes, reward, is_async):
    def fail() -> str:
        raise error

    async def fail_later() -> str:
        raise error

    function = tool(name="go", mistakes=mistakes)(fail_later if is_async else fail)
    with AgentEnv.from_dataset(ROWS, [function], "numeric", faults=httpx.TransportError) as env:
        outcome, results = play(env, "2", calls=[("go", {})])
    assert (outcome.reward, results) == (reward, ["Error: no" if reward else "The episode is over."])


def test_the_model_may_reply_after_its_last_call_and_not_call_again():
    calls = [("add", {"a": 1, "b": 1})]
    with AgentEnv.from_dataset(ROWS, [add], "numeric", max_calls=2) as env:
        assert play(env, "2", calls=calls * 2)[0].reward == 1
        outcome, results = play(env, "2", calls=calls * 3)
    assert (outcome.reward, outcome.ending, results[-1]) == (0, "max_calls", "Error: You have no calls left.")


def solver(view):
    return f"It is {view.results[0]}" if view.results else call("add", a=1, b=1)


@pytest.mark.parametrize("path", ["lockstep", "eager"])
def test_it_trains_with_tools_and_without(path):
    with AgentEnv.from_dataset(ROWS, [add], "numeric") as env:
        run = train(env, solver, path=path)
        assert run.rewards == [1, 1, 0, 0]
        assert [schema["name"] for schema in run.views[0].tools] == ["add"]
        assert check(env).ok
    with AgentEnv.from_dataset(ROWS, reward="numeric") as env:
        run = train(env, ["4"], path=path)
        assert (run.rewards, run.views[0].tools) == ([0, 0, 1, 1], [])
        assert check(env).ok


def test_trls_own_trainer_needs_a_tool_to_reply_with():
    with AgentEnv.from_dataset(ROWS, [add], "numeric") as env, pytest.raises(SetupError, match="offer_end_turn=True"):
        train(env, ["2"], "trl")
    with AgentEnv.from_dataset(ROWS, [add], "numeric", offer_end_turn=True) as env:
        assert train(env, [call("end_turn", response="2")], "trl").rewards == [1, 1, 0, 0]
        assert pickle.loads(pickle.dumps(env.suites[0].backend)).tools(None)[0].schema["function"]["name"] == "add"


def test_a_change_of_a_reward_function_is_noticed():
    records = []
    for reward in (lambda reply, row: 1, lambda reply, row: 1, lambda reply, row: 2):
        with AgentEnv.from_dataset(ROWS, [add], reward) as env:
            records.append(Identity({}, worlds=describe_worlds(env.suites)))
    assert [bool(records[0].changes(other)) for other in records[1:]] == [False, True]


USERS_FILE = '''
from agentenv_trl import AgentEnv

def double(number: int) -> int:
    """Double it."""
    return 2 * number

def make(**options):
    return AgentEnv.from_dataset("q.jsonl", [double], "numeric", **options)

env = make()
'''
TINY = "--model scratch --warm_start_steps 2 --max_steps 2 --eval_games 4 --base_games 0 --max_completion_length 16"


@pytest.mark.parametrize("source", ["q.jsonl -o reward=numeric -o tools=mine.py:double", "mine.py:make", "mine.py:env"])
def test_every_command_takes_a_table_or_a_users_own_environment(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (tmp_path / "mine.py").write_text(USERS_FILE)
    lines = [f"train {source} {TINY} --output_dir run", f"check {source}", f"eval {source} --model run --limit 2"]
    for line in lines[:1] if source.endswith("env") else lines:  # a command closes the environment that it was given
        with pytest.raises(SystemExit) as exit_:
            cli.main([*line.split(), *["--max-completion-length=8"] * line.startswith("eval")])
        assert exit_.value.code == 0, capsys.readouterr()
    assert "final answer" in read_traces("run")[0].transcript().reason
    assert (tmp_path / "run/report.html").exists()
