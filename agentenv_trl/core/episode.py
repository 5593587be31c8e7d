"""One play of one task.

An episode is one task on the background loop, which serves requests in the order that they came. Its public methods
may be called from any thread. The futures that they return never fail: a failure goes into the outcome.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from agentenv_trl.core import runtime
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.content import Messages, ToolCall, as_reply, defuse, shorten
from agentenv_trl.core.errors import ToolError, WorldError
from agentenv_trl.core.failures import Crash, Fault
from agentenv_trl.core.outcome import Ending, Outcome, opening_messages
from agentenv_trl.core.ranking import Standing
from agentenv_trl.core.runtime import AwaitableFuture
from agentenv_trl.core.score import NO_SCORE, Score, checked_score
from agentenv_trl.core.settings import Settings
from agentenv_trl.core.task import Message, Task
from agentenv_trl.core.tools import END_TURN, Tool, Toolset
from agentenv_trl.core.world import Call, World
from agentenv_trl.core.world_runner import GRACE_SECONDS, WorldRunner

OVER = "The episode is over."
_RETRY_SECONDS = 0.1
ABORTED = Fault("aborted", "the episode was closed before it ended")
_CHOSEN_ENDINGS = (Ending.REPLY, Ending.DONE, Ending.MALFORMED, Ending.STOPPED)

# A request holds the work, the future for its answer, and the answer to give if the episode ends first.
_Request = tuple[Callable[[], Awaitable[Any]], AwaitableFuture[Any], Any]


@dataclass(frozen=True, slots=True)
class Action:
    """A policy's next message, and what it means. With no calls and no `ending`, `reply` answers the user."""

    message: dict[str, Any] | None = None
    calls: Sequence[ToolCall] = ()
    reply: str = ""
    ending: Ending | None = None


class Supervisor(Protocol):
    """What the episodes of one backend share."""

    backend: Backend
    settings: Settings
    log: Any

    @property
    def reset_slots(self) -> AbstractAsyncContextManager[None]: ...
    def admit(self, episode: "Episode") -> None: ...
    def dismiss(self, episode: "Episode") -> None: ...
    async def judge(self, episode: "Episode", outcome: Outcome) -> Outcome: ...
    def tear_down(self, runner: WorldRunner) -> "asyncio.Task[None]": ...


