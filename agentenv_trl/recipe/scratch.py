"""A policy small enough to learn on two CPU cores, with a tokenizer made for the games at hand."""

import random
import re
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from agentenv_trl.chat.templates import set_tool_template
from agentenv_trl.core.episode import Episode
from agentenv_trl.inspect.guessing import RandomPolicy
from agentenv_trl.rollout.loop import Policy
from agentenv_trl.trl.warm_start import Demonstration

_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_SAMPLE_GAMES = 1000
_COMMON = 0.04
"""Text that stands in this share of the games becomes one token, so a prompt that never changes costs only a few."""


def play_at_random(episode: Episode, rng: random.Random) -> Policy:
    """Where a world has no expert, a few random calls at least teach a new policy to write one."""
    return RandomPolicy(episode.tools, rng, calls=rng.randint(1, 4))


def scratch_tokenizer(games: Sequence[Demonstration]) -> Any:
    games = games[:_SAMPLE_GAMES]
    renderer = _wrapped(_byte_level_bpe([], 1))
    texts = [renderer.apply_chat_template(game["messages"], tools=game["tools"], tokenize=False) for game in games]
    controls = re.compile("|".join(map(re.escape, _SPECIAL + _TAGS)))
    pieces = [piece for text in texts for piece in controls.split(text)]
    return _wrapped(_byte_level_bpe(pieces, max(2, round(_COMMON * len(games)))))


def _byte_level_bpe(texts: list[str], min_frequency: int) -> Any:
    tokenizer = Tokenizer(models.BPE())
    whole_text = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), whole_text])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=4000,
        min_frequency=min_frequency,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _wrapped(bpe: Any) -> Any:
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    tokenizer.add_tokens(_TAGS)
    set_tool_template(tokenizer)
    return tokenizer


def scratch_model(tokenizer: Any) -> Any:
    """With tied embeddings or the usual, smaller initial weights, a model of this size stays at chance."""
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=32,
        max_position_embeddings=8192,
        tie_word_embeddings=False,
        initializer_range=0.08,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return Qwen3ForCausalLM(config)
