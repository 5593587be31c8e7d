"""Sorts an agent's requests into conversations, each of which only grows.

A client sends the whole history every time, with the policy's replies in its own spelling. Here each reply is put back
as the policy wrote it. A request that continues no earlier one, such as a summary or a sub-agent's, starts another
conversation.
"""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from agentenv_trl.chat.requests import ChatRequest, ClientMessage, ClientRequest, Gist, Reply
from agentenv_trl.chat.schemas import as_parameters, shown_schema
from agentenv_trl.core.content import Messages, assistant_message, defuse
from agentenv_trl.core.signatures import map_texts
from agentenv_trl.core.world import Call
from agentenv_trl.rollout.segments import CUT

FOLLOWS = "follows"
"""In a transcript, this key marks a message that follows only so many messages of the history before it."""
GIVEN = "given"
"""This one marks an assistant's message that came with a request, and so is not the policy's reply to one."""
TOOLS = "tools"
"""On a reply, this one holds its request's tools, if the request before had others."""


def _for_template(message: ClientMessage, names: dict[str, str]) -> dict[str, Any]:
    if message.role == "assistant":
        reasoning = {"reasoning_content": message.reasoning_content} if message.reasoning_content else {}
        return assistant_message(message.content, message.calls) | reasoning
    shown = {"role": "system" if message.role == "developer" else message.role, "content": message.content}
    return shown | ({"name": names.get(message.tool_call_id or "", "tool")} if message.role == "tool" else {})


@lru_cache(1024)
def _shown_tool(written: str) -> dict[str, Any]:
    """An agent sends its tools anew with each request."""
    function = json.loads(written)
    description, parameters = str(function.get("description") or ""), as_parameters(function.get("parameters") or {})
    return shown_schema(defuse(function["name"]), defuse(description), parameters)


@dataclass(eq=False)
class _Conversation:
    number: int
    gists: list[Gist]
    messages: Messages
    tools: list[dict[str, Any]]

    def is_continued_by(self, gists: list[Gist], tools: list[dict[str, Any]]) -> bool:
        added = gists[len(self.gists) :]
        is_next_turn = bool(added) and all(role != "assistant" for role, *_ in added)
        return is_next_turn and tools == self.tools and gists[: len(self.gists)] == self.gists


class History:
    """Each `read` is followed by one `add`, unless the request is refused."""

    def __init__(self) -> None:
        self.transcript: Messages = []
        """The requests that were answered and their replies, in order. A request shows only what is new in it."""
        self.opening = 0
        """How many messages the first of them had."""
        self.tools: list[dict[str, Any]] = []
        self.calls: list[Call] = []
        """The policy's calls whose results came back as a tool's message."""
        self._open: list[_Conversation] = []
        self._numbers = itertools.count()
        self._last: list[Gist] = []
        self._last_tools: list[dict[str, Any]] = []
        self._unanswered_calls: dict[str, dict[str, Any]] = {}

    def read(self, request: ClientRequest, make_safe: Callable[[str], str]) -> ChatRequest:
        read = self.peek(request, make_safe)
        self._open = [each for each in self._open if each.number != read.conversation]
        return read

    def peek(self, request: ClientRequest, make_safe: Callable[[str], str]) -> ChatRequest:
        """As `read`, for a request that gets no reply. Its conversation stays open."""
        given = request.shown_messages
        gists = [message.gist for message in given]
        tools = [_shown_tool(json.dumps(tool["function"])) for tool in request.offered_tools]
        earlier = next((each for each in reversed(self._open) if each.is_continued_by(gists, tools)), None)
        kept = earlier.messages if earlier else []
        names = {call.id: call.function.name for message in given for call in message.tool_calls or ()}
        new = [_for_template(message, names) for message in given[len(kept) :]]
        # An agent may put a tool's result into a message of any role, so all its text is treated as data.
        messages = kept + map_texts(lambda text: make_safe(defuse(text)), new)
        return ChatRequest(earlier.number if earlier else next(self._numbers), messages, tools, request)

    def add(self, request: ChatRequest, reply: Reply, sent: dict[str, Any]) -> None:
        """`sent` is the reply as the client gets it."""
        for given, shown in zip(request.client.shown_messages, request.messages, strict=True):
            if call := self._unanswered_calls.pop(given.tool_call_id or "", None):
                self.calls.append(Call(call["name"], call["arguments"], shown["content"]))
        pairs = zip(sent.get("tool_calls", ()), reply.message.get("tool_calls", ()), strict=True)
        self._unanswered_calls |= {theirs["id"]: ours["function"] for theirs, ours in pairs}
        gists = [message.gist for message in request.client.shown_messages]
        shared = len(commonprefix([self._last, gists]))  # noqa: RUF071
        new, marks = request.messages[shared:], {}
        if self.transcript:
            new = [each | {GIVEN: True} if each["role"] == "assistant" else each for each in new]
            marks = {} if request.tools == self._last_tools else {TOOLS: request.tools}
        else:
            self.opening, self.tools = len(request.messages), request.tools
        first, *others = [*new, reply.message | marks | ({CUT: True} if reply.is_cut else {})]
        self._last_tools = request.tools
        self.transcript += [first | {FOLLOWS: shared} if shared < len(self._last) else first, *others]
        # The sampled tokens hold the stop string, so only a history that holds it too can continue them.
        self._last = [*gists, ClientMessage(**sent | {"content": reply.message["content"]}).gist]
        if not (reply.is_cut or reply.is_partial):
            messages = [*request.messages, reply.message]
            self._open.append(_Conversation(request.conversation, self._last, messages, request.tools))


class Conversation(NamedTuple):
    """The policy wrote every assistant's message of its `completion`, and none of its `prompt`."""

    prompt: Messages
    completion: Messages
    tools: list[dict[str, Any]]


def conversations_in(prompt: Messages, completion: Messages, tools: list[dict[str, Any]]) -> list[Conversation]:
    """Sort a transcript as `History` sorted its requests. A world's transcript is one conversation."""
    found: list[Conversation] = []
    history = list(prompt)
    for marked in completion:
        del history[marked.get(FOLLOWS, len(history)) :]
        tools, message = marked.get(TOOLS, tools), _unmarked(marked)
        if message["role"] == "assistant" and GIVEN not in marked:
            earlier = next((each for each in reversed(found) if each.tools == tools and _added(each, history)), None)
            if earlier is None:
                found.append(Conversation(list(history), [message], tools))
            else:
                earlier.completion.extend([*_added(earlier, history), message])
        history.append(message)
    if found:  # A world answers the last call too.
        found[-1].completion.extend(_added(found[-1], history))
    return found


def _added(conversation: Conversation, history: Messages) -> Messages:
    """What `history` adds to the conversation, if it is that conversation's next turn."""
    so_far = conversation.prompt + conversation.completion
    added = history[len(so_far) :]
    return added if history[: len(so_far)] == so_far and all(each["role"] != "assistant" for each in added) else []


def _unmarked(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in (FOLLOWS, GIVEN, TOOLS)}


def until_rewritten(messages: Messages) -> Messages:
    """The start of a transcript, as far as it is one conversation."""
    return list(itertools.takewhile(lambda message: message == _unmarked(message), messages))
