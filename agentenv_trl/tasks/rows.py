"""Every reader yields rows. A row has a task's raw fields, and their file and line for error messages."""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from agentenv_trl.core.errors import SetupError

MAX_FILE_BYTES = 256 * 2**20
MAX_TASKS = 1_000_000
MAX_DEPTH = 64
HELD_OUT_SPLITS = ("eval", "validation", "valid", "val", "dev", "test")
COMMON_SPLITS = ("train", *HELD_OUT_SPLITS)


class Place(NamedTuple):
    source: str
    number: int | None = None
    unit: str = "line"

    def __str__(self) -> str:
        return self.source if self.number is None else f"{self.source}, {self.unit} {self.number}"

    def error(self, problem: str, field: str | None = None) -> SetupError:
        return SetupError(f"{self}, field `{field:.80}`: {problem}" if field else f"{self}: {problem}")


class Row(NamedTuple):
    place: Place
    data: Any
    split: str | None = None
    """The split that it was listed under, if any."""


@lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """`Max Calls` is `max_calls`. After a lower-case `config.`, a key keeps its case: worlds may tell `n` from `N`."""
    head, dot, key = (part.strip() for part in written.partition("."))
    if not head.islower() and (key.isupper() or key.istitle()):
        key = key.lower()
    return re.sub(r"[\s-]+", "_", head.lower()) + dot + key


def lists_splits(document: Any) -> bool:
    """Whether a file's top level is `{"train": [...], "eval": [...]}` or `{"tasks": [...]}`, and not one task."""
    return (
        isinstance(document, Mapping)
        and bool(document)
        and all(isinstance(value, list) for value in document.values())
        and not any(field_name(str(key)) in ("id", "prompt") for key in document)
    )


def split_named(key: str) -> str | None:
    return None if key.lower() in ("tasks", "data") else split_name(key)


@lru_cache(maxsize=1024)
def split_name(written: str) -> str:
    """`Train` is `train`. As a split of its own, it would silently stay out of training."""
    plain = unicodedata.normalize("NFKC", written).lower().strip(" .")
    return plain if plain in COMMON_SPLITS else written
