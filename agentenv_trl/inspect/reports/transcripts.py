"""Packs transcripts into compressed chunks, which the page unpacks only when they are read.

Groups stay whole. Rare outcomes come first and the rest is shuffled, so the first chunks are always a useful sample.
"""

import base64
import gzip
import json
import random
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from agentenv_trl.agent.history import FOLLOWS
from agentenv_trl.chat.messages import is_image, text_of
from agentenv_trl.core.content import as_text, shorten
from agentenv_trl.inspect.reports.tables import Series, outcome_of
from agentenv_trl.runs.stats import grouped, is_flat
from agentenv_trl.runs.trace_reader import Trace, Transcript

_CHUNK_CHARS = 500_000
_EXAMPLES_OF_EACH_KIND = 5
_MAX_TEXT = 50_000
_IMAGE = "image"

Group = tuple[int, list[Trace]]
"""The index of a series, and the rollouts."""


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
    groups = [
        (index, traces) for index, each in enumerate(series) for traces in grouped(each.traces, _group_key).values()
    ]
    random.Random(0).shuffle(groups)
    seen: Counter[tuple[Any, ...]] = Counter()
    examples: list[Group] = []
    rest: list[Group] = []
    for index, traces in groups:
        kinds = {(index, t.phase, outcome_of(t), t.solved) for t in traces}
        seen.update(kinds)
        (examples if any(seen[kind] <= _EXAMPLES_OF_EACH_KIND for kind in kinds) else rest).append((index, traces))
    return examples + rest


def _group_key(trace: Trace) -> tuple[Any, ...]:
    if trace.group is None:
        return trace.path, trace.offset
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


def _line(series: int, traces: list[Trace]) -> dict[str, Any]:
    first = traces[0]
    return {
        "series": series,
        "phase": first.phase,
        "step": first.step,
        "task": first.task_id,
        "flat": is_flat(trace.reward for trace in traces),
        "rollouts": [[trace.reward, trace.solved, outcome_of(trace)] for trace in traces],
    }


def _rollout(trace: Trace) -> dict[str, Any]:
    transcript = trace.transcript()
    return {
        "tools": json.dumps(transcript.tools, indent=1, ensure_ascii=False) if transcript.tools else "",
        "prompt": [
            block for each in transcript.prompt for block in _content_blocks(each.get("role"), each.get("content"))
        ],
        "blocks": list(_blocks(transcript)),
        "metrics": trace.metrics,
    }


def _blocks(transcript: Transcript) -> Iterator[tuple[str, str]]:
    mistakes = {call["result"] for call in transcript.calls if call["mistake"]}
    calls = deque(transcript.calls)
    for message in transcript.completion:
        if FOLLOWS in message:
            yield _block("history", f"The agent rewrote the history. It kept the first {message[FOLLOWS]} messages.")
        if reasoning := message.get("reasoning_content") or message.get("thinking"):
            yield _block("reasoning", reasoning)
        if message.get("role") == "tool":
            content = message.get("content")
            yield from _content_blocks(
                "mistake" if isinstance(content, str) and content in mistakes else "result", content
            )
            # A trainer's own tools are not in `calls`.
            is_next_call = calls and calls[0]["name"] == message.get("name")
            if is_next_call and (reward := calls.popleft().get("reward")):
                yield _block("reward", f"{reward:+g}")
        elif message.get("content"):
            yield from _content_blocks(message.get("role"), message["content"])
        for call in message.get("tool_calls") or ():
            function = call.get("function", call)
            yield _block("call", f"{function.get('name')} {json.dumps(function.get('arguments'), ensure_ascii=False)}")
    if transcript.reason:
        yield _block("reason", transcript.reason)
    if transcript.fault_message or transcript.fault_traceback:
        yield _block("fault", transcript.fault_traceback or transcript.fault_message)


def _content_blocks(kind: object, content: Any) -> Iterator[tuple[str, str]]:
    urls = [str(block.get("url")) for block in content if is_image(block)] if isinstance(content, list) else []
    yield _block(kind, text_of(content) if urls else content)
    yield from ((_IMAGE, url) for url in urls if url.startswith("data:image/png;base64,"))


def _block(kind: object, content: object) -> tuple[str, str]:
    return "message" if kind == _IMAGE else str(kind), shorten(as_text(content), _MAX_TEXT)
