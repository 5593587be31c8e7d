"""Who plays an evaluation. A player has a name for the results, and makes a policy for each episode."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from agentenv_trl.chat.client import Client
from agentenv_trl.core import runtime
from agentenv_trl.core.episode import Episode
from agentenv_trl.inspect.guessing import RandomPolicy
from agentenv_trl.rollout.expert_policy import ExpertPolicy
from agentenv_trl.rollout.loop import Policy
from agentenv_trl.rollout.served_policy import SamplingSettings, ServedPolicy
from agentenv_trl.sampling.driver import Driver

_RANDOM_CALLS = 50

MakePolicy = Callable[[Episode, int], Policy]
"""Takes the episode and a seed."""
Started = tuple[Driver, MakePolicy]

SCRIPTED: dict[str, MakePolicy] = {
    "expert": lambda episode, seed: ExpertPolicy(episode, random.Random(seed)),
    "random": lambda episode, seed: RandomPolicy(
        episode.tools, random.Random(seed), episode.task.max_calls or _RANDOM_CALLS
    ),
}


class Player(NamedTuple):
    name: str
    start: Callable[[], AbstractContextManager[Started]]
    """This loads any weights, so it is called only if there is something left to play."""


def choose_player(
    policy: str | None,
    model: Any,
    tokenizer: Any,
    base_url: str | None,
    api_key: str | None,
    sampling: SamplingSettings,
) -> Player:
    if policy is not None:
        return Player(policy, lambda: nullcontext((Driver(), SCRIPTED[policy])))
    if base_url is not None:
        client = Client(base_url, api_key)
        name = model or runtime.run(client.only_model())
        return Player(name, partial(_start_endpoint, client, name, sampling))
    from agentenv_trl.chat.renderer import Renderer
    from agentenv_trl.inspect.evaluation.local import start_local_model

    if isinstance(model, str | os.PathLike):
        model = name = os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)
    else:
        name = model.config.name_or_path or type(model).__name__
    renderer = Renderer.load(
        model, sampling.chat_template_kwargs, tokenizer, stop_at_tool_call=sampling.stop_at_tool_call
    )
    return Player(name, partial(start_local_model, model, renderer, sampling))


@contextmanager
def _start_endpoint(client: Client, name: str, sampling: SamplingSettings) -> Iterator[Started]:
    try:
        yield Driver(), lambda episode, seed: ServedPolicy(client, name, sampling, episode.task.id, seed)
    finally:
        runtime.run(client.close())
