"""Plays one episode on any OpenEnv server.

`RemoteWorld` is what a user may subclass. Its `Game` sends the actions, reads the errors, and adds up the reward. The
two are apart so that the game's methods take no name that an author may want for a tool.
"""

import asyncio
from typing import Any

from agentenv_trl.backends.openenv.connection import OpenEnvConnection, ServerError, StepResult, bad_reply
from agentenv_trl.backends.openenv.sessions import Sessions
from agentenv_trl.backends.openenv.tasks import RemoteTask
from agentenv_trl.backends.openenv.tools import STEP, observation_text, result_text, value_text
from agentenv_trl.core import deadline
from agentenv_trl.core.episode import OVER
from agentenv_trl.core.errors import CrashError, SetupError, ToolError, WorldError
from agentenv_trl.core.score import Score
from agentenv_trl.core.signatures import check_arguments, invalid_arguments
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import END_TURN
from agentenv_trl.core.world import Context, World

LIST_TOOLS = {"type": "list_tools"}
_MAX_OPEN_TURNS = 100
_RAISED_IN_A_STEP = ("EXECUTION_ERROR", "VALIDATION_ERROR", "SESSION_ERROR")
"""With these codes, a server passes on what the environment raised on the model's action."""


class RemoteWorld(World):
    """Subclass this to give a server friendlier tools, and pass the class as `AgentEnv(url, world=...)`.

    Tools are `async def`, and play with `await self.step(action)` or `await self.call(name, **arguments)`.
    A subclass without tools keeps the server's. The episode ends when the server says that it is done.
    """

    opening: StepResult
    """The server's answer to the reset."""

    _game: "Game"

    def reset_arguments(self, task: Task) -> dict[str, Any]:
        """What the server's `reset` gets: by default the seed, what names the task there, and the task's `config`."""
        return self._game.reset_arguments()

    async def reset(self, task: Task) -> None:
        self.opening = await self._game.open(self.reset_arguments(task))

    async def observe(self) -> str:
        return self._game.opening_text(self.opening)

    def render(self, step: StepResult) -> str:
        """The text of a step. The model sees this when it uses the server's tools, and `call` returns it."""
        return self._game.text(step)

    async def step(self, action: dict[str, Any]) -> StepResult:
        """Send one action. One that the server finds invalid raises `ToolError`."""
        return await self._game.step(action)

    async def call(self, name: str, /, **arguments: Any) -> str:
        """Call one of the server's tools by its own name. Its error raises `ToolError`."""
        return self.render(await self._game.call(name, arguments))

    @property
    def rewards(self) -> list[float]:
        """The rewards that the server has given so far."""
        return list(self._game.rewards)

    async def on_reply(self, reply: str) -> str | None:
        if self._game.server_tools.takes_reply:
            return await self._game.reply(reply)
        prompt: Any = super().on_reply(reply)
        return None if prompt is None else str(prompt)

    async def score(self, reply: str) -> Score:
        """The last reward, or the sum. If you override this, await it too, since it detects a lost connection."""
        return await self._game.score(reply)

    async def close(self) -> None:
        if "_game" in vars(self):  # A reset can pass its deadline before the world has a game.
            await self._game.close()


def attach_game(world: World, game: "Game") -> None:
    vars(world)["_game"] = game


