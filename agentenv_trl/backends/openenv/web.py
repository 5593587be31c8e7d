"""What a server tells over HTTP: that it is awake, its name, its tasks and the schema of its action."""

import json
import time
from typing import Any
from urllib.parse import quote

import httpx

from agentenv_trl.backends.openenv.address import Address
from agentenv_trl.backends.openenv.options import Options
from agentenv_trl.backends.openenv.sessions import backoff
from agentenv_trl.core.errors import SetupError, logger

MAX_BODY_BYTES = 256 * 2**20
_NOT_YET = (408, 425, 429, 502, 503, 504)
_ABSENT = (404, 405, 426, 501)
_NOBODY_THERE_SECONDS = 2.0  # a wrong port should not take as long as a Space does to wake


class _NotYetError(Exception):
    pass


class Web:
    def __init__(self, address: Address, options: Options) -> None:
        self._address, self._options = address, options
        self._client = httpx.Client(
            headers=address.headers,
            verify=address.tls or False,  # plain http follows no redirect, so it need not load any certificate
            trust_env=address.uses_proxy,
            timeout=httpx.Timeout(120, connect=10),
        )

    def close(self) -> None:
        self._client.close()

    def wake(self) -> None:
        if self._ask("/health") is None and self._address.is_space:
            raise SetupError(
                f"There is no OpenEnv server at {self._address.url}. Check the Space's id, and, if it is private, "
                "run `hf auth login` or set HF_TOKEN."
            )

    def name(self) -> str | None:
        names = self._ask("/list_environments")
        return names[0] if isinstance(names, list) and names and isinstance(names[0], str) else None

    def action_schema(self) -> dict[str, Any]:
        match self._ask("/schema"):
            case {"action": dict(schema)} if isinstance(schema.get("properties", {}), dict):
                return schema
        raise SetupError(f"{self._address.url} lists no tools, and gives no schema of its action at /schema.")

    def tasks(self, name: str) -> dict[str, list[Any]]:
        """Each split's tasks. Nothing, if the server has no Task API."""
        root = f"/{quote(name, safe='')}"
        splits = self._ask(f"{root}/splits")
        if not isinstance(splits, list):
            return {}
        names = [str(split.get("name") if isinstance(split, dict) else split) for split in splits]
        return {split: tasks for split in names if (tasks := self._split(root, split))}

    def _split(self, root: str, split: str) -> list[Any]:
        for route in ("tasks", "task_range"):
            match self._ask(f"{root}/{route}", {"split": split}):
                case {"tasks": list(tasks)}:
                    return tasks
        match self._ask(f"{root}/num_tasks", {"split": split}):
            case {"num_tasks": int(count)}:
                answers = (self._ask(f"{root}/task", {"split": split, "index": index}) for index in range(count))
                return [answer.get("task") if isinstance(answer, dict) else None for answer in answers]
        return []

    def _ask(self, path: str, body: Any = None) -> Any:
        """The JSON at `path`, or `None` if the server has no such route. A server that is starting is waited for."""
        started, pauses, told = time.monotonic(), backoff(0.1, 5), False
        while True:
            try:
                return self._fetch(path, body)
            except (httpx.TransportError, _NotYetError) as error:
                if distrust := self._address.distrust(error):
                    raise distrust from None
                waited = time.monotonic() - started
                if waited >= self._patience(error):
                    raise SetupError(
                        f"{self._address.url} did not answer in {waited:.0f} s ({str(error) or type(error).__name__}). "
                        "Check the URL and that the server runs, or allow it more time with `wake_timeout`."
                    ) from None
                if waited > _NOBODY_THERE_SECONDS and not told:
                    told = True
                    logger.warning("Waiting up to %.0f s for %s to wake.", self._patience(error), self._address.url)
            time.sleep(next(pauses))

    def _patience(self, error: Exception) -> float:
        expected = self._address.is_space or self._options.wake_timeout is not None
        if isinstance(error, httpx.ConnectError) and not expected:
            return _NOBODY_THERE_SECONDS
        return self._address.patience(self._options)

    def _fetch(self, path: str, body: Any) -> Any:
        url = self._address.url + path
        with self._client.stream("GET" if body is None else "POST", url, json=body) as response:
            status = response.status_code
            if refusal := self._address.refusal(status):
                raise refusal
            if status in _ABSENT:
                return None
            if status in _NOT_YET:
                raise _NotYetError(f"HTTP {status}")
            if not response.is_success:
                raise SetupError(f"{url} answered HTTP {status}. The server's log should say why.")
            content = _read(response, url)
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            if self._address.is_space:  # a Space that is starting shows a page
                raise _NotYetError("it shows a page that is not OpenEnv's") from None
            raise SetupError(f"{url} did not answer with JSON. Is this the URL of an OpenEnv server?") from None


def _read(response: httpx.Response, url: str) -> bytearray:
    content = bytearray()
    for chunk in response.iter_bytes():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise SetupError(f"{url} sent more than the limit of {MAX_BODY_BYTES >> 20} MB. Serve fewer tasks.")
    return content
