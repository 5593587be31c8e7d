"""A task's solution, as commands that a model could have typed.

A warm start learns from them. Were the folder simply put in place, it would learn to look for /solution/solve.sh.
"""

import base64
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from agentenv_trl.backends.harbor.folders import without_canary

_MAX_CHARS = 20_000
"""Linux limits an argument to 128 KiB, and a character may take five bytes once it is quoted."""
_SHELL = re.compile(r"\A#!\s*\S*/(env\s+)?(ba)?sh *\n")
_NEEDS_ITS_FILE = re.compile(r"\A#!|\$\{?0|BASH_SOURCE|/solution")


def solution_commands(folder: Path) -> Iterator[str]:
    """A lone shell script is typed as it is. Any other solution is first written to /solution."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    script = without_canary(_SHELL.sub("", _as_text((folder / "solve.sh").read_bytes()) or "")).rstrip("\n")
    if len(files) == 1 and 0 < len(script) <= _MAX_CHARS and not _NEEDS_ITS_FILE.search(script):
        yield script
        return
    for file in files:
        target = Path("/solution", file.relative_to(folder))
        path, data = shlex.quote(str(target)), file.read_bytes()
        text, decode = _as_text(data), ""
        if text is None:
            text, decode = base64.b64encode(data).decode(), " | base64 -d"
        for start in range(0, len(text) or 1, _MAX_CHARS):
            write = f"printf %s {shlex.quote(text[start : start + _MAX_CHARS])}{decode} >> {path}"
            yield write if start else f"mkdir -p {shlex.quote(str(target.parent))} && {write} && chmod +x {path}"
    yield "/solution/solve.sh"


def _as_text(data: bytes) -> str | None:
    try:
        return None if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return None
