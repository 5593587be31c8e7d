"""Warns that a server ignores seeds, if two plays of one task get different answers."""

import json
from typing import Any

from agentenv_trl.backends.openenv.connection import encode
from agentenv_trl.core.errors import logger

_REMEMBERED = 4096


class SeedWatch:
    def __init__(self, url: str) -> None:
        self._url = url
        self._seen: dict[int, int] = {}
        self._warned = False

    def see(self, task_id: str, asked: Any, answer: Any) -> None:
        """`asked` is all that a game has sent so far. A server that uses seeds always answers it alike."""
        if self._warned:
            return
        key, digest = hash(encode(asked)), hash(json.dumps(answer, sort_keys=True))
        if self._seen.setdefault(key, digest) != digest:
            self.warn(f"gave different answers to the same play of task {task_id!r}, so it seems to ignore seeds")
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]

    def warn(self, evidence: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "%s %s. The rollouts of a GRPO group then play different puzzles, and their advantages hold luck as "
                "well as skill. Make the server's `reset` use its `seed`, if you can.",
                *(self._url, evidence),
            )
