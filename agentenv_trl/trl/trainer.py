"""`AgentGRPOTrainer` plays its rollouts with this package's engine, and leaves the loss to TRL.

A step goes through the hooks of `GRPOAdapter`: make a batch, play it, reward it, regroup it, and learn from it.
"""

import inspect
import time
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, Literal

import torch
from accelerate.utils import gather_object, set_seed
from transformers import ProcessorMixin
from trl import GRPOTrainer

from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.templates import acceptable_to_trl
from agentenv_trl.core.content import Messages
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.ranking import Standing
from agentenv_trl.env.factory import guard_rewards, leave, resetting_batch
from agentenv_trl.rollout.model_policy import ModelPolicy
from agentenv_trl.rollout.results import Result
from agentenv_trl.rollout.suite import declared_images
from agentenv_trl.sampling.base import Sampler
from agentenv_trl.trl import arguments
from agentenv_trl.trl.adapter import (
    Batch,
    Example,
    GeneratedTurn,
    GRPOAdapter,
    Handover,
    TokenScores,
    TRLScorer,
    check_trl,
)
from agentenv_trl.trl.advantages import Round, TurnRewards, by_turn, rank_rewards
from agentenv_trl.trl.advice import Advisor, RolloutFacts
from agentenv_trl.trl.checkpoints import check_save_minutes
from agentenv_trl.trl.distillation.local import TEACHER_ADAPTER
from agentenv_trl.trl.distillation.loss import Distiller
from agentenv_trl.trl.distributed import generates_together, on_any_rank, own_rows
from agentenv_trl.trl.generation import SamplerFactory, TRLSampler, configure_stops
from agentenv_trl.trl.learning.layout import Layout, RowImages, Scorers, as_row, max_segments
from agentenv_trl.trl.learning.loss_tokens import ALL_OFF, LossTokenScorer, choose_scorer
from agentenv_trl.trl.learning.regrouping import regroup, why_every_rollout_counts, why_rollouts_must_stay
from agentenv_trl.trl.metrics import RunLog, Timing
from agentenv_trl.trl.model_cards import HidesLocalBase
from agentenv_trl.trl.rollouts import Rollout, defer_judging, group_size, judge_groups, play_batch
from agentenv_trl.trl.saving import KeepsWork
from agentenv_trl.trl.task_selection import TaskSelector
from agentenv_trl.utils.attributes import replaced
from agentenv_trl.utils.trl_helpers import calls_get_reward

_NO_BUDGET = 2**31


class _ImagesForVllmError(Exception):
    """The batch met an image, which only TRL's own generation can send to vLLM."""


