"""One run of an agent. Its requests wait in a queue, and the policy answers them one at a time."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field, fields
from typing import Any, cast

from agentenv_trl.agent.endpoint import Answer, dead_key
from agentenv_trl.agent.endpoint_backend import EndpointBackend
from agentenv_trl.agent.history import Conversation, History, conversations_in
from agentenv_trl.agent.running import AgentRunner, RunResult
from agentenv_trl.chat.requests import NO_ROOM, UNSUPPORTED, ClientRequest, RequestError
from agentenv_trl.core.content import Messages
from agentenv_trl.core.deadline import Deadline, paused
from agentenv_trl.core.errors import CrashError, DeadlineError, SetupError, WorldError
from agentenv_trl.core.failures import Crash, Fault
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.score import Score
from agentenv_trl.rollout.loop import Policy, SelfDrivenEpisode
from agentenv_trl.rollout.suite import Suite

_NO_REQUEST = (
    "`run` returned before the policy had replied. Give its client `endpoint.base_url`, `endpoint.api_key` and "
    "`endpoint.model`."
)
_HUNG_UP = (
    "the agent's client gave up waiting for the policy, which answers a whole batch at once. Give the client a longer "
    "`timeout`, or none."
)


@dataclass(frozen=True, slots=True)
class AgentOutcome(Outcome):
    messages: Messages = field(default_factory=list, repr=False)
    opening: int = field(default=0, repr=False)
    tools: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """Those of the first request."""
    refusal: str = field(default="", repr=False)
    """Why the endpoint first refused a request, other than for want of tokens or turns."""

    @property
    def prompt(self) -> Messages:
        return self.messages[: self.opening] or self.task.messages

    @property
    def completion(self) -> Messages:
        return self.messages[self.opening :]

    @property
    def conversations(self) -> list[Conversation]:
        return conversations_in(self.prompt, self.completion, self.tools)

    @property
    def openings(self) -> list[tuple[Messages, list[dict[str, Any]]]]:
        """The first request with each system prompt and toolset. An agent's very first may only ask for a title."""
        firsts = {repr((each.prompt[0], each.tools)): (each.prompt, each.tools) for each in self.conversations[::-1]}
        return list(firsts.values()) or [(self.prompt, self.tools)]


@dataclass(eq=False)
class _Exchange:
    request: ClientRequest
    response: "asyncio.Future[Answer | RequestError]" = field(default_factory=asyncio.Future)
    clients: int = 0
    """How many tries are waiting for the response, or got it. None are left if all of them hung up."""
    replies_before: int = 0
    """How many replies had reached the agent when it last asked."""


