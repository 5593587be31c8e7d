import asyncio
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentenv_trl import AgentEnv, SetupError, Task
from tests.support.worlds import Office, rule

NAMES = ["read", "sell", "write"]


def naive(role, rules):
    def is_enabled(name):
        for each in reversed(rules):
            if each["role"] in ("*", "default" if role is None else role) and {"*", name} & set(each["tools"]):
                return each["action"] == "enable"
        return True

    return [name for name in NAMES if is_enabled(name)]


rules = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["*", "default", "clerk", "boss"]),
        "action": st.sampled_from(["enable", "disable"]),
        "tools": st.lists(st.sampled_from([*NAMES, "*"]), max_size=3),
    }
)
cases = st.tuples(st.sampled_from([None, "default", "clerk", "boss"]), st.lists(rules, max_size=5))


def tasks_of(cases):
    return [Task(id=str(index), prompt="", role=role, access=access) for index, (role, access) in enumerate(cases)]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(cases)
def test_rules_govern_what_is_shown_and_what_can_be_called(case):
    with AgentEnv.local(Office, tasks_of([case])) as env:
        episode = env.episode("0")
        assert [each["function"]["name"] for each in episode.tools] == naive(*case)
        assert [name for name in NAMES if episode.call(name) == "ran"] == naive(*case)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(cases, min_size=1, max_size=8))
def test_one_class_for_each_toolset_whatever_the_order(some):
    tasks = tasks_of(some)
    with (
        AgentEnv.local(Office, tasks) as env,
        AgentEnv.local(Office, random.Random(0).sample(tasks, len(tasks))) as other,
    ):
        distinct = {tuple(naive(*case)) for case in some}
        assert isinstance(env.factory, dict) == (len(distinct) > 1) == ("environment" in env.dataset.column_names)
        if len(distinct) > 1:
            assert len(env.factory) == len(distinct)
            assert list(env.factory) == list(other.factory)
            routes = [{row["task_id"]: row["environment"] for row in each.dataset} for each in (env, other)]
            assert routes[0] == routes[1]
            for task_id, name in routes[0].items():
                public = [member for member in dir(env.factory[name]) if not member.startswith("_")]
                assert public == sorted([*naive(*some[int(task_id)]), "reset", "get_reward"])


def test_names_are_readable_and_cover_every_split():
    tasks = [
        Task(id="all", prompt=""),
        Task(id="some", prompt="", split="eval", access=[rule("default", "disable", "sell")]),
        Task(id="one", prompt="", split="eval", access=[rule("*", "disable", "*"), rule("*", "enable", "read")]),
    ]
    with AgentEnv.local(Office, tasks) as env:
        assert list(env.factory) == ["Office", "Office_only_read", "Office_without_sell"]
        assert env.dataset[:] == {
            "prompt": [[{"role": "user", "content": ""}]],
            "task_id": ["all"],
            "environment": ["Office"],
        }
        with pytest.raises(SetupError, match="missing: sell"):
            env.factory["Office"]().reset(task_id="some")
        rollout = env.factory["Office_only_read"]()
        rollout.reset(task_id="one")
        assert asyncio.run(rollout.read()) == "ran"


def test_a_rule_for_no_real_tool_fails_at_load_even_for_another_role():
    with pytest.raises(SetupError, match=r"'wrte'.*Did you mean 'write'"):
        AgentEnv.local(Office, [Task(id="t", prompt="", access=[rule("boss", "disable", "wrte")])])
