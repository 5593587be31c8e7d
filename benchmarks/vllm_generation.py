"""Generation with colocated vLLM on both sides, and tools of uneven delay that take as long as generation.

It needs vLLM, so `make benchmarks` leaves it out: run `python -m benchmarks.vllm_generation` where vLLM is installed.
"As long as generation" is measured in both of its senses: for the average game, and for a whole batch in lockstep.
"""

import functools
import itertools
import os
import random
import time

import torch

from agentenv_trl import AgentEnv
from agentenv_trl.worlds.wordle import Wordle
from benchmarks.figures import report
from benchmarks.smollm import ROLLOUTS, TURNS, generate_batch, wordle_trainer
from tests.support.real_vllm import CPU_BUILD, LOCAL_ONLY, leave_unpacked

_rng = random.Random(0)
DELAYS = [[_rng.expovariate(1) for _ in range(TURNS - 1)] for _ in range(ROLLOUTS)]
SENSES = {
    "the average game's tools": sum(map(sum, DELAYS)) / ROLLOUTS,
    "the lockstep wait": sum(map(max, zip(*DELAYS, strict=True))),
}


class SlowWordle(Wordle):
    def __init__(self, delays):
        super().__init__()
        self.delays = next(delays)

    @functools.wraps(Wordle.guess)
    def guess(self, word: str) -> str:
        time.sleep(self.delays[len(self.calls) % len(self.delays)])
        return super().guess(word)


def share_one_engine():
    """Every trainer gets the same vLLM, which on a CPU takes longer to start than to measure."""
    from trl.generation import vllm_generation
    from vllm.model_executor.layers import utils

    start = vllm_generation.LLM
    if not torch.cuda.is_available():
        # Many CPUs have no instructions for 16 bits, vLLM's default.
        start = functools.partial(start, enforce_eager=True, dtype="float32")
        utils.dispatch_cpu_unquantized_gemm = leave_unpacked
    engines = []
    vllm_generation.LLM = lambda **options: engines[0] if engines else engines.append(start(**options)) or engines[0]


def seconds(kind, scale):
    delays = itertools.cycle([[scale * delay for delay in game] for game in DELAYS])
    with AgentEnv.local(SlowWordle, world_kwargs={"delays": delays}, tool_timeout=None) as env:
        taken, _, _, turns = generate_batch(wordle_trainer(env, kind, use_vllm=True, vllm_max_model_length=1024))
    print(f"{kind}, delays of {scale:.2f} s on average: {taken:.1f} s for {turns:.2f} turns a game", flush=True)
    return taken


def compare():
    os.environ.update(LOCAL_ONLY | ({} if torch.cuda.is_available() else CPU_BUILD), TRL_EXPERIMENTAL_SILENCE="1")
    share_one_engine()
    seconds("ours", 0)  # The first batch also warms vLLM up.
    generation, met = seconds("trl", 0), []
    for sense, unit in SENSES.items():
        theirs, ours = (seconds(kind, generation / unit) for kind in ("trl", "ours"))
        figure = f"{ours:.1f} s beside {theirs:.1f} s = {theirs / ours:.2f} x faster"
        met.append(report(f"{sense} = generation", figure, ">= 1.5 x", theirs / ours >= 1.5))
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not compare())
