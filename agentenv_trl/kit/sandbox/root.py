"""An image as the root of a sandbox's children. This runs in the sandbox's first process, which stays outside it.

We mount the overlay ourselves, so any version of bubblewrap will do, and the image needs no Python.
"""

import contextlib
import ctypes
import os
import stat
import struct
import sys
from collections.abc import Container, Iterable

from agentenv_trl.kit.sandbox.lookup import program_at, replaced, way_to

TYPE_CHECKING = False  # Importing `typing` would add to the start of every sandbox.
if TYPE_CHECKING:
    from typing import Any

BASE = "/run/sandbox"
IMAGE, LAYERS, ROOT, SHOWN = (f"{BASE}/{name}" for name in ("image", "layers", "root", "shown"))
"""The image's files, the changes to them, where both appear as one, and the host's folders that go in there."""

UPPER = f"{LAYERS}/upper"

_OPAQUE = "user.overlay.opaque"
"""The overlay's mark for a folder that was removed and made again, and so hides the image's."""
_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND_TREE, _MS_NO_PROGRAMS = 0x5000, 0xE
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_CAPBSET_DROP = 4, 22, 24
_ROOTS_POWERS = {0, 1, 3, 4, 5, 6, 7}
"""CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID and SETUID. Without SYS_CHROOT, nobody leaves the image."""
_PRIVATE_MARK = 35
"""WAKE_ALARM does nothing here. But a process can neither see nor trace one that has a capability which it lacks."""
_CALLS_THAT_CHANGE_USERS = {
    # The architecture's number for seccomp, then chown, setuid, setgid, setgroups and their variants.
    "x86_64": (0xC000003E, (92, 93, 94, 260, 105, 106, 113, 114, 116, 117, 119)),
    "aarch64": (0xC00000B7, (54, 55, 143, 144, 145, 146, 147, 149, 159)),
}


class ImageRoot:
    def __init__(self, shown: list[str], uid: int, gid: int, size: int) -> None:
        """The children's root is `uid` to us. `size` bounds the changes, if they must be kept in memory."""
        try:
            _mount_overlay(uid, gid)
        except OSError:  # The temporary folder is itself an overlay, as in a container, or lies on NFS.
            _mount("tmpfs", LAYERS, "tmpfs", options=f"size={size}")
            _mount_overlay(uid, gid)
        self._owner, self._shown = (uid, gid), shown
        self._pinned: set[str] = set()
        _mount("proc", self._mount_point("/proc"), "proc", _MS_NO_PROGRAMS, "hidepid=ptraceable")
        _mount("/dev", self._mount_point("/dev"), flags=_MS_BIND_TREE)
        self._show(ROOT)
        with contextlib.suppress(OSError):  # Root may listen on port 80.
            _write(f"{ROOT}/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
        self._users = _new_user_namespace(uid, gid)

    def pin(self, paths: Iterable[str]) -> None:
        """Make each path a folder that cannot be moved or removed. Either would undo a private mount on it."""
        for path in paths:
            for step in (each for each in _steps(path) if each not in self._pinned):
                folder = os.open(self._mount_point(step), os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY)
                _mount(f"/proc/self/fd/{folder}", f"/proc/self/fd/{folder}", flags=_MS_BIND_TREE)
                if not os.path.samestat(os.fstat(folder), os.lstat(ROOT + step)):
                    raise OSError(f"{step} was moved")
                os.close(folder)
                self._pinned.add(step)

    def enter(self, private: dict[str, str], snapshot: "dict[str, Any] | None" = None) -> None:
        """Make this child root inside the image. `private` gives the folder that it alone sees at each path."""
        root = ROOT
        if private:
            _call("unshare", _CLONE_NEWNS)
            root = ROOT if snapshot is None else self._mount_snapshot(**snapshot)
            for path, folder in private.items():
                _mount(folder, root + path, flags=_MS_BIND_TREE)
        _call("setns", self._users, _CLONE_NEWUSER)
        os.setgid(0)
        os.setuid(0)
        os.chroot(root)
        os.chdir("/")
        for capability in set(range(64)) - _ROOTS_POWERS - ({_PRIVATE_MARK} if private else set()):
            try:
                _prctl(_PR_CAPBSET_DROP, capability)
            except OSError:
                if capability <= _PRIVATE_MARK:  # An older kernel does not know the last ones.
                    raise
        _pretend_to_change_users()

    def _mount_snapshot(self, home: str, programs: list[str], workdir: str) -> str:
        """A second root, made in `home`, in which no other process can change where `programs` lead.

        Each top folder on the way to one of them is a copy. The others are shared, as is a `workdir` off those ways.
        """
        layer, root = f"{home}/layer", f"{home}/root"
        originals = filter(None, (program_at(IMAGE, path) for path in programs))
        ways = {step for path in {*programs, *originals} for step in way_to(ROOT, path)}
        others = [path for path in [*(f"/{name}" for name in os.listdir(ROOT)), workdir] if path not in ways]
        shared = {path: folder for path in others if (folder := _open_folder(path)) is not None}
        os.makedirs(root)
        _link_layer(layer, but_for=shared)
        _mount_overlay(*self._owner, home, f"{layer}:{IMAGE}", root)
        if undone := replaced(programs, root, IMAGE, layer):
            print(f"[Put back as in the image: {', '.join(undone)}]", flush=True)
        for path in undone:
            self._put_back(path, root)
        for path, folder in shared.items():
            _mount(f"/proc/self/fd/{folder}", self._mount_point(path, root=root), flags=_MS_BIND_TREE)
        self._show(root, within=ways)
        return root

    def _put_back(self, path: str, root: str) -> None:
        import shutil

        def cleared(path: str) -> str:
            folder, name = os.path.split(path)
            place = os.path.join(self._mount_point(way_to(root, folder)[-1], root=root), name)
            if os.path.lexists(place):
                shutil.rmtree(place) if stat.S_ISDIR(os.lstat(place).st_mode) else os.unlink(place)
            return place

        place = cleared(path)
        if (original := program_at(IMAGE, path)) is not None:
            # With its old date, `make` sees that it is out of date.
            os.chown(copy := shutil.copy2(IMAGE + original, cleared(original)), *self._owner)
            if place != copy:
                os.symlink(original, place)

    def _show(self, root: str, within: set[str] | None = None) -> None:
        for path in (each for each in self._shown if within is None or _steps(each)[0] in within):
            _mount(SHOWN + path, self._mount_point(path, os.path.isdir(SHOWN + path), root), flags=_MS_BIND_TREE)

    def _mount_point(self, path: str, is_folder: bool = True, root: str = ROOT) -> str:
        """Whatever is in the way is replaced, since a link could lead out of the image."""
        for step in _steps(path):
            place, needs_folder = root + step, is_folder or step != path
            if os.path.islink(place) or os.path.isdir(place) != needs_folder or not os.path.exists(place):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(place)
                os.mkdir(place) if needs_folder else os.mknod(place)
                os.lchown(place, *self._owner)
        return root + path


def hide_from_children() -> None:
    """Other processes of the same user can trace a dumpable process, and open its descriptors."""
    if _libc is not None:
        _prctl(_PR_SET_DUMPABLE, 0)


def _steps(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[:end]) for end in range(2, len(names) + 1)]


