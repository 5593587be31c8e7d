"""What travels on a worker's socket: pickles, each after its length."""

import asyncio
import pickle
from typing import Any, NamedTuple

_LENGTH_BYTES = 8


class MethodCall(NamedTuple):
    number: int
    method: str
    arguments: tuple[Any, ...]


class Return(NamedTuple):
    number: int
    value: Any
    error: Exception | None = None


class Ended(NamedTuple):
    """The fork server's last word on a worker."""

    how: str


def encode(message: MethodCall | Return | Ended) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


async def receive(reader: asyncio.StreamReader) -> Any:
    """The next message, or `None` once the other side has gone."""
    try:
        length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
        return pickle.loads(await reader.readexactly(length))
    except (EOFError, OSError, pickle.UnpicklingError):
        return None
