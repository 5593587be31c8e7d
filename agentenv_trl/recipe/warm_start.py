"""A run's warm start: its games, the supervised steps, and taking it from a run that has made the same."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from accelerate import PartialState
from trl import SFTConfig

from agentenv_trl.chat.vision import Vision
from agentenv_trl.core.disk import drafting
from agentenv_trl.core.shutdown import HeldSignals
from agentenv_trl.env import AgentEnv
from agentenv_trl.recipe.best_games import TrainingTasks, best_games, read_games
from agentenv_trl.recipe.checkpoints import load_without_training
from agentenv_trl.recipe.folder import Say, starts_afresh, warm_start_key
from agentenv_trl.recipe.options import CHECKPOINTING, SCRATCH, Options
from agentenv_trl.recipe.plan import Plan, games_learned
from agentenv_trl.recipe.policy import follow_moved_model, save_policy
from agentenv_trl.recipe.progress import quieten
from agentenv_trl.recipe.ranks import placed, sharding_of
from agentenv_trl.recipe.reuse import WARM_START, made_before, model_content
from agentenv_trl.recipe.scratch import play_at_random
from agentenv_trl.recipe.teacher import Teacher
from agentenv_trl.runs.identity import Identity, any_is_served
from agentenv_trl.runs.user_code import digest
from agentenv_trl.trl.checkpoints import last_whole_checkpoint, step_of
from agentenv_trl.trl.warm_start import IMAGES, Demonstration, expert_games, sft_dataset

_UNFINISHED = "warm_start_checkpoints"


Policy = Callable[[], tuple[Any, Any]]
"""It gives a model, or only that model's configuration, and the tokenizer."""


@dataclass
class WarmStart:
    env: AgentEnv
    expert_env: AgentEnv
    teacher: Teacher | None
    options: Options
    config: Any
    identity: Identity
    plan: Callable[[], Plan]
    summary: dict[str, Any]
    save_summary: Callable[[], None]
    say: Say

    @property
    def path(self) -> Path:
        return Path(self.config.output_dir, WARM_START)

    @property
    def is_made(self) -> bool:
        return self.path.exists()

    @property
    def is_needed(self) -> bool:
        if self.is_made or not self.options.warm_start_steps:
            return False
        return bool(self._reusable(self.plan()) or self.games)

    def make(self, plan: Plan, describe: Policy, load: Policy) -> None:
        if found := self._reusable(plan):
            self._copy(*found)
            return
        self.say(f"Warm start: {self.options.warm_start_steps} steps on {len(self.games)} games")
        model_config, tokenizer = describe()
        context = getattr(model_config.get_text_config(), "max_position_embeddings", None)
        vision, budget = Vision(tokenizer, model_config), plan.config.max_completion_length
        dataset = sft_dataset(self.games, tokenizer, self.config.chat_template_kwargs, vision, budget, context)
        key = warm_start_key(self.identity, plan.options, plan.config, self._models(plan))

        def record(loss: float) -> None:
            self._record({"games": len(dataset), "loss": loss, "key": key})

        supervise(load, dataset, plan.options, self.config, self.path, key, self.say, record)

    def _record(self, record: dict[str, Any]) -> None:
        """This comes before the folder appears, so that no warm start is without its record."""
        self.summary[WARM_START] = record
        self.save_summary()

    def _reusable(self, plan: Plan) -> tuple[Path, dict[str, Any]] | None:
        if starts_afresh(self.config) or any(map(any_is_served, (self.identity.worlds, self.identity.warm_start))):
            return None
        if None in (models := self._models(plan)).values():
            return None
        return made_before(warm_start_key(self.identity, plan.options, plan.config, models))

    def _models(self, plan: Plan) -> dict[str, str | None]:
        teaches = self.teacher and plan.options.teacher_games
        return {"model": self._models_content} | ({"teacher": self._teachers_content} if teaches else {})

    @cached_property
    def _models_content(self) -> str | None:
        if self.options.from_scratch:  # This package makes it from the seed and the games.
            return SCRATCH
        revision = (self.config.model_init_kwargs or {}).get("revision")
        return model_content(self.options.model_name_or_path, self.identity.weights, revision)

    @cached_property
    def _teachers_content(self) -> str | None:
        if self.teacher is None or self.teacher.is_served:
            return None
        return model_content(self.teacher.source, self.identity.teacher_weights)

    def _copy(self, made: Path, record: dict[str, Any]) -> None:
        self.say(f"Warm start: copying {made}, which was made in the same way")
        self._record(record | {"copied_from": str(made)})
        if PartialState().is_main_process:
            with drafting(self.path) as draft:
                shutil.copytree(made, draft, dirs_exist_ok=True)
            follow_moved_model(self.path.parent, self.options.model_name_or_path)
        PartialState().wait_for_everyone()

    @cached_property
    def games(self) -> list[Demonstration]:
        # The plan may refuse the run, and it should do so before anyone spends time on games.
        plan = None if self.options.from_scratch else self.plan()
        options = plan.options if plan else self.options
        used = games_learned(options, self.config)
        teachers = min(options.teacher_games, used) if self.teacher else 0
        if not (teachers or options.warm_start_traces):
            return self._expert_games(options, used)
        traces = read_games(options.warm_start_traces) if options.warm_start_traces else []
        tasks = TrainingTasks(self.env, max(teachers, len(traces)), self.config.seed)
        if self.teacher and teachers:
            traces = self.teacher.play(tasks, teachers, traces, plan)
            self.save_summary()
        return best_games(traces, tasks, self.say)[:used]

    def _expert_games(self, options: Options, used: int) -> list[Demonstration]:
        count = min(options.warm_start_games, max(used, 200 * options.from_scratch))
        backends = {suite.name: suite.backend for suite in self.expert_env.suites}
        if lacking := [name for name, backend in backends.items() if not backend.has_expert]:
            instead = "learns random calls, for their format" if options.from_scratch else "is skipped"
            self.say(f"{', '.join(lacking)}: no expert, so the warm start there {instead}. --teacher can give one.")
        if len(lacking) == len(backends) and not options.from_scratch:
            return []
        self.say(f"Playing {count:,} games for the warm start. --warm_start_games can lower that.")
        stand_in = play_at_random if options.from_scratch else None
        return expert_games(self.expert_env, count, seed=self.config.seed, stand_in=stand_in)


