"""reasoning-gym, Gymnasium and TextArena, each through its real package."""

import json
import pickle
import random
import re

import gymnasium
import numpy as np
import pytest
import reasoning_gym
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from agentenv_trl import AgentEnv, SetupError, Task, check, cli, evaluate, read_traces
from agentenv_trl.backends.reasoning_gym import Puzzles
from agentenv_trl.runs.identity import Identity, describe_worlds
from tests.support.training import call, train

LAKE = {"env_kwargs": {"is_slippery": False}, "actions": ["left", "down", "right", "up"]}


def replying(env, task, reply):
    episode = env.episode(task)
    episode.next_turn().end(reply)
    return episode.result()


def test_reasoning_gym_gives_its_own_puzzles_and_scores():
    theirs = reasoning_gym.create_dataset("chain_sum", seed=7, size=300, max_terms=3)
    with AgentEnv.reasoning_gym("chain_sum", {"seed": 7, "max_terms": 3}) as env:
        assert [row["prompt"][-1]["content"] for row in env.dataset.take(300)] == [each["question"] for each in theirs]
        assert replying(env, "stream-5", f"Hm, 12. <answer>{theirs[5]['answer']}</answer>").reward == 1
        assert replying(env, "stream-5", "<answer>a lot</answer>").reward == 0
        assert len(env.dataset_for("eval")) == 200
        assert train(env, [f"<answer>{theirs[0]['answer']}</answer>"]).rewards[:2] == [1, 1]


@pytest.mark.parametrize("answer", ["99**98**97", "exit()", "input()", "print(1)", "nan"])
def test_an_answer_that_a_scorer_runs_is_scored_and_harms_no_later_one(answer, monkeypatch):
    monkeypatch.setattr("agentenv_trl.backends.reasoning_gym.SECONDS", 3)
    with AgentEnv.reasoning_gym("countdown") as env:
        assert replying(env, "eval-0", f"<answer>{answer}</answer>").reward < 0.1
        right = env.tasks["eval-0"].config["answer"]
        assert replying(env, "eval-0", f"Not \\boxed{{7}}. <answer>{right}</answer>").reward == 1


@pytest.mark.parametrize("name", ["gsm_symbolic", "list_functions", "acre", "word_ladder"])
def test_a_dataset_that_makes_all_its_puzzles_at_once_opens(name):
    with AgentEnv.reasoning_gym(name) as env:
        assert replying(env, "eval-0", f"<answer>{env.tasks['eval-0'].config['answer']}</answer>").reward == 1


@pytest.mark.parametrize(
    "name",
    [
        "puzzle24",
        "game_of_life_halting",
        "coin_flip",
        "leg_counting",
        "mini_sudoku",
        "advanced_geometry",
        "fraction_simplification",
        "gsm_symbolic",
        "time_intervals",
        "letter_jumble",
        "spell_backward",
        "word_sorting",
        "simple_integration",
    ],
)
def test_reasoning_gym_pays_no_constant_no_nonsense_and_no_hedge(name):
    puzzles = Puzzles(name, {})
    for index in range(10):
        row = puzzles.row(index)
        right, other = row["answer"], "7 apples"
        wrong = ["", "banana", "6*4*1*1", f"{right} or {other}", f"{right}, {other}", f"{other}\n{right}"]
        assert [puzzles.score(f"<answer>{each}</answer>", row) for each in (right, *wrong)] == [1] + [0] * len(wrong)


@pytest.mark.parametrize(
    ("name", "row", "paid", "unpaid"),
    [
        ("puzzle24", {"numbers": [3, 3, 8, 8]}, ["8/(3 - 8/3)"], ["8*3", "8*3 + 3/8", "8*3 + 3//8", "6*4*1*1"]),
        ("game_of_life_halting", {"answer": "False"}, ["False", "false"], ["True", "0"]),
        ("coin_flip", {"answer": "0.3125"}, ["0.3125", "5/16"], ["0", "0.3"]),
    ],
)
def test_a_corrected_scorer_still_pays_other_right_answers(name, row, paid, unpaid):
    row = {"answer": "", **row, "metadata": {"source_dataset": name, **row}}
    rewards = [Puzzles(name, {}).score(f"<answer>{each}</answer>", row) for each in (*paid, *unpaid)]
    assert rewards == [1] * len(paid) + [0] * len(unpaid)


@pytest.mark.parametrize("name", ["leg_counting", "rotate_matrix"])
@pytest.mark.parametrize("form", ["{}", "<answer>\n{}\n</answer>", r"\boxed{{{}}}", "Hm.\nAnswer:\n{}", "Answer: {}."])
def test_an_answer_of_one_line_or_several_is_read_whole(name, form):
    puzzles = Puzzles(name, {})
    assert puzzles.score(form.format(puzzles.row(0)["answer"]), puzzles.row(0)) == 1


