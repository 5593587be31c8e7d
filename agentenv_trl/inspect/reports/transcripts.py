"""Packs transcripts into compressed chunks, which the page unpacks only when they are read.

Groups stay whole. Rare outcomes, error messages and the last step come first, and the rest is shuffled, so the first
chunks are always a useful sample.
"""

import base64
import gzip
import itertools
import json
import math
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from agentenv_trl.agent.history import FOLLOWS
from agentenv_trl.chat.messages import is_image, text_of
from agentenv_trl.chat.turns import is_too_deep
from agentenv_trl.core.content import as_text, shorten
from agentenv_trl.core.episode import OVER
from agentenv_trl.core.tools import END_TURN
from agentenv_trl.inspect.reports.errors import error_of, flaw_in, headline_of, last_turn, outcome_of
from agentenv_trl.inspect.reports.series import Group, Series
from agentenv_trl.inspect.reports.tables import MAX_TOOL_NAME
from agentenv_trl.runs.stats import is_flat
from agentenv_trl.runs.trace_reader import Trace, Transcript

_CHUNK_CHARS = 500_000
_EXAMPLES_OF_EACH_KIND = 5
_MAX_TEXT = 50_000
_IMAGE = "image"


class Chunk(NamedTuple):
    listing: str
    """A line about each group, which is all that the list and its filters need."""
    body: str


class Room(NamedTuple):
    """How many transcripts a page takes. The first chunk always fits, and so does the first group."""

    compressed_bytes: float = math.inf
    characters: float = math.inf
    """Before compression. The work of packing goes by these."""


class _Packed(NamedTuple):
    line: dict[str, Any]
    body: str


def pack(series: Sequence[Series], listed_errors: Collection[tuple[str, str]], room: Room) -> list[Chunk]:
    chunks: list[Chunk] = []
    groups = _packed(_by_priority(series, listed_errors), room.characters)
    left = room.compressed_bytes
    for chunk in _chunks(groups, min(_CHUNK_CHARS, left)):
        left -= len(chunk.listing) + len(chunk.body)
        if left < 0 and chunks:
            break
        chunks.append(chunk)
    return chunks


def _by_priority(series: Sequence[Series], listed_errors: Collection[tuple[str, str]]) -> list[tuple[Series, Group]]:
    """An example of each outcome comes first. The last step and the errors then take turns, as either may be huge."""
    # A group keeps its place in this order as the run grows, so a live report's sample changes little.
    groups = sorted(((each, group) for each in series for group in each.groups), key=lambda pair: pair[1].id)
    last_steps = {each.name: max(each.steps("train"), default=-1) for each in series}
    seen: dict[str, Counter[tuple[Any, ...]]] = {each.name: Counter() for each in series}
    unseen_errors, turns_of_errors, turns_of_latest = set(listed_errors), itertools.count(), itertools.count()

    def priority(pair: tuple[Series, Group]) -> tuple[float, ...]:
        each, group = pair
        counts, first, turn = seen[each.name], group.traces[0], math.inf
        for kind in group.kinds:
            counts[kind] += 1
        rarest = min(map(counts.__getitem__, group.kinds))
        if first.step_number == last_steps[each.name] and first.phase == "train":
            turn = next(turns_of_latest)
        if not unseen_errors.isdisjoint(group.errors):
            unseen_errors.difference_update(group.errors)
            turn = min(turn, next(turns_of_errors))
        return rarest > 1, turn, rarest > _EXAMPLES_OF_EACH_KIND

    return sorted(groups, key=priority)


def _packed(groups: Iterable[tuple[Series, Group]], characters: float) -> Iterator[_Packed]:
    for series, group in groups:
        line, body = series.memo(_pack_group, group.traces)
        yield _Packed({"id": group.id, "series": series.name, **line}, body)
        if (characters := characters - len(body)) <= 0:
            return


def _pack_group(traces: list[Trace]) -> _Packed:
    return _Packed(_line(traces), json.dumps([_rollout(trace) for trace in traces], ensure_ascii=False))


def _chunks(groups: Iterator[_Packed], chars: float) -> Iterator[Chunk]:
    while True:
        lines, bodies, size = [], [], 0
        for line, body in groups:
            lines.append(line)
            bodies.append(body)
            if (size := size + len(body)) >= chars:
                break
        if not lines:
            return
        yield Chunk(_compressed(json.dumps(lines)), _compressed(f"[{','.join(bodies)}]"))


def _compressed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(errors="replace"), 6, mtime=0)).decode()


