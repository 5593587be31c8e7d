import asyncio
import contextlib
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentenv_trl import AgentEnv, SetupError, Task, ToolError
from agentenv_trl.rollout.expert_policy import play_expert
from agentenv_trl.worlds.grid import Day, Grid, Trade, grid_tasks

DAY = Task(id="t", prompt="", config={"prices": [10, 30, 5, 25], "capacity": 3, "power": 2, "fee": 1})


def schedule(*amounts):
    return [{"hour": h, "action": "buy" if n > 0 else "sell", "kwh": abs(n)} for h, n in enumerate(amounts) if n]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.integers(-40, 200), min_size=2, max_size=4), st.integers(1, 3), st.integers(1, 2), st.integers(0, 3))
def test_the_optimum_matches_brute_force(prices, capacity, power, fee):
    day, profits = Day(prices=[price / 10 for price in prices], capacity=capacity, power=power, fee=fee), []
    for amounts in itertools.product(range(-power, power + 1), repeat=len(prices)):
        with contextlib.suppress(ToolError):
            profits.append(day.profit([Trade(**trade) for trade in schedule(*amounts)]))
    assert day.profit(day.best_schedule()) == pytest.approx(max(profits), abs=1e-6)


def test_variants_differ_in_tools_and_the_expert_solves_each():
    with AgentEnv.local("grid") as env:
        assert sorted(env.factory) == ["Grid", "Grid_only_submit", "Grid_without_simulate"]
        tasks, suite = list(env.tasks.values()), env.suites[0]
        for task in tasks[:15] + tasks[-15:]:
            outcome = asyncio.run(play_expert(suite.start(task), random.Random(0)))
            assert outcome.reward == 1 and not any(call.mistake for call in outcome.calls)
            episode = env.episode(task.id)
            episode.call("submit", schedule=[])
            assert episode.result().reward == 0


def test_days_are_repeatable_distinct_and_profitable():
    tasks = grid_tasks(3, capacity=1, power=1, train=300, eval=50)
    assert tasks[:60] == grid_tasks(3, capacity=1, power=1, train=10, eval=50)
    assert len({tuple(task.config["prices"]) for task in tasks}) == 350
    assert all(Day(**task.config).best_schedule() for task in tasks)


@pytest.mark.parametrize(("amounts", "reward"), [((2, -2, 2, -2), 1), ((2, -2), 0.5), ((0, 2, -2), 0), ((1,), 0)])
def test_the_reward_is_the_share_of_the_best_profit(amounts, reward):
    with AgentEnv.local(Grid, [DAY]) as env:
        episode = env.episode("t")
        assert episode.call("rank_hours") == "2 0 3 1"
        assert episode.call("simulate", schedule=schedule(2, -2)[::-1]) == "Profit: 38."
        episode.call("submit", schedule=schedule(*amounts))
        assert episode.over and (episode.result().reward, episode.result().solved) == (reward, reward == 1)


@pytest.mark.parametrize(
    ("trades", "message"),
    [
        (schedule(-1), "cannot sell 1 kWh with 0 of 3"),
        (schedule(2, 2), "cannot buy 2 kWh with 2 of 3"),
        (schedule(10**300), "limit is 2 kWh"),
        (schedule(1) * 2, "two trades"),
        ([{"hour": -1, "action": "buy", "kwh": 1}], "from 0 to 3"),
        ([{"hour": 0}], "schedule.0.action"),
    ],
)
def test_an_impossible_schedule_is_a_mistake(trades, message):
    with AgentEnv.local(Grid, [DAY]) as env:
        episode = env.episode("t")
        assert message in episode.call("submit", schedule=trades)
        assert not episode.over and episode.result().reward == 0


def test_bad_set_ups():
    with pytest.raises(SetupError, match=r"Task 't': config\.prices"):
        Grid().reset(Task(id="t", prompt=""))
    with pytest.raises(SetupError, match="lower the fee"):
        grid_tasks(fee=1000)
    with pytest.raises(SetupError, match="variants"):
        grid_tasks(variants=["ful"])


def test_a_grpo_step_shows_each_variant_its_tools_and_scores_nested_arguments():
    from tests.support.training import call, train

    tasks = [task.model_copy(update={"config": DAY.config}) for task in grid_tasks(train=3, eval=0)]
    with AgentEnv.local(Grid, tasks) as env:
        run = train(env, [call("submit", schedule=schedule(2, -2))], rollouts=6)
    assert run.rewards == [0.5] * 6
    assert [len(view.tools) for view in run.views[:6]] == [3, 3, 2, 2, 1, 1]
    assert all("0:10 1:30 2:5 3:25" in view.text for view in run.views)
