"""The table of outcomes, row by row, through the real trainers."""

import pytest

from agentenv_trl import AgentEnv, SetupError, Task, TooManyFaultsError, World
from agentenv_trl.core.episode import OVER
from tests.support.training import TEMPLATES, call, train
from tests.support.worlds import Probe, happened, probe_env

both_trainers = pytest.mark.parametrize("trainer", ["ours", "trl"])
every_template = pytest.mark.parametrize("template", TEMPLATES)
pytestmark = pytest.mark.usefixtures("each_path")
ECHO = call("echo", text="hi")


def one_script_each(*scripts):
    """The script at index n plays the task `task-n`."""

    def script(view):
        turns = next(turns for number, turns in enumerate(scripts) if f"Task {number}." in view.text)
        return turns[view.turn] if view.turn < len(turns) else "Bye."

    return script


@both_trainers
@every_template
def test_mistakes_are_explained_and_scored(trainer, template):
    tasks = [Task(id="t", prompt="", access=[{"role": "*", "action": "disable", "tools": ["win"]}])]
    script = [call("echo"), call("fly"), call("win"), call("refuse"), call("look_up", key="k"), ECHO]
    with probe_env(tasks) as env:
        run = train(env, script, trainer, template=template, rollouts=2)
    expected = ["text: Field required", "fly", "win", "try the other door", "'k'", "hi"]
    assert all(part in result for part, result in zip(expected, run.rollouts[0].results, strict=True))
    assert run.rewards == pytest.approx([0.1, 0.1])


@both_trainers
@every_template
def test_an_episode_ends_once_and_later_calls_change_nothing(trainer, template):
    tasks = [Task(id=f"task-{n}", prompt=f"Task {n}.", max_calls=2 if n == 1 else None) for n in range(4)]
    scripts = [call("win"), ECHO], [ECHO] * 3, [ECHO, "All done."], [ECHO, "word " * 400]
    with probe_env(tasks) as env:
        run = train(env, one_script_each(*scripts), trainer, template=template, rollouts=8, max_completion_length=300)
    assert run.rewards[::2] == pytest.approx([1, 0.2, 0.1, 0.1])
    assert len(happened(env, "score")) == len(happened(env, "close")) == 8
    assert run.rollouts[0].results == (["won"] if trainer == "ours" else ["won", OVER])
    assert ("All done." in happened(env, "score")) == (trainer == "ours")
    if trainer == "ours":
        assert run.log["out_of_tokens_rate"] == run.log["completions/clipped_ratio"] == 0.25
        assert (run.log["solve_rate"], run.log["world/echoes"]) == (0.25, 1)


@both_trainers
@every_template
def test_malformed_calls_and_early_text_are_scored_and_counted(trainer, template):
    tasks = [Task(id=f"task-{n}", prompt=f"Task {n}.", turns=["More?"]) for n in range(2)]
    scripts = [ECHO, 'Look: <tool_call>\n{"name": oops}\n</tool_call>'], ["Just text."]
    with probe_env(tasks) as env:
        run = train(env, one_script_each(*scripts), trainer, template=template)
        assert env.counts["turns_left_open"] == (4 if trainer == "ours" else 8)
    assert run.rewards == pytest.approx([0.1, 0.1, 0, 0])
    if trainer == "ours":
        assert sorted(happened(env, "score")) == ["", "", "Just text.", "Just text."]
        assert (run.log["malformed_call_rate"], run.log["no_call_rate"]) == (0.5, 0.5)


@both_trainers
@every_template
def test_faults_are_unscored_and_crashes_lose_and_neither_shows_a_traceback(trainer, template, caplog):
    tasks = [Task(id=f"task-{n}", prompt=f"Task {n}.", config={"broken": n == 5}) for n in range(8)]
    faults = [call("crash"), call("hang"), call("disconnect"), call("spoil", value="nan"), call("spoil", value="inf")]
    script = one_script_each(*([ECHO, fault, ECHO] for fault in faults), [ECHO], [ECHO], [ECHO])
    with probe_env(tasks, reset_retries=0) as env:
        run = train(env, script, trainer, template=template, rollouts=16)
    assert run.rewards[:12] == [0, 0, 0, 0, None, None, 0, 0, 0, 0, None, None]
    assert run.rewards[12:] == pytest.approx([0.1] * 4)
    assert [rollout.results[1] for rollout in run.rollouts[:6]] == [OVER] * 6
    assert "secret internals" in caplog.text
    if trainer == "ours":
        rates = {name.partition("/")[2]: rate for name, rate in run.log.items() if name.startswith("unscored_rate")}
        assert rates == {"": 0.25, "connection_lost": 0.125, "reset_error": 0.125}
        rates = {name.partition("/")[2]: rate for name, rate in run.log.items() if name.startswith("crash_rate")}
        assert rates == pytest.approx(
            {"": 4 / 6, "RuntimeError": 1 / 6, "DeadlineError": 1 / 6, "invalid_score": 2 / 6}
        )


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_a_fault_has_no_advantage_beside_another_reward_function(aggregation):
    def format_reward(completions, **kwargs):
        return [0.5] * len(completions)

    def script(view):
        return [call("disconnect"), call("win"), ECHO, ECHO][view.row] if view.turn == 0 else "Bye."

    with probe_env() as env:
        options = {"trainer_kwargs": {"reward_funcs": format_reward}, "multi_objective_aggregation": aggregation}
        run = train(env, script, num_generations=4, **options)
    assert run.rewards == [None, 1.5, pytest.approx(0.6), pytest.approx(0.6)]
    assert run.rollouts[0].advantage == 0
    assert run.rollouts[1].advantage > 0 > run.rollouts[2].advantage
    assert run.log["grad_norm"] > 0


