"""A teacher under a vLLM server, which gives the log-probabilities of its likeliest tokens."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from agentenv_trl.chat.client import Client, ContextFullError
from agentenv_trl.core import runtime
from agentenv_trl.core.errors import SetupError, TeacherError, WorldError
from agentenv_trl.rollout.loop import together
from agentenv_trl.trl.adapter import OutputLayer
from agentenv_trl.trl.distillation.teacher import Divergence
from agentenv_trl.trl.distributed import on_any_rank
from agentenv_trl.trl.learning.loss_tokens import Targets
from agentenv_trl.utils.trl_helpers import pad

_TOP_TOKENS = 20
"""The most that vLLM gives by default."""
_TIMEOUT_SECONDS = 600
_LEAST_REST = 1e-6
"""In float32, a smaller remainder of a sum is rounding noise."""
_PROBE = 'Tokens differ: naïve 12345, 你好 🙂\n\n    return {"key": value}'

Likeliest = dict[int, float]


class NoLogprobsError(SetupError):
    """The server does not score a prompt as vLLM does."""


def is_url(teacher: Any) -> bool:
    return isinstance(teacher, str) and teacher.lower().startswith(("http://", "https://"))


class Server:
    """`url` may end in `#NAME`, where the server has several models."""

    def __init__(self, url: str) -> None:
        address, _, name = url.partition("#")
        self._client = Client(address, api_key=None, timeout=_TIMEOUT_SECONDS)
        self._model = name or runtime.run(self._client.only_model(how="`#NAME` at the end of its URL"))

    def score(self, prompts: list[Any], top: int) -> list[list[Likeliest]]:
        """For each token of each prompt but the first: its own log-probability, and those of the `top` likeliest."""

        async def score_all() -> list[list[Likeliest]]:
            try:
                return await together(self._score(prompt, top) for prompt in prompts)
            finally:
                await self._client.close()

        return runtime.run(score_all())

    async def _score(self, prompt: Any, top: int) -> list[Likeliest]:
        request = {"model": self._model, "prompt": prompt, "max_tokens": 1, "add_special_tokens": False}
        answer = await self._client.complete(request | {"prompt_logprobs": top}, path="completions")
        try:
            places = answer["choices"][0]["prompt_logprobs"][1:]
            return [{int(token): float(each["logprob"]) for token, each in place.items()} for place in places]
        except (LookupError, TypeError, AttributeError, ValueError):
            raise NoLogprobsError("its server does not give the log-probabilities of a prompt, as vLLM does") from None


def why_tokens_differ(url: str, tokenizer: Any) -> str | None:
    """The server reads a text with many kinds of token, and must find the same ones as the student's tokenizer."""
    text = "".join([_PROBE, *list(tokenizer.get_added_vocab())[:32]])
    server = Server(url)
    try:
        (places,) = server.score([text], top=0)
    except NoLogprobsError as error:
        return str(error)
    except SetupError as error:
        if error.__cause__:  # The connection failed, which says nothing of what the server can do.
            raise
        # Most providers have only a chat API.
        return f"its server does not score a prompt at /completions, as vLLM does ({str(error).splitlines()[0]})"
    expected = tokenizer.encode(text, add_special_tokens=False)[1:]
    return None if [token for place in places for token in place] == expected else "its server reads other tokens"


class ServedTeacher:
    def __init__(self, url: str, trainer: Any) -> None:
        self._server, self._trainer = Server(url), trainer

    def share_prefixes(self, say: Callable[[str], None]) -> None:
        """vLLM reads a prompt whole whenever it scores one."""

    def read(self, input_ids: Any, attention_mask: Any, targets: Targets, images: Mapping[str, Any]) -> Divergence:
        try:
            likeliest, problem = self._likeliest(input_ids, attention_mask.bool(), targets, images), None
        except (WorldError, SetupError, ContextFullError, TimeoutError) as error:
            problem = str(error) or type(error).__name__
        if problem := on_any_rank(problem):
            raise TeacherError(f"The teacher did not score a rollout: {problem}")
        ids = pad([torch.tensor(list(each)) for each in likeliest], padding_value=-1)
        theirs = pad([torch.tensor(list(each.values())) for each in likeliest], padding_value=-math.inf)

        def divergence(states: Any) -> Any:
            layer = OutputLayer.of(self._trainer.accelerator.unwrap_model(self._trainer.model))
            # A teacher's output layer may be padded further than the student's.
            known = ids.to(states.device).masked_fill((ids >= layer.vocab_size).to(states.device), -1)
            per_target = _reverse_kl(layer.logprobs(states, known), theirs.to(states.device), known >= 0)
            return (per_target * targets.is_real.to(states.device)).sum()

        return divergence

    def _likeliest(self, input_ids: Any, attended: Any, targets: Targets, images: Mapping[str, Any]) -> list[Likeliest]:
        if images:
            raise SetupError("a server cannot be given a rollout's images. Give the teacher as a name or a folder")
        if not targets.is_real.any():
            return [{0: 0.0}]
        positions = (attended.cumsum(dim=1) - 1)[targets.rows, targets.places].tolist()
        places = list(zip(targets.rows.tolist(), positions, strict=True))
        # The targets are in order, so this keeps each row's last one.
        prompts = {row: tuple(input_ids[row][attended[row]][: last + 1].tolist()) for row, last in dict(places).items()}
        distinct = list(set(prompts.values()))
        scores = dict(zip(distinct, self._server.score(list(map(list, distinct)), _TOP_TOKENS), strict=True))
        if any(len(scored) != len(prompt) - 1 for prompt, scored in scores.items()):
            raise SetupError("its server scored another number of tokens than it was sent")
        by_row = {row: scores[prompt] for row, prompt in prompts.items()}
        likeliest = [by_row[row][position - 1] for row, position in places]
        if not all(each and all(map(math.isfinite, each.values())) for each in likeliest):
            raise SetupError("its server gave a token no finite log-probability")
        return likeliest


def _reverse_kl(ours: Any, theirs: Any, is_known: Any) -> Any:
    """Over the known tokens one by one, and over all others as if they were one token."""
    our_chances, their_chances = ours.exp() * is_known, theirs.exp() * is_known
    our_rest, their_rest = ((1 - each.sum(dim=1)).clamp(min=_LEAST_REST) for each in (our_chances, their_chances))
    known = (our_chances * (ours - theirs.masked_fill(~is_known, 0))).sum(dim=1)
    return known + our_rest * (our_rest / their_rest).log()
