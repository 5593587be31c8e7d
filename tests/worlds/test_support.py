import collections

import pytest

from agentenv_trl import AgentEnv, SetupError, Task, check, evaluate
from tests.support.chat_server import chat_server
from tests.support.recipes import run_recipe
from tests.support.training import call, train

ORDERS = {"101": {"item": "rug", "status": "packed", "city": "Cork"}, "102": {"item": "tent", "status": "pending"}}


def task(request):
    return Task(id="t", prompt="Help.", config={"orders": ORDERS, "order": "101", "request": request, "city": "Graz"})


@pytest.mark.parametrize(
    ("request_", "calls", "reward"),
    [
        ("move", [("change_city", {"order": 101, "city": " graz"})], 1),
        ("move", [("change_city", {"order": 101, "city": "Lyon"})], 0),
        ("move", [("change_city", {"order": 101, "city": "Graz"}), ("open_ticket", {"order": 101})], 0),
        ("cancel", [("open_ticket", {"order": 101})], 1),
        ("cancel", [("cancel_order", {"order": 101})], 0),
        ("cancel", [("open_ticket", {"order": 101}), ("cancel_order", {"order": 102})], 0),
        ("refund", [("get_order", {"order": 999})], 0),
    ],
)
def test_the_whole_final_database_is_scored(request_, calls, reward):
    with AgentEnv.local("support", [task(request_)]) as env:
        episode = env.episode("t")
        for name, arguments in calls:
            episode.call(name, **arguments)
        outcome = episode.result()
    assert (outcome.reward, "should be" in outcome.reason) == (reward, not reward)


def test_the_scripted_customer_answers_what_it_is_asked():
    with AgentEnv.local("support", [task("move")]) as env:
        episode, heard = env.episode("t"), []
        for reply in ("Hello.", "Which order is it?", "Shall I go on?", "Done."):
            episode.next_turn().end(reply)
            heard.append((turn := episode.next_turn()) and turn.prompt)
    assert heard == ["What do you need to know?", "It is 101.", "Yes, please. It is order 101.", None]


def test_the_expert_solves_every_task_and_the_splits_share_no_order():
    with AgentEnv.local("support") as env:
        assert {finding.status for finding in check(env)} <= {"passed", "skipped"}
        assert evaluate(env, policy="expert", rollouts=1, progress=False).summary.solve_rate.value == 1
        orders = collections.defaultdict(set)
        for each in env.tasks.values():
            orders[each.split] |= each.config["orders"].keys()
    assert orders["train"].isdisjoint(orders["eval"])


def test_it_trains_through_a_conversation_with_an_endpoint_as_the_customer():
    def agent(view):
        if "It is 101" not in view.text:
            return "Number?"
        return "Done." if view.results else call("open_ticket", order=101)

    def customer(request):
        assert "101" in request["messages"][0]["content"]
        return "It is 101" if request["messages"][-1]["content"] == "Number?" else "[END]"

    with chat_server(customer) as server:
        endpoint = {name: server.options[name] for name in ("model", "base_url")}
        with AgentEnv.local("support", [task("cancel")], world_kwargs=endpoint, offer_end_turn=False) as env:
            run = train(env, agent, rollouts=2, path="eager")
    assert (run.rewards, run.log["turns_answered"]) == ([1, 1], 2)


def test_a_task_without_its_config_is_explained():
    with AgentEnv.local("support", [Task(id="t", prompt="Help.")]) as env, pytest.raises(SetupError, match="config"):
        env.episode("t").result()


def test_the_recipe_runs(tmp_path):
    run_recipe("grpo_support", model="scratch", output_dir=tmp_path)
    assert '"eval_split": "eval"' in (tmp_path / "summary.json").read_text()
