"""Finds a warm start that another run has made. One is taken only if all that it was made from is known by content."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers.utils import CONFIG_NAME, cached_file, extract_commit_hash, find_adapter_config_file

from agentenv_trl.core.errors import SetupError
from agentenv_trl.recipe.folder import OUTPUTS
from agentenv_trl.runs.digests import files_digest
from agentenv_trl.runs.identity import weights_digest
from agentenv_trl.runs.summaries import read_summary
from agentenv_trl.runs.user_code import digest
from agentenv_trl.trl.distributed import on_any_rank

WARM_START = "warm_start"
_TENSORS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def model_content(name: str, weights: str | None, revision: str | None = None) -> str | None:
    """Stands for all that a model is loaded from, or is `None` if that is unknown. All ranks get the same answer.

    `weights` is a folder's `weights_digest`, which takes too long to work out twice.
    """
    content = None
    if PartialState().is_main_process:
        with contextlib.suppress(OSError, ValueError):  # Loading the model will say what is wrong with it.
            content = _content(name, weights, revision)
    return on_any_rank(content)


def _content(name: str, weights: str | None, revision: str | None) -> str | None:
    adapter_file = find_adapter_config_file(name)
    if os.path.isdir(name):
        files = [*Path(name).iterdir(), *Path(name).glob("additional_chat_templates/*")]
        rest = {file.name: files_digest(file) for file in files if file.is_file() and file.suffix not in _TENSORS}
        parts = [weights or weights_digest(name), digest(sorted(rest.items()))]
    else:
        parts = [extract_commit_hash(adapter_file or cached_file(name, CONFIG_NAME, revision=revision), None)]
    if adapter_file:
        adapter = json.loads(Path(adapter_file).read_bytes())
        parts.append(_content(adapter["base_model_name_or_path"], None, revision or adapter.get("revision")))
    return digest(parts) if all(parts) else None


def made_before(key: str) -> tuple[Path, dict[str, Any]] | None:
    """The warm start with this key of a run in the default place, and its record. All ranks get the same answer."""
    found = None
    for made in Path(OUTPUTS).glob(f"*/{WARM_START}") if PartialState().is_main_process else ():
        with contextlib.suppress(SetupError):  # Another program's folder may lie there too.
            if (record := read_summary(made.parent).get(WARM_START, {})).get("key") == key:
                found = made, record
                break
    return on_any_rank(found)
