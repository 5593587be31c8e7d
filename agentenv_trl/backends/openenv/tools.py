"""Turns a server's tools, and their results, into what the model sees. Nothing that it sends is run as code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from agentenv_trl.backends.openenv.connection import StepResult, bad_reply
from agentenv_trl.chat import schemas
from agentenv_trl.chat.schemas import aliases, argument_parser, as_parameters
from agentenv_trl.core.content import as_text, defuse, joined
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.images import Picture, picture_in
from agentenv_trl.core.signatures import check_arguments, map_texts
from agentenv_trl.core.tools import END_TURN, Tool, Toolset

STEP = "step"
_NETWORK_SECONDS = 10.0


@dataclass(frozen=True)
class RemoteTool:
    description: str
    schema: dict[str, Any]


@dataclass(frozen=True, eq=False)
class ServerTools:
    """What a server offers for a task."""

    remote_tools: Mapping[str, RemoteTool]
    takes_reply: bool = False
    """Whether it has `end_turn(response)`, which is not among `remote_tools`."""
    takes_actions: bool = False
    """Whether it lists no tools, so that `step` stands for its action."""
    served: bool = False
    """Whether this package serves it. Such a server checks arguments itself, in the words of a local world."""
    timeouts: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def listed(cls, listing: Any, **facts: Any) -> "ServerTools":
        tools = _parse_listing(listing)
        # A board game's own `end_turn()` takes no reply, and is a tool like any other.
        takes_reply = END_TURN in tools and "response" in tools[END_TURN].schema.get("properties", ())
        if takes_reply:
            del tools[END_TURN]
        return cls(tools, takes_reply, **facts)

    @classmethod
    def of_action(cls, schema: dict[str, Any]) -> "ServerTools":
        description = schema.get("description") or "Take one action, and see what follows."
        return cls({STEP: RemoteTool(str(description), _action_fields(schema))}, takes_actions=True)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tools"}

    @cached_property
    def tools(self) -> tuple[Tool, ...]:
        """The tools as the model sees them."""
        usable = aliases(list(self.remote_tools))
        return tuple(self._shown(name, usable[name], remote) for name, remote in self.remote_tools.items())

    def _shown(self, name: str, alias: str, remote: RemoteTool) -> Tool:
        run = _take_action if self.takes_actions else partial(_call_tool, name)
        description, schema = defuse(remote.description), remote.schema
        if self.served:  # Its schemas are a world's own, and so are tidy already.
            timeout, schema = self.timeouts.get(name), map_texts(defuse, schema)
            return Tool(alias, description, schema, run, timeout=timeout and timeout + _NETWORK_SECONDS)
        return Tool(alias, description, as_parameters(schema), run, argument_parser(schema, check_arguments))

    def check_same(self, listing: Any, task_id: str) -> None:
        """Stop the run if an episode is offered other tools than the model is shown."""
        now = ServerTools.listed(listing, served=self.served)
        if now.takes_reply == self.takes_reply and now.remote_tools == self.remote_tools:
            return
        difference = schemas.difference(Toolset(now.tools), Toolset(self.tools)) or f"changed: {END_TURN}"
        fix = "" if self.served else " If its tasks differ in their tools, pass `probe_each_task=True`."
        raise SetupError(
            f"For task {task_id!r} the server offers other tools than the model is shown ({difference}).{fix} "
            "If the server has changed, start the run again."
        )


async def _take_action(world: Any, /, **arguments: Any) -> Any:
    return world.render(await world.step(arguments))


async def _call_tool(name: str, world: Any, /, **arguments: Any) -> Any:
    return await world.call(name, **arguments)


def _parse_listing(listing: Any) -> dict[str, RemoteTool]:
    if not isinstance(listing, list):
        raise bad_reply(f"{listing!r:.80} for its list of tools")
    tools = {}
    for entry in listing:
        if not (isinstance(entry, dict) and isinstance(entry.get("name"), str)):
            raise bad_reply(f"a tool without a name: {entry!r:.80}")
        schema = entry.get("input_schema") or entry.get("inputSchema") or {"type": "object", "properties": {}}
        if not (isinstance(schema, dict) and isinstance(schema.get("properties", {}), dict)):
            raise bad_reply(f"a malformed schema for the tool {entry['name']!r:.80}")
        tools[entry["name"]] = RemoteTool(str(entry.get("description") or ""), schema)
    return tools


def _action_fields(schema: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in schema.items() if key not in ("title", "description")}
    properties = dict(fields.get("properties") or {})
    metadata = properties.get("metadata")
    if isinstance(metadata, dict) and metadata.get("type") == "object" and "metadata" not in schema.get("required", ()):
        del properties["metadata"]
    return fields | {"type": "object", "properties": properties}


def observation_text(step: StepResult) -> str:
    """A lone text field as it is, and anything else as JSON."""
    values = list(step.observation.values())
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    if len(values) == 1 and (picture := _optional_picture(values[0])):
        return joined([picture])
    return value_text(step.observation) if values else ""


def result_text(result: Any) -> str:
    """The text of an MCP result, or else its data."""
    if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
        return "" if result is None else value_text(result)
    blocks = [block for block in result["content"] if isinstance(block, dict)]
    if not blocks:
        return "" if result.get("data") is None else value_text(result["data"])
    return joined(_optional_picture(block) or block.get("text", f"[{block.get('type')} left out]") for block in blocks)


def value_text(value: Any) -> str:
    return as_text(value, _optional_picture)


def _optional_picture(block: Any) -> Picture | None:
    """A server's images are optional, so that a model that reads only text can still train on it."""
    try:
        picture = picture_in(block | {"mimeType": ""} if isinstance(block, dict) else block)
    except ValueError:
        return None
    return picture and picture._replace(is_optional=True)
