"""Messages and their text. A world's text is data, which must never be read as a chat template's control token."""

import json
import re
from collections.abc import Iterable, Mapping, MappingView, Sequence
from numbers import Number
from pathlib import PurePath
from typing import Any, cast

from pydantic_core import to_jsonable_python

Messages = list[dict[str, Any]]
ToolCall = tuple[str, Any]
"""A tool's name, and the arguments as the model wrote them."""

# TRL's own trainers show an environment no tokenizer, so this lists the shapes that chat templates use.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|\uff5c][^\s<>]{1,64}>|\w{1,32}\|>|SPECIAL_\d+>"
    r"|/?(?:s|think|tool_call|tool_response|arg_key|arg_value|bos|eos|pad|unk|(?:start|end)_of_\w{1,16})>)"
    r"|\[(?=/?(?:INST|TOOL_CALLS|TOOL_RESULTS|TOOL_CONTENT|AVAILABLE_TOOLS|SYSTEM_PROMPT|THINK|ARGS|CALL_ID|gMASK)\])"
)
_CUT = re.compile(r"\n\[cut: (\d{1,12}) more characters\]\Z")
ZERO_WIDTH_SPACE = "\u200b"

# A server hangs up on a message that is too large, which would get the model out of a bad score. These limits keep
# what the model writes below that, and hold for local worlds too, so that a world earns the same wherever it runs.
MAX_MESSAGE_BYTES = 64 << 20
MAX_REPLY_BYTES = 48 << 20
MAX_ARGUMENT_CHARS = 4_000_000  # In UTF-8, this also fits the 16 MiB that other people's servers take by default.


def assistant_message(text: str = "", calls: Sequence[ToolCall] = ()) -> dict[str, Any]:
    requests = [{"type": "function", "function": {"name": name, "arguments": values}} for name, values in calls]
    return {"role": "assistant", "content": text, **({"tool_calls": requests} if requests else {})}


def defuse(text: str) -> str:
    """Break up control tokens with a zero-width space, and replace lone surrogates, which tokenizers refuse."""
    if not text.isascii():
        text = text.encode(errors="replace").decode()
    return _CONTROL_TOKEN.sub(lambda match: match[0] + ZERO_WIDTH_SPACE, text)


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_as_json)
    except TypeError:  # `json` refuses keys such as NumPy's numbers, dates and tuples, and pydantic does not
        return json.dumps(_as_json(value), ensure_ascii=False)


def _as_json(value: Any) -> Any:
    return to_jsonable_python(value, fallback=_simplify)


def _simplify(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping | MappingView | Sequence):
        return dict(value) if isinstance(value, Mapping) else list(cast(Iterable[Any], value))
    if isinstance(value, Number | PurePath):
        return str(value)
    raise TypeError(f"JSON cannot hold an object of the type {type(value).__name__}. Return its text instead.")


def fit_reply(text: str) -> str:
    return text if len(json.dumps(text)) <= MAX_REPLY_BYTES else shorten(text, MAX_ARGUMENT_CHARS)


def shorten(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    # A served world's text may have been cut once already.
    earlier = _CUT.search(text, max(0, len(text) - 40))
    body, missing = (text[: earlier.start()], int(earlier[1])) if earlier else (text, 0)
    return text if len(body) <= limit else f"{body[:limit]}\n[cut: {len(body) - limit + missing} more characters]"
