"""Plays one episode on an A2E host, as the keywords of `AgentEnv.a2e` say."""

import asyncio
import contextlib
import inspect
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field
from pydantic_core import to_jsonable_python

from agentenv_trl.backends.a2e.data import DataPlane, DataRoots
from agentenv_trl.backends.a2e.protocol import HostError, Message, Observation, Push, checked, protocol_error
from agentenv_trl.backends.a2e.sessions import HostSession, SessionOptions, SessionPool
from agentenv_trl.backends.a2e.stepping import Scope, Stepper
from agentenv_trl.core.content import as_text
from agentenv_trl.core.episode import OVER
from agentenv_trl.core.errors import CrashError, SetupError, ToolError, WorldError, logger
from agentenv_trl.core.score import Score
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import World
from agentenv_trl.core.world_runner import GRACE_SECONDS
from agentenv_trl.data.references import find_function
from agentenv_trl.kit.workspace import Artifact

MISTAKES = frozenset({"tool_error", "tool_denied", "unknown_tool", "unknown_action", "schema_violation"})
"""The error codes that are always the model's doing."""
_MAX_MISTAKE_CHARS = 900
_REFUSED_CONNECTION = frozenset({"unauthorized", "version_mismatch"})
_BREAKDOWNS = frozenset({"sandbox_crash", "out_of_memory", "timeout", *_REFUSED_CONNECTION})
"""With one of these codes, a tool's failure is not an ordinary result."""
MAX_UNSEEN = 16
"""Beyond this many, the oldest pushes are merged, so that a chatty host cannot fill the model's context."""
LONGEST_WAIT = 3600.0
"""This replaces a deadline that was turned off, since a host may never answer."""

# A command line can only give text. It names a function as `file.py:name`, and a list as `a,b`.
_Function = Annotated[Callable[..., Any], BeforeValidator(lambda it: find_function(it) if isinstance(it, str) else it)]
_COMMAS = BeforeValidator(lambda it: [part.strip() for part in it.split(",")] if isinstance(it, str) else it)


class A2EOptions(SessionOptions):
    """The keywords of `AgentEnv.a2e`, beside the shared settings."""

    env_name: str = "default"
    actions: Annotated[tuple[_Function, ...], _COMMAS] = ()
    host_tools: bool | Annotated[tuple[str, ...], _COMMAS] = True
    mistakes: Annotated[frozenset[str], _COMMAS] = frozenset()
    observe: bool = True
    needs_reply: bool = False
    render: _Function | None = None
    on_push: _Function | None = None
    push_rewards: bool = True
    score: _Function | None = None
    data_root: Annotated[str, Field(min_length=1)] | None = None
    collect: str | None = None
    collect_bytes: Annotated[int, Field(ge=0)] = 0
    batch_step: Literal["auto", "host", "session", "off"] = "auto"


class ToolResult(BaseModel):
    success: bool
    data: Any = None
    summary: Any = None
    error: Any = None
    error_code: str | None = None


@dataclass(frozen=True)
class Playthrough:
    """What a `score` callback is given. `reward` is the score that there would be without it."""

    task: Task
    reply: str
    reward: float
    step_rewards: tuple[float, ...]
    state: Any
    """The last observation's state, with later pushes applied."""
    done: bool
    truncated: bool
    artifacts: tuple[Artifact, ...]


class Link:
    """What all of a process's episodes on one host share."""

    def __init__(
        self, pool: SessionPool, options: A2EOptions, settings: Settings, scope: Scope, data_root: str | None
    ) -> None:
        self.pool, self.options, self.rule = pool, options, settings.rule
        self.reset_timeout = settings.reset_timeout or LONGEST_WAIT
        self.tool_timeout = settings.tool_timeout or LONGEST_WAIT
        self.stepper = Stepper(scope, self.tool_timeout)
        self.roots = None if data_root is None else DataRoots(pool, data_root, self.reset_timeout)
        pool.shared = scope == "session"

    async def close(self) -> None:
        try:
            if self.roots is not None:
                await self.roots.close()
        finally:
            await self.pool.close()


def reset_request(options: A2EOptions, task: Task) -> Message:
    try:
        config = to_jsonable_python(task.config, inf_nan_mode="null")
    except ValueError as error:
        raise SetupError(f"Task {task.id!r}: `config` goes to the host as JSON, so it must be JSON. {error}") from None
    return {"env_name": options.env_name, "seed": task.seed, "options": config}


