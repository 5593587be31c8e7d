"""How often a checkpoint is due by the clock, and what tells a whole one from one that a kill has torn."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from agentenv_trl.core.errors import SetupError

STATE = "trainer_state.json"


def check_save_minutes(minutes: float) -> None:
    if not (isinstance(minutes, int | float) and minutes >= 0):
        raise SetupError(f"`save_minutes` is the time between checkpoints, or 0 for no such saves, not {minutes!r}.")


def last_whole_checkpoint(output_dir: str | Path, say: Callable[[str], None] = lambda text: None) -> str | None:
    folders = Path(output_dir).glob("checkpoint-*")
    steps = {int(end): folder for folder in folders if (end := folder.name.rpartition("-")[2]).isdecimal()}
    for step in sorted(steps, reverse=True):
        if not (damage := damage_to(steps[step])):
            return str(steps[step])
        say(f"Passing over {steps[step]}: {damage}.")
    return None


def step_of(checkpoint: str | Path) -> int:
    return int(json.loads(Path(checkpoint, STATE).read_bytes())["global_step"])


def damage_to(checkpoint: Path) -> str | None:
    """A kill tears the file that was being written. A full disk or an unfinished copy can tear any of them."""
    try:
        step_of(checkpoint)
    except (OSError, ValueError, LookupError, TypeError):
        return f"{STATE} is missing or cut short"
    weights = ("*.safetensors", "*_model*.bin", "*/")  # FSDP and DeepSpeed keep their shards in folders
    if not any(any(checkpoint.glob(pattern)) for pattern in weights):
        return "it has no weights"
    return next((f"{file.name} is cut short" for file in sorted(checkpoint.iterdir()) if not _is_whole(file)), None)


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")  # This compares the header with the file's size.
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
    except (SafetensorError, OSError, ValueError):
        return False
    return file.suffix not in (".pt", ".pth", ".bin") or zipfile.is_zipfile(file)
