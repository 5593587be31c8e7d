"""All that we know of the inside of `GRPOTrainer`. When TRL changes, this file and `trl_helpers.py` change with it.

The parts, in order: the contract that is checked at start-up, TRL's batches, its scoring of tokens, its kernels
for distillation, its vLLM, and a subclass that turns its private methods into hooks. None of TRL's methods is copied,
and no class is patched.

What TRL returns is checked at run time as well. What a user's override returns is the user's own business.
"""

import ast
import inspect
import textwrap
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from types import CodeType
from typing import Any, Literal, NamedTuple, Self

import torch
import transformers
from transformers import Trainer
from trl import GRPOTrainer

from agentenv_trl.chat.tokens import Tokens, Tools
from agentenv_trl.core.content import Messages
from agentenv_trl.core.errors import SetupError
from agentenv_trl.trl.distributed import own_rows, prepare_to_train, while_evaluating
from agentenv_trl.utils import trl_helpers
from agentenv_trl.utils.attributes import replaced
from agentenv_trl.utils.trl_helpers import is_trls_own, pad, takes, unsupported, vllm_handles

Example = dict[str, Any]
"""A row of the dataset."""
Metrics = defaultdict[str, list[float]]
"""For each metric, the values that TRL will average in its next log."""
TokenScores = tuple[Any, Any, Any]
"""Log-probabilities and entropies, of shape (rows, tokens), and the auxiliary loss. The last two may be `None`."""

# The contract


class Method(NamedTuple):
    """What we rely on in one of TRL's methods. Each field lists names, with spaces between them."""

    takes: str
    """Its leading parameters."""
    uses: str = ""
    """Methods that it must call, and attributes and keys that it must use, since we override or set them."""
    returns: str = ""
    """For a method that we stand in for. It then never runs, so only its source can show the order of its results."""


METHODS = {
    "_prepare_inputs": Method("generation_batch", uses="_generate_and_score_completions _buffered_inputs _step"),
    "_generate_and_score_completions": Method(
        "inputs", uses="_generate _calculate_rewards _get_per_token_logps_and_entropies reward_weights eos_token_ids"
    ),
    "_generate": Method("prompts", uses="_tokenize_prompts _generate_single_turn _tool_call_loop tools"),
    "_tokenize_prompts": Method("prompts", returns="prompt_ids images multimodal_fields"),
    "_generate_single_turn": Method(
        "prompt_ids images multimodal_fields num_generations",
        uses="_last_loaded_step",
        returns="completion_ids logprobs sampling_mask",
    ),
    "_tool_call_loop": Method(
        "prompts prompt_ids completion_ids completions logprobs sampling_mask images multimodal_fields",
        returns="tool_mask completions completion_ids logprobs sampling_mask tool_call_count tool_failure_count "
        "tool_images",
    ),
    "_calculate_rewards": Method("inputs prompts completions completion_ids_list", uses="reward_funcs"),
    "_save_checkpoint": Method("model trial", uses="_get_output_dir"),
    "compute_loss": Method("model inputs", uses="_compute_loss"),
    "_compute_loss": Method(
        "model inputs", uses="_get_per_token_logps_and_entropies compute_aux_loss tool_mask num_items_in_batch"
    ),
    "_get_per_token_logps_and_entropies": Method(
        "model input_ids attention_mask logits_to_keep batch_size",
        uses="fused_lm_head support_ids log_probs entropy output_router_logits aux_loss",
    ),
}
ATTRIBUTES = (
    *("_tokenizer", "_metrics", "_sync_tool_dicts", "_async_tool_dicts", "_env_tools", "_batch_environments"),
    *("async_loop", "environments", "vllm_generation", "aux_loss_enabled"),
)
VLLM_ATTRIBUTES = (
    *("_llm_weights_sleeping", "sync_weights", "llm", "vllm_client", "generation_kwargs", "max_completion_length"),
    *("return_sampling_mask", "structured_outputs_regex"),
)
TESTED_TRANSFORMERS = "5.27.1"
TRAINER_METHODS = {
    "_prepare_inputs": None,
    "_maybe_log_save_evaluate": None,
    "_save_checkpoint": "model trial",
    "_get_output_dir": "trial",
    "_load_best_model": "",
}
"""The private methods of transformers' `Trainer` that we override or call, and the arguments that we give, if we do."""