def _open_folder(path: str) -> int | None:
    """The folder in the children's root, unless it is none or lies behind a link, which could lead out of the image."""
    folder = os.open(ROOT, os.O_PATH)
    for name in path.split("/")[1:]:
        parent = folder
        try:
            folder = os.open(name, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=parent)
        except OSError:
            return None
        finally:
            os.close(parent)
    return folder


def _link_layer(copy: str, but_for: Container[str]) -> None:
    """Copy the changes to the image as hard links, so that their size does not matter."""
    pending, dates = [""], {}
    while pending:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # A server has just removed it.
            facts = os.lstat(source := UPPER + (path := pending.pop()))
            if not stat.S_ISDIR(facts.st_mode):
                os.link(source, copy + path, follow_symlinks=False)
                continue
            os.mkdir(copy + path)
            if _OPAQUE in os.listxattr(source):
                os.setxattr(copy + path, _OPAQUE, os.getxattr(source, _OPAQUE))
            os.chown(copy + path, facts.st_uid, facts.st_gid)
            os.chmod(copy + path, stat.S_IMODE(facts.st_mode))
            dates[copy + path] = facts.st_atime_ns, facts.st_mtime_ns
            pending += [] if path in but_for else [f"{path}/{name}" for name in os.listdir(source)]
    for folder, times in dates.items():
        os.utime(folder, ns=times)


def _mount_overlay(uid: int, gid: int, home: str = LAYERS, lower: str = IMAGE, root: str = ROOT) -> None:
    upper, work = f"{home}/upper", f"{home}/work-{os.urandom(4).hex()}"  # A volatile one serves only once.
    os.makedirs(upper, exist_ok=True)
    os.mkdir(work)
    os.chown(upper, uid, gid)
    # Without `volatile`, the end of every sandbox would wait until the whole disk is synced.
    _mount("overlay", root, "overlay", options=f"lowerdir={lower},upperdir={upper},workdir={work},userxattr,volatile")


def _new_user_namespace(uid: int, gid: int) -> int:
    """It has one user, so the children's powers reach no file but their own. A descriptor keeps it alive."""
    (is_made, say_made), (is_done, say_done) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        try:
            _call("unshare", _CLONE_NEWUSER)
            os.write(say_made, b".")
            os.read(is_done, 1)
        finally:
            os._exit(0)
    os.close(say_made)
    try:
        if not os.read(is_made, 1):
            raise OSError("the system allows no further user namespace")
        _write(f"/proc/{pid}/uid_map", f"0 {uid} 1")
        _write(f"/proc/{pid}/gid_map", f"0 {gid} 1")
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        os.write(say_done, b".")
        os.waitpid(pid, 0)
        for end in (is_made, is_done, say_done):
            os.close(end)


def _pretend_to_change_users() -> None:
    """`dpkg`, `tar` and most servers stop if they cannot. So those calls succeed here, and do nothing."""
    architecture, calls = _CALLS_THAT_CHANGE_USERS.get(os.uname().machine, (0, ()))
    load, jump_if_equal, answer, allow, succeed = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    steps = [(load, 0, 0, 4), (jump_if_equal, 0, len(calls) + 1, architecture), (load, 0, 0, 0)]
    steps += [(jump_if_equal, len(calls) - at, 0, number) for at, number in enumerate(calls)]
    steps += [(answer, 0, 0, allow), (answer, 0, 0, succeed)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    _prctl(_PR_SET_SECCOMP, 2, ctypes.addressof(program))


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    try:
        _call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode())
    except OSError as error:
        raise OSError(f"cannot mount {source} on {target}: {error.strerror}") from None


def _prctl(option: int, first: int, second: int = 0) -> None:
    _call("prctl", option, *map(ctypes.c_ulong, (first, second, 0, 0)))


def _call(name: str, *arguments: object) -> None:
    if getattr(_libc, name)(*arguments) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
