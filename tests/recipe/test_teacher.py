"""`train --teacher`, with tiny real models and with servers on loopback."""

import gc
import itertools
import json
import re
import shutil
import subprocess
import sys
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import pytest

from agentenv_trl import AgentEnv, Ending, Fault, Score, SetupError, Task, evaluate, read_traces
from agentenv_trl.chat import client
from agentenv_trl.chat.models import load_config_and_tokenizer
from agentenv_trl.chat.vision import Vision
from agentenv_trl.recipe import Run, configure
from agentenv_trl.recipe import teacher as teacher_module
from agentenv_trl.recipe import warm_start as warm_start_module
from agentenv_trl.recipe.best_games import TrainingTasks, best_games, read_games
from agentenv_trl.recipe.evaluations import evaluation_rows
from agentenv_trl.runs.trace_reader import read_teacher_kl
from agentenv_trl.runs.trace_writer import TraceWriter
from agentenv_trl.trl.warm_start import IMAGES, sft_dataset
from tests.agent.support import ask, said
from tests.recipe.test_train_command import command, flags, summary
from tests.support.chat_server import chat_server, refusal
from tests.support.distillation import teacher_model, teacher_server
from tests.support.ranks import run_two_ranks
from tests.support.recipes import ROOT, SMALL
from tests.support.runs import Echo, played
from tests.support.training import tiny_tokenizer
from tests.support.vision import smolvlm
from tests.support.worlds import WAIT, Counter, counter_tasks

SIZES = SMALL | {"base_games": 0, "eval_games": 2, "per_device_train_batch_size": 2}
GAMES = 12


def questions(numbers):
    return [{"question": f"Say {number}.", "answer": number} for number in numbers]


def table(train=range(GAMES), test=(90, 91), **settings):
    return AgentEnv.from_dataset({"train": questions(train), "test": questions(test)}, reward="numeric", **settings)


def asked(request):
    return int(re.search(r"\d+", request["messages"][-1]["content"])[0])


def provider(request):
    """Like OpenAI, it has only a chat API, and refuses vLLM's fields. It is right about even numbers."""
    if "messages" not in request:
        return refusal(404, "Cannot POST /v1/completions?key=hush")
    if "chat_template_kwargs" in request:
        return refusal(400, "Unrecognized request argument supplied: chat_template_kwargs")
    return "No idea." if asked(request) % 2 else str(asked(request))


def games_in(server):
    return [each for each in server.requests if "messages" in each and "chat_template_kwargs" not in each]


def url_of(server):
    return f"{server.options['base_url']}#mock"


def warm_start(env, folder, **settings):
    settings |= {"output_dir": str(folder)} if folder else {}
    with env, Run(env, *configure("taught", **SIZES | settings)) as run:
        run.warm_start()
        return run


def prompts(games):
    return sorted(game["messages"][0]["content"] for game in games)


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps({"train": questions(range(GAMES)), "test": questions([90, 91])}))
    return [tmp_path / "rows.json", "-o", "reward=numeric"]


def test_a_provider_gives_a_warm_start_and_its_secrets_are_not_stored(rows, tiny, tmp_path, capsys):
    with chat_server(provider) as server:
        url = url_of(server).replace("//", "//me:hush@").replace("#", "?key=hush#")
        words = [
            "train",
            *rows,
            *flags(**SIZES | {"base_games": 2}, model=tiny, teacher=url, output_dir=tmp_path / "run"),
        ]
        assert command(*words) == 0
    printed = capsys.readouterr().out
    assert sorted(map(asked, games_in(server))) == list(range(GAMES))
    assert f"The teacher {url_of(server)} plays 12 games" in printed
    assert "GRPO does not distil from it, because its server does not score a prompt" in printed
    assert "read 360 tokens and wrote 120" in printed and "6 of 12 games were won" in printed
    assert summary(tmp_path / "run")["warm_start"]["games"] == 6
    stored = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert b"hush" not in stored and "hush" not in printed
    assert len(read_traces(tmp_path / "run/teacher_games")) == GAMES
    assert {trace.step for trace in read_traces(tmp_path / "run")} == {0, 1, 2}, "the report is the student's alone"
    assert command(*words, "--max_steps", 3) == 0, "it goes on without the server"
    assert command(*words, "--teacher", url.replace("#mock", "#other")) == 2
    assert "holds another run (teacher was" in capsys.readouterr().err


