"""Connects to Wordle on this package's server or on TextArena's. Both look the same to the model."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

from agentenv_trl.backends.openenv import RemoteWorld, StepResult
from agentenv_trl.backends.openenv.discovery import OpenEnvHttp
from agentenv_trl.backends.openenv.sessions import OpenEnvOptions
from agentenv_trl.backends.remote.address import Address
from agentenv_trl.core.errors import SetupError, ToolError, WorldError
from agentenv_trl.core.score import Score
from agentenv_trl.core.signatures import tool
from agentenv_trl.core.task import Task
from agentenv_trl.data.rows import TaskInput
from agentenv_trl.env import AgentEnv
from agentenv_trl.worlds.wordle import GUESSES, MAX_INVALID, Wordle, rules

_RULES = re.compile(rf"secret 5-letter word.*? {GUESSES} attempts", re.DOTALL)
_MARKS = re.compile(r"Feedback:\n(?:[A-Z] ){4}[A-Z]\n((?:[GYX] ){4}[GYX])")
_LOSS_SHARE = 0.4
_TASKS = {"train": 1536, "eval": 512}


def connect_wordle(url: str, tasks: TaskInput | None = None, **options: Any) -> AgentEnv:
    """Wordle at `url`, with the splits `train` and `eval` and the tool `guess(word)`. Options are `AgentEnv`'s."""
    connection = OpenEnvOptions.of(
        {name: value for name, value in options.items() if name in OpenEnvOptions.model_fields}
    )
    with contextlib.closing(OpenEnvHttp(Address(url, connection))) as http:
        http.wake()
        is_textarena = "message" in http.action_schema().get("properties", {})
    env = AgentEnv(url, tasks, **({"world": TextArenaWordle} if is_textarena else {}) | options)
    try:
        with env.episode(next(iter(env.tasks))) as game:
            game.next_turn()  # A server with another game is refused here, before the model loads.
            if not any(schema["function"]["name"] == "guess" for schema in game.tools):
                raise SetupError(
                    f"{url} has no tool `guess`. Start `agentenv-trl serve wordle`, or TextArena's Wordle."
                )
    except BaseException:
        env.close()
        raise
    return env


class TextArenaWordle(RemoteWorld):
    """TextArena's `Wordle-v0`. It repeats the whole history in each answer, and pays part of a win for a loss.

    It picks a secret at random whatever the seed, so a group's rollouts differ, and `eval` is not held out.
    """

    @classmethod
    def default_tasks(cls) -> Iterable[Task]:
        for split, count in _TASKS.items():
            yield from (Task(id=f"{split}-{number}", split=split, prompt=rules()) for number in range(count))

    async def reset(self, task: Task) -> None:
        await super().reset(task)
        self.history = _history(self.opening)
        self.guesses: list[str] = []
        self.invalid = 0
        self.won = False
        if not _RULES.search(self.history):
            raise SetupError(
                "This server does not play Wordle with five letters: set TEXTARENA_ENV_ID=Wordle-v0 there."
            )
        self._game.sessions.seeds.warn("is TextArena's server, which ignores seeds")

    @tool
    async def guess(self, word: str) -> str:
        word = word.strip().lower()
        # Only five letters are ever sent, so that a guess can never pass for the server's feedback.
        if not re.fullmatch(r"[a-z]{5}", word):
            raise self._refuse("Give five letters.")
        if word in self.guesses:
            raise self._refuse("You have tried that word.")
        step = await self.step({"message": f"[{word}]"})
        history, seen = _history(step), self.history
        news, self.history = history.removeprefix(seen), history
        marks = _MARKS.findall(news)
        # A win has no feedback. Nor has a second invalid word in a row, which ends the game with less than 1.
        self.won = step.done and step.reward == 1 and not marks
        if not (marks or self.won):
            if not (step.done or "invalid move" in news):
                raise WorldError(f"TextArena answered a guess with {news!r:.200}", "bad_reply")
            raise self._refuse("That is not in the word list.", ended=step.done)
        self.guesses.append(word)
        status = (
            "You won." if self.won else "You lost." if step.done else f"Guesses left: {GUESSES - len(self.guesses)}."
        )
        return f"{word}: {marks[-1] if marks else 'G G G G G'}. {status}"

    guess.__doc__ = Wordle.guess.__doc__

    def _refuse(self, reason: str, ended: bool = False) -> ToolError:
        self.invalid += 1
        if self.invalid < MAX_INVALID and not ended:
            return ToolError(f"{reason} Try another word.")
        self.finish()
        return ToolError(f"{reason} Too many invalid guesses. You lost.")

    async def score(self, reply: str) -> Score:
        """TextArena pays up to 0.8 for a loss, even one by invalid words. Scaled down, no loss comes near a win."""
        await super().score(reply)
        paid = self.rewards[-1] if self.rewards else 0.0
        reward = (1 if self.won else _LOSS_SHARE * paid) * (1 - self.invalid / 20)
        metrics = {"guesses": len(self.guesses), "invalid_guesses": self.invalid, "server_reward": paid}
        return Score(reward, self.won, metrics)


def _history(step: StepResult) -> str:
    messages = step.observation.get("messages") or ()
    return "".join(str(message.get("content", "")) for message in messages if isinstance(message, dict))
