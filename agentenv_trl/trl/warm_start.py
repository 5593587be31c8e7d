"""A warm start: games become an `SFTTrainer` dataset with exactly the tokens that GRPO would see.

A model that never wins gives GRPO no signal, since all rewards in a group are equal.
"""

import json
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NotRequired, TypedDict

from datasets import Dataset, Features, Image, Json, List, Value
from tqdm.auto import tqdm

from agentenv_trl.agent.history import conversations_in, until_rewritten
from agentenv_trl.backends.wrap.backend import ROUTE
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.vision import Vision
from agentenv_trl.core import runtime
from agentenv_trl.core.content import Messages
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.signatures import map_texts
from agentenv_trl.core.task import Task
from agentenv_trl.env import AgentEnv
from agentenv_trl.env.factory import task_in_row
from agentenv_trl.rollout.expert_policy import ExpertPolicy, require_expert
from agentenv_trl.rollout.health import FaultMonitor
from agentenv_trl.rollout.loop import Policy, Trajectory, play, together
from agentenv_trl.rollout.segments import Replay
from agentenv_trl.rollout.suite import Suite

NO_LOSS = -100
IMAGES = "row_images"
_NEEDS_A_COLLATOR = (
    "These games hold images, which SFTTrainer would drop from such a dataset. `agentenv-trl train` and "
    "`Run.warm_start` can train on them."
)
_GAMES_AT_ONCE = 16
_NEVER_WINS = (
    "%s: the expert solved none of its %d games, so a warm start on them teaches the model to lose. Mend the expert; "
    "`agentenv-trl check` shows what it does. If these games are wins, say so with `Score(reward, solved=True)`."
)
_CUT_SHORT = (
    "%d of %d games do not fit the student's context or max_completion_length=%s in its own tokens, so it learns only "
    "their first turns. Raise `max_completion_length`, or it cannot play such a game to its end."
)
_REASONING = ("reasoning_content", "thinking")

StandIn = Callable[[Episode, random.Random], Policy]


class Demonstration(TypedDict):
    messages: Messages
    tools: list[dict[str, Any]]
    prompt_length: NotRequired[int]
    """How many of the messages are the prompt. By default, those up to the last one from the user."""
    by_model: NotRequired[bool]
    """Whether a model played it, which may have had other tokens, another template and another budget."""
    is_agents: NotRequired[bool]
    old_result_chars: NotRequired[int | None]


