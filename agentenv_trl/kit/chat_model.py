"""A model behind an OpenAI-compatible endpoint that takes part in a world.

Its server's failure is a fault. A healthy server that gives no usable answer to this conversation is a crash.
"""

import asyncio
import contextlib
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field

from agentenv_trl.chat.client import Client, ContextFullError, RefusedError
from agentenv_trl.chat.served import read_content
from agentenv_trl.core import deadline, runtime
from agentenv_trl.core.content import defuse
from agentenv_trl.core.errors import CrashError, SetupError, WorldError, logger
from agentenv_trl.core.task import Task
from agentenv_trl.utils.keywords import checked_keywords

T = TypeVar("T")
TaskText = str | Callable[[Task], str]
Request = dict[str, Any]
Write = Callable[[int], Request]
"""Makes a request, with at most so many characters of the conversation."""
Line = tuple[str, str]
"""Who spoke, and what they said."""

CUT_SHORT = 'it was cut short. Allow more, with request={"max_tokens": ...}.'
OVER_BUDGET = "call_budget"

# Where the chat template opens `<think>`, the answer has only the closing tag. JSON may quote that tag.
_REASONING = re.compile(r"\A(?!\s*[{`]).*?</think>|\A\s*<think>.*", re.DOTALL)
_LEAST_CHARS = 200
_LEAST_OF_A_LINE = 100
_PING = [{"role": "user", "content": "Say OK."}]


class ChatOptions(BaseModel):
    model: Annotated[str, Field(min_length=1)]
    base_url: str
    api_key: str | None = None
    concurrency: Annotated[int, Field(ge=1)] = 64
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 120
    retries: Annotated[int, Field(ge=0)] = 2
    max_chars: Annotated[int, Field(ge=_LEAST_CHARS)] | None = None
    request: Request = {}


class Said(NamedTuple):
    text: str
    """It holds no reasoning."""
    is_cut: bool


@dataclass
class ContextRoom:
    """How much of one conversation fits the server's context. It shrinks when the server finds a request too long.

    Conversations never share one, since a text that is dense in tokens would then shorten all the others.
    """

    chars: int
    fits_max_tokens: bool = True
    """Servers count `max_tokens` against the context, so it is left out before any text is."""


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

if hasattr(os, "register_at_fork"):  # A worker that was forked during the checks may go on to train.
    os.register_at_fork(after_in_child=_budgets.clear)


@contextlib.contextmanager
def budgeted(budget: CallBudget) -> Iterator[None]:
    _budgets.append(budget)
    try:
        yield
    finally:
        _budgets.remove(budget)


