"""The first process in a sandbox. It runs each request in a child, and holds the children to the limits.

It is passed to Python as source, so it imports nothing from this package. Requests and answers are lines of JSON on
its standard input and output. When its input closes, however the trainer ended, it ends and takes all children along.
"""

import ast
import contextlib
import ctypes
import json
import linecache
import os
import resource
import select
import shlex
import signal
import stat
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

# The system has no event for a folder's size, or for the sum of some processes' memory. A running call is watched.
WATCH_SECONDS = 0.05
PATIENCE = 5
"""Waiting for a free core does not count as a call's time, until it has taken this many times its limit."""
_ENTRY_BYTES = 4096
_PIPE_BYTES = 1 << 17  # more than a pipe holds
_OPEN_FILES = 256
_PR_SET_DUMPABLE = 4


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
    def __init__(self, workspace: str, uid: int | None, limits: dict[str, Any]) -> None:
        """`uid` is the user whom the children become. The system does not limit the processes of root."""
        self._workspace, self._uid, self._limits = workspace, uid, limits
        self._is_isolated = os.getpid() == 1
        self._printed, self._printing = os.pipe()
        os.set_blocking(self._printed, False)
        self._groups: set[int] = set()
        self._statuses: dict[int, int] = {}
        self._interpreter: tuple[int, Any, int] | None = None
        """Its process id, the file that takes its code, and the descriptor on which it says how the code ended."""
        self._child_ended, waking = os.pipe()
        os.set_blocking(waking, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(waking, warn_on_full_buffer=False)
        self._disk_allowed = self._disk_used() + limits["disk"]
        self._is_full = False
        if uid is not None:  # Otherwise the children could not open `/dev/stdout`.
            os.fchown(self._printing, uid, uid)

    def serve(self) -> None:
        try:
            # A sandbox that is broken from the start must not pass for the model's failure.
            if (trial := self._answer("bash", f"ls . {shlex.quote(os.__file__)} >/dev/null && test -w ."))["status"]:
                sys.exit(f"its code cannot read Python's files, or write to the workspace. {trial['text']}")
            print(flush=True)
            for line in sys.stdin:
                print(json.dumps(self._answer(**json.loads(line))), flush=True)
        finally:
            self._signal_all(signal.SIGKILL)

    def _answer(self, kind: str, source: str) -> dict[str, Any]:
        output, status, problem = ClippedOutput(self._limits["max_output"]), None, ""
        used = self._disk_used()
        self._reap()
        # A workspace that is over its limit takes no more data, but a call can still delete some.
        was_full, self._is_full = self._is_full, used >= self._disk_allowed
        interpreter = self._interpreter
        if was_full != self._is_full or (interpreter is not None and interpreter[0] in self._statuses):
            self._end_all()
        has_lost_variables = self._interpreter is not interpreter
        self._signal_all(signal.SIGCONT)
        try:
            pid, ended = self._start_python(source) if kind == "python" else (self._start_bash(source), None)
            status = self._watch(pid, ended, output, max(used, self._disk_allowed))
            self._signal_all(signal.SIGSTOP)  # Nothing runs between calls, when nobody watches.
            if self._disk_used() > max(used, self._disk_allowed):
                raise LimitError("disk")
        except LimitError as error:
            status, problem = None, str(error)
            self._end_all()
        self._read_into(output)
        return {"text": str(output), "status": status, "problem": problem, "restarted": has_lost_variables}

    def _watch(self, pid: int, ended: int | None, output: ClippedOutput, disk: float) -> int:
        started = last = time.monotonic()
        queued, delays = 0.0, self._measure()[1]
        while True:
            watched = [0, self._printed, self._child_ended, *([] if ended is None else [ended])]
            ready = select.select(watched, [], [], WATCH_SECONDS)[0]
            if 0 in ready:
                sys.exit()
            self._read_into(output)
            if self._child_ended in ready:
                os.read(self._child_ended, 4096)
                self._reap()
            if ended is not None and ended in ready and (status := os.read(ended, 4096)):
                return status[0]
            if ended is not None and (ended in ready or pid in self._statuses):
                raise LimitError("interpreter")
            if pid in self._statuses:
                return self._statuses.pop(pid)
            if (now := time.monotonic()) - last >= WATCH_SECONDS:
                memory, later = self._measure()
                queued += max((delay - delays.get(each, 0) for each, delay in later.items()), default=0)
                last, delays, timeout = now, later, self._limits["timeout"]
                if now - started - queued > timeout or now - started > PATIENCE * timeout:
                    raise LimitError("timeout")
                if memory > self._limits["memory"]:
                    raise LimitError("memory")
                if self._disk_used() > disk:
                    raise LimitError("disk")

    def _read_into(self, output: ClippedOutput) -> None:
        with contextlib.suppress(BlockingIOError):
            output.add(os.read(self._printed, _PIPE_BYTES))

    def _start_bash(self, command: str) -> int:
        return self._fork(lambda: _run_bash(command))

    def _start_python(self, code: str) -> tuple[int, int]:
        if self._interpreter is None:
            (their_code, our_code), (our_status, their_status) = os.pipe(), os.pipe()
            pid = self._fork(lambda: _interpret(their_code, their_status), their_code, their_status)
            os.close(their_code)
            os.close(their_status)
            self._interpreter = pid, open(our_code, "w"), our_status  # noqa: SIM115
        pid, file, status = self._interpreter
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(code), file=file, flush=True)
        return pid, status

    def _fork(self, run: Callable[[], object], *kept: int) -> int:
        if pid := os.fork():
            with contextlib.suppress(OSError):  # The child does the same, and either may come first.
                os.setpgid(pid, pid)
            self._groups.add(pid)
            self._statuses.pop(pid, None)
            return pid
        try:
            self._confine(kept)
            run()
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _confine(self, kept: tuple[int, ...]) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.setpgid(0, 0)
        os.nice(10)
        for source, stream in ((os.open(os.devnull, os.O_RDONLY), 0), (self._printing, 1), (self._printing, 2)):
            os.dup2(source, stream)
        for descriptor in set(range(3, _OPEN_FILES)) - set(kept):
            os.closerange(descriptor, descriptor + 1)
        if self._uid is not None:
            os.setgid(self._uid)
            os.setuid(self._uid)
        _set_dumpable(True)
        os.chdir(self._workspace)
        limits = {
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_NOFILE: _OPEN_FILES,
            resource.RLIMIT_DATA: self._limits["memory"],
            resource.RLIMIT_FSIZE: 0 if self._is_full else self._limits["disk"],
        }
        if self._is_isolated:  # Outside a sandbox, the system would count all of the user's processes.
            limits[resource.RLIMIT_NPROC] = self._limits["processes"] + (self._uid is None)
        for kind, limit in limits.items():
            with contextlib.suppress(ValueError):  # The limit is lower already.
                resource.setrlimit(kind, (limit, limit))

    def _signal_all(self, number: int) -> None:
        # The id -1 means every process that can be reached, and so it is used only where those are the sandbox's.
        for target in [1] if self._is_isolated else list(self._groups):
            try:
                os.kill(-target, number)
            except (ProcessLookupError, PermissionError):
                self._groups.discard(target)  # Another program may get this id.

    def _end_all(self) -> None:
        self._signal_all(signal.SIGKILL)
        self._reap(0)
        self._groups.clear()
        self._statuses.clear()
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

    def _disk_used(self) -> float:
        """This also gives the children the files that the world has added."""
        used, pending = 0.0, [self._workspace]
        while pending:
            try:
                facts = os.lstat(path := pending.pop())
                used += max(facts.st_blocks * 512, _ENTRY_BYTES)
                if self._uid not in (None, facts.st_uid):
                    os.lchown(path, self._uid or 0, self._uid or 0)
                if stat.S_ISDIR(facts.st_mode):
                    if facts.st_mode & stat.S_IRWXU != stat.S_IRWXU:  # A closed folder would hide its size.
                        os.chmod(path, facts.st_mode | stat.S_IRWXU)
                    pending += [os.path.join(path, name) for name in os.listdir(path)]
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:  # What lies too deep to be measured counts as too much.
                used += self._limits["disk"]
        return used


