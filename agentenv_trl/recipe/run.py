"""The steps of a training run. Each is skipped or resumed if the output folder already holds it."""

import copy
import math
import os
import shlex
import sys
import traceback
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from accelerate import PartialState
from transformers import set_seed
from transformers.integrations import get_available_reporting_integrations

from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.vision import Vision
from agentenv_trl.core.disk import drafting, writing
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect.checks import check
from agentenv_trl.inspect.checks.model import NEEDS_VISION
from agentenv_trl.inspect.checks.probe import OUT_OF_TIME
from agentenv_trl.recipe import folder
from agentenv_trl.recipe.checkpoints import GivenSettings, checkpoint_to_resume, load_without_training
from agentenv_trl.recipe.engine import free_memory, rendezvous, stop_vllm, vllm_problem
from agentenv_trl.recipe.evaluations import (
    conclusion,
    describe_in_run,
    evaluation_rows,
    even_batch_size,
    figures,
    held_out_split,
)
from agentenv_trl.recipe.live_report import LiveReport
from agentenv_trl.recipe.options import SCRATCH, Options
from agentenv_trl.recipe.plan import MEMORY_CHECK, NoRoomForVllmError, Plan, Rollouts, TeacherUse, measure_prompts
from agentenv_trl.recipe.policy import describe_policy, follow_moved_model, load_policy, save_policy
from agentenv_trl.recipe.progress import close_trackers, open_trackers, plot_rewards, quieten
from agentenv_trl.recipe.ranks import for_next_trainer, keep_process_group
from agentenv_trl.recipe.scratch import scratch_model, scratch_tokenizer
from agentenv_trl.recipe.teacher import Teacher
from agentenv_trl.recipe.warm_start import WarmStart
from agentenv_trl.runs.as_trained import limits_of
from agentenv_trl.runs.games import write_games
from agentenv_trl.runs.summaries import write_summary
from agentenv_trl.trl.checkpoints import STATE, step_of
from agentenv_trl.utils.trl_helpers import vllm_handles

_TRACKERS = {"clearml", "comet_ml", "dvclive", "mlflow", "swanlab", "tensorboard", "trackio", "wandb"}