def _collate_with_images(collate: Any, vision: Vision, rows: list[dict[str, Any]]) -> Any:
    batch = collate(rows)
    return batch | vision.inputs(batch["input_ids"], [row[IMAGES] for row in rows])


def supervise(
    load: Policy,
    dataset: Any,
    options: Options,
    config: Any,
    save_to: Path,
    key: str,
    say: Say,
    record: Callable[[float], None],
) -> None:
    """Train the model and tokenizer that `load` gives on `dataset`, `record` the last loss, and save to `save_to`.

    It goes on from where it was stopped, if its `key` and its games are still the same.
    """
    from agentenv_trl.trl.supervised import PlainWarmStartTrainer, WarmStartTrainer  # This imports vLLM.

    unfinished, steps = save_to.with_name(_UNFINISHED), options.warm_start_steps
    games = digest([key, *map(digest, dataset["input_ids"])]).removeprefix("#")
    shared = ("seed", "use_cpu", "bf16", "fp16", CHECKPOINTING, "pad_to_multiple_of", "disable_tqdm")
    arguments = SFTConfig(
        output_dir=str(unfinished / games),
        max_steps=steps,
        per_device_train_batch_size=options.warm_start_batch_size,
        learning_rate=options.warm_start_learning_rate,
        warmup_steps=steps // 20,
        logging_steps=max(1, steps // 8),
        max_length=None,
        save_strategy="no",
        save_total_limit=1,
        **{name: getattr(config, name) for name in shared},
        **sharding_of(config),
    )
    has_images = IMAGES in dataset.column_names
    arguments.remove_unused_columns = not has_images
    kind = WarmStartTrainer if options.fast_learning and not has_images else PlainWarmStartTrainer
    model, tokenizer = load()  # ZeRO-3 shards it by the settings that were made last.
    trainer = kind(model, placed(arguments), train_dataset=dataset, processing_class=tokenizer)
    trainer.save_minutes = options.save_minutes
    if has_images:
        trainer.data_collator = partial(_collate_with_images, trainer.data_collator, Vision(tokenizer, model.config))
    quieten(trainer)
    if checkpoint := last_whole_checkpoint(arguments.output_dir, say):
        say(f"Warm start: resuming from step {step_of(checkpoint)}")
    if checkpoint and step_of(checkpoint) >= steps:
        load_without_training(trainer, checkpoint)
    else:
        trainer.train(checkpoint)
    with HeldSignals():
        record(float([entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1]))
        # The folder appears whole or not at all, since a later run takes it for a finished warm start.
        with drafting(save_to, trainer.args.should_save) as draft:
            save_policy(trainer, draft)
        trainer.accelerator.wait_for_everyone()
        if trainer.args.should_save:
            shutil.rmtree(unfinished, ignore_errors=True)
    trainer.accelerator.free_memory()  # DeepSpeed's engine would otherwise keep the model.
