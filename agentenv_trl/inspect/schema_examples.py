"""Values that fit a JSON schema, made by hypothesis-jsonschema.

The library runs in a process of its own, with this file as its script. A server's pattern can keep it busy for ever.
Hypothesis also reseeds `random`, writes a folder, and draws constants from whichever of the user's modules are loaded,
so that a seed would not repeat.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

WORD_SLOT = "<a word>"
"""An example holds this where any text would do, and the caller puts a word in its place."""

# A tool may well contact the address that it is given, so these are reserved ones that lead nowhere.
_FIXED_TEXTS = {
    "uri": "https://example.invalid/",
    "email": "someone@example.invalid",
    "hostname": "example.invalid",
    "uuid": "00000000-0000-4000-8000-000000000000",
}
FORMATS = ("date", "time", "date-time", *_FIXED_TEXTS)
"""The formats of text that examples follow. Text of any other format is a word."""

_SECONDS = 30.0
_EXAMPLES = 12
_MAX_NESTED_REFERENCES = 4
_TEXT_RULES = {"enum", "const", "pattern", "minLength", "maxLength"}
_NUMBER_RULES = {"enum", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}


def examples_of(parameters: list[tuple[Any, Any]]) -> list[list[str]]:
    """Examples as JSON text, for each pair of a parameter's schema and the tool's schema that holds it.

    A parameter gets none if nothing fits it, or if the time runs out first.
    """
    if not parameters:
        return []
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"HYPOTHESIS_STORAGE_DIRECTORY": folder, "PYTHONHASHSEED": "0"}
        command, request = [sys.executable, "-P", __file__], json.dumps(parameters).encode()
        try:
            done = subprocess.run(command, input=request, env=environment, capture_output=True, timeout=_SECONDS)
        except subprocess.TimeoutExpired as expired:
            output = expired.stdout or b""
        else:
            if done.returncode:
                raise RuntimeError(f"hypothesis-jsonschema failed: {done.stderr[-1000:].decode(errors='replace')}")
            output = done.stdout
    found = [json.loads(line) for line in output.split(b"\n")[:-1]]
    return found + [[] for _ in parameters[len(found) :]]


def _prepared(node: Any, root: Any, references: int = 0) -> Any:
    """The schema in draft 7 and without recursion, as the library needs. Free texts and numbers become plain ones."""
    if isinstance(node, list):
        return [_prepared(item, root, references) for item in node]
    if not isinstance(node, dict):
        return node
    if isinstance(reference := node.get("$ref"), str):
        if references == _MAX_NESTED_REFERENCES or reference.partition("/")[0] != "#":
            return False  # No value fits this, so a tree ends here, and another document is never fetched.
        target = root
        for key in reference.split("/")[1:]:
            target = target[int(key) if isinstance(target, list) else key]
        return _prepared(target, root, references + 1)
    schema = {
        key: value if key in ("enum", "const") else _prepared(value, root, references)
        for key, value in node.items()
        if key not in ("$defs", "definitions", "default", "examples", "format", "properties")
    }
    if "properties" in node:
        schema["properties"] = {name: _prepared(each, root, references) for name, each in node["properties"].items()}
        schema.setdefault("additionalProperties", not node["properties"])
    elif node.get("type") == "object":
        schema.setdefault("propertyNames", {"format": "word"})
    if "prefixItems" in node:
        schema |= {"items": schema["prefixItems"], "additionalItems": schema.get("items", False)}
    if node.get("format") in FORMATS:
        schema["format"] = node["format"]
    elif node.get("type") == "string" and not node.keys() & _TEXT_RULES:
        schema["format"] = "word"
    if node.get("type") in ("integer", "number") and not node.keys() & _NUMBER_RULES:
        schema["enum"] = list(range(10))
    return schema


@functools.cache  # Tools often share a parameter.
def _draw(schema: str) -> list[str]:
    from hypothesis import HealthCheck, Phase, given, seed, settings, strategies
    from hypothesis_jsonschema import from_schema

    # The slots differ in their numbers, so that a list of unique texts can have several.
    slots = strategies.integers(0, 99).map(lambda number: f"{WORD_SLOT}{number}")
    formats = {"word": slots} | {name: strategies.just(text) for name, text in _FIXED_TEXTS.items()}
    found: list[str] = []

    @seed(0)
    @settings(
        max_examples=_EXAMPLES,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(from_schema(json.loads(schema), custom_formats=formats, codec=None))  # A codec takes a second to load.
    def collect(value: Any) -> None:
        with contextlib.suppress(UnicodeEncodeError):  # No model can write a lone surrogate.
            json.dumps(value, ensure_ascii=False).encode()
            found.append(json.dumps(value))

    collect()
    return found


def _main() -> None:
    import hypothesis_jsonschema  # noqa: F401 (A missing library must not pass for a schema that nothing fits.)

    for schema, root in json.load(sys.stdin):
        try:
            examples = _draw(json.dumps(_prepared(schema, root)))
        except Exception:  # The schema is not valid, or nothing fits it.
            examples = []
        print(json.dumps(examples), flush=True)


if __name__ == "__main__":
    _main()
