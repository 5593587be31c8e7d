"""Corrects TRL's parsers, so that a tool, an agent or a score gets what the model wrote.

The corrections are made on one tokenizer, and so they also hold under TRL's own trainers.
"""

from functools import partial
from typing import Any

from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS
from transformers.utils.chat_parsing.response_templates import load_response_template

from agentenv_trl.chat.turns import is_too_deep
from agentenv_trl.core.content import trim_reply
from agentenv_trl.utils.trl_helpers import gptoss_template, lfm2_2_5_template, lfm2_2_5_v3_template

# The template puts one line break on each side of a value. Any other white space belongs to the value.
_XML_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>|$))"
# gpt-oss may name the tool before or after the channel, and TRL reads only the form that its template writes.
_HARMONY_HEADER = (
    r"to=functions\.(?P<name>[^\s<]+)\s*(?:<\|channel\|>commentary\s*)?(?:<\|constrain\|>)?(?:json)?<\|message\|>"
)
_PYTHON_CALLS = {
    "open": "<|tool_call_start|>",
    "close_pattern": r"<\|tool_call_end\|>\s*",
    "content": "python-call-list",
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    "transform_each": True,
}
_INSIDE_CALL_LIST = r"(?<=<\|tool_call_start\|>.*)(?=.*<\|tool_call_end\|>)"
_NEXT_ARGUMENT = r"(?=,\s*\w+=|$)"
_JSON_CHARACTERS = r"""(?:[^"'\\\x00-\x1f]|\\["\\/bfnrtu])*"""
# LFM's first templates put text between quotes as it is. This matches such a text if TRL's parser cannot read it.
_UNESCAPED_TEXT = (
    rf"""(?P<key>\w+)=(?!(?:'[^']*'|"{_JSON_CHARACTERS}(?:'{_JSON_CHARACTERS})?"){_NEXT_ARGUMENT})"""
    rf"""(?P<quote>['"])(?P<value>.*?)(?P=quote){_NEXT_ARGUMENT}"""
)
_BLANK_LINES = r"(?:\s*\n| (?=\S))?"
_LFM_CALLS = [parser["fields"]["tool_calls"] for parser in (lfm2_2_5_template, lfm2_2_5_v3_template)]


def correct_parser(tokenizer: Any, chat_template: str) -> None:
    """This can be repeated. TRL's parsers are shared by all tokenizers, so they are replaced and never changed."""
    parser = getattr(tokenizer, "response_template", None) or {}
    if calls := parser.get("fields", {}).get("tool_calls"):
        fields = {**parser["fields"], "tool_calls": _corrected(calls, chat_template)}
        tokenizer.response_template = {**parser, "fields": fields}
    vars(tokenizer).setdefault("parse_response", partial(_parse_unless_too_deep, tokenizer))


def turn_opening(tokenizer: Any) -> Any:
    """The pattern by which the parser finds the start of a turn in its prompt, or `None` if it reads no prompt."""
    parser = getattr(tokenizer, "response_template", None)
    return load_response_template(parser).start_anchor_re if parser else None


def _corrected(calls: dict[str, Any], chat_template: str) -> dict[str, Any]:
    pattern = calls.get("content_args", {}).get("tag_pattern", "")
    if pattern.startswith("<parameter="):  # Qwen3.5, Qwen3-Coder and Nemotron
        return _with_white_space(calls, _XML_PARAMETER)
    if pattern.startswith("<arg_key>"):  # GLM and Laguna
        return _with_white_space(calls, pattern)
    if calls == gptoss_template["fields"]["tool_calls"]:
        return {**calls, "open_pattern": _HARMONY_HEADER}
    if calls not in _LFM_CALLS:
        return calls
    # LFM's later templates escape text as Python does, and TRL's parser would hand those escapes to the tool.
    if r"\\n" in chat_template and _PYTHON_CALLS["content"] in CONTENT_PARSERS:
        return _PYTHON_CALLS
    # TRL's parser would end "it's" after "it", and take the reply "No, f(2) is 4." for a call.
    whole = _with_white_space(calls, f"{_UNESCAPED_TEXT}|{pattern}")
    return {**whole, "open_pattern": calls["open_pattern"] + _INSIDE_CALL_LIST}


def _with_white_space(calls: dict[str, Any], tag_pattern: str) -> dict[str, Any]:
    values = calls["content_args"].get("value_parser") or {}
    values = {**values, "args": {**values.get("args", {}), "strip": False}}
    return {**calls, "content_args": {**calls["content_args"], "tag_pattern": tag_pattern, "value_parser": values}}


def _parse_with_indentation(tokenizer: Any, response: Any, schema: Any = None, **options: Any) -> Any:
    """TRL's parsers strip a reply, or take the white space before it for the end of the reasoning."""
    parse, parser = partial(type(tokenizer).parse_response, tokenizer), getattr(tokenizer, "response_template", None)
    if schema is not None or "content" not in (fields := dict((parser or {}).get("fields", {}))):
        return parse(response, schema, **options)
    for name in fields.keys() & {"reasoning_content", "thinking"}:
        if (closing := fields[name].get("close_pattern", "")).endswith(r"\s*"):
            fields[name] = fields[name] | {"close_pattern": closing.removesuffix(r"\s*") + _BLANK_LINES}
    settings = fields["content"].get("content_args", {})
    fields["content"] = fields["content"] | {"content_args": settings | {"strip": False}}
    parsed = parse(response, {**(parser or {}), "fields": fields}, **options)
    for message in parsed if isinstance(parsed, list) else [parsed]:
        if settings.get("strip", True) and isinstance(message.get("content"), str):
            message["content"] = trim_reply(message["content"])
    return parsed


def _parse_unless_too_deep(tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A model that repeats `[` overflows the parser's stack. TRL survives only a `ValueError`, as a malformed call."""
    try:
        message = _parse_with_indentation(tokenizer, *args, **kwargs)
        if not is_too_deep(message):
            return message
    except RecursionError:
        pass
    raise ValueError("The call is nested too deeply.")
