"""Tells which of an image's programs a task's tests call."""

import functools
import posixpath
import re
from pathlib import Path

from agentenv_trl.kit.sandbox import USUAL_PATH
from agentenv_trl.kit.sandbox.lookup import program_at

_START_THE_TESTS = ("bash", "sh", "chmod")


@functools.lru_cache(maxsize=1024)
def programs_called(tests: Path, root: Path, workdir: str, search_path: str) -> tuple[str, ...]:
    """Each path at which the image has such a program, or at which another would shadow it.

    Any word of a script counts as a call, and so does the interpreter of a program that is itself a script.
    """
    folders = dict.fromkeys(posixpath.join(workdir, each) for each in f"{search_path}:{USUAL_PATH}".split(":"))
    scripts = [file.read_bytes() for file in sorted(tests.rglob("*.sh")) if file.is_file()]
    names, paths = list(dict.fromkeys([*_START_THE_TESTS, *_words(b"\n".join(scripts))])), []
    for name in names:
        places = [posixpath.join(folder, name) for folder in folders]
        found = {place: real for place in places if (real := program_at(str(root), place))}
        if found:
            paths += [*places[: min(map(places.index, found))], *found]
        for real in found.values():
            with open(f"{root}{real}", "rb") as file:
                interpreter = _words(file.readline(256)) if file.read(2) == b"#!" else []
            names += [word for word in interpreter if word not in names]
    return tuple(paths)


def _words(text: bytes) -> list[str]:
    # No word begins with a dash, so `${PYTHON:-python3}` has one that names a program.
    return re.findall(r"\w[\w.+-]*", text.decode(errors="replace"))
