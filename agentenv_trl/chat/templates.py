"""Chat templates: one that can call tools, the one that GRPO trains on, and the tokens that they reserve."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from jinja2 import TemplateError
from trl import add_response_schema, get_training_chat_template, supports_tool_calling

from agentenv_trl.chat.parsers import correct_parser
from agentenv_trl.core.content import ZERO_WIDTH_SPACE, assistant_message
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.core.images import pictures_of, with_pictures
from agentenv_trl.utils.trl_helpers import (
    is_chat_template_prefix_preserving,
    qwen3_instruct_2507_training_chat_template,
    shipped_chat_templates,
)

_CHATML_START, _CHATML_END = "<|im_start|>", "<|im_end|>"


def ensure_tool_template(tokenizer: Any) -> bool:
    """Make a tokenizer write and read tool calls. Returns whether it had no template for them, and so got Qwen3's.

    No token is added, so the model needs no new embeddings, and LoRA works as it is.
    """
    borrowed = borrow_tool_template(tokenizer)
    with contextlib.suppress(SetupError):  # A world with no tools needs no parser, and a trainer that does will say so.
        set_parser(tokenizer)
    return borrowed


def has_tool_template(processor: Any) -> bool:
    """A processor is given each text as a list of blocks, which a template that it has borrowed would drop."""
    if not supports_tool_calling(processor):
        return False
    message = {"role": "user", "content": [{"type": "text", "text": "probe"}]}
    return "probe" in processor.apply_chat_template([message], tokenize=False)


def borrow_tool_template(tokenizer: Any) -> bool:
    if supports_tool_calling(tokenizer):
        return False
    if tokenizer.eos_token is None:
        raise SetupError(
            "This tokenizer has no chat template for tools, and no `eos_token` to build one with. Set one."
        )
    set_tool_template(tokenizer)
    logger.warning(
        "%s has no chat template for tool calls, so it gets Qwen3's. It has never seen that format: "
        "give it a warm start before GRPO, from an expert or `train --teacher`, and save the tokenizer with the model.",
        tokenizer.name_or_path or "This tokenizer",
    )
    return True


def set_tool_template(tokenizer: Any) -> None:
    """Qwen3's template without thinking, in the form that TRL trains on, with the model's own first and last token."""
    opening = "{{- bos_token }}" if _starts_with_bos(tokenizer) else ""
    tokenizer.chat_template = qwen3_instruct_2507_training_chat_template
    add_response_schema(tokenizer)  # TRL knows a template only by its exact text.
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
    """Give the tokenizer TRL's parser for its chat template, unless it has one already, and correct that parser."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if not has_parser(tokenizer):
        tokenizer.response_template = _known_parsers()[_nearest_known(processing_class)]
        if not (has_parser(tokenizer) and (_is_known(processing_class) or _reads_back(processing_class))):
            tokenizer.response_template = None
            raise SetupError(
                f"TRL cannot parse the tool calls of {tokenizer.name_or_path or 'this model'}, since it does not know "
                "their format. Choose another model, or set `tokenizer.response_template` as transformers' page "
                "on response parsing describes. `tokenizer.chat_template = None` gives it Qwen3's format instead."
            )
    correct_parser(tokenizer, str(processing_class.chat_template))


def has_parser(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None))


def _reads_back(processing_class: Any) -> bool:
    """Whether the parser understands a call and a reply, as this chat template writes them."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    for message in (assistant_message(calls=[("probe", {"key": "value"})]), assistant_message("probe")):
        try:
            text = processing_class.apply_chat_template([{"role": "user", "content": "?"}, message], tokenize=False)
            parsed = tokenizer.parse_response("", prefix=text)  # The parser reads the last turn of its prefix.
        except TypeError:  # DeepSeek's own templates cannot render a call. The renderer names the fix for that.
            continue
        except (TemplateError, ValueError):
            return False
        field = "tool_calls" if "tool_calls" in message else "content"
        if parsed.get(field) != message[field]:
            return False
    return True


@functools.cache
def _known_parsers() -> dict[str, Any]:
    """Each template that TRL ships, with its parser or `None`. TRL recognises none that differs by a word."""
    parsers: dict[str, Any] = {}
    for template in shipped_chat_templates():
        holder = SimpleNamespace(chat_template=template, response_template=None)
        with contextlib.suppress(ValueError):
            add_response_schema(holder)
        parsers[template.removesuffix("\n")] = holder.response_template  # Jinja drops a last line break.
    return parsers


def _is_known(processing_class: Any) -> bool:
    return str(processing_class.chat_template).removesuffix("\n") in _known_parsers()


def _nearest_known(processing_class: Any) -> str:
    """The template of TRL's from which this one was most likely made."""
    template = str(processing_class.chat_template).removesuffix("\n")
    if template in _known_parsers():
        return template
    words = set(template.split())
    parsed = (known for known, parser in _known_parsers().items() if parser is not None)
    return min(parsed, key=lambda known: len(words ^ set(known.split())))


def training_template(processing_class: Any) -> str | None:
    """The variant of the template that `GRPOTrainer` renders with, or `None` for the model's own."""
    if is_chat_template_prefix_preserving(processing_class):
        return None
    with contextlib.suppress(ValueError):  # TRL has no variant of a template that was edited.
        template: str | None = get_training_chat_template(processing_class)
        return template
    return None


def trl_refuses(processing_class: Any) -> bool:
    """Whether `GRPOTrainer.__init__` would refuse this as an edited template, with no parser or no training variant."""
    if processing_class is None or processing_class.chat_template is None or _is_known(processing_class):
        return False
    return not (
        has_parser(getattr(processing_class, "tokenizer", processing_class))
        and supports_tool_calling(processing_class)
        and is_chat_template_prefix_preserving(processing_class)
    )


@contextlib.contextmanager
def acceptable_to_trl(processing_class: Any) -> Iterator[None]:
    """Show TRL the original of an edited template while it sets up. All rendering is ours, and uses the edited one."""
    if not trl_refuses(processing_class):
        yield
        return
    edited, processing_class.chat_template = processing_class.chat_template, _nearest_known(processing_class)
    try:
        yield
    finally:
        processing_class.chat_template = edited


def control_token_defuser(tokenizer: Any) -> Callable[[str], str]:
    """Breaks up this tokenizer's own control tokens, whatever their shape. Episodes see to the common shapes."""
    template = str(tokenizer.chat_template)
    tokens = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if len(token.content.strip()) > 1 and (token.special or token.content in template)
    ]
    return token_defuser(tokens)


def token_defuser(tokens: list[str]) -> Callable[[str], str]:
    pattern = re.compile("|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens) or "(?!)")
    return lambda text: with_pictures(pattern.sub(lambda match: match[0] + ZERO_WIDTH_SPACE, text), pictures_of(text))
