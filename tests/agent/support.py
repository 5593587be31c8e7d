"""Trains an agent for real, on scripted turns that no tokenizer would spell the same way."""

import contextlib
import re
from collections import defaultdict
from dataclasses import dataclass

from openai import OpenAI

from agentenv_trl import AgentEnv, Task
from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.sampling.base import Sampler
from tests.support.training import END, TAGS, ScriptedSamplers, make_trainer

TASKS = [Task(id="sum", prompt="What is 2 + 3?")]
ON_THREADS = {"runner": "threads"}
"""For an agent that shares objects with its test."""
QUESTION = TASKS[0].messages
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {
            "type": "object",
            "required": ["a", "b"],
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
        },
    },
}
CALL = '<tool_call>\n{"name":"add",  "arguments":{"b":3,"a" : 2}}\n</tool_call>'
THOUGHT = "<think>\nI should add.\n</think>\n\n"
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def client_of(endpoint, **options):
    return OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, **{"max_retries": 0} | options)


def anthropic_of(endpoint):
    from anthropic import Anthropic

    return Anthropic(base_url=endpoint.anthropic_base_url, api_key=endpoint.api_key, max_retries=0)


def ask(endpoint, messages=QUESTION, **fields):
    with client_of(endpoint) as client:
        return client.chat.completions.create(**{"model": endpoint.model, "messages": messages} | fields)


def said(response):
    return {"role": "assistant", "content": response.choices[0].message.content}


class Speller(Sampler):
    """Gives each rollout its turns a character at a time. Like vLLM, it also stops at each call and stop string."""

    def __init__(self, tokenizer, turns, log, on_request):
        super().__init__()
        self.tokenizer, self.turns, self.log, self.on_request = tokenizer, turns, log, on_request
        self.rest, self.asked = defaultdict(list), defaultdict(int)

    def _add(self, request):
        self.on_request(request)
        rollout, log = request.rollout, self.log[request.rollout]
        if not (self.rest[rollout] and request.prompt == log[-1][0] + log[-1][1]):
            turns = self.turns(rollout) if callable(self.turns) else self.turns
            text = turns[min(self.asked[rollout], len(turns) - 1)] + END
            self.asked[rollout] += 1
            self.rest[rollout] = re.findall("|".join([*map(re.escape, [*TAGS, END]), "."]), text, re.DOTALL)
        ids, text = [], ""
        while self.rest[rollout] and not text.endswith(("</tool_call>", *request.stop_strings)):
            text += (piece := self.rest[rollout].pop(0))
            ids += self.tokenizer.encode(piece, add_special_tokens=False)
        log.append((request.prompt, ids[: request.max_tokens]))
        request.answer.set_result(Tokens.sampled(log[-1][1]))


class Spellers(ScriptedSamplers):
    def __init__(self, turns, on_request):
        super().__init__(shuffled=False)
        self.turns, self.on_request, self.logs = turns, on_request, []

    def open(self, trainer):
        self.logs.append(defaultdict(list))
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        return contextlib.nullcontext(Speller(tokenizer, self.turns, self.logs[-1], self.on_request))


@dataclass
class Trained:
    env: AgentEnv
    run: object
    logs: list
    """For each step and rollout, the prompt and the tokens of each request to the sampler."""

    def segments(self, row=0, step=-1):
        """Each segment of a row of TRL's batch, as its tokens and their loss mask."""
        batch = self.run.batches[step]
        prompt, kept = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()], batch["completion_mask"][row].bool()
        labels = batch.get("segment_labels", 0 * batch["completion_ids"])[row][kept].abs().tolist()
        segments = defaultdict(lambda: ([], []), {0: (prompt.tolist(), [0] * len(prompt))})
        columns = (batch[name][row][kept].tolist() for name in ("completion_ids", "tool_mask"))
        for label, token, has_loss in zip(labels, *columns, strict=True):
            segments[label][0].append(token)
            segments[label][1].append(has_loss)
        return list(segments.values())

    def texts(self, row=0):
        return [self.run.decode(ids) for ids, _ in self.segments(row)]

    def assert_loss_is_on_the_sampled_tokens(self):
        """Each sampled token carries loss once, after the very context that it was sampled in, and no other does."""
        for step, log in enumerate(self.logs):
            for row, requests in log.items():
                sampled = [prompt + ids[: at + 1] for prompt, ids in requests for at in range(len(ids))]
                segments = self.segments(row, step)
                trained = [ids[: at + 1] for ids, mask in segments for at in range(len(ids)) if mask[at]]
                assert sampled and sorted(trained) == sorted(sampled)


def train_env(env, turns, on_request=lambda request: None, **config):
    trainer = make_trainer(env, None, **{"rollouts": 2, "max_completion_length": 2048} | config)
    trainer._samplers = Spellers(turns, on_request)
    with env, trainer.folder:
        trainer.train()
    return Trained(env, trainer.run, trainer._samplers.logs)


def train_agent(run, turns, options=None, **config):
    """By default one step of one group of two. `turns` is a list, or a function of the rollout's number."""
    return train_env(AgentEnv.agent(run, TASKS, **options or {}), turns, **config)


def seen(function, turns, **config):
    """What `function(endpoint)` gave in a rollout, and the run."""
    results, errors = [], []

    def run(task, endpoint):
        try:
            results.append(function(endpoint))
        except BaseException as error:  # It would otherwise only be scored as a loss.
            errors.append(error)
            raise
        return 0

    try:
        trained = train_agent(run, turns, ON_THREADS, **config)
    finally:
        if errors:
            raise errors[0]
    assert len(results) == 2, trained.env.counts
    return results[0], trained
