"""YAML, built from the parser's events.

PyYAML's own loaders read `no` as false, `007` as 7 and `1:30` as 90, keep the last of two equal keys, forget lines,
and crash the process on deep nesting. We read values as text, except in `config`, which follows YAML 1.2.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from agentenv_trl.data.files import FIELDS, Place, Row, field_name, listed_splits, read_text

MAX_DEPTH = 64
MAX_ALIASED_VALUES = 20_000_000
_TAG = "tag:yaml.org,2002:"
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,999})|0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)?\.[0-9]+(?:[eE][-+]?[0-9]+)?|(?:0|[1-9][0-9]*)\.?[eE][-+]?[0-9]+)")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")


class _Items(list[Any]):
    """A list near the top of a file, which may be one of tasks, with the line of each item."""

    lines: list[int]


def read_yaml(path: Path) -> Iterator[Row]:
    source, text = str(path), read_text(path)
    try:
        yield from _Reader(source, text).rows()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        begun = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise Place(source, mark.line + 1 if mark else None).error(
            f"This is not valid YAML: {error.problem}{begun}. Indent with spaces, and quote text that holds `: `."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(0, text.find(chr(error.character)))) + 1
        raise Place(source, line).error(f"YAML forbids the character U+{error.character:04X}. Remove it.") from None


class _Reader:
    def __init__(self, source: str, text: str) -> None:
        self._source = source
        self._next: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text).get_event
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = self._aliased = 0

    def rows(self) -> Iterator[Row]:
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent):
                document = self._value(event, typed=None, depth=0)
                if isinstance(document, _Items):
                    yield from self._items(document, None)
                elif splits := listed_splits(document):
                    for key, split in splits.items():
                        yield from self._items(document[key], split)
                elif document is not None:
                    yield Row(self._place(event), document)

    def _items(self, items: list[Any], split: str | None) -> Iterator[Row]:
        lines = getattr(items, "lines", [None] * len(items))
        return (Row(Place(self._source, line), item, split) for line, item in zip(lines, items, strict=True))

    def _place(self, event: Any) -> Place:
        return Place(self._source, event.start_mark.line + 1)

    def _value(self, event: Any, typed: bool | None, depth: int) -> Any:
        """`typed` is `None` outside a task's fields, where the keys to come decide."""
        kind, before = type(event), self._values
        self._values += 1
        if kind is yaml.AliasEvent:
            return self._alias(event)
        if kind is yaml.ScalarEvent and event.tag is None:
            value = event.value if event.style else _plain(event.value, typed is not False)
        elif event.tag not in (None, f"{_TAG}seq", f"{_TAG}map"):
            value = self._tagged(event)
        elif kind is yaml.ScalarEvent or depth > MAX_DEPTH:
            raise self._place(event).error(f"Expected a list or a mapping, nested at most {MAX_DEPTH} deep.")
        else:
            value = self._mapping(typed, depth + 1) if kind is yaml.MappingStartEvent else self._list(typed, depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise self._place(event).error(f"No anchor &{event.anchor} ends above. Quote text that starts with `*`.")
        value, size = self._anchors[event.anchor]
        self._values += size
        self._aliased += size
        if self._aliased > MAX_ALIASED_VALUES:
            raise self._place(event).error(
                f"Aliases repeat more than {MAX_ALIASED_VALUES:,} values. Share data through a bundle's `config`."
            )
        return value

    def _tagged(self, event: Any) -> Any:
        name = event.tag.removeprefix(_TAG)
        if isinstance(event, yaml.ScalarEvent) and name in ("str", "int", "float", "bool", "null"):
            return event.value if name == "str" else _plain(event.value, typed=True)
        raise self._place(event).error(f"The tag {event.tag} is not supported. Quote text that starts with `!`.")

    def _list(self, typed: bool | None, depth: int) -> list[Any]:
        values, lines = [], []
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            lines.append(event.start_mark.line + 1)
            values.append(self._value(event, typed, depth))
        if typed or depth > 2:
            return values
        items = _Items(values)
        items.lines = lines
        return items

    def _mapping(self, typed: bool | None, depth: int) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key = self._value(event, False, depth)
            if isinstance(key, list | dict):
                raise self._place(event).error("A key must be text. Quote text that starts with `{` or `[`.")
            key = getattr(event, "value", key)
            if key in mapping:
                raise self._place(event).error(
                    "It is given twice. Remove one, or start a new task with `- `.", f"{key}"
                )
            value = self._next()
            mapping[key] = self._value(value, _is_typed(str(key), value, depth) if typed is None else typed, depth)
            if key == "<<":
                mapping[key] = self._merged(mapping[key], event)
        return {**mapping.pop("<<"), **mapping} if "<<" in mapping else mapping

    def _merged(self, value: Any, event: Any) -> dict[Any, Any]:
        parents = value if isinstance(value, list) else [value]
        if not all(isinstance(parent, dict) for parent in parents):
            raise self._place(event).error("It takes a mapping, such as `*defaults`.", "<<")
        return {key: item for parent in reversed(parents) for key, item in parent.items()}


def _is_typed(key: str, value: Any, depth: int) -> bool | None:
    """Whatever goes into `config` is typed. A list at the top of a document may be a split's tasks."""
    if (name := field_name(key)) in FIELDS:
        return name == "config"
    may_hold_tasks = depth == 1 and type(value) is yaml.SequenceStartEvent and not name.startswith("config.")
    return None if key == "<<" or may_hold_tasks else True


def _plain(text: str, typed: bool) -> Any:
    if text in _NULLS:
        return None
    if not typed:
        return text
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else _BOOLEANS.get(text, text)
