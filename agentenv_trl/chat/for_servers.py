"""What an inference server needs so that it renders and parses as training did."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.templates import has_parser
from agentenv_trl.core.content import assistant_message

# How a template writes a call of `probe`, and the names of vLLM's parsers for those calls and for that reasoning.
_VLLM_PARSERS = {
    r"<tool_call>\s*\{": ("hermes", "qwen3"),
    r"<tool_call>\s*<function=probe>": ("qwen3_coder", "qwen3"),
    r"<tool_call>probe\s*<arg_key>": ("glm47", "glm47"),
    r"<\|tool_call>call:probe": ("gemma4", "gemma4"),
    r"<\|tool_call_start\|>\[probe": ("lfm2", "deepseek_r1"),
    r"to=functions\.probe": ("openai", None),
    r"sep.>probe\n```json": ("deepseek_v3", "deepseek_r1"),
    r"begin.>probe<.tool.sep": ("deepseek_v31", "deepseek_v3"),
    r'^\{"name": "probe", "parameters"': ("llama3_json", None),
}
# This pair reads the tokenizer's own `response_template`. It comes last because it refuses requests that agents often
# make, with strict tools or with `parallel_tool_calls` off.
_ANY_FORMAT = ("hf", None)

_BLOCKS_AS_TEXT = """\
{%- set as_text = namespace(messages=[]) %}
{%- for message in messages %}
    {%- if message.content and message.content is not string %}
        {%- set joined %}
            {%- for block in message.content %}
                {{- IMAGE if block.type in ('image', 'image_url') else block.text }}
            {%- endfor %}
        {%- endset %}
        {%- set message = dict(message, content=joined) %}
    {%- elif message.content == [] %}
        {%- set message = dict(message, content='') %}
    {%- endif %}
    {%- set as_text.messages = as_text.messages + [message] %}
{%- endfor %}
{%- set messages = as_text.messages %}
"""


def standalone_template(renderer: Renderer, settings: Mapping[str, Any], has_processor: bool) -> str | dict[str, str]:
    """Training's chat template, with `settings` as its defaults. A request may still override them."""

    def standalone(template: str) -> str:
        opening = "".join(
            f"{{%- set {name} = {name} | default({value!r}) %}}\n" for name, value in _read(settings, template).items()
        )
        if has_processor and not _takes_blocks(renderer, template):
            image = renderer.vision.placeholder if renderer.vision.can_see else ""
            opening += _BLOCKS_AS_TEXT.replace("IMAGE", repr(image))
        return opening + template

    if isinstance(template := renderer.template, str):
        return standalone(template)
    return {name: standalone(each) for name, each in template.items()}


def _read(settings: Mapping[str, Any], template: str | dict[str, str]) -> dict[str, Any]:
    """The settings that the template names outside its comments."""
    words = set(re.findall(r"[A-Za-z_]\w*", re.sub(r"(?s)\{#.*?#\}", "", str(template))))
    return {name: value for name, value in settings.items() if name in words}


def _takes_blocks(renderer: Renderer, template: str) -> bool:
    """A server gives a vision model every message as a list of blocks, which a borrowed template would drop."""
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "probe"}]}
    with contextlib.suppress(TemplateError, TypeError):
        text = renderer.tokenizer.apply_chat_template([message], chat_template=template, tokenize=False)
        return "probe" in text and (not renderer.vision.can_see or renderer.vision.token in text)
    return False


def vllm_flags(renderer: Renderer, settings: Mapping[str, Any]) -> list[str]:
    """The flags with which `vllm serve` parses this model's turns. `transformers serve` needs none."""
    if not has_parser(renderer.tokenizer):
        return []
    call = renderer.turns.decode(renderer.turn_ids(assistant_message(calls=[("probe", {"key": "value"})])))
    calls, reasoning = next((names for form, names in _VLLM_PARSERS.items() if re.search(form, call)), _ANY_FORMAT)
    flags, used = ["--enable-auto-tool-choice", "--tool-call-parser", calls], _read(settings, renderer.template)
    # A reasoning parser would take the whole turn of a model that does not think for its reasoning.
    prompt = renderer.prompt_ids([{"role": "user", "content": "?"}], [])
    if reasoning and (used.get("enable_thinking") is True or renderer.turns.opens_thinking(prompt)):
        flags += ["--reasoning-parser", reasoning]
    # vLLM's parsers do not see the template's defaults, and most of them assume that thinking is on.
    return [*flags, "--default-chat-template-kwargs", json.dumps(used)] if used else flags
