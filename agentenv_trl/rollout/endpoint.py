"""A model behind an OpenAI-compatible server, as a policy that is held to the rules of training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentenv_trl.core.content import Messages
from agentenv_trl.core.episode import Action
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.outcome import Ending
from agentenv_trl.rollout.answers import Answer
from agentenv_trl.rollout.blocks import for_endpoint, images_in, without_optional_images
from agentenv_trl.rollout.client import Client, ContextFullError
from agentenv_trl.rollout.policy import Policy, Segment, Tools
from agentenv_trl.rollout.reading import STOP, action_of


@dataclass(frozen=True)
class Sampling:
    """The fields are named as in `GRPOConfig` and `AgentGRPOTrainer`."""

    max_completion_length: int
    temperature: float
    stop_at_tool_call: bool
    chat_template_kwargs: Mapping[str, Any]
    top_p: float = 1.0
    repetition_penalty: float = 1.0


class EndpointPolicy(Policy):
    """The budget covers everything after the prompt, in the server's own count of tokens."""

    def __init__(self, client: Client, model: str, sampling: Sampling, task_id: str, seed: int) -> None:
        self._client, self._model, self._sampling, self._task_id, self._seed = client, model, sampling, task_id, seed
        self._sent: Messages = []
        self._last: Answer | None = None
        self._prompt_tokens = self._spent = 0
        self._refused_images = False

    async def act(self, messages: Messages, tools: Tools) -> Action:
        last, budget = self._last, self._sampling.max_completion_length
        self._sent += messages if last is None else last.for_server(messages[len(self._sent) + 1 :], len(self._sent))
        if self._spent >= budget:
            return Action(ending=Ending.TOKEN_BUDGET)
        try:
            answer = self._last = await self._ask_with_images_if_taken(tools, budget - self._spent)
        except ContextFullError as error:
            if last is None:
                raise SetupError(f"The prompt of {self._task_id!r} does not fit the server: {error}") from None
            return Action(ending=Ending.TOKEN_BUDGET)
        self._prompt_tokens = self._prompt_tokens or answer.prompt_tokens
        # Only now is it known how much the last results took. A template that drops old reasoning gives nothing back.
        counted = answer.prompt_tokens - self._prompt_tokens
        self._spent = max(self._spent, counted) + max(answer.completion_tokens, 1)
        if self._spent > budget and last is not None and not answer.cut:
            return Action(ending=Ending.TOKEN_BUDGET)
        return action_of(answer.message, answer.reading, complete=not answer.cut, has_call_tags=False)

    def finish(self, messages: Messages, tools: Tools) -> tuple[Messages, Sequence[Segment]]:
        return without_optional_images(messages) if self._refused_images else messages, ()

    async def _ask_with_images_if_taken(self, tools: Tools, room: int) -> Answer:
        try:
            return await self._ask(tools, room)
        except SetupError as error:
            if not images_in(self._sent):
                raise
            self._sent, self._refused_images = without_optional_images(self._sent), True
            if images_in(self._sent):
                raise SetupError(f"{error}\nThe request held images, which need a vision model.") from None
        return await self._ask(tools, room)

    async def _ask(self, tools: Tools, room: int) -> Answer:
        sampling, seed = self._sampling, self._seed + len(self._sent)
        request: dict[str, Any] = {
            "model": self._model,
            "messages": for_endpoint(self._sent),
            "max_tokens": room,
            "seed": seed,
        }
        request |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0, "min_p": 0.0}
        request["repetition_penalty"] = sampling.repetition_penalty
        if sampling.chat_template_kwargs:
            request["chat_template_kwargs"] = dict(sampling.chat_template_kwargs)
        if tools:
            request |= {"tools": tools, "parallel_tool_calls": not sampling.stop_at_tool_call}
        if tools and sampling.stop_at_tool_call:
            answer = await self._complete(request | {"stop": [STOP], "include_stop_str_in_output": True})
            # A chat API cannot go on in the middle of a turn, so that turn is sampled again, and cut here.
            if not (answer.stopped_while_thinking and self._client.takes("stop")):
                return answer
        return await self._complete(request)

    async def _complete(self, request: dict[str, Any]) -> Answer:
        try:
            response = await self._client.complete(request)
        except ContextFullError:  # vLLM counts `max_tokens` as taken; without it, a turn gets what is left
            response = await self._client.complete({k: v for k, v in request.items() if k != "max_tokens"})
        taken = {field: value for field, value in request.items() if self._client.takes(field)}
        return Answer.of(response, taken, self._sampling.stop_at_tool_call)