@pytest.mark.parametrize("slots", [None, 2])
def test_a_discrete_game_with_named_actions_and_a_text_picture(slots):
    with AgentEnv.gymnasium("FrozenLake-v1", slots=slots, **LAKE) as env:
        episode = env.episode("train-0")
        assert episode.next_turn().prompt.endswith("[S]FFF\nFHFH\nFFFH\nHFFG")
        assert "'left', 'down', 'right' or 'up'" in episode.call("step", action="north")
        views = [episode.call("step", action=move) for move in ("down", "down", "right", "right", "down", "right")]
        outcome = episode.result()
    assert "[F]HFH" in views[0]
    assert (outcome.reward, outcome.solved, outcome.ending, outcome.calls[-1].reward) == (1, True, "finished", 1)


def test_giving_up_earns_the_unfinished_reward():
    with AgentEnv.gymnasium("CliffWalking-v1", unfinished_reward=-50) as env:
        run = train(env, [call("step", action=0), call("step", action=1), "Enough."])
    assert (run.rewards, run.log.get("solve_rate")) == ([-52] * 4, None)


def test_it_warns_where_giving_up_wins(caplog):
    with AgentEnv.gymnasium("CliffWalking-v1") as env:
        train(env, [call("step", action=0), "Enough."])
    assert caplog.text.count("giving up at once wins") == 1


def test_taxis_passenger_and_destination_are_named():
    name = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    with AgentEnv.gymnasium(name) as env:
        legend = env.episode("train-0").next_turn().prompt.splitlines()[-1]
    assert sorted(re.findall(r"[RGYB] is (\w+)", legend)) == ["blue", "magenta"]


class Echo(gymnasium.Env):
    observation_space = spaces.Discrete(1)

    def __init__(self, space):
        self.action_space = space

    def reset(self, *, seed=None, options=None):
        return {"start": np.float32(1 / 3), "cash": 123456.4}, {}

    def step(self, action):
        return action, 1, True, False, {"is_success": False}


@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (spaces.Discrete(3, start=-1), -1, [2, -2]),
        (spaces.Box(-1, 1, (2, 1)), [0.5, -1], [[2, 0], [0], [1e300, 0]]),
        (spaces.Box(0, 9, (1,), np.uint8), [9], [[256 + 9], [-1], [10**30]]),
        (spaces.MultiDiscrete([2, 3]), [1, 2], [[2, 0]]),
        (spaces.MultiBinary(2), [1, 0], [[2, 0], [257, 0]]),
        (spaces.Text(5), "hello", ["too long"]),
        (None, "any text at all", [7]),
    ],
)
def test_an_action_outside_the_space_is_a_mistake(space, good, bad):
    with AgentEnv.gymnasium(lambda: Echo(space), [Task(id="t", prompt="Go.")]) as env:
        episode = env.episode("t")
        assert episode.next_turn().prompt == 'Go.\n\n{"start": 0.3333, "cash": 123456.0}'
        assert all(episode.call("step", action=action).startswith("Error") for action in bad)
        result = episode.call("step", action=good)
        assert (episode.result().reward, episode.result().solved) == (1, False)
    assert result == good if isinstance(good, str) else np.ravel(json.loads(result)).tolist() == np.ravel(good).tolist()


def normalised(count):
    return gymnasium.wrappers.vector.NormalizeObservation(gymnasium.make_vec("CartPole-v1", count))


def counted(count):
    return gymnasium.wrappers.vector.TransformReward(gymnasium.make_vec("CartPole-v1", count), lambda reward: reward)


def listed(count):
    return gymnasium.make_vec("CartPole-v1", count, vectorization_mode="sync")


@pytest.mark.parametrize("source", ["CartPole-v1", counted, listed])
def test_a_slot_of_a_vector_plays_as_an_environment_of_its_own_does(source):
    """Games start, pause and end at random, and slots are used again."""
    rng = random.Random(0)
    with AgentEnv.gymnasium(source, slots=4, name="CartPole-v1") as fleet, AgentEnv.gymnasium("CartPole-v1") as alone:
        games, finished = {}, 0
        while finished < 8:
            place = rng.randrange(4)
            if place not in games:
                games[place] = [env.episode(f"train-{finished % 3}") for env in (fleet, alone)]
                assert len({game.next_turn().prompt for game in games[place]}) == 1
            action = int(rng.random() < 0.7)
            ours, theirs = (json.loads(game.call("step", action=action)) for game in games[place])
            assert ours == pytest.approx(theirs, rel=2e-3)
            if games[place][1].over:
                ours, theirs = (game.result() for game in games.pop(place))
                assert (ours.reward, ours.ending, ours.solved) == (theirs.reward, "finished", None)
                finished += 1


