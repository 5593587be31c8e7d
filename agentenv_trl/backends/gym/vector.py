"""Gymnasium's vector environments as simulators. They have no masked step, so each kind needs its own way round."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from agentenv_trl.backends.fleet.simulator import Mask, Simulator
from agentenv_trl.backends.gym.world import GymStep, reset, step, view
from agentenv_trl.core.errors import SetupError

Make = Callable[[int], Any]

_TRIAL_SLOTS, _TRIAL_STEPS = 3, 20


def simulator(make: Make, vector_class: type) -> Callable[[int], Simulator]:
    if issubclass(vector_class, SyncVectorEnv):
        return partial(SeparateEnvs, make)
    _check_independence(make)
    return partial(SharedArrays, make)


class SeparateEnvs(Simulator):
    """A `SyncVectorEnv` is a list of environments, so each slot steps its own."""

    def __init__(self, make: Make, slots: int) -> None:
        self._env = make(slots)

    def reset(self, starts: list[Any], mask: Mask) -> Any:
        return self._each(reset, starts, mask)

    def step(self, actions: list[Any], mask: Mask) -> Any:
        return self._each(step, actions, mask)

    def _each(self, method: Callable[..., GymStep], values: list[Any], mask: Mask) -> dict[int, GymStep | Exception]:
        results: dict[int, GymStep | Exception] = {}
        for slot in np.flatnonzero(mask).tolist():
            try:
                results[slot] = method(self._env.envs[slot], values[slot])
            except Exception as error:
                results[slot] = error
        return results

    def close(self) -> None:
        self._env.close()


class SharedArrays(Simulator):
    """Steps every slot, and then puts back the state of those that sat out.

    The state is each NumPy array that has another shape in a vector of one. That vector also does the resets, since a
    larger one would give a seed another start in each slot.
    """

    def __init__(self, make: Make, slots: int) -> None:
        # With one slot, no shape would differ.
        self._env, self._single = make(max(2, slots)), make(1)
        self._env.reset(seed=0)
        self._single.reset(seed=0)
        self._filler = self._env.single_action_space.sample()
        self._state = [
            (layer, single, name, (slice(None),) * _slot_axis(array, vars(single)[name]))
            for layer, single in zip(_layers(self._env), _layers(self._single), strict=True)
            for name, array in vars(layer).items()
            if isinstance(array, np.ndarray) and array.shape != np.shape(vars(single).get(name, array))
        ]

    def reset(self, starts: list[Any], mask: Mask) -> Any:
        results = {}
        for slot in np.flatnonzero(mask).tolist():
            observations, _ = self._single.reset(seed=starts[slot])
            results[slot] = GymStep(view(None, next(iterate(self._single.observation_space, observations))))
            for layer, single, name, before in self._state:
                vars(layer)[name][*before, slot] = vars(single)[name][*before, 0]
        return results

    def step(self, actions: list[Any], mask: Mask) -> Any:
        env, idle = self._env, np.flatnonzero(~np.pad(mask, (0, self._env.num_envs - len(mask))))
        saved = [vars(layer)[name][*before, idle] for layer, _, name, before in self._state]
        chosen = [self._filler if slot in idle else actions[slot] for slot in range(env.num_envs)]
        space = env.single_action_space
        batch = concatenate(space, chosen, create_empty_array(space, env.num_envs))
        observations, rewards, terminated, truncated, info = env.step(batch)
        seen = list(iterate(env.observation_space, observations))
        flags = {name: info[name] for name in ("is_success", "success") if name in info}
        results = {
            slot: GymStep(
                view(None, seen[slot]),
                float(rewards[slot]),
                bool(terminated[slot]),
                bool(truncated[slot]),
                {name: flag[slot] for name, flag in flags.items()},
            )
            for slot in np.flatnonzero(mask).tolist()
        }
        for (layer, _, name, before), values in zip(self._state, saved, strict=True):
            vars(layer)[name][*before, idle] = values
        return results

    def close(self) -> None:
        self._env.close()
        self._single.close()


def _layers(env: Any) -> list[Any]:
    return [env, *_layers(env.env)] if isinstance(env, VectorWrapper) else [env]


def _slot_axis(array: Any, single: Any) -> int:
    return next(axis for axis, (size, one) in enumerate(zip(array.shape, single.shape, strict=True)) if size != one)


def _check_independence(make: Make) -> None:
    """Play one game in three slots at three speeds. State that we cannot reach would make them differ."""
    trial = SharedArrays(make, _TRIAL_SLOTS)
    space = make(1).single_action_space
    space.seed(0)
    actions = [space.sample() for _ in range(_TRIAL_STEPS)]
    try:
        games = [[first] for first in trial.reset([0] * _TRIAL_SLOTS, np.ones(_TRIAL_SLOTS, bool)).values()]
        for tick in range(_TRIAL_SLOTS * _TRIAL_STEPS):
            playing = [len(game) <= _TRIAL_STEPS and not (game[-1].terminated or game[-1].truncated) for game in games]
            mask = np.array(playing) & (tick % np.arange(1, _TRIAL_SLOTS + 1) == 0)
            moves = [actions[min(len(game), _TRIAL_STEPS) - 1] for game in games]
            for slot, result in trial.step(moves, mask).items() if mask.any() else ():
                games[slot].append(result)
    finally:
        trial.close()
    if any(game != games[0] for game in games):
        raise SetupError(
            "This vector environment cannot be a fleet: one seed and the same actions gave different games. Its state "
            "must be in NumPy arrays of its own, and its steps must use no luck. Leave out `slots`, and each episode "
            "gets an environment of its own."
        )
