"""A2E's data plane is a workspace on the host. To stage a file we send its path and checksum, not its bytes."""

import asyncio
import re
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager
from pathlib import PurePosixPath
from typing import Any, TypeVar

from pydantic import BaseModel

from agentenv_trl.backends.a2e.protocol import HostError, Message, checked
from agentenv_trl.backends.a2e.sessions import SessionOptions, SessionPool
from agentenv_trl.core import runtime, shutdown
from agentenv_trl.core.errors import SetupError, WorldError, logger
from agentenv_trl.core.task import TaskFile
from agentenv_trl.kit.workspace import (
    MAX_COLLECTED_BYTES,
    MEBIBYTE,
    Artifact,
    Files,
    check_collect,
    destination,
    matches,
)

DEFAULT_ROOT = "/workspace/data"
_CLOSE_SECONDS = 30

T = TypeVar("T")


class _Added(BaseModel):
    added: int = 0
    errors: list[str] = []


class _Item(BaseModel):
    uri: str | None = None
    dest: str | None = None
    size_bytes: int | None = None
    content: str | None = None


class _Items(BaseModel):
    items: list[_Item] = []


class DataPlane:
    def __init__(self, request: Callable[..., Awaitable[Message]], root: str, timeout: float) -> None:
        self.root = root
        self._request, self._timeout = request, timeout

    async def restore(self) -> None:
        reply = await self._ask("reset", scope="all")
        used = str(reply.get("data_root") or self.root)
        if PurePosixPath(used).name != PurePosixPath(self.root).name:
            raise SetupError(
                f"The host restored {used!r:.200}, not {self.root!r}, so rollouts would share their files. "
                "Make its data hooks use the `data_root` that they are given."
            )

    async def stage(self, files: Files) -> None:
        # We stage one file at a time, since a host's error need not say which file it is about.
        for file in [TaskFile.model_validate(file) for file in files]:
            await self._add(file)

    async def collect(self, pattern: str, content: bool, max_bytes: int) -> list[Artifact]:
        check_collect(pattern, max_bytes)
        # A host may take a query as a glob or as a substring. Only a plain path, or none, means the same to both.
        query = "" if re.search(r"[*?\[]", pattern) else str(PurePosixPath(pattern))
        listed = {path: found for path, found in (await self._get(query)).items() if matches(path, pattern)}
        if content:  # We fetch file by file, so that only what was asked for crosses the wire.
            room = MAX_COLLECTED_BYTES
            for path, found in sorted(listed.items()):
                with_content = await self._get(path, max_bytes) if found.size <= min(max_bytes, room) else {}
                listed[path] = with_content.get(path, Artifact(path, found.size, b"", truncated=found.size > 0))
                room -= len(listed[path].content or b"")
        return [listed[path] for path in sorted(listed)]

    async def _get(self, query: str, max_bytes: int | None = None) -> dict[str, Artifact]:
        reply = await self._ask("get", query=query, include_content=max_bytes is not None, max_bytes=max_bytes or 0)
        artifacts = (_artifact(item, max_bytes) for item in checked(_Items, reply).items)
        return {artifact.path: artifact for artifact in artifacts}

    async def _add(self, file: TaskFile) -> None:
        dest = str(destination(file))
        part = {"src": file.src, "dest": dest, "uri": dest, "checksum": (file.checksum or "").lower()}
        result = checked(_Added, await self._ask("add", parts=[part]))
        if result.errors:
            why = "; ".join(result.errors)
            mismatch = re.search(r"(?i)checksum|sha256", why.replace(file.src, "").replace(dest, ""))
            cause = "checksum_mismatch" if mismatch else "staging_failed"
            raise WorldError(f"the host could not stage {dest!r} from {file.src}: {why:.500}", cause)
        if not result.added:
            raise SetupError(f"The host did not stage {dest!r}, and gave no error. Give its environment data hooks.")

    async def _ask(self, verb: str, **fields: Any) -> Message:
        try:
            reply = await self._request(f"env/data/{verb}/req", self._timeout, data_root=self.root, **fields)
        except HostError as error:
            if error.unserved:
                raise SetupError(
                    f"The host has no data plane ({error.text:.200}). Upgrade it, or do without `files`, "
                    "`collect` and `data_root`."
                ) from None
            raise
        if not reply.get("ok", True) and not reply.get("errors"):
            raise WorldError(f"the host's data {verb} failed: {reply.get('detail')!s:.500}", "staging_failed")
        return reply


def _artifact(item: _Item, max_bytes: int | None) -> Artifact:
    path, data = item.dest or item.uri or "", (item.content or "").encode(errors="replace")
    size = len(data) if item.size_bytes is None else item.size_bytes
    if max_bytes is None:
        return Artifact(path, size)
    return Artifact(path, size, data[:max_bytes], len(data) > max_bytes or (item.content is None and size > 0))


class DataRoots:
    """The episodes' folders on a host. We reuse them, since no message deletes one."""

    def __init__(self, pool: SessionPool, parent: str, timeout: float) -> None:
        self._pool, self._parent, self._timeout = pool, parent.rstrip("/"), timeout
        self._spare: list[str] = []
        self._unclean: set[str] = set()

    def take(self) -> str:
        root = self._spare.pop() if self._spare else f"{self._parent}/{uuid.uuid4().hex}"
        self._unclean.add(root)
        return root

    async def give_back(self, root: str, reusable: bool) -> None:
        """Restore a root. One that a late step may still write to is not `reusable`, and `close` restores it again."""
        try:
            await self._restore(root)
            if reusable:
                self._unclean.discard(root)
        finally:
            if reusable:  # The host may be away, but a root is also restored before each use.
                self._spare.append(root)

    async def close(self) -> None:
        try:
            for root in sorted(self._unclean):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self._restore(root)
                self._unclean.remove(root)
        except (WorldError, SetupError, TimeoutError) as error:
            left = len(self._unclean), self._parent, error
            logger.warning("A2E: %d data roots under %s may still hold files, since restoring failed: %r", *left)

    async def _restore(self, root: str) -> None:
        await DataPlane(self._pool.request, root, self._timeout).restore()


class HostWorkspace(AbstractContextManager["HostWorkspace"]):
    """A folder on an A2E host, apart from any episode. It takes `auth_token`, `headers` and `request_timeout`."""

    def __init__(self, url: str, root: str | None = None, *, timeout: float = 600, **options: Any) -> None:
        self.root = root or f"{DEFAULT_ROOT}/{uuid.uuid4().hex}"
        checked = SessionOptions.of(options)
        self._pool = SessionPool(checked.reach(url), checked)
        self._data = DataPlane(self._pool.request, self.root, timeout)

    def restore(self) -> None:
        """Put the folder back to the host's baseline."""
        self._run(self._data.restore())

    def stage(self, files: Files) -> None:
        """Each `src` is a path on the host."""
        self._run(self._data.stage(files))

    def collect(self, pattern: str = "**", *, content: bool = False, max_bytes: int = MEBIBYTE) -> list[Artifact]:
        return self._run(self._data.collect(pattern, content, max_bytes))

    def close(self) -> None:
        """End the session. The files stay."""
        shutdown.close([self._pool])

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        shutdown.register(self._pool)
        return runtime.run(work)
