"""An episode's own folder. We restore it to a baseline, copy in the task's files, and collect artifacts from it."""

import fnmatch
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from agentenv_trl.core.errors import SetupError, WorldError
from agentenv_trl.core.folder import delete_tree
from agentenv_trl.core.task import TaskFile

MEBIBYTE = 1 << 20
MAX_COLLECTED_BYTES = 64 * MEBIBYTE

StrPath = str | os.PathLike[str]
Files = Iterable[TaskFile | Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Artifact:
    """A file in a workspace. With `truncated`, `content` is only the start of it."""

    path: str
    size: int
    content: bytes | None = field(default=None, repr=False)
    truncated: bool = False

    @property
    def text(self) -> str:
        if self.content is None:
            raise SetupError(f"{self.path!r} was collected without its content. Pass `content=True`.")
        return self.content.decode(errors="replace")


class Workspace(AbstractContextManager["Workspace"]):
    """The folder `path`, or a temporary one. It is made only when it is used, and `with` removes a temporary one."""

    def __init__(self, path: StrPath | None = None) -> None:
        self._temporary = path is None
        self._path = None if path is None else _real(path)

    @property
    def path(self) -> Path:
        if self._path is None:
            self._path = _real(tempfile.mkdtemp(prefix="agentenv-"))
        self._path.mkdir(mode=0o700 if self._temporary else 0o777, parents=True, exist_ok=True)
        return self._path

    def restore(self, baseline: StrPath | None = None) -> None:
        """Delete everything in the workspace, and copy in the content of the folder `baseline`."""
        root, source = self.path, None if baseline is None else _real(baseline)
        if source is not None:
            if not source.is_dir():
                raise SetupError(f"The baseline {str(baseline)!r} is not a folder. Point `baseline` at one.")
            _check_apart(source, root)
        self._check_disposable(root)
        for child in root.iterdir():
            delete_tree(child)
        if source is not None:
            self._copy_tree(source, PurePosixPath())

    def stage(self, files: Files) -> None:
        """Copy each file, or folder, to its `dest`. A file that fails its checksum is not left behind."""
        for file in [TaskFile.model_validate(file) for file in files]:
            source, dest = _real(file.src), destination(file)
            if source.is_dir():
                if file.checksum:
                    raise SetupError(f"{file.src!r} is a folder, which has no checksum. List its files one by one.")
                _check_apart(source, self.path)
                self._copy_tree(source, dest)
            elif source.exists():
                _copy_file(source, self._place(dest), file.checksum)
            else:
                raise WorldError(f"cannot stage {file.src!r}: there is no such file", "missing_file")

    def collect(
        self,
        pattern: str = "**",
        *,
        content: bool = False,
        max_bytes: int = MEBIBYTE,
        max_total_bytes: int = MAX_COLLECTED_BYTES,
    ) -> list[Artifact]:
        """The files whose path matches the glob `pattern`, by path, each with at most `max_bytes` of content."""
        check_collect(pattern, max_bytes, max_total_bytes)
        artifacts = []
        root = self._path or self.path  # The model may have put a file where the folder was.
        for name, size in _plain_files(root, pattern):
            with suppress(OSError), open(root / name, "rb") as file:
                data = file.read(min(size, max_bytes, max_total_bytes)) if content else None
                max_total_bytes -= len(data or b"")
                artifacts.append(Artifact(name, size, data, data is not None and len(data) < size))
        return artifacts

    def remove(self) -> None:
        if self._path is not None and os.path.lexists(self._path):
            self._check_disposable(self._path)
            delete_tree(self._path)

    @staticmethod
    def checksum(path: StrPath) -> str:
        """A file's checksum, as a task's `files` take it."""
        with open(path, "rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"

    def __exit__(self, *exception: object) -> None:
        if self._temporary:
            self.remove()

    def _check_disposable(self, root: Path) -> None:
        if not self._temporary and any(_real(kept).is_relative_to(root) for kept in (Path.cwd(), Path.home())):
            raise SetupError(f"Refusing to empty {root}: it holds the current or home folder. Use a folder of its own.")

    def _place(self, dest: PurePosixPath, folder: bool = False) -> Path:
        """Make room for `dest`. A link on the way may lead only to somewhere else in the workspace."""
        root = self.path
        parent = _real(root / (dest if folder else dest.parent))
        if not parent.is_relative_to(root):
            raise SetupError(f"The dest {str(dest)!r} leads out of the workspace through a link. Choose another.")
        try:
            parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise SetupError(f"The dest {str(dest)!r} needs a folder where a file is. Choose another.") from None
        target = parent if folder else parent / dest.name
        if not folder and target.is_dir() and not target.is_symlink():
            raise SetupError(f"The dest {str(dest)!r} is a folder. Give the file's whole path in the workspace.")
        return target

    def _copy_tree(self, source: Path, dest: PurePosixPath) -> None:
        top = self._place(dest, folder=True)
        for name, _ in _walk(source, strict=True):
            path, inside = source / name, dest / name
            if path.is_symlink():
                _copy_link(path, source, self._place(inside), top)
            elif path.is_dir():
                self._place(inside, folder=True)
            else:
                _copy_file(path, self._place(inside), None)


def destination(file: TaskFile) -> PurePosixPath:
    """Where `file` goes, relative to the workspace. A `dest` that is empty or ends in `/` keeps the source's name."""
    keeps_name = not PurePosixPath(file.dest).parts or file.dest.endswith("/")
    dest = PurePosixPath(file.dest, PurePosixPath(file.src).name if keeps_name else "")
    if _leads_out(str(dest)):
        raise SetupError(f"The dest {str(dest)!r} leads out of the workspace. Give a relative path without '..'.")
    return dest


def check_collect(pattern: str, *limits: int) -> None:
    if not pattern or _leads_out(pattern):
        raise SetupError(f"{pattern!r} is not a pattern inside the workspace. Give one such as 'out/*.csv' or '**'.")
    if min(limits) < 0:
        raise SetupError(f"A limit on content cannot be negative; got {min(limits)}.")


def matches(path: str, pattern: str) -> bool:
    """Glob rules: `*` stays within one name, and `**` spans any number of folders."""
    names = PurePosixPath(path).parts
    reached = {0}
    for part in PurePosixPath(pattern).parts:
        if part == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatch.fnmatchcase(names[at], part)}
    return len(names) in reached


def _leads_out(relative: str) -> bool:
    path = PureWindowsPath(relative)  # This class understands both kinds of separator.
    return bool(path.anchor) or ".." in path.parts or "\0" in relative


def _real(path: StrPath) -> Path:
    try:
        return Path(os.path.realpath(path))  # Unlike `resolve`, this does not raise on a loop of links.
    except RecursionError:  # The system follows no chain of links this long, so it leads nowhere.
        return Path(os.path.abspath(path))


def _check_apart(source: Path, root: Path) -> None:
    if source.is_relative_to(root) or root.is_relative_to(source):
        raise SetupError(f"{source} and the workspace {root} lie one inside the other. Keep them apart.")


def _walk(root: Path, strict: bool) -> Iterator[tuple[str, os.stat_result]]:
    """The relative path and status of all under `root`, each folder before its content, without following links."""
    skip_unreadable = nullcontext() if strict else suppress(OSError)
    folders = [""]
    while folders:
        folder, names = folders.pop(), []
        with skip_unreadable:
            names = os.listdir(os.path.join(root, folder))
        for name in names:
            with skip_unreadable:
                status = os.lstat(os.path.join(root, folder + name))
                yield folder + name, status
                if stat.S_ISDIR(status.st_mode):
                    folders.append(f"{folder}{name}/")


def _plain_files(root: Path, pattern: str) -> Iterator[tuple[str, int]]:
    """The path and size of each matching file. A model may also leave pipes, or links that lead out: we skip those."""
    found = {name: status for name, status in _walk(root, strict=False) if not stat.S_ISDIR(status.st_mode)}
    # We know a link's target by its inode, since resolving a deep path takes time that grows with the depth squared.
    inside = {(status.st_dev, status.st_ino) for status in found.values() if stat.S_ISREG(status.st_mode)}
    for name in sorted(name for name in found if matches(name, pattern)):
        with suppress(OSError):
            target = os.stat(os.path.join(root, name))
            if (target.st_dev, target.st_ino) in inside:
                yield name, target.st_size


def _copy_link(link: Path, source: Path, target: Path, top: Path) -> None:
    aim = _real(link)
    if not aim.is_relative_to(source):
        raise SetupError(f"The link {link} leads out of {source}. Put the file itself there, or list it in `files`.")
    target.unlink(missing_ok=True)
    # The new link is relative. An absolute one would lead back to the original, which all episodes share.
    target.symlink_to(os.path.relpath(top / aim.relative_to(source), target.parent))


def _copy_file(source: Path, target: Path, checksum: str | None) -> None:
    mode = source.stat().st_mode
    if not stat.S_ISREG(mode):
        raise SetupError(f"Cannot stage {source}: it is neither a plain file nor a folder.")
    # Renaming into place replaces a link instead of writing through it, and never shows half a file.
    descriptor, partial = tempfile.mkstemp(dir=target.parent, prefix=".staging-")
    os.close(descriptor)
    try:
        shutil.copyfile(source, partial)
        if checksum and (found := Workspace.checksum(partial)) != checksum.lower():
            raise WorldError(
                f"{target.name!r}, copied from {source}, has {found}, but the task expects {checksum}",
                "checksum_mismatch",
            )
        os.chmod(partial, (mode & 0o777) | 0o600)
        os.replace(partial, target)
    finally:
        Path(partial).unlink(missing_ok=True)
