"""The measurements of the `gpu` benchmark. Each makes its own model and trainer, and leaves nothing on the card."""

import contextlib
import gc
import importlib.metadata
import importlib.util
import itertools
import logging
import random
import time
from typing import NamedTuple

import torch
from transformers import TrainerCallback

from agentenv_trl import AgentEnv, Task, World, tool
from agentenv_trl.recipe.hardware import has_gpu
from agentenv_trl.recipe.memory import GIB, footprint
from agentenv_trl.recipe.options import CHECKPOINTING
from benchmarks.gpu_models import make_it_play, random_model, tokenizer_and_turn, with_adapter
from tests.support.replay import record, replay
from tests.support.training import call, make_trainer

CUDA = has_gpu()
DEVICE = "cuda" if CUDA else "cpu"
# These are the recipes' settings on a GPU. With no learning rate, every step meets the same weights.
SETTINGS = {"use_cpu": not CUDA, "pad_to_multiple_of": "auto", CHECKPOINTING: True, "learning_rate": 0.0}


class Sizes(NamedTuple):
    rollouts: int
    at_a_time: int
    group: int
    turns: int
    prompt: int
    """In tokens, beside those of the tool's schema. A `result` has about this many too."""
    result: int


if CUDA:
    BOILERPLATE = 16
    SIZES = {
        "gradients": Sizes(16, 8, 4, 3, 600, 100),
        "short": Sizes(32, 16, 8, 6, 150, 24),
        "long": Sizes(4, 4, 4, 4, 8000, 2600),
    }
else:
    BOILERPLATE = 1
    SIZES = {"gradients": Sizes(4, 4, 2, 2, 8, 8), "short": Sizes(2, 2, 2, 2, 8, 8), "long": Sizes(2, 2, 2, 2, 80, 40)}


def digits(rng, tokens):
    """The tokenizer has no tokens for pairs of these."""
    return "".join(rng.choices("456789", k=tokens))


class Notebook(World):
    """No two rollouts get the same results or the same reward, so no group is skipped."""

    numbers = itertools.count()

    def reset(self, task):
        self.rng = random.Random(next(self.numbers))

    @tool
    async def note(self, text: str) -> str:
        """Write a note, and read the answer."""
        return digits(self.rng, round(self.task.config["result"] * self.rng.uniform(0.9, 1.1)))

    async def score(self, reply):
        return self.rng.random()


@contextlib.contextmanager
def notebooks(*steps):
    """An environment with the tasks of one step after another."""
    Notebook.numbers, rng, tasks = itertools.count(), random.Random(0), []
    for sizes in steps:
        for _ in range(sizes.rollouts // sizes.group):
            prompt = digits(rng, sizes.prompt + rng.randrange(8))
            tasks.append(Task(id=str(len(tasks)), prompt=prompt, config={"result": sizes.result}))
    with AgentEnv.local(Notebook, tasks) as env:
        yield env


def trainer_for(env, script, kind, sizes, **settings):
    return make_trainer(
        env,
        script,
        kind,
        rollouts=sizes.at_a_time,
        gradient_accumulation_steps=sizes.rollouts // sizes.at_a_time,
        num_generations=sizes.group,
        max_tool_calling_iterations=sizes.turns - 1,  # TRL counts the turns that follow a result.
        max_completion_length=sizes.turns * (2 * sizes.result + 200),
        **SETTINGS | settings,
    )


def train(trainer):
    try:
        trainer.train()
    finally:
        if loop := getattr(trainer, "async_loop", None):
            loop.call_soon_threadsafe(loop.stop)
            trainer.async_loop_thread.join()
        trainer.folder.cleanup()


class Notices(logging.Handler):
    """Our trainer logs a notice wherever it falls back to a slower way."""

    def emit(self, record):
        print(f"NOTICE: {record.getMessage()}", flush=True)


logging.getLogger("agentenv_trl").addHandler(Notices(logging.WARNING))
logging.getLogger("agentenv_trl").propagate = False


def clear_the_card():
    """Return the bytes that earlier measurements still hold, which are no part of the next one's peak."""
    gc.collect()
    if not CUDA:
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def machine():
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "peft", "trl")
    )
    if not CUDA:
        return f"No GPU, so the models and the lengths are tiny. {versions}"
    free, total = torch.cuda.mem_get_info()
    kernels = [name for name in ("triton", "fla", "causal_conv1d", "flash_attn") if importlib.util.find_spec(name)]
    card = f"{torch.cuda.get_device_name()}, {free / GIB:.1f} of {total / GIB:.1f} GiB free"
    return f"{card}. {versions}. Kernels: {', '.join(kernels) or 'none'}"


class Gradient(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **parts):
        trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
        self.of = {name: each.grad.to("cpu", torch.float32, copy=True) for name, each in trained}


def script(view):
    """Rollouts often begin alike, so that their tree has branches of several lengths."""
    rng = random.Random(f"{view.row} {view.turn}")
    return "Done." if view.turn and rng.random() < 0.3 else call("note", text="ab" * rng.randrange(3))


