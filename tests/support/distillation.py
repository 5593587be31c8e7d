"""Teachers for tests, and TRL's `DistillationTrainer` on the very rollouts that our trainer played."""

import contextlib
import copy
import math
import tempfile
import threading
from types import SimpleNamespace

import torch
from trl import DistillationConfig, DistillationTrainer

from agentenv_trl.recipe.options import CHECKPOINTING
from tests.support.json_server import json_server
from tests.support.models import tiny
from tests.support.replay import gradients_of, train_both
from tests.support.training import tiny_tokenizer


def teacher_model(kind="llama", **options):
    return tiny(kind, len(tiny_tokenizer()), **{"hidden_size": 64} | options)


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors.values()])


def distil_both(env, student, teacher, weight, ours=None, trainer_kwargs=None, **config):
    """Our trainer, and how far its gradient is from `GRPOTrainer`'s plus `weight` times `DistillationTrainer`'s."""
    config = {"gradient_accumulation_steps": 2, "steps": 1} | config
    ours = {"teacher": copy.deepcopy(teacher), "teacher_weight": weight, **(ours or {})}
    trainer, _ = train_both(env, student, trainer_kwargs=trainer_kwargs, ours=ours, **config)
    (batch,), args = trainer.run.batches, trainer.args
    shared = ("per_device_train_batch_size", "gradient_accumulation_steps", "temperature", "use_cpu", "bf16")
    settings = {name: getattr(args, name) for name in (*shared, "max_steps", "max_grad_norm", CHECKPOINTING)}
    columns = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "num_items_in_batch")
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        distiller = DistillationTrainer(
            model=copy.deepcopy(student),
            teacher_model=copy.deepcopy(teacher),
            args=DistillationConfig(folder, beta=1.0, save_strategy="no", disable_tqdm=True, **settings),
            train_dataset=env.dataset,
            processing_class=tiny_tokenizer(),
            **copy.deepcopy(trainer_kwargs or {}),
        )
        distiller._generate_and_score_completions = lambda inputs: {name: batch[name] for name in columns}
        distilled = weight * flat(gradients_of(distiller).steps[0])
    grpo = flat(trainer.reference_gradients[0])
    return trainer, float((flat(trainer.gradients[0]) - grpo - distilled).norm() / min(grpo.norm(), distilled.norm()))


@contextlib.contextmanager
def teacher_server(model, tokenizer):
    """A stand-in, on loopback, for how vLLM scores a prompt. Its `failure` says how the next request goes wrong."""
    lock = threading.Lock()

    def score(prompt, top):
        with lock, torch.no_grad():
            ids = tokenizer.encode(prompt, add_special_tokens=False) if isinstance(prompt, str) else prompt
            logprobs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        listed = [{token, *likeliest} for token, likeliest in zip(ids[1:], logprobs.topk(top)[1].tolist(), strict=True)]
        pairs = zip(listed, logprobs.tolist(), strict=True)
        return [None, *({str(token): {"logprob": row[token]} for token in tokens} for tokens, row in pairs)]

    def answer(path, request):
        assert (path, request["model"]) == ("/v1/completions", "teacher")
        places, failure = score(request["prompt"], request["prompt_logprobs"]), server.failure()
        places = {"no logprobs": None, "nan": [*places[:-1], {"5": {"logprob": math.nan}}]}.get(failure, places)
        return {"choices": [{"text": "", "prompt_logprobs": places}]}, 503 if failure == "status" else 200

    with json_server({"data": [{"id": "teacher"}]}, answer) as url:
        yield (server := SimpleNamespace(url=f"{url}/v1", failure=lambda: None))
