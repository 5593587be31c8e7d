"""Run by `test_under_vllm.py` on each of two processes: two runs in turn, each with a real vLLM of its own."""

import functools
import sys

import torch
from trl.generation import vllm_generation
from vllm.model_executor.layers import utils

from agentenv_trl import AgentEnv
from agentenv_trl.recipe import Run, configure
from agentenv_trl.worlds.wordle import reduced_tasks
from tests.support.real_vllm import gpus, leave_unpacked
from tests.support.recipes import SMALL

if __name__ == "__main__":
    vllm_generation.LLM = functools.partial(vllm_generation.LLM, enforce_eager=True, dtype="float32")
    if not gpus():
        utils.dispatch_cpu_unquantized_gemm = leave_unpacked
    settings = SMALL | {"model_name_or_path": "scratch", "output_dir": sys.argv[1], "use_cpu": not gpus()}
    for _ in range(2):
        options, config = configure("test", use_vllm=True, vllm_fallback=False, **settings)
        with AgentEnv.local("wordle", reduced_tasks()) as env, Run(env, options, config) as run:
            run.warm_start()
            run.evaluate("before")
        torch.distributed.barrier()
