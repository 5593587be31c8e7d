"""Cuts a forked process off from what belongs to its parent."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import stat
import sys
import threading
import warnings
from queue import SimpleQueue
from typing import Any

from agentenv_trl.core.threads import pool_threads

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_STANDARD_STREAMS = (0, 1, 2)


def fork() -> int:
    flush_output()  # Both processes would write what is still in the buffers.
    # The first argument of a pool's thread is a weak reference to the pool. A thread that has ended has none.
    pools = {reference() for thread in list(pool_threads()) for reference in getattr(thread, "_args", ())[:1]}
    with warnings.catch_warnings():
        # Python warns of a fork beside threads. The child starts its own, and never uses ours.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if not pid:
        for pool in filter(None, pools):
            _forget_threads(pool)
    return pid


def _forget_threads(pool: Any) -> None:
    """A `ThreadPoolExecutor` would wait for ever for its threads, which no fork has. Frameworks keep such pools."""
    pool._threads, pool._work_queue = set(), SimpleQueue()
    pool._idle_semaphore, pool._shutdown_lock = threading.Semaphore(0), threading.Lock()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def leave_parent(keep: int) -> None:
    """Set up the fork server. `keep` is its own connection to the parent."""
    os.setsid()  # A terminal's Ctrl-C or hang-up is for the parent, whose end we must outlive to clean up.
    gc.freeze()  # A collection would write to every object's page, and so copy it.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    _disconnect(keep)
    _reopen_files()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its thread pool did not survive the fork.
    adopt_orphans()


def leave_server() -> None:
    """Set up a worker."""
    os.setsid()
    adopt_orphans()
    _reopen_files()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Python reseeds its own generator after a fork. With these left alone, all workers would draw the same numbers.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def adopt_orphans() -> None:
    """Become the parent of any daemon that is started below this process, so that it can be found and ended."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def is_clean(folder: str) -> bool:
    """Whether this worker is still in `folder`, and runs no process or thread that an episode left behind."""
    # An idle thread of a pool waits in the function that it began with, and a busy one is in a job's.
    running = {ident: frame.f_code.co_name for ident, frame in sys._current_frames().items()}
    idle_in_pools = [each for each in list(pool_threads()) if running.get(each.ident or 0) == "_worker"]
    others = [each for each in threading.enumerate() if each is not threading.main_thread() and not each.daemon]
    return os.getcwd() == folder and all(each in idle_in_pools for each in others) and not _has_children()


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _disconnect(keep: int) -> None:
    """Point every inherited socket, pipe and poller at a closed connection.

    Two processes on one connection would read each other's answers, and a pipe that we held open would never end for
    its reader. The numbers stay taken, because the parent's objects still hold them and may close them.
    """
    outputs = {_identity(number) for number in _STANDARD_STREAMS[1:]}
    inherited = [int(name) for name in os.listdir("/dev/fd")]
    closed, other_end = socket.socketpair()
    other_end.close()
    with closed:
        for number in set(inherited) - {*_STANDARD_STREAMS, keep, closed.fileno()}:
            with contextlib.suppress(OSError):  # One number was that of the listing itself.
                if _is_connection(number) and _identity(number) not in outputs:
                    os.dup2(closed.fileno(), number, inheritable=False)
    os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
    if nothing:
        os.close(nothing)


def _reopen_files() -> None:
    """Forked processes share the position in an open file, so each would disturb the others' reading."""
    import fcntl  # Windows has none.

    for number in map(int, os.listdir("/dev/fd")) if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):
            is_only_read = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_only_read and stat.S_ISREG(os.fstat(number).st_mode):
                with open(f"/proc/self/fd/{number}", "rb", buffering=0) as own:
                    own.seek(os.lseek(number, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), number, inheritable=False)


def _is_connection(number: int) -> bool:
    mode = os.fstat(number).st_mode
    is_poller = sys.platform == "linux" and os.readlink(f"/proc/self/fd/{number}").startswith("anon_inode:")
    return stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) or is_poller


def _identity(number: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(number)
    except OSError:
        return None
    return status.st_dev, status.st_ino
