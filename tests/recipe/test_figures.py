"""What a run prints of its evaluations, and how its model is played afterwards. The tests share one run."""

import contextlib
import io
import json
import re
import shutil
from statistics import fmean
from types import SimpleNamespace

import pytest

from agentenv_trl import AgentEnv, SetupError, check, compare, evaluate, read_traces, tool
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.recipe import Run, configure
from agentenv_trl.recipe.progress import step_line
from agentenv_trl.runs.as_trained import as_trained, keep_as_trained, limits_of, trained_limits
from agentenv_trl.runs.games import read_games
from agentenv_trl.runs.stats import rewards_by_task
from agentenv_trl.sampling.transformers import Distribution
from tests.support.chat_server import chat_server, completion, refusal
from tests.support.recipes import SMALL
from tests.support.training import tiny_model, tiny_tokenizer
from tests.support.worlds import Counter, counter_tasks

TRAINED = {
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 20,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "max_completion_length": 16,
    "max_tool_calling_iterations": 2,
    "chat_template_kwargs": {"enable_thinking": False, "style": "terse"},
}
SIZES = SMALL | {"warm_start_steps": 0, "base_games": 0, "eval_games": 6, "per_device_train_batch_size": 2}
ONCE = {"limit": 1, "rollouts": 1, "progress": False}


class Wordy(Counter):
    """An untrained model's rewards differ here."""

    @tool
    def chatter(self):
        """Say a lot."""
        return "!" * 500

    def score(self, reply):
        return self.target / 10 + len(reply) / 1000

    def expert(self, rng):
        yield "add", {"amount": self.target}


def world(**settings):
    return AgentEnv.local(Wordy, counter_tasks(4), **settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("figures")
    tiny_tokenizer().save_pretrained(root / "tiny")
    tiny_model(tiny_tokenizer()).save_pretrained(root / "tiny")
    settings = {"model_name_or_path": str(root / "tiny"), "output_dir": str(root / "run"), "lora_r": 2}
    settings |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "disable_tqdm": False}
    with (
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.redirect_stderr(io.StringIO()) as bars,
        world(max_result_chars=40, trace_dir=root / "run/traces") as env,
        Run(env, *configure("figures", **SIZES | TRAINED | settings)) as run,
    ):
        run.evaluate("before")
        run.train()
        run.evaluate("after")
        run.report()
    shown = {"printed": printed.getvalue(), "bars": bars.getvalue()}
    return SimpleNamespace(folder=root / "run", base=root / "tiny", summary=run.summary, **shown)


def test_a_run_ends_with_a_table_and_the_paired_difference(trained):
    result = compare(trained.folder)
    assert f"Before and after GRPO (6 games of 4 tasks):\n{result.table}\n" in trained.printed
    assert trained.printed.endswith(f"\n{result.sentence}\n") and trained.printed.count(result.table) == 1
    assert result.table.split()[:3] == ["before", "after", "difference"]
    assert re.fullmatch(
        r"With GRPO, the .* on the same 4 tasks: .* \(95% interval: -.* to \+.*chance\.", result.sentence
    )
    for name, mean in (("before", result.reward.a), ("after", result.reward.b)):  # Six games of four tasks
        assert mean == pytest.approx(fmean(map(fmean, rewards_by_task(read_games(trained.folder, name)).values())))
    assert "out of tokens" in result.table
    assert not re.search("unscored|crash", trained.printed)


def test_evaluations_between_steps_are_printed_under_the_consoles_numbers(trained):
    headings = re.findall(r"(?m)^(.*) \(6 games of 4 tasks\)", trained.printed)
    assert headings == ["Before GRPO", "Evaluation at step 1", "Evaluation at step 2", "Before and after GRPO"]
    traces = read_traces(trained.folder)
    for number, logged in re.findall(r"step +(\d)/2  reward (\S+)", trained.printed):
        step = [trace.reward for trace in traces if (trace.phase, trace.step_number) == ("train", int(number))]
        assert f"{sum(step) / len(step):.3f}" == logged
    assert {trace.step_number for trace in traces if trace.phase == "train"} == {1, 2}
    rewards = [trace.reward for trace in traces if (trace.phase, trace.step_number) == ("eval", 1)]
    assert re.search(rf"at step 1 .*\n.*\n.*\n +reward +{sum(rewards) / 6:.3f} ", trained.printed)