def check_trl() -> None:
    """Refuse a TRL, or a transformers below it, that breaks the contract, before any weights load."""
    _check_transformers()
    for name in trl_helpers.HELPERS:
        trl_helpers.load(name)
    trl_helpers.check_get_reward()
    changes = [f"`{name}` {change}" for name, method in METHODS.items() if (change := _change_in(name, method))]
    for cls, attributes in ((GRPOTrainer, ATTRIBUTES), (trl_helpers.load("VLLMGeneration"), VLLM_ATTRIBUTES)):
        known = set(vars(cls)) | _names_used_by(cls)
        changes += [f"`{cls.__name__}.{name}` is gone" for name in attributes if name not in known]
    if changes:
        raise unsupported(" and ".join(changes))


def _check_transformers() -> None:
    used, changes = _names_used_by(Trainer), []
    for name, arguments in TRAINER_METHODS.items():
        if name not in vars(Trainer):
            changes.append(f"`Trainer.{name}` is gone")
        elif name not in used:
            changes.append(f"`Trainer.{name}` is never called")
        elif arguments is not None and not _accepts(getattr(Trainer, name), arguments.split()):
            changes.append(f"`Trainer.{name}` takes other arguments")
    if changes:
        raise SetupError(
            f"agentenv_trl does not support this transformers ({transformers.__version__}), in which "
            f"{' and '.join(changes)}. Run `pip install transformers=={TESTED_TRANSFORMERS}`."
        )


def _accepts(method: Any, arguments: list[str]) -> bool:
    try:
        inspect.signature(method).bind("self", *arguments)
    except TypeError:
        return False
    return True


def _names_used_by(cls: type) -> set[str]:
    methods = [inspect.unwrap(member) for member in vars(cls).values() if inspect.isfunction(member)]
    return {name for method in methods for name in _names_in(method.__code__)}


def _change_in(name: str, expected: Method) -> str | None:
    if name not in vars(GRPOTrainer):
        return "is gone"
    if not is_trls_own(method := inspect.unwrap(getattr(GRPOTrainer, name))):
        return None
    if not takes(method, f"self {expected.takes}"):
        return "takes other arguments"
    if unused := set(expected.uses.split()) - _names_in(method.__code__):
        return f"does not use `{min(unused)}`"
    return "returns other values" if expected.returns and _returned(method) != expected.returns.split() else None


def _names_in(code: CodeType) -> set[str]:
    """The attributes, keywords and strings that a function mentions."""
    constants = [each for value in code.co_consts for each in (value if isinstance(value, tuple) else [value])]
    inner = [_names_in(each) for each in constants if isinstance(each, CodeType)]
    return {*code.co_names, *(each for each in constants if isinstance(each, str))}.union(*inner)


def _returned(method: Any) -> list[str]:
    """The parts of the tuple that a method's last statement returns."""
    match ast.parse(textwrap.dedent(inspect.getsource(method))).body:
        case [ast.FunctionDef(body=[*_, ast.Return(value=ast.Tuple(elts=parts))])]:
            return list(map(ast.unparse, parts))
    return []


def _expect(holds: object, method: str, what: str) -> None:
    if not holds:
        raise unsupported(f"`{method}` does not {what}")


def _has_shape(value: Any, *shape: int) -> bool:
    return bool(torch.is_tensor(value) and value.shape == shape)


# Batches

_PROMPT_COLUMNS = ("prompt_ids", "prompt_mask")
_COMPLETION_COLUMNS = ("completion_ids", "completion_mask", "tool_mask")
_OPTIONAL_COLUMNS = ("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps", "sampling_mask")
_IMAGE_COLUMNS = (
    *("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_sizes", "image_position_ids", "spatial_shapes"),
    *("token_type_ids", "mm_token_type_ids", "num_images", "num_tiles"),
)
_REQUIRED_COLUMNS = {*_PROMPT_COLUMNS, *_COMPLETION_COLUMNS, "advantages", "num_items_in_batch"}
OwnColumn = Literal["group", "segment_labels", "row_images"]


