"""Checks the keywords of `AgentEnv`'s constructors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from agentenv_trl.agent.backend import AGENT_MAX_TURNS
from agentenv_trl.core.backend import Backend
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.settings import Settings
from agentenv_trl.kit.judge import Judge
from agentenv_trl.utils.keywords import Model, checked_keywords
from agentenv_trl.workers.proxy import ProxyBackend

T = TypeVar("T")
Runner = Literal["threads", "processes", "ray"]
_UNKNOWN, _WRONG = "AgentEnv has no option {name!r}.", "{name}={value!r}: {why}."


def made(kind: type[T], given: Any, name: str) -> T | None:
    """A command line gives a judge or a user as a JSON object of its arguments."""
    if given is None or isinstance(given, kind):
        return given
    try:
        return kind(**given)
    except TypeError as error:
        raise SetupError(f"`{name}` takes a {kind.__name__}, or a dict of its arguments: {error}") from None


def checked_settings(keywords: dict[str, Any]) -> Settings:
    keywords = keywords | {"judge": made(Judge, keywords.get("judge"), "judge")}
    return checked_keywords(Settings, keywords, unknown=_UNKNOWN, wrong=_WRONG)


def checked_options(kind: type[Model], keywords: dict[str, Any]) -> Model:
    """The keywords that are left once `take_settings` has taken its own."""
    return checked_keywords(kind, keywords, unknown=_UNKNOWN, wrong=_WRONG, also_known=Settings.model_fields)


def take_settings(options: dict[str, Any]) -> Settings:
    return checked_settings({name: options.pop(name) for name in Settings.model_fields if name in options})


def checked_agent_options(kind: type[Model], keywords: dict[str, Any]) -> tuple[Model, Settings]:
    given = take_settings(keywords := dict(keywords))
    # The default must not count as set, since only a limit that the user set goes over that of a model's run.
    values = dict(given) | ({} if "max_turns" in given.model_fields_set else {"max_turns": AGENT_MAX_TURNS})
    settings = Settings.model_construct(given.model_fields_set, **values)
    return checked_options(kind, keywords), settings


def on_runner(backend: Backend, settings: Settings, runner: Runner, keywords: Mapping[str, Any] | None) -> Backend:
    """The backend that plays these worlds where `runner` says."""
    if runner in ("processes", "ray"):
        return ProxyBackend(backend, settings, runner, dict(keywords or {}))
    if runner != "threads" or keywords:
        raise SetupError(
            f'`runner` is "threads", "processes" or "ray", and only the last two take `runner_kwargs`; got {runner!r}.'
        )
    return backend


def checked_weights(names: list[str], weights: Mapping[str, float] | Sequence[float]) -> dict[str, float]:
    by_name = dict(weights) if isinstance(weights, Mapping) else dict(zip(names, weights, strict=False))
    if len(weights) != len(names) or set(by_name) != set(names):
        raise SetupError(f"Give one weight for each of {names}, not {weights!r}.")
    if not all(0 <= weight < math.inf for weight in by_name.values()) or not any(by_name.values()):
        raise SetupError(f"Weights must be finite, not negative and not all zero; got {weights!r}.")
    return by_name
