"""Gives TextArena's games for one player the interface of Gymnasium."""

import random
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from agentenv_trl.backends.gym.world import FORFEIT
from agentenv_trl.core.errors import SetupError, ToolError
from agentenv_trl.utils.extras import require
from agentenv_trl.utils.keywords import did_you_mean

PROMPT = "Play this game. Make each move with the tool `step`."
_one_at_a_time = threading.Lock()

# These tables go by a game's class, which all of its variants share.
_WON_WITH_ONE = """Bandit Countdown Crosswords Cryptarithm FifteenPuzzle FrozenLake Game2048 GuessTheNumber GuessWho
    Hangman LightsOut LogicPuzzle Mastermind Minesweeper PegJump RushHour Secretary Slitherlink Sokoban Sudoku
    ThreeCardMonte TowerOfHanoi UltimateTexasHoldem WordLadder WordSearch Wordle"""
_WINNING_REWARDS = dict.fromkeys(_WON_WITH_ONE.split(), 1) | {"Klondike": 52}
"""Other games, such as Blackjack and Set, count points and have no win."""
_ONLY_A_WIN_PAYS: dict[str, Callable[[float], bool]] = {
    # It pays the regret, which is 0 for the best button. Its branch that pays 1 for that button is never reached.
    "Bandit": lambda reward: reward in (0, 1),
    # It pays for each letter that has any digit at all, so stalling beats a wrong solution.
    "Cryptarithm": lambda reward: reward == 1,
}
_REFUSED = {"TwentyQuestions": "it pays for any guess that contains the word, so a list of words wins"}


@dataclass(frozen=True)
class Games:
    game_id: str
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self) -> "TextArenaEnv":
        require("textarena", "textarena")
        from textarena.envs.registration import ENV_REGISTRY

        if self.game_id not in ENV_REGISTRY:
            raise SetupError(f"TextArena has no game {self.game_id!r}.{did_you_mean(self.game_id, ENV_REGISTRY)}")
        kind = str(ENV_REGISTRY[self.game_id].entry_point).rpartition(":")[2].removesuffix("Env")
        if kind in _REFUSED:
            raise SetupError(f"{self.game_id} would teach the wrong thing: {_REFUSED[kind]}. Choose another game.")
        return TextArenaEnv(self, kind)


class TextArenaEnv:
    def __init__(self, games: Games, kind: str) -> None:
        self._games, self._kind = games, kind
        self.winning_reward = _WINNING_REWARDS.get(kind)

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        import textarena

        self._luck = random.Random(seed).getstate()
        with self._own_luck():
            try:
                self._env = self._bare = textarena.make(self._games.game_id, **self._games.keywords)
            except (ImportError, SyntaxError, LookupError, TypeError, ValueError) as error:
                raise SetupError(f"TextArena cannot make {self._games.game_id}: {error}") from error
            while isinstance(self._bare, textarena.core.Wrapper):
                self._bare = self._bare.env
            try:
                self._env.reset(num_players=1, seed=seed)
            except (AssertionError, ValueError) as error:
                raise SetupError(f"{self._games.game_id} cannot start with one player: {error}") from error
        if self._kind == "FifteenPuzzle":  # It announces a win with a method that its state lacks, and so would crash.
            self._bare.state.set_winners = lambda player_ids, reason: self._bare.state.set_outcome(1, reason)
        return self._news(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        try:
            if self._kind == "Set" and len(cards := re.findall(r"\d+", action)) > len(set(map(int, cards))):
                raise ToolError("Name three different cards.")  # The game would pay for one card, named three times.
            with self._own_luck():
                done, _ = self._env.step(action)
        except (ValueError, LookupError, ArithmeticError) as error:  # The games parse the model's text with few guards.
            raise ToolError("The game cannot read that move.") from error
        if not done:
            return self._news(), 0.0, False, False, {}
        rewards, facts = self._env.close()
        reason = str(facts[0].get("reason") or "")
        # TextArena pays for the progress so far when an invalid move ends a game, which would beat stopping.
        is_forfeit = bool(facts[0].get("invalid_move"))
        reward = 0.0 if is_forfeit else rewards[0]
        if self._kind in _ONLY_A_WIN_PAYS and not is_forfeit:
            reward = float(_ONLY_A_WIN_PAYS[self._kind](reward))
            reason = "You won." if reward else "You lost."
        is_success = None if self.winning_reward is None else reward >= self.winning_reward
        info = {"is_success": is_success, "reason": reason, FORFEIT: is_forfeit}
        return self._news() or reason, reward, True, False, info

    def _news(self) -> str:
        """TextArena's wrappers would repeat the whole history at each move."""
        _, messages = self._bare.get_observation()
        # A few games log the player's move with its arguments in the wrong places, so that its kind is a text.
        return "\n".join(
            text for _, text, kind in messages if not isinstance(kind, str) and kind.name != "PLAYER_ACTION"
        )

    @contextmanager
    def _own_luck(self) -> Iterator[None]:
        """The games draw from Python's global generator, so each takes its turn at it with a state of its own."""
        with _one_at_a_time:
            others = random.getstate()
            random.setstate(self._luck)
            try:
                yield
            finally:
                self._luck = random.getstate()
                random.setstate(others)