class Game:
    def __init__(self, sessions: Sessions, remote: RemoteTask, context: Context) -> None:
        self.remote_task, self.server_tools = remote, remote.server_tools
        self.rewards: list[float] = []
        self.done = False
        self.sessions, self._context = sessions, context
        self._options, self._rule = sessions.options, sessions.settings.rule
        self._key = object()
        self._connection: OpenEnvConnection | None = None
        self._opening: list[Any] | None = None
        self._replies_sent = 0
        self._scored = self._cut_short = False

    def reset_arguments(self) -> dict[str, Any]:
        task = self._context.task
        return {"seed": task.seed, **self.remote_task.selector, **task.config}

    async def open(self, arguments: dict[str, Any]) -> StepResult:
        await self.close()  # A subclass may reset twice, and must not wait for its own session.
        self._connection, step = await self.sessions.start(self._key, arguments, self._context)
        self._context.check_overrun = lambda: self._open_connection.check_alive()
        await self._check_opening(step)
        self._opening = [arguments]
        self.sessions.seeds.see(self._context.task.id, self._opening, self.opening_text(step))
        return step

    async def _check_opening(self, step: StepResult) -> None:
        check_opened(step)
        if not self.server_tools.takes_actions:
            listing = await self._send(LIST_TOOLS)
            self.server_tools.check_same(listed_tools(listing), self._context.task.id)

    def opening_text(self, step: StepResult) -> str:
        # Environments with tools have no fields of their own, and put their opening in the metadata.
        if step.observation or not step.metadata:
            return observation_text(step)
        return value_text(step.metadata.get("prompt") or step.metadata.get("message") or step.metadata)

    async def step(self, action: dict[str, Any]) -> StepResult:
        """Take an action, and end the episode if the server says that it is done."""
        try:
            return await self._act(action)
        finally:
            if self.done:
                self._context.finished = True

    async def call(self, name: str, arguments: dict[str, Any]) -> StepResult:
        return self._checked(await self.step(call_action(name, arguments)))

    def text(self, step: StepResult) -> str:
        is_result = "tool_name" in step.observation and not self.server_tools.takes_actions
        return result_text(step.observation.get("result")) if is_result else observation_text(step)

    async def reply(self, text: str) -> str | None:
        # A final reply cannot be refused, so what would break the server's JSON is replaced.
        text = text.encode(errors="replace").decode()
        try:
            step = self._checked(await self._act(call_action(END_TURN, {"response": text})))
        except ToolError:
            if self._context.calling is not None:
                raise
            self._end_as_it_stands()  # Outside a call, the model cannot be told to try again.
            return None
        self._replies_sent = len(self._context.replies)
        if step.done:
            return None
        result = step.observation.get("result")
        return value_text(result["prompt"]) if isinstance(result, dict) and "prompt" in result else result_text(result)

    async def score(self, reply: str) -> Score:
        if self.server_tools.takes_reply:
            await self._end_open_turns(reply if self._has_final_reply() else "")
        elif not self.done:
            await self._check_still_open()
        if self.done and not self.rewards:
            raise CrashError("the game ended, and the server never gave a reward", "no_reward")
        self._mark_scored()
        return Score(self._total(), solved=None if self.done and not self._cut_short else False)

    def _total(self) -> float:
        """OpenEnv does not say whether a step's reward is that step's own or the score so far."""
        if self._options.reward is None and any(self.rewards[:-1]):
            raise SetupError(
                f"{self.sessions.address.url} pays before the last step of a game ({self.rewards!s:.100}). Pass "
                'reward="sum" if each step earns its own reward, or reward="last" if each gives the score so far.'
            )
        return sum(self.rewards) if self._options.reward == "sum" else (self.rewards or [0.0])[-1]

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        await self.sessions.release(self._key, connection, reusable=self._scored or self.done)

    def _has_final_reply(self) -> bool:
        return len(self._context.replies) > self._replies_sent

    def _end_as_it_stands(self) -> None:
        """The model caused the end, so the game is scored, and ranks no higher than one that was played out."""
        self.done = self._cut_short = self._context.finished = self._context.incomplete = True
        self.rewards = self.rewards or [0.0]

    def _mark_scored(self) -> None:
        self._scored = self.sessions.has_scored = True

    @property
    def _open_connection(self) -> OpenEnvConnection:
        if self._connection is None:
            raise WorldError("the game was not reset. An own `reset` must `await super().reset(task)`", "not_reset")
        return self._connection

    def _drop(self, error: WorldError) -> WorldError:
        return self._open_connection.drop(error)

    async def _send(self, action: dict[str, Any]) -> StepResult:
        try:
            return await self._open_connection.play("step", action)
        except asyncio.CancelledError:  # A missed deadline ends the session, even if it counts as a mistake.
            self._end_as_it_stands()
            raise

    async def _act(self, action: dict[str, Any]) -> StepResult:
        if self.done:  # Some servers would take the step, and repeat their reward.
            raise ToolError(OVER)
        arguments = action.get("arguments") if action.get("type") == "call_tool" else action
        check_arguments(arguments)
        opening, self._opening = self._opening, None
        try:
            step = await self._send(action)
        except ServerError as error:
            raise self._classify(error, action) from None
        if action.get("type") == "call_tool" and not self.server_tools.takes_actions:
            self._check_answers(step, action)
        if step.done and step.reward is None and step.metadata.get("status") == "error":
            raise self._drop(WorldError(f"the server gave up: {step.metadata.get('error')}", "server_error"))
        if step.reward is not None:
            self.rewards.append(float(step.reward))
        self.done = step.done
        if opening is not None:
            self.sessions.seeds.see(self._context.task.id, [*opening, action], step.observation)
        return step

    def _check_answers(self, step: StepResult, action: dict[str, Any]) -> None:
        if (answered := step.observation.get("tool_name", action["tool_name"])) != action["tool_name"]:
            raise self._drop(bad_reply(f"the result of {answered!r:.80} for a call of {action['tool_name']!r}"))

    def _classify(self, error: ServerError, action: dict[str, Any]) -> Exception:
        if error.code == "VALIDATION_ERROR" and (problems := self._problems(error, action)):
            return invalid_arguments(problems)
        if error.code == "SESSION_ERROR" and "serialize unknown type" in error.text and "Error'>" in error.text:
            # OpenEnv cannot report what an action's own validator raised, and ends the session.
            self._end_as_it_stands()
            return ToolError(f"The action is invalid. {OVER}")
        if error.code == "EXECUTION_ERROR" and self._matches_mistakes(error.text):
            return ToolError(error.text)
        self._drop(error)
        if error.code not in _RAISED_IN_A_STEP:
            return error
        self._rule.check_message(error.text)
        return CrashError(f"{error} (to let the model play on, match it with the option `mistakes`)", "server_error")

    def _problems(self, error: ServerError, action: dict[str, Any]) -> list[tuple[Any, Any]]:
        """What is wrong with the action. This is empty if the invalid object was the server's own."""
        fields = set(action)
        if self.server_tools.takes_actions:
            fields |= set(self.server_tools.remote_tools[STEP].schema["properties"])
        errors = error.data.get("errors")
        problems = [(e.get("loc") or (), e.get("msg")) for e in errors or () if isinstance(e, dict)]
        if not problems:
            return [((), error.text)]
        return problems if all(not path or path[0] in fields for path, _ in problems) else []

    def _checked(self, step: StepResult) -> StepResult:
        """Raise a tool's error. As in MCP, it is the model's mistake, unless it reports a timeout or an outage."""
        error, result = step.observation.get("error"), step.observation.get("result")
        if isinstance(error, dict):
            kind, message = error.get("error_type"), str(error.get("message"))
        elif isinstance(result, dict) and (result.get("is_error") or result.get("isError")):
            kind, message = None, result_text(result)
        else:
            return step
        self._rule.check_message(message)
        if kind not in ("timeout", "transport_error") or self._matches_mistakes(message):
            raise ToolError(message)
        outage = self._drop(WorldError(f"the tool failed on the server: {message:.1000}", "server_error"))
        raise CrashError(str(outage), "server_timeout") if kind == "timeout" else outage

    def _matches_mistakes(self, message: str) -> bool:
        return bool(self._options.mistakes and self._options.mistakes.search(message))

    async def _end_open_turns(self, reply: str) -> None:
        """A server with `end_turn` gives its score only after every turn has had a reply."""
        for _ in range(_MAX_OPEN_TURNS):
            if self.done:
                return
            await self.reply(reply)
            reply = ""
        raise CrashError(f"the server wants more replies after {_MAX_OPEN_TURNS} empty ones", "no_reward")

    async def _check_still_open(self) -> None:
        """An open game's last reward only counts if the server still has the game."""
        try:
            async with deadline.within(self.sessions.settings.tool_timeout):
                await self._open_connection.request({"type": "state"}, "state")
        except TimeoutError:
            raise WorldError("the server no longer answers", "connection_lost") from None
        except ServerError:
            if not self._open_connection.healthy:  # On a healthy connection, the server just has no state to show.
                raise


def call_action(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "call_tool", "tool_name": name, "arguments": arguments}


def check_opened(step: StepResult) -> None:
    if step.done:
        reason = step.metadata.get("error", "the game is over before its first move")
        raise WorldError(f"the server's reset failed: {reason!s:.1000}", "reset_error")


def listed_tools(step: StepResult) -> Any:
    if not step.observation.get("tools") and "error" in step.metadata:
        raise WorldError(f"the server could not list its tools: {step.metadata['error']!s:.1000}", "server_error")
    return step.observation.get("tools")
