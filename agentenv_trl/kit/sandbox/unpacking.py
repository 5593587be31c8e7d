"""Turns an image's archive into a folder that a sandbox can use as its root."""

import contextlib
import hashlib
import os
import posixpath
import shutil
import stat
import tarfile
from pathlib import Path
from typing import IO

from agentenv_trl.kit.sandbox.layout import HOSTS, NOBODY, is_root

_SYSTEM_FOLDERS = ("usr/", "bin/", "sbin/", "lib/", "lib64/", "opt/")
"""Images share the files in these as hard links. A task's own files stay apart, since `gzip` and others mind links."""
_OUR_FILES = {
    "etc/hosts": HOSTS,
    "etc/apt/apt.conf.d/99agentenv": 'APT::Sandbox::User "root";\n',  # apt checks that it became another user.
}


def unpack(archive: IO[bytes], root: Path, shared: Path) -> None:
    """Everything gets one owner, who is root inside. Devices are left out, and no entry is written through a link."""
    root.mkdir()
    folders: dict[str, tarfile.TarInfo | None] = {"": None}
    files = set()

    def make_folder(name: str) -> None:
        if name not in folders:
            make_folder(posixpath.dirname(name))
            (root / name).mkdir()
            folders[name] = None

    with tarfile.open(fileobj=archive, mode="r|", bufsize=1 << 16) as entries:
        for entry in entries:
            name = _relative(entry.name)
            make_folder(name if entry.isdir() else posixpath.dirname(name))
            path = root / name
            if entry.isdir():
                folders[name] = entry
            elif entry.issym():
                path.symlink_to(entry.linkname)
                _set_facts(path, None, entry.mtime)
            elif entry.islnk() and _relative(entry.linkname) in files:
                os.link(root / _relative(entry.linkname), path)
            elif entry.isfile() and (content := entries.extractfile(entry)):
                with open(path, "x+b") as file:
                    shutil.copyfileobj(content, file)
                    file.seek(0)
                    digest = hashlib.file_digest(file, "sha256")
                _set_facts(path, entry.mode & ~(stat.S_ISUID | stat.S_ISGID), entry.mtime)
                files.add(name)
                if name.startswith(_SYSTEM_FOLDERS):
                    digest.update(ascii((name, entry.mode, entry.mtime)).encode())
                    _share(path, shared / digest.hexdigest())
    for name in ("etc", "tmp", "root"):
        if not os.path.lexists(root / name):
            make_folder(name)
    for name, text in _OUR_FILES.items():
        if posixpath.dirname(name) in folders:
            (root / name).unlink(missing_ok=True)
            (root / name).write_text(text)
            _set_facts(root / name, 0o644, 0)
    for name, facts in reversed(folders.items()):
        usual = 0o1777 if name == "tmp" else 0o755
        _set_facts(root / name, facts.mode if facts and name else usual, facts.mtime if facts else 0)


def _relative(name: str) -> str:
    return posixpath.normpath(f"/{name}").lstrip("/")


def _set_facts(path: Path, mode: int | None, modified: float) -> None:
    if is_root():
        os.lchown(path, NOBODY, NOBODY)
    if mode is not None:
        path.chmod(mode)
    os.utime(path, (modified, modified), follow_symlinks=False)


def _share(path: Path, first_copy: Path) -> None:
    with contextlib.suppress(OSError):  # The file system has no hard links, or this file has too many.
        try:
            os.link(path, first_copy)
        except FileExistsError:
            os.link(first_copy, spare := path.with_name(first_copy.name))
            os.replace(spare, path)
