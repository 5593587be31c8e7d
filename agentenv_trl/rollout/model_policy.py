"""A language model as a policy: a renderer turns the messages into tokens, and a sampler continues them."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from agentenv_trl.chat.messages import images_in
from agentenv_trl.chat.renderer import RefusedMessagesError, Renderer
from agentenv_trl.chat.requests import UNSUPPORTED, ChatRequest, Reply, RequestError, out_of_tokens
from agentenv_trl.chat.stops import TurnFormat
from agentenv_trl.chat.tokens import Segment, Tokens, Tools
from agentenv_trl.chat.turns import action_of
from agentenv_trl.core.content import Messages, assistant_message
from agentenv_trl.core.episode import Action
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.outcome import Ending
from agentenv_trl.rollout.loop import MAX_SHORTENINGS, SPARE_ROOM, Policy
from agentenv_trl.rollout.segments import SegmentBuilder
from agentenv_trl.sampling.base import Sampler, SampleRequest


@contextlib.contextmanager
def _refusing_for_the_template() -> Iterator[None]:
    try:
        yield
    except RefusedMessagesError as error:
        raise RequestError(str(error), UNSUPPORTED, "messages") from None
    except SetupError:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise RequestError(f"The chat template refuses these messages: {error}", "invalid_value") from None


class ModelPolicy(Policy):
    def __init__(
        self, renderer: Renderer, sampler: Sampler, budget: int, seed: int, max_call_turns: int | None = None
    ) -> None:
        """`budget` is in tokens, for the whole episode. `max_call_turns` is TRL's `max_tool_calling_iterations`."""
        self.call_turns = 0
        """How many of its turns had calls that were run."""
        self.max_segments: int | None = None
        """A user's message that would start one more segment ends the episode instead."""
        self.needs_other_sampler = False
        """Whether it ended its episode at an image, since its sampler takes none."""
        self._renderer, self._sampler, self._max_call_turns = renderer.for_rollout(), sampler, max_call_turns
        self._tokens = SegmentBuilder(self._renderer, budget, renderer.context_length)
        self._conversations: dict[int, SegmentBuilder] = {}
        """An agent's conversations each have their own segments, in place of `_tokens`."""
        self._agents_budget: float = budget
        """What is left for all of them together."""
        self._rollout = sampler.open()
        self._rng = random.Random(seed)
        self._stopped = False
        self._first_room = self._shortenings = 0

    def defuse(self, text: str) -> str:
        return self._renderer.defuse(text)

    async def act(self, messages: Messages, tools: Tools) -> Action:
        if (ending := self._read_messages(messages, tools)) is not None:
            self._stopped = True
            return Action(ending=ending)
        prompt, turns = self._tokens.ids, self._renderer.turns
        thinking = turns.opens_thinking(prompt)
        images = self._tokens.segments[-1].images
        if images and not self._sampler.takes_images:
            self._stopped = self.needs_other_sampler = True
            return Action(ending=Ending.STOPPED)
        turn = await self._sample_turn(turns, prompt, self._tokens.room, images)
        if self._cut_at_image_token(turn):
            self._tokens.add_turn(turn)
            return Action(assistant_message(turns.decode(turn.ids)), ending=Ending.MALFORMED)
        if not turn.ids:
            return Action(ending=Ending.TOKEN_BUDGET)
        self._tokens.add_turn(turn)
        message = self._renderer.parse(turn.ids, prompt, tools)
        reading = turns.read(turn.ids, thinking)
        action = action_of(message, reading, complete=turns.is_ended(turn.ids), has_call_tags=turns.has_call_tags)
        if action.calls and self.call_turns == self._max_call_turns:
            return Action(message, ending=Ending.MAX_CALLS)
        self.call_turns += bool(action.calls)
        return action

    async def answer(self, request: ChatRequest) -> Reply:
        if request.tools and self._renderer.why_no_calls:
            raise SetupError(self._renderer.why_no_calls)
        tokens = self._context_for(request)
        images = tokens.segments[-1].images
        if images and not self._sampler.takes_images:  # The trainer plays the whole batch again with another.
            self.needs_other_sampler = True
            return Reply(assistant_message(), Ending.STOPPED, is_cut=True)
        prompt, turns = tokens.ids, self._renderer.turns.for_request(request.one_call, request.client.stop)
        turn = await self._sample_turn(turns, prompt, min(tokens.room, request.max_tokens or tokens.room), images)
        had_image_token = self._cut_at_image_token(turn)
        reply = self._as_reply(turns, turn, prompt, request)
        # The agent's own `max_tokens` or an image token ended this turn, so TRL must not count it as out of tokens.
        if reply.is_cut and len(turn.ids) < tokens.room:
            turn.extend(Tokens.given([turns.end_of_turn]))
            reply = replace(reply, ending=Ending.MALFORMED if had_image_token else None)
        tokens.add_turn(turn)
        self._conversations[request.conversation], self._agents_budget = tokens, tokens.budget
        self.call_turns += "tool_calls" in reply.message
        return reply

    def count_tokens(self, request: ChatRequest) -> int:
        renderer = self._renderer
        try:
            with _refusing_for_the_template():
                return len(renderer.encode(renderer.served_text(renderer.shown(request.messages), request.tools)))
        except SetupError as error:
            raise RequestError(str(error), UNSUPPORTED, "messages") from None

    def finish(self, messages: Messages, tools: Tools) -> tuple[Messages, Sequence[Segment]]:
        self._sampler.close(self._rollout)
        answered = [each for tokens in self._conversations.values() for each in tokens.segments if each.completion.ids]
        if answered:
            return messages, answered
        # An agent that got no reply still needs a row in the batch, so it is treated like a world's rollout.
        messages = self._renderer.shown(messages)
        unread = messages[self._tokens.messages_read :]
        has_last_results = bool(unread) and unread[-1]["role"] == "tool" and not self._stopped
        if self._tokens.segments and has_last_results and images_in(unread):
            return messages, self._tokens.segments  # No turn follows, so the images' tokens would be wasted.
        if not self._tokens.segments or has_last_results:
            self._tokens.add_context(messages, tools)
            self._tokens.close()
        return messages[: self._tokens.messages_read], self._tokens.segments

    def _read_messages(self, messages: Messages, tools: Tools) -> Ending | None:
        """Add the new messages to the context, or say why the episode must end."""
        try:
            fits = self._tokens.add_context(messages, tools)
            fits = self._make_room(messages, tools, fits) or fits
        except Exception as error:
            reads_again = messages[-1]["role"] == "user" or self.old_result_chars is not None
            if isinstance(error, SetupError) or not (self._tokens.segments and reads_again):
                raise
            # A new segment makes the template read the model's own messages again, and it may refuse one of those.
            logger.debug("The chat template cannot render what the model wrote: %r", error)
            return Ending.MALFORMED
        if self.max_segments is not None and len(self._tokens.segments) - self._shortenings > self.max_segments:
            self._tokens.segments.pop()
            return Ending.MAX_TURNS
        return None if fits and self._tokens.room > 0 else Ending.TOKEN_BUDGET

    def _make_room(self, messages: Messages, tools: Tools, fits: bool) -> bool:
        """Shorten old results before the context is quite full, since a turn that is cut short ends the episode."""
        tokens = self._tokens
        self._first_room = self._first_room or tokens.room
        spare = SPARE_ROOM * self._first_room
        if self.old_result_chars is None or (fits and tokens.room >= spare) or self._shortenings == MAX_SHORTENINGS:
            return False
        # A new segment reads the whole history again, so we start one only if that frees enough tokens.
        is_shortened = tokens.shorten_old_results(messages, tools, self.old_result_chars, spare if fits else 0)
        self._shortenings += is_shortened
        return is_shortened

    def _context_for(self, request: ChatRequest) -> SegmentBuilder:
        """A refused request costs nothing, and leaves no tokens behind."""
        earlier = self._conversations.get(request.conversation)
        tokens = earlier or SegmentBuilder(self._renderer, context_length=self._renderer.context_length)
        tokens.budget = self._agents_budget
        with _refusing_for_the_template():
            if earlier is None:
                fits = tokens.start_from(request.messages, request.tools, is_free=not self._conversations)
            else:
                fits = tokens.add_context(request.messages, request.tools)
        if fits and tokens.room > 0:
            return tokens
        if fits:
            tokens.close()
        raise out_of_tokens()

    def _as_reply(self, turns: TurnFormat, turn: Tokens, prompt: list[int], request: ChatRequest) -> Reply:
        """A call that cannot be read, or that no tool was offered for, reaches the agent as the text that it is."""
        thinking, message = turns.opens_thinking(prompt), self._renderer.parse(turn.ids, prompt, request.tools)
        stop_string, reading = turns.stop_string_in(turn.ids, thinking), turns.read(turn.ids, thinking)
        is_cut = not (turns.is_ended(turn.ids) or stop_string)
        action = action_of(message, reading, complete=not is_cut, has_call_tags=turns.has_call_tags)
        is_malformed, calls = action.ending is Ending.MALFORMED, message.pop("tool_calls", None) or []
        kept = [] if is_cut or is_malformed or not request.tools else calls[: 1 if request.one_call else None]
        if kept:
            message["tool_calls"] = kept
        elif calls or is_malformed or reading.tried_a_call:
            message["content"] = turns.after_reasoning(turn.ids, thinking)
        ending = Ending.TOKEN_BUDGET if is_cut else Ending.MALFORMED if is_malformed and request.tools else None
        is_partial = 0 < len(kept) < len(calls)  # In some formats, a turn cannot be stopped at its first call.
        usage = len(prompt), sum(turn.loss_mask)
        return Reply(message, ending, *usage, is_cut=is_cut, is_partial=is_partial, stop_string=stop_string)

    def _cut_at_image_token(self, turn: Tokens) -> bool:
        """A sampled image token has no image to stand for, and the model would fail on it in the learning step."""
        if image_tokens := self._renderer.vision.token_ids.intersection(turn.ids):
            turn.cut(min(map(turn.ids.index, image_tokens)))
        return bool(image_tokens)

    async def _sample_turn(self, turns: TurnFormat, prompt: list[int], budget: int, images: list[Any]) -> Tokens:
        turn, thinking = Tokens(), turns.opens_thinking(prompt)

        def should_stop(ids: list[int]) -> bool:
            return turns.should_stop(turn.ids + ids if turn.ids else ids, thinking)

        while True:
            room, seed = budget - len(turn.ids), self._rng.getrandbits(64)
            so_far = prompt + turn.ids if turn.ids else prompt
            request = SampleRequest(self._rollout, so_far, room, should_stop, seed, images, turns.stop_strings)
            sampled = await self._sampler.sample(request)
            turn.extend(sampled)
            if not (sampled.ids and turns.settle(turn, budget, thinking)):
                return turn
