"""On a GPU, within 8 minutes and with no network or vLLM: gradients, speed and memory beside TRL's `GRPOTrainer`.

The models have random weights in the real shapes of Qwen3-1.7B and Qwen3.5-2B, and train with LoRA in bf16.
`gpu_steps.py` has the measurements. Without a GPU they run at tiny shapes, and only the gradients are judged.

This process never loads torch. A worker makes the measurements, and is replaced if one fails or takes too long.
"""

import contextlib
import faulthandler
import importlib
import io
import multiprocessing
import os
import sys
import time
import traceback

from benchmarks.figures import report

STEPS = "benchmarks.gpu_steps"
BUDGET, MOST, KEPT = 460, 120, 20
"""In seconds: the whole run, the most for one measurement, and what is kept back for each later one."""
MODELS, TRAINERS = ("Qwen3-1.7B", "Qwen3.5-2B"), ("ours", "trl")
GIB = 2**30


def _serve(pipe):
    while True:
        seconds, module, name, arguments = pipe.recv()
        faulthandler.dump_traceback_later(max(seconds - 1, 1))  # This shows where a measurement hangs.
        try:
            pipe.send((getattr(importlib.import_module(module), name)(*arguments), None))
        except Exception as error:
            traceback.print_exc(limit=-4)
            pipe.send((None, f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"))
        faulthandler.cancel_dump_traceback_later()


class Worker:
    """After an error on a GPU, every later call in that process may fail. So the next call gets a new process."""

    def __init__(self):
        self._process = self._pipe = None

    def call(self, seconds, module, name, *arguments):
        """The function's result and `None`, or `None` and why it has no result."""
        if seconds <= 0:
            return None, "the time was used up"
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=[theirs])
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((seconds, module, name, arguments))
            result, problem = self._pipe.recv() if self._pipe.poll(seconds) else (None, f"it took over {seconds:.0f} s")
        except (EOFError, OSError):
            self._process.join(5)
            result, problem = None, f"its process ended with the code {self._process.exitcode}"
        if problem:
            self.close()
        return result, problem

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join(10)  # The card's memory is free only once the process has ended.
            self._pipe.close()
            self._process = None


def judge_gradients(model, found):
    """Both trainers round in bf16, in different places. So each is judged by its distance from float32."""
    met = []
    for part, margin in (("all weights", 1.5), ("the worst weight", 2)):
        ours, theirs = found["ours"][part], found["trl"][part]
        figure = f"off by {ours:.4f} beside TRL's {theirs:.4f}"
        # Where TRL's own gradient is mostly noise, a comparison with it would show nothing.
        is_met = ours <= margin * theirs and theirs < 0.5
        met.append(report(f"{model}: bf16 gradient, {part}", figure, f"<= {margin} x", is_met))
    return met


def judge_steps(case, ours, theirs):
    """A step that failed is `None`. Times and peaks at a CPU's tiny shapes say nothing of a GPU, and get no target."""
    met = []
    for part in ("generation", "forward and backward", "whole step") if ours and theirs else ():
        figure = f"{ours[part]:.2f} s beside {theirs[part]:.2f} s = {theirs[part] / ours[part]:.2f} x"
        if ours["learning peak"]:
            met.append(report(f"{case}: {part}", figure, ">= 1 x", ours[part] <= theirs[part]))
        else:
            print(f"{case}: {part}: {figure}", flush=True)
    if ours and theirs and ours["learning peak"]:
        figure = f"{ours['learning peak'] / GIB:.1f} GiB beside {theirs['learning peak'] / GIB:.1f} GiB"
        is_met = ours["learning peak"] <= theirs["learning peak"]
        met.append(report(f"{case}: peak of learning", figure, "<= TRL's", is_met))
    for phase in ("learning", "generation") if ours and ours["learning peak"] else ():
        planned, peak = ours[f"{phase} planned"], ours[f"{phase} peak"]
        figure = f"{planned / GIB:.1f} GiB planned, {peak / GIB:.1f} GiB measured"
        met.append(report(f"{case}: the plan for {phase}", figure, "1 to 2.5 x", peak <= planned <= 2.5 * peak))
    return met


def cases():
    """Each case with its measurements. The long ones come last, so that a slow card still gives the others."""
    for model in MODELS:
        yield model, judge_gradients, [("gradients", model)]
        yield f"{model}, short", judge_steps, [("step", model, "short", kind) for kind in TRAINERS]
    for model in MODELS:
        yield f"{model}, long", judge_steps, [("step", model, "long", kind) for kind in TRAINERS]


def run(worker, cases, end):
    """Print each case's figures as soon as it has them, and all of them again at the end."""
    later, met, summary = sum(len(calls) for _, _, calls in cases), [], io.StringIO()
    for case, judge, calls in cases:
        results, lines = [], io.StringIO()
        for call in calls:
            later, left = later - 1, end - time.monotonic()
            print(f"\n-- {', '.join(call)} ({max(left, 0):.0f} s left)", flush=True)
            result, problem = worker.call(min(MOST, max(left - KEPT * later, left / (later + 1))), STEPS, *call)
            results.append(result)
            if problem:
                met.append(False)
                print(f"FAILED: {problem}", flush=True)
                summary.write(f"{', '.join(call)}: FAILED: {problem}\n")
        if any(results):
            with contextlib.redirect_stdout(lines):
                met += judge(case, *results)
        print(lines.getvalue(), end="", flush=True)
        summary.write(lines.getvalue())
    print(f"\nAll figures:\n{summary.getvalue()}", end="", flush=True)
    return all(met)


def main():
    end = time.monotonic() + BUDGET
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ.update(HF_HUB_OFFLINE="1", TRL_EXPERIMENTAL_SILENCE="1", PYTHONUNBUFFERED="1")
    with contextlib.closing(Worker()) as worker:
        machine, problem = worker.call(MOST, STEPS, "machine")
        if problem:
            sys.exit(f"Nothing can be measured: {problem}")
        print(machine, flush=True)
        return run(worker, list(cases()), end)


if __name__ == "__main__":
    raise SystemExit(not main())