@dataclass(frozen=True, eq=False)
class _Columns:
    """The dict that TRL's loss reads. TRL shuffles and splits our own columns along with its own."""

    columns: dict[str, Any]

    def own(self, name: OwnColumn) -> Any:
        return self.columns.get(name)

    def with_own(self, name: OwnColumn, column: Any) -> Self:
        return self if column is None else type(self)(self.columns | {name: column})

    @property
    def advantages(self) -> Any:
        """One for each row, or one for each token."""
        return self.columns["advantages"]

    def with_advantages(self, advantages: Any) -> Self:
        return type(self)(self.columns | {"advantages": advantages})

    def scaled(self, factor: Any) -> Self:
        return self.with_advantages(self.advantages * factor)

    @property
    def width(self) -> int:
        """How many places a completion has."""
        return int(self.columns["completion_ids"].size(-1))

    @property
    def loss_mask(self) -> Any:
        return self.columns["completion_mask"] * self.columns["tool_mask"]

    @property
    def loss_tokens(self) -> int:
        return int(self.loss_mask.sum())


class BatchRow(_Columns):
    """One rollout, which can go to another batch or rank. It is on the CPU, and its completion has no padding."""

    @property
    def prompt_length(self) -> int:
        return int(self.columns["prompt_mask"].sum())


class Batch(_Columns):
    """Padded rows. Prompts are padded on the left, and completions on the right."""

    def __len__(self) -> int:
        return len(self.advantages) if self.columns else 0

    @property
    def can_split(self) -> bool:
        """Rows with images cannot be taken apart, so the trainer numbers the groups of the other batches only."""
        return self.own("group") is not None

    def rows(self) -> list[BatchRow]:
        columns = {name: each.cpu() for name, each in self.columns.items() if torch.is_tensor(each) and each.dim()}
        per_token = {name for name, column in columns.items() if column.dim() > 1 and not name.startswith("prompt_")}
        lengths = columns["completion_mask"].sum(dim=1).clamp(min=1).tolist()
        return [
            BatchRow({name: (col[at, :end] if name in per_token else col[at]).clone() for name, col in columns.items()})
            for at, end in enumerate(lengths)
        ]

    def trim_advantages(self) -> None:
        """TRL cuts a micro-batch down to its longest completion, but leaves an advantage for each token as it was."""
        if self.advantages.dim() > 1:
            self.columns["advantages"] = self.advantages[:, : self.width]

    @property
    def total_loss_tokens(self) -> Any:
        """Of all ranks' rollouts that were played together. Some loss types divide by it."""
        return self.columns["num_items_in_batch"]

    def with_total_loss_tokens(self, total: Any) -> Self:
        return type(self)(self.columns | {"num_items_in_batch": total})


@dataclass(frozen=True)
class Collator:
    """Pads as TRL does."""

    pad_id: int
    pad_to_multiple_of: int | None
    device: torch.device

    def __call__(self, rows: Sequence[BatchRow]) -> Batch:
        names = dict.fromkeys(name for row in rows for name in row.columns)
        return Batch({name: self._column(name, [row.columns for row in rows]).to(self.device) for name in names})

    def per_token(self, rows: Sequence[Sequence[int]]) -> Any:
        """A column with a number for each token of each completion."""
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return pad(tensors, pad_to_multiple_of=self.pad_to_multiple_of).to(self.device)

    def _column(self, name: str, rows: Sequence[dict[str, Any]]) -> Any:
        # A batch in which every rollout has one segment has no labels for segments, which stands for zeros.
        values = [row[name] if name in row else torch.zeros_like(row["completion_ids"]) for row in rows]
        if not values[0].dim():
            return torch.stack(values)
        padding = self.pad_id if name.endswith("_ids") else -1 if name == "sampling_mask" else 0
        return pad(values, padding, "left" if name.startswith("prompt_") else "right", self.pad_to_multiple_of)


@dataclass(frozen=True)
class Handover:
    """This rank's finished rollouts, which TRL is given in place of generating its own."""

    prompt_ids: list[list[int]]
    completions: Sequence[Tokens]
    messages: list[Messages]
    """The completions, as reward functions and logs get them."""
    has_logprobs: bool
    has_candidates: bool
    calls: int
    failed_calls: int
    end_of_turn: int


