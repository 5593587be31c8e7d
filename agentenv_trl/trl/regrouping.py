"""Leaves the rows with no advantage out of TRL's micro-batches, and shares the others evenly among the ranks.

Each loss is a sum of terms that scale with their row's advantage, divided by a figure of the micro-batch. A row that
moves has its advantage scaled by the ratio of those figures, and so TRL's own loss gives the same gradient.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from accelerate.utils import gather_object

from agentenv_trl.trl.rows import GROUP, Batch, Collator, Row, loss_tokens, split_rows

DIVISORS: dict[str, Callable[[Batch], int]] = {
    **dict.fromkeys(("dapo", "cispo", "vespo"), lambda batch: 1),
    **dict.fromkeys(("grpo", "dr_grpo", "sapo", "luspo"), lambda batch: len(batch["advantages"])),
    "bnpo": lambda batch: max(1, loss_tokens(batch)),
}
"""For each loss type, the part of its divisor that depends on the micro-batch."""


def regroup(batches: Sequence[Batch], loss_type: str, args: Any, collate: Collator) -> list[Batch]:
    """As many micro-batches as TRL made. One that is empty is so on every rank, and needs no forward pass."""
    # Optimizer steps fall on multiples of this size, so a row stays in its step while it stays in its window.
    size = math.gcd(args.steps_per_generation, args.gradient_accumulation_steps)
    windows = [batches[start : start + size] for start in range(0, len(batches), size)]
    return [batch for window in windows for batch in _regroup_window(window, DIVISORS[loss_type], args, collate)]


def _regroup_window(
    window: Sequence[Batch], divisor: Callable[[Batch], int], args: Any, collate: Collator
) -> list[Batch]:
    ranks = args.world_size
    rows = [row for batch in window for row in split_rows(_scaled(batch, 1 / divisor(batch)))]
    kept = gather_object([row for row in rows if row["advantages"].any() and loss_tokens(row)])
    # Even a step with nothing to learn takes one backward pass, since ranks and the optimizer expect gradients.
    count = max(1, math.ceil(len(kept) / (ranks * len(window[0]["advantages"]))))
    chunks = sorted(deal(kept, count * ranks), key=_tokens)
    batches = []
    for start in range(0, len(chunks), ranks):
        # TRL gathers a figure for each row, so all ranks need as many. A copy with no advantage makes up the number.
        mine, most = chunks[start + args.process_index], max(1, *map(len, chunks[start : start + ranks]))
        shortest = min(mine or rows, key=lambda row: (not loss_tokens(row), _tokens([row])))
        batch = collate(mine + [_scaled(shortest, 0)] * (most - len(mine)))
        batches.append(_scaled(batch, divisor(batch)) | {"num_items_in_batch": window[0]["num_items_in_batch"]})
    # The ranks share their gradients in the last micro-batch, so the empty ones come first.
    return [{} for _ in range(len(window) - count)] + batches


def deal(rows: Sequence[Row], count: int) -> list[list[Row]]:
    """Chunks with equal numbers of rows, give or take one, and similar numbers of tokens. They split few groups."""
    groups = defaultdict[int, list[Row]](list)
    for row in rows:
        groups[int(row[GROUP])].append(row)
    chunks: list[list[Row]] = [[] for _ in range(count)]
    room = [len(rows) // count + (at < len(rows) % count) for at in range(count)]
    loads = [0] * count
    for group in sorted(groups.values(), key=lambda group: -_tokens(group) / len(group)):
        while group:
            at = min((at for at in range(count) if room[at]), key=loads.__getitem__)
            taken, group = group[: room[at]], group[room[at] :]
            chunks[at] += taken
            room[at] -= len(taken)
            loads[at] += _tokens(taken)
    return chunks


def _tokens(rows: Sequence[Row]) -> int:
    prompts = {int(row[GROUP]): row["prompt_mask"] for row in rows}
    return sum(int(mask.sum()) for mask in prompts.values()) + sum(len(row["completion_ids"]) for row in rows)


def _scaled(batch: Batch, factor: float) -> Batch:
    return batch | {"advantages": batch["advantages"] * factor}
