"""A write that fails for want of room says so, whichever library made it."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NO_ROOM = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "your disk quota is used up",
    errno.EFBIG: "it is larger than this disk or `ulimit -f` allows",
}
_PROBE_BYTES = 1 << 20


class NoRoomError(OSError):
    """The disk did not take a file."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Around the code that writes this file or folder. Any other error passes as it is."""
    try:
        yield
    except NoRoomError:
        raise
    except Exception as error:
        folder = next(each for each in (path, *path.absolute().parents) if each.is_dir())
        # safetensors and tokenizers keep only the system's words, and torch loses even those.
        if cause := _cause_in(error) or _cause_in(_probe(folder)):
            raise NoRoomError(f"Could not write {path}: {cause}. Make room, and start again.") from error
        raise


def _cause_in(error: Exception | None) -> str | None:
    return next((cause for number, cause in _NO_ROOM.items() if os.strerror(number) in str(error)), None)


def _probe(folder: Path) -> OSError | None:
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_PROBE_BYTES))
            file.flush()
    except OSError as error:
        return error
    return None


@contextmanager
def drafting(folder: Path, writes: bool = True) -> Iterator[Path]:
    """Gives a folder to write in. Its files reach `folder` only once all are whole, so a failure harms none there.

    Of several ranks that save together, only the one that `writes` moves the files.
    """
    # The Hub's uploads leave out a name that begins with an underscore.
    draft = folder / "_draft" if folder.exists() else folder.with_name(f"{folder.name}.tmp")
    try:
        with writing(folder):
            if writes:
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
            yield draft
            if writes:
                _move(draft, folder)
    finally:
        if writes:
            shutil.rmtree(draft, ignore_errors=True)


def _move(draft: Path, folder: Path) -> None:
    if not folder.exists():
        draft.replace(folder)
        return
    for file in list(draft.iterdir()):
        _move(file, folder / file.name) if file.is_dir() else file.replace(folder / file.name)
