"""Messages and their text. A world's text is data, which must never be read as a chat template's control token."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, MappingView, Sequence
from functools import partial
from numbers import Number
from pathlib import PurePath
from typing import Any, cast

from pydantic_core import to_jsonable_python

from agentenv_trl.core.images import Picture, add_picture, picture_in, pictures_of, with_pictures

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
# Many tokenizers put a space before a word, so one space before a single line is no indentation.
_BEFORE_REPLY = re.compile(r"\A(?:\s*\n)?(?: (?=\S.*\Z))?")
ZERO_WIDTH_SPACE = "\u200b"

# A server hangs up on a message that is too large, which would get the model out of a bad score. These limits keep
# what the model writes below that, and hold for local worlds too, so that a world earns the same wherever it runs.
MAX_MESSAGE_BYTES = 64 << 20
MAX_REPLY_BYTES = 48 << 20
MAX_PICTURE_BYTES = 32 << 20
MAX_ARGUMENT_CHARS = 4_000_000  # In UTF-8, this also fits the 16 MiB that other people's servers take by default.


def assistant_message(text: str = "", calls: Sequence[ToolCall] = ()) -> dict[str, Any]:
    requests = [{"type": "function", "function": {"name": name, "arguments": values}} for name, values in calls]
    return {"role": "assistant", "content": text, **({"tool_calls": requests} if requests else {})}


def portable_messages(messages: Messages) -> Messages:
    """The messages in the form that every chat template shows whole.

    The opening system messages become one. A later one becomes the user's, and so does a result that follows no call.
    """
    portable: Messages = []
    for message in messages:
        role, last = message["role"], portable[-1] if portable else {}
        if role in ("system", "developer"):
            if last.get("role") == "system":
                message = last | {"content": _paragraphs(portable.pop()["content"], message["content"])}
            message = message | {"role": "user" if portable else "system"}
        elif role == "tool" and not (last.get("tool_calls") or last.get("role") == "tool"):
            message = {"role": "user", "content": message["content"]}
        portable.append(message)
    return portable


def _paragraphs(*contents: Any) -> Any:
    if not any(isinstance(content, list) for content in contents):
        return joined(filter(None, contents), "\n\n")
    first, second = (each if isinstance(each, list) else [{"type": "text", "text": each}] for each in contents)
    return [*first, {"type": "text", "text": "\n\n"}, *second]


def defuse(text: str) -> str:
    """Break up control tokens with a zero-width space, and replace lone surrogates, which tokenizers refuse."""
    plain = text if text.isascii() else text.encode(errors="replace").decode()
    return with_pictures(_CONTROL_TOKEN.sub(lambda match: match[0] + ZERO_WIDTH_SPACE, plain), pictures_of(text))


def as_text(value: Any, read_picture: Callable[[Any], Picture | None] = picture_in) -> str:
    """Text as it is, an image or a list of images and texts as text that carries them, and anything else as JSON."""
    if isinstance(value, str):
        return value
    if type(value) is int:  # This is what the rest would give, at a tenth of the cost.
        return str(value)
    parts = [read_picture(part) or part for part in (value if isinstance(value, list | tuple) else [value])]
    if any(isinstance(part, Picture) or pictures_of(part) for part in parts):
        return joined(parts)
    pictures: dict[str, Picture] = {}

    def labelled(block: dict[str, Any]) -> Any:
        return add_picture(pictures, picture) if (picture := read_picture(block)) else block

    as_json = partial(to_jsonable_python, fallback=partial(_simplify, pictures))
    try:
        text = json.dumps(value, ensure_ascii=False, default=as_json)
    except TypeError:  # `json` refuses keys such as NumPy's numbers, dates and tuples, and pydantic does not
        pictures.clear()
        text = json.dumps(as_json(value), ensure_ascii=False)
    if '"type": "image' in text:
        text = json.dumps(json.loads(text, object_hook=labelled), ensure_ascii=False)
    return with_pictures(text, pictures)


def joined(parts: Iterable[Any], separator: str = "\n") -> str:
    """One text from pictures, texts and text blocks."""
    pictures: dict[str, Picture] = {}

    def text_of(part: Any) -> str:
        if isinstance(part, Picture):
            return add_picture(pictures, part)
        text = as_text(part.get("text") if isinstance(part, dict) and part.get("type") == "text" else part)
        labels = {label: add_picture(pictures, picture) for label, picture in pictures_of(text).items()}
        return re.sub("|".join(map(re.escape, labels)), lambda match: labels[match[0]], text) if labels else text

    return with_pictures(separator.join(list(map(text_of, parts))), pictures)


def _simplify(pictures: dict[str, Picture], value: Any) -> Any:
    if picture := picture_in(value):
        return add_picture(pictures, picture)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping | MappingView | Sequence):
        return dict(value) if isinstance(value, Mapping) else list(cast(Iterable[Any], value))
    if isinstance(value, Number | PurePath):
        return str(value)
    raise TypeError(f"JSON cannot hold an object of the type {type(value).__name__}. Return its text instead.")


def trim_reply(text: str) -> str:
    """A reply loses the white space round it, except its first line's indentation, which code needs."""
    return _BEFORE_REPLY.sub("", text.rstrip())


def as_reply(text: str) -> str:
    """What a world is given, however the reply came."""
    text = trim_reply(text)
    return text if len(json.dumps(text)) <= MAX_REPLY_BYTES else shorten(text, MAX_ARGUMENT_CHARS)


def shorten(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    # A served world's text may have been cut once already.
    earlier = _CUT.search(text, max(0, len(text) - 40))
    body, missing = (text[: earlier.start()], int(earlier[1])) if earlier else (text, 0)
    cut = f"{body[:limit]}\n[cut: {len(body) - limit + missing} more characters]"
    return text if len(body) <= limit else with_pictures(cut, pictures_of(text))
