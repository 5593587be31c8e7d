"""What a worker costs: the memory of 256 LangGraph agents at once, and the time to start a run in a warm one."""

import multiprocessing
import os
import random
import statistics
import threading
import time

import psutil
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from agentenv_trl import AgentEnv, Score, Task, evaluate
from agentenv_trl.core import runtime
from agentenv_trl.inspect.guessing import RandomPolicy
from agentenv_trl.rollout.loop import play
from benchmarks.figures import report
from tests.agent.support import ask

AGENTS, STARTS = 256, 200
TASKS = [Task(id="sum", prompt="What is 2 + 3?")]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def megabytes_of_an_agent():
    """The proportional set size of the workers and their server, while every agent is at the end of its run."""
    everyone, sizes = multiprocessing.Barrier(AGENTS + 1), []

    def run(task, endpoint):
        model = ChatOpenAI(model=endpoint.model, base_url=endpoint.base_url, api_key=endpoint.api_key)
        try:
            create_agent(model, [add]).invoke({"messages": task.messages}, {"recursion_limit": 100})
        finally:
            everyone.wait()
            everyone.wait()
        return 1

    def measure():
        everyone.wait()
        sizes.extend(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
        everyone.wait()

    tasks = [TASKS[0].model_copy(update={"max_calls": 2})]
    with AgentEnv.agent(run, tasks) as env:
        threading.Thread(target=measure, daemon=True).start()
        summary = evaluate(env, policy="random", rollouts=AGENTS, concurrency=AGENTS, progress=False).summary
    assert summary.endings == {"finished": AGENTS} and len(sizes) == AGENTS + 1, summary
    return sum(sizes) / AGENTS / 1e6


def seconds_to_start():
    """From the start of an episode to the first line of its agent. The first run's worker is not warm."""

    def run(task, endpoint):
        began = time.monotonic()
        ask(endpoint)
        return Score(1, metrics={"began": began})

    waits = []
    with AgentEnv.agent(run, TASKS) as env:
        (suite,) = env.suites
        suite.prepare()
        for _ in range(1 + STARTS):
            started, episode = time.monotonic(), suite.start(TASKS[0], can_wait=True)
            outcome = runtime.run(play(episode, RandomPolicy(episode.tools, random.Random(0), 0))).outcome
            waits.append(outcome.metrics["began"] - started)
            runtime.wait(episode.closed)
    return waits[1:]


def main():
    os.environ["LANGSMITH_TRACING"] = "false"
    waits, size = seconds_to_start(), megabytes_of_an_agent()
    usual, slowest = statistics.median(waits) * 1e3, max(waits) * 1e3
    return all(
        [
            report("a warm worker starts a run", f"{usual:.1f} ms, at most {slowest:.1f}", "<= 20 ms", slowest <= 20),
            report(f"{AGENTS} LangGraph agents at once", f"{size:.1f} MB each", "<= 40 MB", size <= 40),
        ]
    )


if __name__ == "__main__":
    raise SystemExit(not main())