def _line(traces: list[Trace]) -> dict[str, Any]:
    first = traces[0]
    return {
        "phase": first.phase,
        "step": first.step_number,
        "task": first.task_id,
        "flat": is_flat(trace.reward for trace in traces),
        "rollouts": [
            [trace.reward, trace.solved, outcome_of(trace), headline_of(trace), _tools_used(trace)] for trace in traces
        ],
    }


def _tools_used(trace: Trace) -> list[list[str]]:
    """The tools that were called, those with a mistake, and the one with a fault."""
    called = {name for name, _, _ in trace.timings}
    mistaken = {name for name, _, mistake in trace.timings if mistake}
    return [sorted(name[:MAX_TOOL_NAME] for name in names) for names in (called, mistaken, called & {trace.fault_tool})]


def _rollout(trace: Trace) -> dict[str, Any]:
    transcript = trace.transcript()
    return {
        "tools": json.dumps(transcript.tools, indent=1, ensure_ascii=False) if transcript.tools else "",
        "prompt": [
            block for each in transcript.prompt for block in _content_blocks(each.get("role"), each.get("content"))
        ],
        "blocks": [*_blocks(trace, transcript), *_closing_blocks(trace, transcript)],
        "metrics": trace.metrics,
    }


def _blocks(trace: Trace, transcript: Transcript) -> Iterator[tuple[str, str]]:
    mistakes = {call["result"] for call in transcript.calls if call["mistake"]}
    calls = deque(transcript.calls)
    malformed = last_turn(transcript) if trace.ending == "malformed" else None
    for message in transcript.completion:
        if FOLLOWS in message:
            yield _block("history", f"The agent rewrote the history. It kept the first {message[FOLLOWS]} messages.")
        if reasoning := message.get("reasoning_content") or message.get("thinking"):
            yield _block("reasoning", reasoning)
        tool_calls, content = message.get("tool_calls") or [], message.get("content")
        if message.get("role") == "tool":
            # A trainer's own tools are not in `calls`.
            call = calls.popleft() if calls and calls[0]["name"] == message.get("name") else {}
            is_mistake = isinstance(content, str) and content in mistakes
            yield from _content_blocks("mistake" if is_mistake else "user" if _is_answered(call) else "result", content)
            if reward := call.get("reward"):
                yield _block("reward", f"{reward:+g}")
        elif content:
            is_flawed = message is malformed and not tool_calls
            yield from _content_blocks("malformed" if is_flawed else message.get("role"), content)
        for each in tool_calls:
            is_flawed = message is malformed and each is tool_calls[-1]
            yield _block("malformed" if is_flawed else "call", _call_text(each.get("function", each)))


def _is_answered(call: dict[str, Any]) -> bool:
    """Whether the result is the user's next turn. A board game's own `end_turn` takes no response."""
    is_reply = call.get("name") == END_TURN and isinstance(call["arguments"], dict) and "response" in call["arguments"]
    return is_reply and not call["mistake"] and call["result"] != OVER


def _closing_blocks(trace: Trace, transcript: Transcript) -> Iterator[tuple[str, str]]:
    if trace.ending == "malformed":
        yield _block("problem", flaw_in(last_turn(transcript)))
    if transcript.reason and not trace.crash:
        yield _block("reason", transcript.reason)
    message, traceback = error_of(trace, transcript)
    if message:
        yield _block("crash" if trace.crash else "fault", message)
    if traceback:
        yield _block("traceback", traceback)


def _call_text(function: dict[str, Any]) -> str:
    """The tool's name, then a line for each argument. Text is shown as the tool got it, with no escapes."""
    arguments = function.get("arguments")
    named = arguments if isinstance(arguments, dict) else {"arguments": arguments}
    return "\n".join([str(function.get("name")), *(line for each in named.items() for line in _argument_lines(*each))])


def _argument_lines(name: str, value: Any) -> Iterator[str]:
    as_json = json.dumps(value, ensure_ascii=False)
    if "\\" not in as_json or is_too_deep(value):  # Where JSON needs no escape, it has the merit of telling "1" from 1.
        yield f"{name}: {as_json}"
    elif isinstance(value, str):
        yield f"{name}:\n{value}"
    else:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _argument_lines(f"{name}[{key}]", item)


def _content_blocks(kind: object, content: Any) -> Iterator[tuple[str, str]]:
    urls = [str(block.get("url")) for block in content if is_image(block)] if isinstance(content, list) else []
    yield _block(kind, text_of(content) if urls else content)
    yield from ((_IMAGE, url) for url in urls if url.startswith("data:image/png;base64,"))


def _block(kind: object, content: object) -> tuple[str, str]:
    return "message" if kind == _IMAGE else str(kind), shorten(as_text(content), _MAX_TEXT)
