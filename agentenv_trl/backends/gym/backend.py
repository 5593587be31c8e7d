"""Makes the worlds of an environment with Gymnasium's interface."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from agentenv_trl.backends.fleet import Fleet
from agentenv_trl.backends.gym.actions import step_tool
from agentenv_trl.backends.gym.textarena import TextArenaEnv
from agentenv_trl.backends.gym.world import GymFleetWorld, GymWorld
from agentenv_trl.backends.local import ClassBackend
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import Task
from agentenv_trl.utils.extras import require

_SPLITS = {"train": 2000, "eval": 200}
_LAKES = ("FrozenLake", "FrozenLake8x8")


@dataclass(frozen=True)
class Registered:
    """Makes the environment with this id in Gymnasium's registry. Given a number, it makes a vector of so many."""

    id: str
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, *num_envs: int) -> Any:
        require("gymnasium", "gymnasium")
        import gymnasium

        try:
            with_text = "ansi" in gymnasium.make(self.id, **self.keywords).metadata.get("render_modes", ())
            keywords = {**({"render_mode": "ansi"} if with_text else {}), **self.keywords}
            return (gymnasium.make_vec if num_envs else gymnasium.make)(self.id, *num_envs, **keywords)
        except (gymnasium.error.Error, TypeError) as error:
            raise SetupError(f"Gymnasium cannot make {self.id}: {error}") from error


class GymBackend(ClassBackend):
    def __init__(
        self, name: str, make: Callable[..., Any], actions: Sequence[str] | None, unfinished_reward: float, slots: Any
    ) -> None:
        self._arguments = name, make, actions, unfinished_reward, slots
        sample = make() if slots is None else make(1)
        try:
            space, self._has_goal = _inspected(sample, slots is not None)
        finally:
            getattr(sample, "close", tuple)()
        rules = {"unfinished_reward": unfinished_reward, "has_goal": self._has_goal}
        if slots is None:
            super().__init__(GymWorld, {"make": make, **rules})
        else:
            from agentenv_trl.backends.gym.vector import simulator

            super().__init__(GymFleetWorld, {"fleet": Fleet(simulator(make, type(sample)), slots), **rules})
        self.name, self._tools = name, (step_tool(space, actions, GymWorld.act),)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def definition(self) -> dict[str, Any]:
        _, make, actions, unfinished_reward, _ = self._arguments
        made_by = vars(make) if is_dataclass(make) else make
        return {"env": made_by, "actions": actions, "unfinished_reward": unfinished_reward}

    def has_own_end(self, task: Task) -> bool:
        return True

    def defines_solved(self, task: Task) -> bool:
        return self._has_goal

    async def close(self) -> None:
        if fleet := self.world_kwargs.get("fleet"):
            await asyncio.to_thread(fleet.close)


def _inspected(env: Any, wants_vector: bool) -> tuple[Any, bool]:
    """The space of one player's actions, and whether the game is known to be won or lost."""
    if not (hasattr(env, "step") and hasattr(env, "reset")) or hasattr(env, "num_envs") != wants_vector:
        raise SetupError(
            "Give an id, or a function that makes a new environment. With `slots`, the function takes a number and "
            f"makes a vector environment of that size. This one made {env!r:.80}."
        )
    if "seed" not in inspect.signature(env.reset).parameters:
        raise SetupError("The environment's `reset` must take `seed`, so that a group's rollouts play the same game.")
    space = getattr(env, "single_action_space" if wants_vector else "action_space", None)
    if isinstance(env, TextArenaEnv):
        return space, env.winning_reward is not None
    # FrozenLake's `info` has no `is_success`, but its only reward is for reaching the goal.
    spec = getattr(env, "spec", None)
    has_own_rewards = getattr(spec, "additional_wrappers", ()) or "reward_schedule" in getattr(spec, "kwargs", ())
    return space, getattr(spec, "name", "") in _LAKES and not has_own_rewards


def seeded_tasks(prompt: str) -> list[Task]:
    return [
        Task(id=f"{split}-{number}", split=split, prompt=prompt)
        for split, count in _SPLITS.items()
        for number in range(count)
    ]
