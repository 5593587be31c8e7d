"""The folders beside this file hold what users stored with each release, as that release's own code wrote and read it.
`bundles` has task files with their expected tasks, and `project` is a working folder in which `commands.json` was run.
Every later release must open them whole, so never regenerate or edit them: add a folder for a new release instead."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

from agentenv_trl import AgentEnv, SetupError, compare, evaluate, read_traces, report
from agentenv_trl.runs import migrations
from agentenv_trl.runs.games import read_games
from agentenv_trl.runs.identity import Identity
from agentenv_trl.runs.stats import summarize
from agentenv_trl.runs.summaries import identity_in
from tests.support.recipes import ROOT

HERE = Path(__file__).parent
FIRST, SECOND = RELEASES = ("first_release", "second_release")
# The second release names an adapter's base model by its absolute path. This stands for the project's folder there.
MADE_IN = "/where/it/was/made"
CHECKPOINT, LAST_STEP = 2, 4
"""Each run was stopped after step 3, so that step's traces are stored and its weights are not."""


def load(path):
    return json.loads(path.read_bytes())


def stored(pattern):
    """The release and the name of each folder that matches."""
    return [(release, path.name) for release in RELEASES for path in sorted((HERE / release).glob(pattern))]


def cases(pattern):
    return pytest.mark.parametrize(("release", "name"), stored(pattern))


def plain(value):
    return json.loads(json.dumps(value))


def agentenv_trl(*words):
    """The command line, in this process. The first release trained with a recipe's file."""
    with mock.patch.object(sys, "argv", ["agentenv-trl", *map(str, words)]):
        if words[0].endswith(".py"):
            del sys.argv[0]
            runpy.run_path(str(ROOT / words[0]), run_name="__main__")
            return
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("agentenv_trl", run_name="__main__")
    assert not ended.value.code


def give_the_command_again(release, folder, *flags):
    agentenv_trl(*load(HERE / release / "commands.json")[folder].split(), *flags)


@pytest.fixture
def project(release, tmp_path, monkeypatch):
    """A copy of the release's working folder, as if it had been made there. It is the current directory."""
    folder = shutil.copytree(HERE / release / "project", tmp_path / "project")
    for path in folder.rglob("adapter_config.json"):
        path.write_text(path.read_text().replace(MADE_IN, folder.as_posix()))
    monkeypatch.chdir(folder)
    return folder


def test_nothing_is_missing():
    assert [len(stored(each)) for each in ("bundles/*", "project/evaluations/*", "project/runs/*")] == [27, 9, 4]


@pytest.mark.filterwarnings("ignore::UserWarning")
@cases("bundles/*")
def test_a_bundle_gives_the_same_tasks(release, name, tmp_path):
    folder = shutil.copytree(HERE / release / "bundles" / name, tmp_path.resolve() / name)
    with AgentEnv.open(str(folder)) as env:
        tasks = plain([task.model_dump() for task in env.tasks.values()])
    for file in (file for task in tasks for file in task["files"]):
        file["src"] = Path(file["src"]).relative_to(folder).as_posix()
    expected = load(folder / "expected.json")
    assert [task["id"] for task in tasks] == [task["id"] for task in expected]
    for task, wanted in zip(tasks, expected, strict=True):
        # As text, since 1, 1.0 and True are equal in Python. A later release may add fields.
        assert json.dumps({key: task[key] for key in wanted}, sort_keys=True) == json.dumps(wanted, sort_keys=True)


def assert_traces_are(traces, expected):
    assert len(traces) == len(expected)
    for trace, wanted in zip(traces, expected, strict=True):
        fields = {key: getattr(trace, key) for key in wanted}
        fields["transcript"] = {key: getattr(trace.transcript(), key) for key in wanted["transcript"]}
        assert plain(fields) == wanted


@pytest.mark.parametrize("release", RELEASES)
def test_traces_read_as_they_did(release, project):
    for folder, expected in load(HERE / release / "expected_traces.json").items():
        assert_traces_are(read_traces(folder), expected)


