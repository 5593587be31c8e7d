"""What training takes of a card, counted from the real model on the `meta` device, which needs no weights.

The model is built and never run. Some versions of transformers would hand its empty tensors to a GPU's kernels.
"""

import copy
from typing import Any, NamedTuple

import torch
import transformers
from transformers.modeling_utils import set_zero3_state

from agentenv_trl.recipe.options import CHECKPOINTING, Options
from agentenv_trl.recipe.trainable import add_adapter, freeze_towers, weights_dtype

GIB = 2**30
CUDA_CONTEXT = 0.75 * GIB
_LOGITS = 0.75 * GIB  # TRL computes them in tiles of a fixed size.
_QUANTIZED_BYTES = 0.6
# vLLM measures what it needs besides its weights, on its largest batch and on the largest image that a tower takes.
# These allowances never decide its share of the card. They tell before the download whether it can start at all.
_VLLM_AT_WORK, _TOWER_AT_WORK = 1.25 * GIB, 1.25 * GIB
# The tests compare the next three figures with the peak of a real backward pass.
_HELD = 3  # A layer's backward pass holds this many numbers for each input and output of its matrices.
_HELD_BY_EXPERTS = 4  # They also hold sorted copies of their tokens.
_STATE_HELD = 0.2  # Without its own kernels, a recurrent layer holds this share of its state for each token.


class Footprint(NamedTuple):
    """All figures are bytes on one device."""

    trainer: float
    """The weights, their gradients and the optimizer's state, with CUDA's context and the logits."""
    learned_token: float
    """One token in the backward pass."""
    vllm: float
    """vLLM with no cache: its own copy of the weights, towers included, and its working memory."""
    cached_token: float
    state: float
    """What the recurrent layers keep for each rollout, however long it is."""

    def training(self, tokens: int) -> float:
        return self.trainer + tokens * self.learned_token

    def rollout(self, tokens: int) -> float:
        return self.state + tokens * self.cached_token

    def generation(self, rollouts: int, tokens: int) -> float:
        """Without vLLM, the trainer holds each rollout's cache, and may read all their prompts in one pass."""
        return self.trainer + rollouts * (self.rollout(tokens) + tokens * self.learned_token / 2)


def empty_policy(model_config: Any, options: Options, config: Any) -> Any:
    """The model as a run would train it, with its towers and its adapter."""
    dtype = (config.model_init_kwargs or {}).get("dtype")
    if dtype == "auto":
        dtype = model_config.dtype
    model = _empty_model(model_config, dtype or weights_dtype(options.use_peft, config), config)
    with torch.device("meta"), set_zero3_state():
        return add_adapter(model, options.lora_r) if options.use_peft else freeze_towers(model)


