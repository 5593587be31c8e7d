"""A model in this process. Turns are sampled, cut and acted on by the trainer's own `Batch` and `TurnFormat`."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, StoppingCriteriaList

from agentenv_trl.core import runtime
from agentenv_trl.core.errors import SetupError, ToolError
from agentenv_trl.inspect.chat import Chat
from agentenv_trl.inspect.evaluation.players import Game, Games, Job, Player, Sampling
from agentenv_trl.inspect.records import Messages
from agentenv_trl.rollout.models import load_model
from agentenv_trl.trl.batch import Batch, Seat
from agentenv_trl.trl.prompts import add_observations
from agentenv_trl.trl.turns import Sampled, Turn, TurnFormat, TurnStopper, sample_turns

_NO_LIMIT = 1 << 62


class LocalPlayer(Player):
    sampling: Sampling

    def __init__(self, model: Any, tokenizer: Any, sampling: Sampling) -> None:
        self.sampling, self._model = sampling, model
        self._is_name = isinstance(model, str | os.PathLike)
        self.name = _full_name(os.fspath(model)) if self._is_name else model.config.name_or_path or type(model).__name__
        self._chat = Chat.of(model, sampling.chat_template_kwargs, tokenizer)
        self._context_length = self._chat.context_length or _NO_LIMIT

    def play(self, jobs: Sequence[Job], concurrency: int) -> Games:
        template = self._chat.template  # an unusable one is refused before the weights load
        model = _load(self.name) if self._is_name else self._model
        end_ids = self._chat.end_ids(model.generation_config.eos_token_id)
        turn_format = TurnFormat(self._chat.tokenizer, template, end_ids, self.sampling.stop_at_tool_call)
        was_training = model.training
        model.eval()
        try:
            for start in range(0, len(jobs), concurrency):
                yield from self._play_batch(model, turn_format, jobs[start : start + concurrency])
        finally:
            model.train(was_training)

    def _play_batch(self, model: Any, turn_format: TurnFormat, jobs: Sequence[Job]) -> Games:
        batch = Batch([None] * len(jobs), turn_format, self.sampling.max_completion_length)
        episodes = [job.source.start(job.task) for job in jobs]
        try:
            for seat, episode in zip(batch.seats, episodes, strict=True):
                seat.episode = episode
            prompts = [job.task.messages for job in jobs]
            add_observations(prompts, [self._chat.defuse(suffix or "") for suffix in batch.prompt_suffixes()])
            with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
                torch.manual_seed(jobs[0].seed)
                self._take_turns(model, turn_format, batch, prompts)
            for job, seat, prompt, outcome in zip(jobs, batch.seats, prompts, batch.outcomes(), strict=True):
                assert outcome is not None
                yield job, Game(outcome, prompt, seat.messages)
        finally:
            closing = [episode.abort() for episode in episodes]
        for closed in closing:  # a server has only so many sessions
            runtime.wait(closed)

    def _take_turns(self, model: Any, turn_format: TurnFormat, batch: Batch, prompts: list[Messages]) -> None:
        playing = [(seat, self._opening(seat, prompt)) for seat, prompt in zip(batch.seats, prompts, strict=True)]
        while playing:
            turns = batch.begin_turns([context for _, context in playing])
            sample_turns(turns, turn_format, partial(self._generate, model, turn_format, turns), self._context_length)
            batch.take_turns(turns)
            taken = [(seat, turn) for (seat, _), turn in zip(playing, turns, strict=True) if turn.ids]
            for seat, turn in taken:
                seat.messages.append(self._chat.parse(turn.ids, turn.prompt, _tools(seat)))
            contexts = [(seat, self._answer(batch, turn_format, seat, turn)) for seat, turn in taken]
            playing = [(seat, context) for seat, context in contexts if context]
        # Nothing is trained here, so the loss masks are only as long as they must be.
        batch.finish([[1] * (max(seat.added_tokens, default=0) + 1) for seat in batch.seats])

    def _opening(self, seat: Seat, prompt: Messages) -> list[int]:
        ids = self._chat.prompt_ids(prompt, _tools(seat))
        if len(ids) >= self._context_length:
            raise SetupError(
                f"A prompt takes {len(ids):,} tokens, and the model's context is {self._context_length:,}. "
                "Shorten the prompt, or use a model with a longer context."
            )
        return ids

    def _answer(self, batch: Batch, turn_format: TurnFormat, seat: Seat, turn: Turn) -> list[int] | None:
        """Add a turn's results, and give the next prompt. As in TRL, results past the budget are dropped."""
        results = [
            {"role": "tool", "name": call["function"]["name"], "content": self._result(batch, seat)}
            for call in seat.messages[-1].get("tool_calls") or ()
        ]
        if not results:
            return None
        suffix = self._chat.result_ids(results)
        context = turn.prompt + turn.ids + suffix[suffix[0] in turn_format.end_ids :]
        spent = len(context) - seat.prompt_length
        if spent > self.sampling.max_completion_length or len(context) >= self._context_length:
            return None
        seat.messages += results
        return context

    def _result(self, batch: Batch, seat: Seat) -> str:
        try:
            return self._chat.defuse(batch.next_result(seat)())
        except ToolError as error:
            return self._chat.defuse(str({"error": str(error)}))  # TRL's words for arguments that are no object

    def _generate(
        self, model: Any, turn_format: TurnFormat, turns: Sequence[Turn], wanted: list[int], most_tokens: int
    ) -> Sampled:
        rows = [turns[index].prompt + turns[index].ids for index in wanted]
        width = max(map(len, rows))
        padding = self._chat.tokenizer.pad_token_id
        padding = turn_format.end_of_turn if padding is None else padding
        output = model.generate(
            input_ids=torch.tensor([[padding] * (width - len(row)) + row for row in rows], device=model.device),
            attention_mask=torch.tensor([[0] * (width - len(r)) + [1] * len(r) for r in rows], device=model.device),
            generation_config=self._config(min(most_tokens, self._context_length - width), turn_format, padding),
            stopping_criteria=StoppingCriteriaList([TurnStopper([turns[index] for index in wanted], turn_format)]),
        )
        return [_up_to_end(ids, turn_format.end_ids) for ids in output[:, width:].tolist()], None, None

    def _config(self, most_tokens: int, turn_format: TurnFormat, padding: int) -> Any:
        """GRPO samples from the whole distribution, whatever the model's own defaults say."""
        temperature, top_p = self.sampling.temperature, self.sampling.top_p
        drawing = {"temperature": temperature, "top_k": 0, "top_p": top_p, "min_p": 0.0} if temperature else {}
        return GenerationConfig(
            max_new_tokens=most_tokens,
            do_sample=temperature > 0,
            repetition_penalty=float(self.sampling.repetition_penalty),
            use_cache=True,
            eos_token_id=sorted(turn_format.end_ids),
            pad_token_id=padding,
            **drawing,
        )


def _tools(seat: Seat) -> list[dict[str, Any]]:
    return [] if seat.episode is None else seat.episode.tools.schemas


def _up_to_end(ids: list[int], end_ids: frozenset[int]) -> list[int]:
    return next((ids[: at + 1] for at, token in enumerate(ids) if token in end_ids), ids)


def _full_name(name: str) -> str:
    return os.path.abspath(name) if os.path.isdir(name) else name


def _load(name: str) -> Any:
    options = {"dtype": "auto", "device_map": "auto"} if torch.cuda.is_available() else {"dtype": torch.float32}
    return load_model(name, **options)