def _check_batch(batch: Any, given: Handover, unscored: Any, masks_truncated: bool) -> None:
    """Check TRL's batch against the rollouts that it was given. `unscored` marks the rows with no reward at all."""
    expect, rows = partial(_expect, method="_generate_and_score_completions"), len(given.completions)
    expect(isinstance(batch, dict) and batch.keys() >= _REQUIRED_COLUMNS, what="return the columns that we read")
    unknown = batch.keys() - {*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS, *_IMAGE_COLUMNS}
    expect(not unknown, what=f"return only columns that we can split ({', '.join(sorted(unknown))})")
    ours = Batch(batch)
    is_padded = all(_has_shape(batch[name], rows, ours.width) for name in _COMPLETION_COLUMNS)
    expect(is_padded and _has_shape(ours.advantages, rows), what="return one row and one advantage for each rollout")
    ends = list(zip(batch["prompt_ids"][:, -1].tolist(), batch["completion_ids"][:, 0].tolist(), strict=True))
    pairs = zip(given.prompt_ids, given.completions, strict=True)
    expect(ends == [(ids[-1], row.ids[0]) for ids, row in pairs], what="pad prompts left and completions right")
    counts = zip(ours.loss_mask.sum(dim=1).tolist(), given.completions, strict=True)
    is_kept = all(count == sum(row.loss_mask) or (masks_truncated and not count) for count, row in counts)
    expect(is_kept, what="put the loss on the sampled tokens alone")
    expect(not ours.advantages[unscored].any(), what="give an unscored rollout the advantage 0")


# Scoring tokens


@dataclass(frozen=True)
class TRLScorer:
    """TRL's own way to score the last `width` tokens of each row, with the options of the call that we are in."""

    method: Callable[..., TokenScores]
    options: Mapping[str, Any] = field(default_factory=dict)

    def __call__(
        self, model: Any, input_ids: Any, attention_mask: Any, width: int, rows: Any = None, candidates: Any = None
    ) -> TokenScores:
        """`rows` is how many go through the model at once."""
        options = {**self.options} if candidates is None else {**self.options, "sampling_mask": candidates}
        scores = self.method(model, input_ids, attention_mask, width, rows, **options)
        if is_trls_own(self.method):
            is_right = isinstance(scores, tuple) and len(scores) == 3 and _has_shape(scores[0], len(input_ids), width)
            _expect(is_right, "_get_per_token_logps_and_entropies", "return a log-probability for each token")
        return scores

    @property
    def candidates(self) -> Any:
        """For each token, the ids that vLLM drew it from, with -1 as padding. It is `None` if any id could come."""
        return self.options.get("sampling_mask")

    @property
    def balances_experts(self) -> bool:
        """Whether TRL asks for the auxiliary loss of a mixture of experts."""
        return bool(self.options.get("compute_aux_loss"))

    @property
    def image_inputs(self) -> dict[str, Any]:
        """The tensors that the model is given for its images."""
        return {name: each for name in _IMAGE_COLUMNS if torch.is_tensor(each := self.options.get(name))}

    def with_images(self, inputs: Mapping[str, Any], images: int, rows: int) -> Self:
        """For one forward pass. The processor's `inputs` for its rows take the place of the images that TRL found."""
        options = {name: value for name, value in self.options.items() if name not in _IMAGE_COLUMNS}
        if inputs:  # TRL slices the tensors by these counts, and all rows are in one slice.
            rest = [0] * (rows - 1)
            options |= {name: inputs[name] for name in _IMAGE_COLUMNS if name in inputs}
            options |= {"num_images": [images, *rest], "num_tiles": [len(inputs["pixel_values"]), *rest]}
        return replace(self, options=options)


def score_targets(
    model: Any, inputs: Mapping[str, Any], targets: Any, candidates: Any, balances_experts: bool
) -> TokenScores:
    """Score a target for each hidden state, with the output layer that TRL adds."""
    support = {} if candidates is None else {"support_ids": candidates}
    routers = {"output_router_logits": True} if balances_experts else {}
    output = model(**inputs, shift_labels=targets, fused_lm_head=True, **support, **routers)
    _expect(_has_shape(output.log_probs, *targets.shape), "add_fused_lm_head", "give a log-probability for each target")
    return output.log_probs, output.entropy, output.aux_loss if balances_experts else None


