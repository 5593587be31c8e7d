"""An OpenEnv environment that plays this package's episodes. The server makes one for each session."""

import asyncio
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_types import CallToolObservation, ListToolsAction, ListToolsObservation
from openenv.core.env_server.types import EnvironmentMetadata, Observation, State
from pydantic import StrictInt, StrictStr, validate_call

from agentenv_trl.backends.openenv.extension import KEY, ExtensionRequest, ExtensionResponse
from agentenv_trl.core import runtime
from agentenv_trl.core.episode import OVER, Episode
from agentenv_trl.core.outcome import Ending, opening_messages
from agentenv_trl.core.runtime import AwaitableFuture
from agentenv_trl.core.tools import END_TURN
from agentenv_trl.rollout.suite import Suite
from agentenv_trl.serve.listing import TaskListing, UnknownTaskError, prompt_fields, tool_list

_NO_EPISODE = "There is no episode. Call reset first."


class Episodes:
    """The episodes that one server has started and that are not torn down yet."""

    def __init__(self) -> None:
        self._open: set[Episode] = set()

    def add(self, episode: Episode) -> None:
        self._open.add(episode)
        episode.closed.add_done_callback(lambda _: self._open.discard(episode))

    def abort(self) -> list[AwaitableFuture[None]]:
        return [episode.abort() for episode in self._open.copy()]

    async def close(self) -> None:
        for teardown in self.abort():
            await teardown


