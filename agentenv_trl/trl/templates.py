"""Chat templates: one that can call tools, the one that GRPO trains on, and the tokens that they reserve."""

import json
import re
from collections.abc import Callable
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from trl import chat_template_utils

from agentenv_trl.core.content import ZERO_WIDTH_SPACE
from agentenv_trl.core.errors import SetupError, logger

_CHATML_END = "<|im_end|>"


def ensure_tool_template(tokenizer: Any) -> bool:
    """Give a tokenizer a template with tool calls if it has none, with a notice. Returns whether it did.

    No token is added, so the model needs no new embeddings, and LoRA works as it is.
    """
    if chat_template_utils.supports_tool_calling(tokenizer):
        return False
    if tokenizer.eos_token is None:
        raise SetupError(
            "This tokenizer has no chat template for tools, and no `eos_token` to build one with. Set one."
        )
    set_tool_template(tokenizer)
    logger.warning(
        "%s has no chat template for tool calls, so it gets Qwen3's. It has never seen that format: "
        "give it a warm start before GRPO, and save the tokenizer with the model.",
        tokenizer.name_or_path or "This tokenizer",
    )
    return True


def tokenizer_with_tools(model: Any, given: Any, args: Any) -> Any:
    """The `processing_class` for a trainer. `None` leaves it to TRL, where the model's own can call tools."""
    if given is not None:
        if isinstance(given, PreTrainedTokenizerBase):
            ensure_tool_template(given)
        return given
    tokenizer = AutoTokenizer.from_pretrained(
        model if isinstance(model, str) else model.config.name_or_path,
        revision=(getattr(args, "model_init_kwargs", None) or {}).get("revision"),
        trust_remote_code=getattr(args, "trust_remote_code", False),
        padding_side="left",
    )
    return tokenizer if ensure_tool_template(tokenizer) else None


def set_tool_template(tokenizer: Any) -> None:
    """Qwen3's template without thinking, in the form that TRL trains on."""
    tokenizer.chat_template = chat_template_utils.qwen3_instruct_2507_training_chat_template
    chat_template_utils.add_response_schema(tokenizer)
    if _CHATML_END not in tokenizer.get_added_vocab():
        end = tokenizer.eos_token
        tokenizer.chat_template = tokenizer.chat_template.replace(_CHATML_END, end)
        old, new = (json.dumps(re.escape(token))[1:-1] for token in (_CHATML_END, end))
        tokenizer.response_template = json.loads(json.dumps(tokenizer.response_template).replace(old, new))


def training_template(tokenizer: Any) -> str | None:
    """The template that `GRPOTrainer` renders with, or `None` for the tokenizer's own."""
    if chat_template_utils.is_chat_template_prefix_preserving(tokenizer):
        return None
    template: str | None = chat_template_utils.get_training_chat_template(tokenizer)
    return template


def control_token_defuser(tokenizer: Any) -> Callable[[str], str]:
    """Breaks up this tokenizer's own control tokens, whatever their shape. Episodes see to the common shapes."""
    template = str(tokenizer.chat_template)
    tokens = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if len(token.content.strip()) > 1 and (token.special or token.content in template)
    ]
    pattern = re.compile("|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens) or "(?!)")
    return lambda text: pattern.sub(lambda match: match[0] + ZERO_WIDTH_SPACE, text)
