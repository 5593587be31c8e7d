"""Packs transcripts into compressed chunks, which the page unpacks only when they are read.

Groups stay whole. Rare outcomes and the last step come first, and the rest is shuffled, so the first chunks are always
a useful sample.
"""

import base64
import gzip
import hashlib
import json
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from agentenv_trl.agent.history import FOLLOWS
from agentenv_trl.chat.messages import is_image, text_of
from agentenv_trl.chat.turns import is_too_deep
from agentenv_trl.core.content import as_text, shorten
from agentenv_trl.core.episode import OVER
from agentenv_trl.core.tools import END_TURN
from agentenv_trl.inspect.reports.errors import error_of, flaw_in, headline_of, last_turn
from agentenv_trl.inspect.reports.tables import MAX_TOOL_NAME, Series, outcome_of
from agentenv_trl.runs.stats import grouped, is_flat
from agentenv_trl.runs.trace_reader import Trace, Transcript

_CHUNK_CHARS = 500_000
_EXAMPLES_OF_EACH_KIND = 5
_MAX_TEXT = 50_000
_IMAGE = "image"

Group = tuple[str, list[Trace]]
"""The name of a series, and the rollouts."""


class Chunk(NamedTuple):
    listing: str
    """A line about each group, which is all that the list and its filters need."""
    body: str


def pack(series: Sequence[Series], max_bytes: int) -> list[Chunk]:
    chunks: list[Chunk] = []
    for chunk in _chunks(_by_priority(series), min(_CHUNK_CHARS, max_bytes)):
        max_bytes -= len(chunk.listing) + len(chunk.body)
        if max_bytes < 0 and chunks:
            break
        chunks.append(chunk)
    return chunks


def _by_priority(series: Sequence[Series]) -> list[Group]:
    groups = [(each.name, traces) for each in series for traces in grouped(each.traces, _group_key).values()]
    # A group keeps its place in this order as the run grows, so a live report's sample changes little.
    groups.sort(key=lambda group: _id_of(group[1][0]))
    last_steps = {each.name: max((trace.step or 0 for trace in each.phase("train")), default=-1) for each in series}
    seen: Counter[tuple[Any, ...]] = Counter()

    def priority(group: Group) -> tuple[bool, ...]:
        name, traces = group
        kinds = {(name, t.phase, outcome_of(t), t.solved) for t in traces}
        seen.update(kinds)
        rarest = min(seen[kind] for kind in kinds)
        is_latest = (traces[0].phase, traces[0].step) == ("train", last_steps[name])
        return rarest == 1, is_latest, rarest <= _EXAMPLES_OF_EACH_KIND

    return sorted(groups, key=priority, reverse=True)


def _id_of(trace: Trace) -> str:
    """It names the trace's group in every report of the folder."""
    return hashlib.blake2b(ascii((trace.world, *_group_key(trace))).encode(), digest_size=6).hexdigest()


def _group_key(trace: Trace) -> tuple[Any, ...]:
    if trace.group is None:
        return trace.path.name, trace.offset
    return trace.phase, trace.step, trace.task_id, trace.group


def _chunks(groups: Sequence[Group], chars: int) -> Iterator[Chunk]:
    lines, bodies, size = [], [], 0
    for number, (series, traces) in enumerate(groups, 1):
        lines.append(_line(series, traces))
        bodies.append(json.dumps([_rollout(trace) for trace in traces], ensure_ascii=False))
        size += len(bodies[-1])
        if size >= chars or number == len(groups):
            yield Chunk(_compressed(json.dumps(lines)), _compressed(f"[{','.join(bodies)}]"))
            lines, bodies, size = [], [], 0


def _compressed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(errors="replace"), 6, mtime=0)).decode()


def _line(series: str, traces: list[Trace]) -> dict[str, Any]:
    first = traces[0]
    return {
        "id": _id_of(first),
        "series": series,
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