class ServedSession(Environment):  # type: ignore[misc]
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, listing: TaskListing, episodes: Episodes) -> None:
        super().__init__()
        self._listing, self._episodes = listing, episodes
        self._playing: tuple[Suite, Episode] | None = None
        self._recorded = False
        self._state = State()
        self._lock = asyncio.Lock()  # OpenEnv's HTTP route for tools can call a session beside its socket

    def list_splits(self) -> list[str]:
        return list(self._listing.splits)

    def num_tasks(self, split: str) -> int:
        return len(self._listing.split(split))

    def get_task(self, split: str, index: int) -> dict[str, Any]:
        return self._listing.describe(split, index)

    def get_task_range(self, split: str, start: int | None = None, stop: int | None = None) -> list[dict[str, Any]]:
        return [self.get_task(split, index) for index in range(self.num_tasks(split))[start:stop]]

    def list_tasks(self, split: str) -> list[dict[str, Any]]:
        return self.get_task_range(split)

    def get_metadata(self) -> Any:
        return EnvironmentMetadata(name=self._listing.name, description="A world served by agentenv-trl.")

    @property
    def state(self) -> Any:
        return self._state

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("The server calls reset_async.")

    def step(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("The server calls step_async.")

    @validate_call
    async def reset_async(
        self,
        seed: StrictInt | None = None,
        episode_id: StrictStr | None = None,
        task_id: StrictStr | None = None,
        split: StrictStr | None = None,
        index: StrictInt | None = None,
    ) -> Any:
        async with self._lock:
            last = self._leave()
            try:
                suite, task = self._listing.choose(task_id, split, index, seed)
            except UnknownTaskError as error:
                return Observation(**_failure(str(error), ExtensionResponse(fault="unknown_task")))
            episode = suite.start(task if seed is None else task.model_copy(update={"seed": seed}), last)
            self._episodes.add(episode)
            self._playing, self._recorded = (suite, episode), False
            self._state = State(episode_id=episode_id or uuid.uuid4().hex, task_id=suite.task_id(task))
            observation = await episode.opened
            response = ExtensionResponse.saying(observation, ending=episode.ending, tools=tool_list(suite, task))
            fields = await self._status_fields(response, scored=False)
            fields["metadata"] |= prompt_fields(opening_messages(task, observation))
            return Observation(**fields)

    async def step_async(self, action: Any, timeout_s: float | None = None) -> Any:
        async with self._lock:
            if isinstance(action, ListToolsAction):
                return ListToolsObservation(tools=self._tools())
            if self._playing is None:
                error = {"error_type": "execution_error", "message": _NO_EPISODE}
                return CallToolObservation(
                    tool_name=action.tool_name, error=error, **_failure(_NO_EPISODE, ExtensionResponse())
                )
            self._state.step_count += 1
            episode = self._playing[1]
            request = ExtensionRequest.model_validate(action.metadata[KEY]) if KEY in action.metadata else None
            response = await _play(episode, action.tool_name, action.arguments, request)
            response.number = request.number if request else 0
            fields = await self._status_fields(response, scored=request is None or request.kind == "score")
            return CallToolObservation(**_result(episode, action.tool_name, response), **fields)

    def _tools(self) -> list[dict[str, Any]]:
        if self._playing is None:
            return tool_list(*self._listing.choose(None, None, 0, None))
        return tool_list(self._playing[0], self._playing[1].task)

    async def _status_fields(self, response: ExtensionResponse, scored: bool) -> dict[str, Any]:
        """An observation's `done`, `reward` and `metadata`. With `scored`, wait for a finished episode's score."""
        assert self._playing is not None
        suite, episode = self._playing
        if response.ending is None or not (scored or response.ending in (Ending.FAULT, Ending.CRASHED)):
            return {"done": response.ending is not None, "metadata": {KEY: response.model_dump(exclude_defaults=True)}}
        outcome = await episode.outcome
        if not self._recorded:
            self._recorded = True
            suite.record(outcome)
        if outcome.fault is not None:
            response.fault = outcome.fault.cause
            return _failure(f"The world failed ({outcome.fault.cause}). The server's log says why.", response)
        response.solved, response.metrics = outcome.solved, dict(outcome.metrics)
        if outcome.crash is not None:  # Its reason is a traceback, which may quote the task's `config`.
            response.crash = outcome.crash.cause
        else:
            response.reason, response.incomplete = outcome.reason, episode.is_incomplete
        return {"done": True, "reward": outcome.reward, "metadata": {KEY: response.model_dump(exclude_defaults=True)}}

    def _leave(self) -> AwaitableFuture[None] | None:
        playing, self._playing, self._state = self._playing, None, State()
        return None if playing is None else playing[1].abort()

    def close(self) -> None:
        teardown = self._leave()
        # A socket's session is closed on a thread of its own, an HTTP request's on the server's loop.
        if teardown is not None and not _on_a_loop():
            teardown.result()


async def _play(
    episode: Episode, name: str, arguments: dict[str, Any], request: ExtensionRequest | None
) -> ExtensionResponse:
    for refused in request.refused if request else ():
        await episode.call(*refused)
    kind = request.kind if request else "call"
    if kind == "call" and name == END_TURN and name not in episode.tools:  # The world does not offer it as a tool.
        kind = "reply" if episode.supervisor.backend.needs_reply(episode.task) else kind if request else "score"
    reply = str(arguments.get("response") or "")
    if kind == "call":
        return await _response_to(episode, partial(episode.call, name, arguments))
    if kind == "reply":
        return await _response_to(episode, partial(episode.reply, reply))
    final_reply = request is None or request.final_reply
    outcome = await (episode.end(Ending.REPLY, reply) if final_reply else episode.end())
    return ExtensionResponse(text=OVER, ending=outcome.ending)


async def _response_to(episode: Episode, ask: Callable[[], AwaitableFuture[Any]]) -> ExtensionResponse:
    """Make the response as soon as the call is answered. A score that fails just after would change the ending."""
    response: AwaitableFuture[ExtensionResponse] = AwaitableFuture()
    made, rewarded = len(episode.calls), len(episode.rewards)

    def answered(answer: "Future[str | None]") -> None:
        text, mistake = answer.result(), any(call.mistake for call in episode.calls[made:])
        text, rewards = OVER if text is None else text, episode.rewards[rewarded:]
        response.set_result(ExtensionResponse.saying(text, mistake=mistake, ending=episode.ending, rewards=rewards))

    runtime.post(lambda: ask().add_done_callback(answered))
    return await response


def _result(episode: Episode, name: str, response: ExtensionResponse) -> dict[str, Any]:
    """A call's result in the shape of OpenEnv's own tool environments."""
    if response.mistake:
        kind = "invalid_args" if name in episode.tools else "tool_not_found"
        return {"tool_name": name, "error": {"error_type": kind, "message": response.text.removeprefix("Error: ")}}
    result = {"content": [{"type": "text", "text": response.text}], "data": response.text, "is_error": False}
    if name == END_TURN and response.ending is None:
        result["prompt"] = response.text
    return {"tool_name": name, "result": result}


def _failure(message: str, response: ExtensionResponse) -> dict[str, Any]:
    metadata = {"status": "error", "error": message, KEY: response.model_dump(exclude_defaults=True)}
    return {"done": True, "reward": None, "metadata": metadata}


def _on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