class ChatModel:
    """`role` names it in messages, and starts the causes of its faults. `crash` is the type of its crashes."""

    def __init__(self, role: str, crash: str, keywords: dict[str, Any]) -> None:
        unknown, wrong = f"A {role} has no option {{name!r}}.", f"The {role}'s `{{name}}` is wrong: {{why}}."
        self.role, self.options = role, checked_keywords(ChatOptions, keywords, unknown=unknown, wrong=wrong)
        self.usage: Counter[str] = Counter()
        self._crash = crash
        self._connect()

    def _connect(self) -> None:
        self._process = os.getpid()
        options, tries = self.options, self.options.retries + 1
        self._client = Client(
            options.base_url, options.api_key, options.retries, options.timeout, patience=tries * options.timeout
        )
        self._slots = asyncio.Semaphore(options.concurrency)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatModel, (self.role, self._crash, dict(self.options))

    def definition(self) -> dict[str, Any]:
        """The options that decide its answers."""
        return {"model": self.options.model, "max_chars": self.options.max_chars, "request": self.options.request}

    def new_room(self) -> ContextRoom:
        return ContextRoom(self.options.max_chars or sys.maxsize)

    async def ask(self, write: Write, read: Callable[[Said], T], room: ContextRoom) -> tuple[T, int]:
        """The first answer that `read` takes without a `ValueError`, and the tokens of all tries.

        Any event loop can await this.
        """
        return await asyncio.wrap_future(runtime.submit(self._ask(write, read, room)))

    async def _ask(self, write: Write, read: Callable[[Said], T], room: ContextRoom) -> tuple[T, int]:
        if self._process != os.getpid():  # A forked process cannot use its parent's connections.
            self._connect()
        failures = tokens = 0
        while True:
            request = {"model": self.options.model, **write(room.chars)}
            if not room.fits_max_tokens:
                request.pop("max_tokens", None)
            # At a temperature of 0, the same request would get the same useless answer.
            request |= {"temperature": 1, "seed": request.get("seed", 0) + failures} if failures else {}
            try:
                response = await self._complete(request | self.options.request)
                tokens += sum(_token_counts(response).values())
                return read(_said_in(response)), tokens
            except ContextFullError as error:
                # A shorter text does not count as a retry, or a policy could go unscored by writing a lot.
                self._shrink(room, request, error)
            except RefusedError as error:
                raise await self._unanswered(str(error), f"{self.role}_error") from None
            except SetupError as error:
                raise self._fault(str(error)) from None
            except WorldError as error:
                raise error if error.cause == OVER_BUDGET else self._fault(str(error)) from None
            except ValueError as error:
                if (failures := failures + 1) > self.options.retries:
                    raise CrashError(f"the {self.role}'s answer is unusable: {error}", self._crash) from None
            except TimeoutError:  # A conversation can talk a model into writing without end.
                if (failures := failures + 1) > self.options.retries:
                    late = f"no answer within {self.options.timeout:g} s. Raise the {self.role}'s `timeout`."
                    raise await self._unanswered(late, f"{self.role}_timeout") from None

    def _shrink(self, room: ContextRoom, request: Request, error: ContextFullError) -> None:
        length = min(room.chars, sum(len(message["content"]) for message in request["messages"]))
        if "max_tokens" in request:
            room.fits_max_tokens = False
        elif length // 2 >= _LEAST_CHARS:
            room.chars = length // 2
        else:
            raise self._fault(f"the {self.role}'s context is too small: {error}") from None

    async def _unanswered(self, message: str, cause: str) -> Exception:
        """A crash if the server is well, so that the conversation must be to blame. Otherwise the fault `cause`."""
        with contextlib.suppress(SetupError, WorldError, TimeoutError, ContextFullError):
            await self._send({"model": self.options.model, "messages": _PING, "max_tokens": 16} | self.options.request)
            return CrashError(message, self._crash)
        return WorldError(message, cause)

    async def _complete(self, request: Request) -> dict[str, Any]:
        if not _budgets:
            return await self._send(request)
        budget, key = _budgets[-1], json.dumps([self.options.base_url, request], sort_keys=True, default=repr)
        if key not in budget.answers:
            budget.spend(f"the {self.role} {self.options.model}")
            budget.answers[key] = await self._send(request)
        return budget.answers[key]

    async def _send(self, request: Request) -> dict[str, Any]:
        with deadline.paused():
            await self._slots.acquire()
        try:
            self.usage["calls"] += 1
            response = await self._client.complete(request, also_optional=("response_format", "temperature"))
        finally:
            self._slots.release()
        self.usage.update(_token_counts(response))
        return response

    def _fault(self, message: str) -> WorldError:
        return WorldError(message, f"{self.role}_error")


def _said_in(response: dict[str, Any]) -> Said:
    match response.get("choices"):
        case [{"message": {"content": content}} as choice, *_]:
            text, _ = read_content(content)
            said = Said(_REASONING.sub("", text).strip(), choice.get("finish_reason") == "length")
            if said.is_cut and not said.text:
                raise ValueError(CUT_SHORT)
            return said
    raise ValueError(f"it has no text: {response!r:.200}")


def _token_counts(response: dict[str, Any]) -> dict[str, int]:
    usage = response["usage"] if isinstance(response.get("usage"), dict) else {}
    return {name: usage[name] for name in ("prompt_tokens", "completion_tokens") if isinstance(usage.get(name), int)}


def text_for(text: TaskText, task: Task) -> str:
    return text(task) if callable(text) else text


def excerpt(lines: Sequence[Line], chars: int) -> list[Line]:
    """Fit a conversation into about `chars`. Long lines lose their middles first, and then the conversation does."""
    costs = [min(len(text), _LEAST_OF_A_LINE) + len(speaker) for speaker, text in lines]
    if sum(costs) > chars and len(lines) > 2:
        half = max(1, chars // (2 * max(costs)))
        gap = "note", f"[{len(lines) - 2 * half} messages are left out]"
        lines = [*lines[:half], gap, *lines[-half:]] if 2 * half < len(lines) else lines
    most = _longest_allowed(sorted(len(text) for _, text in lines), chars)
    return [(speaker, defuse(_without_middle(text, most))) for speaker, text in lines]


def _longest_allowed(lengths: list[int], chars: int) -> int:
    for place, length in enumerate(lengths):
        if length > (share := chars // (len(lengths) - place)):
            return max(share, _LEAST_OF_A_LINE)
        chars -= length
    return max(lengths, default=0)


def _without_middle(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]} [{len(text) - 2 * half} characters are left out] {text[-half:]}"
