"""Keeps the state that a host pushes for the model's next result, and hands it to the user's callback in order."""

import asyncio
import inspect
from collections import deque
from collections.abc import Callable
from typing import Any

from agentenv_trl.backends.a2e.messages import Push
from agentenv_trl.core.content import as_text
from agentenv_trl.core.errors import logger

MAX_UNSEEN = 16
"""Beyond this many, the oldest pushes are merged, so that a chatty host cannot fill the model's context."""


async def call_back(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run a user's callback, off the loop if it may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    value = await asyncio.to_thread(function, *arguments)
    return await value if inspect.isawaitable(value) else value


class Inbox:
    def __init__(self, callback: Callable[[Push], Any] | None) -> None:
        self._callback = callback
        self._unseen: deque[Push] = deque()
        self._undelivered: deque[Push] = deque()
        self._delivery: asyncio.Task[None] | None = None

    def add(self, push: Push) -> None:
        self._unseen.append(push)
        if len(self._unseen) > MAX_UNSEEN:
            oldest, older = self._unseen.popleft(), self._unseen.popleft()
            self._unseen.appendleft(older.model_copy(update={"delta": oldest.delta | older.delta}))
        if self._callback is not None:
            self._undelivered.append(push.model_copy(deep=True))
            if self._delivery is None or self._delivery.done():
                self._delivery = asyncio.create_task(self._deliver(self._callback))

    def peek(self) -> list[str]:
        """A line for each push that the model has not seen."""
        return [_line(push) for push in self._unseen]

    def read(self) -> list[str]:
        lines = self.peek()
        self._unseen.clear()
        return lines

    async def delivered(self) -> None:
        if self._delivery is not None:
            await self._delivery

    async def _deliver(self, callback: Callable[[Push], Any]) -> None:
        while self._undelivered:
            try:
                await call_back(callback, self._undelivered.popleft())
            except Exception:
                logger.exception("A2E: `on_push` failed. The episode goes on.")


def _line(push: Push) -> str:
    """Rewards are left out, as they are from steps."""
    fields = {"event": push.event_type, "reason": push.reason, "delta": push.delta, "over": push.terminal}
    return f"Update: {as_text({key: value for key, value in fields.items() if value})}"
