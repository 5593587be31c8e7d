"""Generation with transformers, beside TRL's `GRPOTrainer`: SmolLM2-135M, 16 Wordle games of six turns."""

import os

from agentenv_trl import AgentEnv
from benchmarks.figures import report
from benchmarks.smollm import GROUP, generate_batch, wordle_trainer


def measure(kind):
    """Seconds, mean turns, and the tokens that went through the model, padding included, to the floor."""
    with AgentEnv.local("wordle") as env:
        trainer, tokens = wordle_trainer(env, kind), []
        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
        seconds, prompts, completions, turns = generate_batch(trainer)
    floor = sum(map(len, prompts[::GROUP])) + sum(map(len, completions))
    return seconds, turns, sum(tokens) / floor


def main():
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    (theirs, their_turns, their_tokens), (ours, turns, tokens) = measure("trl"), measure("ours")
    print(f"turns in a game: {turns:.2f} (GRPOTrainer: {their_turns:.2f})")
    speed = f"{ours:.1f} s beside {theirs:.1f} s = {theirs / ours:.2f} x faster"
    met = [
        report("tokens run, to the floor", f"{tokens:.2f} (GRPOTrainer: {their_tokens:.2f})", "<= 1.3", tokens <= 1.3),
        report("generation time", speed, ">= 3 x", theirs / ours >= 3),
    ]
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main())