def text_of(page):
    return " ".join(re.sub(r"<[^>]*>", " ", page.read_text(encoding="utf-8")).split())


@cases("project/evaluations/*")
def test_the_report_of_an_evaluation_shows_the_figures_of_its_summary(release, name, project):
    folder = project / "evaluations" / name
    summary = load(folder / "summary.json")
    agentenv_trl("report", folder)
    text = text_of(folder / "report.html")
    assert f"{summary['rollouts']} episodes" in text and f"{sum(summary['unscored'].values())} unscored" in text
    assert f"Solve rate {summary['solve_rate']['value']:.1%}" in text
    assert f"Reward {summary['reward']['value']:.3f}" in text
    assert ("Crashed: unknown 2 " in text) == (name == "agent")  # That release stored no type for a crash.


@cases("project/runs/*")
def test_the_report_of_a_stopped_run_shows_its_steps(release, name, project):
    text = text_of(report(f"runs/{name}"))
    assert "14 episodes" in text and "12 train" in text and "3 training steps" in text
    folder = project / "runs" / name
    before = load(folder / "summary.json")["before"]
    first = next(log for log in state_at(folder, CHECKPOINT)["log_history"] if "loss" in log)
    for row, figures in (("eval, step 0 2", before), ("train, step 1 4", first)):
        assert re.search(rf"{row} {figures['solve_rate']:.1%} \S+ to \S+ {figures['reward']:.3f} ", text)
    assert ("Where a training step's time went" in text) == (release == SECOND)  # from steps.csv


@pytest.mark.parametrize("a", RELEASES)
@pytest.mark.parametrize("b", RELEASES)
def test_evaluations_compare_within_a_release_and_across_two(a, b, capsys):
    folders = HERE / a / "project/evaluations/random", HERE / b / "project/evaluations/expert"
    result, summaries = compare(*folders), [load(folder / "summary.json") for folder in folders]
    assert (result.tasks, sorted(result.won), result.lost) == (3, ["005", "006", "007"], [])
    for figure in ("solve_rate", "reward"):
        paired = getattr(result, figure)
        assert [paired.a, paired.b] == pytest.approx([summary[figure]["value"] for summary in summaries])
    agentenv_trl("compare", *folders, "--json")
    assert json.loads(capsys.readouterr().out)["won"] == result.won


