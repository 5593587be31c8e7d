"""Chooses a sampler for the trainer's set-up, and sets TRL's own generation up to stop where ours does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from accelerate.utils import gather_object

from agentenv_trl.chat.models import evaluation_mode
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.chat.turns import STOP
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.sampling.base import Sampler, SampleRequest
from agentenv_trl.sampling.drafting import Drafter
from agentenv_trl.sampling.lockstep import LockstepSampler, RequestStopper
from agentenv_trl.sampling.transformers import Distribution, TransformersSampler, why_no_cache
from agentenv_trl.sampling.vllm import ColocatedSampler, ServerSampler
from agentenv_trl.trl.adapter import GeneratedTurn, VLLMEngine, VLLMServer
from agentenv_trl.trl.distributed import generates_together, is_sharded, on_any_rank
from agentenv_trl.utils.attributes import replaced

_DISTRIBUTION = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_UNDERSTOOD = {*_DISTRIBUTION, "do_sample", "suppress_tokens", "stop", "stop_strings"}
# These settings of a model's own `generation_config` change nothing about which tokens are drawn.
_HARMLESS = {
    *("_from_model_config", "transformers_version", "bos_token_id", "eos_token_id", "pad_token_id", "max_length"),
    *("use_cache", "cache_implementation", "output_attentions", "output_hidden_states"),
}


def configure_stops(trainer: Any, renderer: Renderer) -> None:
    """Make `</tool_call>` the only stop string, and keep the model's own end tokens."""
    options = VLLMEngine(trainer).extra_options if trainer.use_vllm else trainer.generation_kwargs
    for name in ("stop", "stop_strings"):
        theirs = options.pop(name, None)
        if theirs and theirs not in (STOP, [STOP]):
            logger.warning(
                "Ignoring generation_kwargs[%r]=%r: a turn cut there would be malformed. "
                "Turns end at %s or the model's end-of-turn token, and <done> is found without stopping.",
                *(name, theirs, STOP),
            )
    renderer.add_end_ids(trainer.eos_token_ids)
    trainer.eos_token_ids = list(dict.fromkeys([*trainer.eos_token_ids, *sorted(renderer.turns.end_ids)]))
    if not trainer.use_vllm:
        trainer.generation_config.stop_strings = None
        return
    # A user's list would otherwise replace TRL's.
    options["stop_token_ids"] = list(dict.fromkeys([*trainer.eos_token_ids, *(options.get("stop_token_ids") or ())]))
    if renderer.turns.stops:
        # vLLM looks for a stop string in decoded text, from which it would drop a tag that is a special token.
        options.update(stop=[STOP], skip_special_tokens=False)


def _uses_server(trainer: Any) -> bool:
    return bool(trainer.use_vllm and trainer.vllm_mode == "server")


def _unwrapped(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model_wrapped, keep_torch_compile=False)


def _model_defaults(trainer: Any) -> dict[str, Any]:
    """What `generate` would take from the model's own `generation_config`, since the trainer's leaves it unset."""
    own = _unwrapped(trainer).generation_config.to_diff_dict()
    return {name: value for name, value in own.items() if getattr(trainer.generation_config, name, None) is None}


class SamplerFactory:
    """Makes the samplers that need no lockstep. Every rank must call each method, since some are collective."""

    def __init__(self) -> None:
        self._server: VLLMServer | None = None
        self._drafter = Drafter()

    def why_not(self, trainer: Any) -> str | None:
        """Why none of them covers this trainer's set-up, if none does."""
        args = trainer.args
        if _uses_server(trainer):
            return self._connect(trainer)
        if trainer.use_vllm:
            return "vLLM is split across GPUs" if args.vllm_tensor_parallel_size > 1 else None
        if is_sharded(trainer):
            return "the weights are sharded across processes"
        if args.use_transformers_continuous_batching or args.cache_implementation:
            return "`use_transformers_continuous_batching` or `cache_implementation` is set"
        if unknown := (args.generation_kwargs or {}).keys() - _UNDERSTOOD:
            return f"generation_kwargs has {min(unknown)!r}"
        if unknown := _model_defaults(trainer).keys() - _UNDERSTOOD - _HARMLESS:
            return f"the model's generation_config has {min(unknown)!r}"
        with evaluation_mode(model := _unwrapped(trainer)), trainer.accelerator.autocast():
            return why_no_cache(model)

    def _connect(self, trainer: Any) -> str | None:
        """TRL connects the main process alone, and here every rank needs a connection of its own."""
        url = gather_object([VLLMEngine(trainer).url])[0]
        # Each rollout has one request in flight.
        rollouts = max(trainer.args.generation_batch_size, trainer.args.per_device_eval_batch_size)
        try:
            self._server = VLLMServer.connect(url, connections=rollouts)
        except OSError:
            self._server = None
        return f"some processes cannot reach the vLLM server at {url}" if on_any_rank(self._server is None) else None

    def context_length(self, trainer: Any) -> int | None:
        if trainer.use_vllm and not _uses_server(trainer):
            return int(VLLMEngine(trainer).llm.llm_engine.model_config.max_model_len)
        if self._server is not None:
            return self._server.context_length
        return getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None)

    @contextmanager
    def open(self, trainer: Any) -> Iterator[Sampler]:
        """A sampler for one batch. The weights are synced before any rollout starts, since that is collective."""
        if trainer.use_vllm:
            engine = VLLMEngine(trainer)
            with engine.awake():
                if self._server is not None:
                    yield ServerSampler(self._server.generate, engine.sampling_options(), engine.gives_candidates)
                else:
                    yield ColocatedSampler(engine.llm, engine.sampling_options(), engine.gives_candidates)
            return
        config = trainer.generation_config.to_dict() | _model_defaults(trainer)
        settings = {name: config[name] for name in (*_DISTRIBUTION, "suppress_tokens") if config[name] is not None}
        settings |= {} if config["do_sample"] else {"temperature": 0}
        with evaluation_mode(model := _unwrapped(trainer)), trainer.accelerator.autocast():
            yield TransformersSampler(model, Distribution(**settings), trainer.vision, self._drafter)


