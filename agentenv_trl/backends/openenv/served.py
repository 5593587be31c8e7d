"""A game on a world that this package serves. The real episode runs on the server, and ours follows it."""

from typing import Any

from pydantic import ValidationError

from agentenv_trl.backends.openenv.connection import ServerError, StepResult, bad_reply
from agentenv_trl.backends.openenv.extension import KEY, ExtensionRequest, ExtensionResponse
from agentenv_trl.backends.openenv.world import Game, call_action
from agentenv_trl.core.content import ZERO_WIDTH_SPACE, defuse
from agentenv_trl.core.episode import OVER
from agentenv_trl.core.errors import CrashError, SetupError, ToolError, WorldError
from agentenv_trl.core.images import with_pictures
from agentenv_trl.core.outcome import Ending
from agentenv_trl.core.score import Score
from agentenv_trl.core.signatures import check_size
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import END_TURN
from agentenv_trl.core.world import Call


class ServedGame(Game):
    _requests = 0
    _calls_told = 0

    def reset_arguments(self) -> dict[str, Any]:
        # The server keeps its tasks' seeds to itself, so only a seed that the caller chose is sent.
        task = self._context.task
        chosen = {} if task.seed == Task(id=task.id, prompt="").seed else {"seed": task.seed}
        return {**self.remote_task.selector, **chosen}

    async def _check_opening(self, step: StepResult) -> None:
        response = self._response(step)
        self.server_tools.check_same(response.tools, self._context.task.id)
        self._follow(response)

    def opening_text(self, step: StepResult) -> str:
        return self.text(step)

    def text(self, step: StepResult) -> str:
        response = self._response(step)
        return with_pictures(_as_written(response.text), response.pictures)

    async def step(self, action: dict[str, Any]) -> StepResult:
        if action.get("type") != "call_tool":
            raise SetupError("This server has tools. Use `await self.call(name, **arguments)` in place of `step`.")
        return await self.call(action["tool_name"], action.get("arguments", {}))

    async def call(self, name: str, arguments: dict[str, Any]) -> StepResult:
        if self.done:
            raise ToolError(OVER)
        check_size(arguments)  # The server checks the values, in the words of a local world.
        step, response = await self._request(call_action(name, arguments), "call")
        self._follow(response)
        if response.mistake:
            raise ToolError(_as_written(response.text).removeprefix("Error: "))
        return step

    async def reply(self, text: str) -> str | None:
        if self._context.calling == END_TURN and self.remote_task.needs_reply:
            step = await self.call(END_TURN, {"response": text})
            response = self._response(step)
        else:
            step, response = await self._request(call_action(END_TURN, {"response": text}), "reply")
            self._follow(response)
        self._replies_sent = len(self._context.replies)
        return None if response.ending == Ending.REPLY else self.text(step)

    async def score(self, reply: str) -> Score:
        if self._cut_short:
            return Score(0.0)
        action = call_action(END_TURN, {"response": reply})
        step, response = await self._request(action, "score", final_reply=self._has_final_reply())
        if step.reward is None:
            raise self._drop(bad_reply("no reward for a finished episode"))
        self.rewards.append(step.reward)
        self._mark_scored()
        self._context.incomplete |= response.incomplete
        # Our episode adds the rewards of the turns again.
        return Score(step.reward - sum(self._context.rewards), response.solved, response.metrics, response.reason)

    async def _request(
        self, action: dict[str, Any], kind: Any, final_reply: bool = False
    ) -> tuple[StepResult, ExtensionResponse]:
        self._requests += 1
        refused = [self._as_refused(call) for call in self._context.calls[self._calls_told :] if call.mistake]
        self._calls_told = len(self._context.calls) + (self._context.calling is not None)
        request = ExtensionRequest(number=self._requests, kind=kind, refused=refused, final_reply=final_reply)
        try:
            step = await self._send({**action, "metadata": {KEY: dict(request)}})
        except ServerError as error:
            raise self._drop(error) from None
        response = self._response(step)
        if response.number != request.number:
            raise self._drop(bad_reply(f"the answer to request {response.number} for request {request.number}"))
        if self._requests == 1 and self._opening is not None:
            self.sessions.seeds.see(self._context.task.id, [*self._opening, refused, kind, action], response.text)
        return step, response

    def _as_refused(self, call: Call) -> tuple[str, Any]:
        """Rewrite a call that we refused so that the server refuses it too, and counts it without running it."""
        name = defuse(str(call.name))[:200]
        offered = name in self.server_tools.remote_tools
        try:
            check_size(call.arguments)
        except ToolError:
            return name, None
        return name, None if offered and isinstance(call.arguments, dict) else call.arguments

    def _follow(self, response: ExtensionResponse) -> None:
        """End our episode if the server's has ended. Ours counts `max_calls` itself, so that ending is left to it."""
        self.done = response.ending is not None
        self._context.rewards += response.rewards
        limit = self._context.task.max_calls
        at_limit = response.ending == Ending.MAX_CALLS and limit is not None and self._calls_told >= limit
        if self.done and not at_limit:
            self._context.finished = True

    def _response(self, step: StepResult) -> ExtensionResponse:
        try:
            response = ExtensionResponse.model_validate(step.metadata.get(KEY))
        except ValidationError:
            raise self._drop(bad_reply("an answer that is not a served world's")) from None
        if response.crash is not None:
            raise CrashError(f"the world on {self.sessions.address.url} crashed. Its log says why", response.crash)
        if response.fault is None:
            return response
        message = f"{self.sessions.address.url}: {step.metadata.get('error')}"
        if response.fault in ("setup", "unknown_task"):
            raise SetupError(message)
        raise WorldError(message, "server_stopped" if response.fault == "aborted" else response.fault)


def _as_written(text: str) -> str:
    """Undo the server's `defuse`, so that the text is cut as a local one is. Our episode then defuses it again."""
    plain = text.replace(f"<{ZERO_WIDTH_SPACE}", "<").replace(f"[{ZERO_WIDTH_SPACE}", "[")
    return plain if plain != text and defuse(plain) == text else text