@pytest.mark.parametrize("name", ["expert", "random", "unscored", "wordle"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_finished_evaluation_plays_nothing_again(release, name, project, capsys):
    folder = project / "evaluations" / name
    before, traces = load(folder / "summary.json"), (folder / "traces/episodes-rank0.jsonl").read_bytes()
    with pytest.raises(AssertionError):  # Its world cannot be compared, so its figures may not pass for today's.
        give_the_command_again(release, f"evaluations/{name}")
    assert "another evaluation: another release of agentenv_trl began it" in " ".join(capsys.readouterr().err.split())
    give_the_command_again(release, f"evaluations/{name}", "--allow-changes")
    assert (folder / "traces/episodes-rank0.jsonl").read_bytes() == traces
    after = load(folder / "summary.json")
    for figure in ("tasks", "rollouts", "pass_at", "endings", "unscored", "pass_rates"):
        assert after[figure] == before[figure]
    for figure in ("solve_rate", "reward"):  # Their intervals are worked out anew, by today's method.
        assert after[figure]["value"] == before[figure]["value"]


def test_an_old_evaluation_is_compared_on_what_it_stored_in_the_clear():
    agent = HERE / SECOND / "project/evaluations/agent"
    assert "A is from an earlier release" in str(compare(agent, agent))
    stored = load(agent / "eval.json")
    del stored["top_p"]  # The first release had no such setting.
    old = identity_in(migrations.evaluation(stored, agent))
    now = Identity({"top_p": 0.5}, worlds={"Agent": {"the number of train tasks": "4", "the train tasks": "#0"}})
    assert old.changes(now) == ["top_p was 1.0, now 0.5", "the number of train tasks was 3, now 4"]


@cases("project/runs/*")
def test_a_checkpoint_is_played_as_it_was_trained(release, name, project):
    result = evaluate("counter", f"runs/{name}/checkpoint-2", limit=1, rollouts=1, output="played", progress=False)
    assert result.as_trained == {"max_completion_length": 12, "chat_template_kwargs": {"enable_thinking": False}}
    assert result.as_trained.items() <= load(project / "played/eval.json")["settings"].items()
    with pytest.raises(SetupError, match=r"no final model.*checkpoint-2"):
        evaluate("counter", f"runs/{name}")


@cases("project/runs/*")
def test_a_runs_games_are_found_among_its_traces(release, name, project):
    folder = project / "runs" / name
    summary = load(folder / "summary.json")
    assert summarize(read_games(folder, "before")).reward.value == pytest.approx(summary["before"]["reward"])
    assert sorted({trace.step_number for trace in read_traces(folder) if trace.phase == "train"}) == [1, 2, 3]
    with pytest.raises(SetupError, match="has not played its evaluation after GRPO"):
        compare(folder)


def state_at(folder, step):
    return load(folder / f"checkpoint-{step}/trainer_state.json")


def assert_it_resumes(release, name):
    folder = Path("runs", name)
    before, state = load(folder / "summary.json"), state_at(folder, CHECKPOINT)
    expected = load(HERE / release / "expected_traces.json")[f"runs/{name}"]
    traces = [each for each in expected if each["phase"] == "train"]
    give_the_command_again(release, f"runs/{name}")

    after, logs = load(folder / "summary.json"), state_at(folder, LAST_STEP)["log_history"]
    assert (after["steps"], after["after"]["games"]) == (LAST_STEP, 2)
    assert logs[: len(state["log_history"])] == state["log_history"]
    assert [log["step"] for log in logs if "loss" in log] == [1, 2, 3, 4]

    # Traces count steps from 0. Only the step that the checkpoint lacks was played twice.
    played = [trace for trace in read_traces(folder, superseded=True) if trace.phase == "train"]
    assert [trace.step for trace in played[::4]] == [0, 1, 2, 2, 3]
    kept = [trace for trace in read_traces(folder) if trace.phase == "train"]
    assert [(trace.run_number, trace.step) for trace in kept[::4]] == [(1, 0), (1, 1), (1, 2), (1, 3)]
    assert_traces_are(kept[: 4 * CHECKPOINT], traces[: 4 * CHECKPOINT])

    rows = [json.loads(line) for line in (folder / "traces/episodes-rank0.jsonl").read_bytes().splitlines()]
    assert len({tuple(row) for row in rows}) == 1  # `datasets` loads only rows with the same columns.

    # The world's source cannot be compared, so the stored evaluations move to `earlier` and are played again.
    assert after.get("warm_start") == before.get("warm_start")
    (earlier,) = after["earlier"]
    assert earlier["changes"] == []
    for figures in before.keys() & {"base", "before"}:
        assert before[figures].items() <= earlier[figures].items()
    return kept


@cases("project/runs/*")
def test_a_stopped_run_goes_on_from_its_checkpoint(release, name, project):
    traces = assert_it_resumes(release, name)
    if (release, name) == (SECOND, "counter"):
        folder = project / "runs/counter"
        old, new = (
            state_at(folder, step)["stateful_callbacks"]["agentenv_trl.adaptive_sampling"]["streaks"]
            for step in (CHECKPOINT, LAST_STEP)
        )
        assert old == {"002": 1, "004": 1}
        for task_id in old:  # Every group of these tasks has equal rewards, so each one adds to the streak.
            assert new[task_id] == len({trace.group for trace in traces if trace.task_id == task_id})


@pytest.mark.parametrize("name", ["counter", "wordle"])
def test_a_stopped_run_goes_on_after_its_project_has_moved(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / SECOND / "project", tmp_path / "moved"))
    assert_it_resumes(SECOND, name)
