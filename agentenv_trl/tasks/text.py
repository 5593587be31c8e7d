"""Bytes to text, however an editor or a spreadsheet saved them."""

import codecs
import re
import warnings
from pathlib import Path

from agentenv_trl.tasks.rows import MAX_FILE_BYTES, Place

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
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
    declared = _declared_encoding(data)
    try:
        return data.decode(declared or "utf-8")
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(declared or "utf-8", errors="ignore")
        place = Place(source, before.count("\n") + 1)
    # Beside valid UTF-8, a stray byte is damage, and Windows-1252 would garble all the rest.
    if declared or not data.decode(errors="ignore").isascii() or re.search(rb"[\x00\x81\x8d\x8f\x90\x9d]", data):
        raise place.error(f"This is not valid {(declared or 'utf-8').upper()}. Save the file as UTF-8.")
    warnings.warn(f"{place}: not UTF-8, so read as Windows-1252. If it is not, save it as UTF-8.", stacklevel=2)
    return data.decode("cp1252")


def _declared_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Every format here starts with an ASCII character, which gives UTF-16 away even without its mark.
    if data[:2].count(0) == 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return None
