"""What `bundle.toml` holds, and how its defaults apply to each of the bundle's tasks."""

import re
import warnings
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from agentenv_trl.core.content import as_text
from agentenv_trl.core.task import AccessRule, Message, TaskFile
from agentenv_trl.data.files import Place

NAME = "bundle.toml"
VERSION = 1
_PLACEHOLDER = re.compile(r"\{(config(?:\.[^\s.{}]+)+)\}")
_BARE_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_DEFAULTS = ("prompt", "turns", "role", "max_calls")
_Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Manifest(BaseModel, frozen=True, extra="forbid"):
    prompt: str | Annotated[list[Message], Field(min_length=1)] | None = None
    system_prompt: str | None = None
    turns: _Texts | None = None
    role: Annotated[str, Field(min_length=1)] | None = None
    max_calls: Annotated[int, Field(ge=1)] | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    access: tuple[AccessRule, ...] = ()
    files: tuple[TaskFile, ...] = ()
    version: int = VERSION
    name: str = ""
    description: str = ""
    world: str = "world.py"
    world_kwargs: dict[str, Any] = Field(default_factory=dict)
    tasks: Any = None

    def fill(self, fields: dict[str, Any], place: Place) -> None:
        """Add the defaults, except the access rules, to a task's fields. The task's own fields win."""
        own_config = fields.get("config", {})
        if not isinstance(own_config, Mapping):
            raise place.error(f"It takes keys and values, not {own_config!r:.60}.", "config")
        fields["config"] = {**self.config, **own_config}
        if self.files:
            fields["files"] = [*fields.get("files", ()), *self.files]
        for name in _DEFAULTS:
            if name not in fields and (value := getattr(self, name)) is not None:
                fields[name] = value if name == "role" else _filled(value, fields, place)
        if self.system_prompt is not None and "prompt" in fields:
            fields["prompt"] = _with_system(fields["prompt"], _filled(self.system_prompt, fields, place))

    def overriding(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Apply the bundle to one of a world's default tasks. The user cannot edit that task, so the bundle wins."""
        replaced = [name for name in _DEFAULTS if getattr(self, name) is not None]
        kept = {name: value for name, value in fields.items() if name not in replaced}
        return {**kept, "config": {**kept.get("config", {}), **self.config}, "access": [*kept["access"], *self.access]}


def _filled(value: Any, fields: Mapping[str, Any], place: Place) -> Any:
    """`value` with each `{config.x}` replaced. Other braces, as in a JSON example, stay."""
    if isinstance(value, str):
        for key in fields["config"].keys() & _BARE_PLACEHOLDER.findall(value):
            warnings.warn(
                f"A bundle's prompt has {{{key}}}, which stays as it is. Did you mean {{config.{key}}}?", stacklevel=2
            )
        return _PLACEHOLDER.sub(lambda match: _look_up(match[1], fields, place), value)
    if isinstance(value, dict):
        return {key: _filled(item, fields, place) for key, item in value.items()}
    return [_filled(item, fields, place) for item in value] if isinstance(value, list) else value


def _look_up(path: str, value: Any, place: Place) -> str:
    for key in path.split("."):
        if not isinstance(value, Mapping) or value.get(key) is None:
            raise place.error(f"It is missing, and the bundle's prompt has {{{path}}}. Add it.", path)
        value = value[key]
    return as_text(value)


def _with_system(prompt: Any, system_prompt: str) -> Any:
    system = {"role": "system", "content": system_prompt}
    if isinstance(prompt, str):
        return [system, {"role": "user", "content": prompt}]
    match prompt:
        case [{"role": "user" | "assistant"}, *_]:
            return [system, *prompt]
    return prompt
