"""The `World` that an episode plays when its game runs on a server."""

from typing import Any

from agentenv_trl.backends.openenv.connection import StepResult
from agentenv_trl.backends.openenv.game import Game
from agentenv_trl.core.score import Score
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import World


class RemoteWorld(World):
    """Subclass this to give a server friendlier tools, and pass the class as `AgentEnv(url, world=...)`.

    Tools are `async def`, and play with `await self.step(action)` or `await self.call(name, **arguments)`.
    A subclass without tools keeps the server's. The episode ends when the server says that it is done.
    """

    opening: StepResult
    """The server's answer to the reset."""

    _game: Game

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
        if self._game.plan.offer.takes_reply:
            return await self._game.reply(reply)
        prompt: Any = super().on_reply(reply)
        return None if prompt is None else str(prompt)

    async def score(self, reply: str) -> Score:
        """The last reward, or the sum. If you override this, await it too, since it detects a lost connection."""
        return await self._game.score(reply)

    async def close(self) -> None:
        if "_game" in vars(self):  # A reset can pass its deadline before the world has a game.
            await self._game.close()


def attach_game(world: World, game: Game) -> None:
    """This is no method of `RemoteWorld`, where it would take a name that an author may want for a tool."""
    vars(world)["_game"] = game
