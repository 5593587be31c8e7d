"""The first process in a sandbox. It runs each request in a child, and holds the children to the limits.

It is sent to a bare Python with `root.py` and `lookup.py`, and imports no other module of ours. Requests and answers
are lines of JSON on its standard input and output. When its input closes, however the trainer ended, it ends and takes
all children along.
"""

import contextlib
import json
import os
import resource
import select
import signal
import stat
import sys
import time
from collections.abc import Callable
from functools import partial

from agentenv_trl.kit.sandbox.lookup import replaced
from agentenv_trl.kit.sandbox.root import IMAGE, LAYERS, ROOT, UPPER, ImageRoot, hide_from_children

TYPE_CHECKING = False  # Importing `typing` would add to the start of every sandbox.
if TYPE_CHECKING:
    from typing import Any, TextIO

# The system has no event for a folder's size, or for the sum of some processes' memory. A running call is watched.
WATCH_SECONDS = 0.05
PATIENCE = 5
"""Waiting for a free core does not count as a call's time, until it has taken this many times its limit."""
_REST_PER_WALK = 30
"""After measuring the disk, we wait this many times as long as that took."""
_ENTRY_BYTES = 4096
_PIPE_BYTES = 1 << 17  # more than a pipe holds
_OPEN_FILES = 1024
_NOT_FOUND, _CANNOT_RUN = 127, 126


class LimitError(Exception):
    pass


class ClippedOutput:
    """Keeps the start and the end of what a call prints."""

    def __init__(self, limit: int) -> None:
        self._half, self._head, self._tail, self._length = limit // 2, b"", b"", 0

    def add(self, data: bytes) -> None:
        room = self._half - len(self._head)
        self._head, self._tail = self._head + data[:room], (self._tail + data[room:])[-self._half :]
        self._length += len(data)

    def __str__(self) -> str:
        missing = self._length - len(self._head) - len(self._tail)
        gap = f"\n[{missing} bytes are left out]\n" if missing else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace")


