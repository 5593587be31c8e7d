"""A model behind an OpenAI-compatible server, held to the rules of training."""

from typing import Any

from agentenv_trl.core import runtime
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.outcome import Ending, opening_messages
from agentenv_trl.inspect.evaluation.answers import Answer
from agentenv_trl.inspect.evaluation.players import Game, OneByOnePlayer, Sampling
from agentenv_trl.inspect.records import Messages
from agentenv_trl.rollout.client import Client, ContextFullError
from agentenv_trl.rollout.reading import STOP, ending_of


class ServerPlayer(OneByOnePlayer):
    sampling: Sampling

    def __init__(self, base_url: str, model: str | None, api_key: str | None, sampling: Sampling) -> None:
        self.sampling = sampling
        self._client = Client(base_url, api_key)
        self.name = model or runtime.run(self._client.only_model())

    async def play_one(self, episode: Episode, seed: int) -> Game:
        prompt = opening_messages(episode.task, await episode.opened)
        completion: Messages = []
        ending, reply = await self._converse(episode, list(prompt), completion, seed)
        return Game(await episode.end(ending, reply), prompt, completion)

    async def _converse(self, episode: Episode, sent: Messages, completion: Messages, seed: int) -> tuple[Ending, str]:
        """The budget covers everything after the prompt, in the server's own count of tokens."""
        budget, spent, prompt_tokens = self.sampling.max_completion_length, 0, None
        while not episode.over and spent < budget:
            try:
                answer = await self._ask(episode, sent, budget - spent, seed + len(sent))
            except ContextFullError as error:
                if prompt_tokens is None:
                    raise SetupError(f"The prompt of {episode.task.id!r} does not fit the server: {error}") from None
                break
            prompt_tokens = answer.prompt_tokens if prompt_tokens is None else prompt_tokens
            # Only now is it known how much the last results took.
            spent = max(spent + 1, answer.prompt_tokens - prompt_tokens + answer.completion_tokens)
            if spent > budget and completion and not answer.cut:
                break
            completion.append(answer.for_trace())
            if not answer.calls:
                return ending_of(answer.reading, complete=not answer.cut, has_call_tags=False)
            results = [await episode.call(*call) for call in answer.calls]
            for (name, _), result in zip(answer.calls, results, strict=True):
                completion.append({"role": "tool", "name": name, "content": result})
            if answer.reading.done:
                return Ending.DONE, answer.reading.reply
            sent += answer.for_server(results, len(sent))
        return Ending.TOKEN_BUDGET, ""

    async def _ask(self, episode: Episode, messages: Messages, room: int, seed: int) -> Answer:
        sampling, tools = self.sampling, episode.tools.schemas
        request: dict[str, Any] = {"model": self.name, "messages": messages, "max_tokens": room, "seed": seed}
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
        return Answer.of(response, taken, self.sampling.stop_at_tool_call)

    async def close(self) -> None:
        await self._client.close()
