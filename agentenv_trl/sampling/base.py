"""What every sampler shares. A sampler serves one batch, so nothing that it caches outlives the weights."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.core.runtime import AwaitableFuture
from agentenv_trl.sampling.driver import Driver


@dataclass(eq=False)
class SampleRequest:
    rollout: int
    prompt: list[int]
    max_tokens: int
    should_stop: Callable[[list[int]], bool]
    """Given the tokens sampled so far, it says whether the turn is complete. vLLM has stops of its own."""
    seed: int
    """Each request has its own seed, so its tokens do not depend on which others share its batch."""
    images: list[Any]
    stop_strings: Sequence[str] = ()
    """For vLLM, beside its own."""
    answer: AwaitableFuture[Tokens] = field(default_factory=AwaitableFuture)

    def luck(self, number: int) -> float:
        """The random number that decides this turn's token of that number, however often it is asked for."""
        return random.Random(self.seed << 32 | number).random()


class Sampler(Driver):
    """The public methods may be called from any thread. The others run on the thread that called `run`."""

    gives_logprobs = False
    """Whether TRL gets the log-probabilities. It takes them for those of another engine, and corrects its loss."""
    gives_candidates = False
    takes_images = True

    def __init__(self) -> None:
        super().__init__()
        self.waited = dict.fromkeys(("reset", "tools", "score"), 0.0)
        """Seconds in which there was nothing to sample, by what the worlds were doing."""
        self._open: set[int] = set()
        self._numbers = itertools.count()
        self._resetting = True

    def open(self) -> int:
        """Announce a rollout, and return its number."""
        rollout = next(self._numbers)
        self.post(partial(self._open.add, rollout))
        return rollout

    async def sample(self, request: SampleRequest) -> Tokens:
        self.post(partial(self._add, request))
        return await request.answer

    def close(self, rollout: int) -> None:
        """The rollout will ask for nothing more."""
        self.post(partial(self._remove, rollout))

    def resets_finished(self) -> None:
        self.post(partial(setattr, self, "_resetting", False))

    def _add(self, request: SampleRequest) -> None:
        raise NotImplementedError

    def _remove(self, rollout: int) -> None:
        self._open.discard(rollout)

    def _waited(self, seconds: float) -> None:
        self.waited["reset" if self._resetting else "tools" if self._open else "score"] += seconds
