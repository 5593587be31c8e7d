"""Models with random weights for the `gpu` benchmark, and a way to make one call a tool in every turn."""

import torch
import transformers

from agentenv_trl.recipe.trainable import add_adapter
from tests.support.shapes import shape_of
from tests.support.training import call, spell, tiny_tokenizer

TEMPLATES = {"Qwen3-1.7B": "qwen3", "Qwen3.5-2B": "qwen3_5_think"}
_CHOICES, _FREE_TOKENS = 8, 3
_OUTPUTS = ("o_proj", "out_proj", "down_proj")
_QUIET = 0.01
"""The layers' outputs are scaled by this. At full strength, a deep random model turns rounding errors into noise."""


def tokenizer_and_turn(name, boilerplate):
    """A tokenizer, and for each place in a turn, the tokens that may stand there. The first ends the prompt.

    Like a real call, the turn is mostly `boilerplate` tokens, with a few that differ between rollouts.
    """
    tokenizer = tiny_tokenizer(TEMPLATES[name])
    inside = spell(call("note", text="|"), tokenizer.chat_template).removeprefix("<tool_call>")
    opening, closing = inside.removesuffix("</tool_call>").split("|")
    fixed = [[f"[word{place}]"] for place in range(boilerplate)]
    free = [[f"[choice{place}.{choice}]" for choice in range(_CHOICES)] for place in range(_FREE_TOKENS)]
    places = [["<tool_call>"], [opening], *fixed, *free, [f"[end]{closing}"], ["</tool_call>"], [tokenizer.eos_token]]
    tokenizer.add_tokens([token for place in places[1:-2] for token in place])
    asked = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Go."}], **asked)
    return tokenizer, [prompt[-1:], *map(tokenizer.convert_tokens_to_ids, places)]


def _shrink(config, tokenizer):
    text = {"vocab_size": len(tokenizer), "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.1}
    if hasattr(config, "vision_config"):
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
        text |= {"linear_value_head_dim": 16, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
        config.vision_config.update({"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1})
    config.get_text_config().update({"layer_types": ["full_attention"] * 2} | text)


def random_model(name, tokenizer, device):
    """In bf16, and the same each time. On a CPU it is tiny."""
    config = shape_of(name)
    if device == "cpu":
        _shrink(config, tokenizer)
    config.get_text_config().update({"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id})
    # TRL looks for the context here when it is given a tokenizer and no processor.
    config.max_position_embeddings = config.get_text_config().max_position_embeddings
    has_tower = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        model = kind.from_config(config, dtype=torch.bfloat16)
        # As they are initialised, recurrent layers forget at once and add next to nothing, so a fault would not show.
        for part, weight in model.get_decoder().named_parameters():
            if part.endswith("A_log"):
                weight.uniform_(-6, -2)
            elif part.endswith("conv1d.weight"):
                weight.normal_(std=0.5)
            elif part.removesuffix(".weight").endswith(_OUTPUTS):
                weight.mul_(_QUIET)
        # With quiet layers, the tied output layer would be sure that each token repeats. Half of the signs flip.
        model.get_decoder().norm.weight.chunk(2)[1].sub_(2)
    return model


@torch.no_grad()
def make_it_play(model, turn):
    """Set a few weights so that each place of `turn` leads to the next, whatever came before it.

    Both trainers then really sample, through any sampler, and play games of the same length. Each place gets one
    coordinate of the hidden state, which only its tokens' embeddings set. A unit of the last MLP reads that coordinate,
    and answers with the next place's, so loudly that the tied output layer hears nothing else.
    """
    decoder, count = model.get_decoder(), len(turn)
    embeddings, last = decoder.embed_tokens.weight, decoder.layers[-1].mlp
    assert model.get_output_embeddings().weight is embeddings
    embeddings[:, :count] = 0
    for name, weight in decoder.named_parameters():
        if name.removesuffix(".weight").endswith(_OUTPUTS):
            weight[:count] = 0
    last.gate_proj.weight[:count] = last.up_proj.weight[:count] = last.down_proj.weight[:, :count] = 0
    for place, tokens in enumerate(turn):
        embeddings[tokens, place] = 40 / embeddings.size(1) ** 0.5  # The right tokens get a logit of 40.
        last.gate_proj.weight[place, place] = last.up_proj.weight[place, place] = 300
        last.down_proj.weight[min(place + 1, count - 1), place] = 300
    return model


def with_adapter(model, is_trained):
    """The recipes' adapter. A new one is half zeros, and would leave its other half without a gradient."""
    torch.manual_seed(0)
    model = add_adapter(model, 32)
    for name, weight in model.named_parameters() if is_trained else ():
        if "lora_B" in name:
            is_output = name.partition(".lora_B")[0].endswith(_OUTPUTS)
            torch.nn.init.normal_(weight, std=0.02 * (_QUIET if is_output else 1))
    return model
