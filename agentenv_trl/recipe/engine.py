"""vLLM's life in this process: whether it can be imported, and giving back what it took."""

import gc
import importlib.util
import os
import sys
from functools import cache
from typing import Any

import torch

from agentenv_trl.utils import trl_helpers

# TRL and vLLM set these for a colocated engine. Left behind, they make the next trainer take itself for one of several.
_RENDEZVOUS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "VLLM_ENABLE_V1_MULTIPROCESSING")


@cache
def vllm_problem() -> str | None:
    """Why vLLM cannot be used, if so. Call this before importing a trainer: TRL's imports any vLLM that it finds."""
    if importlib.util.find_spec("vllm") is None:
        return 'it is not installed (pip install "trl[vllm]")'
    try:
        trl_helpers.load("VLLMGeneration")
    except Exception as error:  # A build for another CUDA or another torch can raise anything.
        sys.modules["vllm"] = None  # type: ignore[assignment]  # This is Python's way to mark a package as absent.
        return f"it is installed, but importing it raised {type(error).__name__}: {error}"
    return None


def rendezvous() -> dict[str, str]:
    return {name: os.environ[name] for name in _RENDEZVOUS if name in os.environ}


def stop_vllm(generation: Any, rendezvous_before: dict[str, str], several_ranks: bool) -> None:
    """Put the process back as it was before vLLM. `generation` is `None` if the engine failed half-way to its start."""
    client, llm = trl_helpers.vllm_handles(generation)
    if client:
        client.close_communicator()  # Its port is the one that the next run will ask for.
    # A whole shutdown ends the process group too, which on several ranks is accelerate's.
    if llm:
        (llm.llm_engine.model_executor if several_ranks else llm.llm_engine.engine_core).shutdown()
    if state := sys.modules.get("vllm.distributed.parallel_state"):
        (state.destroy_model_parallel if several_ranks else state.cleanup_dist_env_and_memory)()
    gc.unfreeze()  # vLLM freezes every object that is alive when it starts, the policy among them.
    for name in rendezvous():
        del os.environ[name]
    os.environ.update(rendezvous_before)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