def _run_bash(command: str) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp("bash", ["bash", "--norc", "-c", command])
    except (OSError, ValueError) as error:
        print(f"bash cannot take this command: {error}", flush=True)
        os._exit(126)


def _interpret(code_from: int, status_to: int) -> None:
    """Run each piece of code as a notebook runs a cell."""
    pid, module = os.getpid(), type(sys)("__main__")
    sys.modules["supervisor"], sys.modules["__main__"] = sys.modules["__main__"], module
    sys.path.insert(0, "")
    sys.stdin = open(os.devnull)  # noqa: SIM115
    with open(code_from) as requests:
        for number, line in enumerate(requests, 1):
            status = _run_cell(json.loads(line), f"<call {number}>", vars(module))
            if os.getpid() != pid:  # The code has forked.
                os._exit(status)
            os.write(status_to, bytes([status]))


def _run_cell(code: str, name: str, variables: dict[str, Any]) -> int:
    linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
    try:
        body = ast.parse(code, name).body
        last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
        exec(compile(ast.Module(body, []), name, "exec"), variables)
        exec(compile(ast.Interactive(last), name, "single"), variables)
    except SystemExit as exit_:
        if not isinstance(exit_.code, int | None):
            print(exit_.code, file=sys.stderr)
        return int(bool(exit_.code))
    except BaseException as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != name:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def _set_dumpable(is_dumpable: bool) -> None:
    """Other processes of the same user can trace a dumpable process, and open its descriptors."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, int(is_dumpable), 0, 0, 0)


if __name__ == "__main__":
    _set_dumpable(False)
    # The first process gets from its children only the signals that it handles.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() != 1:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    InitProcess(**json.loads(sys.argv[1])).serve()
