"""Keeps what one page of a live report worked out, so that the next does it only for new episodes."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from agentenv_trl.runs.trace_reader import Trace

T = TypeVar("T")


class Memo:
    def __init__(self, keeps: bool = True) -> None:
        """A report that is written once keeps nothing, or it would hold all its transcripts uncompressed."""
        self._keeps = keeps
        self._last_page: dict[Hashable, tuple[list[Trace], Any]] = {}
        self._this_page: dict[Hashable, tuple[list[Trace], Any]] = {}

    def __call__(self, work: Callable[[list[Trace]], T], traces: list[Trace]) -> T:
        """`work(traces)`, which must depend on nothing else. There must be at least one trace."""
        if not self._keeps:
            return work(traces)
        key = work, traces[0].path, traces[0].offset
        kept = self._last_page.get(key)
        self._this_page[key] = kept if kept and kept[0] == traces else (traces, work(traces))
        return cast(T, self._this_page[key][1])

    def turn_page(self) -> None:
        """Forget whatever the page that is now written did not need."""
        self._last_page, self._this_page = self._this_page, {}
