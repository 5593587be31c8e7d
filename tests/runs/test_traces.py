import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from datasets import load_dataset

from agentenv_trl import AgentEnv, Call, Ending, Fault, SetupError
from agentenv_trl.inspect.evaluation import evaluate
from agentenv_trl.inspect.reports import report
from agentenv_trl.inspect.training_data import filter_by_pass_rate, good_episodes, sft_from_traces
from agentenv_trl.runs.trace_reader import read_step_seconds, read_teacher_kl, read_traces
from agentenv_trl.runs.trace_writer import TraceWriter
from agentenv_trl.trl.warm_start import sft_dataset
from tests.support.runs import played
from tests.support.training import call, make_trainer, tiny_tokenizer, train
from tests.support.worlds import Counter, counter_tasks

FILE = "episodes-rank0.jsonl"


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_training_writes_each_episode(tmp_path, trainer):
    with AgentEnv.local(Counter, counter_tasks(), trace_dir=tmp_path) as env:
        run = train(env, [call("add", amount=3)], trainer, steps=2)
    traces = read_traces(tmp_path)
    assert [trace.reward for trace in traces] == run.rewards
    assert [(trace.phase, trace.step) for trace in traces] == [("train", 0)] * 4 + [("train", 1)] * 4
    assert len({(trace.group, trace.task_id) for trace in traces}) == 4
    transcript = traces[0].transcript()
    assert transcript.calls[0]["arguments"] == {"amount": 3}
    assert transcript.completion[1]["content"] == "count = 3"
    assert transcript.tools[0]["function"]["name"] == "add"


@pytest.mark.parametrize("order", [1, -1])
def test_datasets_loads_any_mix_of_rows_and_files(tmp_path, monkeypatch, order):
    odd_calls = [
        Call("a", {"x": 1}, "1"),
        Call("b", {"x": [{"y": None}], "z": 2**80}, "\ud800\u2028"),
        Call("a", 7, ""),
    ]
    ranks = [
        [played(fault=Fault("reset_timeout", "late"), calls=[])],
        [played(1, calls=odd_calls, metrics={"m": 1}, step=3, group="g", waited=1, phase="train"), played(None)],
        [played(0.5, calls=[Call("a", {"x": object()}, "2024-01-01")], fault=Fault("tool_error", "no", "a", "trace"))],
    ]
    for rank, episodes in enumerate(ranks):
        monkeypatch.setenv("RANK", str(rank))
        for episode in episodes:
            pickle.loads(pickle.dumps(TraceWriter(tmp_path)))(episode)
    files = sorted(map(str, tmp_path.glob("*.jsonl")))[::order]
    rows = load_dataset("json", data_files=files, split="train", cache_dir=tmp_path / "cache")
    rows = rows.select(sorted(range(len(rows)), key=lambda index: rows[index]["rank"]))
    assert list(rows["rank"]) == [0, 1, 1, 2]
    assert list(rows["has_reward"]) == [False, True, False, False]
    assert [trace.reward for trace in read_traces(tmp_path)] == [None, 1, None, None]
    assert json.loads(rows[1]["calls"])[1]["arguments"] == {"x": [{"y": None}], "z": 2**80}
    assert [trace.fault for trace in read_traces(tmp_path)] == ["reset_timeout", None, "no_score", "tool_error"]


def test_a_kill_loses_no_ended_episode(tmp_path):
    script = f"""
import os, signal
from agentenv_trl import AgentEnv
env = AgentEnv.local("wordle", trace_dir={str(tmp_path)!r})
for number in range(3):
    env.episode(f"train-{{number}}").result()
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert [trace.task_id for trace in read_traces(tmp_path)] == ["train-0", "train-1", "train-2"]


@pytest.mark.parametrize(("whole", "torn"), [(0, 10), (2, 1), (2, 200_000)])
def test_a_torn_line_is_ignored_and_then_removed(tmp_path, whole, torn):
    for _ in range(whole):
        TraceWriter(tmp_path)(played())
    with (tmp_path / FILE).open("a") as file:
        file.write("{" * torn)
    assert len(read_traces(tmp_path)) == whole
    TraceWriter(tmp_path)(played())
    assert len([json.loads(line) for line in (tmp_path / FILE).read_text().splitlines()]) == whole + 1


def test_a_whole_last_line_that_an_editor_left_without_its_newline_is_read_and_kept(tmp_path):
    TraceWriter(tmp_path)(played())
    (tmp_path / FILE).write_text((tmp_path / FILE).read_text().rstrip())
    assert len(read_traces(tmp_path)) == 1
    TraceWriter(tmp_path)(played())
    assert len(read_traces(tmp_path)) == 2


def test_a_full_disk_is_reported_and_costs_no_reward(tmp_path):
    script = f"""
