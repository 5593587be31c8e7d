"""A trainer's model cards may be published, so they name a base only if it is on the Hub."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from transformers import Trainer

_LINK_TO_NO_BASE = "[None](https://huggingface.co/None)"


class HidesLocalBase(Trainer):  # type: ignore[misc]
    """For a base in a folder, peft's card would have its path, and TRL's would call it None."""

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save and hasattr(self.model, "peft_config"):
            self._hide_local_base(output_dir or self.args.output_dir)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            self._hide_local_base(self.args.output_dir)

    def _hide_local_base(self, folder: str) -> None:
        base, path = self.model.config.name_or_path, Path(folder, "README.md")
        if path.exists() and (not base or os.path.isdir(base)):
            card = ModelCard.load(path)
            card.data.base_model = None
            card.data.tags = [tag for tag in card.data.tags or () if not tag.startswith("base_model:")]
            card.text = card.text.replace(_LINK_TO_NO_BASE, "a local model")
            card.save(path)
