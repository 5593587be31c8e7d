"""Agents as each framework's own tutorial writes them, with nothing changed but the address of the model."""

import json

import pytest

from agentenv_trl import AgentEnv, check
from tests.agent.support import ADD, CALL, TASKS, THOUGHT, client_of, train_agent


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def with_openai(task, endpoint):
    client, messages = client_of(endpoint), task.messages
    while True:
        message = (
            client.chat.completions.create(model=endpoint.model, messages=messages, tools=[ADD]).choices[0].message
        )
        if not message.tool_calls:
            return float(message.content == "5")
        messages.append(message)
        for call in message.tool_calls:
            result = add(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


def sdk_agent(endpoint):
    from agents import Agent, OpenAIChatCompletionsModel, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    model = OpenAIChatCompletionsModel(endpoint.model, client)
    return Agent("Adder", instructions="Be brief.", tools=[function_tool(add)], model=model)


async def with_openai_agents(task, endpoint):
    from agents import Runner

    return float((await Runner.run(sdk_agent(endpoint), task.prompt)).final_output == "5")


async def with_openai_agents_streamed(task, endpoint):
    from agents import Runner

    result = Runner.run_streamed(sdk_agent(endpoint), task.prompt)
    async for _ in result.stream_events():
        pass
    return float(result.final_output == "5")


def graph(endpoint, **options):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=endpoint.model, base_url=endpoint.base_url, api_key=endpoint.api_key, **options)
    return create_agent(model, [add])


def with_langgraph(task, endpoint):
    return float(graph(endpoint).invoke({"messages": task.messages})["messages"][-1].content == "5")


async def with_langgraph_streamed(task, endpoint):
    state = await graph(endpoint, streaming=True).ainvoke({"messages": task.messages})
    return float(state["messages"][-1].content == "5")


def smolagent(kind, task, endpoint):
    import smolagents

    model = smolagents.OpenAIModel(endpoint.model, api_base=endpoint.base_url, api_key=endpoint.api_key)
    agent = getattr(smolagents, kind)([smolagents.tool(add)], model, max_steps=4, verbosity_level=-1)
    return float(str(agent.run(task.prompt)) == "5")


def with_smolagents(task, endpoint):
    return smolagent("ToolCallingAgent", task, endpoint)


def with_smolagents_in_code(task, endpoint):
    return smolagent("CodeAgent", task, endpoint)


def plain_turns(answer):
    return [f"{THOUGHT}{CALL}\n{CALL.replace('3', '4')}", f"{THOUGHT}{CALL}", f"{THOUGHT}{answer}"]


def smolagents_turns(answer):
    final = json.dumps({"name": "final_answer", "arguments": {"answer": answer}})
    return [f"{THOUGHT}{CALL}", f"<tool_call>\n{final}\n</tool_call>"]


def code_turns(answer):
    return [
        f"{THOUGHT}Add.\n<code>\nprint(add(2,3))\n</code> never sampled",
        f"<code>\nfinal_answer({answer})\n</code>",
    ]


# smolagents writes each call into its history as text of its own, so each of its turns is a segment.
AGENTS = [
    (with_openai, plain_turns, 1),
    (with_openai_agents, plain_turns, 1),
    (with_openai_agents_streamed, plain_turns, 1),
    (with_langgraph, plain_turns, 1),
    (with_langgraph_streamed, plain_turns, 1),
    (with_smolagents, smolagents_turns, 2),
    (with_smolagents_in_code, code_turns, 2),
]


@pytest.mark.parametrize(("run", "turns", "segments"), AGENTS, ids=[each[0].__name__ for each in AGENTS])
def test_an_unchanged_agent_trains_on_exactly_the_sampled_tokens(run, turns, segments):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    trained = train_agent(run, lambda rollout: turns("56"[rollout]), steps=2, **thinking)
    assert trained.run.rewards == [1, 0, 1, 0]
    trained.assert_loss_is_on_the_sampled_tokens()
    assert (trained.run.log["segments"], trained.run.log["crash_rate"]) == (segments, 0)
    assert trained.run.log["grad_norm"] > 0
    ids, _ = trained.segments()[0]
    assert trained.run.trainer.processing_class.encode(trained.run.decode(ids)) != ids


@pytest.mark.parametrize("run", [each[0] for each in AGENTS], ids=lambda run: run.__name__)
def test_an_unchanged_agent_passes_its_checks(run):
    with AgentEnv.agent(run, TASKS) as env:
        findings = check(env)
    assert findings["episodes"].status == findings["crashes"].status == "passed", findings


@pytest.mark.parametrize(
    ("run", "turn", "crash", "ending"),
    [
        (with_openai_agents, CALL, "MaxTurnsExceeded", "crashed"),
        (with_openai_agents, CALL.replace("add", "subtract"), "ModelBehaviorError", "crashed"),
        (with_openai, CALL.replace('"a"', '"c"'), "TypeError", "crashed"),
        (with_openai, CALL, "BadRequestError", "max_turns"),
    ],
)
def test_a_model_that_crashes_its_framework_loses(run, turn, crash, ending):
    trained = train_agent(run, lambda rollout: [turn] if rollout else ["5"], {"max_turns": 12})
    assert trained.run.rewards == [1, 0]
    assert trained.run.log[f"crash_rate/{crash}"] == 0.5
    assert trained.run.trainer.environments[1]._episode.outcome.result().ending == ending
