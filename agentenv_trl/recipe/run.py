"""The steps of a training run. Each is skipped or resumed if the output folder already holds it."""

import copy
import gc
import importlib.util
import itertools
import math
import os
import random
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from accelerate import PartialState
from transformers import TrainerState, set_seed

from agentenv_trl.core.errors import SetupError
from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect.checks import check
from agentenv_trl.inspect.checks.probe import OUT_OF_TIME
from agentenv_trl.inspect.reports import report
from agentenv_trl.recipe import folder
from agentenv_trl.recipe.options import Options
from agentenv_trl.recipe.policy import load_policy, load_weights, supervise
from agentenv_trl.recipe.progress import plot_rewards, quieten
from agentenv_trl.recipe.scratch import play_at_random, scratch_model, scratch_tokenizer
from agentenv_trl.tasks.rows import HELD_OUT_SPLITS
from agentenv_trl.trl.trainer import AgentGRPOTrainer
from agentenv_trl.trl.warm_start import Conversation, expert_games, sft_dataset


class Run:
    """Trains on `env`. The warm start learns from the expert of `teacher`, which is `env` unless given."""

    def __init__(self, env: AgentEnv, options: Options, config: Any, teacher: AgentEnv | None = None) -> None:
        self.env, self.options, self.config = env, options, config
        self.folder = Path(config.output_dir)
        self._teacher = teacher or env
        os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
        if options.from_scratch:
            transformers.logging.disable_progress_bar()  # loading and saving take no time
        self._ranks = PartialState(cpu=config.use_cpu)
        self._checkpoint = folder.checkpoint_to_resume(config)
        self._warm_start = self.folder / "warm_start"
        earlier = folder.read_summary(self.folder) if self._checkpoint or self._warm_start.exists() else {}
        self.summary: dict[str, Any] = {**earlier, "settings": folder.defining_settings(options, config)}
        self._ranks.wait_for_everyone()
        self._save_summary()
        self._announce()

    def _announce(self) -> None:
        if self.options.from_scratch:
            why = "" if torch.cuda.is_available() else "No GPU found. "
            self.say(f"{why}This is a demonstration: a tiny policy is trained from scratch. --model names a real one.")
        elif self.config.use_cpu:
            self.say(f"No GPU in use: {self.options.model_name_or_path} runs at sizes too small to learn much.")
            if self._ranks.num_processes == 1:  # `accelerate launch` allows one thread, which suits only a tiny model
                torch.set_num_threads(_cores())
        self.say(f"Writing to {self.folder}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Let go of the model and of vLLM, so that a notebook's next cell has the GPU."""
        vars(self).pop("trainer", None)
        _free_memory()

    def say(self, text: str) -> None:
        self._ranks.print(text, flush=True)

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
        findings = check(self.env, quick=True, skip=[*skip, *(self.options.skip_checks or ())])
        if late := [f"{finding.world} {finding.name}" for finding in findings if finding.cause == OUT_OF_TIME]:
            self.say(f"Not checked: {', '.join(late)}. {OUT_OF_TIME}")
        try:
            findings.raise_if_failed()
        except SetupError as error:
            raise SetupError(f"{error}\nTo train all the same, pass --skip_checks NAME.") from None

    def evaluate_base(self) -> None:
        """Play a few games with the model as it comes. This never starts vLLM, whose memory the warm start needs."""
        if self.options.base_games and self._needs_warm_start:
            config = copy.copy(self.config)
            config.use_vllm, config.report_to, config.push_to_hub, config.beta = False, [], False, 0.0
            config.generation_kwargs = None if self.config.use_vllm else config.generation_kwargs
            trainer = self._make_trainer(*self._base_policy(), config)
            trainer.off_the_record = True
            self._evaluate(trainer, "base", self.options.base_games)
            del trainer
            _free_memory()

    def warm_start(self) -> None:
        """Supervised training on the expert's games, so that the model wins often enough for GRPO to see it."""
        if self._warm_start.exists():
            self.say(f"Warm start: using {self._warm_start}")
        elif self._needs_warm_start:
            self.say(f"Warm start: {self.options.warm_start_steps} steps on {len(self._games)} games")
            model, tokenizer = self._base_policy()
            dataset = sft_dataset(self._games, tokenizer, self.config.chat_template_kwargs)
            loss = supervise(model, tokenizer, dataset, self.options, self.config, self._warm_start)
            self.summary["warm_start"] = {"games": len(dataset), "loss": loss}
            self._save_summary()
            del model
            _free_memory()

    @property
    def _needs_warm_start(self) -> bool:
        return bool(self.options.warm_start_steps and not self._warm_start.exists() and self._games)

    def evaluate(self, name: str) -> dict[str, Any]:
        """Play `eval_games` games, sampled as in training, and keep the figures under `name` in the summary."""
        if name == "before" and self._checkpoint and name in self.summary:
            self._say_figures(name)
        else:
            self._evaluate(self.trainer, name, self.options.eval_games)
        return dict(self.summary[name])

    def train(self) -> None:
        """GRPO, from the last checkpoint if there is one. The model is saved in the output folder."""
        self._checkpoint = folder.checkpoint_to_resume(self.config)
        state = self._checkpoint and TrainerState.load_from_json(Path(self._checkpoint, "trainer_state.json"))
        if state and 0 < self.config.max_steps <= state.global_step:  # resuming would take one step too many
            self.say(f"GRPO: {self._checkpoint} has all its steps")
            load_weights(self.trainer.model, Path(str(self._checkpoint)))
            self.trainer.state = state
        else:
            self.say(f"GRPO: resuming from {self._checkpoint}" if self._checkpoint else "GRPO")
            self.trainer.train(resume_from_checkpoint=self._checkpoint)
        self.trainer.save_model(str(self.folder))
        self.trainer.save_state()
        self.summary["steps"] = self.trainer.state.global_step
        self._save_summary()

    def report(self) -> Path | None:
        """Write the reward plot and the report, and print where they are."""
        self._ranks.wait_for_everyone()
        if not self._ranks.is_main_process:
            return None
        plot_rewards(self.trainer.state.log_history, self.summary, self.folder / "reward.png")
        self.say(f"Model, summary.json and reward.png: {self.folder}")
        if not any(source.recorder for source in self.env.sources):
            self.say(f"For a report too, give the environment trace_dir={str(self.folder / 'traces')!r}.")
            return None
        path = report(self.folder)
        self.say(f"Report: {path}")
        return path

    @cached_property
    def trainer(self) -> AgentGRPOTrainer:
        """The GRPO trainer, on the warm-started model if there is one."""
        config = self.config
        alone = config.use_vllm and config.vllm_mode == "colocate" and self.options.vllm_fallback
        if alone and importlib.util.find_spec("vllm") is None:
            self._fall_back('it is not installed (pip install "trl[vllm]")')
        elif alone and self._ranks.num_processes == 1:  # of several ranks, some might fall back and others not
            policy = self._policy()
            try:
                return self._make_trainer(*policy, config)
            except SetupError:
                raise
            except Exception as error:
                self._fall_back(f"{type(error).__name__}: {error}")
            del policy
            _free_memory()
        return self._make_trainer(*self._policy(), config)

    def _fall_back(self, reason: str) -> None:
        self.say(f"vLLM cannot start: {reason}\nUsing transformers' generation, which is several times slower.")
        self.config.use_vllm = False

    def _policy(self) -> tuple[Any, Any]:
        return (
            load_policy(self._warm_start, self.options, self.config)
            if self._warm_start.exists()
            else self._base_policy()
        )

    def _base_policy(self) -> tuple[Any, Any]:
        if not self.options.from_scratch:
            return load_policy(self.options.model_name_or_path, self.options, self.config)
        set_seed(self.config.seed)
        return scratch_model(self._scratch_tokenizer), self._scratch_tokenizer

    @cached_property
    def _scratch_tokenizer(self) -> Any:
        return scratch_tokenizer(self._games)

    @cached_property
    def _games(self) -> list[Conversation]:
        options = self.options
        used = options.warm_start_steps * options.warm_start_batch_size * self._ranks.num_processes
        count = min(options.warm_start_games, max(used, 200 * options.from_scratch))
        backends = {source.name: source.backend for source in self._teacher.sources}
        if lacking := [name for name, backend in backends.items() if not backend.has_expert]:
            instead = "learns random calls, for their format" if options.from_scratch else "is skipped"
            self.say(f"{', '.join(lacking)}: no expert, so the warm start there {instead}.")
        if len(lacking) == len(backends) and not options.from_scratch:
            return []
        stand_in = play_at_random if options.from_scratch else None
        return expert_games(self._teacher, count, seed=self.config.seed, stand_in=stand_in)

    def _make_trainer(self, model: Any, tokenizer: Any, config: Any) -> AgentGRPOTrainer:
        config = copy.copy(config)
        config.model_init_kwargs = None  # the model is already loaded with them
        prompts = config.generation_batch_size // config.num_generations
        trainer = AgentGRPOTrainer(
            model=model,
            args=config,
            train_dataset=self.env.dataset.repeat(math.ceil(prompts / len(self.env.dataset))),
            eval_dataset=self._eval_rows(self.options.eval_games),
            processing_class=tokenizer,
            environment_factory=self.env.factory,
        )
        quieten(trainer)
        return trainer

    @cached_property
    def _eval_split(self) -> Any:
        splits = {task.split for task in self.env.tasks.values()}
        name = next((split for split in HELD_OUT_SPLITS if split in splits), None)
        if name is None:
            self.say("There is no eval split, so the evaluations play the training tasks.")
        self.summary["eval_split"] = name or "train"
        return self.env.dataset if name is None else self.env.dataset_for(name)

    def _eval_rows(self, games: int) -> Any:
        """The same games each time, shared equally among the worlds of a mix."""
        worlds: dict[str, list[int]] = {}
        for index, task_id in enumerate(self._eval_split["task_id"]):
            worlds.setdefault(self.env.find(task_id)[0].name, []).append(index)
        cycles = [itertools.cycle(random.Random(0).sample(rows, len(rows))) for rows in worlds.values()]
        return self._eval_split.select([next(cycles[game % len(cycles)]) for game in range(games)])

    def _evaluate(self, trainer: AgentGRPOTrainer, name: str, games: int) -> None:
        set_seed(self.config.seed + self._ranks.process_index)
        metrics = trainer.evaluate(self._eval_rows(games))
        logged = {**metrics, **trainer.state.log_history[-1]}
        figures = {key.removeprefix("eval_"): value for key, value in logged.items()}
        kept = {key: value for key, value in figures.items() if key.startswith(_KEPT) and not key.startswith("rewards")}
        self.summary[name] = {"games": games * trainer.num_generations_eval, "solve_rate": None, **kept}
        self._save_summary()
        self._say_figures(name)

    def _say_figures(self, name: str) -> None:
        figures = self.summary[name]
        shown = [key for key in figures if key.startswith("solve_rate") or key in ("reward", "unscored_rate")]
        text = "  ".join(f"{key} {figures[key]:.3f}" for key in shown if figures[key] is not None)
        self.say(f"{_TITLES.get(name, name)} ({figures['games']} games): {text}")

    def _save_summary(self) -> None:
        if self._ranks.is_main_process:
            folder.write_summary(self.folder, self.summary)


_TITLES = {"base": "Before the warm start", "before": "Before GRPO", "after": "After GRPO"}
_KEPT = ("solve_rate", "reward", "unscored_rate", "malformed_call_rate", "no_call_rate", "out_of_tokens_rate", "world/")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
