"""Run by `test_two_ranks.py` on each of two processes. Only rank 1's worlds break."""

import json
import os
import sys
from pathlib import Path

import torch

from agentenv_trl import AgentEnv, Judge, SetupError, Task, TooManyFaultsError, WorldError
from agentenv_trl.recipe.options import CHECKPOINTING
from tests.agent.support import ask, said, train_agent
from tests.support.chat_server import chat_server, transcripts
from tests.support.replay import dice_env, dice_script, train_both
from tests.support.training import call, make_trainer, tiny_model, tiny_tokenizer
from tests.support.vision import TASKS, Darkroom, gemma, smolvlm
from tests.support.vllm_server import use_scripted_server
from tests.support.worlds import Probe, probe_env

RANK = int(os.environ["RANK"])


class Lopsided(Probe):
    def echo(self, text: str) -> str:
        if RANK == 1:
            raise WorldError("only on rank 1", "tool_error")
        return super().echo(text)


class Unlicensed(Probe):
    def reset(self, task):
        if RANK == 1:
            raise SetupError("only on rank 1")
        super().reset(task)


def uneven(view):
    return call("echo", text="a") if view.turn <= view.row % 2 else "Bye."


def first_token(completion_ids, **columns):
    return [float(ids[0]) for ids in completion_ids]


def talkative(view):
    """Rank 1 plays more turns, and only its conversations need a second segment."""
    return call("echo", text="a") if view.turn < 1 + 3 * RANK + view.row % 2 else "Bye."


def run_uneven(script, **options):
    tasks = [Task(id=str(number), prompt="Go.", turns=["More."]) for number in range(8)]
    with probe_env(tasks, max_turns=1 + RANK) as env:
        made = make_trainer(env, script, steps=2, learning_rate=0.01, num_iterations=2, **options)
        made.train()
    weights = [parameter.sum().item() for parameter in made.model.parameters()]
    return {"weights": weights, "messages": [len(rollout.completion) for rollout in made.run.rollouts]}


def run(world, trainer="ours", server=False, steps=2, evaluate_first=False, bf16=False, **settings):
    with probe_env(world=world, **settings) as env:
        sizes = {"rollouts": 8, "num_generations": 16, "steps": steps}
        made = make_trainer(env, None if server else uneven, trainer, learning_rate=0.01, bf16=bf16, **sizes)
        if server:
            use_scripted_server(made, lambda view: call("echo", text="a") if view.turn < 3 else "Bye.", server)
        if evaluate_first:
            made.evaluate(env.dataset.select(range(1)))
        try:
            made.train()
        except (TooManyFaultsError, SetupError) as error:
            return {"stopped": str(error)}
    weights = [parameter.sum().item() for parameter in made.model.parameters()]
    return {"weights": weights, "log": made.run.log, "rewards": made.run.rewards}


def gradient_error(equal=0.5, **options):
    """Groups of 8 span the ranks, which have 4 rollouts in each micro-batch."""
    with dice_env(equal=equal) as env:
        sizes = {"gradient_accumulation_steps": 3, "num_generations": 8, "steps": 4}
        made, error = train_both(env, tiny_model(tiny_tokenizer()), **sizes | options)
    return {"error": error, "grad_norm": max(entry.get("grad_norm", 0) for entry in made.state.log_history)}


def run_refill():
    with dice_env(equal=0.5) as env:
        options = {"refill": 2, "adaptive_sampling": True}
        made = make_trainer(env, dice_script, rollouts=6, num_generations=3, steps=3, trainer_kwargs=options)
        made.train()
    return {
        "weights": [parameter.sum().item() for parameter in made.model.parameters()],
        "state": made.state.stateful_callbacks["agentenv_trl.adaptive_sampling"],
        "played": len(made.run.rollouts),
        "advantages": [batch["advantages"].tolist() for batch in made.run.batches],
    }