def test_later_runs_pay_only_for_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with chat_server(provider) as server:
        warm_start(table(), None, teacher=url_of(server), teacher_games=4)
        second = warm_start(table(), None, teacher=url_of(server), teacher_games=8, max_completion_length=32)
        assert (second.folder.name, len(games_in(server))) == ("taught-2", 8)
        warm_start(table(), "elsewhere", teacher=url_of(server), warm_start_traces="outputs")
        assert sorted(map(asked, games_in(server))) == list(range(GAMES))
        warm_start(table(), None, teacher=url_of(server).replace("#mock", "#other"))
        assert len(games_in(server)) == 2 * GAMES


def games_for(env, **settings):
    """The games of a run in the next numbered folder, without the training on them."""
    with env, Run(env, *configure("taught", **SIZES | settings)) as run:
        return run._warm_start.games


def test_a_game_that_was_cut_off_is_played_with_its_own_seed_although_later_ones_had_ended(tmp_path):
    with chat_server(provider) as server:
        settings = {"teacher": url_of(server), "teacher_games": 4, "output_dir": str(tmp_path)}
        games_for(table(train=[100]), **settings)
        (file,) = tmp_path.glob("teacher_games/*/*.jsonl")
        kept = [line for line in file.read_text().splitlines(keepends=True) if json.loads(line)["rollout"] >= 2]
        file.write_text("".join(kept))
        games_for(table(train=[100]), **settings)
    assert sorted(json.loads(line)["rollout"] for line in file.read_text().splitlines()) == [0, 1, 2, 3]
    assert len(games_in(server)) == 6


