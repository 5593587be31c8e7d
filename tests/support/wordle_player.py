"""A tiny model that really plays the reduced Wordle, for comparing samplers on whole games."""

import copy
import functools
import random

import torch
from trl.trainer.utils import pad

from agentenv_trl import AgentEnv
from agentenv_trl.recipe.scratch import scratch_model, scratch_tokenizer
from agentenv_trl.trl.warm_start import expert_games, sft_dataset
from agentenv_trl.worlds.wordle import reduced_tasks
from tests.support.training import Run, make_trainer


@functools.cache
def _taught():
    with AgentEnv.local("wordle", reduced_tasks()) as env:
        games = expert_games(env, 300)
    tokenizer = scratch_tokenizer(games)
    rows = sft_dataset(games, tokenizer).select_columns(["input_ids", "labels"]).with_format("torch")[:]
    torch.manual_seed(0)
    model, rng = scratch_model(tokenizer), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(80):
        chosen = rng.sample(range(len(games)), 8)
        ids, labels = (
            pad([rows[name][at] for at in chosen], fill) for name, fill in (("input_ids", 0), ("labels", -100))
        )
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, tokenizer


def wordle_player():
    return copy.deepcopy(_taught())


def greedy_wordle(model, tokenizer, **config):
    """All 16 secrets with `sampler="auto"`, and again with `"trl"`. The weights stay as they are."""
    greedy = {"generation_kwargs": {"temperature": 0} if config.get("use_vllm") else {"do_sample": False}}
    options = {"rollouts": 32, "max_completion_length": 128, "learning_rate": 0, **greedy, **config}
    with AgentEnv.local("wordle", reduced_tasks()) as env:
        trainer, runs = make_trainer(env, None, model=model, tokenizer=tokenizer, **options), []
        for sampler in ("auto", "trl"):
            trainer.sampler, trainer.run = sampler, Run(trainer)
            trainer.train()
            runs.append(trainer.run)
    return runs


def assert_same_games(run, expected):
    for name in ("prompt_ids", "ids", "loss_mask", "reward", "completion"):
        assert [getattr(each, name) for each in run.rollouts] == [getattr(each, name) for each in expected.rollouts]
    assert len({len(rollout.results) for rollout in run.rollouts}) > 1, "the games should differ in length"


def logprob_errors(run):
    """How far each sampled token's log-probability is from that of a plain forward pass."""
    errors, model = [], run.trainer.model
    for rollout, logprobs in zip(run.rollouts, run.batches[0]["sampling_per_token_logps"], strict=True):
        ids = torch.tensor([rollout.prompt_ids + rollout.ids], device=model.device)
        with torch.no_grad():
            logits = model(ids).logits[0, len(rollout.prompt_ids) - 1 : -1]
        fresh = logits.log_softmax(-1).gather(-1, ids[0, len(rollout.prompt_ids) :, None])[:, 0]
        errors.append((fresh - logprobs[: len(fresh)]).abs().cpu()[torch.tensor(rollout.loss_mask).bool()])
    return torch.cat(errors)