def test_a_usual_steps_line_fits_80_columns():
    logs = {"reward": -0.1234, "solve_rate": 1, "unscored_rate": 0, "malformed_call_rate": 0.125, "loss": -0.01}
    line = step_line(1000, 1000, logs | {"grad_norm": 12.345, "world_wait_seconds": 0.2})
    assert line == "  step 1000/1000  reward -0.123  solved 100%  malformed 12.5%  grad_norm 12.35" and len(line) < 80
    assert step_line(1, 2, logs | {"world_wait_seconds": 12.3}).endswith("waited 12 s")
    assert step_line(1, 2, {"loss": 0.5}) == "  step    1/2  loss 0.500"


def test_each_evaluations_bar_is_labelled(trained):
    assert trained.bars.count("Evaluating") >= 4


def test_compare_takes_runs_with_or_without_traces(trained, tmp_path):
    bare = shutil.copytree(trained.folder, tmp_path / "bare", ignore=shutil.ignore_patterns("traces"))
    runs = compare(trained.folder, bare)
    assert (runs.tasks, runs.notes, runs.reward.difference.value) == (4, [], 0)
    assert runs.reward.b == pytest.approx(compare(trained.folder).reward.b)
    with world() as env:
        evaluate(env, trained.folder, rollouts=1, output=tmp_path / "played", progress=False)
    mixed = compare(tmp_path / "played", trained.folder)
    assert (mixed.tasks, mixed.notes) == (4, [])
    (bare / "games/after.json").write_text('{"version": 1, "games": [{}]}')
    with pytest.raises(SetupError, match="does not hold a run's games"):
        compare(bare)


@pytest.fixture
def seen(monkeypatch):
    """The prompts that a local model was given, and the distributions from which it drew."""
    seen = SimpleNamespace(prompts=[], distributions=set())
    prompt_ids, draw = Renderer.prompt_ids, Distribution.draw

    def noting_prompt(self, *arguments, **keywords):
        seen.prompts.append(self.tokenizer.decode(ids := prompt_ids(self, *arguments, **keywords)))
        return ids

    def noting_distribution(self, *arguments):
        seen.distributions.add((self.temperature, self.top_p, self.top_k, self.min_p, self.repetition_penalty))
        return draw(self, *arguments)

    monkeypatch.setattr(Renderer, "prompt_ids", noting_prompt)
    monkeypatch.setattr(Distribution, "draw", noting_distribution)
    seen.thinking = lambda: {not prompt.rstrip().endswith("</think>") for prompt in seen.prompts}
    return seen


@pytest.mark.parametrize("part", ["", "checkpoint-1"])
def test_a_runs_model_is_played_as_it_was_trained(trained, part, seen):
    with world() as env:
        result = evaluate(env, trained.folder / part, **ONCE)
        assert env.suites[0].settings.max_result_chars == 16_000
    assert (seen.thinking(), seen.distributions) == ({False}, {(0.7, 0.9, 20, 0.01, 1.1)})
    assert result.as_trained == TRAINED | {"max_result_chars": 40}
    assert "as it was trained: temperature 0.7" in str(result)


def test_the_user_can_say_otherwise(trained, seen, tmp_path):
    given = {"temperature": 1.0, "top_k": 0, "chat_template_kwargs": {"enable_thinking": True}}
    with world(max_result_chars=16_000) as env:
        result = evaluate(env, trained.folder, output=tmp_path, **given | ONCE)
    assert (seen.thinking(), seen.distributions) == ({True}, {(1.0, 0.9, 0, 0.01, 1.1)})
    assert result.as_trained.keys() == TRAINED.keys() - given.keys()
    stored = json.loads((tmp_path / "eval.json").read_text())["settings"]
    assert stored["chat_template_kwargs"] == {"enable_thinking": True, "style": "terse"}