# Distillation

_VOCABULARY_CHUNK = 32_768


class OutputLayer(NamedTuple):
    """What TRL's kernels need to make a model's logits from its hidden states, a few at a time."""

    weight: Any
    bias: Any
    scale: float
    softcap: float | None
    vocab_size: int

    @classmethod
    def of(cls, model: Any) -> "OutputLayer":
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        if hasattr(layer, "base_layer"):
            raise SetupError("Distillation cannot use a model with an adapter on `lm_head`. Merge that adapter first.")
        # Each family has its own name for the factor. These are the ones that TRL's own output layer reads.
        factors = [getattr(config, name, None) for name in ("logit_scale", "output_multiplier", "lm_head_multiplier")]
        if divisor := getattr(config, "logits_scaling", None):
            factors.append(divisor if config.model_type == "hyperclovax" else 1 / divisor)
        scale = next((factor for factor in factors if factor is not None), 1.0)
        # FSDP may hold the layer in shards.
        weight, bias = (
            each.full_tensor() if hasattr(each, "full_tensor") else each for each in (layer.weight, layer.bias)
        )
        return cls(weight, bias, scale, getattr(config, "final_logit_softcapping", None), layer.out_features)

    def cut_to(self, vocab_size: int) -> "OutputLayer":
        if vocab_size >= self.vocab_size:
            return self
        if not self.weight.numel():
            raise SetupError("Under ZeRO-3, the teacher's output layer must have the same size as the student's.")
        return self._replace(
            weight=self.weight[:vocab_size], bias=None if self.bias is None else self.bias[:vocab_size]
        )

    def logprobs(self, states: Any, ids: Any) -> Any:
        """Of several ids for each hidden state, with -1 as padding, at a temperature of 1."""
        layer = (states.to(self.weight.device), self.weight, self.bias, ids[:, 0].clamp(min=0), 1.0, _VOCABULARY_CHUNK)
        with trl_helpers.load("maybe_gather_lm_head_ctx")(self.weight, self.bias):
            return trl_helpers.load("ChunkedLogProbFunction").apply(*layer, self.softcap, self.scale, (), None, ids)[5]


def reverse_kl(
    states: Any, student: OutputLayer, teachers_states: Any, teacher: OutputLayer, mask: Any, temperature: float
) -> Any:
    """The sum over the hidden states that `mask` marks, as `DistillationTrainer` computes it with `beta=1`."""
    # Models of one family pad their output layers to different sizes, with rows that stand for no token.
    student, teacher = student.cut_to(teacher.vocab_size), teacher.cut_to(student.vocab_size)
    tensors = (states, teachers_states, student.weight, teacher.weight, mask, student.bias, teacher.bias)
    *inputs, bias, teachers_bias = (each if each is None else each.to(student.weight.device) for each in tensors)
    settings = (student.scale, teacher.scale, student.softcap, teacher.softcap, temperature)
    total, *_ = trl_helpers.load("_chunked_divergence_loss")(*inputs, 1.0, 1, bias, teachers_bias, *settings)
    return total


