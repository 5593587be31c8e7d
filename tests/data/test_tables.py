"""A table gives the graders the answers that its author meant."""

import datasets
import pytest

from agentenv_trl import AgentEnv, SetupError

GASES = ["Neon", "Argon", "Helium", "Xenon"]
MMLU = {"question": "Which is lightest?", "choices": GASES, "answer": 2}
LAYOUTS = {
    "index": MMLU,
    "letter": MMLU | {"answer": "C"},
    "text": MMLU | {"answer": "Helium"},
    "columns": {"question": MMLU["question"], **dict(zip("ABCD", GASES, strict=True)), "answer": "c"},
    "two lists": MMLU | {"choices": {"label": list("ABCD"), "text": GASES}, "answer": "C"},
    "own letters": {
        "question": MMLU["question"],
        "options": [f"{letter}){gas}" for letter, gas in zip("ABCD", GASES, strict=True)],
        "answer": "C",
    },
}
REPLIES = {
    "C": 1,
    "ANSWER: $C$": 1,
    "Answer: C) Helium": 1,
    "The answer is C. Option A is a trap.": 1,
    "The answer is (c), because Neon is heavier.": 1,
    "The correct answer is option C.": 1,
    r"\boxed{\text{helium}}": 1,
    "The correct option is C.": 1,
    "Answer: Helium (C)": 1,
    "Neon is heavier.\n\n**C. Helium**": 1,
    "### Final Answer\n\nC \u2705": 1,
    "Answer: C) Helium, D) Xenon": 0,
    "C. Helium or Neon": 0,
    "Answer: C. Neon, a noble gas": 0,
    "C is incorrect.": 0,
    "Answer: C (Helium) and D (Xenon)": 0,
    "Answer: A": 0,
    "Answer: C) Neon": 0,
    "Answer: C or D": 0,
    "Answer: C, D": 0,
    "The answer is C. Or maybe D.": 0,
    "Helium or Neon": 0,
    "C) Helium\nD) Xenon": 0,
    "C programs are fast.": 0,
    "": 0,
}


def reward_of(env, reply, task="train-0"):
    episode = env.episode(task)
    episode.next_turn().end(reply)
    return episode.result().reward


def answers(env):
    return [task.config["answer"] for task in env.tasks.values()]


@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_choice_shows_the_letters_and_pays_the_one_right_choice(row):
    with AgentEnv.from_dataset([row], reward="choice") as env:
        assert env.dataset["prompt"][0][0]["content"] == "Which is lightest?\n\nA. Neon\nB. Argon\nC. Helium\nD. Xenon"
        assert {reply: reward_of(env, reply) for reply in REPLIES} == REPLIES


def test_a_reply_may_be_the_index_unless_the_choices_are_numbers():
    rows = [MMLU, MMLU | {"choices": [5, 7, 9, 11]}, MMLU | {"choices": ["aa", "AA", "Aa"]}]
    with AgentEnv.from_dataset(rows, reward="choice", prompt="{question} {choices}") as env:
        assert [reward_of(env, "2", "train-0"), reward_of(env, "2", "train-1"), reward_of(env, "9", "train-1")] == [
            1,
            0,
            1,
        ]
        assert [reward_of(env, reply, "train-2") for reply in ("Aa", "AA")] == [1, 0]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (MMLU, {"reward": "exact"}, 'reward="choice"'),
        (MMLU, {"reward": "exact", "prompt": "{question} {choices}"}, 'indexes of the choices. Pass `reward="choice"`'),
        (MMLU | {"answer": 4}, {}, "names none of its choices"),
        (MMLU | {"answer": "Radon"}, {}, "names none of its choices"),
        (MMLU | {"answer": "2"}, {"reward": "exact", "prompt": "question"}, "indexes of the choices"),
        (MMLU | {"choices": [1, 2, 3, 4]}, {}, "indexes or their texts"),
        ({"question": "?", "answer": "A"}, {}, "needs a column `choices`"),
        ({"question": "?", "gold": {"a": 1}}, {"reward": "exact", "answer": "gold.b"}, "There is no `b` in"),
        ({"gold": {"a": 1}}, {"reward": "exact", "answer": "gold.a", "prompt": "gold"}, "show the model its answer"),
    ],
)
def test_an_answer_that_cannot_be_graded_is_refused(row, options, message):
    with pytest.raises(SetupError, match=message):
        AgentEnv.from_dataset([row], **{"reward": "choice"} | options)


