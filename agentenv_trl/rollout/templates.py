"""Chat templates: one that can call tools, the one that GRPO trains on, and the tokens that they reserve."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError
from trl import chat_template_utils

from agentenv_trl.core.content import ZERO_WIDTH_SPACE
from agentenv_trl.core.errors import SetupError, logger

_CHATML_START, _CHATML_END = "<|im_start|>", "<|im_end|>"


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


def set_tool_template(tokenizer: Any) -> None:
    """Qwen3's template without thinking, in the form that TRL trains on, with the model's own first and last token."""
    opening = "{{- bos_token }}" if _starts_with_bos(tokenizer) else ""
    tokenizer.chat_template = chat_template_utils.qwen3_instruct_2507_training_chat_template
    chat_template_utils.add_response_schema(tokenizer)  # TRL knows a template only by its exact text.
    tokenizer.chat_template = opening + tokenizer.chat_template
    if _CHATML_END not in tokenizer.get_added_vocab():
        end = tokenizer.eos_token
        tokenizer.chat_template = tokenizer.chat_template.replace(_CHATML_END, end)
        old, new = (json.dumps(re.escape(token))[1:-1] for token in (_CHATML_END, end))
        tokenizer.response_template = json.loads(json.dumps(tokenizer.response_template).replace(old, new))


def _starts_with_bos(tokenizer: Any) -> bool:
    """Whether the model was trained on text that starts with its BOS token. Gemma writes nonsense without it."""
    if tokenizer.bos_token in (None, _CHATML_START):
        return False
    if tokenizer.chat_template is None:
        return bool(tokenizer.encode("")[:1] == [tokenizer.bos_token_id])
    for content in ("?", [{"type": "text", "text": "?"}]):  # A vision model's template may take only the second form.
        with contextlib.suppress(TemplateError, TypeError):
            text = tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
            return bool(text.lstrip().startswith(tokenizer.bos_token))
    return False


def set_parser(processing_class: Any) -> None:
    """Give the tokenizer TRL's parser for its chat template, unless it has a parser already."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if not has_parser(tokenizer):
        try:
            chat_template_utils.add_response_schema(processing_class)
        except ValueError as error:
            raise SetupError(
                f"TRL cannot parse the tool calls of {tokenizer.name_or_path or 'this model'}, since it does not know "
                "its chat template. Choose another model, or set `tokenizer.response_template` as transformers' page "
                "on response parsing describes. `tokenizer.chat_template = None` gives it Qwen3's format instead."
            ) from error


def has_parser(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None))


def training_template(processing_class: Any) -> str | None:
    """The template that `GRPOTrainer` renders with, or `None` for the model's own."""
    if chat_template_utils.is_chat_template_prefix_preserving(processing_class):
        return None
    try:
        template: str | None = chat_template_utils.get_training_chat_template(processing_class)
    except ValueError as error:
        raise SetupError(f"TRL cannot train on this model's chat template with tools: {error}") from error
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
