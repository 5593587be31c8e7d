"""The shapes of real models, as their makers' configurations give them. Nothing here needs a download."""

import transformers


def _qwen3(hidden, intermediate, layers, heads, tied=True):
    return transformers.Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        vocab_size=151_936,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40_960,
        tie_word_embeddings=tied,
    )


def _qwen3_5(hidden, intermediate, layers, heads, key_heads, linear_heads):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = {
        "vocab_size": 248_320,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": linear_heads,
        "max_position_embeddings": 262_144,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        "tie_word_embeddings": True,
    }
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": hidden}
    return transformers.Qwen3_5Config(
        architectures=["Qwen3_5ForConditionalGeneration"],
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=True,
    )


def _qwen3_30b_a3b():
    return transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        vocab_size=151_936,
        hidden_size=2048,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        max_position_embeddings=40_960,
    )


def _smolvlm():
    text = {"model_type": "llama", "vocab_size": 49_280, "hidden_size": 576, "intermediate_size": 1536}
    text |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    vision = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}
    return transformers.Idefics3Config(
        architectures=["Idefics3ForConditionalGeneration"],
        text_config=text | {"max_position_embeddings": 8192},
        vision_config=vision,
        scale_factor=4,
        pad_token_id=2,
    )


_SHAPES = {
    "Qwen3-0.6B": lambda: _qwen3(1024, 3072, 28, 16),
    "Qwen3-1.7B": lambda: _qwen3(2048, 6144, 28, 16),
    "Qwen3-4B": lambda: _qwen3(2560, 9728, 36, 32),
    "Qwen3-8B": lambda: _qwen3(4096, 12_288, 36, 32, tied=False),
    "Qwen3-30B-A3B": _qwen3_30b_a3b,
    "Qwen3.5-2B": lambda: _qwen3_5(2048, 6144, 24, 8, 2, 16),
    "Qwen3.5-4B": lambda: _qwen3_5(2560, 9216, 32, 16, 4, 32),
    "SmolVLM-256M-Instruct": _smolvlm,
}


def shape_of(name):
    """The configuration of a model, by its name on the Hub. The owner's name may be left out."""
    return _SHAPES[name.rpartition("/")[2]]()
