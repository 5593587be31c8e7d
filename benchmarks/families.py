"""Each newer family of models beside TRL's `GRPOTrainer`, on one group of 8 Wordle games of six turns.

The models are about as large as SmolLM2-135M, have its vocabulary, and keep the proportions of their families. Their
weights are random, so in both trainers each draw is held to the tokens of a valid guess.
"""

import os
import sys
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from agentenv_trl import AgentEnv
from agentenv_trl.sampling.transformers import Distribution
from agentenv_trl.worlds.wordle import secret_words
from benchmarks.figures import report
from benchmarks.learning_step import ON_A_GPU, STEPS, Graded, apart, compare_learning, step
from benchmarks.smollm import GROUP, generate_batch, tool_tokenizer, wordle_trainer
from tests.support.training import call, spell

SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "tie_word_embeddings": True}
SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
WINDOW = {"sliding_window": 128}
FAMILIES = {
    "qwen3_5_text": {
        "num_hidden_layers": 24,
        "linear_num_key_heads": 9,
        "linear_num_value_heads": 9,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [3, 3, 2]},
    },
    "lfm2": {
        "layer_types": ["conv", "conv", "full_attention"] * 9,
        "num_hidden_layers": 27,
        "block_auto_adjust_ff_dim": False,
    },
    "gemma2": WINDOW,
    "gemma4_text": {
        **WINDOW,
        "num_hidden_layers": 24,
        "num_kv_shared_layers": 12,
        "global_head_dim": 128,
        "vocab_size_per_layer_input": 49152,
        "hidden_size_per_layer_input": 16,
    },
    "gpt_oss": {
        **WINDOW,
        "num_hidden_layers": 12,
        "intermediate_size": 576,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3_moe": {"num_hidden_layers": 16, "moe_intermediate_size": 192, "num_experts": 16, "num_experts_per_tok": 4},
}


def build(family, tokenizer):
    torch.manual_seed(0)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None}
    tokens |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    # PyTorch's attention cannot soft-cap, so on a CPU TRL has only this one for Gemma 2.
    attention = {"attn_implementation": "eager"} if family == "gemma2" else {}
    config = AutoConfig.for_model(family, **SIZES | tokens | FAMILIES[family])
    return AutoModelForCausalLM.from_config(config, **attention)


class ValidGuesses:
    """Leaves a score only to the tokens that go on with a call of `guess`."""

    def __init__(self, tokenizer):
        encode = partial(tokenizer.encode, add_special_tokens=False)
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True)
        turn_start, self.allowed = prompt["input_ids"][-3:], defaultdict(set)
        for word in secret_words():
            ids = encode(spell(call("guess", word=word), tokenizer.chat_template) + tokenizer.eos_token)
            for end, token in enumerate(ids):
                self.allowed[(*turn_start, *ids[:end])].add(token)
        self.longest = max(map(len, self.allowed))

    def __call__(self, histories, scores):
        for history, row in zip(histories, scores := scores.clone(), strict=True):
            recent = torch.as_tensor(history[-self.longest :]).tolist()
            turns = (tuple(recent[start:]) for start in range(len(recent)))
            if turn := next((each for each in turns if each in self.allowed), None):
                row[list(self.allowed[turn])] += 1000
        return scores


@contextmanager
def family_step(family, kind):
    model, valid = build(family, tokenizer := tool_tokenizer()), ValidGuesses(tokenizer)
    if kind == "trl":
        model.generate = partial(model.generate, logits_processor=[valid])
    with (
        AgentEnv.local(Graded, world_kwargs={"equal": 0}) as env,
        mock.patch.object(Distribution, "_scores", lambda _, scores, histories: valid(histories, scores)),
    ):
        yield (trainer := wordle_trainer(env, kind, model, rollouts=GROUP, steps=STEPS, temperature=1.0, **ON_A_GPU))
    assert all(rollout.results for rollout in trainer.run.rollouts), "the draws were not held to valid guesses"


def to_the_floor(tokens, prompts, completions):
    """The floor is the group's prompt once, and each later token once."""
    return tokens / (len(prompts[0]) + sum(map(len, completions)))


def generation_of_trl(family):
    with family_step(family, "trl") as trainer:
        tokens = []
        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
        seconds, prompts, completions, _ = generate_batch(trainer)
    return seconds, to_the_floor(sum(tokens), prompts, completions), trainer.model.num_parameters()


def main():
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    met = []
    for family in sys.argv[1:] or FAMILIES:
        ours = apart(step, partial(family_step, family, "ours"))
        theirs = apart(step, partial(family_step, family, "trl"), ours.batches)
        seconds, their_tokens, parameters = apart(generation_of_trl, family)
        tokens = to_the_floor(ours.generated, *ours.batches[-1]["generated"][:2])
        print(
            f"{family}: {parameters / 1e6:.0f}M weights, step {ours.whole:.1f} s beside {seconds + theirs.whole:.1f} s"
        )
        figure = f"{tokens:.2f} (GRPOTrainer: {their_tokens:.2f})"
        met.append(report(f"{family}: tokens run in generation, to the floor", figure, "<= 1.3", tokens <= 1.3))
        met += compare_learning(family, ours, theirs, 1.6)
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main())
