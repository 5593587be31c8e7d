"""Code that sets a signal handler, as `math-verify` does, works in a worker, and fails aloud on a thread."""

import os
import signal
import threading

import pytest

from agentenv_trl import AgentEnv, SetupError, Task, ToolError, World, on_main_thread, tool
from tests.support.killed import has_ended
from tests.support.training import call, train

PLACES = ["reset", "tool", "score"]
ROWS = [{"prompt": [{"role": "user", "content": "Say 42."}]}] * 2


class OutOfTimeError(BaseException):
    pass


def verify(answer):
    """It limits its time as `math-verify` does, and never finishes with "hard"."""

    def give_up(number, frame):
        raise OutOfTimeError

    before = signal.signal(signal.SIGVTALRM, give_up)  # pytest-timeout has the usual alarm.
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01 if answer == "hard" else 60)
        while answer == "hard":
            pass
        return answer == "42"
    except OutOfTimeError:
        return False
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def rewording(answer):
    try:
        return verify(answer)
    except ValueError:
        raise ToolError("That is no number.") from None


def env_for(kind, place, check=verify, decorate=lambda method: method, **options):
    class Plain:
        @decorate
        def reset(self, *task, **row) -> None:
            self.answers = []
            if place == "reset":
                check("")

        @decorate
        def submit(self, answer: str) -> str:
            """Hand in the answer.

            Args:
                answer: The answer.
            """
            self.answers.append(answer)
            return str(check(answer)) if place == "tool" else "Noted."

        @decorate
        def get_reward(self):
            return float(self.answers == ["42"] and (place != "score" or check("42")))

    class Written(World):
        reset, submit = Plain.reset, tool(mistakes=ValueError)(Plain.submit)

        def score(self, reply):
            return Plain.get_reward(self)

    if kind == "wrapped":
        return AgentEnv.wrap(Plain, ROWS, reset_retries=0, **options)
    return AgentEnv.local(Written, [Task(id=n, prompt="Say 42.") for n in range(2)], reset_retries=0, **options)


def outcome_of(env, answer="42"):
    with env:
        episode = env.episode("0")
        episode.call("submit", answer=answer)
        return episode.result()


@pytest.mark.parametrize("check", [verify, rewording])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", ["wrapped", "world"])
def test_a_refused_handler_is_a_failure_that_names_the_fix_and_the_fix_works(kind, place, check):
    outcome = outcome_of(env_for(kind, place, check))
    assert (outcome.reward, outcome.failure.cause) in ((None, "reset_error"), (0, "signal_handler"))
    assert 'runner="processes"' in outcome.failure.message and "in verify" in outcome.failure.traceback
    assert kind == "wrapped" or outcome_of(env_for(kind, place, check, runner="processes")).reward == 1
    assert outcome_of(env_for(kind, place, on_main_thread(check))).reward == 1


@pytest.mark.parametrize("trainer", ["ours", "trl"])
@pytest.mark.parametrize("kind", ["wrapped", "world"])
def test_the_time_limit_works_under_both_trainers(kind, trainer):
    def script(view):
        return "Done." if view.turn else call("submit", answer="hard" if view.row % 2 else "42")

    with env_for(kind, "tool", on_main_thread(verify)) as env:
        run = train(env, script, trainer)
    assert [(each.results, each.reward) for each in run.rollouts] == [(["True"], 1), (["False"], 0)] * 2


def test_a_refusal_that_the_world_swallows_is_pointed_out_once(caplog):
    def forgiving(answer):
        try:
            return verify(answer)
        except Exception:
            return False

    with env_for("wrapped", "score", forgiving) as env:
        assert train(env, [call("submit", answer="42")]).rewards == [0] * 4
    (warning,) = [message for message in caplog.messages if "signal handler" in message]
    assert "Plain.get_reward" in warning and 'runner="processes"' in warning


def test_the_model_cannot_talk_its_way_into_the_fault():
    outcome = outcome_of(env_for("wrapped", "tool", int), "signal only works in main thread of the main interpreter")
    assert (outcome.reward, outcome.calls[0].mistake) == (0, True)


def test_an_error_on_the_main_thread_goes_to_its_caller():
    outcome = outcome_of(env_for("wrapped", "tool", on_main_thread(int)), "x")
    assert (outcome.reward, outcome.calls[0].result) == (
        0,
        str({"error": "invalid literal for int() with base 10: 'x'"}),
    )


def test_a_function_sees_the_values_of_each_call():
    notebook = {"__name__": "__main__"}
    exec("def check(answer): return answer == right", notebook)
    check = on_main_thread(notebook["check"])
    for notebook["right"], reward in (("42", 1), ("43", 0)):
        assert outcome_of(env_for("wrapped", "score", check)).reward == reward


def test_a_function_that_hangs_is_a_crash_and_its_worker_is_killed(tmp_path):
    @on_main_thread
    def hang(answer):
        (tmp_path / "pid").write_text(str(os.getpid()))
        threading.Event().wait()

    assert outcome_of(env_for("wrapped", "tool", hang, tool_timeout=2)).crash.cause == "DeadlineError"
    assert has_ended(int((tmp_path / "pid").read_text()))


def test_a_method_runs_only_where_its_changes_are_kept():
    assert outcome_of(env_for("world", "tool", decorate=on_main_thread, runner="processes")).reward == 1
    with pytest.raises(SetupError, match=r'Plain\.reset on a copy.*runner="processes"'):
        outcome_of(env_for("world", "tool", decorate=on_main_thread))


def test_what_cannot_reach_a_main_thread_says_why():
    async def later(): ...

    with pytest.raises(SetupError, match="plain `def`"):
        on_main_thread(later)
    lock = threading.Lock()
    with pytest.raises(SetupError, match="must pickle"):
        outcome_of(env_for("wrapped", "tool", on_main_thread(lambda answer: lock.locked())))


class DownError(Exception):
    def __init__(self, url, status):
        super().__init__(f"{url} answered {status}")


@on_main_thread
def grade_elsewhere(is_wrapped):
    if is_wrapped:
        raise RuntimeError("The grader failed.") from ConnectionError()
    raise DownError("grader", 503)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_fault_is_still_one_when_it_comes_back_from_the_worker(is_wrapped):
    rows, faults = [{"question": "?"}], [DownError, ConnectionError]
    with AgentEnv.from_dataset(rows, reward=lambda reply, row: grade_elsewhere(is_wrapped), faults=faults) as env:
        assert env.episode("train-0").result().fault is not None
