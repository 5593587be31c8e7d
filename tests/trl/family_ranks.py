"""Run by `test_family_ranks.py` on each of two processes, under DDP, or under FSDP and then DeepSpeed."""

import copy
import json
import os
import sys
from pathlib import Path

import torch
from accelerate.state import AcceleratorState

from agentenv_trl.recipe.options import CHECKPOINTING
from tests.support.cpu_cards import take_cpus_for_cards, zero
from tests.support.distillation import teacher_server
from tests.support.models import FAMILIES, tiny
from tests.support.replay import dice_env, dice_script, record, replay
from tests.support.training import call, make_trainer, tiny_tokenizer
from tests.trl.test_model_families import LORA

CASES = {
    "ddp": ["gemma2", "gemma4_text", "gpt_oss", "qwen3_moe", "lfm2", "qwen3_5_text", "qwen3_5_text with LoRA"],
    "fsdp": ["qwen3", "qwen3_moe", "qwen3_5_text", "lfm2 with LoRA"],
    "zero1": ["qwen3"],
    "zero2": ["qwen3", "gpt_oss", "qwen3_5_text with LoRA"],
    "zero3": ["qwen3", "qwen3_5_text", "qwen3_moe"],
}
MODELS = {kind: tiny(kind, len(tiny_tokenizer())) for kind in FAMILIES}
"""Once ZeRO-3 has been set up, transformers would shard each model as it makes it."""


def settings_of(strategy):
    if strategy == "ddp":
        return {}
    return {"use_cpu": False, **({"fsdp": True} if strategy == "fsdp" else {"deepspeed": zero(int(strategy[-1]))})}


def weights(trainer):
    """Whole, however they are sharded."""
    parameters = [each for each in trainer.model.parameters() if each.requires_grad]
    if trainer.is_deepspeed_enabled:
        import deepspeed

        with deepspeed.zero.GatheredParameters(parameters):
            return torch.cat([each.detach().flatten() for each in parameters])
    return torch.cat([getattr(each, "full_tensor", each.clone)().detach().flatten() for each in parameters])


def compare(strategy, case):
    """Sharded gradients cannot be read in one way, so we compare what two steps of plain SGD do to the weights."""
    kind, _, lora = case.partition(" with ")
    config = {"optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0, "steps": 2, "num_generations": 4}
    config |= {"gradient_accumulation_steps": 2, "rollouts": 2, CHECKPOINTING: bool(lora)}
    trained, tokens = [], []
    with dice_env(equal=0.5) as env:
        for name in ("ours", "trl"):
            AcceleratorState._reset_state()
            model, keywords = copy.deepcopy((MODELS[kind], LORA if lora else {}))
            trainer = make_trainer(
                env, dice_script, name, model=model, trainer_kwargs=keywords, **config | settings_of(strategy)
            )
            before = torch.cat([each.detach().flatten() for each in trainer.model.parameters() if each.requires_grad])
            tokens.append(counts := [])
            model.get_input_embeddings().register_forward_pre_hook(
                lambda _, ids, counts=counts: counts.append(ids[0].numel() * torch.is_grad_enabled())
            )
            if name == "ours":
                batches, ours = record(trainer), trainer
            else:
                replay(trainer, batches)
            trainer.train()
            trained.append(weights(trainer) - before)
    return {
        "error": float((trained[0] - trained[1]).norm() / trained[1].norm()),
        "tokens": sum(tokens[0]) / sum(tokens[1]),
        "shares": ours._scorer.shares_prefixes,
        "empty": sum(not batch for batch in ours._buffered_inputs),
        "strategy": ours.accelerator.distributed_type.value,
    }


def distil(strategy):
    with teacher_server(copy.deepcopy(MODELS["qwen3"]), tiny_tokenizer()) as server:
        return [*taught_by(copy.deepcopy(MODELS["qwen3"]), strategy), *taught_by(server.url, strategy)]


def taught_by(teacher, strategy):
    """What two steps with a teacher do to the weights. On two ranks, a step has as many rollouts as on one."""
    AcceleratorState._reset_state()
    config = {"optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0, "steps": 2, "num_generations": 4}
    config |= {"gradient_accumulation_steps": 2, "rollouts": 4 // int(os.environ.get("WORLD_SIZE", 1))}
    model = copy.deepcopy(MODELS["qwen3_5_text"])
    before = torch.cat([each.detach().flatten() for each in model.parameters()])
    with dice_env() as env:
        keywords = {"model": model, "trainer_kwargs": {"teacher": teacher, "world_weight": 0}}
        trainer = make_trainer(env, [call("earn", amount=1, note="ab")], **keywords, **config, **settings_of(strategy))
        trainer.train()
    return (weights(trainer) - before).tolist()


if __name__ == "__main__":
    folder, *strategies = sys.argv[1:]
    if strategies != ["ddp"]:
        take_cpus_for_cards()
    results, taught = {}, {}
    for strategy in strategies:
        results |= {f"{strategy} {case}": compare(strategy, case) for case in CASES[strategy]}
        taught[strategy] = distil(strategy)
    results = {"cases": results, "taught": taught}
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(results))
