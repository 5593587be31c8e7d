import asyncio
import random

import pytest

from agentenv_trl import AgentEnv, SetupError, Task
from agentenv_trl.rollout.expert_policy import play_expert
from agentenv_trl.worlds.sudoku import BLANKS, BOXES, Sudoku, generate, sudoku_tasks

GRADES = [(size, difficulty) for size in BLANKS for difficulty in BLANKS[size]]
SMALL = Task(id="t", prompt="", config={"puzzle": "..34 3412 2143 4321"})


def fitting(board, size, cell):
    """Written apart from the world's own solver, to check it."""
    (height, width), (row, column) = BOXES[size], divmod(cell, size)
    box = row // height, column // width
    peers = [
        n
        for n in range(size**2)
        if n // size == row or n % size == column or (n // size // height, n % size // width) == box
    ]
    return set("123456789"[:size]) - {board[n] for n in peers}


def count_solutions(board, size):
    options = {cell: fitting(board, size, cell) for cell, mark in enumerate(board) if mark == "."}
    if not options:
        return 1
    cell = min(options, key=lambda cell: len(options[cell]))
    return sum(count_solutions(board[:cell] + digit + board[cell + 1 :], size) for digit in options[cell])


@pytest.mark.parametrize(("size", "difficulty"), GRADES)
def test_puzzles_have_one_solution_and_their_grade(size, difficulty):
    for seed in range(3 if size == 9 else 20):
        puzzle = generate(size, BLANKS[size][difficulty], seed)
        assert (count_solutions(puzzle, size), puzzle.count(".")) == (1, BLANKS[size][difficulty])


def test_even_the_smallest_game_keeps_its_splits_apart():
    train, held_out = ({generate(4, 1, seed, held_out) for seed in range(1000)} for held_out in (False, True))
    assert not train & held_out and min(len(train), len(held_out)) > 400
    assert generate(6, 22, 5) == generate.__wrapped__(6, 22, 5)


def test_the_expert_solves_every_grade_and_idling_earns_nothing():
    with AgentEnv.local("sudoku") as env:
        suite = env.suites[0]
        for task in (env.tasks[f"{split}-{n}x{n}-{grade}-0"] for split in ("train", "eval") for n, grade in GRADES):
            outcome = asyncio.run(play_expert(suite.start(task), random.Random(0)))
            assert (outcome.reward, len(outcome.calls)) == (1, task.config["blanks"])
            idle = env.episode(task.id).result()
            assert (idle.reward, idle.observation) == (0, outcome.observation)


def play(*moves):
    with AgentEnv.local(Sudoku, [SMALL]) as env:
        episode = env.episode("t")
        results = [episode.call("place", row=row, column=column, digit=digit) for row, column, digit in moves]
        return results, episode.result()


def test_scores():
    assert play((1, 1, 1))[1].reward == 0.25
    results, outcome = play((1, 1, 2), (1, 1, 1), (1, 2, 2))
    assert (results[-1], outcome.reward, outcome.solved) == ("Solved.", 0.9, True)
    results, outcome = play((9, 9, 9), (1, 3, 3), (1, 1, 4), (1, 1, 1))
    assert "You lost" in results[2] and (outcome.reward, outcome.fault) == (0, None)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"puzzle": "." * 81}, "several solutions"),
        ({"puzzle": "11" + "." * 14}, "no solution"),
        ({"puzzle": "123"}, "16, 36 or 81"),
        ({"size": [9]}, "4, 6 or 9"),
        ({"size": 4, "blanks": 16}, "from 1 to 10"),
    ],
)
def test_a_bad_config_is_a_setup_error(config, message):
    with pytest.raises(SetupError, match=f"Task 't'.*{message}"):
        Sudoku().reset(Task(id="t", prompt="", config=config))


def test_a_hard_published_puzzle_and_the_smallest_game():
    hard = "8..........36......7..9.2...5...7.......457.....1...3...1....68..85...1..9....4.."
    for task in (Task(id="t", prompt="", config={"puzzle": hard}), *sudoku_tasks(4, blanks=1, train=1, eval=1)):
        world = Sudoku()
        world.reset(task)
        for _, arguments in world.expert(random.Random(0)):
            world.place(**arguments)
        assert world.score("").reward == 1
