"""`python -m benchmarks gpu` at the tiny shapes of a CPU, and what it does when a measurement goes wrong."""

import contextlib
import os
import subprocess
import sys
import time

import pytest

from benchmarks import gpu
from tests.support.recipes import ROOT

pytestmark = pytest.mark.slow


def test_without_a_gpu_every_measurement_runs_and_the_gradients_are_right():
    command, environment = [sys.executable, "-m", "benchmarks", "gpu"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    figures = done.stdout.partition("All figures:")[2]
    assert (figures.count("bf16 gradient"), figures.count("whole step")) == (4, 4)


def test_a_measurement_that_fails_dies_or_hangs_is_named_and_the_next_has_a_new_process():
    with contextlib.closing(gpu.Worker()) as worker:
        for seconds, call, expected in [
            (60, ("math", "sqrt", -1), "ValueError"),
            (60, ("os", "_exit", 3), "its process ended with the code 3"),
            (0.1, ("signal", "pause"), "it took over"),
        ]:
            before, _ = worker.call(60, "os", "getpid")
            assert worker.call(seconds, *call)[1].startswith(expected)
            assert worker.call(60, "os", "getpid")[0] not in (before, None)


def test_the_other_cases_are_judged_after_a_failure_and_none_starts_after_the_end(monkeypatch, capsys):
    def judge(case, *results):
        print(case, results)
        return [True]

    monkeypatch.setattr(gpu, "STEPS", "builtins")
    cases = [("first", judge, [("int", "x"), ("int", "1")]), ("second", judge, [("int", "2")])]
    with contextlib.closing(gpu.Worker()) as worker:
        assert not gpu.run(worker, cases, time.monotonic() + 600)
        figures = capsys.readouterr().out.partition("All figures:")[2]
        assert "FAILED: ValueError" in figures and "first (None, 1)\nsecond (2,)" in figures
        assert not gpu.run(worker, cases, time.monotonic())
        assert capsys.readouterr().out.partition("All figures:")[2].count("the time was used up") == 3


@pytest.mark.parametrize(
    ("change", "missed"),
    [({}, 0), ({"generation": 9}, 1), ({"learning peak": 6}, 1), ({"learning planned": 3}, 1)],
)
def test_on_a_gpu_a_slower_or_larger_step_or_a_plan_below_the_peak_is_a_miss(change, missed):
    theirs = {"generation": 2, "forward and backward": 2, "whole step": 4, "learning peak": 5, "generation peak": 5}
    ours = theirs | {"learning peak": 4, "learning planned": 7, "generation planned": 7} | change
    assert gpu.judge_steps("case", ours, theirs).count(False) == missed
    assert len(gpu.judge_steps("case", ours, None)) == 2