def prepare_frozen(trainer: Any, model: Any) -> Any:
    """Put a model that takes no steps on the trainer's devices, as TRL does its reference model."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        prepare = "prepare_deepspeed" if trainer.is_deepspeed_enabled else "prepare_fsdp"
        return trl_helpers.load(prepare)(model, trainer.accelerator)
    return model if getattr(model, "hf_device_map", None) else model.to(trainer.accelerator.device)


# vLLM


class VLLMEngine:
    """The vLLM that a trainer with `use_vllm=True` has started or connected to."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._generation = trainer, trainer.vllm_generation
        client, self.llm = vllm_handles(self._generation)
        self.url: str | None = getattr(client, "base_url", None)
        """Only the main process knows its server."""
        self.gives_candidates: bool = self._generation.return_sampling_mask
        self.extra_options: dict[str, Any] = self._generation.generation_kwargs
        """A change to these holds for TRL's own generation too."""

    def sampling_options(self) -> dict[str, Any]:
        """The fields of vLLM's `SamplingParams`, as TRL would set them."""
        generation = self._generation
        options = {name: getattr(generation, name) for name in ("temperature", "top_k", "top_p", "repetition_penalty")}
        options |= {"min_p": generation.min_p or 0.0} | self.extra_options
        if generation.structured_outputs_regex is not None:
            options["structured_outputs"] = {"regex": generation.structured_outputs_regex}
        return options

    def limited_to(self, max_tokens: int) -> AbstractContextManager[None]:
        """While this is open, TRL's own generation samples no more tokens than that."""
        return replaced(self._generation, max_completion_length=max_tokens)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """While this is open, vLLM has the current weights and its cache. Every rank must enter it."""
        trainer = self._trainer
        sleeps = trainer.vllm_mode == "colocate" and trainer.args.vllm_enable_sleep_mode
        if sleeps or trainer._last_loaded_step != trainer.state.global_step:
            self._generation.sync_weights()
            trainer._last_loaded_step = trainer.state.global_step
            trainer.accelerator.wait_for_everyone()  # The main process alone sends a server its weights.
        if sleeps:
            self.llm.wake_up(tags=["kv_cache"])
        try:
            yield
        finally:
            if sleeps:
                self.llm.sleep(level=2)
                self._generation._llm_weights_sleeping = True


class VLLMServer:
    """One rank's connection to a vLLM server, through TRL's client."""

    def __init__(self, client: Any) -> None:
        self._client = client

    @classmethod
    def connect(cls, url: str, connections: int) -> Self:
        """Raises `OSError` if the server is out of reach."""
        client = trl_helpers.load("VLLMClient")(url)
        client.session.get_adapter(url).init_poolmanager(1, connections)  # The pool drops those beyond its size.
        return cls(client)

    @cached_property
    def context_length(self) -> int:
        return int(self._client.get_server_info()["model_config"]["max_model_len"])

    def generate(self, prompt: list[int], options: dict[str, Any], gives_candidates: bool) -> Tokens:
        match self._client.generate([prompt], generation_kwargs=options, return_sampling_mask=gives_candidates):
            case {"completion_ids": [ids], "logprobs": [logprobs]} as output if len(ids) == len(logprobs):
                candidates = output["sampling_mask"][0] if gives_candidates else None
                return Tokens.sampled(ids, [top[0] for top in logprobs], candidates)
        raise unsupported("`VLLMClient.generate` does not return a log-probability for each token")


# The trainer


class GeneratedTurn(NamedTuple):
    """What one call of TRL's own generation gave."""

    tokens: list[Tokens]
    has_logprobs: bool
    has_candidates: bool


class CheckpointAdapter(Trainer):  # type: ignore[misc]
    """Passes the writing of a checkpoint on to a hook, for any of TRL's trainers."""

    def _write_checkpoint(self, folder: Path, write: Callable[[], None]) -> None:
        raise NotImplementedError

    def _after_regular_save(self) -> None:
        """A step or an epoch has ended, and transformers has logged, evaluated and saved whatever was due."""
        raise NotImplementedError

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._after_regular_save()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        self._write_checkpoint(folder, partial(super()._save_checkpoint, model, trial))

    def save_checkpoint_now(self) -> None:
        """This is for the package's own modules, and no part of the API."""
        self._save_checkpoint(self.model_wrapped, trial=None)

    def load_best_if_asked(self) -> None:
        """As the end of training does. This is for the package's own modules, and no part of the API."""
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            self._load_best_model()