def test_a_vector_steps_many_rollouts_at_once_and_is_waited_for():
    with AgentEnv.gymnasium("CartPole-v1", slots=8) as env:
        run = train(env, lambda view: call("step", action=1), rollouts=16, path="eager", max_completion_length=2048)
        assert run.rewards[::2] == run.rewards[1::2]
        assert env.suites[0].backend.world_kwargs["fleet"].steps < sum(run.rewards)
        assert pickle.loads(pickle.dumps(env.suites[0].backend)).name == "CartPole-v1"


class Windy(CartPoleVectorEnv):
    def step(self, action):
        self.state += self.np_random.normal(0, 0.01, self.state.shape)
        return super().step(action)


def wrapped_list(count):
    return gymnasium.wrappers.vector.ClipReward(listed(count), 0, 1)


@pytest.mark.parametrize("make", [Windy, normalised, wrapped_list])
def test_a_vector_whose_slots_cannot_be_kept_apart_is_refused(make):
    with pytest.raises(SetupError, match="Leave out `slots`"):
        AgentEnv.gymnasium(make, slots=4)


def test_textarena_plays_in_process_and_a_group_meets_one_secret():
    state = random.getstate()
    with AgentEnv.textarena("GuessTheNumber-v0") as env:
        secrets = []
        for task in ("train-0", "train-1", "train-2", "train-0"):
            episode, low, high = env.episode(task), 1, 20
            assert "between 1 and 20" in episode.next_turn().prompt
            assert episode.call("step", action="9" * 5000) == "Error: The game cannot read that move."
            while not episode.over:
                result = episode.call("step", action=str(guess := (low + high) // 2))
                assert "You are Player" not in result
                low, high = (guess + 1, high) if "higher" in result else (low, guess - 1)
            outcome = episode.result()
            assert (outcome.reward, outcome.solved, "Congratulations" in outcome.reason) == (1, True, True)
            secrets.append(guess)
        assert replying(env, "train-0", "I give up.").reward == -1
    assert secrets[0] == secrets[3]
    assert len(set(secrets)) > 1
    assert random.getstate() == state


def outcome_of(env, task, moves):
    episode = env.episode(task)
    for move in moves:
        episode.call("step", action=move)
    return episode.result()


def test_the_bandit_pays_for_the_button_that_paid_most():
    buttons = ["red", "blue", "green"]
    with AgentEnv.textarena("Bandit-v0", {"buttons": buttons, "p_gap": 0.8, "num_turns": 30}) as env:
        games = [outcome_of(env, "train-0", [*buttons * 10, choice]) for choice in buttons]
    best = max(
        buttons, key=lambda name: sum(f"{name} button and received a reward of 1" in c.result for c in games[0].calls)
    )
    assert [(game.reward, game.solved) for game in games] == [(name == best, name == best) for name in buttons]


def test_cryptarithm_pays_for_the_solution_and_not_for_stalling():
    with AgentEnv.textarena("Cryptarithm-v0", {"equation": "A + A = B", "max_turns": 3}) as env:
        games = [outcome_of(env, "train-0", moves) for moves in (["[A 1]", "[B 2]"], ["[A 1]"] * 4)]
    assert [(game.ending, game.reward) for game in games] == [("finished", 1), ("finished", 0)]


def test_one_card_is_no_set_and_points_are_no_solve():
    with AgentEnv.textarena("Set-v0") as env:
        assert env.episode("train-0").call("step", action="[1, 01, 1]") == "Error: Name three different cards."
        game = outcome_of(env, "train-0", ["[1, 2, 3]"] * 20)
    assert (game.ending, game.solved) == ("finished", None)


def test_a_solved_fifteen_puzzle_is_a_win(monkeypatch):
    nearly = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12], [13, 14, None, 15]]
    monkeypatch.setattr("textarena.envs.FifteenPuzzle.env.FifteenPuzzleEnv._generate_board", lambda self: nearly)
    with AgentEnv.textarena("FifteenPuzzle-v0") as env:
        game = outcome_of(env, "train-0", ["[left]"])
    assert (game.reward, game.solved) == (1, True)


def test_a_game_that_invalid_moves_end_earns_what_giving_up_does():
    with AgentEnv.textarena("GuessTheNumber-v0") as env:
        episode = env.episode("train-0")
        while not episode.over:
            episode.call("step", action="pass")
        assert episode.result().reward == -1


@pytest.mark.parametrize("game", ["Countdown-v0", "Cryptarithm-v0", "Slitherlink-v0"])
def test_a_game_whose_messages_have_no_kind_is_played(game):
    with AgentEnv.textarena(game) as env:
        assert evaluate(env, policy="random", limit=2, progress=False).summary.reward is not None


