"""Tiny models of the families that are treated differently."""

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Gemma4Config,
    Gemma4ForConditionalGeneration,
    Qwen3_5Config,
    Qwen3_5ForConditionalGeneration,
)

_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.5}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
_DELTA_NET |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA_NET |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 0, 0]}}
FAMILIES = {
    "llama": {},
    "qwen3": {"use_sliding_window": True, **_SLIDING},
    "mistral": {},
    "gemma2": {**_SLIDING, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 2},
    "gemma3_text": _SLIDING,
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": _SLIDING["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 4,
    },
    "gpt_oss": {**_SLIDING, "num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5},
    "qwen3_moe": _EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 8},
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 0,
        "mamba_n_heads": 2,
        "mamba_d_state": 4,
        "mamba_chunk_size": 32,
        "shared_intermediate_size": 16,
    },
}
"""What each has beyond Llama: windows, soft-capping, shared keys, sinks, experts, or a kind of recurrent layer."""


def tiny(kind, vocab_size, window=40, **options):
    """TRL counts left padding as positions, which rounds the rotary angles differently. Larger weights amplify that."""
    torch.manual_seed(0)
    sizes = {"vocab_size": vocab_size, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.1}
    sizes |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None} | FAMILIES.get(kind, {})
    if kind == "mistral" or "sliding_attention" in sizes.get("layer_types", ()):
        sizes["sliding_window"] = window
    if kind == "gemma4_text":
        sizes["vocab_size_per_layer_input"] = vocab_size
    attention = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    return _remembering(AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | options), **attention))


def _remembering(model):
    """With its first weights, a recurrent state fades within a token, and so would hide a wrong one."""
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            torch.nn.init.uniform_(weight, -2, -1)
    return model


def tiny_qwen3_5(tokenizer):
    """A text model inside a vision model, with one layer of linear attention and one of full attention."""
    torch.manual_seed(0)
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 32}
    return _remembering(Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text, vision_config=vision)))


def tiny_gemma4(tokenizer):
    """The class that real checkpoints load, with a vision tower and an audio tower."""
    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = {**tower, "intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 16}
    text, audio = tiny("gemma4_text", len(tokenizer)).config, {**tower, "output_proj_dims": 16}
    return Gemma4ForConditionalGeneration(Gemma4Config(text_config=text, vision_config=vision, audio_config=audio))