class Episode:
    def __init__(
        self, supervisor: Supervisor, task: Task, tools: Toolset, after: AwaitableFuture[None] | None, can_wait: bool
    ) -> None:
        self.supervisor, self.task, self.tools = supervisor, task, tools
        self.opened: AwaitableFuture[str] = AwaitableFuture()
        """The observation, once the reset has succeeded or failed."""
        self.outcome: AwaitableFuture[Outcome] = AwaitableFuture()
        self.closed: AwaitableFuture[None] = AwaitableFuture()
        self.ending: Ending | None = None
        self.is_incomplete = False
        """Once it is scored, whether its world said so. See `Context.incomplete`."""
        self.turn = 0
        """How many of the user's turns have been answered."""
        self.turn_prompt: str | None = None
        """The user's message that waits for a reply, from the second turn on."""
        self.calls: list[Call] = []
        self.rewards: list[float] = []
        """What the world has given through `add_reward`."""
        self.earned_before: list[float] = []
        """For each of the policy's messages, the sum of those rewards when it came."""
        self.messages: Messages = []
        """The conversation as `begin` and `step` have written it."""
        self.other_tools: dict[str, Callable[[Any], Awaitable[Any]]] = {}
        """Tools that a trainer brings. `step` hands them the arguments, and shows the model what they return."""
        self._backend, self._settings = supervisor.backend, supervisor.settings
        self._rule = self._settings.rule
        self._takes_replies = self._backend.needs_reply(task)
        self._new_runner = partial(WorldRunner, self._backend, task, can_wait)
        self._runner = self._new_runner()
        self._history: list[Call | Message] = []
        self._reply = self._observation = ""
        self._failure: Fault | Crash | None = None
        self._seconds = dict.fromkeys(("queue", "reset", "tools", "score"), 0.0)
        self._requests: list[_Request] = []
        self._wakeup: asyncio.Future[None] | None = None
        self._reply_timer: asyncio.TimerHandle | None = None
        self._teardowns: list[asyncio.Task[None]] = []
        self._life: asyncio.Task[None] | None = None
        runtime.post(self._start, after)

    @property
    def over(self) -> bool:
        return self.ending is not None

    async def begin(self, prompt: Messages | None, make_safe: Callable[[str], str]) -> None:
        """Start `messages`, which waits only for a world that observes. All the world's text passes `make_safe`."""
        observation = await self.opened if self._backend.observes(self.task) else ""
        self.messages, self._make_safe = opening_messages(self.task, make_safe(observation), prompt), make_safe

    async def step(self, action: Action) -> None:
        """Add the action's message, and then the results of its calls or the user's next message."""
        if action.message is not None:
            self.messages.append(action.message)
            self.earned_before.append(sum(self.rewards))
        for name, arguments in action.calls:
            result = await self.other_tools.get(name, partial(self.call, name))(arguments)
            content = self._make_safe(result) if isinstance(result, str) else result
            self.messages.append({"role": "tool", "name": self._make_safe(defuse(name)), "content": content})
        if action.ending is not None or not (action.calls or self._takes_replies):
            await self._request(partial(self._end_with_reply, action.ending or Ending.REPLY, action.reply), None)
        elif not action.calls and (prompt := await self.reply(action.reply)) is not None and not self.over:
            self.messages.append({"role": "user", "content": self._make_safe(prompt)})

    def call(self, name: str, arguments: Any) -> AwaitableFuture[str]:
        """Run a tool, and give what the model sees."""
        return self._request(partial(self._call, name, arguments), OVER)

    def reply(self, text: str) -> AwaitableFuture[str | None]:
        """Answer the open turn, and give the user's next message, if there is one."""
        return self._request(partial(self._plain_reply, as_reply(text)), None)

    def end(self, ending: Ending = Ending.STOPPED, reply: str = "") -> AwaitableFuture[Outcome]:
        """End after the calls already made, and score. On an episode that is over, this changes nothing."""
        if not self.over:
            self._request(partial(self._end_with_reply, ending, reply), None)
        return self.outcome

    def with_world(self, function: Callable[[World], Any]) -> AwaitableFuture[Any]:
        """Run `function(world)` between calls, as a method of the world. It gives `None` if the episode is over."""
        return self._request(partial(self._with_world, function), None)

    def fail(self, error: Exception) -> AwaitableFuture[Outcome]:
        """End with a failure of the policy's, such as the outage of a served model."""
        runtime.post(self._fail, error, "policy")
        return self.outcome

    def abort(self) -> AwaitableFuture[None]:
        """Tear down without a score. A method that is running gets a moment to finish."""
        runtime.post(self._abort)
        return self.closed

    def _request(self, work: Callable[[], Awaitable[Any]], too_late: Any) -> AwaitableFuture[Any]:
        future: AwaitableFuture[Any] = AwaitableFuture()
        runtime.post(self._enqueue, (work, future, too_late))
        return future

    # Everything below runs on the loop.

    def _start(self, after: AwaitableFuture[None] | None) -> None:
        self._life = asyncio.create_task(self._live(after))
        self.supervisor.admit(self)

    def _enqueue(self, request: _Request) -> None:
        if self.over:
            request[1].set_result(request[2])
        else:
            self._requests.append(request)
            self._wake()

    def _wake(self) -> None:
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    def _end(self, ending: Ending) -> None:
        self.ending = self.ending or ending
        self._wake()

    def _end_with(self, failure: Fault | Crash) -> None:
        """The first failure counts. It overrides an ordinary ending, since a score can still fail."""
        if self._failure is None and not self.outcome.done():
            self.ending, self._failure = Ending.FAULT if isinstance(failure, Fault) else Ending.CRASHED, failure
        self._wake()

    def _fail(self, error: BaseException, phase: str, tool: str | None = None) -> None:
        self._end_with(self._rule.classify(error, phase, tool))

    def _abort(self) -> None:
        if not self.over:
            self._end_with(ABORTED)
        if not self.outcome.done():
            grace = 0 if self._runner.waits_for_a_place else GRACE_SECONDS
            asyncio.get_running_loop().call_later(grace, self._interrupt)

    def _interrupt(self) -> None:
        if self._life is not None and not self.outcome.done():
            self._life.cancel()

    async def _live(self, after: AwaitableFuture[None] | None) -> None:
        outcome = None
        try:
            await self._open(after)
            await self._serve()
            self._refuse_requests()
            outcome = self._conclude(await self._score())
        except asyncio.CancelledError:
            self._end_with(ABORTED)
        except Exception as error:
            self._fail(error, "internal")
        self._teardowns.append(self.supervisor.tear_down(self._runner))
        self._publish(await self.supervisor.judge(self, outcome or self._conclude(None)))
        await asyncio.wait(self._teardowns)
        del self._runner, self._teardowns
        self.supervisor.dismiss(self)
        self.closed.set_result(None)

    async def _open(self, after: AwaitableFuture[None] | None) -> None:
        queued = time.perf_counter()
        if after is not None:
            await after
        async with self.supervisor.reset_slots:
            started = time.perf_counter()
            await self._reset()
        self._seconds.update(queue=started - queued, reset=time.perf_counter() - started)
        self.rewards = self._runner.context.rewards
        self.earned_before = [sum(self.rewards)] * len(self.earned_before)  # A policy may act before the reset ends.
        self._runner.context.on_finish = partial(runtime.post, self._wake)
        self._check_limits()
        self._restart_reply_timer()
        self.opened.set_result(self._observation)

    async def _reset(self) -> None:
        for attempt in range(self._settings.reset_retries + 1):
            if self.over:
                return
            try:
                self._observation = self._as_prompt(await self._runner.open(self._settings.reset_timeout))
                return
            except Exception as error:
                fault = self._rule.classify(error, "reset")
            assert isinstance(fault, Fault)
            if fault.fatal or attempt == self._settings.reset_retries:
                self._end_with(fault)
                return
            self.supervisor.log.failure("reset_retries", fault, self.task)
            self._teardowns.append(self.supervisor.tear_down(self._runner))
            self._runner = self._new_runner()
            await asyncio.sleep(_RETRY_SECONDS * 2**attempt)

    def _as_prompt(self, text: str) -> str:
        if (kept := shorten(text, self._settings.max_observation_chars)) != text:
            self.supervisor.log.cut_observation(len(text), self.task)
        return defuse(kept)

    async def _serve(self) -> None:
        while not self.over:
            if self._requests:
                work, future, answer = self._requests.pop(0)
                try:
                    answer = await work()
                    self._check_limits()
                finally:
                    future.set_result(answer)
                del work, future, answer
            else:
                self._wakeup = asyncio.get_running_loop().create_future()
                await self._wakeup
                self._check_limits()

    def _check_limits(self) -> None:
        if self._runner.context.finished:
            self._end(Ending.FINISHED)
        elif self.task.max_calls is not None and len(self.calls) >= self.task.max_calls:
            self._end(Ending.MAX_CALLS)

    async def _call(self, name: str, arguments: Any) -> str:
        started, context, executor = time.perf_counter(), self._runner.context, self._runner.executor
        tool, earlier_rewards = self.tools.get(name), len(self.rewards)
        mistake, context.calling = False, name
        try:
            result = await self._run_tool(name, tool, arguments)
        except Exception as error:
            mistake = self._rule.is_mistake(error, tool.mistakes if tool else ())
            result = self._backend.word_mistake(error) if mistake else OVER
            if not mistake:
                self._fail(error, "tool", name)
            elif (overdue := executor.overdue) is not None:
                await asyncio.wait([overdue], timeout=GRACE_SECONDS)  # If it ends soon, the calls stay in order.
        context.calling, seconds = None, time.perf_counter() - started
        self._seconds["tools"] += seconds
        call = Call(name, arguments, defuse(result), mistake, seconds, sum(self.rewards[earlier_rewards:], 0.0))
        for calls in (self.calls, self._history, context.calls):
            calls.append(call)
        return call.result

    async def _run_tool(self, name: str, tool: Tool | None, arguments: Any) -> str:
        if tool is None:  # A forbidden tool gets the same words, which reveal nothing about it.
            known = ", ".join(sorted({*self.tools, *self.other_tools})) or "none"
            raise ToolError(f"There is no tool {name!r:.80}. The tools are: {known}.")
        if not isinstance(arguments, dict):
            raise ToolError("Invalid arguments. They must be a JSON object.")
        parsed = tool.parse(arguments)
        if name == END_TURN and self._takes_replies:
            prompt = await self._take_reply(as_reply(parsed["response"]))
            return OVER if prompt is None else prompt
        result = await self._runner.call(tool, parsed, tool.timeout or self._settings.tool_timeout)
        return shorten(result, self._settings.max_result_chars)

    async def _take_reply(self, text: str) -> str | None:
        open_prompt = self.turn_prompt
        self._keep_reply(text)
        try:
            prompt = await self._runner.reply(text, self._settings.score_timeout)
        except ToolError:  # The world refused the reply, so the turn is still open and the score must not see it.
            self._runner.context.replies.pop()
            self.turn, self.turn_prompt, self._reply = self.turn - 1, open_prompt, ""
            raise
        self.turn_prompt = None if prompt is None else self._as_prompt(prompt)
        if prompt is None or self.turn == self._settings.max_turns:
            self._end(Ending.REPLY if prompt is None else Ending.MAX_TURNS)
            return None
        self._reply = ""
        self._restart_reply_timer()
        return self.turn_prompt

    def _keep_reply(self, text: str) -> None:
        self._runner.context.replies.append(text)
        self.turn, self.turn_prompt, self._reply = self.turn + 1, None, text

    async def _plain_reply(self, text: str, is_last: bool = False) -> str | None:
        prompt = None
        try:
            prompt = await self._take_reply(text)
        except Exception as error:
            if isinstance(error, ToolError):
                self._end(Ending.REPLY)  # Outside a call, the model cannot be told to try again.
            else:
                self._fail(error, "reply")
        goes_on = prompt is not None and not (is_last or self._runner.context.finished)
        self._history += [Message(role="assistant", content=text)] * bool(text or goes_on)
        self._history += [Message(role="user", content=prompt or "")] * goes_on
        return prompt

    async def _end_with_reply(self, ending: Ending, reply: str) -> None:
        reply = as_reply(reply)
        if self._backend.hears_replies and ending in (Ending.REPLY, Ending.DONE):
            open_turn = self.turn
            await self._plain_reply(reply, is_last=True)
            self._reply = reply if self.turn > open_turn else ""
        elif reply or ending is Ending.REPLY:
            self._keep_reply(reply)
            self._history += [Message(role="assistant", content=reply)] * bool(reply)
        self._end(ending)

    async def _with_world(self, function: Callable[[World], Any]) -> Any:
        try:
            return await self._runner.executor.run(partial(function, self._runner.world), self._settings.tool_timeout)
        except Exception as error:
            self._fail(error, "expert")
            return None

    def _restart_reply_timer(self) -> None:
        if self._reply_timer is not None:
            self._reply_timer.cancel()
        if (timeout := self._settings.reply_timeout) is not None and not self.over:
            self._reply_timer = asyncio.get_running_loop().call_later(timeout, self._miss_reply, timeout)

    def _miss_reply(self, timeout: float) -> None:
        if not self.over:
            self._fail(WorldError(f"no reply within {timeout:g} s", "reply_timeout"), "reply")

    async def _score(self) -> Score | None:
        if self._failure is not None:
            return None
        started = time.perf_counter()
        try:
            value = await self._runner.score(self._reply, self._settings.score_timeout)
            defines_solved = self._backend.defines_solved(self.task)
            return None if value is NO_SCORE else checked_score(value, sum(self.rewards), defines_solved)
        except Exception as error:
            self._fail(error, "score")
            return None
        finally:
            self._seconds["score"] = time.perf_counter() - started

    def _refuse_requests(self) -> None:
        while self._requests:
            self._enqueue(self._requests.pop(0))

    def _publish(self, outcome: Outcome) -> None:
        self._refuse_requests()
        self._restart_reply_timer()
        if not self.opened.done():
            self.opened.set_result("")
        self.supervisor.log.outcome(outcome)
        self.outcome.set_result(outcome)

    def _conclude(self, score: Score | None) -> Outcome:
        self._runner.context.end()
        self.is_incomplete = self._runner.context.incomplete
        outcome = Outcome(
            self.task,
            self.ending or Ending.FAULT,
            reward=None if score is None else score.reward,
            solved=None if score is None else score.solved,
            metrics={} if score is None else score.metrics,
            reply=self._reply,
            turns_left_open=self._turns_left_open(),
            observation=self._observation,
            calls=tuple(self.calls),
            seconds=self._seconds,
            history=tuple(self._history),
            reason="" if score is None else score.reason,
            standing=self._standing(),
            defines_solved=self._backend.defines_solved(self.task),
        )
        return outcome if self._failure is None else outcome.after(self._failure, self._settings, sum(self.rewards))

    def _standing(self) -> Standing:
        if self.is_incomplete:
            return Standing.INCOMPLETE
        if self._runner.context.finished or not self._backend.has_own_end(self.task):
            return Standing.COMPLETE
        was_stalling = bool(self.calls) and self.calls[-1].mistake
        return Standing.INCOMPLETE if self.ending in _CHOSEN_ENDINGS or was_stalling else Standing.CUT_OFF

    def _turns_left_open(self) -> int:
        if not self._takes_replies or self.ending in (Ending.FAULT, Ending.CRASHED, Ending.FINISHED):
            return 0
        return max(int(self.turn_prompt is not None), 1 + len(self.task.turns) - self.turn)
