"""Real trainers, a real tokenizer and a tiny model, with scripted generation in place of sampling.

    run = train(env, [call("guess", word="crane"), "I give up."])
    run.rollouts[0].reward, run.rollouts[0].results, run.log["solve_rate"]

A script is a list of turns, or a function `(view) -> turn`. A turn is text, a `call(...)`, or a list of those.
"""

import contextlib
import functools
import json
import math
import random
import re
import tempfile
from dataclasses import dataclass, field

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, PrinterCallback, Qwen3Config, Qwen3ForCausalLM
from trl import GRPOConfig, GRPOTrainer, chat_template_utils

from agentenv_trl import AgentGRPOTrainer
from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.recipe.options import CHECKPOINTING
from agentenv_trl.sampling.base import Sampler
from agentenv_trl.trl.generation import SamplerFactory

TEMPLATES = ("qwen2_5", "qwen3", "qwen3_5_think")
END = "<|im_end|>"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


@functools.cache
def _vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    texts = [getattr(chat_template_utils, f"{name}_chat_template").replace("\\n", "\n") for name in TEMPLATES]
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>", "<|im_start|>", END],
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def tiny_tokenizer(template="qwen3", tags_are_tokens=True):
    """A byte-level BPE with Qwen's control tokens, and one of the chat templates that TRL ships."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()),
        eos_token=END,
        pad_token="<|endoftext|>",
        padding_side="left",
    )
    tokenizer.add_tokens(TAGS if tags_are_tokens else [])
    tokenizer.chat_template = template and getattr(chat_template_utils, f"{template}_chat_template")
    return tokenizer


def tiny_model(tokenizer, width=16):
    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=width,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return Qwen3ForCausalLM(config)


def call(name, /, **arguments):
    return {"name": name, "arguments": arguments}


def spell(turn, template):
    """A turn's text, as a model with this template writes it."""
    if isinstance(turn, str):
        return turn
    if isinstance(turn, list):
        return "\n".join(spell(part, template) for part in turn)
    if "<function=" not in template:
        return f"<tool_call>\n{json.dumps(turn, ensure_ascii=False)}\n</tool_call>"
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in turn["arguments"].items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={turn['name']}>\n{parameters}</function>\n</tool_call>"


@dataclass
class View:
    """What the model has in front of it. `row` is the prompt's place in this call to the engine, or in the batch."""

    text: str
    row: int

    @property
    def results(self):
        return re.findall(r"<tool_response>\n(.*?)\n</tool_response>", self.text, re.DOTALL)

    @property
    def turn(self):
        return self.text.count("user\n<tool_response>")

    @property
    def tools(self):
        listed = re.search(r"<tools>\n(.*?)\n</tools>", self.text, re.DOTALL)
        return [json.loads(line)["function"] for line in listed[1].split("\n")] if listed else []


def next_turn(script, view):
    if callable(script):
        return script(view)
    return script[view.turn] if view.turn < len(script) else "Done."


def scripted_ids(trainer, prompt_ids, row):
    tokenizer = trainer._tokenizer
    view = View(tokenizer.decode(prompt_ids), row)
    text = spell(next_turn(trainer.script, view), tokenizer.chat_template)
    trainer.run.views.append(view)
    # Like vLLM, it ends on the stop string, with no end-of-turn token.
    stops = isinstance(trainer, AgentGRPOTrainer) and trainer._renderer.turns.stops and "</tool_call>" in text
    text = text[: text.index("</tool_call>")] + "</tool_call>" if stops else text + tokenizer.eos_token
    return tokenizer.encode(text, add_special_tokens=False)[: trainer.max_completion_length]


class Scripted(GRPOTrainer):
    """Overrides TRL's generation, as a user might, which also puts `AgentGRPOTrainer` in lockstep."""

    def _generate_single_turn(self, prompt_ids, images, multimodal_fields, num_generations, has_tool_images=False):
        return [scripted_ids(self, ids, row) for row, ids in enumerate(prompt_ids)], None, None


class ScriptedSampler(Sampler):
    """Answers each request as it comes. With `shuffled`, it lets all rollouts ask and then answers one at random."""

    def __init__(self, trainer, shuffled):
        super().__init__()
        self.trainer, self.shuffled, self.requests, self.rng = trainer, shuffled, [], random.Random(0)

    def _add(self, request):
        self.requests.append(request)

    def _has_work(self):
        return bool(self.requests) and (len(self.requests) == len(self._open) or not self.shuffled)

    def _work(self):
        request = self.requests.pop(self.rng.randrange(len(self.requests)) if self.shuffled else 0)
        ids = scripted_ids(self.trainer, request.prompt, request.rollout)
        request.answer.set_result(Tokens.sampled(ids[: request.max_tokens]))


