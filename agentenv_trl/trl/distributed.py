"""What the ranks of a run need in order to share a batch, and to decide alike."""

from typing import Any, TypeVar

from accelerate.utils import gather_object

T = TypeVar("T")


def on_any_rank(value: T) -> T:
    """Returns the first true value from any rank, or else this rank's own. Every rank must call this."""
    return next(filter(None, gather_object([value])), value)


def own_rows(args: Any, count: int) -> range:
    """The places of this rank's `count` rows in the batch of all ranks."""
    return range(args.process_index * count, (args.process_index + 1) * count)