class HostWorld(World):
    _session: HostSession

    def __init__(self, link: Link) -> None:
        self._link, self._options = link, link.options
        self._connected = False
        self._all_answered = True  # Every request that we sent has been answered.
        self._episode_id: str | None = None
        self._early_pushes: list[Message] = []
        self._data: DataPlane | None = None
        self._state: Any = None
        self._ahead: Message = {}  # A push that follows a step can overtake that step's reply.
        self._step_rewards: list[float] = []
        self._push_reward = 0.0
        self._done = self._truncated = False
        self._bad_push: WorldError | None = None

    async def reset(self, task: Task) -> None:
        link, on_push = self._link, self._options.on_push
        self._inbox = Inbox(None if on_push is None else partial(on_push, task))
        self._session, self._connected = await link.pool.acquire(), True
        self._context.check_overrun = self._check_alive
        request = reset_request(self._options, task)
        if link.roots is not None:
            self._data = DataPlane(self._request, link.roots.take(), link.reset_timeout)
            await self._data.restore()
            await self._data.stage(task.files)
            request["options"]["data_root"] = self._data.root
        self._session.listeners.add(self._take_push)
        reply = await self._request("env/reset/req", link.reset_timeout, **request)
        observation = checked(Observation, reply.get("obs"))
        self._episode_id = observation.episode_id
        self._take(observation)
        while self._early_pushes:
            self._take_push(self._early_pushes.pop(0))

    async def _check_alive(self) -> None:
        with _too_big_is_a_crash():
            await self._session.check_alive()

    async def observe(self) -> str:
        return self._view(self._state)

    async def play(self, move: Callable[[], Awaitable[str]]) -> str:
        """Make a `step` or a `use_tool`, and give what the model sees."""
        try:
            with _too_big_is_a_crash():
                text = OVER if self._over else await move()
        except HostError as error:
            if not self._done:
                raise self._failure(error.code, error.text, is_mistake=error.code in MISTAKES) from None
            text = OVER  # A push ended the game while the request was on its way.
        # Updates go first. They happened first, and a long result is cut from its end.
        return "\n".join([*self._inbox.read(), text])

    async def step(self, action: Message) -> str:
        assert self._episode_id is not None
        with self._in_flight():
            reply = await self._link.stepper.step(self._session, self._episode_id, action)
        observation = checked(Observation, reply.get("obs"))
        if observation.episode_id != self._episode_id:
            raise protocol_error(f"a step of the episode {observation.episode_id!r:.80}, not of {self._episode_id!r}")
        self._step_rewards.append(observation.reward or 0.0)
        self._take(observation)
        return self._view(observation.state)

    async def use_tool(self, name: str, arguments: Message) -> str:
        timeout = self._link.tool_timeout
        reply = await self._request(
            "tool/call/req", timeout, tool_name=name, arguments=arguments, timeout=math.ceil(timeout)
        )
        result = checked(ToolResult, reply.get("data"))
        if result.success:
            return as_text(result.summary if result.summary and not result.data else result.data)
        why = as_text(result.error or result.data or "The tool failed.")
        raise self._failure(result.error_code or "", why, is_mistake=result.error_code not in _BREAKDOWNS)

    def _failure(self, code: str, text: str, is_mistake: bool) -> Exception:
        """The exception for the host's error on a move of the model's."""
        self._link.rule.check_message(text)
        if is_mistake or code in self._options.mistakes:
            return self._mistake(text or code)
        message = f"the host answered with {code}: {text:.1000}"
        if code in _REFUSED_CONNECTION:
            return WorldError(message, "host_error")
        return CrashError(f'{message} (to let the model play on, pass `mistakes=["{code}"]`)', code)

    async def score(self, reply: str) -> Score | float:
        with _too_big_is_a_crash():
            return await self._score(reply)

    async def _score(self, reply: str) -> Score | float:
        if self._link.stepper.scope == "host" and self._all_answered:
            # A batch is answered on another session's stream, so its pushes may still be on their way on this one.
            await self._session.request("ping")
        self._session.listeners.discard(self._take_push)
        if self._bad_push is not None:
            raise self._bad_push
        if not self._over:
            self._session.raise_if_failed()  # A push with a reward may have been lost with the stream.
        reward = math.fsum(self._step_rewards) + self._push_reward
        if self._options.score is None:
            solved = None if self._done and not self._truncated else False
            return Score(reward, solved, {"steps": len(self._step_rewards), "truncated": self._truncated})
        rewards, ends = tuple(self._step_rewards), (self._done, self._truncated)
        played = Playthrough(self.task, reply, reward, rewards, self._state, *ends, tuple(await self._artifacts()))
        score: Score | float = await _call_back(self._options.score, played)
        return score

    async def close(self) -> None:
        if not self._connected:
            return
        self._connected = False
        self._session.listeners.discard(self._take_push)
        link = self._link
        try:
            if self._data is not None and not link.pool.shared:
                await self._catch_up()
            await self._close_episode()
        finally:
            await link.pool.release(self._session)
            await self._inbox.delivered()
            if link.roots is not None and self._data is not None:
                await link.roots.give_back(self._data.root, reusable=self._all_answered)

    async def _catch_up(self) -> None:
        """After a cut stream or a missed deadline, learn whether the host is still working in the data root."""
        session = self._session
        if session.failure is not None:
            await self._link.pool.revive(session)
        await session.wait_until_free(GRACE_SECONDS)
        was_forgotten = session.failure is not None and session.failure.cause == "session_lost"
        # A batch travels on another episode's session, and a reset that was answered late leaves no id to close.
        is_idle = not session.busy and self._link.stepper.scope == "off" and self._episode_id is not None
        self._all_answered |= was_forgotten or is_idle

    @property
    def _over(self) -> bool:
        return self._done or self._truncated or not self._all_answered

    async def _request(self, kind: str, deadline: float | None = None, /, **fields: Any) -> Message:
        with self._in_flight():
            return await self._session.request(kind, deadline, **fields)

    @contextlib.contextmanager
    def _in_flight(self) -> Iterator[None]:
        self._session.raise_if_failed()
        all_answered, self._all_answered = self._all_answered, False
        try:
            yield
        except HostError:
            self._all_answered = all_answered
            raise
        except (TimeoutError, asyncio.CancelledError):
            self._context.incomplete = True
            self.finish()  # The host may still run the request, so the game ends even if this is a mistake.
            raise
        self._all_answered = all_answered

    async def _close_episode(self) -> None:
        # A session of its own takes one request at a time. Its next reset closes the episode in any case.
        free = self._session.failure is None and (self._link.pool.shared or not self._session.busy)
        if free and (episode_id := self._episode_id) is not None:
            self._episode_id = None
            await self._request("env/close/req", episode_id=episode_id)

    async def _artifacts(self) -> list[Artifact]:
        options = self._options
        if self._data is None or options.collect is None:
            return []
        await self._close_episode()  # An environment writes out its files when it closes.
        return await self._data.collect(options.collect, options.collect_bytes > 0, options.collect_bytes)

    def _take(self, observation: Observation) -> None:
        self._state, ahead, self._ahead = observation.state, self._ahead, {}
        self._merge(ahead)
        self._done |= observation.done
        self._truncated |= observation.truncated
        if self._over:
            self.finish()

    def _take_push(self, message: Message) -> None:
        if self._episode_id is None:  # A push can overtake the code that waits for the reset's reply.
            self._early_pushes.append(message)
        elif message.get("episode_id") == self._episode_id:
            try:
                self._apply(checked(Push, message))
            except WorldError as error:
                self._bad_push = error
                self.finish()

    def _apply(self, push: Push) -> None:
        self._inbox.add(push)
        self._merge(push.delta)
        if (push.step_id or 0) > len(self._step_rewards):
            self._ahead |= push.delta
        if self._options.push_rewards:
            self._push_reward += push.reward or 0.0
        if push.terminal:
            self._done = True
            self.finish()

    def _merge(self, delta: Message) -> None:
        if isinstance(self._state, dict):
            self._state = self._state | delta

    def _mistake(self, text: str) -> ToolError:
        updates = self._inbox.peek()
        if len(message := "\n".join([text, *updates])) > _MAX_MISTAKE_CHARS:
            return ToolError(text)  # The updates would be cut, so they wait for the next result.
        self._inbox.read()
        return ToolError(message)

    def _view(self, state: Any) -> str:
        render = self._options.render
        return as_text(state if render is None else render(state))


@contextlib.contextmanager
def _too_big_is_a_crash() -> Iterator[None]:
    """The model can send huge arguments, or ask for a huge result. As a fault, that would get it out of its score."""
    try:
        yield
    except WorldError as error:
        if error.cause in ("request_too_big", "answer_too_big"):
            raise CrashError(str(error), error.cause) from None
        raise


async def _call_back(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run a user's callback, off the loop if it may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    value = await asyncio.to_thread(function, *arguments)
    return await value if inspect.isawaitable(value) else value


class Inbox:
    """Keeps the state that a host pushes for the model's next result, and hands it to `on_push` in order."""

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
                await _call_back(callback, self._undelivered.popleft())
            except Exception:
                logger.exception("A2E: `on_push` failed. The episode goes on.")


def _line(push: Push) -> str:
    """Rewards are left out, as they are from steps."""
    fields = {"event": push.event_type, "reason": push.reason, "delta": push.delta, "over": push.terminal}
    return f"Update: {as_text({key: value for key, value in fields.items() if value})}"