class InitProcess:
    def __init__(
        self,
        folders: list[str],
        scratch: str,
        owner: tuple[int, int] | None,
        limits: dict[str, int],
        image: dict[str, list[str]] | None,
    ) -> None:
        """The children write to `folders`, as the user and group `owner`: the system does not limit root."""
        self._folders, self._scratch, self._owner, self._limits = folders, scratch, owner, limits
        self._is_isolated = os.getpid() == 1
        self._root = None if image is None else ImageRoot(image["shown"], *owner or (0, 0), size=2 * limits["disk"])
        hide_from_children()
        self._pipes: set[int] = set()
        """The output pipes to which a process may still write."""
        self._python_pipe = self._output_pipe()
        self._groups: set[int] = set()
        self._statuses: dict[int, int] = {}
        self._interpreter: tuple[int, TextIO, int] | None = None
        """Its process id, the file that takes its code, and the descriptor on which it says how the code ended."""
        self._child_ended, waking = os.pipe()
        os.set_blocking(waking, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(waking, warn_on_full_buffer=False)
        self._disk_allowed = self._disk_used() + limits["disk"]
        self._is_full = False
        self._seconds = 0.0
        """What the latest call has been charged."""

    def serve(self) -> None:
        answerers: dict[str, Callable[..., object]] = {"call": self._call, "listen": self._listen, "end": self._end_all}
        answerers["replaced"] = lambda paths, timeout: replaced(paths, ROOT, IMAGE, UPPER)
        try:
            for line in filter(bytes.strip, sys.stdin.buffer):
                request = json.loads(line)
                print(json.dumps(answerers[request.pop("kind")](**request) or {}), flush=True)
        finally:
            self._signal_all(signal.SIGKILL)

    def _listen(self, reply_to: str) -> None:
        """Hand the trainer a socket that listens on the sandbox's own localhost."""
        import socket

        with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as trainer:
            trainer.connect(os.path.join(self._scratch, reply_to))
            socket.send_fds(trainer, [b"."], [server.fileno()])

    def _call(self, timeout: float, **call: "Any") -> dict[str, object]:
        output, status, problem = ClippedOutput(self._limits["max_output"]), None, ""
        used, self._seconds = self._disk_used(), 0.0
        self._reap()
        # A sandbox that is over its limit takes no more data, but a call can still delete some.
        was_full, self._is_full = self._is_full, used >= self._disk_allowed
        interpreter = self._interpreter
        if was_full != self._is_full:
            self._end_all()
        elif interpreter is not None and interpreter[0] in self._statuses:
            self._forget_interpreter()
        has_lost_variables = self._interpreter is not interpreter
        # A command has its own pipe, or it would get what earlier ones still print in the background.
        printed, printing = self._python_pipe if "code" in call else self._output_pipe()
        try:
            if "code" in call:
                pid, ended = self._start_python(printing, **call)
            else:
                pid, ended = (self._start_copy if "archive" in call else self._start)(printing, **call), None
            self._signal_all(signal.SIGCONT)
            status = self._watch(pid, ended, printed, output, timeout, max(used, self._disk_allowed))
            self._signal_all(signal.SIGSTOP)  # Nothing runs between calls, when nobody watches.
            if ended is not None and status == _NOT_FOUND:
                self._forget_interpreter()
        except LimitError as error:
            problem = str(error)
            self._end_all() if problem in ("memory", "disk") else self._end_call(pid)
        if problem != "disk" and self._disk_used() > max(used, self._disk_allowed):
            status, problem = None, "disk"
            self._end_all()
        output.add(_read(printed))
        if "code" not in call:
            os.close(printing)
        answer = {"text": str(output), "status": status, "problem": problem, "seconds": self._seconds}
        return answer | {"restarted": has_lost_variables}

    def _watch(
        self, pid: int, ended: int | None, printed: int, output: ClippedOutput, timeout: float, disk: float
    ) -> int:
        started = last = next_walk = time.monotonic()
        queued, delays = 0.0, self._measure()[1]
        while True:
            watched = {0, *self._pipes, self._child_ended, *([] if ended is None else [ended])}
            ready = select.select(watched, [], [], WATCH_SECONDS)[0]
            output.add(_read(printed))
            if is_measured := (now := time.monotonic()) - last >= WATCH_SECONDS:
                memory, later = self._measure()
                queued += max((delay - delays.get(each, 0) for each, delay in later.items()), default=0)
                last, delays = now, later
            self._seconds = max(now - started - queued, (now - started) / PATIENCE)
            if 0 in ready:  # During a call, the trainer either interrupts it with an empty line, or has ended.
                raise LimitError("interrupted") if os.read(0, 1) else SystemExit
            for earlier in self._pipes.intersection(ready) - {printed}:  # A server would block on a full pipe.
                if not _read(earlier):
                    self._pipes.remove(earlier)
                    os.close(earlier)
            if self._child_ended in ready:
                os.read(self._child_ended, 4096)
                self._reap()
            if ended is not None and (status := _read(ended)):
                return status[0]
            if ended is not None and (ended in ready or pid in self._statuses):
                raise LimitError("interpreter")
            if pid in self._statuses:
                return self._statuses.pop(pid)
            if is_measured:
                if self._seconds > timeout:
                    raise LimitError("timeout")
                if memory > self._limits["memory"]:
                    raise LimitError("memory")
                if now >= next_walk:
                    before = time.process_time()
                    if self._disk_used() > disk:
                        raise LimitError("disk")
                    next_walk = now + _REST_PER_WALK * (time.process_time() - before)

    def _output_pipe(self) -> tuple[int, int]:
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._pipes.add(reading)
        if self._owner is not None:  # Otherwise the children could not open `/dev/stdout`.
            os.fchown(writing, *self._owner)
        return reading, writing

    def _start(
        self,
        printing: int,
        env: dict[str, str],
        cwd: str,
        argv: list[str],
        input: str | None = None,
        private: dict[str, str] | None = None,
        snapshot: "dict[str, Any] | None" = None,
    ) -> int:
        """`private` names folders that only this child sees, by path."""
        private = {path: os.path.join(self._scratch, name) for path, name in (private or {}).items()}
        if self._root is not None:
            self._root.pin(private)
            for folder in private.values():
                _write_anew(folder)
            self._disk_used(list(private.values()))  # This gives them to the child.
        if snapshot is not None:
            snapshot["home"] = f"{LAYERS}/{os.urandom(4).hex()}"
            self._folders.append(f"{snapshot['home']}/upper")

        def run() -> None:
            self._redirect(printing, input)
            self._confine(private, cwd, snapshot)
            os._exit(_execute(argv, env))

        return self._fork(run)

    def _start_copy(self, printing: int, archive: str, packing: str | None, cwd: str, env: object) -> int:
        """Unpack `archive` into the image, or pack a path into it. The child follows links as the model would."""

        def run() -> None:
            import tarfile

            self._redirect(printing, None)
            with open(os.path.join(self._scratch, archive), "r+b") as file:
                # Once inside, any import or look-up of a user's name would load a file of the model's.
                sys.meta_path.clear()
                vars(tarfile).update(pwd=None, grp=None)
                self._confine({}, cwd)
                if packing is not None and not os.path.exists(packing):
                    os._exit(_NOT_FOUND)
                with tarfile.TarFile(fileobj=file, mode="r" if packing is None else "w") as entries:
                    if packing is None:
                        entries.extraction_filter = lambda entry, _: entry
                        entries.extractall("/", numeric_owner=True)
                    else:
                        entries.add(os.path.realpath(packing), os.path.basename(packing))
            os._exit(0)

        return self._fork(run)

    def _start_python(
        self, printing: int, code: str, argv: list[str], env: dict[str, str], cwd: str
    ) -> tuple[int, int]:
        def run(code_from: int, status_to: int) -> None:
            self._redirect(printing, None)
            self._confine({}, cwd)
            # Python turns this limit into a MemoryError. Other runtimes reserve far more than they ever use.
            _limit(resource.RLIMIT_DATA, self._limits["memory"])
            os.set_inheritable(code_from, True)
            os.set_inheritable(status_to, True)
            _execute([*argv, str(code_from), str(status_to)], env)
            os.write(status_to, bytes([_NOT_FOUND]))

        if self._interpreter is None:
            (their_code, our_code), (our_status, their_status) = os.pipe(), os.pipe()
            pid = self._fork(partial(run, their_code, their_status))
            os.close(their_code)
            os.close(their_status)
            os.set_blocking(our_status, False)
            self._interpreter = pid, open(our_code, "w"), our_status  # noqa: SIM115
        pid, file, status = self._interpreter
        self._signal_all(signal.SIGCONT)  # It must read while we write.
        with contextlib.suppress(BrokenPipeError):
            print(ascii(code), file=file, flush=True)
        return pid, status

    def _fork(self, run: Callable[[], object]) -> int:
        if pid := os.fork():
            with contextlib.suppress(OSError):  # The child does the same, and either may come first.
                os.setpgid(pid, pid)
            self._groups.add(pid)
            self._statuses.pop(pid, None)
            return pid
        try:
            signal.set_wakeup_fd(-1)
            # Python ignores the last two, and a program would inherit that.
            for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.setpgid(0, 0)
            run()
        except BaseException as error:
            print(f"The call cannot run: {error}", file=sys.stderr, flush=True)
        os._exit(_CANNOT_RUN)

    def _redirect(self, printing: int, input: str | None) -> None:
        os.dup2(printing, 1)
        os.dup2(printing, 2)
        if input is None:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            return
        import tempfile

        with tempfile.TemporaryFile(dir=self._scratch) as file:
            file.write(input.encode(errors="replace"))
            file.seek(0)
            os.fchmod(file.fileno(), 0o444)  # for `/dev/stdin`
            os.dup2(file.fileno(), 0)

    def _confine(self, private: dict[str, str], cwd: str, snapshot: "dict[str, Any] | None" = None) -> None:
        os.nice(10)
        if self._owner is not None:
            with contextlib.suppress(PermissionError):
                os.setgroups([])
        if self._root is not None:
            self._root.enter(private, snapshot)
        elif self._owner is not None:
            os.setgid(self._owner[1])
            os.setuid(self._owner[0])
        os.makedirs(cwd, exist_ok=True)
        os.chdir(cwd)
        _limit(resource.RLIMIT_CORE, 0)
        _limit(resource.RLIMIT_NOFILE, _OPEN_FILES)
        _limit(resource.RLIMIT_FSIZE, 0 if self._is_full else self._limits["disk"])
        if self._is_isolated:  # Outside a sandbox, the system would count all of the user's processes.
            _limit(resource.RLIMIT_NPROC, self._limits["processes"] + (self._owner is None and self._root is None))

    def _signal_all(self, number: int) -> None:
        # The id -1 means every process that can be reached, and so it is used only where those are the sandbox's.
        for target in [1] if self._is_isolated else list(self._groups):
            try:
                os.kill(-target, number)
            except (ProcessLookupError, PermissionError):
                self._groups.discard(target)  # Another program may get this id.

    def _end_call(self, pid: int) -> None:
        """End a process and its descendants. A server whose shell has exited is no longer among those."""
        self._signal_all(signal.SIGSTOP)
        family, children = [pid], _children() if self._is_isolated else {}
        for member in family:  # Parents come first, so each is our own child by its turn.
            family += children.pop(member, [])
            with contextlib.suppress(OSError):
                os.kill(member if self._is_isolated else -member, signal.SIGKILL)
                os.waitpid(member, 0)
        if self._interpreter is not None and self._interpreter[0] == pid:
            self._forget_interpreter()

    def _end_all(self) -> None:
        self._signal_all(signal.SIGKILL)
        self._reap(0)
        self._groups.clear()
        self._statuses.clear()
        self._forget_interpreter()

    def _forget_interpreter(self) -> None:
        if self._interpreter is not None:
            with contextlib.suppress(BrokenPipeError):
                self._interpreter[1].close()
            os.close(self._interpreter[2])
        self._interpreter = None

    def _reap(self, options: int = os.WNOHANG) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, options))[0]:
                code = os.waitstatus_to_exitcode(ended[1])
                self._statuses[ended[0]] = code if code >= 0 else 128 - code

    def _measure(self) -> tuple[int, dict[int, float]]:
        """The memory that the children use, and the seconds for which each has waited for a core."""
        memory, delays = 0, {}
        pids = (
            {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1} if self._is_isolated else self._groups
        )
        for pid in pids:
            with contextlib.suppress(OSError):
                with open(f"/proc/{pid}/statm") as file:
                    memory += int(file.read().split()[1]) * resource.getpagesize()
                with open(f"/proc/{pid}/schedstat") as file:
                    delays[pid] = int(file.read().split()[1]) / 1e9
        return memory, delays

    def _disk_used(self, folders: list[str] | None = None) -> float:
        """This also gives the children the files that the world has added."""
        used, pending = 0.0, list(self._folders if folders is None else folders)
        while pending:
            try:
                facts = os.lstat(path := pending.pop())
                used += max(facts.st_blocks * 512, _ENTRY_BYTES)
                if self._owner is not None and self._owner[0] != facts.st_uid:
                    os.lchown(path, *self._owner)
                if stat.S_ISDIR(facts.st_mode):
                    # A closed folder would hide its size. With an image, we have the right to look into any.
                    if self._root is None and facts.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                        os.chmod(path, facts.st_mode | stat.S_IRWXU)
                    pending += [os.path.join(path, name) for name in os.listdir(path)]
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:  # What lies too deep to be measured counts as too much.
                used += self._limits["disk"]
        return used


