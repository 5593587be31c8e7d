"""A conversation in tokens. Sampled tokens are kept as they are, and the chat template gives those between them."""

import math
from typing import TYPE_CHECKING, Any

from agentenv_trl.chat.messages import images_in, text_of, with_old_results_shortened
from agentenv_trl.chat.tokens import Segment, Tokens, Tools
from agentenv_trl.core.content import Messages, as_text
from agentenv_trl.core.signatures import map_texts
from agentenv_trl.rollout.loop import MAX_SHORTENINGS, SPARE_ROOM

if TYPE_CHECKING:  # It loads TRL, which commands that only read an agent's history do without.
    from agentenv_trl.chat.renderer import Renderer

CUT = "is_cut"
"""Marks a reply in an agent's transcript that a limit on its tokens cut short."""


class SegmentBuilder:
    """`budget` covers the turns, results and user messages after the prompt. History that is read again is free."""

    def __init__(self, renderer: "Renderer", budget: float = math.inf, context_length: int | None = None) -> None:
        self.segments: list[Segment] = []
        self.messages_read = 0
        self._renderer, self.budget = renderer, budget
        self._context_length = context_length or math.inf
        self._kept: Messages = []
        """The first messages as the model reads them: with their images as blocks, and old results shortened."""

    @property
    def ids(self) -> list[int]:
        """What the model reads before its next token."""
        return self.segments[-1].ids

    @property
    def room(self) -> int:
        """How many more tokens may be sampled."""
        left = self._context_length - self.segments[-1].length
        return int(min(self.budget, left if left > 0 else math.inf))  # A prompt past the context gets one turn.

    def add_context(self, messages: Messages, tools: Tools) -> bool:
        """Add the messages since the last turn, and the opening of the next. Returns false if they do not fit."""
        new = self._renderer.shown(messages[self.messages_read :])
        images = (self.segments[-1].images if self.segments else []) + images_in(new)
        if not self.segments:
            self.segments.append(Segment(self._renderer.prompt_ids(new, tools)))
        elif {message["role"] for message in new} == {"tool"} and messages[self.messages_read - 1].get("tool_calls"):
            if not self._append(self._renderer.result_ids(new)):
                return False
        elif not self._add_user_turn(self._shown(messages), tools):
            return False
        self.messages_read, self.segments[-1].images = len(messages), images
        return True

    def start_from(self, messages: Messages, tools: Tools, is_free: bool) -> bool:
        """Begin with a history that an agent wrote. Unless it `is_free`, its last message is taken to be new."""
        self.messages_read = len(messages)
        shown = self._shown(messages)
        fits = self._start_segment(self._renderer.served_text(shown, tools), None if is_free else messages[-1])
        if fits:
            self.segments[-1].images = images_in(shown)
        return fits

    def shorten_old_results(self, messages: Messages, tools: Tools, chars: int, least_gain: float) -> bool:
        """Go on in a new segment with shorter results, whose tokens return to the budget. Returns whether it fits."""
        before = self._shown(messages)
        if (after := with_old_results_shortened(before, chars)) == before:
            return False
        new = self._renderer.encode(self._renderer.served_text(after, tools))
        budget = self.budget + self.segments[-1].length - len(new)
        is_too_little = least_gain > 0 and budget - self.budget < least_gain
        if is_too_little or budget <= 0 or len(new) >= self._context_length:
            return False
        self.close()
        self.segments.append(Segment(new, images=images_in(after)))
        self.budget, self.messages_read, self._kept = budget, len(after), after
        return True

    def add_turn(self, turn: Tokens) -> None:
        self.segments[-1].completion.extend(turn)
        self.segments[-1].turn_lengths.append(sum(turn.loss_mask))
        self.budget -= len(turn.ids)
        self.messages_read += 1

    def close(self) -> None:
        """Take back the opening of a turn that nobody took. TRL would count a row that ends on one as cut short."""
        completion = self.segments[-1].completion
        last_end = self._renderer.turns.last_end(completion.ids)
        completion.cut(len(completion.ids) if last_end is None else last_end + 1)

    def _add_user_turn(self, messages: Messages, tools: Tools) -> bool:
        """Many templates rewrite earlier turns once a user speaks, as Qwen3's does when it drops their reasoning."""
        served, so_far = self._renderer.served_text(messages, tools), self._renderer.turns.decode(self.ids)
        if served.startswith(so_far):
            return self._append(self._renderer.encode(served[len(so_far) :]))
        return self._start_segment(served, messages[-1])

    def _shown(self, messages: Messages) -> Messages:
        self._kept += self._renderer.shown(messages[len(self._kept) : self.messages_read])
        return self._kept + self._renderer.shown(messages[len(self._kept) :])

    def _start_segment(self, text: str, new: dict[str, Any] | None) -> bool:
        context = self._renderer.encode(text)
        cost = 0 if new is None else len(self._renderer.encode(text_of(new["content"])))
        if cost >= self.budget or len(context) >= self._context_length:
            return False
        self.segments.append(Segment(context))
        self.budget -= cost
        return True

    def _append(self, ids: list[int]) -> bool:
        fits = len(ids) <= self.budget and self.segments[-1].length + len(ids) < self._context_length
        if fits:
            self.segments[-1].completion.extend(Tokens.given(ids))
            self.budget -= len(ids)
        return fits