class ScriptedSamplers(SamplerFactory):
    def __init__(self, shuffled):
        super().__init__()
        self.shuffled = shuffled

    def why_not(self, trainer):
        return None

    def open(self, trainer):
        return contextlib.nullcontext(ScriptedSampler(trainer, self.shuffled))


DEFAULT_PATH = "lockstep"


class Recording:
    def _calculate_rewards(self, inputs, prompts, completions, completion_ids_list):
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        mine = rewards.chunk(self.accelerator.num_processes)[self.accelerator.process_index]
        for row, prompt, completion, ids, parts in zip(
            inputs, prompts, completions, completion_ids_list, mine.tolist(), strict=True
        ):
            given = [part for part in parts if not math.isnan(part)]
            self.run.rollouts.append(Rollout(row, prompt, completion, ids, sum(given) if given else None))
        return rewards

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        self.run.batches.append(batch)
        if getattr(self, "refill", 0):  # The batch's rows are then not the rollouts that were played last.
            return batch
        for index, rollout in enumerate(self.run.rollouts[-len(inputs) :]):
            rollout.prompt_ids = batch["prompt_ids"][index][batch["prompt_mask"][index].bool()].tolist()
            rollout.loss_mask = (batch["tool_mask"] * batch["completion_mask"])[index, : len(rollout.ids)].tolist()
            rollout.advantage = batch["advantages"][index].tolist()
        return batch


@dataclass
class Rollout:
    row: dict
    prompt: list
    completion: list
    ids: list
    reward: float | None
    prompt_ids: list = None
    loss_mask: list = None
    advantage: float = None

    @property
    def results(self):
        return [message["content"] for message in self.completion if message["role"] == "tool"]


@dataclass
class Run:
    trainer: GRPOTrainer
    rollouts: list = field(default_factory=list)
    batches: list = field(default_factory=list)
    views: list = field(default_factory=list)
    """Every prompt that the engine was asked to continue."""

    @property
    def rewards(self):
        return [rollout.reward for rollout in self.rollouts]

    @property
    def log(self):
        """The last step's metrics."""
        return [entry for entry in self.trainer.state.log_history if "reward" in entry][-1]

    def decode(self, ids):
        return self.trainer.processing_class.decode(ids)


def make_trainer(
    env,
    script,
    trainer="ours",
    *,
    template="qwen3",
    rollouts=4,
    steps=1,
    tokenizer=None,
    model=None,
    trainer_kwargs=None,
    path=None,
    **config,
):
    """`trainer` is "ours" or "trl". Without a script, the model really samples. `config` goes to `GRPOConfig`.

    `path` says how our trainer gets a script's turns: in "lockstep", or from a sampler, "eager" or "shuffled".
    """
    path = (path or DEFAULT_PATH) if trainer == "ours" and script is not None else "lockstep"
    generation = Scripted if script is not None and path == "lockstep" else GRPOTrainer
    bases = [Recording, *([AgentGRPOTrainer] if trainer == "ours" else []), generation]
    tokenizer = tokenizer or tiny_tokenizer(template)
    folder = tempfile.TemporaryDirectory()
    defaults = {
        "output_dir": folder.name,
        "per_device_train_batch_size": rollouts,
        "num_generations": 2,
        "max_steps": steps,
        "max_completion_length": 1024,
        "chat_template_kwargs": {"enable_thinking": False},
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        CHECKPOINTING: False,
        "pad_to_multiple_of": None,
    }
    arguments = {"train_dataset": env.dataset, "environment_factory": env.factory, **(trainer_kwargs or {})}
    made = type("TestTrainer", tuple(bases), {})(
        model=model or tiny_model(tokenizer),
        args=GRPOConfig(**defaults | config),
        processing_class=tokenizer,
        **arguments,
    )
    if path != "lockstep":
        made._samplers = ScriptedSamplers(path == "shuffled")
    made.remove_callback(PrinterCallback)
    made.script, made.run, made.folder = script, Run(made), folder
    return made


def train(env, script, trainer="ours", **options):
    """Train for real, by default one step of 4 rollouts in groups of 2, on the first tasks of `env.dataset`."""
    made = make_trainer(env, script, trainer, **options)
    try:
        made.train()
    finally:
        if loop := getattr(made, "async_loop", None):  # TRL would keep this thread until exit
            loop.call_soon_threadsafe(loop.stop)
            made.async_loop_thread.join()
        made.folder.cleanup()
    return made.run