class TRLSampler(LockstepSampler):
    """Generates through `GRPOTrainer`'s own method for one turn, or through a user's override of it."""

    def __init__(
        self, trainer: Any, generate_turn: Callable[..., GeneratedTurn], rollouts: int, group_size: int
    ) -> None:
        super().__init__(self._generate_turns, on_any_rank if generates_together(trainer) else None)
        self._trainer, self._generate_turn = trainer, generate_turn
        self._rollouts, self._group_size = rollouts, group_size
        self.gives_logprobs = trainer.use_vllm
        self.gives_candidates = trainer.use_vllm and VLLMEngine(trainer).gives_candidates

    def _generate_turns(self, requests: list[SampleRequest]) -> list[Tokens]:
        trainer, prompts = self._trainer, [request.prompt for request in requests]
        group_size, self._group_size = self._usable_group_size(prompts), 1
        if not (prompts or trainer.use_vllm):  # This rank only keeps step with the others, which needs a row.
            with self._limits([SampleRequest(0, [0], 1, lambda ids: True, 0, [])]):
                self._generate_turn([[0]], None, {}, 1)
            return []
        with self._limits(requests):
            turn = self._generate_turn(prompts, *self._pixels(requests), group_size)
        self.gives_logprobs, self.gives_candidates = turn.has_logprobs, turn.has_candidates
        return turn.tokens

    def _usable_group_size(self, prompts: list[list[int]]) -> int:
        """A vLLM server samples a whole group from its first prompt, which works only while every group is whole."""
        size, is_whole = self._group_size, len(prompts) == self._rollouts
        if size == 1 or not _uses_server(self._trainer):
            return size if is_whole else 1
        if on_any_rank(not is_whole):
            return 1
        everyone = gather_object(prompts)
        for at, prompt in enumerate(everyone):
            if prompt != (first := everyone[at - at % size]):
                one, other = (self._trainer.processing_class.decode(ids)[-300:] for ids in (first, prompt))
                raise SetupError(
                    "Rollouts of one task got different prompts, but in lockstep a vLLM server samples a group from "
                    "its first alone. Make the world's opening view depend only on the task (use `self.rng`; a server "
                    f"must honour `seed`), or use vllm_mode='colocate'.\nOne ends: {one!r}\nAnother ends: {other!r}"
                )
        return size

    def _pixels(self, requests: Sequence[SampleRequest]) -> tuple[Any, dict[str, Any]]:
        """Each row's images, and the model's inputs for them."""
        if not any(request.images for request in requests):
            return None, {}
        prompts, images = [request.prompt for request in requests], [request.images for request in requests]
        inputs = {} if self._trainer.use_vllm else self._trainer.vision.inputs(prompts, images)
        return [row or None for row in images], inputs

    def _limits(self, requests: Sequence[SampleRequest]) -> AbstractContextManager[None]:
        """For one call, sample no further than the turns have room for, nor past a call."""
        if self._trainer.use_vllm:
            most = max((request.max_tokens for request in requests), default=1)
            most = most if self._any_rank is None else max(gather_object([most]))
            return VLLMEngine(self._trainer).limited_to(most)
        # TRL passes `generate` only a config, and stop strings in a config need a tokenizer as well.
        model, criteria = _unwrapped(self._trainer), RequestStopper(requests).criteria
        return replaced(model, generate=partial(model.generate, stopping_criteria=criteria))
