"""A copy of the user's program that does nothing but fork workers, and clean up after them.

It is forked before the model loads where possible, so it is small, and it has one thread, so it forks safely.
A worker therefore has the user's closures and a notebook's functions without any pickling.

To start a worker, the parent sends one end of a new socket. To kill it, the parent shuts that socket down.
"""

import contextlib
import glob
import os
import select
import signal
import socket
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil

from agentenv_trl.core import janitor
from agentenv_trl.core.folder import delete_tree
from agentenv_trl.workers import isolation
from agentenv_trl.workers.messages import Ended, encode

_PARENT_CHECK_MILLISECONDS = 1000

Work = Callable[[socket.socket], object]
"""What a worker does with its socket, on its main thread."""


class ForkServer:
    """The parent's handle."""

    def __init__(self, work: Work) -> None:
        self._control, theirs = socket.socketpair()
        parent = os.getpid()
        with theirs:
            self._pid = isolation.fork()
            if not self._pid:
                _run_and_exit(lambda: _Server(theirs, work, parent).serve())

    def start_worker(self) -> socket.socket:
        """Return our end of a new worker's socket. This raises a `ConnectionError` if the server has died."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            socket.send_fds(self._control, [b"w"], [theirs.fileno()])
            on_failure.pop_all()
        return ours

    def stop(self) -> None:
        """Return once all its workers, and all that they started, have ended."""
        with self._control, contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, 0)


def _run_and_exit(function: Callable[[], object]) -> NoReturn:
    """A forked process must never return into its parent's code, or run its parent's exit handlers."""
    try:
        function()
    except BaseException:
        traceback.print_exc()
        isolation.flush_output()
        os._exit(1)
    os._exit(0)


class _Server:
    def __init__(self, control: socket.socket, work: Work, parent: int) -> None:
        isolation.leave_parent(keep=control.fileno())
        self._control, self._work, self._parent = control, work, parent
        self._sockets: dict[int, socket.socket] = {}
        """By the id of each worker that has not been cleaned up after."""
        self._pids: dict[int, int] = {}
        """By the number of each socket that has not been shut down."""
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):  # A scheduler sends SIGTERM to all. We end with the parent.
            signal.signal(number, lambda *_: None)
        self._poller = select.poll()
        for each in (self._control, self._signals):
            self._poller.register(each, select.POLLIN)

    def serve(self) -> None:
        try:
            # A later fork of the parent may hold its sockets open, so we also watch for the parent's own end.
            while os.getppid() == self._parent and self._handle_events():
                pass
        finally:
            for pid in list(self._sockets):
                _kill_group(pid)
            for pid in list(self._sockets):
                self._bury(pid)
            self._kill_orphans()

    def _handle_events(self) -> bool:
        ready = {number for number, _ in self._poller.poll(_PARENT_CHECK_MILLISECONDS)}
        for number in ready & self._pids.keys():
            self._poller.unregister(number)
            _kill_group(self._pids.pop(number))
        if self._signals.fileno() in ready:
            self._signals.recv(4096)
            self._bury_the_dead()
        if self._control.fileno() not in ready:
            return True
        message, numbers, _, _ = socket.recv_fds(self._control, 1, 1)
        for number in numbers:
            os.set_inheritable(number, False)
            self._start(socket.socket(fileno=number))
        return bool(message)

    def _start(self, connection: socket.socket) -> None:
        try:
            pid = isolation.fork()
        except OSError as error:
            _say_farewell(connection, f"could not be started: {error}")
            return
        if not pid:
            _run_and_exit(lambda: self._become_worker(connection))
        self._sockets[pid], self._pids[connection.fileno()] = connection, pid
        self._poller.register(connection, select.POLLHUP)

    def _become_worker(self, connection: socket.socket) -> None:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for each in (self._control, self._signals, self._signal_writer, *self._sockets.values()):
            each.close()
        isolation.leave_server()
        janitor.leave_to_fork_server()
        self._work(connection)

    def _bury_the_dead(self) -> None:
        for child in psutil.Process().children():
            if child.pid in self._sockets and child.status() == psutil.STATUS_ZOMBIE:
                _kill_group(child.pid)  # Until it is reaped, no other process can take its id.
                self._bury(child.pid)
        self._kill_orphans()

    def _bury(self, pid: int) -> None:
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        connection = self._sockets.pop(pid)
        if self._pids.pop(connection.fileno(), None) is not None:
            self._poller.unregister(connection)
        for path in glob.glob(f"{glob.escape(janitor.prefix_in_worker(pid))}*"):
            with contextlib.suppress(OSError):
                delete_tree(Path(path))
        how = f"exited with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
        _say_farewell(connection, how)

    def _kill_orphans(self) -> None:
        """A daemon leaves its worker's group, and becomes our child when that worker ends. So do its own, in turn."""
        while orphans := [child.pid for child in psutil.Process().children() if child.pid not in self._sockets]:
            for pid in orphans:
                _kill_group(pid)
                os.waitpid(pid, 0)


def _kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # A worker that has only just been forked has no group yet.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _say_farewell(connection: socket.socket, how: str) -> None:
    with connection, contextlib.suppress(OSError):
        connection.send(encode(Ended(how)), socket.MSG_DONTWAIT)
        connection.shutdown(socket.SHUT_RDWR)