def _empty_model(model_config: Any, dtype: Any, config: Any) -> Any:
    model_config = copy.deepcopy(model_config)
    # As when the weights load, a model is built with the towers that its architecture has.
    name = (model_config.architectures or [""])[0]
    has_towers = type(model_config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and "ForCausalLM" not in name
    kind = transformers.AutoModelForImageTextToText if name and has_towers else transformers.AutoModelForCausalLM
    with torch.device("meta"), set_zero3_state():  # ZeRO-3 would otherwise shard it onto the cards as it is built.
        return kind.from_config(model_config, dtype=dtype, trust_remote_code=config.trust_remote_code)


def footprint(model: Any, config: Any) -> Footprint:
    """`model` is as it will be trained with `config`, on any device."""
    text, width = model.config.get_text_config(), 2 if config.bf16 or config.fp16 else 4
    layers = _decoder_layers(model)
    held = [width * _held(layer, text) + 4 * _STATE_HELD * _state(layer, text) for layer in layers]
    inputs = len(layers) * text.hidden_size * model.get_input_embeddings().weight.element_size()
    base = sum(weight.numel() for name, weight in model.named_parameters() if "lora_" not in name)
    split = config.vllm_tensor_parallel_size if config.use_vllm else 1
    return Footprint(
        trainer=_weights(model, config) / _shards(config) + CUDA_CONTEXT + _LOGITS,
        # Checkpointing keeps each layer's input, and runs one layer again at a time.
        learned_token=inputs + (max(held) if getattr(config, CHECKPOINTING) else sum(held)),
        vllm=width * base / split + _VLLM_AT_WORK + _TOWER_AT_WORK * (text is not model.config),
        cached_token=2 * width * max(1, sum(map(_key_size, _attention_layers(text)))) / split,
        state=4 * sum(_state(layer, text) for layer in layers) / split,
    )


def teacher_footprint(model_config: Any, config: Any) -> Footprint:
    """A teacher alone on a card. It has no gradients, so a pass holds one layer's numbers at a time."""
    model = _empty_model(model_config, weights_dtype(True, config), config)
    text, width = model.config.get_text_config(), 2 if config.bf16 or config.fp16 else 4
    layers = _decoder_layers(model)
    return Footprint(
        trainer=width * sum(weight.numel() for weight in model.parameters()) + CUDA_CONTEXT + _LOGITS,
        learned_token=width * max(_held(layer, text) for layer in layers),
        vllm=0,
        cached_token=2 * width * max(1, sum(map(_key_size, _attention_layers(text)))),
        state=4 * sum(_state(layer, text) for layer in layers),
    )


def beside_teacher(student: Footprint, teacher: Footprint, config: Any) -> Footprint:
    """The teacher's weights stay on the card. Its pass ends before the student's begins, so the larger one counts."""
    weights = (teacher.trainer - CUDA_CONTEXT - _LOGITS) / _shards(config)
    learned_token = max(student.learned_token, teacher.learned_token)
    return student._replace(trainer=student.trainer + weights, learned_token=learned_token)


def _shards(config: Any) -> int:
    """ZeRO-1 and ZeRO-2 keep the weights whole. What they save of the optimizer's state is left as a margin."""
    plugin = config.deepspeed_plugin
    sharded = config.distributed_state.distributed_type == "FSDP" or config.fsdp or (plugin and plugin.zero_stage == 3)
    return int(config.world_size) if sharded else 1


def _weights(model: Any, config: Any) -> float:
    is_quantized = "quantization_config" in (config.model_init_kwargs or {})
    has_reference = config.beta and not hasattr(model, "peft_config")
    # Embeddings and fused experts are no linear layers, and bitsandbytes leaves them as they are.
    linear = {id(each.weight) for each in _decoder_layers(model).modules() if isinstance(each, torch.nn.Linear)}
    total = 0.0
    for weight in model.parameters():
        size = weight.element_size()
        if weight.requires_grad:  # It has a gradient and Adam's two moments, and autocast makes a copy in 16 bits.
            size = 4 * size + 2 * (size == 4 and (config.bf16 or config.fp16))
        elif is_quantized and id(weight) in linear:
            size = _QUANTIZED_BYTES
        total += weight.numel() * (size + 4 * bool(has_reference))
    return total


def _decoder_layers(model: Any) -> Any:
    stacks = [each for each in model.get_decoder().modules() if isinstance(each, torch.nn.ModuleList)]
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))


def _held(layer: Any, text: Any) -> int:
    """The numbers that a layer's backward pass holds for one token. An adapter adds about as many as it saves."""
    chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
    numbers = 0
    for name, weight in layer.named_parameters():
        if weight.ndim == 3 and "experts" in name:
            numbers += _HELD_BY_EXPERTS * chosen * sum(weight.shape[1:])
        elif weight.ndim == 2 and "lora_" not in name and not name.endswith("bias"):
            numbers += _HELD * sum(weight.shape)
    return numbers


def _state(layer: Any, text: Any) -> int:
    """The numbers that a recurrent layer keeps: the last inputs of its convolution, and its state proper."""
    numbers = 0
    for convolution in (each for each in layer.modules() if isinstance(each, torch.nn.Conv1d)):
        numbers += convolution.weight.numel()
        if hasattr(text, "linear_num_value_heads"):
            numbers += text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim
        else:  # Mamba's families each have their own name for it, and LFM2 has none.
            sizes = (getattr(text, name, 0) for name in ("mamba_d_state", "ssm_state_size", "state_size"))
            numbers += convolution.out_channels * max(sizes)
    return numbers


def _attention_layers(text: Any) -> list[Any]:
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    each_layer = zip(getattr(text, "per_layer_config", None) or [text] * len(kinds), kinds, strict=False)
    return [layer for layer, kind in each_layer if kind not in ("linear_attention", "conv", "mamba")]


def _key_size(layer: Any) -> int:
    heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    return int(heads * (getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads))