class AgentEpisode(SelfDrivenEpisode):
    """The agent starts with `run`. As an episode's other methods would find no world, nothing else plays this one."""

    def __init__(self, *arguments: Any) -> None:
        self._agent = cast(EndpointBackend, arguments[0].backend)
        self._requests_read = History()
        self._exchanges: list[_Exchange] = []
        self._queue: deque[_Exchange] = deque()
        self._changed = asyncio.Event()
        self._trouble: Ending | None = None
        """What was wrong with the last response. If the agent stops there, this is its ending."""
        self._unsupported: RequestError | None = None
        self._first_refusal = self._last_refusal = ""
        self._policy = Policy()
        self._result: Score | None = None
        self._replies_delivered = 0
        self._is_owed_a_reply = False
        """Whether the agent has hung up on a request, and has had no reply to any since it sent that one."""
        super().__init__(*arguments)

    async def run(self, policy: Policy) -> None:
        """Run the agent to its end, or to its deadline."""
        await self.opened
        if self.over:
            return
        self._policy, self._make_safe = policy, policy.defuse
        self.messages, self.calls = self._requests_read.transcript, self._requests_read.calls
        endpoint = await self._agent.server.open(self)
        running = asyncio.create_task(cast(AgentRunner, self._runner.world).run(self.task, endpoint))
        try:
            with Deadline(self._agent.run_timeout(self.task)) as limit:
                await self._answer_requests(policy, running, limit)
        finally:
            self._agent.server.revoke(endpoint)
            running.cancel()
            for exchange in (each for each in self._exchanges if not each.response.done()):
                exchange.response.set_result(dead_key())
            self._exchanges, self._queue = [], deque()
            if not self.over:
                self.abort()

    async def _answer_requests(self, policy: Policy, running: "asyncio.Task[RunResult]", limit: Deadline) -> None:
        running.add_done_callback(lambda _: self._changed.set())
        limit.on_passing = self._changed.set
        while not self.over:
            self._changed.clear()
            started, turn = time.perf_counter(), self.turn
            if running.done():
                try:
                    self._settle(*running.result())
                except CrashError as error:  # Its worker has died.
                    self._lose(self._rule.classify(error, "agent"))
            elif limit.has_passed:
                late = DeadlineError(f"the agent ran for more than run_timeout={limit.seconds:g} s")
                self._lose(self._rule.classify(late, "agent"))
            elif self._queue:
                exchange = self._queue.popleft()
                with paused():  # A busy GPU must change no reward.
                    exchange.response.set_result(await self._respond(exchange.request, policy))
                if self.turn == turn:  # An agent can ask for refusals without end, so their time is its own.
                    limit.add(started - time.perf_counter())
            else:
                await self._changed.wait()
            if self.turn == turn:
                self._seconds["tools"] += time.perf_counter() - started

    async def _respond(self, asked: ClientRequest, policy: Policy) -> Answer | RequestError:
        if self.turn == self._settings.max_turns:
            message = f"{NO_ROOM}: it has given the most replies that an episode allows, max_turns={self.turn}."
            return RequestError(message, "max_turns_exceeded", ending=Ending.MAX_TURNS)
        try:
            reply = await policy.answer(request := self._requests_read.read(asked, self._make_safe))
        except RequestError as error:
            return error
        except WorldError as error:
            self._fail(error, "policy")
            return dead_key()
        answer = Answer.of(reply, self.turn)
        self._requests_read.add(request, reply, answer.message)
        self.turn, self._reply = self.turn + 1, answer.text
        self._trouble, self._unsupported = reply.ending, None
        self.earned_before.append(0.0)
        self._restart_reply_timer()
        return answer

    async def complete(self, request: ClientRequest, is_retry: bool) -> Answer:
        """A retry gets the reply that its first try missed. An agent that simply asks again gets a new one."""
        if self.over:
            raise dead_key()
        alike = [each for each in self._exchanges if (is_retry or not each.clients) and each.request == request]
        exchange = min(reversed(alike), key=lambda each: each.clients, default=None)
        if exchange is None:
            self._exchanges.append(exchange := _Exchange(request))
            self._queue.append(exchange)
            self._changed.set()
        exchange.clients += 1
        exchange.replies_before = self._replies_delivered
        try:
            response = await asyncio.shield(exchange.response)
        except asyncio.CancelledError:
            exchange.clients -= 1
            self._is_owed_a_reply |= exchange.replies_before == self._replies_delivered
            if not exchange.clients and exchange in self._queue:  # Nobody would read the reply.
                self._queue.remove(exchange)
                self._exchanges.remove(exchange)
            raise
        self._replies_delivered, self._is_owed_a_reply = self._replies_delivered + 1, False
        if isinstance(response, RequestError):
            self._exchanges = [each for each in self._exchanges if each is not exchange]
            raise response
        return response

    def count_tokens(self, request: ClientRequest) -> int:
        return self._policy.count_tokens(self._requests_read.peek(request, self._make_safe))

    def refused(self, error: RequestError) -> None:
        self._trouble, self._last_refusal = error.ending, str(error)
        if error.ending is None:
            self._first_refusal = self._first_refusal or str(error)
        self._unsupported = error if error.code == UNSUPPORTED or error.status == 404 else None
        if self._unsupported is not None:
            self.supervisor.log.failure("refused_requests", Fault(error.code, str(error)), self.task)

    def _settle(self, result: Score | Fault | Crash, may_have_timed_out: bool) -> None:
        """The agent has returned or raised. Its own exception may have cancelled a request, which is no timeout."""
        has_raised = not isinstance(result, Score) and result.phase == "agent"
        if self._is_owed_a_reply and may_have_timed_out:
            self._fail(WorldError(_HUNG_UP, "client_timeout"), "agent")
        elif (has_raised or not self.turn) and self._unsupported is not None:
            self._fail(SetupError(f"The agent stopped on a request that was refused. {self._unsupported}"), "agent")
        elif not (self.turn or has_raised):
            why = f"The policy never replied. {self._last_refusal}" if self._last_refusal else _NO_REQUEST
            self._fail(WorldError(why, "no_reply"), "agent")
        elif isinstance(result, Score):
            self._result = result
            self._end(self._trouble or Ending.FINISHED)
        else:
            self._lose(result)

    def _lose(self, failure: Fault | Crash) -> None:
        self._end_with(failure.as_fault() if isinstance(failure, Crash) and not self.turn else failure)

    def _wake(self) -> None:
        super()._wake()
        self._changed.set()

    def _check_limits(self) -> None:
        """The calls are the agent's own, and so is any limit on them."""

    async def _score(self) -> Score | None:
        return None if self._failure else self._result

    def _conclude(self, score: Score | None) -> Outcome:
        outcome, history = super()._conclude(score), self._requests_read
        parts = {each.name: getattr(outcome, each.name) for each in fields(outcome)}
        if outcome.crash is not None and self._trouble is not None:
            parts["ending"] = self._trouble
        parts |= {"messages": list(history.transcript), "opening": history.opening, "tools": history.tools}
        return AgentOutcome(**parts, refusal=self._first_refusal)


class AgentSuite(Suite):
    episode_type = AgentEpisode

    def tools_shown(self, outcome: Outcome) -> list[dict[str, Any]]:
        return cast(AgentOutcome, outcome).tools
