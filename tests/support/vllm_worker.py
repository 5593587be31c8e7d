"""The worker of a vLLM server on a CPU, which reads its weights from a named pipe in place of NCCL."""

import os
import pickle
from pathlib import Path

import torch
from vllm.distributed.weight_transfer import nccl_engine
from vllm.model_executor.layers import utils
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.support.real_vllm import WEIGHT_PIPE, leave_unpacked


def receive(iterator, group, post_unpack_func, **nccl):
    """As with NCCL, only tensors travel. Their names come from the request, and their shapes must match it."""
    for (name, (shape, dtype)), tensor in zip(iterator, pickle.loads(group.read_bytes()), strict=True):
        assert (list(tensor.shape), tensor.dtype) == (shape, dtype), name
        post_unpack_func([(name, tensor)])


class PipeWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        utils.dispatch_cpu_unquantized_gemm = leave_unpacked
        nccl_engine.worker_init_process_group = lambda *args: Path(os.environ[WEIGHT_PIPE])
        nccl_engine.packed_nccl_broadcast_consumer = receive
        torch.accelerator.synchronize = lambda *args: None
        super().__init__(*args, **kwargs)
