"""Samples through a function that takes a whole batch and returns when all of it is done, as `generate` does."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import StoppingCriteriaList

from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.sampling.base import Sampler, SampleRequest

Generate = Callable[[list[SampleRequest]], list[Tokens]]


class LockstepSampler(Sampler):
    """Each call of that function waits until every open rollout has asked for its next turn."""

    def __init__(self, generate: Generate, any_rank: Callable[[bool], bool] | None = None) -> None:
        """Give `any_rank` where generating is a collective operation. All ranks then make the same calls."""
        super().__init__()
        self._generate, self._any_rank = generate, any_rank
        self._requests: list[SampleRequest] = []

    def _add(self, request: SampleRequest) -> None:
        self._requests.append(request)

    def _has_work(self) -> bool:
        return len(self._requests) == len(self._open) and bool(self._requests or self._any_rank)

    def _work(self) -> None:
        requests, self._requests = sorted(self._requests, key=lambda request: request.rollout), []
        if self._any_rank is not None and not self._any_rank(bool(requests)):
            self._any_rank = None  # Every rank has finished.
            return
        for request, tokens in zip(requests, self._generate(requests), strict=True):
            request.answer.set_result(tokens)


class PatientSampler(LockstepSampler):
    """Goes on without the rollouts that are slow to ask, since they may be waiting for the place of one that has."""

    _PATIENCE_SECONDS = 0.2
    _timer: threading.Timer | None = None
    _overdue = False

    def _add(self, request: SampleRequest) -> None:
        super()._add(request)
        if self._timer is None:
            self._timer = threading.Timer(self._PATIENCE_SECONDS, self.post, [self._stop_waiting])
            self._timer.daemon = True
            self._timer.start()

    def _stop_waiting(self) -> None:
        self._overdue = bool(self._requests)

    def _has_work(self) -> bool:
        return self._overdue or super()._has_work()

    def _work(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._overdue = None, False
        super()._work()


class RequestStopper:
    """A stopping criterion for transformers' `generate`, by which each row stops where its own request says."""

    def __init__(self, requests: Sequence[SampleRequest]) -> None:
        self._requests = requests
        self.sampled: list[list[int]] = [[] for _ in requests]
        self._stopped = [False] * len(requests)

    @property
    def criteria(self) -> Any:
        return StoppingCriteriaList([self])

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        for row, token in enumerate(input_ids[:, -1].tolist()):
            if not self._stopped[row]:
                ids, request = self.sampled[row], self._requests[row]
                ids.append(token)
                self._stopped[row] = len(ids) >= request.max_tokens or request.should_stop(ids)
        return torch.tensor(self._stopped, device=input_ids.device)
