"""SmolLM2-135M-Instruct, taught just enough to make six Wordle calls in a row, and a timer for generation."""

import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentenv_trl import AgentEnv, ensure_tool_template, expert_dataset
from agentenv_trl.worlds.wordle import Wordle, secret_words
from tests.support.training import make_trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).parents[1] / "outputs/benchmarks/smollm2"
TURNS, ROLLOUTS, GROUP = 6, 16, 8
HAS_BF16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
"""Whether this CPU has instructions for bf16. Without them, bf16 is slower than float32."""


class Aimless(Wordle):
    def expert(self, rng):
        while True:
            yield "guess", {"word": rng.choice(secret_words())}


def taught_model():
    """The model's folder. Teaching takes a few minutes, once."""
    if not (FOLDER / "model.safetensors").exists():
        tokenizer = tool_tokenizer()
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        with AgentEnv.local(Aimless) as env:
            for game in expert_dataset(env, tokenizer, 24).select_columns(["input_ids", "labels"]):
                model(**{name: torch.tensor([ids]) for name, ids in game.items()}).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        tokenizer.save_pretrained(FOLDER)
        model.save_pretrained(FOLDER)
    return str(FOLDER)


def tool_tokenizer():
    ensure_tool_template(tokenizer := AutoTokenizer.from_pretrained(MODEL, padding_side="left"))
    return tokenizer


def wordle_trainer(env, kind, model=None, **config):
    """Both kinds generate six turns at most. TRL counts the five that follow a result."""
    sizes = {"rollouts": ROLLOUTS, "num_generations": GROUP, "max_tool_calling_iterations": TURNS - 1}
    config = {"temperature": 0.7, "max_completion_length": 512, "use_cpu": not torch.cuda.is_available(), **config}
    return make_trainer(env, None, kind, model=model or taught_model(), tokenizer=tool_tokenizer(), **sizes | config)


class _GeneratedError(Exception):
    """Leaves the step before it scores and learns."""


def generate_batch(trainer):
    """The seconds that one batch takes to generate, its prompts' and completions' ids, and its mean turns."""
    generate, found = type(trainer)._generate, []

    def timed(prompts):
        started = time.perf_counter()
        prompt_ids, completion_ids, _, completions, *_ = generate(trainer, prompts)
        turns = sum(message["role"] == "assistant" for each in completions for message in each) / len(prompts)
        found.extend([time.perf_counter() - started, prompt_ids, completion_ids, turns])
        raise _GeneratedError

    trainer._generate = timed
    trainer.model.train()
    try:
        trainer._generate_and_score_completions(next(iter(trainer.get_train_dataloader())))
    except _GeneratedError:
        return found
