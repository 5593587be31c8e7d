import datetime
import random
import socket
import subprocess
import sys
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from agentenv_trl.core.signatures import describe
from agentenv_trl.core.tools import Tool, Toolset
from agentenv_trl.inspect.guessing import Guesser


class Tree(BaseModel):
    label: Annotated[str, Field(min_length=8, max_length=9)]
    children: list["Tree"] = []


def everything(
    world,
    tree: Tree,
    pair: tuple[int, bool],
    level: Annotated[int, Field(gt=20, lt=23)],
    step: Annotated[int, Field(multiple_of=5)],
    share: Annotated[float, Field(ge=-1, le=0)],
    side: Literal["left"] | None,
    row: Annotated[list[Literal[1, 2]], Field(min_length=5)],
    day: datetime.date,
    code: Annotated[str, Field(pattern="^[A-Z]{2}-[0-9]{3}$")],
    names: list[str],
    extra: dict[str, int] | None = None,
):
    """Takes one of each."""


def test_made_up_arguments_are_valid():
    tool = describe(everything, "everything")
    guesser = Guesser(Toolset([tool]), random.Random(0))
    parsed = [tool.parse(guesser.call()[1]) for _ in range(200)]
    assert {arguments["level"] for arguments in parsed} == {21, 22}
    assert {arguments["side"] for arguments in parsed} == {"left", None}
    edges = [arguments for _, arguments in guesser.edge_calls(*guesser.call())]
    assert any(arguments.get("share") == -1 for arguments in edges)
    assert any(arguments["names"][:1] == [""] for arguments in edges)
    assert any(-100_000 in (arguments.get("extra") or {}).values() for arguments in edges)


def guesser_for(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return Guesser(Toolset([Tool("move", "", schema, print)]), random.Random(0))


def test_words_on_the_screen_are_tried_wherever_text_fits():
    text = {"type": "string"}
    guesser = guesser_for(word=text, short=text | {"maxLength": 3}, words={"type": "array", "items": text})
    guesser.read("Say xyzzy or foo.")
    calls = [guesser.call()[1] for _ in range(100)]
    assert "xyzzy" in {call["word"] for call in calls} & {word for call in calls for word in call["words"]}
    assert {"foo"} == {call["short"] for call in calls} & {"foo", "xyzzy"}


def test_a_made_up_address_leads_nowhere():
    guesser = guesser_for(page={"type": "string", "format": "uri"}, to={"type": "string", "format": "email"})
    assert all("example.invalid" in text for _ in range(20) for text in guesser.call()[1].values())


def test_a_seed_gives_the_same_calls_in_another_process_and_leaves_no_file(tmp_path):
    tool = "Toolset([describe(everything, 'everything')])"
    script = f"from {__name__} import *; g = Guesser({tool}, random.Random(1)); print(ascii([g.call(), g.call()]))"
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}; {script}"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    guesser = Guesser(Toolset([describe(everything, "everything")]), random.Random(1))
    assert (printed.strip(), list(tmp_path.iterdir())) == (ascii([guesser.call(), guesser.call()]), [])


def test_an_argument_that_cannot_be_made_is_left_out_and_no_reference_is_fetched(caplog):
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        loop, never = {"$ref": "#/properties/loop"}, {"type": "integer", "minimum": 2, "maximum": 1}
        guesser = guesser_for(remote=remote, loop=loop, never=never, invalid={"type": 7}, fine={"const": 1})
        assert guesser.call() == ("move", {"fine": 1})
        assert list(guesser.edge_calls("move", {}))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "'never' of 'move'" in caplog.text


def test_a_pattern_that_backtracks_without_end_hangs_nothing(monkeypatch):
    monkeypatch.setattr("agentenv_trl.inspect.schema_examples._SECONDS", 3)
    slow = {"type": "string", "pattern": "^(a+)+$", "enum": ["a" * 60 + "!"]}
    guesser = guesser_for(slow=slow, fine={"const": 1})
    assert guesser.call() == ("move", {"fine": 1})
    assert list(guesser.edge_calls("move", {}))
