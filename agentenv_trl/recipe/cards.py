"""A machine with several GPUs: a process for each where the command can be started again, and otherwise one card."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch
from accelerate.utils import check_cuda_p2p_ib_support

_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 30
_SAVING_SECONDS = 600  # At a signal the ranks write a checkpoint, which for a large model takes minutes.
# `accelerate launch` sets the last one even where it was asked for a single process.
_SET_BY_LAUNCHERS = ("LOCAL_RANK", "WORLD_SIZE", "ACCELERATE_USE_CPU")


def processes_wanted(given: Mapping[str, Any]) -> int:
    """One for each visible card, unless a launcher or the `given` settings have said where to train."""
    is_placed = given.get("use_cpu") or "device_map" in (given.get("model_init_kwargs") or {})
    if is_placed or sys.platform != "linux" or any(name in os.environ for name in _SET_BY_LAUNCHERS):
        return 1
    return max(1, torch.cuda.device_count())  # Counting them takes none of their memory.


def start_again(processes: int, uses_server: bool) -> int:
    """Run this process's command as that many ranks, and return the exit code. The first to fail ends the others.

    `torchrun` would do the same, but its rendezvous listens on every address of the machine.
    """
    print(f"Training on {processes} GPUs, with a process for each. CUDA_VISIBLE_DEVICES=0 would use one.", flush=True)
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    defaults = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // processes))}
    if not uses_server:  # A vLLM server may be on another machine, and NCCL sends it the weights.
        defaults |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": _LOOPBACK}
    shared = {**defaults, **os.environ, "MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(store.port)}
    shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    command = [sys.executable, *sys.orig_argv[1:]]
    ranks = [
        subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(processes))
    ]

    def kill() -> None:
        for rank in ranks:
            rank.kill()

    def stop(grace: float) -> None:
        for rank in ranks:
            rank.terminate()
        # A rank that waits for another inside NCCL never gets to run its handler.
        killer = threading.Timer(grace, kill)
        killer.daemon = True
        killer.start()

    def on_signal(number: int, frame: Any) -> None:
        stop(_GRACE_SECONDS if received else _SAVING_SECONDS)
        received.append(number)

    received: list[int] = []
    signal.signal(signal.SIGTERM, on_signal)
    signal.signal(signal.SIGINT, on_signal)
    with ThreadPoolExecutor(processes) as waiters:
        ended = as_completed(waiters.submit(rank.wait) for rank in ranks)
        code = next(filter(None, (each.result() for each in ended)), 0)
        stop(_GRACE_SECONDS)
    if code and received:
        return 128 + received[0]
    return code if code >= 0 else 128 - code


def allow_several_cards() -> None:
    """accelerate refuses to start beside two cards of the RTX 4000 series without these, which its launcher sets."""
    if torch.cuda.device_count() > 1 and not check_cuda_p2p_ib_support():
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def keep_to_one_card(config: Any) -> None:
    """transformers would copy the model to every visible card in this one process, which TRL refuses."""
    vars(config)["_n_gpu"] = min(config.n_gpu, 1)