class AgentGRPOTrainer(KeepsWork, HidesLocalBase, GRPOAdapter):
    """`GRPOTrainer`, with the same arguments, in which no rollout waits for another.

    Args:
        stop_at_tool_call: Stop each turn at its first call. Turn this off to allow several calls in a turn.
        sampler: `"trl"` generates as `GRPOTrainer` does, in lockstep. `"auto"` does so only
            for a set-up that no faster sampler covers, and logs why.
        fast_learning: Skip the work that cannot change the gradient: groups with equal rewards, repeats of a shared
            prefix, and the output layer for tokens with no loss. A part that would change it turns itself off.
        adaptive_sampling: Draw a task less often while its groups have equal rewards.
        refill: Replace a group with equal rewards by another task's. This is the most extra rollouts for a batch, as
            a multiple of its size.
        world_weight: The weight of the world's own reward, beside the `reward_weights` of `reward_funcs`.
        turn_advantages: Give each turn's tokens the advantage of the reward from that turn on.
        teacher: A model with the student's tokens, its name or folder, or the URL of its vLLM server. The loss gains
            the reverse KL to it at each token that carries loss, so even a group that all fails teaches.
        teacher_weight: The weight of that divergence. With `world_weight=0`, it is the whole loss.
        save_minutes: Also save once this long has passed without a checkpoint. The default, 0, never does, and nor
            does `save_strategy="no"`.
    """

    reward_funcs: list[Any]
    off_the_record = False
    """Set it to try out a model that is not the one in training: no traces are written, and no advice is given."""
    run_id: str | None = None
    """The run that its traces name. By default that of the checkpoint which it resumes, or else a new one."""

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
        teacher: Any = None,
        teacher_weight: float = 1.0,
        save_minutes: float = 0,
        **kwargs: Any,
    ) -> None:
        check_trl()
        check_save_minutes(save_minutes)
        given = inspect.signature(GRPOTrainer).bind(*args, **kwargs).arguments
        arguments.check_rollouts(given, sampler)
        arguments.check_task_selection(given, adaptive_sampling, refill)
        arguments.check_rewards(given, world_weight, turn_advantages)
        arguments.check_teacher(given, teacher, teacher_weight, selects_tasks=bool(adaptive_sampling or refill))
        for suite in arguments.suites_in(given):
            suite.prepare(afresh=True)
        processor = given.get("processing_class") if isinstance(given.get("processing_class"), ProcessorMixin) else None
        given["processing_class"] = arguments.checked_processing_class(given)
        with acceptable_to_trl(given["processing_class"] if arguments.offers_tools(given) else None):
            super().__init__(**given)
        if self.use_vllm and self.vllm_mode == "colocate":
            # vLLM has seeded every generator, whatever the run's seed is. The ranks of one engine must draw alike.
            set_seed(self.args.seed + self.args.process_index // self.args.vllm_tensor_parallel_size)
        self.save_minutes = 0 if self.args.save_strategy == "no" else save_minutes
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
        if any(map(declared_images, arguments.suites_in(given))):
            self.vision.require()
        for factory in arguments.factories_in(given):
            self.reward_funcs = guard_rewards(factory, self.reward_funcs)
        configure_stops(self, self._renderer)
        self._samplers = SamplerFactory()
        self._vllm_met_images = False
        self.teacher_weight = teacher_weight
        if teacher is not None and (override := self._override_of("loss")):
            raise SetupError(f"A `teacher` adds to TRL's own loss, and {override}. Leave out one of the two.")
        self._distiller = Distiller(teacher, self) if teacher is not None and teacher_weight else None
        self._log = RunLog(self._metrics_of(training=True))
        self._advisor = Advisor(speaks=self.accelerator.is_main_process, has_teacher=self._distiller is not None)
        self.add_callback(self._log)
        self.add_callback(self._advisor)
        self._layout = Layout()
        """That of the batch which TRL is making or learning from."""
        # TRL stands between playing a round and rewarding it, so what the second needs of the first is kept here.
        self._lockstep = self._has_images = False
        self._standings: dict[int, Standing] = {}
        self._unscored: list[int] = []
        self._turn_rewards: list[TurnRewards] = []

    def save_model(self, output_dir: str | None = None, **kwargs: Any) -> None:
        """Where TRL has only the tokenizer, it would not save the processor, without which the model cannot see."""
        if self.args.should_save and self.vision.is_in_use:
            self.vision.processor.save_pretrained(output_dir or self.args.output_dir)
        model = self.accelerator.unwrap_model(self.model)
        if TEACHER_ADAPTER not in (adapters := getattr(model, "peft_config", {})):
            super().save_model(output_dir, **kwargs)
            return
        own = [name for name in adapters if name != TEACHER_ADAPTER]
        with replaced(model, save_pretrained=partial(model.save_pretrained, selected_adapters=own)):
            super().save_model(output_dir, **kwargs)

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

    # Making a batch

    def _make_batch(self, examples: list[Example]) -> Batch:
        make = partial(self._choose_and_play, examples)
        return self._or_stop(make) if self.args.world_size == 1 else make()

    def _choose_and_play(self, examples: list[Example]) -> Batch:
        if not (self.model.training and (self.adaptive_sampling or self.refill)):
            return self._play_round(examples).batch
        selector = TaskSelector(self, f"{self.args.seed}-{self._micro_step}", self._play_round, self._collate)
        return selector.fill(examples, self._metrics_of(training=True))

    def _play_round(self, examples: list[Example]) -> Round:
        try:
            batch, rewards = self._rewarded_batch(examples)
        except _ImagesForVllmError:
            self._vllm_met_images = True
            batch, rewards = self._rewarded_batch(examples)
        if not self._has_images:
            rows = torch.tensor(own_rows(self.args, len(examples)), device=self.accelerator.device)
            batch = batch.with_own("group", rows // group_size(self))
        elif self.refill:
            self._advisor.say("Not refilling, because a batch holds images.")
        is_summed = self.multi_objective_aggregation == "sum_then_normalize"
        played = Round.of(batch, rewards, self.reward_weights, is_summed, group_size(self))
        if not self.model.training:
            return played
        if not self.off_the_record:
            carries_loss = gather_object(batch.loss_mask.any(dim=1).tolist())
            self._advisor.scored(played.rewards, carries_loss, self.num_generations)
        # Another base class may give equal rewards an advantage on purpose, so we change only TRL's own.
        if batch.can_split and self._skips_rollouts() and self._has_trls_advantages:
            played = played.without_rounding_noise()
        return by_turn(played, self._turn_rewards, self._standings, self) if self.turn_advantages else played

    def _rewarded_batch(self, examples: list[Example]) -> tuple[Batch, Any]:
        self._lockstep = self._needs_lockstep()
        try:
            with resetting_batch(can_wait=not self._lockstep):
                batch, rewards = self._trl_batch(examples)
            return self._layout.stored_in(batch), rewards
        finally:
            self._layout = Layout()
            for environment in self.environments or ():
                leave(environment)  # In a notebook, nothing else would end the episodes of an interrupted step.

    def _needs_lockstep(self) -> bool:
        if self.sampler == "trl":
            return True
        reason = self._override_of("generation")
        if reason is None:
            reason = "vLLM must be sent images" if self._vllm_met_images else self._why_no_sampler_fits
        if reason:
            self._advisor.say(f'Generating in lockstep, as with sampler="trl", because {reason}.')
        return on_any_rank(reason is not None)

    @cached_property
    def _why_no_sampler_fits(self) -> str | None:
        return self._samplers.why_not(self)

    # Playing

    def _play_rollouts(self, prompts: list[Messages]) -> Any:
        started = time.perf_counter()
        self._renderer.context_length = self._samplers.context_length(self)
        with self._log.not_learning():
            with resetting_batch(None), self._open_sampler(len(prompts)) as sampler:
                rollouts = self._rollouts(prompts, sampler)
                defer_judging(rollouts if self.model.training else ())  # A ranking's scores have no useful mean.
                play = partial(play_batch, rollouts, sampler)
                play() if self._plays_together else self._or_stop(play)
            if not sampler.takes_images and on_any_rank(any(each.policy.needs_other_sampler for each in rollouts)):
                raise _ImagesForVllmError
            played = time.perf_counter()
            judge_groups(rollouts, group_size(self))
            sampler.waited["score"] += time.perf_counter() - played
            self._take_stock(rollouts, Timing(time.perf_counter() - started, sampler.waited))
            # Reward functions and logs get this very list, and should see the observations that the model saw.
            prompts[:] = [each.played.prompt for each in rollouts]
            return self._hand_over(prompts, self._lay_out(rollouts, sampler))

    @property
    def _plays_together(self) -> bool:
        """Whether each turn is a collective call, so that the ranks can stop only between turns."""
        return self._lockstep and self.args.world_size > 1 and generates_together(self)

    def _turn_together(self, *arguments: Any) -> GeneratedTurn:
        self._stop_if_signalled()
        return self._trl_turn(*arguments)

    def _open_sampler(self, rollouts: int) -> AbstractContextManager[Sampler]:
        if self._lockstep:
            turn = self._turn_together if self._plays_together else self._trl_turn
            return nullcontext(TRLSampler(self, turn, rollouts, group_size(self)))
        return self._samplers.open(self)

    def _rollouts(self, prompts: list[Messages], sampler: Sampler) -> list[Rollout]:
        rollouts, budget = [], self.max_completion_length or _NO_BUDGET
        limit = self.args.max_tool_calling_iterations if self.tools else 0
        # The seeds come from torch's generator, which differs between ranks and is saved in checkpoints.
        seeds = torch.randint(2**62, (len(prompts),)).tolist()
        for index, row in enumerate(own_rows(self.args, len(prompts))):
            environment = self.environments and self.environments[index]
            policy = ModelPolicy(self._renderer, sampler, budget, seeds[index], limit)
            shown, callables = self._tools_of(index)
            rollout = Rollout.of(environment, policy, prompts[index], shown, row)
            policy.max_segments = max_segments(rollout.episode)
            if self.tools:
                rollout.add_tools(callables, sampler, self._tool_loop)
            rollouts.append(rollout)
        return rollouts

    def _take_stock(self, rollouts: Sequence[Rollout], timing: Timing) -> None:
        """Log all ranks' outcomes, give advice on them, and keep what their rewards depend on."""
        summaries = self._log.add_batch(self, rollouts, timing, self._metrics_of(self.model.training))
        self._standings = {row: each.standing for row, each in summaries.items()}
        self._unscored = [row for row, each in summaries.items() if each.health.fault and each.result.reward is None]
        if not self.off_the_record:
            facts = gather_object([RolloutFacts.of(each.played) for each in rollouts])
            self._advisor.played(facts, self.max_completion_length, self._renderer.context_length)

    def _lay_out(self, rollouts: Sequence[Rollout], sampler: Sampler) -> Handover:
        """Turn each rollout into the one row that TRL needs, and keep the layout of those rows."""
        end_of_turn, trajectories = self._renderer.turns.end_of_turn, [each.played for each in rollouts]
        rows, labels = zip(*(as_row(each.segments, end_of_turn) for each in trajectories), strict=True)
        if self.turn_advantages:
            self._turn_rewards = [TurnRewards.of(each, row.loss_mask) for each, row in zip(rollouts, rows, strict=True)]
        images = [RowImages.of(each) for each in trajectories]
        has_images = any(row.all for row in images)
        self._has_images = on_any_rank(has_images)
        if self._scorer and self._has_images:
            self._advisor.say(ALL_OFF.format("a batch holds images"))
        is_fast = self._scorer and not self._has_images
        self._layout = Layout(
            segment_labels=self._collate.per_token(labels) if any(map(any, labels)) else None,
            images=images if has_images else None,
            loss_mask=self._collate.per_token([row.loss_mask for row in rows]) if is_fast else None,
        )
        return Handover(
            prompt_ids=[each.segments[0].context for each in trajectories],
            completions=rows,
            messages=[each.completion or [{"role": "assistant", "content": ""}] for each in trajectories],
            has_logprobs=sampler.gives_logprobs,
            has_candidates=sampler.gives_candidates,
            calls=sum(message["role"] == "tool" for each in rollouts for message in each.episode.messages),
            failed_calls=sum(each.failed_calls + sum(call.mistake for call in each.episode.calls) for each in rollouts),
            end_of_turn=end_of_turn,
        )

    # Rewarding

    def _reward_rollouts(self, completion_ids: list[list[int]], trl_rewards: Callable[[list[list[int]]], Any]) -> Any:
        # A reward for length must not count the history that a later segment reads again.
        completion_ids = self._layout.without_contexts(completion_ids)
        with self._log.not_learning():
            rewards = trl_rewards(completion_ids)
        rewards[self._unscored] = torch.nan  # TRL leaves a rollout out of its group only if every function does.
        if not self.model.training:  # An evaluation reports what was earned.
            return rewards
        return rank_rewards(rewards, self.reward_weights.tolist(), self._standings, self.num_generations)

    # Learning

    @cached_property
    def _scorer(self) -> LossTokenScorer | None:
        """This is `None` where the fast learning step is off altogether."""
        if not self.fast_learning:
            return None
        if self._distiller:
            self._distiller.teacher.share_prefixes(self._advisor.say)
        return choose_scorer(self, self._trl_scorer(), self._override_of("loss"), self._advisor.say)

    def _skips_rollouts(self) -> bool:
        if self._scorer is None or self._distiller or not self.model.training:
            return False
        if reason := self._override_of("micro-batches") or why_every_rollout_counts(self):
            self._advisor.say(f"Learning also from groups with equal rewards, because {reason}.")
        return reason is None

    def _regroup_rollouts(self, micro_batches: list[Batch]) -> list[Batch]:
        can_move = self._scorer and micro_batches[0].can_split and not self._override_of("micro-batches")
        if not can_move or why_rollouts_must_stay(self):
            return micro_batches
        return regroup(micro_batches, self.loss_type, self.args, self._collate, keeps_all=not self._skips_rollouts())

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._scorer.training_step() if self._scorer else nullcontext():
            return super().training_step(*args, **kwargs)

    def _micro_batch_loss(self, model: Any, batch: Batch, trl_loss: Callable[[], Any]) -> Any:
        if not batch:  # No rank has a rollout for this micro-batch.
            if self._scorer and self.is_deepspeed_enabled:  # DeepSpeed counts the passes, and needs gradients in each.
                return self._scorer.zero_loss(model)
            return torch.zeros((), device=self.accelerator.device, requires_grad=True)
        distiller = self._distiller if self.model.training else None
        with replaced(self, _layout=Layout.of(batch, bool(self._scorer and batch.can_split), bool(distiller))):
            return distiller.add_to(trl_loss, batch, self._metrics_of(training=True)) if distiller else trl_loss()

    def _score_tokens(
        self, model: Any, input_ids: Any, attention_mask: Any, width: int, rows: int | None, trl_scorer: TRLScorer
    ) -> TokenScores:
        if self._layout.is_plain:
            return trl_scorer(model, input_ids, attention_mask, width, rows)
        scorers = Scorers(
            trl_scorer,
            self._scorer,
            self.vision,
            self._collate.pad_id,
            self._distiller.score if self._distiller else None,
        )
        return self._layout.score(scorers, model, input_ids, attention_mask, width, rows or len(input_ids))
