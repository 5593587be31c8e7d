import random
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from agentenv_trl.core.signatures import describe
from agentenv_trl.core.tools import Toolset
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
    assert any(arguments.get("tree", {}).get("label") == "" for arguments in edges)
