"""What the readers of task files share: their limits, the text of a file, and the rows that they yield."""

import json
import re
import unicodedata
import warnings
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import Task

FIELDS = frozenset(Task.model_fields)
MAX_FILE_BYTES = 256 * 2**20
MAX_TASKS = 1_000_000
MAX_DEPTH = 64
HELD_OUT_SPLITS = ("eval", "validation", "valid", "val", "dev", "test")
QUESTION_COLUMNS = ("prompt", "question", "problem", "query", "instruction", "input", "messages")
COMMON_SPLITS = ("train", *HELD_OUT_SPLITS)
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1\x15")


class Place(NamedTuple):
    source: str
    number: int | None = None
    unit: str = "line"

    def __str__(self) -> str:
        return self.source if self.number is None else f"{self.source}, {self.unit} {self.number}"

    def error(self, problem: str, field: str | None = None) -> SetupError:
        return SetupError(f"{self}, field `{field:.80}`: {problem}" if field else f"{self}: {problem}")


class Row(NamedTuple):
    """A task's raw fields, and their file and line for error messages."""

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
        and not any(field_name(str(key)) in ("id", "prompt", "messages") for key in document)
    )


def split_named(key: str) -> str | None:
    return None if key.lower() in ("tasks", "data") else split_name(key)


@lru_cache(maxsize=1024)
def split_name(written: str) -> str:
    """`Train` is `train`. As a split of its own, it would silently stay out of training."""
    plain = unicodedata.normalize("NFKC", written).lower().strip(" .")
    return plain if plain in COMMON_SPLITS else written


def check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Place(str(path)).error(
            f"It holds {size / 2**20:,.0f} MiB, and the limit is {MAX_FILE_BYTES // 2**20} MiB. "
            "Split it into several files, or move bulky data into a task's `files`."
        )


def read_text(path: Path) -> str:
    """The text, however an editor saved it, without a byte-order mark and with `\\n` between its lines."""
    check_size(path, path.stat().st_size)
    data = path.read_bytes()
    if data.startswith(_ARCHIVES):
        raise Place(str(path)).error("This is a workbook or an archive, not text. Unpack it, or save it as CSV UTF-8.")
    text = _decode(data, str(path)).replace("\r\n", "\n").replace("\r", "\n")
    if (at := text.find("\0")) >= 0:
        raise Place(str(path), text.count("\n", 0, at) + 1).error("This is not text. Save the file as UTF-8.")
    # Files that were joined with `cat` have a mark at the start of each part.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a")


def _decode(data: bytes, source: str) -> str:
    # This reads a byte-order mark. It also knows UTF-16 without one, since our formats begin with an ASCII character.
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        place = Place(source, error.object[: error.start].decode(encoding, errors="ignore").count("\n") + 1)
    # A stray byte among valid UTF-8 means a damaged file. Reading that as Windows-1252 would garble the rest of it.
    is_damaged = not data.decode(errors="ignore").isascii() or re.search(rb"[\x00\x81\x8d\x8f\x90\x9d]", data)
    if encoding != "utf-8" or is_damaged:
        raise place.error(f"This is not valid {encoding.removesuffix('-sig').upper()}. Save the file as UTF-8.")
    warnings.warn(f"{place}: not UTF-8, so read as Windows-1252. If it is not, save it as UTF-8.", stacklevel=2)
    return data.decode("cp1252")