def expert_dataset(
    env: AgentEnv,
    tokenizer: Any,
    games: int | None = None,
    *,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Dataset:
    """The expert's games on `env.dataset`, ready for `SFTTrainer`. Pass the `chat_template_kwargs` that GRPO gets."""
    return sft_dataset(expert_games(env, games, seed=seed), tokenizer, chat_template_kwargs)


def expert_games(
    env: AgentEnv, games: int | None = None, *, seed: int = 0, stand_in: StandIn | None = None
) -> list[Demonstration]:
    """`games` games, or one for each row of `env.dataset`. Games in which the world broke are logged and left out.

    The worlds of a mix that have no expert are played by `stand_in`, or else left out.
    """
    every_task = training_tasks(env, games)
    tasks = [(suite, task) for suite, task in every_task if stand_in or suite.backend.has_expert]
    if not tasks:
        require_expert(every_task[0][0])
    random.Random(seed).shuffle(tasks)
    tasks = [tasks[index % len(tasks)] for index in range(len(tasks) if games is None else games)]
    conversations: list[Demonstration] = []
    monitor, solved = FaultMonitor(), defaultdict[str, list[bool]](list)
    with tqdm(total=len(tasks), desc="Expert games", disable=None, leave=False) as progress:
        for start in range(0, len(tasks), _GAMES_AT_ONCE):
            chunk = tasks[start : start + _GAMES_AT_ONCE]
            plays = (_play(*each, f"{seed}-{start}-{index}", stand_in) for index, each in enumerate(chunk))
            played = list(zip(chunk, runtime.run(together(plays)), strict=True))
            monitor.check([suite.health(game.outcome) for (suite, _), game in played])
            for (suite, _), game in played:
                if game.outcome.failure is None and game.completion:
                    messages, tools = game.prompt + game.completion, suite.tools_shown(game.outcome)
                    conversations.append(Demonstration(messages=messages, tools=tools, prompt_length=len(game.prompt)))
                if suite.backend.has_expert and game.outcome.solved is not None:
                    solved[suite.name].append(game.outcome.solved)
            progress.update(len(chunk))
    for world, results in solved.items():
        if not any(results):
            logger.warning(_NEVER_WINS, world, len(results))
    return conversations


def tasks_of(env: AgentEnv, rows: Dataset) -> list[tuple[Suite, Task]]:
    """Outside a mix, a wrapped class's rows may have a `task_id` of their own, which is not ours."""
    is_routed = ROUTE in rows.column_names and not env.suites[0].prefix
    return [env.find(task_id) for task_id in rows[ROUTE if is_routed else "task_id"]]


def training_tasks(env: AgentEnv, games: int | None) -> list[tuple[Suite, Task]]:
    """The task of each row of `env.dataset`, or of a stream's first `games` rows."""
    if not env.is_endless:
        return tasks_of(env, env.dataset)
    if games is None:
        raise SetupError("These tasks have no end, so say how many `games` the expert should play.")
    rows = list(env.dataset.take(games))
    suites = [next(suite for suite in env.suites if suite.owns(row["task_id"])) for row in rows]
    return [(suite, task_in_row(suite, row)) for suite, row in zip(suites, rows, strict=True)]


async def _play(suite: Suite, task: Task, seed: str, stand_in: StandIn | None) -> Trajectory:
    episode = suite.start(task, can_wait=True)
    make_policy = ExpertPolicy if suite.backend.has_expert or stand_in is None else stand_in
    trajectory = await play(episode, make_policy(episode, random.Random(seed)))
    await episode.closed
    return trajectory


def sft_dataset(
    conversations: Iterable[Demonstration],
    tokenizer: Any,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    vision: Vision | None = None,
    budget: int | None = None,
    context_length: int | None = None,
) -> Dataset:
    """A row for each segment, with `labels` for the model's own tokens alone, and `messages` and `tools` to read.

    A model's game is taken as far as it fits the student's `budget` and `context_length`.
    """
    renderer = Renderer(tokenizer, chat_template_kwargs, parses_calls=False)
    renderer.vision = vision or renderer.vision
    games, thinks = list(conversations), (chat_template_kwargs or {}).get("enable_thinking") is not False
    rows, refusals, cut = list[Sequence[Any]](), list[Exception](), 0
    for game in games:
        # Only an agent rewrites its history, so that tells where a stored game's world is not at hand.
        is_agents = game.get("is_agents") or until_rewritten(game["messages"]) != game["messages"]
        if not game.get("by_model"):
            rows += _rows(Replay(renderer, is_agents=is_agents), game)
            continue
        replay = Replay(renderer, budget or math.inf, context_length, game.get("old_result_chars"), is_agents)
        try:
            rows += _rows(replay, game, partial(_in_students_words, renderer.defuse, thinks))
        except Exception as error:  # A template is a program, and may refuse what another allowed, such as two calls.
            refusals.append(error)
        cut += not replay.is_whole
    if refusals:
        logger.warning("The student cannot read %d of %d games: %s", len(refusals), len(games), refusals[0])
    if cut:
        logger.warning(_CUT_SHORT, cut, len(games), budget)
    if not rows:
        raise SetupError("There are no games to learn from.")
    tokens = List(Value("int32"))
    features = {"messages": List(Json()), "tools": Value("string"), "input_ids": tokens, "labels": tokens}
    if any(images for *_, images in rows):
        if vision is None:
            raise SetupError(_NEEDS_A_COLLATOR)
        features[IMAGES] = List(Image())
    columns = dict(zip(features, map(list, zip(*rows, strict=True)), strict=False))
    return Dataset.from_dict(columns, features=Features(features))


def _rows(replay: Replay, game: Demonstration, reworded: Callable[[Any], Any] = dict) -> list[Sequence[Any]]:
    messages, rows = game["messages"], list[Sequence[Any]]()
    if (opening := game.get("prompt_length")) is None:
        opening = 1 + max(index for index, message in enumerate(messages) if message["role"] in ("user", "system"))
    later = [reworded(each) if each["role"] == "assistant" else each for each in messages[opening:]]
    for prompt, completion, tools in conversations_in(messages[:opening], later, game["tools"]):
        for segment in replay.add(prompt, completion, tools):
            mask = [0] * len(segment.context) + segment.completion.loss_mask
            labels = [token if trained else NO_LOSS for token, trained in zip(segment.ids, mask, strict=True)]
            rows.append((prompt + completion, json.dumps(tools), segment.ids, labels, segment.images))
    return rows


def _in_students_words(defuse: Callable[[str], str], thinks: bool, message: dict[str, Any]) -> dict[str, Any]:
    """What another model wrote as text must not become the student's control token, nor reasoning where that is off."""
    thought, end, said = (message.get("content") or "").rpartition("</think>")
    kept = {key: value for key, value in message.items() if thinks or key not in _REASONING}
    before, start, inside = thought.partition("<think>")
    opening = defuse(before) + start + defuse(inside) + end
    opening, said = (opening, said) if thinks or not end else ("", said.lstrip("\n"))
    return dict(map_texts(defuse, kept)) | {"content": opening + defuse(said)}