@pytest.mark.parametrize("runner", ["threads", "processes"])
def test_a_new_row_or_another_seed_pays_for_no_game_again(runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with chat_server(provider) as server:
        first = games_for(table(train=range(100, 300, 2), runner=runner), teacher=url_of(server))
        assert games_for(table(train=range(100, 300, 2)), teacher=url_of(server), seed=1) == first
        assert games_for(table(train=range(98, 300, 2)), teacher=url_of(server)) == first
    assert len(games_in(server)) == len(first) == GAMES


def test_a_server_elsewhere_is_known_by_its_url_and_a_local_one_by_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with chat_server(provider) as first, chat_server(provider) as second:
        for server in (first, second):
            games_for(table(), teacher=url_of(server))
        assert (len(games_in(first)), len(games_in(second))) == (GAMES, 0)
        monkeypatch.setattr(teacher_module, "is_loopback", lambda host: False)
        for url in (url_of(first), url_of(second), url_of(second).replace("#", "?key=new#")):
            games_for(table(), teacher=url)
        assert (len(games_in(first)), len(games_in(second))) == (2 * GAMES, GAMES)


def needs_a_file(reply, row):
    return float(Path("right.txt").read_text())


def test_crashed_games_are_played_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with chat_server(provider) as server:
        settings = {"teacher": url_of(server), "teacher_games": 4}
        with pytest.raises(SetupError, match=r"No game for the warm start was scored: .*FileNotFoundError"):
            games_for(AgentEnv.from_dataset(questions(range(4)), reward=needs_a_file), **settings)
        Path("right.txt").write_text("1")
        assert len(games_for(AgentEnv.from_dataset(questions(range(4)), reward=needs_a_file), **settings)) == 4


@pytest.mark.slow
def test_a_kill_loses_no_game_that_had_ended(rows, tmp_path):
    numbers, killed = itertools.count(), threading.Event()

    def first_game_hangs(request):
        if "messages" in request and "chat_template_kwargs" not in request and next(numbers) == 0:
            killed.wait(4 * WAIT)
        return provider(request)

    with chat_server(first_game_hangs) as server:
        words = ["train", *rows, *flags(**SIZES, teacher=url_of(server), output_dir=tmp_path / "run")]
        program = [sys.executable, "-m", "agentenv_trl", *map(str, words), "--disable_tqdm", "false"]
        with subprocess.Popen(program, cwd=ROOT) as process:
            files = (tmp_path / "run/teacher_games").glob
            while process.poll() is None and sum(file.read_text().count("\n") for file in files("*/*")) < GAMES - 1:
                killed.wait(0.05)
            process.kill()
        killed.set()
        hung = asked(games_in(server)[0])
        assert command(*words) == 0
    assert [asked(each) for each in games_in(server)[GAMES:]] == [hung]
    assert summary(tmp_path / "run")["warm_start"]["games"] == 6


def test_unscored_games_are_played_again(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_BACKOFF", lambda state: 0)
    is_down = True
    with chat_server(lambda request: refusal(503, "Resting.") if is_down else provider(request)) as server:
        with pytest.raises(SetupError, match=r"No game for the warm start was scored: .*Resting"):
            warm_start(table(), tmp_path, teacher=url_of(server))
        is_down = False
        assert warm_start(table(), tmp_path, teacher=url_of(server)).summary["warm_start"]["games"] == 6


def test_a_teacher_that_wins_nothing_stops_the_run(tmp_path):
    with chat_server(provider) as server, pytest.raises(SetupError, match=r"won no whole game of 12.*reply 12") as stop:
        warm_start(table(train=[1, 3]), tmp_path, teacher=url_of(server))
    (kept,) = (tmp_path / "teacher_games").iterdir()
    assert f"delete {kept}." in str(stop.value)
    assert not (tmp_path / "warm_start").exists()


@pytest.mark.parametrize("runner", ["threads", "processes"])
def test_no_held_out_question_is_played(runner, tmp_path):
    with chat_server(provider) as server:
        warm_start(table(train=[2, 4, 90], runner=runner), tmp_path, teacher=url_of(server))
    assert set(map(asked, games_in(server))) == {2, 4}


def test_an_endless_stream_is_taught(tmp_path):
    env = AgentEnv.from_dataset(lambda index: questions([index])[0], reward="numeric")
    with chat_server(provider) as server:
        assert warm_start(env, tmp_path, teacher=url_of(server)).summary["warm_start"]["games"] == 6


def with_helper(task, endpoint):
    first = said(ask(endpoint, task.messages))
    helper = said(ask(endpoint, [{"role": "user", "content": "Say 8."}]))
    ask(endpoint, [*task.messages, first, {"role": "user", "content": f"Say {helper['content']}0."}])
    return float(first["content"] == task.id)


def test_an_agent_is_taught_with_all_its_conversations(tmp_path, monkeypatch):
    datasets, supervise = [], warm_start_module.supervise
    monkeypatch.setattr(
        warm_start_module, "supervise", lambda load, rows, *rest: datasets.append(rows) or supervise(load, rows, *rest)
    )
    env = AgentEnv.agent(with_helper, [Task(id=str(number), prompt=f"Say {number}.") for number in (1, 2)])
    with chat_server(provider) as server:
        warm_start(env, tmp_path, teacher=url_of(server), teacher_games=2, max_completion_length=200)
    contents = [[message["content"] for message in row["messages"]] for row in datasets[0]]
    assert contents == [["Say 2.", "2", "Say 80.", "80"], ["Say 8.", "8"]]


def test_the_teacher_and_the_warm_start_get_an_agents_planned_budget(tiny, tmp_path, monkeypatch):
    def stop_at_the_rows(games, tokenizer, template, vision, budget, context):
        raise InterruptedError(budget)

    monkeypatch.setattr(warm_start_module, "sft_dataset", stop_at_the_rows)
    env = AgentEnv.agent(with_helper, [Task(id="2", prompt="Say 2.")])
    with chat_server(provider) as server, env:
        settings = {"model_name_or_path": str(tiny), "teacher": url_of(server), "teacher_games": 1, "use_cpu": True}
        with Run(env, *configure("test", output_dir=str(tmp_path), **settings)) as run:
            with pytest.raises(InterruptedError) as stopped:
                run.warm_start()
            budget = run._plan().config.max_completion_length
    assert stopped.value.args == (budget,) and games_in(server)[0]["max_tokens"] == budget > 768


def test_a_local_teacher_with_other_tokens_plays_and_is_freed_before_the_student_loads(tiny, tmp_path, monkeypatch):
    with chat_server(lambda request: "7" if "messages" in request else provider(request)) as server:
        sevens = [{"question": f"Question {number}?", "answer": 7} for number in range(4)]
        settings = {"teacher": url_of(server), "warm_start_steps": 40}
        teacher = warm_start(AgentEnv.from_dataset(sevens, reward="numeric"), tmp_path / "first", **settings).folder
    loaded, load_model, supervise = [], teacher_module.load_model, warm_start_module.supervise

    def load(*arguments, **keywords):
        loaded.append(weakref.ref(model := load_model(*arguments, **keywords)))
        return model

    def supervise_alone(*arguments):
        assert [each() for each in loaded] == [None], gc.get_referrers(loaded[0]())
        return supervise(*arguments)

    monkeypatch.setattr(teacher_module, "load_model", load)
    monkeypatch.setattr(warm_start_module, "supervise", supervise_alone)
    settings = {"model_name_or_path": str(tiny), "teacher": teacher / "warm_start"}
    run = warm_start(AgentEnv.from_dataset(sevens, reward="numeric"), tmp_path / "second", **settings)
    assert "is not the same in the teacher's tokenizer" in run.summary["plan"][-1]
    assert run.summary["warm_start"]["games"] >= 4 and run.summary["teacher"]["last_played"]["written"] >= 2 * GAMES
    with pytest.raises(SetupError, match="can serve only for a warm start"):
        warm_start(table(), tmp_path / "third", world_weight=0, **settings)
    (teacher / "warm_start/model.safetensors").write_bytes(b"other")
    with pytest.raises(SetupError, match="the teacher's weights changed"):
        warm_start(AgentEnv.from_dataset(sevens, reward="numeric"), tmp_path / "second", **settings)


def test_a_local_teacher_is_distilled_from_and_the_divergence_is_shown(tiny, tmp_path, capsys):
    teacher_model().save_pretrained(tmp_path / "teacher")
    tiny_tokenizer().save_pretrained(tmp_path / "teacher")
    settings = {"model": tiny, "teacher": tmp_path / "teacher", "teacher_games": 0, "world_weight": 0}
    settings |= {"max_steps": 4, "logging_steps": 2, "output_dir": tmp_path / "run"}
    assert command("train", ROOT / "examples/counter", *flags(**SIZES | settings)) == 0
    printed, by_step = capsys.readouterr().out, read_teacher_kl(tmp_path / "run/traces")
    assert "Each GRPO step distils from it, with a weight of 1." in printed and "Playing 12 games" in printed
    assert len(set(by_step.values())) == 4 and f"teacher_kl {(by_step[2] + by_step[3]) / 2:.3f}" in printed
    assert "Divergence from the teacher" in (tmp_path / "run/report.html").read_text("utf-8")


@pytest.mark.slow
def test_an_outage_is_one_message_and_evaluations_never_ask_the_teacher(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(client, "_BACKOFF", lambda state: 0)
    folder, before_training = tmp_path / "run", []

    def failure():
        before_training.append("rollouts_per_step" not in summary(folder))
        return "status" if (folder / "traces/steps.csv").exists() else None

    with teacher_server(teacher_model(), tiny_tokenizer()) as server:
        server.failure = failure
        settings = {"model": tiny, "teacher": server.url, "teacher_games": 0, "base_games": 2, "output_dir": folder}
        words = ["train", ROOT / "examples/counter", *flags(**SIZES | settings)]
        assert command(*words) == 1
        error = capsys.readouterr().err
        assert "Error: The teacher did not score" in error and "Step 1 is saved" in error and "TRACEBACK" not in error
        assert sum(before_training) == 2, "the plan and the trainer each check its tokens, with one short text"
        server.failure = lambda: None
        assert command(*words) == 0
    assert list(read_teacher_kl(folder / "traces")) == [0, 1]
    assert command(*words) == 0, "a finished run needs no teacher"


@pytest.mark.slow
def test_two_ranks_share_the_teachers_games(rows, tiny, tmp_path):
    with chat_server(provider) as server:
        settings = {"model": tiny, "teacher": url_of(server), "teacher_games": GAMES, "output_dir": tmp_path / "run"}
        run_two_ranks("agentenv_trl", "train", *map(str, rows), *flags(**SIZES | settings))
    assert sorted(map(asked, games_in(server))) == list(range(GAMES))
    assert summary(tmp_path / "run")["teacher"]["last_played"] == {"games": GAMES, "read": 360, "written": 120}


def stored_games(env, folder):
    with env:
        return best_games(read_games(str(folder)), TrainingTasks(env, 0, seed=0), print)


def test_stored_games_are_matched_by_content_and_not_by_id(tmp_path, capsys):
    with chat_server(provider) as server, table(train=[2, 4, 6, 8], test=[10]) as env:
        for split in ("train", "test"):
            evaluate(env, **server.options, split=split, rollouts=1, output=tmp_path / split, progress=False)
    expected = ["Say 10.", "Say 8."]
    assert prompts(stored_games(table(train=[8, 10, 4], test=[2, 4]), tmp_path)) == expected
    assert "3 of 5 stored games are left out" in capsys.readouterr().out
    for file in tmp_path.rglob("*.jsonl"):  # An earlier release stored no digest.
        file.write_text(re.sub(r',"task_digest":"[^"]*"', "", file.read_text()).replace('"version":3', '"version":2'))
    assert prompts(stored_games(table(train=[8, 10, 4], test=[2, 4]), tmp_path)) == expected
    with pytest.raises(SetupError, match="No stored game is of one of this run's training tasks"):
        stored_games(table(train=[1], test=[2]), tmp_path)


@pytest.mark.parametrize("others", [{"eval": [1]}, {"holdout": [1]}, {"holdout": [1], "train": [3, 2, 1]}, {}])
def test_tasks_that_differ_only_in_their_seeds_are_told_apart(others, tmp_path):
    def catch(**splits):
        tasks = [(split, at, seed) for split, seeds in splits.items() for at, seed in enumerate(seeds)]
        return AgentEnv.local("catch", [Task(id=f"{s}{at}", prompt="Go.", split=s, seed=seed) for s, at, seed in tasks])

    with catch(train=[1, 2, 3]) as env:
        evaluate(env, policy="expert", split="train", rollouts=1, output=tmp_path, progress=False)
    with catch(**{"train": [3, 2]} | others) as env:
        tasks = TrainingTasks(env, 0, seed=0)
        assert sorted(trace.task_id for trace in read_traces(tmp_path) if tasks.suite_of(trace)) == ["train1", "train2"]


def test_a_wrapped_classs_games_are_known_by_their_rows_wherever_those_stand(tmp_path):
    def echo(*cases):
        return AgentEnv.wrap(Echo, [{"prompt": "Say it.", "answer": True, "task_id": case} for case in cases])

    with chat_server(lambda request: "Done.") as server, echo("a", "b", "c") as env:
        evaluate(env, **server.options, rollouts=1, output=tmp_path, progress=False)
    with echo("c", "other", "new") as env:
        tasks = TrainingTasks(env, 0, seed=0)
        assert [trace.task_id for trace in read_traces(tmp_path) if tasks.suite_of(trace)] == ["2"]


def test_without_a_win_the_games_above_the_mean_are_best(tmp_path, capsys):
    for reward in (0, 0.1, 0.6, 0.7):
        TraceWriter(tmp_path)(played(reward, reply=str(reward)))
    record = played(-9.0, ending=Ending.CRASHED)
    TraceWriter(tmp_path)(replace(record, outcome=replace(record.outcome, crash=Fault("KeyError", "x"))))
    games = stored_games(AgentEnv.local(Counter, [Task(id="t", prompt="Count.")]), tmp_path)
    assert sorted(game["messages"][-1]["content"] for game in games) == ["0.6", "0.7"]
    assert "none of 4 games was won" in capsys.readouterr().out


def test_stored_games_give_a_warm_start_without_a_teacher(tmp_path):
    class Once(Counter):
        def score(self, reply):
            return Score(1.0)

    with chat_server(lambda request: "Done.") as server, AgentEnv.local(Once, counter_tasks(3)) as env:
        evaluate(env, **server.options, rollouts=1, output=tmp_path / "games", progress=False)
    env = AgentEnv.local(Once, counter_tasks(3))
    assert warm_start(env, tmp_path / "run", warm_start_traces=tmp_path / "games").summary["warm_start"]["games"] == 3


def test_no_more_stored_games_are_prepared_than_the_steps_take(tmp_path):
    for number in range(3 * GAMES):
        TraceWriter(tmp_path / "games")(played(reply=str(number)))
    env = AgentEnv.local(Counter, [Task(id="t", prompt="Count.")])
    assert len(games_for(env, warm_start_traces=tmp_path / "games", output_dir=str(tmp_path / "run"))) == GAMES


@pytest.mark.parametrize("selection", [{"refill": 1}, {"adaptive_sampling": True}])
def test_task_selection_beside_distillation_is_refused_before_the_teacher_plays(selection, tiny, tmp_path):
    with pytest.raises(SetupError, match="--adaptive_sampling and --refill avoid"):
        warm_start(table(), tmp_path, model_name_or_path=str(tiny), teacher=str(tiny), **selection)
    assert not (tmp_path / "teacher_games").exists()


def test_a_teacher_makes_an_earlier_releases_run_another_run(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/second_release/project/runs/wordle", tmp_path / "run")
    with pytest.raises(SetupError, match="teacher was None, now 'better'"):
        configure("old", output_dir=str(folder), teacher="better", use_cpu=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"world_weight": 0}, "only distillation teaches"),
        ({"teacher_weight": -1}, "not negative"),
        ({"warm_start_traces": "/no/such/folder"}, "no traces below"),
        ({"teacher": "/no/such/folder"}, "This concerns --teacher"),
    ],
)
def test_bad_input_is_one_message(settings, message, rows, tmp_path, capsys):
    assert command("train", *rows, *flags(output_dir=tmp_path / "run", **settings)) in (1, 2)
    assert message in capsys.readouterr().err


def test_a_stored_game_keeps_its_images(tmp_path):
    parts = smolvlm()
    parts["model"].save_pretrained(tmp_path / "model")
    parts["tokenizer"].save_pretrained(tmp_path / "model")
    with AgentEnv.local("catch", world_kwargs={"pictures": True}) as env:
        evaluate(env, policy="expert", split="train", limit=2, rollouts=1, output=tmp_path / "games", progress=False)
        games = best_games(read_games(str(tmp_path / "games")), TrainingTasks(env, 0, seed=0), print)
    model_config, tokenizer = load_config_and_tokenizer(tmp_path / "model")
    dataset = sft_dataset(games, tokenizer, None, Vision(tokenizer, model_config))
    stored = sorted(json.dumps(game).count("data:image/png") for game in games)
    assert sorted(len(row[IMAGES]) for row in dataset) in (stored, [count - 1 for count in stored])
    assert len(stored) == 2 and min(stored) > 1


def test_a_wrapped_class_is_taught(tmp_path):
    env = AgentEnv.wrap(
        Echo, [{"prompt": f"Say {answer}.", "answer": answer, "task_id": f"own-{answer}"} for answer in (True, False)]
    )
    yes = '<tool_call>\n{"name": "say", "arguments": {"yes": true}}\n</tool_call>'
    with chat_server(lambda request: yes if len(request.get("messages", ())) == 1 else "Done.") as server:
        run = warm_start(env, tmp_path, teacher=url_of(server), max_completion_length=200)
        assert sorted(evaluation_rows(env, 2)["task_id"]) == ["own-False", "own-True"]
    assert run.summary["warm_start"]["games"] == 1
