"""Leaves the rows with no advantage out of TRL's micro-batches, and shares the others evenly among the ranks.

Each loss is a sum of terms that scale with their row's advantage, divided by a figure of the micro-batch. A row that
moves has its advantage scaled by the ratio of those figures, and so TRL's own loss gives the same gradient.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from accelerate.utils import gather_object

from agentenv_trl.trl.adapter import Batch, BatchRow, Collator

DIVISORS: dict[str, Callable[[Batch], int]] = {
    **dict.fromkeys(("dapo", "cispo", "vespo"), lambda batch: 1),
    **dict.fromkeys(("grpo", "dr_grpo", "sapo", "luspo"), len),
    "bnpo": lambda batch: max(1, batch.loss_tokens),
}
"""For each loss type, the part of its divisor that depends on the micro-batch."""
_KL_TERM = "the KL term of `beta` gives them a gradient"


def why_every_rollout_counts(trainer: Any) -> str | None:
    """Why rollouts with no advantage cannot be left out, if they cannot."""
    return _KL_TERM if trainer.beta else why_rollouts_must_stay(trainer)


def why_rollouts_must_stay(trainer: Any) -> str | None:
    """Why each rollout must stay in the micro-batch that TRL drew for it, if it must.

    This reads the trainer's attributes, as TRL's loss does, since a callback may change them between steps.
    """
    if trainer.beta and trainer.loss_type == "bnpo":  # Its divisor would change, and no advantage scales that term.
        return _KL_TERM
    if trainer.aux_loss_enabled:
        return "the loss that balances the experts counts their tokens too (`router_aux_loss_coef=0` turns it off)"
    if trainer.entropy_coef or trainer.use_adaptive_entropy:
        return "the entropy bonus gives them a gradient"
    if trainer.top_entropy_quantile < 1:
        return "`top_entropy_quantile` ranks their tokens too"
    if trainer.loss_type not in DIVISORS:
        return f"the loss type {trainer.loss_type!r} is new to this package"
    return why_batches_matter(trainer.model)


def why_batches_matter(model: Any) -> str | None:
    """Why a row's scores depend on the other rows of its forward pass, if they do."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    kinds = {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}
    return "the model's positions depend on the batch's longest row" if kinds & {"longrope", "dynamic"} else None


def regroup(batches: Sequence[Batch], loss_type: str, args: Any, collate: Collator, keeps_all: bool) -> list[Batch]:
    """As many micro-batches as TRL made. One that is empty is so on every rank, and needs no forward pass.

    With `keeps_all`, no row is left out. That still brings a group's rows together, so that they share their prompt.
    """
    # Optimizer steps fall on multiples of this size, so a row stays in its step while it stays in its window.
    size = math.gcd(args.steps_per_generation, args.gradient_accumulation_steps)
    windows = [batches[start : start + size] for start in range(0, len(batches), size)]
    return [batch for each in windows for batch in _regroup_window(each, DIVISORS[loss_type], args, collate, keeps_all)]


def _regroup_window(
    window: Sequence[Batch], divisor: Callable[[Batch], int], args: Any, collate: Collator, keeps_all: bool
) -> list[Batch]:
    ranks = args.world_size
    rows = [row for batch in window for row in batch.scaled(1 / divisor(batch)).rows()]
    kept = gather_object([row for row in rows if keeps_all or (row.advantages.any() and row.loss_tokens)])
    # Even a step with nothing to learn takes one backward pass, since ranks and the optimizer expect gradients.
    count = max(1, math.ceil(len(kept) / (ranks * len(window[0]))))
    chunks = sorted(deal(kept, count * ranks), key=_tokens)
    batches = []
    for start in range(0, len(chunks), ranks):
        # TRL gathers a figure for each row, so all ranks need as many. A copy with no advantage makes up the number.
        mine, most = chunks[start + args.process_index], max(1, *map(len, chunks[start : start + ranks]))
        shortest = min(mine or rows, key=lambda row: (not row.loss_tokens, _tokens([row])))
        batch = collate(mine + [shortest.scaled(0)] * (most - len(mine)))
        batches.append(batch.scaled(divisor(batch)).with_total_loss_tokens(window[0].total_loss_tokens))
    # The ranks share their gradients in the last micro-batch, so the empty ones come first.
    return [Batch({}) for _ in range(len(window) - count)] + batches


def deal(rows: Sequence[BatchRow], count: int) -> list[list[BatchRow]]:
    """Chunks with equal numbers of rows, give or take one, and similar numbers of tokens. They split few groups."""
    groups = defaultdict[int, list[BatchRow]](list)
    for row in rows:
        groups[int(row.own("group"))].append(row)
    chunks: list[list[BatchRow]] = [[] for _ in range(count)]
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


def _tokens(rows: Sequence[BatchRow]) -> int:
    """A group's prompt counts once, since it is computed once."""
    one_of_each = {int(row.own("group")): row for row in rows}
    return sum(row.prompt_length for row in one_of_each.values()) + sum(row.width for row in rows)