@pytest.mark.parametrize("answer", ["reward_model.ground_truth", lambda row: row["reward_model"]["ground_truth"]])
def test_the_answer_may_lie_inside_a_column(answer, tmp_path):
    row = {"prompt": [{"role": "user", "content": "6 * 7?"}], "reward_model": {"ground_truth": "42", "style": "rule"}}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "verl.parquet")
    with AgentEnv.from_dataset(tmp_path / "verl.parquet", reward="numeric", answer=answer) as env:
        assert reward_of(env, "#### 42") == 1


@pytest.mark.parametrize("as_file", [False, True])
def test_a_class_label_is_graded_by_its_name(as_file, tmp_path):
    rows = datasets.Dataset.from_dict({"question": ["Good?", "Bad?"], "label": ["yes", "no"]}).class_encode_column(
        "label"
    )
    rows.to_parquet(tmp_path / "rows.parquet")
    with AgentEnv.from_dataset(tmp_path / "rows.parquet" if as_file else rows, reward="exact") as env:
        assert answers(env) == ["yes", "no"]


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ([{"choices": ["x", "", "z", "w"], "answer": 2}], ["C"]),
        ([{"choices": ["O", "A", "B", "AB"], "answer": each} for each in ("A", "AB")], ["B", "D"]),
        ([{"option1": "this", "option2": "that", "answer": "1"}], ["1"]),
        ([{"choices": [1, 2, 3], "answer": each} for each in (2, 0)], ["C", "A"]),
        ([{"choices": [1, 2, 30], "answer": each} for each in (2, 30)], ["B", "C"]),
    ],
)
def test_all_rows_answers_are_read_in_the_one_way_that_fits_them(rows, labels):
    with AgentEnv.from_dataset([row | {"question": "?"} for row in rows], reward="choice", prompt="question") as env:
        assert answers(env) == labels
        assert all(
            f"{label}. " in prompt[0]["content"] for label, prompt in zip(labels, env.dataset["prompt"], strict=True)
        )


def test_columns_that_are_only_named_like_choices_are_no_choices():
    row = {"a": 1, "b": -5, "c": 6, "answer": 2}
    with AgentEnv.from_dataset([row], reward="numeric", prompt="The lower root of {a}x^2 + {b}x + {c}?") as env:
        assert reward_of(env, "2") == 1


def test_a_datasets_transform_is_applied():
    rows = datasets.Dataset.from_dict({"n": [3]}).with_transform(
        lambda batch: {"question": [f"Double {n}." for n in batch["n"]], "answer": [2 * n for n in batch["n"]]}
    )
    with AgentEnv.from_dataset(rows, reward="numeric") as env:
        assert (env.dataset["prompt"][0][0]["content"], answers(env)) == ("Double 3.", [6])


def test_a_spreadsheet_keeps_its_splits_and_decimal_commas_and_loses_its_total(tmp_path):
    (path := tmp_path / "sheet.csv").write_text(
        "Question;Answer;Split\nAn eighth?;0,125;Train\nTwo?;2;TEST\nTotal;2,125;\n"
    )
    with (
        pytest.warns(UserWarning, match="line 4: The row `Total`"),
        AgentEnv.from_dataset(path, reward="numeric") as env,
    ):
        assert (list(env.tasks), answers(env)) == (["train-0", "test-0"], [0.125, 2])
        assert [reward_of(env, reply) for reply in ("1/8", "125")] == [1, 0]


@pytest.mark.parametrize("cells", [["1,200", "3"], ["1.200", "3"], ["(3)", "4"], ["3-", "4"]])
def test_an_answer_that_can_be_read_in_two_ways_is_refused(cells, tmp_path):
    (path := tmp_path / "sheet.csv").write_text("question;answer\n" + "".join(f"How much?;{cell}\n" for cell in cells))
    with pytest.raises(SetupError, match=r"line 2.*two different numbers"):
        AgentEnv.from_dataset(path, reward="numeric")


@pytest.mark.parametrize("cell", ["1.250,5", "1\u00a0250,5"])
def test_thousands_before_a_decimal_comma_are_read(cell, tmp_path):
    (path := tmp_path / "sheet.csv").write_text(f"question;answer\nHalf of 2501?;{cell}\n", encoding="utf-8")
    with AgentEnv.from_dataset(path, reward="numeric") as env:
        assert answers(env) == [1250.5]
