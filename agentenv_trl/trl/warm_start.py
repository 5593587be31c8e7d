"""A warm start: games become an `SFTTrainer` dataset with exactly the tokens that GRPO would see.

A model that never wins gives GRPO no signal, since all rewards in a group are equal.
"""

import asyncio
import json
import os
import random
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypedDict

from datasets import Dataset, Features, Json, List, Value
from tqdm.auto import tqdm

from agentenv_trl.core import runtime
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.outcome import Outcome
from agentenv_trl.core.task import Task
from agentenv_trl.rollout.expert import play_expert, require_expert
from agentenv_trl.rollout.health import FaultMonitor
from agentenv_trl.rollout.source import Source
from agentenv_trl.trl.templates import control_token_defuser, ensure_tool_template, training_template

if TYPE_CHECKING:
    from agentenv_trl.env import AgentEnv

NO_LOSS = -100
_GAMES_AT_ONCE = 16

Player = Callable[[Episode, random.Random], Awaitable[Outcome]]


class Conversation(TypedDict):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]


def expert_dataset(
    env: "AgentEnv",
    tokenizer: Any,
    games: int | None = None,
    *,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Dataset:
    """The expert's games on `env.dataset`, ready for `SFTTrainer`. Pass the `chat_template_kwargs` that GRPO gets."""
    return sft_dataset(expert_games(env, games, seed=seed), tokenizer, chat_template_kwargs)


def expert_games(
    env: "AgentEnv", games: int | None = None, *, seed: int = 0, stand_in: Player | None = None
) -> list[Conversation]:
    """`games` games, or one for each row of `env.dataset`. Games in which the world broke are logged and left out.

    The worlds of a mix that have no expert are played by `stand_in`, or else left out.
    """
    every_seat = [env.find(task_id) for task_id in env.dataset["task_id"]]
    seats = [(source, task) for source, task in every_seat if stand_in or source.backend.has_expert]
    if not seats:
        require_expert(every_seat[0][0])
    random.Random(seed).shuffle(seats)
    seats = [seats[index % len(seats)] for index in range(len(seats) if games is None else games)]
    conversations: list[Conversation] = []
    monitor = FaultMonitor()
    with tqdm(total=len(seats), desc="Expert games", disable=None, leave=False) as progress:
        for start in range(0, len(seats), _GAMES_AT_ONCE):
            chunk = seats[start : start + _GAMES_AT_ONCE]
            outcomes = runtime.run(_play(chunk, f"{seed}-{start}", stand_in or play_expert))
            monitor.check([source.health(outcome) for (source, _), outcome in zip(chunk, outcomes, strict=True)])
            for (source, task), outcome in zip(chunk, outcomes, strict=True):
                if outcome.fault is None and (completion := outcome.completion):
                    tools = source.toolset(task).schemas
                    conversations.append({"messages": outcome.prompt + completion, "tools": tools})
            progress.update(len(chunk))
    return conversations


async def _play(seats: Sequence[tuple[Source, Task]], seed: str, stand_in: Player) -> list[Outcome]:
    episodes = [source.start(task) for source, task in seats]
    plays = (
        (play_expert if episode.supervisor.backend.has_expert else stand_in)(episode, random.Random(f"{seed}-{index}"))
        for index, episode in enumerate(episodes)
    )
    outcomes = await asyncio.gather(*plays)
    await asyncio.gather(*(episode.closed for episode in episodes))
    return outcomes


def sft_dataset(
    conversations: Iterable[Conversation], tokenizer: Any, chat_template_kwargs: Mapping[str, Any] | None = None
) -> Dataset:
    """`input_ids`, and `labels` for the model's own tokens alone; `messages` and `tools` are there to be read."""
    ensure_tool_template(tokenizer)
    encoder = _Encoder(tokenizer, chat_template_kwargs or {})
    columns: dict[str, list[Any]] = {"messages": [], "tools": [], "input_ids": [], "labels": []}
    for conversation in conversations:
        ids, labels = encoder.encode(json.dumps(conversation))
        row = (conversation["messages"], json.dumps(conversation["tools"]), ids, labels)
        for column, value in zip(columns.values(), row, strict=True):
            column.append(value)
    if not columns["messages"]:
        raise SetupError("There are no games to learn from.")
    tokens = List(Value("int32"))
    features = Features({"messages": List(Json()), "tools": Value("string"), "input_ids": tokens, "labels": tokens})
    return Dataset.from_dict(columns, features=features)


class _Encoder:
    """Tokenises turn by turn, as GRPO does: tokenising a whole transcript can merge tokens across a turn's start."""

    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = {"chat_template": training_template(tokenizer), "tokenize": False, **template_kwargs}
        self._defuse = control_token_defuser(tokenizer)
        self._tokenize = lru_cache(maxsize=4096)(lambda text: tokenizer.encode(text, add_special_tokens=False))
        self.encode = lru_cache(maxsize=4096)(self._encode)

    def _encode(self, conversation: str) -> tuple[list[int], list[int]]:
        messages, tools = (json.loads(conversation)[key] for key in ("messages", "tools"))
        messages = [{**m, "content": self._defuse(m["content"])} if m["role"] == "tool" else m for m in messages]
        # Assistant messages before the last user message are part of the prompt.
        first = max(index for index, message in enumerate(messages) if message["role"] in ("user", "system")) + 1
        ids: list[int] = []
        labels: list[int] = []
        so_far = ""
        for index in range(first, len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            opening = self._render(messages[:index], tools, add_generation_prompt=True)
            closed = self._render(messages[: index + 1], tools).rstrip()
            if not closed.startswith(so_far):
                raise SetupError("This chat template rewrites earlier turns, so it cannot be trained on.")
            start = len(os.path.commonprefix([opening, closed]))  # noqa: RUF071
            given, sampled = self._tokenize(closed[len(so_far) : start]), self._tokenize(closed[start:])
            ids += given + sampled
            labels += [NO_LOSS] * len(given) + sampled
            so_far = closed
        return ids, labels

    def _render(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], **options: Any) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tools=tools or None, **self._options, **options))