def test_a_served_copy_keeps_the_settings_the_turns_and_the_worlds_limits(trained, tmp_path):
    def calls_on_and_on(request):
        status, body = completion(None, "tool_calls")
        function = {"name": "chatter", "arguments": "{}"}
        body["choices"][0]["message"]["tool_calls"] = [{"id": "c", "function": function}]
        return status, body | {"usage": {"prompt_tokens": 30, "completion_tokens": 1}}

    keep_as_trained(trained.folder / "checkpoint-2", tmp_path)
    with world() as env, chat_server(calls_on_and_on) as server:
        result = evaluate(env, **server.options | ONCE | {"model": str(tmp_path)})
    assert (result.summary.endings, len(server.requests)) == ({"max_calls": 1}, 3)
    sent = TRAINED.keys() - {"max_completion_length", "max_tool_calling_iterations"}
    assert [server.requests[0][name] for name in (*sent, "max_tokens")] == [*map(TRAINED.get, sent), 16]
    assert 10 < server.requests[1]["messages"][-1]["content"].count("!") <= 40


def test_a_server_may_refuse_only_the_settings_that_it_reads_from_the_export(trained, tmp_path):
    def like_transformers_serve(request):
        unexpected = request.keys() & {"top_k", "min_p", "repetition_penalty"}
        return refusal(422, f"Unexpected fields in the request: {unexpected}") if unexpected else "Done."

    keep_as_trained(trained.folder, tmp_path)
    with world() as env, chat_server(like_transformers_serve) as server:
        options = server.options | ONCE | {"model": str(tmp_path)}
        assert evaluate(env, **options).summary.endings == {"reply": 1}
        for other in ({"top_k": 5}, {"model": str(trained.folder)}):
            with pytest.raises(SetupError, match="Unexpected fields"):
                evaluate(env, **options | other)


@pytest.mark.parametrize(("given", "played"), [({}, 4), *(({"max_turns": turns}, turns) for turns in (31, 32, None))])
def test_an_agent_takes_the_runs_turns_unless_it_is_given_any(given, played, tmp_path):
    stored = {"version": 1, "settings": {}, "limits": {"solver": {"max_turns": 4}}}
    (tmp_path / "as_trained.json").write_text(json.dumps(stored))
    with AgentEnv.agent(lambda task, endpoint: 0, counter_tasks(), name="solver", runner="threads", **given) as env:
        with trained_limits(tmp_path, env.suites):
            assert env.suites[0].settings.max_turns == played
        assert env.suites[0].settings.max_turns == given.get("max_turns", 32)
        assert limits_of(env.suites) == ({"solver": given} if given else {})


def test_check_takes_the_runs_budget_and_template(trained, seen):
    with world() as env:
        assert "pass the budget of 16" in check(env, trained.folder, quick=True)["budget"].cause
        assert seen.thinking() == {False}
        assert check(env, trained.folder, quick=True, max_completion_length=999)["budget"].status == "passed"


def test_a_teacher_that_is_a_run_plays_as_it_was_trained(trained, seen, tmp_path):
    settings = {"model_name_or_path": str(trained.base), "teacher": str(trained.folder), "teacher_games": 2}
    settings |= {"warm_start_steps": 1, "teacher_weight": 0, "max_completion_length": 8, "output_dir": str(tmp_path)}
    with world() as env, Run(env, *configure("taught", **SIZES | settings)) as run, contextlib.suppress(SetupError):
        run.warm_start()  # This teacher wins nothing, which is no matter here.
    assert seen.distributions == {(0.7, 0.9, 20, 0.01, 1.1)}
    assert [folder.name.partition("-")[2] for folder in (tmp_path / "teacher_games").iterdir()] == ["16"]


def test_generation_kwargs_go_over_the_other_settings(trained, tmp_path):
    summary = json.loads((trained.folder / "summary.json").read_text())
    summary["settings"]["generation_kwargs"] = {"top_k": 5, "do_sample": False}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert as_trained(tmp_path) == TRAINED | {"top_k": 5, "temperature": 0}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"version": 1}',
        '{"version": 1, "settings": {"top_p": "0.5"}}',
        '{"version": 1, "settings": {}, "limits": {"W": {"max_turns": 0}}}',
        '{"version": 9}',
    ],
)
def test_a_damaged_file_of_settings_is_named_and_a_foreign_summary_is_ignored(text, tmp_path):
    (tmp_path / "summary.json").write_text(text)
    assert as_trained(tmp_path) == {}
    (tmp_path / "as_trained.json").write_text(text)
    with pytest.raises(SetupError, match=r"as_trained\.json"):
        as_trained(tmp_path)