def _write_anew(folder: str) -> None:
    """Replace the trainer's files with copies, since Linux will not run a file that is open for writing.

    A process that another of the trainer's threads has just forked may still hold one open. We have no other threads.
    """
    import shutil

    os.rename(folder, given := f"{folder}.given")
    shutil.copytree(given, folder, symlinks=True)


def _children() -> dict[int, list[int]]:
    """The ids of all processes, by their parent's."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    return children


def _read(pipe: int) -> bytes:
    try:
        return os.read(pipe, _PIPE_BYTES)
    except BlockingIOError:
        return b""


def _limit(kind: int, limit: int) -> None:
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(kind, (limit, limit))


def _execute(argv: list[str], env: dict[str, str]) -> int:
    """This returns only if the program cannot start. `os.execvpe` would import a module from the model's files."""
    folders = [""] if "/" in argv[0] else env.get("PATH", "").split(":")
    for path in (os.path.join(folder, argv[0]) for folder in folders):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            try:
                os.execve(path, argv, env)
            except (OSError, ValueError) as error:
                print(f"{argv[0]} cannot take this command: {error}", flush=True)
                return _CANNOT_RUN
    print(f"{argv[0]}: command not found", flush=True)
    return _NOT_FOUND


def main(**settings: "Any") -> None:
    os.closerange(3, 1 << 16)  # bubblewrap leaves one of its own open.
    # The first process gets from its children only the signals that it handles.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() != 1:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        first = InitProcess(**settings)
    except OSError as error:
        sys.exit(str(error))
    first.serve()
