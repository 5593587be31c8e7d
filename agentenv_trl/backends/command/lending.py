"""Lends a program that is installed on this machine to a sandbox, whose image may have another libc or none.

Its files are shown read-only below `/.host`, and this machine's own loader starts it. No variable is set, so the
commands that the program runs for the model use the image's libraries and Python.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from agentenv_trl.core.janitor import make_workspace
from agentenv_trl.kit.sandbox.layout import parts_of

_HOST = "/.host"
_SHELLS = ("sh", "bash", "dash")
_PYTHON = re.compile(r"python[\d.]*t?")


@dataclass(frozen=True)
class LentProgram:
    argv: list[str]
    """What takes the place of the program's name."""
    files: dict[str, str] = field(default_factory=dict)
    """A sandbox's `read_only`."""


def lend(program: str) -> LentProgram:
    """`program` is a path on this machine."""
    files: dict[str, str] = {}
    argv = _launcher(Path(program).absolute(), files)
    outermost = [path for path in files if not any(str(parent) in files for parent in Path(path).parents)]
    return LentProgram(argv, {path: files[path] for path in outermost})


def _launcher(path: Path, files: dict[str, str]) -> list[str]:
    real = path.resolve()
    packages = [parent for parent in real.parents if parent.name == "node_modules"]
    _show(packages[-1] if packages else real, files)
    with open(real, "rb") as file:
        first_line = file.readline(4096)
    if first_line.startswith(b"#!"):
        interpreter = _interpreter(real, os.fsdecode(first_line[2:]).split())
        if os.path.basename(interpreter[0]) in _SHELLS:
            return [os.path.basename(interpreter[0]), *interpreter[1:], f"{_HOST}{real}"]
        found = shutil.which(interpreter[0])
        if found is None:
            raise FileNotFoundError(f"{path} needs {interpreter[0]}, which is not installed")
        return [*_launcher(Path(found).absolute(), files), *interpreter[1:], f"{_HOST}{real}"]
    inside = _python(path, files) if _PYTHON.fullmatch(real.name) else f"{_HOST}{real}"
    return [*_loader(real, files), inside]


def _interpreter(script: Path, words: list[str]) -> list[str]:
    """Where a path is too long for a first line, pip and uv write a shell script that names Python in its second."""
    with open(script, "rb") as file:
        if found := re.match(rb"#!/bin/sh\n'''exec' ['\"]?(/.+?)['\"]? \"\$0\"", file.read(4096)):
            return [os.fsdecode(found[1])]
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if word != "-S"]
    return words or ["sh"]


def _python(path: Path, files: dict[str, str]) -> str:
    """Its packages come along. A virtual environment names its base by an absolute path, so we write a new one."""
    real, environment = path.resolve(), path.parents[1]
    is_virtual = (settings := environment / "pyvenv.cfg").exists()
    text = settings.read_text(encoding="utf-8") if is_virtual else ""
    home = re.search(r"^home *= *(.+)$", text, re.MULTILINE)
    is_copy = home is not None and real.is_relative_to(environment.resolve())
    base = Path(home[1]).resolve().parent if home and is_copy else real.parents[1]
    for folder in parts_of(str(base), *[str(environment)] * is_virtual):
        if os.path.basename(folder) in ("lib", "lib64"):
            files[f"{_HOST}{folder}"] = folder
    if not is_virtual:
        return f"{_HOST}{real}"
    (ours := Path(make_workspace())).chmod(0o755)
    (ours / "bin").mkdir()
    (ours / "bin/python").symlink_to(f"{_HOST}{real}")
    for name in ("lib", "lib64"):
        (ours / name).symlink_to(f"{_HOST}{environment}/{name}")
    kept = re.findall(r"^include-system-site-packages.*\n", text, re.MULTILINE)
    (ours / "pyvenv.cfg").write_text("".join([f"home = {_HOST}{base}/bin\n", *kept]), encoding="utf-8")
    files[f"{_HOST}/.venv"] = str(ours)
    return f"{_HOST}/.venv/bin/python"


def _loader(program: Path, files: dict[str, str]) -> list[str]:
    """A static program needs none."""
    listed = subprocess.run(["ldd", str(program)], capture_output=True, text=True, check=False).stdout
    named = [Path(each.rpartition(" => ")[2]) for each in re.findall(r"(/.*) \(0x\w+\)$", listed, re.MULTILINE)]
    libraries = [(each.name, each.resolve()) for each in named]
    loader = next((real for _, real in libraries if real.name.startswith("ld-")), None)
    if loader is None:
        return []
    system = [os.path.realpath(each) for each in parts_of("/", "/usr", "/usr/local")]
    _show(loader, files)
    folders: list[str] = []
    for name, real in libraries:
        # A program such as Python loads more of the system's libraries as it runs. Any other folder may be a project.
        if any(map(real.is_relative_to, system)):
            _show(real.parent, files)
            folders.append(f"{_HOST}{real.parent}")
        else:
            files[f"{_HOST}{real.with_name(name)}"] = str(real)
            folders.insert(0, f"{_HOST}{real.parent}")  # The system may have another library of that name.
    return [f"{_HOST}{loader}", "--library-path", ":".join(dict.fromkeys(folders))]


def _show(path: Path, files: dict[str, str]) -> None:
    files[f"{_HOST}{path}"] = str(path)