class Run:
    """Trains on `env`. The warm start learns from the options' teacher and traces, or else from an expert.

    That expert is the one of `expert_env`, which is `env` unless given.
    """

    def __init__(self, env: AgentEnv, options: Options, config: Any, expert_env: AgentEnv | None = None) -> None:
        self.env, self.options, self.config = env, options, config
        self._ranks = PartialState(cpu=config.use_cpu)
        identity = folder.identify(env, expert_env or env, options, config)
        folder.claim_folder(options, config, identity)
        self.folder = Path(config.output_dir)
        folder.move_traces(env, options, self.folder)
        self._report = LiveReport(env, self.folder, writes=self._ranks.is_main_process)
        os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
        if "trackio" in config.report_to:  # Trackio reads this when it is imported, which TRL's trainer does.
            os.environ.setdefault("TRACKIO_DIR", str(self.folder.resolve() / "trackio"))
        for tracker in _TRACKERS & {*config.report_to} - {*get_available_reporting_integrations()}:
            raise SetupError(f"--report_to {tracker} needs that package. Run `pip install {tracker}`.")
        self._vllm_problem, self._fell_back = vllm_problem(), False
        self._descriptions: dict[str, tuple[Any, Any]] = {}
        if options.from_scratch:
            transformers.logging.disable_progress_bar()  # Loading and saving take no time.
        self._before_vllm = rendezvous(), torch.distributed.is_initialized()
        self._checkpoint = checkpoint_to_resume(config, self.say)
        self.summary = folder.open_summary(options, config, identity, self._checkpoint, self.say)
        self.summary |= {"plan": None, "limits": limits_of(env.suites)}
        self.summary["training_splits"] = {suite.name: suite.settings.split for suite in env.suites}
        self._teacher = Teacher(options, config, identity, self.summary, self.say) if options.teacher else None
        self._warm_start = WarmStart(
            env,
            expert_env or env,
            self._teacher,
            options,
            config,
            identity,
            self._plan,
            self.summary,
            self._save_summary,
            self.say,
        )
        self._ranks.wait_for_everyone()
        if self._ranks.is_main_process:
            follow_moved_model(self.folder, options.model_name_or_path)
        self._ranks.wait_for_everyone()
        self._announce()
        self._name_eval_splits()
        self._save_summary()

    def _announce(self) -> None:
        if self.options.from_scratch:
            why = "" if torch.cuda.is_available() else "No GPU in use. "
            self.say(f"{why}This is a demonstration: a tiny policy is trained from scratch. --model names a real one.")
        elif self.config.use_cpu:
            how = "at sizes too small to learn much" if 0 < self.config.max_steps < 10 else "on the CPU"
            self.say(f"No GPU in use: {self.options.model_name_or_path} runs {how}.")
            self.say(f"It has {torch.get_num_threads()} of {os.cpu_count()} cores. OMP_NUM_THREADS sets how many.")
        if self.config.n_gpu > 1 and "device_map" not in (self.config.model_init_kwargs or {}):
            self.say(
                f"Training on one of {self.config.n_gpu} GPUs. To use all, run `agentenv-trl train`, or start a script "
                "with `accelerate launch --multi_gpu`."
            )
        self.say(f"Writing to {self.folder}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, frames: Any) -> None:
        """Let go of the model and of vLLM, so that a notebook's next cell has the GPU."""
        is_signal = isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128
        if (is_signal or isinstance(error, KeyboardInterrupt)) and self._ranks.is_main_process:
            logger.warning("Stopped. %s", folder.how_to_go_on(self.config))
        if isinstance(error, KeyboardInterrupt | torch.OutOfMemoryError):
            traceback.clear_frames(frames)  # A notebook keeps its last traceback, whose frames hold the model.
        if trainer := vars(self).pop("trainer", None):
            close_trackers(trainer)
            if trainer.use_vllm:
                if self._ranks.num_processes > 1:
                    keep_process_group(vllm_handles(trainer.vllm_generation)[1])
                stop_vllm(trainer.vllm_generation, *self._before_vllm)
            trainer.accelerator.free_memory()  # DeepSpeed's engine would otherwise keep the model.
        del trainer
        free_memory()
        self._report.close()

    def say(self, text: str) -> None:
        self._ranks.print(text, flush=True)

    def _watch(self) -> None:
        if path := self._report.start():
            self.say(f"Watch the run: {path}")

    def all_steps(self, skip_checks: Collection[str] = ()) -> None:
        self.check(skip_checks)
        self.evaluate_base()
        self.warm_start()
        self.evaluate("before")
        self.train()
        self.evaluate("after")
        self.report()

    def check(self, skip: Collection[str] = ()) -> None:
        """The quick checks of the world, before any model loads."""
        findings = check(self.env, quick=True, skip={*skip, *(self.options.skip_checks or ())} - {MEMORY_CHECK})
        if late := [f"{finding.world} {finding.name}" for finding in findings if finding.cause == OUT_OF_TIME]:
            self.say(f"Not checked: {', '.join(late)}. {OUT_OF_TIME}")
        try:
            findings.raise_if_failed()
        except SetupError as error:
            raise SetupError(f"{error}\nTo train all the same, pass --skip_checks NAME.") from None
        if any(finding.cause == NEEDS_VISION for finding in findings):
            model_config, tokenizer = self._described()
            Vision(tokenizer, model_config).require()

    def evaluate_base(self) -> None:
        """Play a few games with the model as it comes. This never starts vLLM, whose memory the warm start needs."""
        if self.options.base_games and self._warm_start.is_needed:
            self._settle_budget(self._plan().config)  # It plays with that of the later evaluations.
            config = self._sizes(use_vllm=False).config
            config.report_to, config.push_to_hub, config.beta = [], False, 0.0
            config = for_next_trainer(config)
            trainer = self._make_trainer(*self._policy(), config)
            trainer.off_the_record = True
            self._evaluate(trainer, "base", self.options.base_games)
            trainer.accelerator.free_memory()
            del trainer
            free_memory()

    def warm_start(self) -> None:
        """Supervised training on good games, so that the model wins often enough for GRPO to see it."""
        self._watch()
        if self._warm_start.is_made:
            self.say(f"Warm start: using {self._warm_start.path}")
        elif self._warm_start.is_needed:
            self._settle_budget((plan := self._plan()).config)
            self._warm_start.make(plan, self._described, self._policy)
            free_memory()

    def evaluate(self, name: str) -> dict[str, Any]:
        """Play `eval_games` games, sampled as in training, and keep the figures under `name` in the summary."""
        finished = folder.is_finished(self.summary, self.config, self._checkpoint)
        if self._checkpoint and name in self.summary and (name == "before" or (name == "after" and finished)):
            self.say(f"{describe_in_run(name, self.summary[name], self.folder)}\n  These games were played earlier.")
        else:
            self._evaluate(self.trainer, name, self.options.eval_games)
        return dict(self.summary[name])

    def train(self) -> None:
        """GRPO, from the last checkpoint if there is one. The model is saved in the output folder."""
        self._watch()
        self._checkpoint = checkpoint_to_resume(self.config)
        if not folder.is_finished(self.summary, self.config, self._checkpoint):
            self.summary.pop("after", None)  # It is of other weights than those that will be saved.
        trainer = self.trainer  # Making it prints the plan.
        if self._checkpoint and self._has_all_steps:
            self.say(f"GRPO: {self._checkpoint} has all its steps")
            load_without_training(trainer, self._checkpoint)
        else:
            self.say(f"GRPO: resuming from {self._checkpoint}" if self._checkpoint else "GRPO")
            self._record_step_size()
            open_trackers(trainer)
            trainer.train(resume_from_checkpoint=self._checkpoint)
        with drafting(self.folder, self.config.should_save) as draft:
            save_policy(trainer, draft)
            if self._ranks.is_main_process:
                trainer.state.save_to_json(str(draft / STATE))
        steps = trainer.state.global_step
        best = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
        self.summary |= {"steps": steps, "result_step": step_of(best) if best else steps}
        self._save_summary()
        with writing(self.folder / "README.md"):  # An adapter came with peft's blank card, which replaced TRL's.
            trainer.create_model_card(model_name=self.folder.resolve().name)

    @property
    def _has_all_steps(self) -> bool:
        return bool(self._checkpoint and 0 < self.config.max_steps <= step_of(self._checkpoint))

    def _record_step_size(self) -> None:
        """The plan depends on the card and on vLLM, so a resumed run's steps may differ although no setting does."""
        now = self.trainer.args.generation_batch_size
        if (
            self._checkpoint
            and (earlier := self.summary.get("rollouts_per_step", self.config.generation_batch_size)) != now
        ):
            change = f"a step played {earlier} rollouts, now {now}"
            self.say(f"Until this checkpoint {change}. To keep its size, set --gradient_accumulation_steps yourself.")
            entry = {"until_step": step_of(self._checkpoint), "changes": [change]}
            self.summary["earlier"] = [*self.summary.get("earlier", ()), entry]
        self.summary["rollouts_per_step"] = now
        self._save_summary()

    def report(self) -> Path | None:
        """Write the reward plot and the report, and print where they are."""
        self._ranks.wait_for_everyone()
        if not self._ranks.is_main_process:
            return None
        with writing(plot := self.folder / "reward.png"):
            plot_rewards(self.trainer.state.log_history, self.summary, plot)
        if "trackio" in self.config.report_to:
            self.say(f"Curves: TRACKIO_DIR={sys.modules['trackio'].TRACKIO_DIR} trackio show")
        self.say(f"Model, summary.json and reward.png: {self.folder}")
        self.say(f"To serve the model: agentenv-trl export {shlex.quote(str(self.folder))} --output FOLDER")
        if self._report.folder is None:
            self.say(f"For a report too, give the environment trace_dir={str(self.folder / 'traces')!r}.")
        if path := self._report.finish():
            self.say(f"Report: {path}")
        self.say(conclusion(self.folder))
        return path

    @cached_property
    def trainer(self) -> Any:
        """The `AgentGRPOTrainer`, on the warm-started model if there is one."""
        trainer = self._trainer_that_starts()
        self._settle_budget(trainer.args)
        return trainer

    def _trainer_that_starts(self) -> Any:
        config, policy = for_next_trainer(self._plan().config), self._policy()
        try:
            return self._make_trainer(*policy, config, self._distils)
        except (Exception, KeyboardInterrupt) as error:
            if config.use_vllm:
                stop_vllm(None, *self._before_vllm)
            alone = self._ranks.num_processes == 1  # Of several ranks, some might fall back and others not.
            if isinstance(error, SetupError | KeyboardInterrupt) or not (self._may_fall_back and alone):
                raise
            self._fall_back(f"{type(error).__name__}: {error}")
        del policy
        free_memory()
        config = for_next_trainer(self._plan().config)
        return self._make_trainer(*self._policy(), config, self._distils)

    @property
    def _distils(self) -> bool:
        """A run with no step left has no need of its teacher, whose server may be gone."""
        return bool(self._teacher and self._teacher.distils and not self._has_all_steps)

    def _plan(self) -> Plan:
        """Print the run's sizes, or refuse a run that cannot work. A notebook may change `config` between steps."""
        if self._uses_vllm and self._vllm_problem:
            self._fall_back(self._vllm_problem)
        try:
            plan = self._sizes(self._uses_vllm, self._teachers_use())
        except NoRoomForVllmError as error:
            self._fall_back(str(error))
            return self._plan()
        if plan.lines != self.summary.get("plan"):
            self.summary["plan"] = plan.lines
            self.say("\n  ".join([f"Plan for {self.options.model_name_or_path}:", *plan.lines]))
        return plan

    def _teachers_use(self) -> TeacherUse | None:
        if self._teacher is None:
            return None
        may_play, has_steps_left = not self._warm_start.is_made, not self._has_all_steps
        return self._teacher.use(self.env, lambda: self._described()[1], may_play, has_steps_left)

    def _sizes(self, use_vllm: bool, teacher: TeacherUse | None = None) -> Plan:
        config, settings = copy.copy(self.config), self.summary["settings"]
        chooses = folder.chooses_budget(self.options, config, self.env)
        if chooses and folder.BUDGET in settings:
            config.max_completion_length, chooses = settings[folder.BUDGET], False
        return Plan(self.options, config, *self._measures, use_vllm, teacher, chooses)

    def _settle_budget(self, planned: Any) -> None:
        """Once a model is about to play or to learn, the budget stays, whatever the card or the sampler."""
        self.summary["settings"][folder.BUDGET] = planned.max_completion_length
        self._save_summary()

    @cached_property
    def _measures(self) -> tuple[Any, int, Rollouts]:
        model_config, tokenizer = self._described()
        return model_config, *measure_prompts(self.env, Renderer.load(tokenizer, self.config.chat_template_kwargs))

    @property
    def _uses_vllm(self) -> bool:
        return self.config.use_vllm and not self._fell_back

    @property
    def _may_fall_back(self) -> bool:
        return self._uses_vllm and self.config.vllm_mode == "colocate" and self.options.vllm_fallback

    def _fall_back(self, reason: str) -> None:
        if not self._may_fall_back:
            raise SetupError(f"vLLM cannot start: {reason}")
        self.say(f"vLLM cannot start: {reason}\nUsing transformers' generation, which is several times slower.")
        self._fell_back = True

    @property
    def _start_from(self) -> str:
        return str(self._warm_start.path) if self._warm_start.is_made else self.options.model_name_or_path

    def _described(self) -> tuple[Any, Any]:
        if self._start_from == SCRATCH:
            return scratch_model(self._scratch_tokenizer).config, self._scratch_tokenizer
        if (name := self._start_from) not in self._descriptions:  # Each loading would repeat its warnings.
            self._descriptions = {name: describe_policy(name, self.config)}
        return self._descriptions[name]

    def _policy(self) -> tuple[Any, Any]:
        _, tokenizer = self._described()
        set_seed(self.config.seed)
        if self._start_from == SCRATCH:
            return scratch_model(tokenizer), tokenizer
        return load_policy(self._start_from, self.options, self.config, self._checkpoint), tokenizer

    @cached_property
    def _scratch_tokenizer(self) -> Any:
        return scratch_tokenizer(self._warm_start.games)

    def _make_trainer(self, model: Any, tokenizer: Any, config: Any, distils: bool = False) -> Any:
        from agentenv_trl.trl.trainer import AgentGRPOTrainer  # This imports vLLM and Trackio, so it comes late.

        config.model_init_kwargs = None  # The model is already loaded with them.
        rows, prompts = self.env.dataset, config.generation_batch_size // config.num_generations
        trainer = AgentGRPOTrainer(
            model=model,
            args=config,
            train_dataset=rows if self.env.is_endless else rows.repeat(math.ceil(prompts / len(rows))),
            eval_dataset=evaluation_rows(self.env, self.options.eval_games),
            processing_class=tokenizer,
            environment_factory=self.env.factory,
            sampler=self.options.sampler,
            fast_learning=self.options.fast_learning,
            adaptive_sampling=self.options.adaptive_sampling,
            refill=self.options.refill,
            world_weight=self.options.world_weight,
            teacher=self._teacher.source if self._teacher and distils else None,
            teacher_weight=self.options.teacher_weight,
            save_minutes=self.options.save_minutes,
        )
        trainer.run_id = self.summary["run_id"]
        trainer.add_callback(GivenSettings())
        quieten(trainer)
        return trainer

    def _name_eval_splits(self) -> None:
        splits = {suite.name: held_out_split(suite) for suite in self.env.suites}
        if lacking := [name for name, split in splits.items() if split is None]:
            self.say(f"{', '.join(lacking)}: there is no eval split, so the evaluations play the training tasks.")
        self.summary["eval_split"] = ", ".join(dict.fromkeys(split or "train" for split in splits.values()))

    def _evaluate(self, trainer: Any, name: str, games: int) -> None:
        self._watch()
        open_trackers(trainer)
        set_seed(self.config.seed + self._ranks.process_index)
        trainer.args.per_device_eval_batch_size = even_batch_size(trainer.args, games)
        metrics = trainer.evaluate(evaluation_rows(self.env, games))
        self.summary[name] = figures(metrics | trainer.state.log_history[-1], trainer.evaluated)
        self.summary[name]["played_with"] = {  # An export has these figures only if it has these weights.
            "vllm": bool(trainer.use_vllm),
            "dtype": str(trainer.model.dtype).removeprefix("torch."),
            "quantised": bool(getattr(trainer.model, "is_quantized", False)),
        }
        if self._ranks.is_main_process:
            write_games(self.folder, name, trainer.evaluated)
        self._save_summary()
        self.say(describe_in_run(name, self.summary[name], self.folder))

    def _save_summary(self) -> None:
        if self._ranks.is_main_process:
            write_summary(self.folder, self.summary)
