"""One play of one task, and the one place where the table of outcomes is decided.

An episode is a single task on the background loop that serves requests in order. Its public methods may be called
from any thread, and return promises, which never fail: a failure becomes a `Fault` in the outcome.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from agentenv_trl.core import runtime
from agentenv_trl.core.errors import DeadlineError, Fault, SetupError, ToolError, WorldError, classify
from agentenv_trl.core.handoff import Promise, wake
from agentenv_trl.core.outcome import NO_SCORE, Ending, Outcome, checked_score
from agentenv_trl.core.stage import GRACE_SECONDS, Stage
from agentenv_trl.core.task import Task
from agentenv_trl.core.text import as_text, defuse, shorten
from agentenv_trl.core.tools import END_TURN, Tool
from agentenv_trl.core.world import Call, Score, World, overrides

if TYPE_CHECKING:
    from agentenv_trl.core.source import Source

OVER = "The episode is over."
_RETRY_SECONDS = 0.1
_ABORTED = Fault("aborted", "the episode was closed before it ended")

_Request = tuple[Callable[[], Awaitable[Any]], Promise[Any], Any]  # the work, its future, and the answer if too late


class Episode:
    def __init__(self, source: "Source", task: Task, after: Promise[None] | None = None) -> None:
        """Start playing `task`, once the teardown `after` is through."""
        self.source, self.task = source, task
        self.tools = source.toolset(task)
        self.opened: Promise[str] = Promise()
        """The observation, when the reset has ended either way."""
        self.outcome: Promise[Outcome] = Promise()
        self.closed: Promise[None] = Promise()
        self.ending: Ending | None = None
        self.turn = 0
        """How many turns have been answered."""
        self.turn_prompt = ""
        """The prompt of the open turn, from the second turn on."""
        self._settings = source.settings
        self._takes_replies = source.backend.needs_reply(task)
        self._stage = Stage(source.backend, task)
        self._calls: list[Call] = []
        self._reply = self._observation = ""
        self._fault: Fault | None = None
        self._seconds = dict.fromkeys(("queue", "reset", "tools", "score"), 0.0)
        self._requests: list[_Request] = []
        self._wakeup: asyncio.Future[None] | None = None
        self._reply_timer: asyncio.TimerHandle | None = None
        self._teardowns: list[asyncio.Task[None]] = []
        self._life: asyncio.Task[None] | None = None
        runtime.post(self._begin, after)

    @property
    def over(self) -> bool:
        return self.ending is not None

    def call(self, name: str, arguments: Any) -> Promise[str]:
        """Run a tool, and give what the model sees."""
        return self._request(partial(self._call, name, arguments), OVER)

    def reply(self, text: str) -> Promise[str | None]:
        """Answer the open turn, and give the next prompt, if there is one."""
        return self._request(partial(self._plain_reply, text), None)

    def end(self, ending: Ending = Ending.STOPPED, reply: str = "") -> Promise[Outcome]:
        """End after the calls already made, and score. On an episode that is over, this changes nothing."""
        if not self.over:
            self._request(partial(self._end_with_reply, ending, reply), None)
        return self.outcome

    def with_world(self, function: Callable[[World], Any]) -> Promise[Any]:
        """Run `function(world)` between calls, as a method of the world. Gives `None` if the episode is over."""
        return self._request(partial(self._with_world, function), None)

    def abort(self) -> Promise[None]:
        """Tear down without a score. What is running gets a short grace."""
        runtime.post(self._abort)
        return self.closed

    def _request(self, work: Callable[[], Awaitable[Any]], too_late: Any) -> Promise[Any]:
        future: Promise[Any] = Promise()
        runtime.post(self._enqueue, (work, future, too_late))
        return future

    # Everything below runs on the loop.

    def _begin(self, after: Promise[None] | None) -> None:
        self._life = asyncio.create_task(self._live(after))
        self.source.admit(self)

    def _enqueue(self, request: _Request) -> None:
        if self.over:
            request[1].set_result(request[2])
        else:
            self._requests.append(request)
            self._wake()

    def _wake(self) -> None:
        wake(self._wakeup)

    def _end(self, ending: Ending, fault: Fault | None = None) -> None:
        if not self.over or (fault is not None and self._fault is None):
            self.ending, self._fault = ending, fault
        self._wake()

    def _fail(self, error: BaseException, phase: str, tool: str | None = None) -> None:
        self._end(Ending.FAULT, classify(error, phase, tool))

    def _abort(self) -> None:
        if not self.over:
            self._end(Ending.FAULT, _ABORTED)
        if not self.outcome.done():
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self._interrupt)

    def _interrupt(self) -> None:
        if self._life is not None and not self.outcome.done():
            self._life.cancel()

    async def _live(self, after: Promise[None] | None) -> None:
        score = None
        try:
            await self._open(after)
            await self._serve()
            self._refuse_requests()
            score = await self._score()
        except asyncio.CancelledError:
            self._end(Ending.FAULT, _ABORTED)
        except Exception as error:
            self._fail(error, "internal")
        self._publish(score)
        self._teardowns.append(self.source.tear_down(self._stage))
        await asyncio.wait(self._teardowns)
        del self._stage, self._teardowns
        self.source.dismiss(self)
        self.closed.set_result(None)

    async def _open(self, after: Promise[None] | None) -> None:
        queued = time.perf_counter()
        if after is not None:
            await after
        async with self.source.reset_slots:
            started = time.perf_counter()
            await self._reset()
        self._seconds.update(queue=started - queued, reset=time.perf_counter() - started)
        self._stage.context.on_finish = partial(runtime.post, self._wake)
        self._check_limits()
        self._restart_reply_timer()
        self.opened.set_result(self._observation)

    async def _reset(self) -> None:
        for attempt in range(self._settings.reset_retries + 1):
            if self.over:
                return
            try:
                self._observation = await self._stage.open(self._settings.reset_timeout)
                return
            except Exception as error:
                fault = classify(error, "reset")
            if fault.fatal or attempt == self._settings.reset_retries:
                self._end(Ending.FAULT, fault)
                return
            self.source.log.failure("reset_retries", fault, self.task)
            self._teardowns.append(self.source.tear_down(self._stage))
            self._stage = Stage(self.source.backend, self.task)
            await asyncio.sleep(_RETRY_SECONDS * 2**attempt)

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
        if self._stage.context.finished:
            self._end(Ending.FINISHED)
        elif self.task.max_calls is not None and len(self._calls) >= self.task.max_calls:
            self._end(Ending.MAX_CALLS)

    async def _call(self, name: str, arguments: Any) -> str:
        started = time.perf_counter()
        tool = self.tools.get(name)
        mistake, overrun = False, self._stage.lane.is_stuck
        self._stage.context.calling = name
        try:
            result = await self._run_tool(name, tool, arguments)
        except Exception as error:
            # A world that the model's own runaway call still holds may break in any way.
            mistake = _is_mistake(error, tool) or (overrun and not isinstance(error, SetupError))
            if mistake:
                result = self.source.backend.word_mistake(error)
                if (runaway := self._stage.lane.straggler) is not None:  # if it ends soon, the calls stay in order
                    await asyncio.wait([runaway], timeout=GRACE_SECONDS)
            else:
                self._fail(error, "tool", name)
                result = OVER
        self._stage.context.calling = None
        seconds = time.perf_counter() - started
        self._seconds["tools"] += seconds
        call = Call(name, arguments, defuse(result), mistake, seconds)
        self._calls.append(call)
        self._stage.context.calls.append(call)
        return call.result

    async def _run_tool(self, name: str, tool: Tool | None, arguments: Any) -> str:
        if tool is None:  # a forbidden tool gets the same words, which reveal nothing about it
            raise ToolError(f"There is no tool {name!r:.80}. The tools are: {', '.join(self.tools) or 'none'}.")
        if not isinstance(arguments, dict):
            raise ToolError("Invalid arguments. They must be a JSON object.")
        parsed = tool.parse(arguments)
        if name == END_TURN and self._takes_replies:
            return await self._end_turn(parsed["response"])
        function = partial(tool.function, self._stage.world, **parsed)
        value = await self._stage.lane.run(function, tool.timeout or self._settings.tool_timeout)
        return shorten(as_text(value), self._settings.max_result_chars)

    async def _end_turn(self, text: str) -> str:
        try:
            prompt = await self._take_reply(text)
        except ToolError:  # the world refused the reply, so the turn is still open
            self._stage.context.replies.pop()
            self.turn, self._reply = self.turn - 1, ""
            raise
        return OVER if prompt is None else prompt

    async def _take_reply(self, text: str) -> str | None:
        world = self._stage.world
        self._keep_reply(text)
        if overrides(type(world), "on_reply"):
            prompt = await self._stage.lane.run(partial(world.on_reply, text), self._settings.score_timeout)
        else:
            prompt = world.on_reply(text)
        if prompt is None:
            self._end(Ending.REPLY)
            return None
        self.turn_prompt, self._reply = defuse(as_text(prompt)), ""
        self._restart_reply_timer()
        return self.turn_prompt

    def _keep_reply(self, text: str) -> None:
        self._reply = text
        self._stage.context.replies.append(text)
        self.turn += 1

    async def _plain_reply(self, text: str) -> str | None:
        try:
            return await self._take_reply(text)
        except ToolError:  # outside a call, the model cannot be told to try again
            self._end(Ending.REPLY)
        except Exception as error:
            self._fail(error, "reply")
        return None

    async def _end_with_reply(self, ending: Ending, reply: str) -> None:
        if self.source.backend.hears_replies and ending in (Ending.REPLY, Ending.DONE):
            await self._plain_reply(reply)
            self._reply = reply
        elif reply or ending is Ending.REPLY:
            self._keep_reply(reply)
        self._end(ending)

    async def _with_world(self, function: Callable[[World], Any]) -> Any:
        try:
            return await self._stage.lane.run(partial(function, self._stage.world), self._settings.tool_timeout)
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
            self._fail(DeadlineError(f"no reply within {timeout:g} s"), "reply")

    async def _score(self) -> Score | None:
        if self._fault is not None:
            return None
        started, overrun = time.perf_counter(), self._stage.lane.is_stuck
        try:
            function = partial(self._stage.world.score, self._reply)
            value = await self._stage.lane.run(function, self._settings.score_timeout)
            return None if value is NO_SCORE else checked_score(value)
        except Exception as error:
            if overrun:  # going unscored would reward the call that ran away
                self.source.log.failure("overruns", classify(error, "score"), self.task)
                return Score(0.0, solved=False)
            self._fail(error, "score")
            return None
        finally:
            self._seconds["score"] = time.perf_counter() - started

    def _refuse_requests(self) -> None:
        while self._requests:
            self._enqueue(self._requests.pop(0))

    def _publish(self, score: Score | None) -> None:
        self._stage.context.end()
        self._refuse_requests()
        self._restart_reply_timer()
        if not self.opened.done():
            self.opened.set_result("")
        outcome = Outcome(
            self.task,
            self.ending or Ending.FAULT,
            score.reward if score else self._settings.fault_reward if self._fault else None,
            None if score is None else score.solved,
            {} if score is None else score.metrics,
            self._fault,
            self._reply,
            self._turns_left_open(),
            self._observation,
            tuple(self._calls),
            self._seconds,
        )
        self.source.log.outcome(outcome)
        self.outcome.set_result(outcome)

    def _turns_left_open(self) -> int:
        if not self._takes_replies or self.ending in (Ending.FAULT, Ending.FINISHED):
            return 0
        return max(0, 1 + len(self.task.turns) - self.turn)


def _is_mistake(error: Exception, tool: Tool | None) -> bool:
    if isinstance(error, WorldError | SetupError):
        return False
    return isinstance(error, ToolError) or (tool is not None and isinstance(error, tool.mistakes))