class GRPOAdapter(GRPOTrainer):  # type: ignore[misc]
    """Overrides TRL's private methods, and passes each on to a hook of `AgentGRPOTrainer`.

    Each override still calls the next class's method, so users can override TRL's methods in a subclass or a mixin.
    """

    _buffered_inputs: Any
    _handover: Handover | None = None

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._collate = Collator(self._tokenizer.pad_token_id, self.pad_to_multiple_of, self.accelerator.device)
        self._tool_loop = loop = getattr(self, "async_loop", None)
        """TRL runs async tools on this loop. It is `None` if there are none."""
        if loop:  # TRL would keep a thread for each trainer until exit.
            weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        prepare_to_train(self)
        self._buffered_inputs, self._step = None, 0  # A step that was given up has left its batch and its metrics.
        self._metrics_of(training=True).clear()
        return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, **while_evaluating(self)):
            return super().evaluation_loop(*args, **kwargs)

    # The hooks, in the order of a training step.

    def _make_batch(self, examples: list[Example]) -> Batch:
        """Returns this rank's rollouts with their advantages. `_trl_batch` has TRL make them."""
        raise NotImplementedError

    def _play_rollouts(self, prompts: list[Messages]) -> Any:
        """TRL has reset an environment for each prompt. Plays them, and returns what `_hand_over` returns."""
        raise NotImplementedError

    def _reward_rollouts(self, completion_ids: list[list[int]], trl_rewards: Callable[[list[list[int]]], Any]) -> Any:
        """Returns a row for each rollout of all ranks, and a column for each reward function. NaN is no reward."""
        raise NotImplementedError

    def _regroup_rollouts(self, micro_batches: list[Batch]) -> list[Batch]:
        """Returns as many micro-batches to learn from as TRL has just cut."""
        raise NotImplementedError

    def _micro_batch_loss(self, model: Any, batch: Batch, trl_loss: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def _score_tokens(
        self, model: Any, input_ids: Any, attention_mask: Any, width: int, rows: int | None, trl_scorer: TRLScorer
    ) -> TokenScores:
        """TRL asks for this while it makes a batch, and for each loss. The arguments are those of `trl_scorer`."""
        raise NotImplementedError

    # TRL's methods, in the same order.

    def _generate_and_score_completions(self, inputs: list[Example]) -> Any:
        return self._make_batch(inputs).columns

    def _generate(self, prompts: list[Messages]) -> Any:
        return self._play_rollouts(prompts)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        calculate = super()._calculate_rewards

        def trl_rewards(completion_ids: list[list[int]]) -> Any:
            rewards = calculate(inputs, prompts, completions, completion_ids)
            is_right = _has_shape(rewards, len(prompts) * self.accelerator.num_processes, len(self.reward_funcs))
            _expect(is_right or not is_trls_own(calculate), "_calculate_rewards", "return all ranks' rewards")
            return rewards

        return self._reward_rollouts(completion_ids_list, trl_rewards)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        earlier, prepare = self._buffered_inputs, super()._prepare_inputs
        inputs = prepare(generation_batch)
        if self._buffered_inputs is earlier:
            return inputs
        cut, count = self._buffered_inputs, self.args.steps_per_generation
        if is_trls_own(prepare):
            is_right = isinstance(cut, list) and len(cut) == count and inputs is cut[self._step % count]
            _expect(is_right, "_prepare_inputs", "take each micro-batch from `_buffered_inputs` in turn")
        given = list(map(Batch, cut))
        for batch in given:
            batch.trim_advantages()
        if (regrouped := self._regroup_rollouts(given)) is given:
            return inputs
        self._buffered_inputs = [batch.columns for batch in regrouped]
        return self._buffered_inputs[self._step % count]

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        return self._micro_batch_loss(model, Batch(inputs), partial(super()._compute_loss, model, inputs))

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Any,
        attention_mask: Any,
        logits_to_keep: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> TokenScores:
        return self._score_tokens(
            model, input_ids, attention_mask, logits_to_keep, batch_size, self._trl_scorer(**options)
        )

    # What the hooks may ask of TRL.

    def _trl_batch(self, examples: list[Example]) -> tuple[Batch, Any]:
        """TRL resets the environments, has us play and reward them, and pads. Returns its batch and the rewards."""
        calculate, make, kept = self._calculate_rewards, super()._generate_and_score_completions, []

        def keep_rewards(*args: Any, **kwargs: Any) -> Any:  # A subclass may change what our own method returns.
            kept.append(calculate(*args, **kwargs))
            return kept[-1]

        with replaced(self, _calculate_rewards=keep_rewards, _handover=None):
            batch, given = make(examples), self._handover
        if is_trls_own(make) and not self._is_overridden("_generate"):
            if given is None or not kept:
                raise unsupported("`_generate_and_score_completions` does not ask for our rollouts and their rewards")
            unscored = kept[-1].isnan().all(dim=1)[list(own_rows(self.args, len(examples)))]
            _check_batch(batch, given, unscored, self.mask_truncated_completions)
        return Batch(batch), kept[-1]

    def _hand_over(self, prompts: list[Messages], given: Handover) -> Any:
        """Runs TRL's `_generate`, which logs the batch. The methods that it calls give it our finished rollouts."""
        rows, generate, self._handover = given.completions, super()._generate, given
        ids, loss_masks = [row.ids for row in rows], [row.loss_mask for row in rows]
        logprobs = [row.logprobs for row in rows] if given.has_logprobs else None
        candidates = [row.candidates for row in rows] if given.has_candidates else None
        no_images = [list[Any]() for _ in rows]
        played = (loss_masks, given.messages, ids, logprobs, candidates, given.calls, given.failed_calls, no_images)
        with replaced(
            self,
            _tokenize_prompts=lambda prompts: (given.prompt_ids, None, {}),
            _generate_single_turn=lambda *_: ([[given.end_of_turn]] * len(rows), None, None),
            _tool_call_loop=lambda *_: played,
            tools=self.tools or [None],  # With no tools, TRL would not ask for the loop's result.
        ):
            result = generate(prompts)
        if is_trls_own(generate):
            expected = (given.prompt_ids, ids, loss_masks, given.messages, logprobs, candidates)
            _expect(isinstance(result, tuple) and result[:6] == expected, "_generate", "pass our rollouts on")
        return result

    def _trl_turn(
        self, prompts: list[list[int]], images: Any, image_inputs: dict[str, Any], group_size: int
    ) -> GeneratedTurn:
        """One turn for each prompt, from TRL's own generation or from a user's override of it."""
        result = self._generate_single_turn(prompts, images, image_inputs, group_size)
        if is_trls_own(self._generate_single_turn):
            is_right = isinstance(result, tuple) and len(result) == 3 and len(result[0]) == len(prompts)
            is_right = is_right and all(
                column is None or list(map(len, column)) == list(map(len, result[0])) for column in result[1:]
            )
            _expect(is_right, "_generate_single_turn", "return each prompt's tokens, with a figure for each")
        ids, logprobs, candidates = result
        tokens = [
            Tokens.sampled(row, logprobs and logprobs[at], candidates and candidates[at]) for at, row in enumerate(ids)
        ]
        return GeneratedTurn(tokens, logprobs is not None, candidates is not None)

    def _trl_scorer(self, **options: Any) -> TRLScorer:
        return TRLScorer(super()._get_per_token_logps_and_entropies, options)

    def _tools_of(self, index: int) -> tuple[Tools, dict[str, Callable[..., Any]]]:
        """What the model is shown in this row of the batch that is being played, and what it can call."""
        shown = self._env_tools[self._batch_environments[index]] if self.environments else self.tools
        return shown, self._sync_tool_dicts[index] | self._async_tool_dicts[index] if self.tools else {}

    def _metrics_of(self, training: bool) -> Metrics:
        metrics: Metrics = self._metrics["train" if training else "eval"]
        return metrics

    @property
    def _micro_step(self) -> int:
        """How many micro-batches the run has learned from."""
        return int(self._step)

    @property
    def _has_trls_advantages(self) -> bool:
        return is_trls_own(super()._generate_and_score_completions)

    def _override_of(self, part: Literal["generation", "micro-batches", "loss"]) -> str | None:
        """If the user has changed this part of TRL's trainer, a clause that says so."""
        if part == "loss":
            names = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")
            return "the loss was overridden" if any(map(self._is_overridden, names)) else None
        name = "_generate_single_turn" if part == "generation" else "_prepare_inputs"
        return f"`{name}` was overridden" if self._is_overridden(name) else None

    def _is_overridden(self, name: str) -> bool:
        """Whether a subclass, another base class or a patch has a method of this name."""
        own, outermost = vars(GRPOAdapter).get(name), getattr(self, name)
        is_outermost = is_trls_own(outermost) if own is None else getattr(outermost, "__func__", None) is own
        return not (is_outermost and is_trls_own(getattr(super(), name)))
