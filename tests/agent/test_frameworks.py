"""Agents as each framework's own tutorial writes them, with nothing changed but the address of the model."""

import json

import pytest
from pydantic import BaseModel

from agentenv_trl import AgentEnv, check, evaluate
from tests.agent.support import ADD, CALL, TASKS, THOUGHT, anthropic_of, client_of, train_agent
from tests.support.chat_server import chat_server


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


def default_sdk_model(endpoint):
    """The settings of a run, in which the SDK picks its own kind of model: that of the Responses API."""
    from agents import OpenAIProvider, RunConfig

    provider = OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key)
    assert type(provider.get_model(endpoint.model)).__name__ == "OpenAIResponsesModel"
    return RunConfig(model=endpoint.model, model_provider=provider, tracing_disabled=True)


async def with_sdk_responses(task, endpoint, **options):
    from agents import Agent, Runner, function_tool

    agent = Agent("Adder", instructions="Be brief.", tools=[function_tool(add)])
    result = await Runner.run(agent, task.prompt, run_config=default_sdk_model(endpoint), **options)
    return float(result.final_output == "5")


async def with_sdk_previous_response(task, endpoint):
    return await with_sdk_responses(task, endpoint, auto_previous_response_id=True)


class Sum(BaseModel):
    total: int


async def with_sdk_responses_streamed_and_typed(task, endpoint):
    from agents import Agent, Runner, function_tool

    agent = Agent("Adder", tools=[function_tool(add)], output_type=Sum)
    result = Runner.run_streamed(agent, task.prompt, run_config=default_sdk_model(endpoint))
    async for _ in result.stream_events():
        pass
    return float(result.final_output.total == 5)


def with_anthropic(task, endpoint):
    client, messages = anthropic_of(endpoint), task.messages
    tools = [{"name": "add", "input_schema": ADD["function"]["parameters"]}]
    while True:
        message = client.messages.create(model=endpoint.model, max_tokens=1024, messages=messages, tools=tools)
        if message.stop_reason != "tool_use":
            return float(message.content[0].text == "5")
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": str(add(**call.input))} for call in calls]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def with_anthropics_runner_streamed(task, endpoint):
    from anthropic import beta_tool

    @beta_tool
    def add(a: int, b: int) -> str:
        """Add two numbers."""
        return str(a + b)

    fields = {"model": endpoint.model, "max_tokens": 2048, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    runner = anthropic_of(endpoint).beta.messages.tool_runner(
        **fields, messages=task.messages, tools=[add], stream=True
    )
    return float(runner.until_done().content[-1].text == "5")


async def pydantic_agent(model, task):
    from pydantic_ai import Agent

    return float((await Agent(model, instructions="Be brief.", tools=[add]).run(task.prompt)).output == "5")


async def with_pydantic_ai(task, endpoint, kind="OpenAIResponsesModel"):
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key)
    return await pydantic_agent(getattr(openai, kind)(endpoint.model, provider=provider), task)


async def with_pydantic_ai_chat(task, endpoint):
    return await with_pydantic_ai(task, endpoint, "OpenAIChatModel")


async def with_pydantic_ai_anthropic(task, endpoint):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    provider = AnthropicProvider(base_url=endpoint.anthropic_base_url, api_key=endpoint.api_key)
    settings = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 1024}, "anthropic_cache_messages": True}
    return await pydantic_agent(AnthropicModel(endpoint.model, provider=provider, settings=settings), task)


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


def typed_turns(answer):
    return plain_turns(f'{{"total":  {answer}}}')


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
    (with_sdk_responses, plain_turns, 1),
    (with_sdk_previous_response, plain_turns, 1),
    (with_sdk_responses_streamed_and_typed, typed_turns, 1),
    (with_anthropic, plain_turns, 1),
    (with_anthropics_runner_streamed, plain_turns, 1),
    (with_pydantic_ai, plain_turns, 1),
    (with_pydantic_ai_chat, plain_turns, 1),
    (with_pydantic_ai_anthropic, plain_turns, 1),
    (with_langgraph, plain_turns, 1),
    (with_langgraph_streamed, plain_turns, 1),
    (with_smolagents, smolagents_turns, 2),
    (with_smolagents_in_code, code_turns, 2),
]


def case(run, *rest, slow):
    return pytest.param(run, *rest, id=run.__name__, marks=[pytest.mark.slow] if run in slow else [])


SLOW_TO_TRAIN = (with_anthropic, with_anthropics_runner_streamed, with_pydantic_ai, with_pydantic_ai_anthropic)


@pytest.mark.parametrize(("run", "turns", "segments"), [case(*each, slow=SLOW_TO_TRAIN) for each in AGENTS])
def test_an_unchanged_agent_trains_on_exactly_the_sampled_tokens(run, turns, segments):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    trained = train_agent(run, lambda rollout: turns("56"[rollout]), steps=2, **thinking)
    assert trained.run.rewards == [1, 0, 1, 0]
    trained.assert_loss_is_on_the_sampled_tokens()
    assert (trained.run.log["segments"], trained.run.log["crash_rate"]) == (segments, 0)
    assert trained.run.log["grad_norm"] > 0
    ids, _ = trained.segments()[0]
    assert trained.run.trainer.processing_class.encode(trained.run.decode(ids)) != ids


@pytest.mark.parametrize("run", [case(each[0], slow=[with_pydantic_ai_anthropic]) for each in AGENTS])
def test_an_unchanged_agent_passes_its_checks(run):
    with AgentEnv.agent(run, TASKS) as env:
        findings = check(env)
    assert {findings[name].status for name in ("episodes", "requests", "crashes")} == {"passed"}, findings


@pytest.mark.parametrize("run", [with_sdk_previous_response, with_anthropic], ids=lambda run: run.__name__)
def test_an_agent_of_any_api_is_evaluated_on_a_server_of_chat_completions(run):
    def answer(request):
        return "5" if request["messages"][-1]["role"] == "tool" else CALL + CALL

    with chat_server(answer) as server, AgentEnv.agent(run, TASKS) as env:
        (result,) = evaluate(env, **server.options, rollouts=1, progress=False).results
    *_, turn, first, second = server.requests[-1]["messages"]
    assert result.solved and (first["content"], second["content"]) == ("5", "5")
    assert [call["id"] for call in turn["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]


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
