"""Callbacks that other threads post to the loop."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

from agentenv_trl.core import runtime


def test_a_batch_of_posts_wakes_the_loop_once_and_runs_in_order_past_an_error(monkeypatch):
    is_busy, may_go_on, seen, wake_ups = threading.Event(), threading.Event(), [], []
    variable, wake = contextvars.ContextVar("variable"), runtime.loop().call_soon_threadsafe
    runtime.post(lambda: is_busy.set() or may_go_on.wait())
    assert is_busy.wait(60)
    monkeypatch.setattr(runtime.loop(), "call_soon_threadsafe", lambda *args: wake_ups.append(wake(*args)))
    for number in range(100):
        variable.set(number)
        runtime.post(lambda: seen.append(variable.get()) or 1 / (variable.get() - 50))
    runtime.post((done := threading.Event()).set)
    count = len(wake_ups)
    may_go_on.set()
    assert done.wait(60) and seen == list(range(100)) and count == 1


def test_no_answer_is_lost_between_many_threads_with_loops_of_their_own():
    async def ask():
        for number in range(500):
            runtime.post((answer := runtime.AwaitableFuture()).set_result, number)
            assert await asyncio.wait_for(answer, 60) == number
        return True

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: asyncio.run(ask()), range(8)))
