"""Cuts a forked process off from what belongs to its parent."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import stat
import sys
import warnings

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_STANDARD_STREAMS = (0, 1, 2)


def fork() -> int:
    flush_output()  # Both processes would write what is still in the buffers.
    with warnings.catch_warnings():
        # Python warns of a fork beside threads. The child starts its own, and never uses ours.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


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
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its thread pool did not survive the fork.
    adopt_orphans()


def leave_server() -> None:
    """Set up a worker."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    adopt_orphans()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Python reseeds its own generator after a fork. With these left alone, all workers would draw the same numbers.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def adopt_orphans() -> None:
    """Become the parent of any daemon that is started below this process, so that it can be found and ended."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def has_children() -> bool:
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
