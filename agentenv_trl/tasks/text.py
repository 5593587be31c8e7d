"""Reads a text file, whichever way an editor or a spreadsheet saved it."""

import json
import re
import warnings
from pathlib import Path

from agentenv_trl.tasks.rows import MAX_FILE_BYTES, Place

_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1\x15")


def check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Place(str(path)).error(
            f"It holds {size / 2**20:,.0f} MiB, and the limit is {MAX_FILE_BYTES // 2**20} MiB. "
            "Split it into several files, or move bulky data into a task's `files`."
        )


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark, and with `\\n` between its lines."""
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