def test_textarena_games_that_draw_luck_at_each_move_do_not_disturb_each_other():
    with AgentEnv.textarena("2048-v0") as env:
        episodes = [env.episode(task) for task in ("train-0", "train-1", "train-0")]
        boards = [[episode.call("step", action=move) for episode in episodes] for move in ("up", "left", "down") * 2]
    first, other, again = zip(*boards, strict=True)
    assert first == again != other


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AgentEnv.reasoning_gym("chain_sums"), "Did you mean 'chain_sum'"),
        (lambda: AgentEnv.reasoning_gym("chain_sum", {"terms": 3}), "refuses this `config`"),
        (lambda: AgentEnv.reasoning_gym("propositional_logic"), "only repeats a premise"),
        (lambda: AgentEnv.textarena("TwentyQuestions-v0-raw"), "a list of words wins"),
        (lambda: AgentEnv.gymnasium("FrozenPond-v1"), "cannot make FrozenPond"),
        (lambda: AgentEnv.gymnasium("FrozenLake-v1", actions=["go"]), "name for each action"),
        (lambda: AgentEnv.gymnasium("FrozenLake-v1", unfinished_reward="low"), "must be a number"),
        (lambda: AgentEnv.gymnasium(Echo(None)), "a function that makes"),
        (lambda: AgentEnv.gymnasium(lambda: listed(2)), "With `slots`"),
        (lambda: AgentEnv.gymnasium(lambda: Echo(spaces.Dict(a=spaces.Discrete(2)))), "ActionWrapper"),
        (lambda: AgentEnv.textarena("GuessANumber-v0"), "Did you mean 'GuessTheNumber-v0'"),
        (lambda: AgentEnv.textarena("GuessTheNumber-v0", {"top": 9}).episode("train-0").result(), "cannot make"),
        (lambda: AgentEnv.textarena("TicTacToe-v0").episode("train-0").result(), "with one player"),
    ],
)
def test_bad_input_is_refused_with_its_fix(make, message):
    with pytest.raises(SetupError, match=message):
        make()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda options: AgentEnv.gymnasium("FrozenLake-v1", env_kwargs=options), {"is_slippery": False}),
        (lambda options: AgentEnv.textarena("GuessTheNumber-v0", options), {"max_number": 9}),
    ],
)
def test_a_change_of_the_game_is_noticed(make, options):
    records = []
    for given in ({}, {}, options):
        with make(given) as env:
            records.append(Identity({}, worlds=describe_worlds(env.suites)))
    assert [bool(records[0].changes(other)) for other in records[1:]] == [False, True]


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("reasoning-gym:leg_counting", {}),
        ("gymnasium:FrozenLake-v1", {}),
        ("gymnasium:CartPole-v1", {"slots": 64}),
        ("textarena:GuessTheNumber-v0", {}),
    ],
)
@pytest.mark.slow
def test_each_works_in_check_eval_train_and_the_report(source, options, tmp_path):
    with AgentEnv.open(source, **options) as env:
        assert check(env).ok
        assert evaluate(env, policy="random", limit=2, progress=False).summary.reward is not None
    tiny = "--model scratch --warm_start_steps 2 --max_steps 1 --eval_games 4 --base_games 0 --max_completion_length 16"
    flags = [f"--option={name}={value}" for name, value in options.items()]
    with pytest.raises(SystemExit) as exit_:
        cli.main(["train", source, *tiny.split(), *flags, "--output_dir", str(tmp_path)])
    assert exit_.value.code == 0
    assert {trace.fault for trace in read_traces(tmp_path)} == {None}
    has_solves = "CartPole" not in source
    assert ('aria-label="Solve rate"' in (tmp_path / "report.html").read_text()) == has_solves
    assert (json.loads((tmp_path / "summary.json").read_text())["after"]["solve_rate"] is not None) == has_solves


@pytest.mark.parametrize("name", ["modulo_grid", "n_queens", "coin_flip"])
@pytest.mark.parametrize("frame", ["<answer>{}</answer>", "Answer:\n{}\n\nHope this helps."])
def test_a_puzzles_own_answer_is_paid_whatever_its_characters(name, frame):
    with AgentEnv.reasoning_gym(name) as env:
        episode = env.episode("eval-0")
        episode.next_turn().end(frame.format(episode.task.config["answer"]))
        assert episode.result().reward == 1


def test_a_lake_with_other_rewards_has_no_solve_rate():
    def make():
        lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
        return gymnasium.wrappers.TransformReward(lake, lambda reward: reward + 0.01)

    with AgentEnv.gymnasium(make) as env:
        episode = env.episode("train-0")
        for action in (1, 2):  # into a hole
            episode.call("step", action=action)
        assert (episode.over, episode.result().solved) == (True, None)
