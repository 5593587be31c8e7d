"""An agent that is any program. It plays in a sandbox, where it can reach only the endpoint."""

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Annotated, Any, Self, cast

from pydantic import BaseModel, ConfigDict, Field

from agentenv_trl.agent.endpoint_backend import EndpointBackend
from agentenv_trl.agent.episode import AgentEpisode, AgentSuite
from agentenv_trl.backends.command.lending import LentProgram, lend
from agentenv_trl.backends.command.programs import PROGRAMS, Program, ProgramSource, program_of
from agentenv_trl.backends.command.runner import ProgramRunner
from agentenv_trl.backends.local import staging
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.errors import DeadlineError, SetupError
from agentenv_trl.core.failures import Crash, Fault
from agentenv_trl.core.outcome import Ending, Outcome
from agentenv_trl.core.score import Score
from agentenv_trl.core.settings import Seconds, Settings
from agentenv_trl.core.signatures import accepts
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import Context, World
from agentenv_trl.kit.sandbox import Sandbox, SandboxWorld
from agentenv_trl.kit.sandbox.images import build_images

__all__ = ["PROGRAMS", "CommandBackend", "CommandOptions", "Program", "ProgramSource"]

Scorer = Callable[[Task, Sandbox, str], Any]

_ROOM_FOR_A_PROGRAM = {"memory": 2 << 30, "disk": 1 << 30, "processes": 1024}
_FILES_OF_A_RUN = 8
"""Three pipes to its sandbox, a listener, both ends of its connection and the server's, and one to spare."""


class CommandOptions(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    run_timeout: Seconds = 600
    name: Annotated[str, Field(min_length=1)] = "Command"
    env: dict[str, str] = {}
    runner_kwargs: dict[str, Any] | None = None
    """Its `workers` is the most programs that run at once."""


class ScoredByFunction(SandboxWorld):
    def __init__(self, scorer: Scorer, **sandbox_options: Any) -> None:
        super().__init__(**_ROOM_FOR_A_PROGRAM | sandbox_options)
        self._scorer = scorer

    def score(self, reply: str) -> Any:
        return self._scorer(self.task, self.sandbox, reply)


class CommandEpisode(AgentEpisode):
    """A program's work is scored whatever its exit status, since it also fails when the model runs out of turns."""

    _report = ""

    @property
    def _program(self) -> ProgramRunner:
        return cast(ProgramRunner, self._runner.world)

    def _settle(self, result: Score | Fault | Crash, may_have_timed_out: bool) -> None:
        output = self._program.output
        if self.turn and output is not None and not output.cut_off:
            self._end(self._trouble or Ending.FINISHED)
        elif self.turn and isinstance(result, Crash):
            self._lose(result)
        else:
            super()._settle(result, may_have_timed_out)

    def _lose(self, failure: Fault | Crash) -> None:
        has_own_limit = cast(CommandBackend, self._agent).task_timeout(self.task) is not None
        if self.turn and has_own_limit and failure.cause == DeadlineError.__name__:
            self._end(Ending.FINISHED)
        else:
            super()._lose(failure)

    async def _score(self) -> Score | None:
        if self._failure is None or self._failure.phase == "agent":
            await self._program.stop()
            self._report = self._program.report
        return await Episode._score(self)

    def _conclude(self, score: Score | None) -> Outcome:
        outcome = super()._conclude(score)
        return dataclasses.replace(outcome, reason="\n\n".join(filter(None, (outcome.reason, self._report))))


class CommandSuite(AgentSuite):
    episode_type = CommandEpisode


class CommandBackend(EndpointBackend):
    """The program plays each world that `make_world` gives, in that world's sandbox and in place of its tools.

    `timeout_of` gives a task's own time limit, if it has one. Its work is then scored as it stands.
    """

    suite_type = CommandSuite

    def __init__(
        self,
        agent: ProgramSource,
        make_world: Callable[[], SandboxWorld],
        options: CommandOptions,
        settings: Settings,
        tasks: Iterable[Task],
        timeout_of: Callable[[Task], float | None] | None = None,
    ) -> None:
        super().__init__(options.name, options.run_timeout, options.runner_kwargs, _FILES_OF_A_RUN)
        program = program_of(agent)
        self.program = dataclasses.replace(program, env={**program.env, **options.env})
        self._make_world, self._timeout_of, self._rule = make_world, timeout_of, settings.rule
        self._arguments = agent, make_world, options, settings, list(tasks), timeout_of

    @classmethod
    def scored_by(
        cls,
        score: Scorer,
        agent: ProgramSource,
        sandbox: Mapping[str, Any] | None,
        options: CommandOptions,
        settings: Settings,
        tasks: Iterable[Task],
    ) -> Self:
        if not accepts(score, ["task", "sandbox", "reply"], {}):
            raise SetupError(f"`score` must be a function `score(task, sandbox, reply)`, not {score!r:.80}.")
        if (image := (sandbox := dict(sandbox or {})).get("image")) is not None:
            build_images({str(image): image})
        return cls(agent, partial(ScoredByFunction, score, **sandbox), options, settings, tasks)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def definition(self) -> dict[str, Any]:
        made = self._make_world
        parts = {"program": list(self.program.argv), "world_kwargs": {"env": dict(self.program.env)}}
        if isinstance(made, partial) and made.func is ScoredByFunction:
            return parts | {"world": made.args[0], "sandbox": made.keywords}
        return parts

    def task_timeout(self, task: Task) -> float | None:
        return None if self._timeout_of is None else self._timeout_of(task)

    def run_timeout(self, task: Task) -> float | None:
        return self.task_timeout(task) or super().run_timeout(task)

    def make(self) -> World:
        world = self._make_world()
        is_bare = not world.sandbox_options.get("isolated", True)
        lent = LentProgram([self._installed]) if is_bare and self._installed else self._lent
        return ProgramRunner(world, self.program, lent, self.places, self._rule)

    def preparation(self, world: World, context: Context) -> Callable[[], object]:
        runner = cast(ProgramRunner, world)
        stage = staging(runner.world, context)

        def prepare() -> object:
            if stage is not None:
                stage()
            return runner.take_place()  # The executor awaits this on the loop.

        return prepare

    @cached_property
    def _installed(self) -> str | None:
        found = shutil.which(os.path.expanduser(self.program.argv[0]))
        return found and os.path.abspath(found)

    @cached_property
    def _lent(self) -> LentProgram | None:
        try:
            return None if self._installed is None else lend(self._installed)
        except OSError as error:
            raise SetupError(f"Cannot show the program {self.program.argv[0]!r} to a sandbox: {error}.") from None
