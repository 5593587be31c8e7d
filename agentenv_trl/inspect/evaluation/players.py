"""Who plays an evaluation. A player has a name for the results, and makes a policy for each episode."""

import os
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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
from agentenv_trl.runs.as_trained import require_final_model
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
    tokens: Counter[str]
    """How many a model has `read` and `written` so far. A server's are those that it reports, and so would bill."""


class _CountingClient(Client):
    def __init__(self, base_url: str, api_key: str | None, optional: Sequence[str]) -> None:
        super().__init__(base_url, api_key)
        self.tokens, self._optional = Counter[str](), optional

    async def complete(
        self, request: dict[str, Any], also_optional: Sequence[str] = (), path: str = "chat/completions"
    ) -> dict[str, Any]:
        answer = await super().complete(request, [*also_optional, *self._optional], path)
        match answer.get("usage"):
            case {"prompt_tokens": int(read), "completion_tokens": int(written)}:
                self.tokens.update(read=read, written=written)
        return answer


def choose_player(
    policy: str | None,
    model: Any,
    tokenizer: Any,
    base_url: str | None,
    api_key: str | None,
    sampling: SamplingSettings,
    load: Callable[[str], Any] | None = None,
    optional: Sequence[str] = (),
) -> Player:
    """`load` gives a local model's weights. `optional` names further fields of a request that a server may refuse."""
    if policy is not None:
        return Player(policy, lambda: nullcontext((Driver(), SCRIPTED[policy])), Counter())
    if base_url is not None:
        client = _CountingClient(base_url, api_key, optional)
        name = model or runtime.run(client.only_model())
        return Player(name, partial(_start_endpoint, client, name, sampling), client.tokens)
    from agentenv_trl.chat.renderer import Renderer
    from agentenv_trl.inspect.evaluation.local import start_local_model

    require_final_model(model)
    if isinstance(model, str | os.PathLike):
        model = name = os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)
    else:
        name = model.config.name_or_path or type(model).__name__
    renderer = Renderer.load(
        model, sampling.chat_template_kwargs, tokenizer, stop_at_tool_call=sampling.stop_at_tool_call
    )
    tokens = Counter[str]()
    return Player(name, partial(start_local_model, model, renderer, sampling, tokens, load), tokens)


@contextmanager
def _start_endpoint(client: Client, name: str, sampling: SamplingSettings) -> Iterator[Started]:
    try:
        yield Driver(), lambda episode, seed: ServedPolicy(client, name, sampling, episode.task.id, seed)
    finally:
        runtime.run(client.close())
