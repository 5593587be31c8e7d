"""`AgentGRPOTrainer` plays its rollouts with this package's engine, and leaves the learning to TRL.

This is the only module that uses TRL's private names. It copies none of TRL's methods, and patches no class.
"""

import inspect
import math
import time
import weakref
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Literal

import torch
import trl
from accelerate.utils import gather_object
from transformers import AutoTokenizer, ProcessorMixin
from trl import GRPOTrainer
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer.utils import pad

from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.templates import acceptable_to_trl, has_tool_template, trl_refuses
from agentenv_trl.core.content import Messages
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.signatures import is_reserved
from agentenv_trl.env.factory import guard_rewards, leave, resetting_batch, suite_of
from agentenv_trl.env.rewards import calls_get_reward
from agentenv_trl.rollout.model_policy import ModelPolicy
from agentenv_trl.rollout.results import Result
from agentenv_trl.rollout.suite import declared_images
from agentenv_trl.sampling.base import Sampler
from agentenv_trl.trl import segments
from agentenv_trl.trl.advice import Advisor, Facts
from agentenv_trl.trl.fast_learning import ALL_OFF, choose_scorer, why_every_rollout_counts
from agentenv_trl.trl.images import TRLS_INPUTS, RowImages, seeing
from agentenv_trl.trl.metrics import RunLog, Timing
from agentenv_trl.trl.ranking import defer_judging, judge_groups, rank_rewards
from agentenv_trl.trl.regrouping import regroup
from agentenv_trl.trl.rollouts import Rollout, group_size, play_batch
from agentenv_trl.trl.rows import GROUP, Collator
from agentenv_trl.trl.samplers import OwnSamplers, TRLSampler, configure_stops, on_any_rank, replaced
from agentenv_trl.trl.scoring import LossTokenScorer
from agentenv_trl.trl.task_sampling import Round, TaskSampler, check_settings
from agentenv_trl.trl.turn_advantages import Turns, by_turn

# Each private method that is extended, called or stood in for, with the leading arguments that we rely on.
PRIVATE_METHODS = {
    "_prepare_inputs": "generation_batch",
    "_generate_and_score_completions": "inputs",
    "_generate": "prompts",
    "_tokenize_prompts": "prompts",
    "_generate_single_turn": "prompt_ids images multimodal_fields num_generations",
    "_tool_call_loop": "prompts prompt_ids completion_ids completions logprobs sampling_mask images multimodal_fields",
    "_calculate_rewards": "inputs prompts completions completion_ids_list",
    "_compute_loss": "model inputs",
    "_get_per_token_logps_and_entropies": "model input_ids attention_mask logits_to_keep batch_size",
}
PRIVATE_ATTRIBUTES = (
    *("_tokenizer", "_metrics", "_last_loaded_step", "_buffered_inputs", "_step"),
    *("_sync_tool_dicts", "_async_tool_dicts", "_env_tools", "_batch_environments"),
)
_LOSS = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")
_SEGMENT_LABELS = "segment_labels"
_IMAGES = "row_images"
_NO_BUDGET = 2**31


class _ImagesForVllmError(Exception):
    """The batch met an image, which only TRL's own generation can send to vLLM."""


def check_trl() -> None:
    """Refuse a TRL whose private names have moved: training on would give wrong transcripts, not an error."""
    methods = {name: inspect.unwrap(member) for name, member in vars(GRPOTrainer).items() if inspect.isfunction(member)}
    used = {name for method in methods.values() for name in method.__code__.co_names}
    moved = [name for name in PRIVATE_ATTRIBUTES if name not in used]
    if "_llm_weights_sleeping" not in inspect.getsource(VLLMGeneration):
        moved.append("_llm_weights_sleeping")
    for name, expected in PRIVATE_METHODS.items():
        parameters = inspect.signature(methods[name]).parameters if name in methods else {}
        # Someone's own wrapper may name the arguments as it likes. TRL's method must not.
        theirs = name in methods and not methods[name].__module__.startswith("trl.")
        if not (theirs or " ".join(list(parameters)[1:]).startswith(expected)):
            moved.append(name)
    if moved:
        raise SetupError(
            f"AgentGRPOTrainer does not support TRL {trl.__version__}, in which GRPOTrainer has changed: "
            f'{", ".join(moved)}. Run `pip install "trl>=1.20,<1.21"`, or use TRL\'s own GRPOTrainer with env.factory.'
        )


