"""A language model that answers an agent. Each of the agent's conversations has its own segments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from agentenv_trl.core.content import Messages
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.outcome import Ending
from agentenv_trl.rollout.agent.protocol import ChatRequest, Reply, RequestError, out_of_tokens
from agentenv_trl.rollout.model_policy import ModelPolicy
from agentenv_trl.rollout.policy import Segment, Tokens, Tools
from agentenv_trl.rollout.reading import action_of
from agentenv_trl.rollout.segments import SegmentBuilder
from agentenv_trl.rollout.turns import TurnFormat


class AgentPolicy(ModelPolicy):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._conversations: dict[int, SegmentBuilder] = {}
        self._budget = self._tokens.budget
        """What is left, for all conversations together."""

    async def answer(self, request: ChatRequest) -> Reply:
        if request.tools and self._renderer.why_no_calls:
            raise SetupError(self._renderer.why_no_calls)
        tokens = self._context_for(request)
        prompt, turns = tokens.ids, self._renderer.turns.for_request(request.one_call, request.client.stop)
        turn = await self._sample_turn(turns, prompt, min(tokens.room, request.max_tokens or tokens.room), [])
        if image_tokens := self._renderer.vision.token_ids.intersection(turn.ids):  # They have no image to stand for.
            turn.cut(min(map(turn.ids.index, image_tokens)))
        reply = self._read(turns, turn, prompt, request)
        if reply.is_cut and len(turn.ids) < tokens.room:  # The agent wanted no more, so TRL must not count it as cut.
            turn.extend(Tokens.given([turns.end_of_turn]))
            reply = replace(reply, ending=None)
        tokens.add_turn(turn)
        self._conversations[request.conversation], self._budget = tokens, tokens.budget
        self.call_turns += "tool_calls" in reply.message
        return reply

    def _context_for(self, request: ChatRequest) -> SegmentBuilder:
        """A refused request costs nothing, and leaves no tokens behind."""
        earlier = self._conversations.get(request.conversation)
        tokens = earlier or SegmentBuilder(self._renderer, context_length=self._renderer.context_length)
        tokens.budget = self._budget
        try:
            if earlier is None:
                fits = tokens.start_from(request.messages, request.tools, is_free=not self._conversations)
            else:
                fits = tokens.add_context(request.messages, request.tools)
        except SetupError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"The chat template refuses these messages: {error}", "invalid_value") from None
        if fits and tokens.room > 0:
            return tokens
        if fits:
            tokens.close()
        raise out_of_tokens()

    def _read(self, turns: TurnFormat, turn: Tokens, prompt: list[int], request: ChatRequest) -> Reply:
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
        return Reply(message, ending, is_cut, is_partial, stop_string, len(prompt), sum(turn.loss_mask))

    def finish(self, messages: Messages, tools: Tools) -> tuple[Messages, Sequence[Segment]]:
        """An agent that never got a reply still needs a row in TRL's batch, which `messages` then fill."""
        self._sampler.close(self._rollout)
        segments = [each for tokens in self._conversations.values() for each in tokens.segments if each.completion.ids]
        return messages, segments or [Segment(self._renderer.prompt_ids(messages, tools))]
