"""The pauses between tries. Whatever tries a server again does so with `tenacity`, and waits by this rule."""

import random
from collections.abc import Callable

from tenacity import RetryCallState, wait_exponential

_jitter = random.SystemRandom()  # tenacity's own jitter draws from `random`, which would change a seeded training run.


def backoff(first: float = 0.05, longest: float = 2.0) -> Callable[[RetryCallState], float]:
    """Pauses that double from `first` to `longest` seconds. They are uneven, so that a batch spreads out."""
    doubling = wait_exponential(multiplier=first, max=longest)
    return lambda state: doubling(state) * _jitter.uniform(0.5, 1)