import resource
from agentenv_trl import AgentEnv
env = AgentEnv.local("wordle", trace_dir={str(tmp_path)!r})
def play():
    episode = env.episode("train-0")
    episode.call("guess", word=episode.task.config["secret"])
    print(episode.result().reward)
hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
for limit in (hard, 2000, 2000, hard):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
    play()
"""
    done = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1.0"] * 4
    assert "Could not write a trace" in done.stderr
    assert "2 lost so far" in done.stderr
    assert len([json.loads(line) for line in (tmp_path / FILE).read_text().splitlines()]) == 2


def test_writers_can_share_a_file(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: TraceWriter(tmp_path)(played(task_id=str(n), reply="x" * 50_000)), range(40)))
    assert sorted(int(trace.task_id) for trace in read_traces(tmp_path)) == list(range(40))


def test_a_resumed_run_replaces_the_steps_that_it_repeats(tmp_path):
    for reward, steps, evaluations in ((0, range(5), [0, 4]), (1, range(2, 4), [4])):
        writer = TraceWriter(tmp_path)
        for phase, step in [*(("train", step) for step in steps), *(("eval", step) for step in evaluations)]:
            writer(played(reward, phase=phase, step=step, group="g"))
    kept = {(trace.phase, trace.step): trace.reward for trace in read_traces(tmp_path)}
    assert kept == {("train", 0): 0, ("train", 1): 0, ("train", 2): 1, ("train", 3): 1, ("eval", 0): 0, ("eval", 4): 1}
    assert len(read_traces(tmp_path)) == 6
    assert len(read_traces(tmp_path, superseded=True)) == 10


def test_a_run_that_goes_back_drops_the_evaluations_of_later_weights(tmp_path):
    for steps in (range(9), range(3, 5)):
        writer = TraceWriter(tmp_path)
        for step in steps:
            writer(played(phase="train", step=step, group="g"))
            writer(played(phase="eval", step=step + 1, group="g"))
    assert [trace.step for trace in read_traces(tmp_path) if trace.phase == "eval"] == [1, 2, 3, 4, 5]


def write_run(writer, reward, steps, evaluations=()):
    for step, phase in sorted([*((step, "eval") for step in evaluations), *((step, "train") for step in steps)]):
        writer(played(reward, phase=phase, step=step, group=f"{step}-0-0"))


@pytest.mark.parametrize("same_writer", [False, True])
def test_a_fresh_run_hides_no_earlier_one_and_is_reported_apart(tmp_path, same_writer):
    first = TraceWriter(tmp_path)
    write_run(first, 0, range(4), [0, 4])
    second = first if same_writer else TraceWriter(tmp_path)
    write_run(second, 1, [], [0])
    write_run(second if same_writer else TraceWriter(tmp_path), 1, range(3))
    write_run(TraceWriter(tmp_path), 1, range(2, 4), [4])
    traces = read_traces(tmp_path)
    assert [(trace.run_number, trace.reward) for trace in traces] == [(1, 0)] * 6 + [(2, 1)] * 6
    assert len({(trace.phase, trace.group) for trace in traces}) == 12
    page = report(tmp_path).read_text()
    assert ("W (run 1)" in page, "W (run 2)" in page) == (True, True)


def test_a_second_run_on_more_ranks_is_one_run(tmp_path, monkeypatch):
    write_run(TraceWriter(tmp_path), 0, range(2))
    writers = [TraceWriter(tmp_path), TraceWriter(tmp_path)]
    for step in range(2):
        for rank, writer in enumerate(writers):
            monkeypatch.setenv("RANK", str(rank))
            write_run(writer, 1, [step])
    assert [(trace.run_number, trace.reward) for trace in read_traces(tmp_path)] == [(1, 0)] * 2 + [(2, 1)] * 4


def test_runs_that_write_at_the_same_time_are_both_kept(tmp_path):
    writers = [TraceWriter(tmp_path), TraceWriter(tmp_path)]
    for step in range(3):
        for reward, writer in enumerate(writers):
            write_run(writer, reward, [step])
    assert [(trace.run_number, trace.reward) for trace in read_traces(tmp_path)] == [(1, 0), (2, 1)] * 3


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_two_real_runs_share_a_folder(tmp_path, trainer):
    for _ in range(2):
        with AgentEnv.local(Counter, counter_tasks(), trace_dir=tmp_path) as env:
            train(env, [call("add", amount=3)], trainer, steps=2)
    assert [trace.run_number for trace in read_traces(tmp_path)] == [1] * 8 + [2] * 8


def test_ids_alone_say_which_steps_were_played_again_on_any_rank(tmp_path, monkeypatch):
    attempts = [("a", "a1", range(4), 1), ("b", "b1", range(1), 2), ("a", "a2", range(2, 4), 2), ("a", "a3", [2], 1)]
    for rank in (1, 0):  # The order in time says nothing.
        monkeypatch.setenv("RANK", str(rank))
        for run, attempt, steps, ranks in attempts:
            for step in steps if rank < ranks else ():
                TraceWriter(tmp_path)(played(phase="train", step=step, group="g", run=run, attempt=attempt))
    kept = [(trace.run_number, trace.attempt, trace.step) for trace in read_traces(tmp_path)]
    assert kept == [(1, "a1", 0), (1, "a1", 1), (2, "b1", 0), (1, "a3", 2), (2, "b1", 0)]


def test_a_checkpoint_carries_its_run_to_the_trainer_that_resumes_it(tmp_path):
    with AgentEnv.local(Counter, counter_tasks(), trace_dir=tmp_path / "traces") as env:
        for resume in (None, str(tmp_path / "checkpoint-1")):
            options = {"steps": 2, "save_strategy": "steps", "save_steps": 1, "output_dir": str(tmp_path)}
            trainer = make_trainer(env, [call("add", amount=3)], **options)
            trainer.evaluate(env.dataset.select(range(2)))
            trainer.train(resume_from_checkpoint=resume)
        trainer.train()
    traces = [trace for trace in read_traces(tmp_path) if trace.phase == "train"][::4]
    assert [(trace.run_number, trace.step) for trace in traces] == [(1, 0), (1, 1), (2, 0), (2, 1)]
    assert (len({trace.run for trace in traces}), len({trace.attempt for trace in traces})) == (2, 3)


def test_unreadable_traces_are_explained(tmp_path, caplog):
    with pytest.raises(SetupError, match="no traces below"):
        read_traces(tmp_path)
    (tmp_path / FILE).write_bytes(b"\xff\x00\n[1]\n{}\n")
    TraceWriter(tmp_path)(played())
    assert len(read_traces(tmp_path)) == 1
    assert "left out 3 lines" in caplog.text
    (tmp_path / FILE).write_text('{"version": 4}\n')
    with pytest.raises(SetupError, match="version 4"):
        read_traces(tmp_path)


def test_only_good_whole_training_episodes_are_exported(tmp_path):
    writer = TraceWriter(tmp_path)
    for episode in (
        played(1, text="won"),
        played(1, text="won"),
        played(0.6, text="close"),
        played(1, text="held out", split="eval"),
        played(1, text="cut", ending=Ending.TOKEN_BUDGET),
        played(1, text="idle", calls=[]),
        played(text="broke", fault=Fault("tool_error", "no")),
    ):
        writer(episode)

    def prompts(**options):
        return [conversation["messages"][0]["content"] for conversation in good_episodes(tmp_path, **options)]

    assert prompts() == ["won"]
    assert prompts(min_reward=0, split=None) == ["close", "held out", "won"]
    with pytest.raises(SetupError, match="min_reward"):
        prompts(min_reward=2)


def test_exported_episodes_have_the_tokens_of_training(tmp_path):
    with AgentEnv.local(Counter, counter_tasks(), trace_dir=tmp_path) as env:
        rollout = train(env, [call("add", amount=1), call("add", amount=2)]).rollouts[0]
    options = {"enable_thinking": False}
    (row,) = sft_from_traces(tmp_path, tiny_tokenizer(), chat_template_kwargs=options)
    assert row["input_ids"] == (rollout.prompt_ids + rollout.ids)[: len(row["input_ids"])]
    assert tiny_tokenizer().decode([label for label in row["labels"] if label >= 0]).count("</tool_call>") == 2
    assert row == sft_dataset(good_episodes(tmp_path), tiny_tokenizer(), options)[0]


def test_pass_rates_filter_a_dataset(tmp_path):
    rewards = {"to-3": [1, 1], "to-4": [1, 0], "to-5": [0, 0], "to-6": [0.1, 0.4]}
    for task_id, group in rewards.items():
        for reward in group:
            TraceWriter(tmp_path)(played(reward, task_id=task_id))
    TraceWriter(tmp_path)(played(task_id="to-3", fault=Fault("tool_error", "no")))
    with AgentEnv.local(Counter, counter_tasks(5)) as env:
        assert list(filter_by_pass_rate(env, tmp_path)["task_id"]) == ["to-4", "to-6"]
        assert list(filter_by_pass_rate(env.dataset, tmp_path, low=0.5)["task_id"]) == ["to-3", "to-4"]
        assert list(filter_by_pass_rate(env, tmp_path, 0.1, 0.9, keep_unplayed=True)["task_id"]) == ["to-4", "to-7"]
        with pytest.raises(SetupError, match="No task is left"):
            filter_by_pass_rate(env, tmp_path, 0.6, 0.7)
    with pytest.raises(SetupError, match="split='train'"):
        filter_by_pass_rate("wordle", evaluate("wordle", policy="random", limit=1, progress=False))


def test_each_step_logs_where_its_time_went_and_the_report_shows_it(tmp_path):
    with AgentEnv.local(Counter, counter_tasks(), trace_dir=tmp_path) as env:
        log = train(env, [call("add", amount=3)], steps=2, path="eager").log
    logged = [log[f"{name}_seconds"] for name in ("generation", "world_wait", "learning")]
    assert read_step_seconds(tmp_path)[1] == pytest.approx(logged, abs=1e-5)
    assert 0 < min(logged) < sum(logged) < log["step_time"] + log["learning_seconds"]
    with open(tmp_path / "steps.csv", "a") as file:
        file.write("1,2,0.")
    assert list(read_step_seconds(tmp_path)) == [0, 1]
    page = report(tmp_path).read_text()
    assert all(f"<td>{part}</td>" in page for part in ("Generation", "Waiting for worlds", "Learning"))


def test_the_first_version_of_the_steps_opens_and_goes_on_with_a_teacher(tmp_path):
    (tmp_path / "steps.csv").write_text("version,step,generation,waiting,learning\n1,0,1.0,2.0,3.0\n")
    assert (read_step_seconds(tmp_path), read_teacher_kl(tmp_path)) == ({0: [1, 2, 3]}, {})
    seconds = {"generation": 4, "waiting": 5, "learning": 6}
    for step, more in ((1, {"teacher_kl": 0.5}), (2, {"teacher_kl": 0.25}), (2, {})):
        TraceWriter(tmp_path).write_step(step, seconds | more)
    assert read_step_seconds(tmp_path) == {0: [1, 2, 3], 1: [4, 5, 6], 2: [4, 5, 6]}
    assert read_teacher_kl(tmp_path) == {1: 0.5}
    assert {line.count(",") for line in (tmp_path / "steps.csv").read_text().splitlines()} == {5}


def test_steps_of_an_unknown_form_are_left_as_they_are(tmp_path):
    later = "version,step,generation,waiting,learning,teacher_kl,more\n3,0,1.0,2.0,3.0,,4\n"
    (tmp_path / "steps.csv").write_text(later)
    TraceWriter(tmp_path).write_step(1, {"generation": 4, "waiting": 5, "learning": 6})
    assert [file.read_text() for file in tmp_path.iterdir()] == [later]
