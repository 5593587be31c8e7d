"""A run's teacher. Any model can play games for the warm start, and one with the student's tokens is also distilled."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from accelerate import PartialState
from accelerate.utils import gather_object, patch_environment
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from agentenv_trl.chat.models import base_model, load_config_and_tokenizer, load_model
from agentenv_trl.core.errors import SetupError, WorldError
from agentenv_trl.core.hosts import is_loopback
from agentenv_trl.core.outcome import Ending
from agentenv_trl.env import AgentEnv
from agentenv_trl.inspect.evaluation.players import Player, choose_player
from agentenv_trl.inspect.evaluation.running import Job, play_jobs, seed_of
from agentenv_trl.recipe.best_games import TrainingTasks, is_played_out
from agentenv_trl.recipe.engine import free_memory
from agentenv_trl.recipe.folder import BUDGET, with_siblings, without_secrets
from agentenv_trl.recipe.options import Options
from agentenv_trl.recipe.plan import Plan, TeacherUse
from agentenv_trl.recipe.trainable import weights_dtype
from agentenv_trl.rollout.health import TooManyFaultsError
from agentenv_trl.rollout.served_policy import SamplingSettings
from agentenv_trl.rollout.suite import declared_images
from agentenv_trl.runs.as_trained import as_trained
from agentenv_trl.runs.identity import Identity
from agentenv_trl.runs.trace_reader import Trace, read_traces, trace_files
from agentenv_trl.runs.trace_writer import TEACHER_GAMES, TraceWriter
from agentenv_trl.runs.user_code import digest

_GAMES_AT_ONCE = 16
_USUAL_BUDGET = 4096  # A server must be given some limit, also where the student has none.
_HOW_TO_REACH = (
    "For --teacher, name the model after a `#`, as in https://HOST/v1#MODEL. A key goes in OPENAI_API_KEY, and for any "
    "provider but OpenAI, OPENAI_BASE_URL must hold its URL too."
)


class Teacher:
    def __init__(
        self, options: Options, config: Any, identity: Identity, summary: dict[str, Any], say: Callable[[str], None]
    ) -> None:
        self._options, self._config, self._identity, self._say = options, config, identity, say
        self.source = os.fspath(options.teacher or "")
        self.name: str = without_secrets(self.source)
        self.is_served = self.source.lower().startswith(("http://", "https://"))
        who = {"name": self.name, "weights": identity.teacher_weights}
        earlier = summary.get("teacher", {})
        if earlier.get("name") != self.name or identity.teacher_weights not in (None, earlier.get("weights")):
            summary["teacher"] = who
        self._record = summary["teacher"]

    @property
    def distils(self) -> bool:
        """This is known once `use` has been called."""
        return bool(self._options.teacher_weight) and self._record["why_not_distillable"] is None

    def use(self, env: AgentEnv, tokenizer: Callable[[], Any], may_play: bool, has_steps_left: bool) -> TeacherUse:
        """What it is good for is found out once. A resumed run must not stop distilling because a server is amiss."""
        if self._options.teacher_weight and "why_not_distillable" not in self._record:
            self._record["why_not_distillable"] = self._why_not_distillable(env, tokenizer())
        why_not = self._record["why_not_distillable"] if self._options.teacher_weight else "--teacher_weight is 0"
        if self.is_served:
            return TeacherUse(self.name, why_not)
        plays = may_play and self._options.warm_start_steps and self._options.teacher_games
        is_loaded = why_not is None and has_steps_left and not self._shares_the_students_weights()
        return TeacherUse(self.name, why_not, *(self._model_config if each else None for each in (plays, is_loaded)))

    def _why_not_distillable(self, env: AgentEnv, tokenizer: Any) -> str | None:
        from agentenv_trl.trl.distillation.loss import why_not_distillable  # This imports vLLM, so it comes late.

        if self.is_served and any(map(declared_images, env.suites)):
            return "a server cannot score a rollout's images"
        with self._explaining_errors():
            try:
                return why_not_distillable(self.source, tokenizer, self._config.trust_remote_code)
            except WorldError as error:
                fix = "Try again. If this server only chats, pass --teacher_weight 0."
                raise SetupError(f"The teacher did not score a text: {error}\n{fix}") from None

    @cached_property
    def _model_config(self) -> Any:
        return load_config_and_tokenizer(self.source)[0]

    def _shares_the_students_weights(self) -> bool:
        """Whether it is an adapter on the student's base, which the trainer lays beside the student's own."""
        student, config = self._options.model_name_or_path, self._config
        is_sharded = config.fsdp or config.deepspeed_plugin or config.distributed_state.distributed_type == "FSDP"
        if is_sharded or not self._options.use_peft or self._options.from_scratch:
            return False
        base = base_model(self.source)
        return base is not None and os.path.realpath(base) == os.path.realpath(base_model(student) or student)

    def play(self, tasks: TrainingTasks, games: int, stored: Sequence[Trace], plan: Plan | None) -> list[Trace]:
        """Play what is missing of that many games, each rank its share. Return them all, and the `stored` ones."""
        config, ranks = plan.config if plan else self._config, PartialState()
        budget, template = config.max_completion_length or _USUAL_BUDGET, config.chat_template_kwargs or {}
        sampling = SamplingSettings(budget, config.temperature, True, template, config.top_p, config.repetition_penalty)
        if trained := as_trained(self.source):  # It keeps the student's budget where that is the larger.
            sampling = SamplingSettings(max(budget, trained.pop(BUDGET, 0)), **trained)
        with self._explaining_errors():
            player = self._player(sampling)
        key = self._key(player, sampling)
        folder = Path(config.output_dir, TEACHER_GAMES, f"{key}-{sampling.max_completion_length}")
        # With another budget, a game that ran out of tokens may end otherwise. All others would be paid for twice.
        played = [
            trace
            for trace in self._with_kept(stored, key)
            if trace.path.parent.name.startswith(key)
            and (trace.path.parent.name == folder.name or trace.ending != Ending.TOKEN_BUDGET)
        ]
        jobs = _missing(tasks, games, played, TraceWriter(folder), config.seed)
        earlier = f" {games - len(jobs):,} were played earlier." if len(jobs) < games else ""
        self._say(f"The teacher plays {len(jobs):,} games, which are kept in {folder}.{earlier}")
        ranks.wait_for_everyone()  # All ranks count before one writes.
        for suite in tasks.env.suites if jobs else ():
            suite.prepare(afresh=True)  # Workers are forked before the teacher's weights load.
        mine = jobs[ranks.process_index :: ranks.num_processes]
        at_once = _GAMES_AT_ONCE
        if plan and not self.is_served:  # The plan counts its memory at the student's budget.
            at_once = max(1, plan.teachers_batch * budget // sampling.max_completion_length)
        shown = ranks.is_main_process and not config.disable_tqdm
        with self._explaining_errors():
            results = play_jobs(player, mine, at_once, (games - len(jobs)) // ranks.num_processes, shown)
        free_memory()
        counts = player.tokens + Counter(unscored=sum(result.fault is not None for result in results))
        total = sum(gather_object([counts]), Counter[str]())
        if jobs:
            self._record["last_played"] = {"games": len(jobs), "read": total["read"], "written": total["written"]}
            tokens = f"read {total['read']:,} tokens and wrote {total['written']:,}"
            unscored = f" {total['unscored']:,} games went unscored." if total["unscored"] else ""
            self._say(f"The teacher {tokens if total['written'] else 'reported no tokens'}.{unscored}")
        return self._with_kept(stored, key)

    def _player(self, sampling: SamplingSettings) -> Player:
        if not self.is_served:
            return choose_player(None, self.source, None, None, None, sampling, load=self._load)
        address, _, model = self.source.partition("#")
        # Those keywords are the student's. A provider that does not know them plays without.
        return choose_player(None, model, None, address, None, sampling, optional=["chat_template_kwargs"])

    def _load(self, name: str) -> Any:
        """Ranks play apart, so each needs whole weights. The next trainer's settings turn the sharding on again."""
        unset_hf_deepspeed_config()
        dtype, device = weights_dtype(True, self._config), self._config.device
        with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            return load_model(name, dtype=dtype, trust_remote_code=self._config.trust_remote_code).to(device)

    def _key(self, player: Player, sampling: SamplingSettings) -> str:
        """It names this teacher in these worlds. Each trace names its own task, so the tasks may change."""
        address = self.name.partition("#")[0].rstrip("/") if self.is_served else ""
        # A server on this machine often gets another port at each start, so it is known by its model's name alone.
        who = self._identity.teacher_weights or [
            player.name,
            "" if is_loopback(urlsplit(address).hostname or "") else address,
        ]
        worlds = {
            world: sorted(part for part in parts.items() if not part[0].endswith((" tasks", "the dataset")))
            for world, parts in self._identity.worlds.items()
        }
        return digest([who, worlds, asdict(sampling) | {"max_completion_length": None}]).removeprefix("#")

    def _with_kept(self, stored: Sequence[Trace], key: str) -> list[Trace]:
        """`stored`, and this teacher's games in the folders of this command's runs. Each comes once."""
        runs = with_siblings(self._options, Path(self._config.output_dir))
        folders = [each for run in runs for each in (run / TEACHER_GAMES).glob(f"{key}-*") if trace_files(each)]
        traces = [*stored, *(trace for each in folders for trace in read_traces(each))]
        return list({(trace.run, trace.time, trace.task_id): trace for trace in traces}.values())

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """The client's and the monitor's messages speak of `eval` and of a world."""
        try:
            yield
        except SetupError as error:
            error.add_note(_HOW_TO_REACH if self.is_served else f"This concerns --teacher {self.name}.")
            raise
        except TooManyFaultsError as error:
            error.add_note("The teacher was playing. Its games so far are kept, so give the same command again.")
            raise


def _missing(tasks: TrainingTasks, games: int, played: Sequence[Trace], writer: TraceWriter, seed: int) -> list[Job]:
    """The tasks take turns, and a turn that any run played out is not played again. Those come first in a round."""
    if not (rows := list(tasks)):
        raise SetupError("Every training task is also a held-out task, so the teacher has none to play. Split them.")
    have = {((trace.world, trace.task_digest), trace.rollout) for trace in played if is_played_out(trace)}
    recording = {suite: suite.renamed(suite.prefix, writer) for suite in tasks.env.suites}
    jobs, turns = list[Job](), Counter[tuple[str, str]]()
    for left in range(games, 0, -len(rows)):
        unplayed = []
        for suite, task, task_key in rows:
            number = turns[key := (suite.name, task_key)]
            turns[key] += 1
            if (key, number) not in have:
                unplayed.append(Job(recording[suite], task, seed_of(f"{seed}-{key}-{number + 1}"), number))
        jobs += unplayed[: max(0, left - (len(rows) - len(unplayed)))]
    return jobs
