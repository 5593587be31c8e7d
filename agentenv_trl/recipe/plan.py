"""A run's sizes, worked out from the model, the tasks and the card before any weights are downloaded."""

import copy
import heapq
import itertools
import math
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object

from agentenv_trl.agent.backend import AGENT_BUDGET, AGENT_MAX_TURNS
from agentenv_trl.agent.episode import AgentOutcome
from agentenv_trl.core.content import Messages
from agentenv_trl.core.errors import SetupError
from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect.checks.agent import AgentProbe
from agentenv_trl.recipe.memory import (
    CUDA_CONTEXT,
    GIB,
    Footprint,
    beside_teacher,
    empty_policy,
    footprint,
    teacher_footprint,
)
from agentenv_trl.recipe.options import Options
from agentenv_trl.rollout.segments import Replay
from agentenv_trl.rollout.suite import Suite

MEMORY_CHECK = "memory"
_USABLE = 0.9  # The allocator wastes some memory, so the sizes that we choose leave a tenth of the card free.
_ROLLOUTS_WITHOUT_VLLM = 32  # transformers' generation holds a padded cache for all of them at once.
_BUDGET_STEP = 1024
_CPU_BUDGET = 4096  # No card limits it there, and a model that loops would take hours over a whole context.
_FOR_LEARNING = 0.75  # A budget that we choose leaves a quarter of the free memory for errors of the estimate.
_KEYS_SHARE = 1 / 16  # A token's keys and values take at most about this share of its memory in the backward pass.
_USUAL_VIEW, _LONGEST_VIEW = 512, 16_000  # An opening view is unknown until its world opens, so it gets an allowance.


class NoRoomForVllmError(SetupError):
    """The trainer fits on the card, but vLLM does not fit beside it."""


class TeacherUse(NamedTuple):
    name: str
    why_not_distilled: str | None
    playing: Any = None
    """The configuration of a local model that has games left to play."""
    distilled: Any = None
    """That of a local model whose own weights lie beside the student's during GRPO."""


def games_learned(options: Options, config: Any) -> int:
    """How many games the warm start's steps take, on all ranks."""
    return int(options.warm_start_steps * options.warm_start_batch_size * config.world_size)


class Segments(NamedTuple):
    """Those of one run of an agent, at most."""

    most: int = 1
    keep_history: bool = True
    """Whether each starts with the request before it, so that only the model's last turn is spelled anew."""

    def tokens(self, prompt: int, length: int, fast_learning: bool) -> int:
        """What they amount to in the learning step, where one segment alone would have `length` tokens."""
        play, later = length - prompt, self.most - 1
        if not (fast_learning and later):  # TRL pads each to the longest.
            return self.most * length
        if self.keep_history:  # Each turn is there twice. What segments share is there once, but for its keys.
            return length + play + int(later * length * _KEYS_SHARE)
        return length + later * play // 2


class Rollouts(NamedTuple):
    """What an environment's rollouts hold beside their prompts and their play."""

    observes: bool = False
    """Whether a world adds an opening view."""
    agents: tuple[Segments, ...] = ()
    has_worlds: bool = True
    """Whether anything but agents is played."""


def measure_prompts(env: AgentEnv, renderer: Any) -> tuple[int, Rollouts]:
    """The tokens of the longest prompt, among the 64 with the most text, and what else the rollouts hold."""
    tasks = [env.find(task_id) for task_id in env.tasks]
    prompts = ((task.messages, suite.toolset(task).schemas) for suite, task in tasks)
    agents = [_measure_agent(suite, renderer) for suite in env.suites if suite.is_agent]
    openings = (opening for its_openings, _ in agents for opening in its_openings)
    longest = heapq.nlargest(64, itertools.chain(prompts, openings), key=lambda prompt: len(ascii(prompt)))
    observes = any(suite.is_agent or suite.backend.observes(task) for suite, task in tasks)
    segments = tuple(its_segments for _, its_segments in agents)
    rollouts = Rollouts(observes, segments, len(agents) < len(env.suites))
    return max(len(renderer.prompt_ids(*prompt)) for prompt in longest), rollouts


def _measure_agent(suite: Suite, renderer: Any) -> tuple[list[tuple[Messages, Any]], Segments]:
    """Its prompts and segments show only when it runs. If more calls mean more segments, each turn may start one."""
    probe = AgentProbe(suite, quick=False)
    with probe.quiet():
        with_calls, without = runs = probe.both_runs(probe.tasks(1)[0])

    def segments(run: AgentOutcome) -> int:
        replay = Replay(renderer, is_agents=True)
        return max(1, sum(len(replay.add(*conversation)) for conversation in run.conversations))

    usual = segments(without)
    most = (suite.settings.max_turns or AGENT_MAX_TURNS) if segments(with_calls) > usual else usual
    pairs = (pair for run in runs for pair in itertools.pairwise(each.prompt for each in run.conversations))
    return without.openings, Segments(most, all(later[: len(earlier)] == earlier for earlier, later in pairs))


