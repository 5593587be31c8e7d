"""A backend says where worlds run, and what is known about them before one is built."""

from collections.abc import Awaitable, Callable
from typing import Any

from agentenv_trl.core.content import Messages, shorten
from agentenv_trl.core.executor import SerialExecutor
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import Tool
from agentenv_trl.core.world import Context, World

_MAX_MISTAKE_CHARS = 1000


class Backend:
    """Backends are pickled into other processes, so they open connections and pools on first use."""

    name: str
    suite_type: type | None = None
    """The kind of `Suite` that plays it, unless that is the plain one."""
    has_expert = False
    hears_replies = False
    """Whether its worlds have an `on_reply` of their own, which must also hear the last reply."""

    def row(self, task: Task) -> dict[str, Any]:
        """The task's row in a dataset, less the columns that route it."""
        return {"prompt": task.messages}

    def prompt(self, task: Task) -> Messages | None:
        """The messages that a trainer would show, if they are more than a `Task` can hold."""
        return None

    def problem(self, task: Task) -> Task:
        """The task as its world meets it: with any data that is kept elsewhere, and without a seed that nothing reads.

        Its digest says which task a stored game is of.
        """
        return task

    def definition(self) -> dict[str, Any]:
        """What decides how its worlds play: any of `world`, `world_kwargs` and `address`, and options by name."""
        return {}

    def tools(self, task: Task) -> tuple[Tool, ...]:
        """The tools before access rules. Return the same `Tool` objects each time: toolsets are cached by them."""
        raise NotImplementedError

    def make(self) -> World | Awaitable[World]:
        """A world for one episode. As `async def`, this costs no thread."""
        raise NotImplementedError

    def executor(self) -> SerialExecutor:
        """What runs the methods of one world."""
        return SerialExecutor()

    def preparation(self, world: World, context: Context) -> Callable[[], object] | None:
        """Blocking work to do before the world's `reset`, such as copying in the task's files."""
        return None

    def observes(self, task: Task) -> bool:
        """Whether the world's `observe()` joins the prompt."""
        return False

    def needs_reply(self, task: Task) -> bool:
        """Whether replies go to the world's `on_reply`. The model is then also offered the tool `end_turn`."""
        return bool(task.turns)

    def has_solution(self, task: Task) -> bool:
        """Whether the task brings its own solution and its own tests, so that no other task vouches for it."""
        return False

    def has_own_end(self, task: Task) -> bool:
        """Whether the game ends by its own rules, so that a model which stops earlier has walked away."""
        return False

    def defines_solved(self, task: Task) -> bool:
        """Whether every scored episode is either solved or not. Otherwise, `solved` is `None` unless a score says."""
        return True

    def prepare(self, afresh: bool = False) -> None:
        """Called on the user's thread before episodes start. With `afresh`, a new training run or evaluation begins."""

    def word_mistake(self, error: Exception) -> str:
        """What the model reads after a mistake."""
        return shorten(f"Error: {str(error) or type(error).__name__}", _MAX_MISTAKE_CHARS)

    async def close(self) -> None:
        """Free what outlives episodes. This runs once, after the last teardown."""
