"""A task is one problem in a world. Every rollout of a GRPO group plays the same one."""

import hashlib
from functools import cache
from pathlib import PurePath, PureWindowsPath
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator, with_config
from typing_extensions import TypedDict

from agentenv_trl.core.content import joined, portable_messages
from agentenv_trl.core.images import Picture, picture_in, pictures_of, with_pictures


def _one_or_many(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, PurePath) else value


def _parts_as_text(content: Any) -> Any:
    """A list of texts, images and blocks of either becomes one text. Anything else is left to be validated."""
    parts = [picture_in(part) or part for part in (content if isinstance(content, list) else [content])]
    others = [part for part in parts if not isinstance(part, str)]
    is_whole = all(isinstance(part, Picture) or (isinstance(part, dict) and "text" in part) for part in others)
    return joined(parts) if others and is_whole else content


@cache
def _shared_set(names: frozenset[str]) -> set[str]:
    return set(names)


_Name = Annotated[str, Field(min_length=1)]
_Path = Annotated[str, BeforeValidator(_path_as_text)]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


@with_config(extra="forbid")
class Message(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str


class AccessRule(_Frozen):
    """Enables or disables tools for a role. `*` stands for every role, or every tool."""

    role: _Name
    action: Literal["enable", "disable"]
    tools: Annotated[tuple[_Name, ...], BeforeValidator(_one_or_many)]


class TaskFile(_Frozen):
    """A file to copy into the episode's workspace. Without `dest`, it keeps its name."""

    src: Annotated[_Path, Field(min_length=1)]
    dest: _Path = ""
    checksum: Annotated[str, Field(pattern=r"^sha256:[0-9a-fA-F]{64}$")] | None = None

    @field_validator("dest")
    @classmethod
    def _stays_inside(cls, dest: str) -> str:
        path = PureWindowsPath(dest)  # This class knows both kinds of separator.
        if path.anchor or ".." in path.parts or "\0" in dest:
            raise ValueError(f"dest {dest!r} leads out of the workspace; give a relative path without '..'")
        return dest


class Task(_Frozen):
    """Frozen, validated data. `config` may hold answers: only the world sees it."""

    id: _Name
    prompt: str | Annotated[list[Message], Field(min_length=1)]
    turns: Annotated[tuple[str, ...], BeforeValidator(_one_or_many)] = ()
    split: _Name = "train"
    seed: int = 0
    config: dict[str, Any] = Field(default_factory=dict)
    role: _Name | None = None
    access: tuple[AccessRule, ...] = ()
    files: tuple[TaskFile, ...] = ()
    max_calls: Annotated[int, Field(ge=1)] | None = None

    separator: ClassVar[str] = "\n\n"
    """What stands between the prompt and a world's opening view."""

    @model_validator(mode="before")
    @classmethod
    def _seed_from_id(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("seed") is None:
            digest = hashlib.sha256(str(data.get("id")).encode(errors="replace")).digest()
            # 31 bits suit every generator, and every server's integer type.
            return {**data, "seed": int.from_bytes(digest[:4]) >> 1}
        return data

    @field_validator("id", mode="before")
    @classmethod
    def _number_as_id(cls, value: Any) -> Any:
        return str(value) if type(value) is int else value

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _keep_images(cls, prompt: Any, validate: Any) -> Any:
        """Validation would turn text that carries images into plain text."""
        if type(prompt) is str:
            return prompt
        # Most prompts are plain messages, and looking for images in them would take longer than all the rest.
        if type(prompt) is list and all(type(each) is dict and type(each.get("content")) is str for each in prompt):
            return validate(prompt)
        if not isinstance(prompt := _parts_as_text(prompt), list):
            valid = validate(prompt)
            return with_pictures(valid, pictures_of(prompt))
        given = [
            each | {"content": _parts_as_text(each["content"])}
            if isinstance(each, dict) and "content" in each
            else each
            for each in prompt
        ]
        messages = validate(given)
        for message, each in zip(messages, given, strict=True):
            message["content"] = with_pictures(message["content"], pictures_of(each["content"]))
        return messages

    def model_post_init(self, context: Any) -> None:
        # This set would be a third of a task's memory. Tasks are frozen, so those that set the same fields share one.
        if type(self) is Task:  # A subclass need not be frozen.
            object.__setattr__(self, "__pydantic_fields_set__", _shared_set(frozenset(self.model_fields_set)))

    @property
    def pictures(self) -> dict[str, Picture]:
        texts = [self.prompt] if isinstance(self.prompt, str) else [message["content"] for message in self.prompt]
        return {label: picture for text in texts for label, picture in pictures_of(text).items()}

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The prompt as a fresh list of chat messages."""
        if isinstance(self.prompt, str):
            return [{"role": "user", "content": self.prompt}]
        return portable_messages([dict(message) for message in self.prompt])
