"""The commands of the guide's first run, at small sizes: from `train`, through Ctrl-C, to a served model."""

import contextlib
import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from agentenv_trl import AgentGRPOTrainer, read_traces
from agentenv_trl.cli import main
from agentenv_trl.worlds.wordle import reduced_tasks
from tests.support.recipes import ROOT

pytestmark = pytest.mark.slow

BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guide/first_run.md").read_text("utf-8"), re.DOTALL)
COMMANDS = "".join(BLOCKS).splitlines()
# Greedy decoding makes the run's figure one that a server can give exactly.
SMALL = """
    --use_cpu true --warm_start_steps 200 --warm_start_batch_size 16 --warm_start_games 1500 --base_games 0
    --eval_games 16 --max_steps 4 --per_device_train_batch_size 8 --generation_kwargs '{"do_sample": false}'
"""
CHANCE = 3 / 16
"""Three guesses among sixteen words win this often, unless the model reads the marks."""


def agentenv_trl(line):
    """The exit code, and what was printed."""
    program, *words = shlex.split(line)
    assert program == "agentenv-trl"
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), pytest.raises(SystemExit) as ended:
        main(words)
    return ended.value.code, printed.getvalue()


@contextlib.contextmanager
def ctrl_c_after(steps):
    learn = AgentGRPOTrainer.training_step

    def learn_and_press(trainer, *arguments, **keywords):
        if trainer.state.global_step == steps:
            signal.raise_signal(signal.SIGINT)
        return learn(trainer, *arguments, **keywords)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores the signal.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AgentGRPOTrainer, "training_step", learn_and_press)
        yield
    signal.signal(signal.SIGINT, earlier)


@contextlib.contextmanager
def running(line):
    """Yields the server's address."""
    program, *words = shlex.split(line)
    command = [Path(sys.executable).with_name(program), *words, "--host", "127.0.0.1", "--port", "0"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=offline, start_new_session=True, **pipes) as server:
        try:
            lines = (print(line, end="") or line for line in server.stdout)
            found = next(filter(None, (re.search(r"running on http://(\S+)", line) for line in lines)), None)
            assert found, "The server did not start. Its output is above."
            threading.Thread(target=list, args=[lines], daemon=True).start()
            yield found[1]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # Its model is in a child process.


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    _, train, train_again, export, serve, ask, measure = COMMANDS
    with contextlib.chdir(tmp_path_factory.mktemp("first_run")), pytest.MonkeyPatch.context() as patch:
        patch.setattr("agentenv_trl.inspect.checks.probe.QUICK_SECONDS", 240)
        with ctrl_c_after(2):
            stopped = agentenv_trl(train + SMALL)
        finished, exported = agentenv_trl(train_again + SMALL), agentenv_trl(export)
        assert exported[0] == 0 and f"  {serve}\n" in exported[1] and f"  {ask}\n" in exported[1]
        with running(serve) as address:
            yield SimpleNamespace(stopped=stopped, finished=finished, address=address, ask=ask, measure=measure)


def test_ctrl_c_saves_a_step_and_the_same_command_goes_on_from_it(guide):
    assert (guide.stopped[0], guide.finished[0]) == (128 + signal.SIGINT, 0)
    assert "Step 2 is saved" in guide.stopped[1] and "resuming from outputs/train/checkpoint-2" in guide.finished[1]
    assert "a supervised warm start and 4 steps of GRPO" in Path("wordle-model/README.md").read_text("utf-8")


def test_the_card_says_what_the_demonstration_is_and_names_the_source_that_the_guide_measures(guide):
    card = Path("wordle-model/README.md").read_text("utf-8")
    assert "This is a demonstration" in card and "a 16-word game with 3 guesses" in card
    assert f"`{guide.measure.split()[2]}`" in card


def test_the_served_model_answers_with_a_tool_call(guide):
    answer = subprocess.check_output(shlex.split(guide.ask.replace("localhost:8000", guide.address)))
    (call,) = json.loads(answer)["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "guess"
    assert json.loads(call["function"]["arguments"])["word"] in reduced_tasks()[0].config["words"]


def guesses(traces):
    return {trace.task_id: [call["arguments"] for call in trace.transcript().calls] for trace in traces}


def test_the_served_model_plays_the_runs_own_games_and_gets_its_solve_rate(guide):
    measure = guide.measure.replace("localhost:8000", guide.address)
    assert agentenv_trl(f"{measure} --rollouts 1 --output served")[0] == 0
    served = read_traces("served")
    in_the_run = [trace for trace in read_traces("outputs/train") if (trace.phase, trace.step) == ("eval", 4)]
    assert len(served) == 16 and guesses(served) == guesses(in_the_run)
    solve_rate = json.loads(Path("outputs/train/summary.json").read_bytes())["after"]["solve_rate"]
    assert sum(trace.solved for trace in served) / 16 == solve_rate > CHANCE
