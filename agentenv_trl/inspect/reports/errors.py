"""Says what went wrong in an episode: the message of its failure, or the flaw in its malformed call."""

import json
import re
from typing import Any, NamedTuple

from agentenv_trl.chat.messages import text_of
from agentenv_trl.chat.turns import STOP, after_reasoning, is_too_deep
from agentenv_trl.core.content import shorten
from agentenv_trl.runs.trace_reader import Trace, Transcript

_START = "<tool_call>"
_MAX_HEADLINE = 300
# In an exception group, each line has a margin.
_GROUP_MARGIN = re.compile(r"^ *(?:\| ?|\+[-+].*\n?)", re.MULTILINE)
_FRAME = re.compile(r'^  File ".*\n(?:  .*\n)*', re.MULTILINE)
_NOT_CLOSED = f"The call was never closed with {STOP}."
_OPENED_TWICE = f"The call was opened twice, with no {STOP} between."
_TOO_DEEP = "The call is nested too deeply."
_UNREADABLE = "The turn is not in the form that the model's chat template has for a call."


class Error(NamedTuple):
    message: str
    traceback: str


def error_of(trace: Trace, transcript: Transcript) -> Error:
    """A crash keeps only one text: its traceback, or its message if it has no traceback."""
    if not trace.crash:
        return Error(transcript.fault_message, transcript.fault_traceback)
    *frames, message = _FRAME.split(_GROUP_MARGIN.sub("", transcript.reason))
    return Error(message.strip(), transcript.reason) if frames else Error(transcript.reason, "")


def outcome_of(trace: Trace) -> str:
    """A row of the table of outcomes, and the value of the filter that lists its episodes."""
    if trace.fault is None:
        return f"crashed: {trace.crash}" if trace.crash else trace.ending
    return f"unscored: {trace.fault}" + (f" in {trace.fault_tool}" if trace.fault_tool else "")


def headline_of(trace: Trace) -> str:
    """What went wrong, on one line. Episodes are counted by it. It is empty if nothing did."""
    if trace.fault or trace.crash:
        text = error_of(trace, trace.transcript()).message
    elif trace.ending == "malformed":
        text = flaw_in(last_turn(trace.transcript())).partition("\n")[0]
    else:
        return ""
    return " ".join(shorten(text, _MAX_HEADLINE).split())


def last_turn(transcript: Transcript) -> dict[str, Any]:
    return next((each for each in reversed(transcript.completion) if each.get("role") == "assistant"), {})


def flaw_in(turn: dict[str, Any]) -> str:
    """Why a turn was malformed. The first line is the kind of flaw, and the rest may show its place."""
    if turn.get("tool_calls"):  # The parser read it, and such a call is refused for one reason only.
        return _NOT_CLOSED
    before, *calls = after_reasoning(text_of(turn.get("content")), thinking=False).split(_START)
    if STOP in before:
        return f"The call was never opened with {_START}."
    for number, call in enumerate(calls, 1):
        body, closed, _ = call.partition(STOP)
        if not closed:
            return _NOT_CLOSED if number == len(calls) else _OPENED_TWICE
        if not body.strip():
            return "The call is empty."
        if "{" not in body and "<" not in body:
            return "The call holds plain text, where a tool's name and its arguments belong."
        if flaw := _flaw_in_json(body.strip()):
            return flaw
    return (not calls and _flaw_in_json(before.strip())) or _UNREADABLE


def _flaw_in_json(text: str) -> str | None:
    """Some models write their calls in other forms, which are not judged here."""
    if not text.startswith(("{", "[{")):
        return None
    call, flaw = _parsed(text, "The call")
    if flaw:
        return flaw
    if not isinstance(call, dict):
        return "The call is not a JSON object."
    if not isinstance(call.get("name"), str):
        return 'The call has no "name".'
    arguments = call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):  # A server sends them as JSON within the JSON, so the turn has them escaped.
        value, flaw = _parsed(arguments or "{}", "The text of the arguments")
        if flaw:
            return f"{flaw}\nThe whole text:\n{arguments}"
        arguments = value
    return None if isinstance(arguments, dict) else 'The call has no object as its "arguments".'


def _parsed(text: str, subject: str) -> tuple[Any, str | None]:
    """The value of some JSON, or else its flaw."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        before, after = text[max(0, error.pos - 30) : error.pos], text[error.pos : error.pos + 30]
        return None, f"{subject} is not valid JSON: {error.msg.removesuffix(' at')}.\nThe place: {before}\u25b6{after}"
    except RecursionError:
        return None, _TOO_DEEP
    except ValueError:
        return None, f"{subject} holds a number that is too long."
    return value, _TOO_DEEP if is_too_deep(value) else None
