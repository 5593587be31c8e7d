"""A model behind an OpenAI-compatible server, as a policy that is held to the rules of training."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from agentenv_trl.chat.client import Client, ContextFullError, RefusedError
from agentenv_trl.chat.messages import (
    for_endpoint,
    images_in,
    text_of,
    with_old_results_shortened,
    without_optional_images,
)
from agentenv_trl.chat.requests import ChatRequest, Reply, out_of_tokens
from agentenv_trl.chat.served import ServedTurn, ServedTurns
from agentenv_trl.chat.tokens import Segment, Tools
from agentenv_trl.chat.turns import STOP, action_of
from agentenv_trl.core.content import Messages, portable_messages
from agentenv_trl.core.episode import Action
from agentenv_trl.core.errors import SetupError, WorldError
from agentenv_trl.core.outcome import Ending
from agentenv_trl.rollout.loop import MAX_SHORTENINGS, SPARE_ROOM, Policy

_MAX_TOKENS = re.compile(r"(?i)max_?(?:completion|output)?_?tokens")


@dataclass(frozen=True)
class SamplingSettings:
    """The fields are named as in `GRPOConfig` and `AgentGRPOTrainer`."""

    max_completion_length: int
    temperature: float = 1.0
    stop_at_tool_call: bool = True
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    max_tool_calling_iterations: int | None = None


class ServedPolicy(Policy):
    """The budget covers everything after the prompt, in the server's own count of tokens."""

    def __init__(self, client: Client, model: str, sampling: SamplingSettings, task_id: str, seed: int) -> None:
        self._client, self._model, self._sampling, self._task_id, self._seed = client, model, sampling, task_id, seed
        self._sent: Messages = []
        self._converted: tuple[Messages, Messages] = [], []
        """The messages of the last request, and the same in the endpoint's form."""
        self._last: ServedTurn | None = None
        self._turns = ServedTurns()
        self._prompt_tokens = self._spent = self._last_room = self._shortenings = self._call_turns = 0
        self._refused_images = False
        self._lengths: dict[int, int] = {}
        """The tokens in each of an agent's conversations."""

    async def act(self, messages: Messages, tools: Tools) -> Action:
        last, budget = self._last, self._sampling.max_completion_length
        self._sent += messages if last is None else last.for_server(messages[len(self._sent) + 1 :], len(self._sent))
        self._make_room(budget - self._spent, budget)
        action = await self._act(tools, is_first=last is None)
        is_out_of_tokens = action.ending is Ending.TOKEN_BUDGET and not action.calls
        # Only the answer shows how much room the turn had. It is taken again if training would have made room first.
        if is_out_of_tokens and self._make_room(self._last_room, min(budget, self._spent)):
            action = await self._act(tools, is_first=False)
        if action.calls and self._call_turns == self._sampling.max_tool_calling_iterations:
            return Action(action.message, ending=Ending.MAX_CALLS)
        self._call_turns += bool(action.calls)
        return action

    def _make_room(self, room: int, first_room: int) -> bool:
        """Shorten old results by the rule of `ModelPolicy`, and say whether that was done."""
        spare = SPARE_ROOM * first_room
        if self.old_result_chars is None or room >= spare or self._shortenings == MAX_SHORTENINGS:
            return False
        before = self._as_taken(self._sent)
        after = with_old_results_shortened(before, self.old_result_chars)
        gain = (self._prompt_tokens + self._spent) * (1 - _length(after) / _length(before))
        # An image takes many tokens and few characters, so dropping one always counts as enough.
        if after == before or (room > 0 and gain < spare and len(images_in(after)) == len(images_in(before))):
            return False
        self._sent, self._spent = after, 0  # The server's next answer says how much is left.
        self._shortenings += 1
        return True

    async def _act(self, tools: Tools, is_first: bool) -> Action:
        self._last_room = 0
        if self._spent >= (budget := self._sampling.max_completion_length):
            return Action(ending=Ending.TOKEN_BUDGET)
        ask = partial(self._ask, tools, budget - self._spent)
        try:
            answer = self._last = await self._with_images_if_taken(ask, self._sent)
        except ContextFullError as error:
            if is_first:
                raise SetupError(f"The prompt of {self._task_id!r} does not fit the server: {error}") from None
            return Action(ending=Ending.TOKEN_BUDGET)
        self._prompt_tokens = self._prompt_tokens or answer.prompt_tokens
        # Only now is it known how much the last results took. A template that drops old reasoning gives nothing back.
        before = max(self._spent, answer.prompt_tokens - self._prompt_tokens)
        self._spent = before + max(answer.completion_tokens, 1)
        self._last_room = min(budget - before, answer.completion_tokens)
        if self._spent > budget and not (is_first or answer.cut):
            return Action(ending=Ending.TOKEN_BUDGET)
        return action_of(answer.message, answer.turn_text, complete=not answer.cut, has_call_tags=False)

    async def answer(self, request: ChatRequest) -> Reply:
        """Pass an agent's request on. As in training, the budget covers replies and what is added to a history."""
        if (room := self._sampling.max_completion_length - self._spent) <= 0:
            raise out_of_tokens()
        asked, self._seed = request.client, self._seed + 1
        messages, most = self._turns.restored(asked.shown_messages), min(room, request.max_tokens or room)
        fields: dict[str, Any] = {"stop": asked.stop} if asked.stop else {}
        fields |= {"tools": request.tools, "parallel_tool_calls": not request.one_call} if request.tools else {}

        async def ask(sent: Messages) -> ServedTurn:
            body = self._request(self._for_endpoint(sent), most) | fields
            return await self._complete(body, request.one_call, bool(request.tools))

        try:
            answer = await self._with_images_if_taken(ask, messages)
        except ContextFullError:
            raise out_of_tokens() from None
        if request.conversation in self._lengths:
            added = answer.prompt_tokens - self._lengths[request.conversation]
        else:  # The first history is free, and each later one costs the text of its last message.
            share = len(text_of(messages[-1].get("content"))) / _length([*messages, *request.tools])
            added = int(share * answer.prompt_tokens) if self._lengths else 0
        if added >= room:  # Only now is it known that the new messages did not fit.
            raise out_of_tokens()
        self._spent += max(added, 0) + max(answer.completion_tokens, 1)
        self._lengths[request.conversation] = answer.prompt_tokens + answer.completion_tokens
        self._turns.add(answer)
        is_malformed = request.tools and answer.turn_text.tried_a_call and not (answer.calls or answer.cut)
        ending = Ending.TOKEN_BUDGET if answer.cut and most == room else Ending.MALFORMED if is_malformed else None
        return Reply(answer.message, ending, answer.prompt_tokens, answer.completion_tokens, answer.cut)

    def finish(self, messages: Messages, tools: Tools) -> tuple[Messages, Sequence[Segment]]:
        return self._as_taken(messages), ()

    def _as_taken(self, messages: Messages) -> Messages:
        return without_optional_images(messages) if self._refused_images else messages

    async def _with_images_if_taken(
        self, ask: Callable[[Messages], Awaitable[ServedTurn]], messages: Messages
    ) -> ServedTurn:
        sent = self._as_taken(messages)
        try:
            return await ask(sent)
        except (SetupError, WorldError) as error:  # Some servers refuse an image with the status 500.
            if not images_in(sent):
                raise
            sent, self._refused_images = without_optional_images(sent), True
            if images_in(sent):
                error.args = (f"{error}\nThe request held images, which need a vision model.",)
                raise
        return await ask(sent)

    def _request(self, messages: Messages, room: int) -> dict[str, Any]:
        sampling, seed, messages = self._sampling, self._seed + len(self._sent), portable_messages(messages)
        request: dict[str, Any] = {"model": self._model, "messages": messages, "max_tokens": room, "seed": seed}
        request |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        request |= {"min_p": sampling.min_p, "repetition_penalty": sampling.repetition_penalty}
        if sampling.chat_template_kwargs:
            request["chat_template_kwargs"] = dict(sampling.chat_template_kwargs)
        return request

    def _for_endpoint(self, messages: Messages) -> Messages:
        """Writing an image as a PNG is slow, so only the new messages are converted."""
        known, converted = self._converted
        if messages[: len(known)] != known:
            known, converted = [], []
        new = messages[len(known) :]
        self._converted = known + new, converted + (for_endpoint(new) if new else [])
        return self._converted[1]

    async def _ask(self, tools: Tools, room: int, messages: Messages) -> ServedTurn:
        request, one_call = self._request(self._for_endpoint(messages), room), self._sampling.stop_at_tool_call
        if tools:
            request |= {"tools": tools, "parallel_tool_calls": not one_call}
        if tools and one_call:
            answer = await self._complete(request | {"stop": [STOP], "include_stop_str_in_output": True}, one_call)
            # A chat API cannot go on in the middle of a turn, so that turn is sampled again, and cut here.
            if not (answer.stopped_while_thinking and self._client.takes("stop")):
                return answer
        return await self._complete(request, one_call)

    async def _complete(self, request: dict[str, Any], one_call: bool, reads_calls: bool = True) -> ServedTurn:
        try:
            response = await self._client.complete(request)
        except (ContextFullError, RefusedError) as error:
            # vLLM counts `max_tokens` as taken, and providers cap it. Without it, a turn gets all that they allow.
            if isinstance(error, RefusedError) and not _MAX_TOKENS.search(str(error)):
                raise
            response = await self._client.complete({k: v for k, v in request.items() if k != "max_tokens"})
        taken = {name: value for name, value in request.items() if self._client.takes(name)}
        return ServedTurn.of(response, taken, one_call, reads_calls)


def _length(messages: Messages) -> int:
    """A server counts only the tokens of a whole request, so a part of one is estimated by its share of characters."""
    return len(json.dumps(messages, ensure_ascii=False, default=str))
