"""A model behind an OpenAI-compatible endpoint that takes part in a world. Its failures are faults."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from pydantic import BaseModel, Field

from agentenv_trl.core import runtime
from agentenv_trl.core.errors import SetupError, WorldError, logger
from agentenv_trl.core.task import Task
from agentenv_trl.keywords import checked_keywords
from agentenv_trl.rollout.client import Client, ContextFullError

T = TypeVar("T")
TaskText = str | Callable[[Task], str]
Request = dict[str, Any]

CUT_SHORT = 'it was cut short. Allow more, with request={"max_tokens": ...}.'
OVER_BUDGET = "call_budget"

# Where the chat template opens `<think>`, the answer has only the closing tag. JSON may quote that tag.
_REASONING = re.compile(r"\A(?!\s*[{`]).*?</think>|\A\s*<think>.*", re.DOTALL)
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


class Said(NamedTuple):
    text: str
    """It holds no reasoning."""
    is_cut: bool


class Answer(NamedTuple, Generic[T]):
    value: T
    tokens: int
    """Those of all tries."""
    chars: int
    """The limit under which the conversation was sent."""


@dataclass
class CallBudget:
    """While checks run, an equal request gets the same answer again, and the number of real calls is limited."""

    limit: int
    calls: int = 0
    answers: dict[str, dict[str, Any]] = field(default_factory=dict)

    def spend(self, who: str) -> None:
        if not self.calls:
            logger.warning("The checks will make at most %d calls to %s and any other model.", self.limit, who)
        if self.calls >= self.limit:
            raise WorldError(f"The checks have made their {self.limit} calls to a model.", OVER_BUDGET)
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

    async def ask(self, write: Callable[[int], Request], read: Callable[[Said], T]) -> Answer[T]:
        """The first answer that `read` takes without a `ValueError`. This can be awaited on any loop.

        `write` makes the request, with at most so many characters of the conversation.
        """
        return await asyncio.wrap_future(runtime.submit(self._ask(write, read)))

    async def _ask(self, write: Callable[[int], Request], read: Callable[[Said], T]) -> Answer[T]:
        chars, failures, tokens, is_tight = self.options.max_chars, 0, 0, False
        while True:
            request = {"model": self.options.model, **write(chars)}
            length = min(chars, sum(len(message["content"]) for message in request["messages"]))
            if is_tight:
                request.pop("max_tokens", None)
            # At a temperature of 0, the same request would get the same useless answer.
            request |= {"temperature": 1, "seed": request.get("seed", 0) + failures} if failures else {}
            try:
                response = await self._complete(request | self.options.request)
                tokens += sum(_token_counts(response).values())
                return Answer(read(_said_in(response)), tokens, chars)
            except ContextFullError as error:
                # A shorter text does not count as a retry, or a policy could go unscored by writing a lot.
                if "max_tokens" in request:  # Servers count this against the context, so it goes first.
                    is_tight = True
                elif (chars := length // 2) < _LEAST_CHARS:
                    raise WorldError(f"the {self.role}'s context is too small: {error}", f"{self.role}_error") from None
            except (ValueError, TimeoutError) as error:
                failures += 1
                # A `SetupError` is the server's refusal, which the client has already tried again where that can help.
                if failures <= self.options.retries and not isinstance(error, SetupError):
                    continue
                if length <= _LONG_CHARS:
                    raise self._fault(error) from None
                chars = length // 4  # Not every server says that a text is too long. Some crash, stall or babble.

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


def _said_in(response: dict[str, Any]) -> Said:
    match response.get("choices"):
        case [{"message": {"content": str() | None as content}} as choice, *_]:
            said = Said(_REASONING.sub("", content or "").strip(), choice.get("finish_reason") == "length")
            if said.is_cut and not said.text:
                raise ValueError(CUT_SHORT)
            return said
    raise ValueError(f"it has no text: {response!r:.200}")


def _token_counts(response: dict[str, Any]) -> dict[str, int]:
    usage = response["usage"] if isinstance(response.get("usage"), dict) else {}
    return {name: usage[name] for name in ("prompt_tokens", "completion_tokens") if isinstance(usage.get(name), int)}


def text_for(text: TaskText, task: Task) -> str:
    return text(task) if callable(text) else text