class Replay:
    """The tokens that a model would have left in one episode, had it written these assistant's messages itself."""

    def __init__(
        self,
        renderer: "Renderer",
        budget: float = math.inf,
        context_length: int | None = None,
        old_result_chars: int | None = None,
        is_agents: bool = False,
    ) -> None:
        self.is_whole = True
        """Whether every turn has fitted. The first that does not ends the episode, and leaves no tokens."""
        self._renderer, self._budget, self._context_length = renderer.for_rollout(), budget, context_length
        self._old_result_chars, self._is_agents = old_result_chars, is_agents
        self._has_begun = False
        self._first_room: float = 0
        self._shortenings = 0

    def add(self, prompt: Messages, completion: Messages, tools: Tools) -> list[Segment]:
        """The segments of the episode's next conversation. Only an agent has more than one."""
        renderer = self._renderer
        tokens = SegmentBuilder(renderer, self._budget, self._context_length)
        messages = [each | {"content": as_text(each["content"])} for each in prompt]
        if self._is_agents:  # An agent may put a tool's result into a message of any role.
            messages = map_texts(renderer.defuse, messages)
        for message in completion if self.is_whole else ():
            if message["role"] != "assistant":
                messages.append({**message, "content": renderer.defuse(as_text(message["content"]))})
                continue
            turn = renderer.turn_ids(message)
            self.is_whole = self._read(tokens, messages, tools) and len(turn) <= self._room(tokens)
            if not self.is_whole:
                break
            written = Tokens.sampled(turn[:-1] if message.get(CUT) else turn)
            written.extend(Tokens.given(turn[len(written.ids) :]))  # The model did not choose to end a cut turn.
            tokens.add_turn(written)
            messages.append(message)
        self._budget, self._has_begun = tokens.budget, True
        return [segment for segment in tokens.segments if segment.turn_lengths]

    def _read(self, tokens: SegmentBuilder, messages: Messages, tools: Tools) -> bool:
        """Add the messages since the last turn, and shorten old results where `ModelPolicy` would."""
        if self._is_agents and not tokens.segments:
            return tokens.start_from(messages, tools, is_free=not self._has_begun)
        fits = tokens.add_context(messages, tools)
        if self._is_agents or self._old_result_chars is None:
            return fits
        self._first_room = self._first_room or self._room(tokens)
        spare, chars = SPARE_ROOM * self._first_room, self._old_result_chars
        if (fits and self._room(tokens) >= spare) or self._shortenings == MAX_SHORTENINGS:
            return fits
        is_shortened = tokens.shorten_old_results(messages, tools, chars, spare if fits else 0)
        self._shortenings += is_shortened
        return is_shortened or fits

    def _room(self, tokens: SegmentBuilder) -> float:
        return min(tokens.budget, (self._context_length or math.inf) - tokens.segments[-1].length)


def segments_of(renderer: "Renderer", prompt: Messages, completion: Messages, tools: Tools) -> list[Segment]:
    """The tokens of one conversation, with no limit on their number."""
    return Replay(renderer).add(prompt, completion, tools)