def _gradient(name, kind, bf16, batches=None):
    """Our trainer plays the script, and TRL's is given those `batches`. A trainer's precision holds for the whole
    process, so each is made only when the last has finished."""
    clear_the_card()
    sizes, (tokenizer, _) = SIZES["gradients"], tokenizer_and_turn(name, BOILERPLATE)
    model = with_adapter(random_model(name, tokenizer, DEVICE), is_trained=True)
    settings = {"model": model if bf16 else model.float(), "tokenizer": tokenizer, "bf16": bf16, "max_grad_norm": 0}
    with notebooks(sizes) as env:
        trainer = trainer_for(env, script, kind, sizes, path="eager", **settings)
        assert trainer.accelerator.mixed_precision == ("bf16" if bf16 else "no")
        if batches is None:
            batches = record(trainer)
        else:
            replay(trainer, batches)
        trainer.add_callback(gradient := Gradient())
        train(trainer)
    return gradient.of, batches


def gradients(name):
    """How far each trainer's gradient in bf16 is from TRL's in float32, for the same weights and rollouts."""
    ours, batches = _gradient(name, "ours", bf16=True)
    theirs, exact = (_gradient(name, "trl", bf16, batches)[0] for bf16 in (True, False))
    norms, distances = torch.stack([each.norm() for each in exact.values()]), {}
    assert norms.min() > 0, "a weight has no gradient, so nothing would be compared"
    for kind, found in (("ours", ours), ("trl", theirs)):
        errors = torch.stack([(found[weight] - each).norm() for weight, each in exact.items()])
        worst = (errors / norms).argmax()
        print(f"{kind}: the worst weight is {list(exact)[worst]}", flush=True)
        distances[kind] = {
            "all weights": float(errors.norm() / norms.norm()),
            "the worst weight": float(errors[worst] / norms[worst]),
        }
    return distances


class Meter(TrainerCallback):
    """Times each step, and takes its peaks. A reward function is called between generation and learning."""

    def __init__(self, held_before):
        self.figures, self._held_before = {}, held_before

    def _lap(self):
        """The time, and the card's peak since the last lap: tensors, and what CUDA holds outside torch."""
        if not CUDA:
            return time.perf_counter(), 0
        torch.cuda.synchronize()
        now, (free, total) = time.perf_counter(), torch.cuda.mem_get_info()
        peak = torch.cuda.max_memory_allocated() - self._held_before + total - free - torch.cuda.memory_reserved()
        self._reserved = torch.cuda.max_memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        return now, peak

    def _note(self, step, phase, seconds, peak):
        memory = f", {peak / GIB:.1f} GiB ({self._reserved / GIB:.1f} reserved)" if CUDA else ""
        print(f"{'timed step' if step else 'warm-up'}: {phase} {seconds:.2f} s{memory}", flush=True)

    def on_step_begin(self, *args, **parts):
        self._begun, _ = self._lap()

    def played(self, completions, trainer_state, **columns):
        self._played, peak = self._lap()
        self.figures |= {"generation": self._played - self._begun, "generation peak": peak}
        self._note(trainer_state.global_step, "generation", self.figures["generation"], peak)
        return [0.0] * len(completions)

    def on_pre_optimizer_step(self, args, state, control, **parts):
        learned, peak = self._lap()
        self.figures |= {"forward and backward": learned - self._played, "learning peak": peak}
        self._note(state.global_step, "forward and backward", self.figures["forward and backward"], peak)

    def on_step_end(self, *args, **parts):
        self.figures["whole step"] = self._lap()[0] - self._begun


def step(name, length, kind):
    """One step's seconds and bytes. A short step goes first, which pays for kernels and the optimizer's state."""
    meter, sizes = Meter(clear_the_card()), SIZES[length]
    tokenizer, turn = tokenizer_and_turn(name, BOILERPLATE)
    model = with_adapter(make_it_play(random_model(name, tokenizer, DEVICE), turn), is_trained=False)
    settings = {"model": model, "tokenizer": tokenizer, "trainer_kwargs": {"reward_funcs": [meter.played]}}
    with notebooks(sizes._replace(prompt=SIZES["short"].prompt, result=SIZES["short"].result), sizes) as env:
        trainer = trainer_for(env, None, kind, sizes, steps=2, bf16=True, **settings)
        trainer.add_callback(meter)
        train(trainer)
    rollouts = trainer.run.rollouts[-sizes.rollouts :]
    turns = {sum(message["role"] == "assistant" for message in each.completion) for each in rollouts}
    assert turns == {sizes.turns}, (
        f"the games took {turns} turns and not {sizes.turns}, so the times cannot be compared"
    )
    longest = max(len(each.prompt_ids) + len(each.ids) for each in rollouts)
    counted = footprint(model, trainer.args)
    learning, generation = counted.training(sizes.at_a_time * longest), counted.generation(sizes.rollouts, longest)
    print(f"{sizes.rollouts} rollouts of {sizes.turns} turns and up to {longest:,} tokens", end=". ")
    print(f"The plan counts {learning / GIB:.1f} GiB for learning from {sizes.at_a_time} at a time.", flush=True)
    return meter.figures | {"learning planned": learning, "generation planned": generation}
