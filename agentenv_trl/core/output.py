"""A signal often takes the program's output with it: Ctrl-C ends a `tee`, and SIGHUP comes from a lost terminal."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO


class _Expendable:
    def __init__(self, stream: TextIO, may_be_lost: Callable[[], bool]) -> None:
        self._stream, self._may_be_lost = stream, may_be_lost

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._giving_up():
            return self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._giving_up():
            self._stream.flush()

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            if not self._may_be_lost():
                raise
            # Python flushes the stream once more at exit, and a failure there would replace the exit code.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def expendable_output(may_be_lost: Callable[[], bool]) -> Iterator[None]:
    """If stdout or stderr fails and `may_be_lost` agrees, that stream is silent from then on, and nothing is raised."""
    streams = {name: stream for name in ("stdout", "stderr") if (stream := getattr(sys, name)) is not None}
    wrappers = {name: _Expendable(stream, may_be_lost) for name, stream in streams.items()}
    vars(sys).update(wrappers)
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            if getattr(sys, name) is wrapper:  # A tracker that has put its own in place keeps it.
                setattr(sys, name, streams[name])