class AgentGRPOTrainer(GRPOTrainer):  # type: ignore[misc]
    """`GRPOTrainer`, with the same arguments, in which no rollout waits for another.

    Args:
        stop_at_tool_call: Stop each turn at its first call. Turn this off to allow several calls in a turn.
        sampler: `"trl"` generates through `GRPOTrainer._generate_single_turn`, in lockstep. `"auto"` does so only
            for a set-up that no faster sampler covers, and logs why.
        fast_learning: Skip the work that cannot change the gradient: groups with equal rewards, repeats of a shared
            prefix, and the output layer for tokens with no loss. A part that would change it turns itself off.
        adaptive_sampling: Draw a task less often while its groups have equal rewards.
        refill: Replace a group with equal rewards by another task's. This is the most extra rollouts for a batch, as
            a multiple of its size.
        world_weight: The weight of the world's own reward, beside the `reward_weights` of `reward_funcs`.
        turn_advantages: Give each turn's tokens the advantage of the reward from that turn on.
    """

    _buffered_inputs: Any
    reward_funcs: list[Any]
    off_the_record = False
    """Set it to try out a model that is not the one in training: no traces are written, and no advice is given."""

    def __init__(
        self,
        *args: Any,
        stop_at_tool_call: bool = True,
        sampler: Literal["auto", "trl"] = "auto",
        fast_learning: bool = True,
        adaptive_sampling: bool = False,
        refill: float = 0,
        world_weight: float = 1.0,
        turn_advantages: bool = False,
        **kwargs: Any,
    ) -> None:
        check_trl()
        given = inspect.signature(GRPOTrainer).bind(*args, **kwargs).arguments
        if given.get("rollout_func") is not None or not (given.get("environment_factory") or given.get("tools")):
            raise SetupError("AgentGRPOTrainer needs `environment_factory=env.factory`, and takes no `rollout_func`.")
        if sampler not in ("auto", "trl"):
            raise SetupError(f'`sampler` is "auto" or "trl", not {sampler!r}.')
        check_settings(given.get("args"), given.get("train_dataset"), adaptive_sampling, refill)
        _check_rewards(given.get("args"), world_weight, turn_advantages)
        for worlds in set(filter(None, map(suite_of, _factories(given)))):
            worlds.prepare(afresh=True)
        processor = given.get("processing_class") if isinstance(given.get("processing_class"), ProcessorMixin) else None
        given["processing_class"] = _checked_processing_class(given)
        with acceptable_to_trl(given["processing_class"] if _needs_tools(given) else None):
            super().__init__(**given)
        self.sampler, self.fast_learning = sampler, fast_learning
        self.adaptive_sampling, self.refill = adaptive_sampling, refill
        self.world_weight, self.turn_advantages = world_weight, turn_advantages
        self.reward_weights[torch.tensor(list(map(calls_get_reward, self.reward_funcs)))] = world_weight
        self._renderer = Renderer(
            self.processing_class,
            self.chat_template_kwargs,
            stop_at_tool_call=stop_at_tool_call,
            parses_calls=bool(self.tools),
            model_config=self.model.config,
            processor=processor,
        )
        self.vision = self._renderer.vision
        """This is for the package's own modules, and no part of the API."""
        self._images: list[RowImages] | None = None
        self._vllm_met_images = False
        self._samplers = OwnSamplers()
        self._segment_labels: Any = None
        self._loss_mask: Any = None
        """It is set while the fast learning step scores a batch."""
        self._collate = Collator(self._tokenizer.pad_token_id, self.pad_to_multiple_of, self.accelerator.device)
        configure_stops(self, self._renderer)
        self._log = RunLog(self._metrics["train"])
        self._advisor = Advisor(speaks=self.accelerator.is_main_process)
        self.add_callback(self._log)
        self.add_callback(self._advisor)
        if loop := getattr(self, "async_loop", None):  # TRL would keep a thread for each trainer until exit.
            weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False
        for factory in (self.environment_factories or {}).values():
            self.reward_funcs = guard_rewards(factory, self.reward_funcs)
            if (suite := suite_of(factory)) and declared_images(suite):
                self.vision.require()

    def save_model(self, output_dir: str | None = None, **kwargs: Any) -> None:
        """Where TRL has only the tokenizer, it would not save the processor, without which the model cannot see."""
        if self.args.should_save and self.vision.is_in_use:
            self.vision.processor.save_pretrained(output_dir or self.args.output_dir)
        super().save_model(output_dir, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # After `evaluate()`, accelerate takes the model for prepared and never wraps it, so ranks would train apart.
        unwrapped = self.model_wrapped is self.model and not (self.is_deepspeed_enabled or self.is_fsdp_enabled)
        several = self.accelerator.num_processes > 1
        if several and unwrapped and "_is_accelerate_prepared" in vars(self.model):
            del self.model._is_accelerate_prepared
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        return super().train(*args, **kwargs)

    @property
    def evaluated(self) -> list[Result]:
        """The rollouts of the last `evaluate()`, from all ranks."""
        return self._log.evaluated

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._log.evaluated = []
        return super().evaluate(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        prompts = self.args.generation_batch_size // self.num_generations
        if isinstance(self.train_dataset, Sized) and len(self.train_dataset) < prompts:
            raise SetupError(
                f"A step takes {prompts} tasks, and the dataset has {len(self.train_dataset)}, so TRL would train on "
                f"none. Add tasks, lower the batch size, or pass `env.dataset.repeat({prompts})`."
            )
        return super().get_train_dataloader()

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        if not (self.model.training and (self.adaptive_sampling or self.refill)):
            return self._play_round(inputs).batch
        tasks = TaskSampler(self, f"{self.args.seed}-{self._step}", self._play_round, self._collate)
        return tasks.fill(inputs, self._metrics["train"])

    def _play_round(self, inputs: list[dict[str, Any]]) -> Round:
        try:
            return self._try_round(inputs)
        except _ImagesForVllmError:
            self._vllm_met_images = True
            return self._try_round(inputs)

    def _try_round(self, inputs: list[dict[str, Any]]) -> Round:
        calculate, generate, rewards = self._calculate_rewards, super()._generate_and_score_completions, []

        def keep_rewards(*args: Any, **kwargs: Any) -> Any:  # A subclass may change what our own method returns.
            rewards.append(calculate(*args, **kwargs))
            return rewards[-1]

        self._lockstep = self._needs_lockstep()
        try:
            with resetting_batch(can_wait=not self._lockstep), replaced(self, _calculate_rewards=keep_rewards):
                batch = generate(inputs)
            if self._segment_labels is not None:
                batch[_SEGMENT_LABELS] = self._segment_labels
            if self._images is not None:
                batch[_IMAGES] = self._images
        finally:
            self._segment_labels = self._loss_mask = self._images = None
            for environment in self.environments or ():
                leave(environment)  # In a notebook, nothing else would end the episodes of an interrupted step.
        is_summed = self.multi_objective_aggregation == "sum_then_normalize"
        played = Round.of(batch, rewards[-1], self.reward_weights, is_summed, group_size(self))
        if self.model.training and not self.off_the_record:
            carries_loss = (batch["completion_mask"] * batch["tool_mask"]).any(dim=1).tolist()
            self._advisor.scored(played.rewards, gather_object(carries_loss), self.num_generations)
        if not self._has_images:
            rows = torch.arange(len(inputs)) + self.accelerator.process_index * len(inputs)
            batch[GROUP] = (rows // group_size(self)).to(self.accelerator.device)
            # TRL gives equal rewards an advantage of up to 1e-3, from rounding. Another base class may mean its own.
            if self._skips_rollouts() and _is_trls_own(generate):
                batch["advantages"] *= batch[GROUP].new_tensor([not each for each in played.is_equal])[batch[GROUP]]
        elif self.refill:
            self._advisor.say("Not refilling, because a batch holds images.")
        return (
            by_turn(played, self._turns, self._standings, self)
            if self.turn_advantages and self.model.training
            else played
        )

    def _needs_lockstep(self) -> bool:
        if self.sampler == "trl":
            return True
        if not _is_trls_own(self._generate_single_turn):
            reason: str | None = "`_generate_single_turn` was overridden"
        elif self._vllm_met_images:
            reason = "vLLM must be sent images"
        else:
            reason = self._why_no_sampler_fits
        if reason:
            self._advisor.say(f'Generating in lockstep, as with sampler="trl", because {reason}.')
        return on_any_rank(reason is not None)

    @cached_property
    def _why_no_sampler_fits(self) -> str | None:
        return self._samplers.why_not(self)

    def _generate(self, prompts: list[Messages]) -> Any:
        metrics, started = self._metrics["train" if self.model.training else "eval"], time.perf_counter()
        self._renderer.context_length = self._samplers.context_length(self)
        with self._log.not_learning():
            with resetting_batch(None), self._open_sampler(len(prompts)) as sampler:
                rollouts = self._rollouts(prompts, sampler)
                defer_judging(rollouts if self.model.training else ())  # A ranking's scores have no useful mean.
                play_batch(rollouts, sampler)
            if not sampler.takes_images and on_any_rank(any(each.policy.needs_other_sampler for each in rollouts)):
                raise _ImagesForVllmError
            played = time.perf_counter()
            judge_groups(rollouts, group_size(self))
            sampler.waited["score"] += time.perf_counter() - played
            timing = Timing(time.perf_counter() - started, sampler.waited)
            summaries = self._log.add_batch(self, rollouts, timing, metrics)
            self._standings = {row: each.standing for row, each in summaries.items()}
            self._unscored = [
                row for row, each in summaries.items() if each.health.fault and each.result.reward is None
            ]
            if not self.off_the_record:
                facts = gather_object([Facts.of(each.played) for each in rollouts])
                self._advisor.played(facts, self.max_completion_length, self._renderer.context_length)
            # Reward functions and logs get this very list, and should see the observations that the model saw.
            prompts[:] = [each.played.prompt for each in rollouts]
            with self._handing_over(rollouts, sampler):
                return super()._generate(prompts)

    @contextmanager
    def _open_sampler(self, rollouts: int) -> Iterator[Sampler]:
        """The weights are synced here, before any rollout starts, since that is a collective operation."""
        sleeps = self.use_vllm and self.vllm_mode == "colocate" and self.args.vllm_enable_sleep_mode
        if self._lockstep:
            yield TRLSampler(self, self._generate_single_turn, rollouts, group_size(self))
            return
        if self.use_vllm and (sleeps or self._last_loaded_step != self.state.global_step):  # type: ignore[has-type]
            self.vllm_generation.sync_weights()
            self._last_loaded_step = self.state.global_step
            self.accelerator.wait_for_everyone()  # The main process alone sends a server its weights.
        if sleeps:
            self.vllm_generation.llm.wake_up(tags=["kv_cache"])
        try:
            with self._samplers.open(self) as sampler:
                yield sampler
        finally:
            if sleeps:
                self.vllm_generation.llm.sleep(level=2)
                self.vllm_generation._llm_weights_sleeping = True

    def _rollouts(self, prompts: list[Messages], sampler: Sampler) -> list[Rollout]:
        rollouts, budget = [], self.max_completion_length
        limit = self.args.max_tool_calling_iterations if self.tools else 0
        # The seeds come from torch's generator, which differs between ranks and is saved in checkpoints.
        for index, seed in enumerate(torch.randint(2**62, (len(prompts),)).tolist()):
            environment = self.environments and self.environments[index]
            policy = ModelPolicy(self._renderer, sampler, budget or _NO_BUDGET, seed, limit)
            tools = self._env_tools[self._batch_environments[index]] if self.environments else self.tools
            row = self.accelerator.process_index * len(prompts) + index
            rollout = Rollout.of(environment, policy, prompts[index], tools, row)
            policy.max_segments = segments.most_allowed(rollout.episode)
            if self.tools:
                callables = self._sync_tool_dicts[index] | self._async_tool_dicts[index]
                rollout.add_tools(callables, sampler, getattr(self, "async_loop", None))
            rollouts.append(rollout)
        return rollouts

    def _handing_over(self, rollouts: Sequence[Rollout], sampler: Sampler) -> Any:
        """While this is open, the methods that TRL's `_generate` calls give it the finished rollouts, which it logs."""
        end_of_turn, trajectories = self._renderer.turns.end_of_turn, [each.played for each in rollouts]
        rows, labels = zip(*(segments.as_row(each.segments, end_of_turn) for each in trajectories), strict=True)
        if self.turn_advantages:
            self._turns = [Turns.of(each, row.loss_mask) for each, row in zip(rollouts, rows, strict=True)]
        images = [RowImages.of(each) for each in trajectories]
        self._images = images if any(row.all for row in images) else None
        self._has_images = on_any_rank(self._images is not None)
        if any(map(any, labels)):
            self._segment_labels = self._padded(labels)
        if self._scorer and self._has_images:
            self._advisor.say(ALL_OFF.format("a batch holds images"))
        elif self._scorer:
            self._loss_mask = self._padded([row.loss_mask for row in rows])
        played = (
            [row.loss_mask for row in rows],
            [each.completion or [{"role": "assistant", "content": ""}] for each in trajectories],
            [row.ids for row in rows],
            [row.logprobs for row in rows] if sampler.gives_logprobs else None,
            [row.candidates for row in rows] if sampler.gives_candidates else None,
            sum(message["role"] == "tool" for each in rollouts for message in each.episode.messages),
            sum(each.failed_calls + sum(call.mistake for call in each.episode.calls) for each in rollouts),
            [list[Any]() for _ in trajectories],
        )
        prompt_ids = [each.segments[0].context for each in trajectories]
        return replaced(
            self,
            _tokenize_prompts=lambda prompts: (prompt_ids, None, {}),
            _generate_single_turn=lambda *_: ([[end_of_turn]] * len(rows), None, None),
            _tool_call_loop=lambda *_: played,
            tools=self.tools or [None],  # With no tools, TRL would not ask for the loop's result.
        )

    def _padded(self, rows: Sequence[Sequence[int]]) -> Any:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return pad(tensors, pad_to_multiple_of=self.pad_to_multiple_of).to(self.accelerator.device)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        if self._segment_labels is not None:  # A reward for length must not count the history that is read again.
            rows = zip(completion_ids_list, self._segment_labels.tolist(), strict=True)
            completion_ids_list = [segments.without_contexts(*row) for row in rows]
        with self._log.not_learning():
            rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        # TRL leaves a rollout out of its group only if every reward function does.
        rewards[self._unscored] = torch.nan
        if not self.model.training:  # An evaluation reports what was earned.
            return rewards
        return rank_rewards(rewards, self.reward_weights.tolist(), self._standings, self.num_generations)

    def _is_overridden(self, name: str) -> bool:
        """Whether a subclass, another base class or a patch has a method of this name."""
        own, outermost = vars(AgentGRPOTrainer).get(name), getattr(self, name)
        is_outermost = _is_trls_own(outermost) if own is None else getattr(outermost, "__func__", None) is own
        return not (is_outermost and _is_trls_own(getattr(super(), name)))

    @cached_property
    def _scorer(self) -> LossTokenScorer | None:
        if not self.fast_learning:
            return None
        has_own_loss = any(map(self._is_overridden, _LOSS))
        return choose_scorer(self, super()._get_per_token_logps_and_entropies, has_own_loss, self._advisor.say)

    def _skips_rollouts(self) -> bool:
        if self._scorer is None or not self.model.training:
            return False
        sees_batches = self._is_overridden("_prepare_inputs")
        if reason := "`_prepare_inputs` was overridden" if sees_batches else why_every_rollout_counts(self):
            self._advisor.say(f"Learning also from groups with equal rewards, because {reason}.")
        return reason is None

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._scorer.training_step() if self._scorer else nullcontext():
            return super().training_step(*args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        earlier = self._buffered_inputs
        inputs = super()._prepare_inputs(generation_batch)
        if self._buffered_inputs is earlier or not (GROUP in inputs and self._skips_rollouts()):
            return inputs
        self._buffered_inputs = regroup(self._buffered_inputs, self.loss_type, self.args, self._collate)
        return self._buffered_inputs[self._step % self.args.steps_per_generation]

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        if not inputs:  # No rank has a rollout for this micro-batch.
            return torch.zeros((), device=self.accelerator.device, requires_grad=True)
        loss_mask = inputs["tool_mask"] if self._scorer and GROUP in inputs else None
        with replaced(
            self, _segment_labels=inputs.get(_SEGMENT_LABELS), _loss_mask=loss_mask, _images=inputs.get(_IMAGES)
        ):
            return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Any,
        attention_mask: Any,
        logits_to_keep: int,
        batch_size: Any = None,
        **options: Any,
    ) -> segments.Scores:
        if self._images is not None:
            options = {name: value for name, value in options.items() if name not in TRLS_INPUTS}
        score = partial(super()._get_per_token_logps_and_entropies, model, **options)
        if self._segment_labels is None and self._loss_mask is None and self._images is None:
            return score(input_ids, attention_mask, logits_to_keep, batch_size)  # type: ignore[no-any-return]
        if self._scorer and self._loss_mask is not None:
            score = partial(self._scorer.score, model)
        columns = {
            "labels": self._segment_labels,
            "loss_mask": self._loss_mask,
            "sampling_mask": options.get("sampling_mask"),
        }
        per_token = {name: column[:, :logits_to_keep] for name, column in columns.items() if column is not None}
        rows, pad_id = batch_size or len(input_ids), self._tokenizer.pad_token_id
        if self._images is not None:  # A completion that TRL has masked is left out, with its images and their tokens.
            input_ids = input_ids.masked_fill(attention_mask == 0, pad_id)

        def scorer(chunk: slice) -> Any:
            if self._images is None:
                return score
            is_whole = attention_mask[chunk, -logits_to_keep].bool()
            pairs = zip(self._images[chunk], is_whole.tolist(), strict=True)
            return seeing(score, self.vision, [row.all if whole else row.prompt for row, whole in pairs])

        return segments.score_in_chunks(scorer, input_ids, attention_mask, logits_to_keep, rows, pad_id, **per_token)


def _is_trls_own(method: Any) -> bool:
    """`functools.wraps` copies a function's name and module, and so only its globals show where it was written."""
    is_own = getattr(method, "__globals__", {}).get("__name__", "").startswith("trl.")
    return is_own and (not hasattr(method, "__wrapped__") or _is_trls_own(method.__wrapped__))


def _check_rewards(args: Any, world_weight: float, turn_advantages: bool) -> None:
    if not (isinstance(world_weight, int | float) and math.isfinite(world_weight)):
        raise SetupError(f"`world_weight` must be a finite number, not {world_weight!r}.")
    if turn_advantages and args and args.multi_objective_aggregation != "sum_then_normalize":
        raise SetupError(
            '`turn_advantages` splits one total reward. Use multi_objective_aggregation="sum_then_normalize".'
        )


def _checked_processing_class(given: dict[str, Any]) -> Any:
    """Refuse an unusable chat template before any weights load. `None` leaves the choice of a processor to TRL."""
    model, args, processing_class = given["model"], given.get("args"), given.get("processing_class")
    candidate = processing_class or AutoTokenizer.from_pretrained(
        model if isinstance(model, str) else model.config.name_or_path,
        revision=(getattr(args, "model_init_kwargs", None) or {}).get("revision"),
        trust_remote_code=getattr(args, "trust_remote_code", False),
        padding_side="left",
    )
    has_tools = _needs_tools(given)
    may_call = has_tools or any(map(_is_agent, _factories(given)))
    if may_call and isinstance(candidate, ProcessorMixin) and not has_tool_template(candidate):
        candidate = processing_class = candidate.tokenizer  # It borrows a template. The processor serves for images.
    needs_our_set_up = has_tools and trl_refuses(candidate)
    renderer = Renderer(candidate, getattr(args, "chat_template_kwargs", None), parses_calls=has_tools)
    return candidate if renderer.borrowed_template or needs_our_set_up else processing_class


def _factories(given: dict[str, Any]) -> list[Any]:
    factories = given.get("environment_factory") or {}
    return list(factories.values()) if isinstance(factories, dict) else [factories]


def _needs_tools(given: dict[str, Any]) -> bool:
    return bool(given.get("tools")) or any(map(_has_tools, _factories(given)))


def _is_agent(factory: Any) -> bool:
    return (suite := suite_of(factory)) is not None and suite.is_agent


def _has_tools(factory: Any) -> bool:
    return any(not is_reserved(name) for name, _ in inspect.getmembers(factory, inspect.isfunction))