def run_ranking():
    """Groups of 4 in a batch of 12, so that the middle one spans the ranks. The tasks come from a stream."""
    with chat_server() as server:
        judge = Judge("Be loud.", compare=True, **server.options)
        with AgentEnv.from_dataset(lambda index: {"question": f"Cheer {index}."}, judge=judge) as env:
            options = {"rollouts": 6, "num_generations": 4, "trainer_kwargs": {"turn_advantages": True}}
            made = make_trainer(env, lambda view: "!" * (view.row + 3 * RANK), **options)
            made.train()
    return {
        "weights": [parameter.sum().item() for parameter in made.model.parameters()],
        "asked": sorted(len(transcripts(request)) for request in server.requests),
        "played": [(rollout.row["task_id"], round(rollout.reward, 3)) for rollout in made.run.rollouts],
    }


def run_agent():
    """One group spans the ranks. Rank 0's agents crash, and rank 1's lose after a second conversation."""

    def run(task, endpoint):
        ask(endpoint)
        return -int(said(ask(endpoint, [{"role": "user", "content": "Again."}]))["content"]) if RANK else 1 / 0

    trained = train_agent(run, lambda rollout: [str(1 + rollout)], num_generations=4, steps=2, learning_rate=0.01)
    trained.assert_loss_is_on_the_sampled_tokens()
    weights = [parameter.sum().item() for parameter in trained.run.trainer.model.parameters()]
    return {"weights": weights, "log": trained.run.log, "rewards": trained.run.rewards}


def run_vision(make, has_images):
    """The processor's own template knows no tools, so TRL is given the tokenizer alone, with a borrowed one."""
    torch.manual_seed(0)
    parts = make()
    model, processor = parts["model"], parts["tokenizer"]
    processor.chat_template = processor.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    for weight in model.parameters():  # Gemma's projector starts at zero, which would keep gradients from the tower.
        weight.data = weight.data if weight.any() else torch.full_like(weight, 0.1).cumsum(0)
    before = {name: weight.clone() for name, weight in model.named_parameters()}

    def script(view):
        is_due = not view.turn and view.row % 2
        return call("develop", shade=9) if is_due and has_images and RANK else "Done" + "!" * view.row

    def length(completion_ids, **columns):
        return [float(len(ids)) for ids in completion_ids]

    with AgentEnv.local(Darkroom, TASKS) as env:
        options = {"steps": 2, "learning_rate": 0.01, "trainer_kwargs": {"reward_funcs": length}, CHECKPOINTING: True}
        make_trainer(env, script, rollouts=2, gradient_accumulation_steps=2, path="eager", **options, **parts).train()
    moved = {"vision" in name for name, weight in model.named_parameters() if not weight.equal(before[name])}
    weights = [parameter.sum().item() for parameter in model.parameters()]
    return {"weights": weights, "moved": {"language": False in moved, "vision": True in moved}}


if __name__ == "__main__":
    results = {
        "ours": run(Lopsided),
        "trl": run(Lopsided, "trl", max_fault_rate=None),
        "evaluated": run(Lopsided, evaluate_first=True),
        "evaluated_bf16": run(Lopsided, evaluate_first=True, bf16=True),
        "server": run(Lopsided, server="trl"),
        "server_auto": run(Lopsided, server="auto"),
        "uneven": run_uneven(talkative, path="shuffled"),
        "sampled": run_uneven(None, max_completion_length=8 + 30 * RANK, trainer_kwargs={"reward_funcs": first_token}),
        "lasting": run(Lopsided, steps=5, max_fault_rate=0.3),
        "setup": run(Unlicensed),
        "dapo": gradient_error(num_iterations=2, **{CHECKPOINTING: True}),
        "bnpo": gradient_error(loss_type="bnpo"),
        "grpo": gradient_error(loss_type="grpo", num_generations=2, equal=0.8),
        "all_equal": gradient_error(equal=1),
        "refill": run_refill(),
        "ranking": run_ranking(),
        "agent": run_agent(),
    }
    for make in (gemma, smolvlm):
        results[make.__name__] = {"no_images": run_vision(make, False), "images_on_one_rank": run_vision(make, True)}
    Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(results))
