"""Takes TRL's padded batches apart into rows, which can go to another batch or rank, and puts them together again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from trl.trainer.utils import pad

Batch = dict[str, Any]
Row = dict[str, torch.Tensor]

GROUP = "group"
"""Our own column: which of the batch's groups a row belongs to. A batch with images lacks it, and cannot be split."""


def split_rows(batch: Batch) -> list[Row]:
    """Each row has its own memory on the CPU, and no padding after its completion."""
    columns = {name: column.cpu() for name, column in batch.items() if torch.is_tensor(column) and column.dim()}
    per_token = {name for name, column in columns.items() if column.dim() > 1 and not name.startswith("prompt_")}
    lengths = columns["completion_mask"].sum(dim=1).clamp(min=1).tolist()
    return [
        {name: (column[at, :length] if name in per_token else column[at]).clone() for name, column in columns.items()}
        for at, length in enumerate(lengths)
    ]


def loss_tokens(rows: Batch | Row) -> int:
    return int((rows["completion_mask"] * rows["tool_mask"]).sum())


@dataclass(frozen=True)
class Collator:
    pad_id: int
    pad_to_multiple_of: int | None
    device: torch.device

    def __call__(self, rows: Sequence[Row]) -> Batch:
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: self._column(name, rows).to(self.device) for name in names}

    def _column(self, name: str, rows: Sequence[Row]) -> Any:
        # A batch in which every rollout has one segment has no labels for segments, which stands for zeros.
        values = [row[name] if name in row else torch.zeros_like(row["completion_ids"]) for row in rows]
        if not values[0].dim():
            return torch.stack(values)
        padding = self.pad_id if name.endswith("_ids") else -1 if name == "sampling_mask" else 0
        return pad(values, padding, "left" if name.startswith("prompt_") else "right", self.pad_to_multiple_of)
