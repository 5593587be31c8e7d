"""The learning step on an agent's batch, beside `fast_learning=False`: SmolLM2-135M, with gradient checkpointing.

Two conversations have a prompt of 2,000 tokens and 12 turns. The template drops the reasoning of each turn before the
next, so each is a segment of its own. The turns are scripted, since only the learning step is timed. Both passes
use bf16 where the CPU has instructions for it, since the plain one is otherwise very slow.
"""

import os
import random
from contextlib import contextmanager
from functools import partial

import torch

from agentenv_trl import AgentEnv, Task, World
from agentenv_trl.recipe.options import CHECKPOINTING
from agentenv_trl.worlds.wordle import secret_words
from benchmarks.learning_step import ON_A_GPU, STEPS, apart, compare_learning, step
from benchmarks.smollm import HAS_BF16, MODEL, tool_tokenizer
from tests.support.training import make_trainer

PROMPT_TOKENS, TURNS = 2000, 12


class Chat(World):
    def score(self, reply):
        return random.Random(reply).random()


def words(seed, count):
    return " ".join(random.Random(seed).choices(secret_words(), k=count))


def script(view):
    seed = f"{view.row} {len(view.text)}"
    return f"<think>\n{words(seed, 16)}\n</think>\n\n{words(seed[::-1], 16)}"


@contextmanager
def conversations(fast_learning):
    tokenizer = tool_tokenizer()
    prompt = tokenizer.decode(tokenizer.encode(words(0, PROMPT_TOKENS))[:PROMPT_TOKENS])
    turns = [words(turn, 16) for turn in range(1, TURNS)]
    # A micro-batch holds one rollout, since the plain pass over two would not fit in memory.
    sizes = {"rollouts": 1, "gradient_accumulation_steps": 2, "steps": STEPS, "max_completion_length": 2048}
    settings = {"chat_template_kwargs": {}, CHECKPOINTING: True, "use_cpu": not torch.cuda.is_available()}
    settings |= {"bf16": HAS_BF16} | ON_A_GPU
    with AgentEnv.local(Chat, [Task(id="chat", prompt=prompt, turns=turns)]) as env:
        keywords = {"model": MODEL, "tokenizer": tokenizer, "trainer_kwargs": {"fast_learning": fast_learning}}
        yield (trainer := make_trainer(env, script, **keywords, **sizes, **settings))
    assert trainer.run.log["segments"] == TURNS


def main():
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    fast, plain = (apart(step, partial(conversations, fast_learning)) for fast_learning in (True, False))
    return all(compare_learning("an agent's batch", fast, plain, 5))


if __name__ == "__main__":
    raise SystemExit(not main())
