"""A model behind an OpenAI-compatible endpoint that takes part in a world. Its failures are faults."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field

from agentenv_trl.core import runtime
from agentenv_trl.core.errors import SetupError, WorldError, logger
from agentenv_trl.core.task import Task
from agentenv_trl.keywords import checked_keywords
from agentenv_trl.rollout.client import Client, ContextFullError

T = TypeVar("T")
TaskText = str | Callable[[Task], str]
Request = dict[str, Any]

_REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_LEAST_CHARS = 200
_LONG_CHARS = 4_000


class ChatOptions(BaseModel):
    model: Annotated[str, Field(min_length=1)]
    base_url: str
    api_key: str | None = None
    concurrency: Annotated[int, Field(ge=1)] = 64
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 120
    retries: Annotated[int, Field(ge=0)] = 2
    max_chars: Annotated[int, Field(ge=_LEAST_CHARS)] = 100_000
    request: Request = {}


@dataclass
class CallBudget:
    """While checks run, an equal request gets the same answer again, and the number of real calls is limited."""

    limit: int
    calls: int = 0
    is_spent: bool = False
    answers: dict[str, dict[str, Any]] = field(default_factory=dict)

    def spend(self, who: str) -> None:
        if not self.calls:
            logger.warning("The checks will make at most %d calls to %s and any other model.", self.limit, who)
        self.is_spent = self.calls >= self.limit
        if self.is_spent:
            raise WorldError(f"the checks have made their {self.limit} calls to a model", "call_budget")
        self.calls += 1


_budgets: list[CallBudget] = []


@contextmanager
def budgeted(budget: CallBudget) -> Iterator[None]:
    _budgets.append(budget)
    try:
        yield
    finally:
        _budgets.remove(budget)


class ChatModel:
    """`role` names it in messages, and starts the causes of its faults."""

    def __init__(self, role: str, keywords: dict[str, Any]) -> None:
        unknown, wrong = f"A {role} has no option {{name!r}}.", f"The {role}'s `{{name}}` is wrong: {{why}}."
        self.role, self.options = role, checked_keywords(ChatOptions, keywords, unknown=unknown, wrong=wrong)
        self.usage: Counter[str] = Counter()
        self._client = Client(self.options.base_url, self.options.api_key, retries=self.options.retries)
        self._slots = asyncio.Semaphore(self.options.concurrency)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatModel, (self.role, dict(self.options))

    def definition(self) -> dict[str, Any]:
        """The options that decide its answers."""
        return self.options.model_dump(include={"model", "max_chars", "request"})

    async def ask(self, write: Callable[[int], Request], read: Callable[[str], T]) -> tuple[T, int]:
        """The first answer that `read` takes without a `ValueError`, and the tokens that all tries used.

        `write` makes the request, with at most so many characters of the conversation. It can be awaited on any loop.
        """
        return await asyncio.wrap_future(runtime.submit(self._ask(write, read)))

    async def _ask(self, write: Callable[[int], Request], read: Callable[[str], T]) -> tuple[T, int]:
        chars, failures, tokens = self.options.max_chars, 0, 0
        while True:
            request = {"model": self.options.model, **write(chars)}
            length = min(chars, sum(len(message["content"]) for message in request["messages"]))
            # At a temperature of 0, the same request would get the same useless answer.
            request |= {"temperature": 1, "seed": request.get("seed", 0) + failures} if failures else {}
            try:
                response = await self._complete(request | self.options.request)
                tokens += sum(_token_counts(response).values())
                return read(_text_of(response)), tokens
            except ContextFullError as error:
                # A shorter text does not count as a retry, or a policy could go unscored by writing a lot.
                if (chars := length // 2) < _LEAST_CHARS:
                    raise WorldError(f"the {self.role}'s context is too small: {error}", f"{self.role}_error") from None
            except (ValueError, TimeoutError) as error:
                if (failures := failures + 1) > self.options.retries:
                    raise self._fault(error) from None
                if isinstance(error, _CutShortError) and length > _LONG_CHARS:  # The context may have had no room left.
                    chars = length // 2

    async def _complete(self, request: Request) -> dict[str, Any]:
        if not _budgets:
            return await self._send(request)
        budget, key = _budgets[-1], json.dumps([self.options.base_url, request], sort_keys=True, default=repr)
        if key not in budget.answers:
            budget.spend(f"the {self.role} {self.options.model}")
            budget.answers[key] = await self._send(request)
        return budget.answers[key]

    async def _send(self, request: Request) -> dict[str, Any]:
        async with self._slots, asyncio.timeout(self.options.timeout):
            self.usage["calls"] += 1
            response = await self._client.complete(request, also_optional=("response_format", "temperature"))
        self.usage.update(_token_counts(response))
        return response

    def _fault(self, error: Exception) -> WorldError:
        if isinstance(error, TimeoutError):
            message = f"no answer within {self.options.timeout:g} s. Raise the {self.role}'s `timeout`."
            return WorldError(message, f"{self.role}_timeout")
        problem = str(error) if isinstance(error, SetupError) else f"the {self.role}'s answer is unusable: {error}"
        return WorldError(problem, f"{self.role}_error")


class _CutShortError(ValueError):
    pass


def _text_of(response: dict[str, Any]) -> str:
    match response.get("choices"):
        case [{"finish_reason": "length"}, *_]:
            raise _CutShortError('it was cut short. Allow more, with request={"max_tokens": ...}.')
        case [{"message": {"content": str(text)}}, *_]:
            return _REASONING.sub("", text).strip()
    raise ValueError(f"it has no text: {response!r:.200}")


def _token_counts(response: dict[str, Any]) -> dict[str, int]:
    usage = response["usage"] if isinstance(response.get("usage"), dict) else {}
    return {name: usage[name] for name in ("prompt_tokens", "completion_tokens") if isinstance(usage.get(name), int)}


def text_for(text: TaskText, task: Task) -> str:
    return text(task) if callable(text) else text