@both_trainers
def test_fault_reward(trainer):
    with probe_env(fault_reward=-1) as env:
        assert train(env, one_script_each([call("disconnect")], [call("win")]), trainer).rewards == [-1, -1, 1, 1]


@both_trainers
@every_template
def test_a_first_batch_that_wholly_fails_stops_with_the_cause(trainer, template):
    tasks = [Task(id=str(n), prompt="", config={"broken": True}) for n in range(2)]
    with probe_env(tasks, reset_retries=1) as env, pytest.raises(TooManyFaultsError, match="the disk is gone"):
        train(env, [ECHO], trainer, template=template)
    assert len(happened(env, "close")) == 8


@both_trainers
def test_a_lasting_fault_rate_stops(trainer):
    def script(view):
        return call("crash") if view.turn == 0 and view.row % 2 else "Bye."

    with probe_env(max_fault_rate=0.4) as env, pytest.raises(TooManyFaultsError, match="50%"):
        train(env, script, trainer, rollouts=16, steps=4)
    assert env.counts["episodes"] == 48


@both_trainers
def test_a_set_up_error_in_one_rollout_stops(trainer):
    class Licensed(Probe):
        def reset(self, task):
            if task.id == "task-1":
                raise SetupError("Set LICENCE_KEY.")
            super().reset(task)

    with probe_env(world=Licensed) as env, pytest.raises(SetupError, match="LICENCE_KEY"):
        train(env, [ECHO], trainer)


@both_trainers
def test_needs_reply_and_turns_work_under_either_trainer(trainer):
    class Quiz(World):
        needs_reply = True

        def score(self, reply):
            return len(self.replies) + (reply == "42") / 2

    with AgentEnv.local(Quiz, [Task(id="a", prompt="?"), Task(id="b", prompt="?", turns=["Sure?"])]) as env:
        run = train(env, [call("end_turn", response="42")] * 2, trainer)
    assert run.rewards == [1.5, 1.5, 2.5, 2.5]
    assert run.rollouts[2].results == ["Sure?", OVER]


def test_warns_when_most_of_the_first_batch_runs_out_of_tokens(caplog):
    with probe_env() as env:
        run = train(env, [call("echo", text="word " * 30)], max_completion_length=150, steps=2)
    assert run.rollouts[0].results == []  # the call ran, and its result did not fit
    assert run.rewards == pytest.approx([0.1] * 8)
    assert caplog.text.count("max_completion_length=150") == 1


def test_too_few_tasks_for_one_step_is_an_error():
    with probe_env([Task(id="t", prompt="")]) as env, pytest.raises(SetupError, match="takes 2 tasks"):
        train(env, [ECHO])


def test_a_world_with_no_tools_is_scored_on_its_reply():
    class Answer(World):
        def score(self, reply):
            return float(reply == "42")

    with AgentEnv.local(Answer, [Task(id=str(n), prompt=f"Task {n}.") for n in range(2)]) as env:
        run = train(env, one_script_each(["<think>41</think>42"], [ECHO]))
    assert run.rewards == [1, 1, 0, 0]
    assert [rollout.loss_mask[-1] for rollout in run.rollouts] == [1, 1, 0, 0]


def test_a_plain_final_reply_reaches_on_reply_as_end_turn_does():
    class Grader(World):
        right = 0

        def on_reply(self, reply):
            self.right += reply == "42"
            return "And now?" if self.task.id == "1" else None

        def score(self, reply):
            return self.right + (reply == "42")

    with AgentEnv.local(Grader, [Task(id=str(n), prompt="?") for n in range(2)], max_turns=3) as env:
        assert train(env, ["42"]).rewards == [2, 2, 4, 4]


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "\\ud83d", "arguments": {}}',
        "[" * 1100,
        '{"name": "echo", "arguments": {"text": %s}}' % ("[" * 600 + "]" * 600),
    ],
    ids=["surrogate", "unclosed", "deep"],
)
def test_no_sampled_call_ends_the_run(body):
    with probe_env() as env:
        assert train(env, [f"<tool_call>\n{body}\n</tool_call>"], rollouts=2, max_completion_length=2000).rewards == [
            0,
            0,
        ]
