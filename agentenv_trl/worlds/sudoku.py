"""Sudoku: fill the blanks of a generated puzzle that has one solution."""

import functools
import itertools
import random
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from agentenv_trl import Move, Score, SetupError, Task, ToolError, World, tool

Difficulty = Literal["easy", "medium", "hard"]
Board = list[int]
"""The cells row by row, with 0 for a blank."""

MAX_MISTAKES = 3
BOXES = {4: (2, 2), 6: (2, 3), 9: (3, 3)}
BLANKS: dict[int, dict[Difficulty, int]] = {
    4: {"easy": 4, "medium": 7, "hard": 10},
    6: {"easy": 8, "medium": 14, "hard": 22},
    9: {"easy": 15, "medium": 30, "hard": 46},
}
RULES = (
    "Solve the Sudoku. Each row, column and box holds every digit once. Fill each blank (.) with `place`. "
    f"Rows and columns count from 1. {MAX_MISTAKES} mistakes lose the game."
)
_SIZES = {size * size: size for size in BOXES}
_EVAL_EVERY = 4
_SPARE_CALLS = 8
_Number = Annotated[int, Field(ge=1, le=9)]


@functools.cache
def _units(cells: int) -> list[list[list[int]]]:
    """For each cell, the other cells of its row, of its column and of its box."""
    size = _SIZES[cells]
    height, width = BOXES[size]
    keys = [(row, column, (row // height, column // width)) for row in range(size) for column in range(size)]
    return [
        [[other for other in range(cells) if other != cell and keys[other][kind] == key[kind]] for kind in range(3)]
        for cell, key in enumerate(keys)
    ]


def _options(board: Board, cell: int) -> list[int]:
    taken = {board[other] for unit in _units(len(board))[cell] for other in unit}
    return [digit for digit in range(1, _SIZES[len(board)] + 1) if digit not in taken]


def _has_one_place(board: Board, cell: int, digit: int) -> bool:
    """Whether the blank `cell` is the only place for `digit` in its row, column or box."""
    units = _units(len(board))[cell]
    return any(all(board[other] or digit not in _options(board, other) for other in unit) for unit in units)


def _tightest(board: Board) -> tuple[int, list[int]]:
    """The blank with the fewest digits to try, and those digits."""
    options = {}
    for cell in (cell for cell, digit in enumerate(board) if not digit):
        options[cell] = _options(board, cell)
        if len(options[cell]) < 2:
            return cell, options[cell]
    for cell, digits in options.items():
        for unit, digit in itertools.product(_units(len(board))[cell], digits):
            if not any(digit in options.get(other, ()) for other in unit):
                return cell, [digit]
    return min(options.items(), key=lambda item: len(item[1]))


def solutions(board: Board) -> Iterator[Board]:
    if all(board):
        yield board
        return
    cell, digits = _tightest(board)
    for digit in digits:
        yield from solutions([*board[:cell], digit, *board[cell + 1 :]])


def _full_board(size: int, rng: random.Random) -> Board:
    board = [0] * size * size

    def fill(cell: int) -> bool:
        digits = _options(board, cell)
        for board[cell] in rng.sample(digits, len(digits)):
            if cell + 1 == len(board) or fill(cell + 1):
                return True
        board[cell] = 0
        return False

    fill(0)
    return board


def _dig(board: Board, blanks: int, rng: random.Random) -> Board:
    """Blank only cells that follow from what is left. Played backwards, that proves the solution to be the only one."""
    for cell in rng.sample(range(len(board)), len(board)):
        digit, board[cell] = board[cell], 0
        if _options(board, cell) != [digit] and not _has_one_place(board, cell, digit):
            board[cell] = digit
        if board.count(0) == blanks:
            break
    return board


@functools.lru_cache(maxsize=4096)
def generate(size: int, blanks: int, seed: int, held_out: bool = False) -> str:
    """A puzzle as text. Its checksum decides whether it is `held_out`, so no seed gives training an eval puzzle."""
    rng = random.Random(seed)
    while True:
        board = _dig(_full_board(size, rng), blanks, rng)
        if board.count(0) == blanks:
            # Swapping digits changes no deduction, and costs less than a new puzzle.
            for _ in range(16):
                names = [".", *rng.sample("123456789"[:size], size)]
                puzzle = "".join(names[digit] for digit in board)
                if (zlib.crc32(puzzle.encode()) % _EVAL_EVERY == 0) == held_out:
                    return puzzle


def sudoku_tasks(
    size: int = 4, difficulty: Difficulty = "easy", *, blanks: int | None = None, train: int = 200, eval: int = 50
) -> list[Task]:
    """Tasks of one size (4, 6 or 9) and grade. `blanks` replaces the grade's count: 1 makes a game of one call."""
    count = _checked_blanks(size, difficulty, blanks)
    label = f"{size}x{size}-{difficulty if blanks is None else f'{blanks}-blanks'}"
    config = {"size": size, "blanks": count}
    return [
        Task(id=f"{split}-{label}-{index}", split=split, prompt=RULES, config=config, max_calls=count + _SPARE_CALLS)
        for split, total in (("train", train), ("eval", eval))
        for index in range(total)
    ]


def _checked_blanks(size: int, difficulty: Difficulty, blanks: int | None) -> int:
    if size not in tuple(BLANKS) or difficulty not in tuple(BLANKS[size]):
        raise SetupError(
            f"Sudoku's size is 4, 6 or 9, and its difficulty easy, medium or hard; got {size!r}, {difficulty!r}."
        )
    if blanks is not None and blanks not in range(1, BLANKS[size]["hard"] + 1):
        raise SetupError(f"A Sudoku of size {size} has from 1 to {BLANKS[size]['hard']} blanks, not {blanks!r}.")
    return BLANKS[size][difficulty] if blanks is None else int(blanks)


def _parse(puzzle: str) -> Board:
    board = [0 if mark in "._" else "0123456789".find(mark) for mark in "".join(puzzle.split())]
    if len(board) not in _SIZES or not all(0 <= digit <= _SIZES[len(board)] for digit in board) or all(board):
        raise SetupError("config.puzzle takes 16, 36 or 81 digits, row by row, with `.` or 0 for each blank.")
    return board


@functools.lru_cache(maxsize=4096)
def _only_solution(puzzle: str) -> Sequence[int]:
    board = _parse(puzzle)
    clash = any(digit and digit not in _options(board, cell) for cell, digit in enumerate(board))
    found = [] if clash else list(itertools.islice(solutions(board), 2))
    if len(found) != 1:
        raise SetupError(f"config.puzzle has {'several solutions' if found else 'no solution'}. It needs exactly one.")
    return tuple(found[0])


class Sudoku(World):
    """A task's config has a `puzzle`, or else the `size` and the `difficulty` or `blanks` of one made from its seed.

    A solve earns 1, and an unfinished board half of the share that was filled. Each mistake takes a tenth off either,
    and the third loses. A `puzzle` is written as its digits row by row, with `.` for a blank.
    """

    @classmethod
    def default_tasks(cls) -> Iterable[Task]:
        grades = [sudoku_tasks(size, difficulty, train=120, eval=30) for size in BLANKS for difficulty in BLANKS[size]]
        return itertools.chain.from_iterable(zip(*grades, strict=True))

    def reset(self, task: Task) -> None:
        try:
            puzzle = str(task.config.get("puzzle") or self._generated(task))
            self.board, self.solution = _parse(puzzle), _only_solution(puzzle)
        except SetupError as error:
            raise SetupError(f"Task {task.id!r}: {error}") from None
        self.size, self.blanks, self.mistakes = _SIZES[len(self.board)], self.board.count(0), 0

    def _generated(self, task: Task) -> str:
        size = task.config.get("size", 9)
        blanks = _checked_blanks(size, task.config.get("difficulty", "easy"), task.config.get("blanks"))
        return generate(int(size), blanks, task.seed, held_out=task.split != "train")

    def observe(self) -> str:
        marks = [str(digit or ".") for digit in self.board]
        rows = [" ".join(marks[start : start + self.size]) for start in range(0, len(marks), self.size)]
        height, width = BOXES[self.size]
        return "\n".join([f"Digits 1-{self.size}. A box has {height} rows and {width} columns.", *rows])

    @tool
    def place(self, row: _Number, column: _Number, digit: _Number) -> str:
        """Write a digit in a blank cell."""
        cell = (row - 1) * self.size + column - 1
        if max(row, column, digit) > self.size:
            raise self._refuse(f"Use numbers from 1 to {self.size}.")
        if self.board[cell]:
            raise self._refuse("That cell is not blank.")
        if digit != self.solution[cell]:
            raise self._refuse("That digit is wrong.")
        self.board[cell] = digit
        if left := self.board.count(0):
            return f"Right. Blanks left: {left}."
        self.finish()
        return "Solved."

    def _refuse(self, reason: str) -> ToolError:
        self.mistakes += 1
        if self.mistakes < MAX_MISTAKES:
            return ToolError(f"{reason} Mistakes: {self.mistakes} of {MAX_MISTAKES}.")
        self.finish()
        return ToolError(f"{reason} You lost.")

    def score(self, reply: str) -> Score:
        filled, solved = 1 - self.board.count(0) / self.blanks, all(self.board)
        reward = (1 if solved else filled / 2) * (1 - self.mistakes / 10)
        return Score(reward, solved, {"filled": filled, "wrong_moves": self.mistakes})

    def expert(self, rng: random.Random) -> Generator[Move, str, None]:
        """Plays from the board as it is shown, always the first blank that can be deduced."""
        board = _parse(self.observe().partition("\n")[2])
        solution = next(solutions(list(board)))
        while not all(board):
            cell, _ = _tightest(board)
            board[cell] = solution[cell]
            yield "place", {"row": cell // self.size + 1, "column": cell % self.size + 1, "digit": board[cell]}
