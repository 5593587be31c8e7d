"""A model in this process plays an evaluation, with the policy and the samplers that training uses."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from agentenv_trl.chat.models import evaluation_mode, load_model
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.tokens import Segment, Tools
from agentenv_trl.core.content import Messages
from agentenv_trl.core.episode import Action, Episode
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.rollout.loop import Policy
from agentenv_trl.rollout.model_policy import ModelPolicy
from agentenv_trl.rollout.served_policy import SamplingSettings
from agentenv_trl.sampling.base import Sampler
from agentenv_trl.sampling.lockstep import PatientSampler
from agentenv_trl.sampling.transformers import Distribution, TransformersSampler, generate_plainly, why_no_cache


@contextlib.contextmanager
def start_local_model(
    model: Any, renderer: Renderer, sampling: SamplingSettings, tokens: Counter[str], load: Callable[[str], Any] | None
) -> Iterator[tuple[Sampler, Callable[[Episode, int], Policy]]]:
    if isinstance(model, str):
        model = (load or _load_on_any_card)(model)
    renderer.add_end_ids(model.generation_config.eos_token_id)
    distribution = Distribution(
        sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.repetition_penalty
    )
    with evaluation_mode(model):
        sampler: Sampler = TransformersSampler(model, distribution, renderer.vision)
        if reason := why_no_cache(model):
            logger.warning("Each turn reads its whole history again, which is slower, because %s.", reason)
            sampler = PatientSampler(partial(generate_plainly, model, distribution, vision=renderer.vision))

        def make_policy(episode: Episode, seed: int) -> Policy:
            return _CheckedPolicy(renderer, sampler, sampling, seed, tokens)

        yield sampler, make_policy


def _load_on_any_card(name: str) -> Any:
    return load_model(name, dtype="auto", device_map="auto") if torch.cuda.is_available() else load_model(name)


class _CheckedPolicy(ModelPolicy):
    def __init__(
        self, renderer: Renderer, sampler: Sampler, sampling: SamplingSettings, seed: int, tokens: Counter[str]
    ) -> None:
        super().__init__(renderer, sampler, sampling.max_completion_length, seed, sampling.max_tool_calling_iterations)
        self._counted = tokens

    def finish(self, messages: Messages, tools: Tools) -> tuple[Messages, Sequence[Segment]]:
        messages, segments = super().finish(messages, tools)
        written = sum(sum(segment.completion.loss_mask) for segment in segments)
        self._counted.update(read=sum(segment.length for segment in segments) - written, written=written)
        return messages, segments

    async def act(self, messages: Messages, tools: Tools) -> Action:
        limit = self._renderer.context_length or math.inf
        if not self._tokens.segments and (length := len(self._renderer.prompt_ids(messages, tools))) >= limit:
            raise SetupError(
                f"A prompt takes {length:,} tokens, and the model's context is {limit:,}. "
                "Shorten the prompt, or use a model with a longer context."
            )
        return await super().act(messages, tools)