class Plan:
    """Its `options` and `config` are copies, which differ only in settings that the user left at their defaults."""

    def __init__(
        self,
        options: Options,
        config: Any,
        model: Any,
        prompt: int,
        rollouts: Rollouts,
        use_vllm: bool,
        teacher: TeacherUse | None = None,
        chooses_budget: bool = False,
    ) -> None:
        self._teacher, self.teachers_batch = teacher, _ROLLOUTS_WITHOUT_VLLM
        self.options, self.config, self.lines = copy.copy(options), copy.copy(config), list[str]()
        self._free = {
            name for name, value in options.defaults_used.items() if (vars(config) | vars(options))[name] == value
        }
        self._batch_is_free = {"per_device_train_batch_size", "gradient_accumulation_steps"} <= self._free
        self._colocated = use_vllm and config.vllm_mode == "colocate"
        if config.use_vllm and not use_vllm:
            self.config.use_vllm, self.config.generation_kwargs = False, None  # Those were vLLM's keywords.
        context = getattr(model.get_text_config(), "max_position_embeddings", None) or 2**17
        limit = min(context, (self._colocated and config.vllm_max_model_length) or context)
        cause = f"{'the context of the model' if limit == context else '--vllm_max_model_length'} is {limit:,}"
        if prompt >= limit:
            raise SetupError(f"The longest prompt takes {prompt:,} tokens, and {cause}. Shorten it, or allow more.")
        self._prompt, self._agents, observes = prompt, rollouts.agents, rollouts.observes
        has_card = torch.cuda.is_available() and not config.use_cpu
        self._card = torch.cuda.get_device_properties(0).total_memory if has_card else None
        if chooses_budget:
            self.config.max_completion_length = self._agents_budget(model, limit - prompt)
        budget = self.config.max_completion_length
        play = min(budget or limit, limit - prompt)
        cut = f", since {cause}" if play != budget else ""
        self.lines.append(f"An episode has up to {prompt:,} tokens of prompt and {play:,} of play{cut}.")
        if self._agents and rollouts.has_worlds and "max_completion_length" in self._free:
            self.lines.append("A mix has one budget, that of its worlds. Raise --max_completion_length for its agent.")
        self.length = length = min(prompt + observes * _USUAL_VIEW + play, limit)
        longest = min(length + prompt + observes * _LONGEST_VIEW, limit)
        if (segments := max((each.most for each in self._agents), default=1)) > 1:
            self.lines.append(
                f"The agent may start {segments} segments, so a rollout counts as {self._learned(length):,} "
                "tokens in the learning step."
            )
        if self._card:
            longest = self._share_the_card(model, length, longest, self._card)
        elif not use_vllm:
            self._limit_rollouts(_ROLLOUTS_WITHOUT_VLLM if config.use_vllm else math.inf)
        if self._colocated:
            self.config.vllm_max_model_length = config.vllm_max_model_length or longest
        batch, precision = self.config.per_device_train_batch_size, "bf16" * config.bf16 + "fp16" * config.fp16
        self.lines.append(
            f"In a step, each device plays {self._rollouts} rollouts with "
            f"{'vLLM' if use_vllm else 'transformers'}, and learns from {batch} at a time in {precision or 'float32'}."
        )
        if teacher is not None:
            self.lines += self._teachers_lines(teacher)

    def _agents_budget(self, model: Any, in_context: int) -> int:
        """The rest of the context, as far as the card is known to hold it. It never falls below a world's budget."""
        config, usual = self.config, int(self.config.max_completion_length)
        if not self._card:
            return max(usual, min(in_context, _CPU_BUDGET))
        try:
            size = footprint(empty_policy(model, self.options, config), config)
            if self._teacher and self._teacher.distilled:
                size = beside_teacher(size, teacher_footprint(self._teacher.distilled, config), config)
        except Exception:  # A later line of the plan says which model cannot be estimated.
            self.lines.append("Without an estimate of memory, the budget stays small. Raise --max_completion_length.")
            return usual
        budget = min(in_context, AGENT_BUDGET)
        while budget > usual and not self._holds(size, budget, self._card):
            budget = (budget - 1) // _BUDGET_STEP * _BUDGET_STEP
        return max(budget, usual)

    def _holds(self, size: Footprint, play: int, card: int) -> bool:
        """Whether rollouts with this much play can be both played and learned."""
        config, length, room = self.config, self._prompt + _USUAL_VIEW + play, _USABLE * card - size.trainer
        batch = 1 if self._batch_is_free else config.per_device_train_batch_size
        learning = batch * self._learned(length) * size.learned_token / _FOR_LEARNING
        if not config.use_vllm:  # A step plays at least one group at once.
            return bool(max(learning, size.generation(config.num_generations, length) - size.trainer) <= room)
        playing = self._colocated * (size.vllm + 2 * size.rollout(length))  # Its cache keeps room for two.
        sleeps = config.vllm_enable_sleep_mode
        if self._colocated and "vllm_gpu_memory_utilization" not in self._free:
            share = config.vllm_gpu_memory_utilization * card
            return bool(playing <= share and learning + share * (not sleeps) <= room)
        may_sleep = sleeps or "vllm_enable_sleep_mode" in self._free
        return bool((max(learning, playing) if may_sleep else learning + playing) <= room)

    def _learned(self, length: int) -> int:
        """A rollout's tokens in the learning step, with all its segments."""
        fast = self.options.fast_learning
        return max((each.tokens(self._prompt, length, fast) for each in self._agents), default=length)

    def _teachers_lines(self, teacher: TeacherUse) -> list[str]:
        games = min(self.options.teacher_games, games_learned(self.options, self.config))
        plays = f"The teacher {teacher.name} plays {f'{games:,}' if games else 'no'} games for the warm start."
        if teacher.why_not_distilled is None:
            if self.options.adaptive_sampling or self.options.refill:
                raise SetupError(
                    "--adaptive_sampling and --refill avoid groups with equal rewards, and a teacher teaches from "
                    "those too. Leave them out, or pass --teacher_weight 0 for a warm start alone."
                )
            return [plays, f"Each GRPO step distils from it, with a weight of {self.options.teacher_weight:g}."]
        if not (games and self.options.world_weight):
            fix = "Raise --world_weight" if games else "Raise --warm_start_steps and --teacher_games"
            raise SetupError(
                f"The teacher {teacher.name} can serve only for a warm start, because {teacher.why_not_distilled}. "
                f"{fix} above 0, or distil from a larger model of the student's own family."
            )
        return [plays, f"GRPO does not distil from it, because {teacher.why_not_distilled}."]

    def _count_teacher(self, size: Footprint, length: int, card: int) -> Footprint:
        """It plays alone on the card. Return what training takes beside it."""
        teacher = self._teacher
        if teacher is None or (model := teacher.playing or teacher.distilled) is None:
            return size
        try:
            alone = teacher_footprint(model, self.config)
        except Exception as error:  # A model of an unusual build may teach well all the same.
            self.lines.append(f"There is no estimate of the teacher's memory ({type(error).__name__}).")
            return size
        fix = "Choose a smaller --teacher, or serve it from another card and give its URL"
        if teacher.playing:
            self._require(alone.generation(1, length), card, SetupError, fix, f"The teacher {teacher.name}")
            most = (_USABLE * card - alone.trainer) / (alone.generation(1, length) - alone.trainer)
            self.teachers_batch = max(1, int(min(most, self.teachers_batch)))
        if not teacher.distilled:
            return size
        both = beside_teacher(size, alone, self.config)
        fix += ". With --teacher_weight 0, it only plays for the warm start"
        self._require(both.training(length), card, SetupError, fix, "The student with its teacher")
        self.lines.append(f"The teacher's weights add {(both.trainer - size.trainer) / GIB:.1f} GiB to training.")
        return both

    def _share_the_card(self, model: Any, length: int, longest: int, card: int) -> int:
        """Training takes what it needs, and vLLM gets the rest. Return the longest sequence that its cache holds."""
        config = self.config
        try:
            size = footprint(empty_policy(model, self.options, config), config)
        except Exception as error:  # A model of an unusual build may train well all the same.
            self.lines.append(f"There is no estimate of this model's memory ({type(error).__name__}).")
            self._limit_rollouts(math.inf if config.use_vllm else _ROLLOUTS_WITHOUT_VLLM)
            return longest
        self._require(size.training(length), card, SetupError, "Use LoRA, or a smaller --model")
        size = self._count_teacher(size, length, card)
        room, learned = _USABLE * card - size.trainer, self._learned(length) * size.learned_token
        least = self._make_room_for_vllm(size, length, card) if self._colocated else 0
        beside = 0 if config.vllm_enable_sleep_mode else least
        self._limit_batches((room - beside) / 2 / learned)  # The other half is for the cache.
        training = size.training(config.per_device_train_batch_size * length)
        fix = "Lower --per_device_train_batch_size or --max_completion_length"
        self._require(training + beside, card, SetupError, fix)
        # Few rollouts have every segment that they may, so those get the memory that is there, and refuse no run.
        with_segments = size.training(config.per_device_train_batch_size * self._learned(length))
        training = max(training, min(with_segments, _USABLE * card - beside))
        self.lines.append(f"Training takes about {training / GIB:.1f} of {card / GIB:.1f} GiB.")
        if not config.use_vllm and not self.options.from_scratch:
            self._limit_rollouts(min(_ROLLOUTS_WITHOUT_VLLM, room / (size.generation(1, length) - size.trainer)))
        if not self._colocated:
            return longest
        if "vllm_gpu_memory_utilization" in self._free:
            # vLLM refuses a share that is not free. The ranks of one engine need the same, so the fullest card counts.
            taken = max(gather_object([max(0, card - torch.cuda.mem_get_info()[0] - CUDA_CONTEXT)]))
            left = _USABLE * card - taken - (size.trainer if config.vllm_enable_sleep_mode else training)
            if not config.vllm_enable_sleep_mode:
                # Rollouts may be longer than planned, so each side gets half of what neither is known to need.
                left -= max(0, left - size.vllm - self._rollouts * size.rollout(length)) / 2
            config.vllm_gpu_memory_utilization = max(math.ceil(100 * least / card), int(100 * left / card)) / 100
        asleep = ", and sleeps while the trainer learns" * config.vllm_enable_sleep_mode
        self.lines.append(f"vLLM gets {config.vllm_gpu_memory_utilization:.0%} of the card{asleep}.")
        cache = int((config.vllm_gpu_memory_utilization * card - size.vllm - size.state) / size.cached_token)
        return max(length, min(longest, cache // 2))

    def _make_room_for_vllm(self, size: Footprint, length: int, card: int) -> float:
        """Return the least that vLLM must get. It sleeps if it would not fit beside the backward pass."""
        config, with_one = self.config, size.vllm + size.rollout(length)

        def with_all() -> float:
            """TRL has vLLM run a step's rollouts at once, and vLLM will not start without a state block for each."""
            return with_one + (self._rollouts - 1) * size.state

        if "vllm_enable_sleep_mode" in self._free:
            config.vllm_enable_sleep_mode = size.training(self._learned(length)) + with_all() > _USABLE * card
        trainer = size.trainer if config.vllm_enable_sleep_mode else size.training(length)
        fix = "Beside vLLM, use a smaller --model; or pass --vllm_mode server or --use_vllm false"
        self._require(trainer + with_one, card, NoRoomForVllmError, fix)
        is_given = "vllm_gpu_memory_utilization" not in self._free
        most = config.vllm_gpu_memory_utilization * card if is_given else max(with_one, card - trainer)
        self._require(with_one, most, SetupError, "Raise vLLM's share, --vllm_gpu_memory_utilization")
        if is_given:
            self._require(trainer + most, card, SetupError, "Lower --vllm_gpu_memory_utilization")
        if size.state:
            self._limit_rollouts(1 + (most - with_one) / size.state)
        return float(most if is_given else min(most, with_all()))

    @property
    def _rollouts(self) -> int:
        return int(self.config.per_device_train_batch_size * self.config.steps_per_generation)

    def _require(self, need: float, have: float, error: type[SetupError], fix: str, who: str = "") -> None:
        if need > have and MEMORY_CHECK not in (self.options.skip_checks or ()):
            raise error(
                f"{who or self.options.model_name_or_path} does not fit: it needs about {need / GIB:.1f} GiB of the "
                f"GPU, and has {have / GIB:.1f}. {fix}. To try all the same, pass --skip_checks {MEMORY_CHECK}."
            )

    def _limit_batches(self, most: float) -> None:
        """Learn from fewer rollouts at a time. More passes keep the size of a GRPO step."""
        config = self.config
        if "warm_start_batch_size" in self._free:
            self.options.warm_start_batch_size = max(1, int(min(most, self.options.warm_start_batch_size)))
        while self._batch_is_free and config.per_device_train_batch_size > max(1, most):
            if config.per_device_train_batch_size % 2:
                break
            config.per_device_train_batch_size //= 2
            config.gradient_accumulation_steps = config.steps_per_generation = config.steps_per_generation * 2

    def _limit_rollouts(self, most: float) -> None:
        """Play fewer rollouts in a step, in whole groups."""
        config = self.config
        while self._batch_is_free and self._rollouts > most:
            if config.steps_per_generation % 2 or config.generation_batch_size // 2 % config.num_generations:
                break
            config.generation_batch_size //= 2
            config.gradient_accumulation_steps = config.steps_per_generation = config.steps_per_generation // 2
        if "per_device_eval_batch_size" in self._free and config.num_generations_eval == 1:
            config.per_device_eval_batch_size = max(1, int(min(most, config.per_device_eval_batch_size)))
