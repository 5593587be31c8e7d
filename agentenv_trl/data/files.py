"""What the readers of all formats share: a file's bytes and text, the limits, and the rows that they yield."""

import gzip
import json
import os
import re
import unicodedata
import warnings
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import Task
from agentenv_trl.utils.keywords import did_you_mean

MAX_FILE_BYTES = 256 * 2**20
MAX_TASKS = 1_000_000
FIELDS = frozenset(Task.model_fields)
QUESTION_COLUMNS = ("prompt", "question", "problem", "query", "instruction", "input", "messages")
HELD_OUT_SPLITS = ("eval", "validation", "valid", "val", "dev", "test")
COMMON_SPLITS = ("train", *HELD_OUT_SPLITS)
_GZIP = b"\x1f\x8b"
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15", _GZIP)


class Place(NamedTuple):
    source: str
    number: int | None = None
    unit: str = "line"

    def __str__(self) -> str:
        return self.source if self.number is None else f"{self.source}, {self.unit} {self.number}"

    def error(self, problem: str, field: str | None = None) -> SetupError:
        return SetupError(f"{self}, field `{field:.80}`: {problem}" if field else f"{self}: {problem}")


class Row(NamedTuple):
    """One record as it was read, with its place for error messages."""

    place: Place
    data: Any
    split: str | None = None
    """The split that its file lists it under, if any."""


def check_is_file(path: Path) -> None:
    if os.path.isdir(path):
        raise Place(str(path)).error("This is a folder. Name a task file, or pass a bundle as the source.")
    if not os.path.isfile(path):
        raise Place(str(path)).error(f"There is no such file.{nearest_file(path)}")


def read_bytes(path: Path) -> bytes:
    """The file's content, unpacked if it is gzipped."""
    check_is_file(path)
    place = Place(str(path))
    try:
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file).read(MAX_FILE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise place.error(f"It cannot be unpacked. Write or fetch it again. ({error})") from None
    except OSError as error:
        raise place.error(f"It cannot be read: {error.strerror}.") from None
    check_size(len(data), place)
    return data


def read_text(path: Path) -> str:
    """The text, however an editor saved it, without a byte-order mark and with `\\n` between its lines."""
    from bs4 import UnicodeDammit

    if not (data := read_bytes(path)):
        return ""
    if data.startswith(_ARCHIVES):
        raise Place(str(path)).error("This is a workbook or an archive, not text. Unpack it, or save it as CSV UTF-8.")
    # This tries the encodings in order. A statistical detector takes a short file with an `é` for Chinese.
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252"])
    text = (decoded.unicode_markup or "").replace("\r\n", "\n").replace("\r", "\n")
    if text and (decoded.contains_replacement_characters or not str(decoded.original_encoding).startswith("utf")):
        place = Place(str(path), data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1)
        # A file that also holds valid UTF-8 letters is damaged, and Windows-1252 would garble each of those.
        if decoded.original_encoding != "cp1252" or not data.decode(errors="ignore").isascii():
            raise place.error("This is not valid UTF-8. Save the file as UTF-8.")
        warnings.warn(f"{place}: not UTF-8, so read as Windows-1252. If it is not, save it as UTF-8.", stacklevel=2)
    if (at := text.find("\0")) >= 0:
        raise Place(str(path), text.count("\n", 0, at) + 1).error("This is not text. Save the file as UTF-8.")
    # Files that were joined with `cat` have a mark at the start of each part.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a")


def check_size(size: int, place: Place) -> None:
    if size > MAX_FILE_BYTES:
        raise place.error(
            f"It is too large: the limit is {MAX_FILE_BYTES // 2**20} MiB, unpacked. "
            "Split it into several files, or move bulky data into a task's `files`."
        )


def check_count(count: int, place: Place) -> None:
    if count > MAX_TASKS:
        raise place.error(
            f"The limit is {MAX_TASKS:,} tasks. For more, pass an `IterableDataset` or a function of an index, or pass "
            "the generator's function without calling it."
        )


def nearest_file(path: Path) -> str:
    try:
        return did_you_mean(path.name, os.listdir(path.parent))
    except OSError:
        return ""


@lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """`Max Calls` is `max_calls`. After a lower-case `config.`, a key keeps its case: worlds may tell `n` from `N`."""
    head, dot, key = (part.strip() for part in written.partition("."))
    if not head.islower() and (key.isupper() or key.istitle()):
        key = key.lower()
    return re.sub(r"[\s-]+", "_", head.lower()) + dot + key


@lru_cache(maxsize=1024)
def split_name(written: str) -> str:
    """`Train` is `train`. As a split of its own, it would silently stay out of training."""
    plain = unicodedata.normalize("NFKC", written).lower().strip(" .")
    return plain if plain in COMMON_SPLITS else written


def listed_splits(document: Any) -> dict[Any, str | None]:
    """The split of each key, if a document is `{"train": [...], "eval": [...]}` or `{"tasks": [...]}`."""
    if not (isinstance(document, dict) and all(isinstance(value, list) for value in document.values())):
        return {}
    if any(field_name(str(key)) in ("id", "prompt", "messages") for key in document):
        return {}
    return {key: None if str(key).lower() in ("tasks", "data") else split_name(str(key)) for key in document}
