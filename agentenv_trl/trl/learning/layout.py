"""How a rollout lies in the one row that TRL has for it, and how such rows are scored.

A rollout's segments lie end to end. Each token of the completion gets a label: 0 in the first segment, and in the k-th
after that, -k in its context and k in what follows. To score the rows we take them apart, so that no segment sees an
earlier one.

A rollout's images stay with its row, and become tensors only for the rows of one forward pass. TRL would put the images
from all of a batch's tools into one list, which SmolVLM's processor takes for those of one rollout.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from agentenv_trl.chat.messages import images_in
from agentenv_trl.chat.tokens import Segment, Tokens
from agentenv_trl.chat.vision import Vision
from agentenv_trl.core.episode import Episode
from agentenv_trl.rollout.loop import Trajectory
from agentenv_trl.trl.adapter import Batch, TokenScores, TRLScorer
from agentenv_trl.trl.learning.loss_tokens import LossTokenScorer
from agentenv_trl.utils.trl_helpers import pad

_PROMPT = -(2**30)
_USUAL_MAX_SEGMENTS = 16


def max_segments(episode: Episode) -> int:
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


class RowImages(NamedTuple):
    prompt: list[Any]
    all: list[Any]
    """In the order of their tokens. A segment that reads the history again shows its images again."""

    @classmethod
    def of(cls, trajectory: Trajectory) -> "RowImages":
        first, *later = trajectory.segments
        kept = [first, *(segment for segment in later if segment.completion.ids)]
        return cls(images_in(trajectory.prompt), [image for segment in kept for image in segment.images])


class Scorers(NamedTuple):
    """What a trainer has to score tokens with."""

    trl: TRLScorer
    fast: LossTokenScorer | None
    vision: Vision
    pad_id: int
    distilling: Callable[..., TokenScores] | None
    """Takes one of the other scorers and its images' inputs, and then that scorer's own arguments."""


@dataclass(frozen=True)
class Layout:
    """What we know of a batch's rows and TRL does not. A field is `None` where the batch needs none."""

    segment_labels: Any = None
    images: list[RowImages] | None = None
    loss_mask: Any = None
    """If this is set, only the tokens that it marks are scored."""
    taught: Any = None
    """If this is set, the tokens that it marks are compared with the teacher's."""

    @classmethod
    def of(cls, batch: Batch, only_loss_tokens: bool, is_taught: bool) -> Self:
        masks = (batch.loss_mask if is_needed else None for is_needed in (only_loss_tokens, is_taught))
        return cls(batch.own("segment_labels"), batch.own("row_images"), *masks)

    def stored_in(self, batch: Batch) -> Batch:
        return batch.with_own("segment_labels", self.segment_labels).with_own("row_images", self.images)

    @property
    def is_plain(self) -> bool:
        return all(each is None for each in vars(self).values())

    def without_contexts(self, completions: list[list[int]]) -> list[list[int]]:
        """The completions' ids, without those of the history that a later segment reads again."""
        if self.segment_labels is None:
            return completions
        return [
            [token for token, label in zip(ids, padded_labels, strict=False) if label >= 0]
            for ids, padded_labels in zip(completions, self.segment_labels.tolist(), strict=True)
        ]

    def score(
        self, scorers: Scorers, model: Any, input_ids: Any, attention_mask: Any, width: int, rows: int
    ) -> TokenScores:
        """Each chunk of `rows` is scored in one call, as TRL would, since sharded ranks must make the same calls."""
        if self.images is not None:  # A completion that TRL has masked is left out, with its images and their tokens.
            input_ids = input_ids.masked_fill(attention_mask == 0, scorers.pad_id)
        per_token = {"loss_mask": self.loss_mask, "taught": self.taught, "candidates": scorers.trl.candidates}
        chunks = []
        for chunk in (slice(start, start + rows) for start in range(0, len(input_ids), rows)):
            ids, attended = input_ids[chunk], attention_mask[chunk]
            masks = {name: mask[chunk, :width] for name, mask in per_token.items() if mask is not None}
            score = partial(self._scorer(scorers, chunk, is_whole=attended[:, -width]), model)
            if self.segment_labels is None:
                chunks.append(score(ids, attended, width, **masks))
            else:
                labels = self.segment_labels[chunk, :width]
                chunks.append(_score_segments(score, ids, attended, scorers.pad_id, labels, **masks))
        logprobs, entropies, losses = (None if parts[0] is None else parts for parts in zip(*chunks, strict=True))
        return torch.cat(logprobs), entropies and torch.cat(entropies), losses and torch.stack(losses).mean()

    def _scorer(self, scorers: Scorers, chunk: slice, is_whole: Any) -> Callable[..., TokenScores]:
        """`is_whole` marks the rows of the chunk whose completions TRL has not masked."""

        def taught(score: Callable[..., TokenScores], images: dict[str, Any]) -> Callable[..., TokenScores]:
            return (
                partial(scorers.distilling, score, images) if scorers.distilling and self.taught is not None else score
            )

        if scorers.fast and self.loss_mask is not None:
            return taught(partial(scorers.fast.score, balances_experts=scorers.trl.balances_experts), {})
        if self.images is None:
            return taught(scorers.trl, {})
        pairs = zip(self.images[chunk], is_whole.tolist(), strict=True)
        images = [row.all if whole else row.prompt for row, whole in pairs]

        def score_with_images(model: Any, input_ids: Any, *args: Any, **masks: Any) -> TokenScores:
            inputs = scorers.vision.inputs_on_device(input_ids, images)
            score = scorers.trl.with_images(inputs, sum(map(len, images)), len(input_ids))
            return taught(score, score.image_inputs)(model, input_ids, *args, **masks)

        return score_with_images


def _score_segments(
    score: Callable[..., TokenScores], input_ids: Any, attention_mask: Any, pad_id: int, labels: Any, **masks: Any
) -> TokenScores:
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
