"""TRL needs one row for each rollout, so a rollout's segments are laid end to end in its row.

Each token of the completion gets a label: 0 in the first segment, and in the k-th after that, -k in its context and k
in what follows. To compute log-probabilities, the rows are taken apart, so that no segment sees an earlier one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from trl.trainer.utils import pad

from agentenv_trl.chat.tokens import Segment, Tokens
from agentenv_trl.core.episode import Episode

_PROMPT = -(2**30)
_USUAL_MAX_SEGMENTS = 16

Scores = tuple[Any, Any, Any]
"""Log-probabilities and entropies, of shape (rows, tokens), and the auxiliary loss. The last two may be `None`."""


def most_allowed(episode: Episode) -> int:
    """Each segment reads the whole history again, so a model that chats without end would fill the memory."""
    return episode.supervisor.settings.max_turns or max(_USUAL_MAX_SEGMENTS, 1 + len(episode.task.turns))


def as_row(segments: Sequence[Segment], end_of_turn: int) -> tuple[Tokens, list[int]]:
    """The completion that follows the first segment's context, and its labels."""
    row, labels = Tokens(), list[int]()
    for number, segment in enumerate(segment for segment in segments if segment.completion.ids):
        context = segment.context if number else []
        row.extend(Tokens.given(context))
        row.extend(segment.completion)
        labels += [-number] * len(context) + [number] * len(segment.completion.ids)
    return (row, labels) if labels else (Tokens.given([end_of_turn]), [0])  # TRL cannot take an empty completion.


def without_contexts(ids: Sequence[int], labels: Sequence[int]) -> list[int]:
    return [token for token, label in zip(ids, labels, strict=False) if label >= 0]  # The labels are padded.


def score_in_chunks(
    scorer: Callable[[slice], Callable[..., Scores]],
    input_ids: Any,
    attention_mask: Any,
    width: int,
    rows: int,
    pad_id: int,
    **per_token: Any,
) -> Scores:
    """Each chunk of `rows` is scored in one call, as TRL would, since sharded ranks must make the same calls.

    `per_token` holds the segments' `labels`, and masks to pass on. Each covers the completions' `width`.
    """
    chunks = []
    for chunk in (slice(start, start + rows) for start in range(0, len(input_ids), rows)):
        score, masks = scorer(chunk), {name: mask[chunk] for name, mask in per_token.items()}
        if "labels" in masks:
            chunks.append(_score_segments(score, input_ids[chunk], attention_mask[chunk], pad_id, **masks))
        else:
            chunks.append(score(input_ids[chunk], attention_mask[chunk], width, **masks))
    logprobs, entropies, losses = (None if parts[0] is None else parts for parts in zip(*chunks, strict=True))
    return torch.cat(logprobs), entropies and torch.cat(entropies), losses and torch.stack(losses).mean()


def _score_segments(
    score: Callable[..., Scores], input_ids: Any, attention_mask: Any, pad_id: int, labels: Any, **masks: Any
) -> Scores:
    """Call `score` once, with a row for each segment, and put its figures back in the places of their tokens."""
    width = labels.size(1)
    labels = torch.cat([labels.new_full((len(labels), input_ids.size(1) - width), _PROMPT), labels], dim=1)
    rows, contexts, completions = [], [], []
    for row, (its_labels, attended) in enumerate(zip(labels, attention_mask.bool(), strict=True)):
        for number in range(int(its_labels[attended].max().clamp(min=0)) + 1):
            rows.append(row)
            contexts.append((attended & (its_labels == (-number or _PROMPT))).nonzero()[:, 0])
            completions.append((attended & (its_labels == number)).nonzero()[:, 0])
    # Each segment's tokens, as places in its row. They are padded as TRL pads a prompt and a completion.
    scored = pad([*completions, completions[0].new_zeros(1)], padding_value=-1)[:-1]
    places = torch.cat([pad(contexts, padding_value=-1, padding_side="left"), scored], dim=1)
    owners, in_completion = places.new_tensor(rows)[:, None], (scored - (input_ids.size(1) - width)).clamp(min=0)
    masks = {name: mask[owners, in_completion] for name, mask in masks.items()}
    for mask in masks.values():
        mask[scored < 0] = -1
    ids, mask = input_ids[owners, places].masked_fill(places < 0, pad_id), (places >= 0).long()
    *figures, auxiliary_loss = score(ids, mask, scored.size(1), **masks)
    targets = owners.expand_as(scored)[scored >= 0], in_completion[scored >= 0]
    logprobs, entropies = (
        None if figure is None else figure.new_zeros(len(labels), width).index_put(targets, figure[scored >= 0])
        for figure in figures
    )
    return logprobs, entropies, auxiliary_loss
