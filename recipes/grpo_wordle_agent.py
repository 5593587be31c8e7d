"""Wordle again, played by an ordinary agent that knows only the `openai` client.

    accelerate launch recipes/grpo_wordle_agent.py [--model NAME] [--config FILE] [any flag of GRPOConfig]

The sizes, the warm start and the game are those of `grpo_wordle.py`, which states the score to compare with.
"""

import json
from functools import cache

from openai import AsyncOpenAI

from agentenv_trl import AgentEnv, Endpoint, Score, Task, ToolError
from agentenv_trl.env import demo
from agentenv_trl.recipe import Options, Run, parse_command_line
from agentenv_trl.worlds.wordle import MAX_INVALID, Wordle, reduced_tasks

GUESS = {
    "type": "function",
    "function": {
        "name": "guess",
        "description": "Guess the secret word, and get a mark for each letter.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "A five-letter English word."}},
            "required": ["word"],
        },
    },
}


@cache
def shared_client(base_url: str) -> AsyncOpenAI:
    """A client is slow to make, so all rollouts share one."""
    return AsyncOpenAI(base_url=base_url, api_key="each rollout has its own")


async def play_wordle(task: Task, endpoint: Endpoint) -> Score:
    client = shared_client(endpoint.base_url).with_options(api_key=endpoint.api_key)
    game, messages = Wordle(), task.messages
    game.reset(task)
    while game.secret not in game.guesses and len(game.guesses) < game.max_guesses and game.invalid < MAX_INVALID:
        response = await client.chat.completions.create(
            model=endpoint.model, messages=messages, tools=[GUESS], parallel_tool_calls=False
        )
        message = response.choices[0].message
        if not message.tool_calls:
            break
        (call,) = message.tool_calls
        try:
            result = game.guess(**json.loads(call.function.arguments))
        except ToolError as error:
            result = f"Error: {error}"
        messages += [message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": result}]
    return game.score("")


def main() -> None:
    options, config = parse_command_line("wordle_agent", Options, scratch=demo.SETTINGS)
    tasks = reduced_tasks() if options.from_scratch else list(Wordle.default_tasks())
    env = AgentEnv.agent(play_wordle, tasks, **options.env_keywords(trace_dir=f"{config.output_dir}/traces"))
    with_expert = AgentEnv.local(Wordle, tasks, world_kwargs={"expert_lapses": 0.5 * options.from_scratch})

    with env, with_expert, Run(env, options, config, with_expert) as run:
        run.all_steps(skip_checks=["splits"] if options.from_scratch else [])


if __name__ == "__main__":
    main()
