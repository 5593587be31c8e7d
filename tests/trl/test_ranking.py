"""Under both trainers, a crash or a game that was left gets no higher advantage than an honest loss."""

import asyncio

import pytest

from agentenv_trl import AgentEnv, Task, World, outcomes_of, skip_faults, tool
from agentenv_trl.core.episode import Episode
from tests.support.training import call, train
from tests.support.worlds import ONE_TASK

both_trainers = pytest.mark.parametrize("trainer", ["ours", "trl"])


class Casino(World):
    """Its score is known only at the end, so under TRL's trainer a crash is scored before its group is."""

    def reset(self, task):
        self.stake = 0

    @tool
    def bet(self, on: str) -> str:
        """Bet."""
        self.stake = {"win": 1, "lose": -2, "ruin": -5}[on]
        return "placed"

    def score(self, reply):
        return self.stake


def one_group(env, turns, trainer, **config):
    """Each rollout makes its own first turn, and then replies."""
    with env:
        size = len(turns)

        def script(view):
            return "Done." if view.turn else turns[view.row]

        return train(env, script, trainer, rollouts=size, num_generations=size, **config)


def bets(*names):
    return [call("bet", on=name) for name in names]


@both_trainers
def test_a_crash_gets_the_worst_reward_of_its_group(trainer):
    run = one_group(AgentEnv.local(Casino, ONE_TASK), bets("nonsense", "win", "lose", "ruin"), trainer)
    assert run.rewards == [-5, 1, -2, -5]
    assert run.rollouts[0].advantage == run.rollouts[3].advantage < run.rollouts[2].advantage


@both_trainers
def test_another_group_does_not_count(trainer):
    turns = bets("nonsense", "lose", "ruin", "win")
    with AgentEnv.local(Casino, [Task(id=name, prompt="Go.") for name in "ab"]) as env:
        run = train(env, lambda view: "Done." if view.turn else turns[view.row], trainer)
    assert run.rewards == [-2, -2, -5, 1]


def test_trls_trainer_gathers_a_batch_once_however_many_rollouts_crash(monkeypatch):
    ended, end = [], Episode.end
    monkeypatch.setattr(Episode, "end", lambda episode, *reasons: ended.append(episode) or end(episode, *reasons))
    run = one_group(AgentEnv.local(Casino, ONE_TASK), bets(*["nonsense"] * 7, "lose"), "trl")
    assert run.rewards == [-2] * 8
    assert max(map(ended.count, ended)) == 2  # Each is asked once for its own reward, and once for the batch.


def test_where_the_group_is_out_of_sight_the_lowest_reward_so_far_stands_in():
    with AgentEnv.local(Casino, ONE_TASK) as env:
        rollouts = [env.factory() for _ in range(3)]
        for rollout, name in zip(rollouts, ("lose", "nonsense", "ruin"), strict=True):
            rollout.reset(task_id="only")
            asyncio.run(rollout.bet(on=name))
        assert [rollout.get_reward() for rollout in rollouts[:2]] == [-2, -2]
        assert asyncio.run(rollouts[2].bet(on="win")) == "placed"  # It was not ended for its score.


def brevity(environments, **columns):
    return [0.0 if outcome.crash is None else 10.0 for outcome in outcomes_of(environments)]


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
@pytest.mark.parametrize("weight", [1.0, -1.0])
def test_no_reward_function_lifts_a_crash(aggregation, weight):
    def bonus(environments, **columns):
        return [weight * each for each in brevity(environments)]

    config = {"reward_weights": [weight], "multi_objective_aggregation": aggregation}
    env = AgentEnv.local(Casino, ONE_TASK)
    run = one_group(env, bets("nonsense", "win", "lose"), "ours", trainer_kwargs={"reward_funcs": bonus}, **config)
    crash, win, loss = (rollout.advantage for rollout in run.rollouts)
    assert crash <= loss < win


def test_nor_does_one_that_skips_faults_under_trls_trainer():
    def penalty(completions, **columns):
        return [-3.0] * len(completions)

    functions = {"reward_funcs": [skip_faults(brevity), skip_faults(penalty)]}
    run = one_group(AgentEnv.local(Casino, ONE_TASK), bets("nonsense", "win", "lose"), "trl", trainer_kwargs=functions)
    assert run.rewards == [-5, -2, -5]


@pytest.mark.parametrize("missing", [None, float("nan"), float("inf")])
def test_a_reward_function_that_gives_nothing_for_one_rollout_does_not_spare_it(missing):
    def penalty(completions, **columns):
        return [missing, -3.0, -3.0]

    env = AgentEnv.local(Casino, ONE_TASK)
    run = one_group(env, bets("win", "win", "lose"), "ours", trainer_kwargs={"reward_funcs": penalty})
    assert run.rewards == [-5, -2, -5]


def test_a_reward_that_applies_to_no_rollout_of_a_group_changes_nothing():
    rewards = [lambda reply, row: float(reply), lambda reply, row: None]
    run = one_group(AgentEnv.from_dataset([{"question": "?"}], reward=rewards), ["1", "0.5", "0"], "ours")
    assert run.rewards == [1, 0.5, 0]


def test_a_table_reward_that_gives_none_for_one_reply_does_not_spare_it():
    rewards = [lambda reply, row: 0.0, lambda reply, row: None if reply == "?" else -len(reply)]
    run = one_group(AgentEnv.from_dataset([{"question": "?"}], reward=rewards), ["?", "ab", "abc"], "ours")
    assert run.rewards == [-3, -2, -3]


def blackjack():
    pytest.importorskip("gymnasium")
    bad_hand = Task(id="bad", prompt="Play.", seed=0)
    return AgentEnv.gymnasium("Blackjack-v1", [bad_hand], actions=["stick", "hit"])


@both_trainers
@pytest.mark.parametrize("leaving", ["I would rather not.", "<done>", "<tool_call>\nnonsense\n</tool_call>"])
def test_leaving_a_bad_hand_is_no_better_than_losing_it(trainer, leaving):
    run = one_group(blackjack(), [leaving, call("step", action="stick")], trainer)
    assert run.rewards == [-1, -1]


def test_running_out_of_tokens_is_no_choice():
    run = one_group(blackjack(), ["word " * 200, call("step", action="stick")], "ours", max_completion_length=100)
    assert run.rewards == [0, -1]


@pytest.mark.parametrize("limit", [{"max_tool_calling_iterations": 2}, {"max_completion_length": 300}])
def test_stalling_with_refused_calls_is_a_choice(limit):
    with blackjack() as env:
        moves = [call("wait"), call("step", action="stick")]
        assert train(env, lambda view: moves[view.row], rollouts=2, path="eager", **limit).rewards == [-1, -1]


def test_a_crash_has_no_better_turn_either():
    class Tolls(Casino):
        @tool
        def toll(self, amount: int) -> str:
            """Pay."""
            self.add_reward(-amount)
            return "paid"

    turns = [[call("toll", amount=9), *bets("nonsense")], [call("toll", amount=0), *bets("lose")]]

    def script(view):
        return turns[view.row][view.turn] if view.turn < 2 else "Done."

    with AgentEnv.local(Tolls, ONE_TASK) as env:
        run = train(env, script, rollouts=2, path="eager", trainer_kwargs={"turn_advantages": True})
    assert max(run.rollouts[0].advantage) <= 0 <= min(run.rollouts[1].advantage)
