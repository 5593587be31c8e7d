"""Plays one of Harbor's tasks in a sandbox, and runs its tests for the verdict."""

import contextlib
import posixpath
import random
import tempfile
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from agentenv_trl.backends.harbor.config import Healthcheck, Network, resolved
from agentenv_trl.backends.harbor.folders import Container, TaskFolder
from agentenv_trl.backends.harbor.programs import programs_called
from agentenv_trl.backends.harbor.rewards import RewardChoice, score_of
from agentenv_trl.backends.harbor.solution import solution_commands
from agentenv_trl.core.errors import CrashError, SetupError, WorldError, logger
from agentenv_trl.core.score import Score
from agentenv_trl.core.signatures import tool
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import Move, attach
from agentenv_trl.kit.sandbox import Output, Sandbox, SandboxWorld
from agentenv_trl.kit.sandbox.images import Image

_MB = 2**20
_DEFAULT_SECONDS = 600
_SOLUTION_TRIES = 2
_ARTIFACTS = "/logs/artifacts"
_VERDICT = "chmod +x /tests/test.sh; /tests/test.sh"
# Harbor hands an ENTRYPOINT a command that sleeps. Ours first says that the entrypoint has done its work. One that
# never runs its command gets five seconds.
_START = f"""
mkdir -p /logs/agent /logs/verifier {_ARTIFACTS}
[ $# = 0 ] && exit
"$@" sh -c ': > /logs/.started; exec sleep 2147483647' > /dev/null 2>&1 &
tries=0
while [ ! -e /logs/.started ] && kill -0 $! && [ $((tries += 1)) -le 250 ]; do sleep 0.02; done
rm -f /logs/.started
"""
_PAID_FOR_NOTHING = (
    "%s: doing nothing earns %g on task %r, so that much of its reward is for no work. Mend its tests, or leave it "
    "out with `exclude`. `agentenv-trl check` names all such tasks."
)
_SOLUTION_FAILS = (
    "%s: the solution of task %r fails its tests, so we cannot tell whether the task asks for one of their programs to "
    "be replaced. If it does, no episode can win. Mend the solution, or leave the task out with `exclude`."
)

_Names = Annotated[tuple[str, ...], BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)]


class HarborOptions(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: Annotated[str, Field(min_length=1)] = "Harbor"
    exclude: _Names = ()
    skip_unsupported: bool = False
    network: bool = False
    private_hosts: _Names = ()
    pass_env: _Names = ()
    reward: RewardChoice = None


@dataclass
class TaskFacts:
    """What takes an episode of its own to find out. Each waits until a task needs it, so starting costs nothing."""

    replaced_by_solution: dict[str, set[str]] = field(default_factory=dict)
    tried_idle: set[str] = field(default_factory=set)


class HarborWorld(SandboxWorld):
    def __init__(
        self,
        folders: Mapping[str, TaskFolder],
        images: Mapping[Path | str, Image],
        options: HarborOptions,
        command_timeout: float | None,
        facts: TaskFacts,
    ) -> None:
        super().__init__()
        self._folders, self._images, self._options = folders, images, options
        self._command_timeout, self._facts = command_timeout, facts
        self._variables: dict[str, str] = {}

    def reset(self, task: Task) -> None:
        self._folder = self._folders[task.id]
        config = self._folder.config
        self._seconds_left = config.agent.timeout_sec
        self._start(self._folder.container, self._options.network and config.agent_network)

    @tool(timeout=24 * 3600)  # The sandbox keeps the time itself.
    def bash(self, command: str) -> str:
        """Run a command in a new shell, and see what it prints."""
        limits = [each for each in (self._command_timeout, self._seconds_left) if each is not None]
        output = self.sandbox.run(command, timeout=min(limits, default=_DEFAULT_SECONDS), env=self._variables)
        if self._seconds_left is not None:
            self._seconds_left -= output.seconds
            if self._seconds_left <= 0:  # Harbor, too, grades what an agent had done when its time ran out.
                self.finish()
        return str(output) or "(no output)"

    def score(self, reply: str) -> Score:
        score = self._verdict()
        if (score.reward or 0) > 0 and self._folder.id not in self._facts.tried_idle:
            self._facts.tried_idle.add(self._folder.id)
            self._warn_if_idling_pays()
        return score

    def expert(self, rng: random.Random) -> Generator[Move, str, None]:
        self._command_timeout = None  # A solution does the work of many commands in one.
        self._variables = self._solutions_variables()  # These may be secrets, so they stay out of the commands.
        for command in solution_commands(self._folder.path / "solution"):
            yield "bash", {"command": command}
        yield "Done."

    def _solutions_variables(self) -> dict[str, str]:
        return {"DEBIAN_FRONTEND": "noninteractive"} | resolved(
            self._folder.config.solution.env, self._options.pass_env
        )

    def _verdict(self) -> Score:
        if (container := self._folder.verifier_container) is not None:
            self._move_to(container)
            return self._run_tests()
        excepted = self._replaced_by_solution() if self._replaced() else ()
        return self._run_tests([path for path in self._programs if posixpath.basename(path) not in excepted])

    def _run_tests(self, programs: Sequence[str] = ()) -> Score:
        config = self._folder.config
        output = self.sandbox.verify(
            _VERDICT,
            files={} if self._folder.verifier_image else {"/tests": self._folder.path / "tests"},
            results="/logs/verifier",
            timeout=config.verifier.timeout_sec,
            env=resolved(config.verifier.env, self._options.pass_env),
            network=config.verifier_network,
            programs=programs,
        )
        if output.cut_off:
            raise CrashError(f"the tests were cut off: {output[-1000:]}", f"verifier_{output.cut_off}")
        return score_of(output.files, self._options.reward, str(output))

    @property
    def _programs(self) -> Sequence[str]:
        root = self._images[self._folder.container.image].root
        return programs_called(self._folder.path / "tests", root, self.sandbox.workdir, self.sandbox.env["PATH"])

    def _replaced(self) -> set[str]:
        """By name, since there are many ways to switch one program."""
        return set(map(posixpath.basename, self.sandbox.replaced(self._programs)))

    def _replaced_by_solution(self) -> set[str]:
        """This includes what the image's entrypoint replaces."""
        folder, known = self._folder, self._facts.replaced_by_solution
        if folder.id not in known:
            seconds, names = folder.config.agent.timeout_sec or _DEFAULT_SECONDS, set[str]()
            for _ in range(_SOLUTION_TRIES):  # A download may fail once.
                with self._second_world() as world, contextlib.suppress(CrashError):
                    for command in solution_commands(folder.path / "solution") if folder.has_solution else ():
                        world.sandbox.run(command, timeout=seconds, env=self._solutions_variables())
                    names |= world._replaced()
                    if not folder.has_solution or (world._run_tests().reward or 0) >= 1:
                        break
            else:
                logger.warning(_SOLUTION_FAILS, self._options.name, folder.id)
            known[folder.id] = names
        return known[folder.id]

    def _warn_if_idling_pays(self) -> None:
        # The episode has its reward, so no failure here may cost it that.
        with contextlib.suppress(CrashError, WorldError, SetupError, OSError), self._second_world() as world:
            if (reward := world._verdict().reward or 0) > 0:
                logger.warning(_PAID_FOR_NOTHING, self._options.name, reward, self._folder.id)

    @contextlib.contextmanager
    def _second_world(self) -> Iterator["HarborWorld"]:
        """The same task, as it begins."""
        with contextlib.closing(HarborWorld(self._folders, self._images, self._options, None, self._facts)) as world:
            attach(world, self._context)
            world.reset(self.task)
            yield world

    def _start(self, container: Container, network: Network) -> None:
        settings, image = container.settings, self._images[container.image]
        limits: dict[str, Any] = {
            "memory": max(settings.memory_mb or 2048, 32) * _MB,
            "disk": (settings.storage_mb or 10_240) * _MB,
            "processes": 512,
            "timeout": _DEFAULT_SECONDS,
        }
        variables = resolved(settings.env, self._options.pass_env)
        # A task may come from anyone, so only the user can open this machine and its neighbours to it.
        hosts: dict[str, Any] = {"network": network, "private_hosts": self._options.private_hosts}
        self.sandbox = Sandbox(image=image, env=variables, workdir=settings.workdir, **hosts, **limits)
        self.sandbox.run(["sh", "-c", _START, "sh", *image.entrypoint])
        if container.files is not None:
            self.sandbox.upload(container.files, self.sandbox.workdir)
        if settings.healthcheck is not None and (output := self._unhealthy(settings.healthcheck)) is not None:
            raise WorldError(f"the task's healthcheck failed: {output[-1000:]}", "healthcheck")

    def _unhealthy(self, check: Healthcheck) -> Output | None:
        """The last try's output, if no try passes. As in Docker, those in the start period are not counted."""
        counts_from, failures = time.monotonic() + check.start_period_sec, 0
        while True:
            counts = time.monotonic() >= counts_from
            if (output := self.sandbox.run(check.command, timeout=check.timeout_sec)).status == 0:
                return None
            if counts and (failures := failures + 1) >= check.retries:
                return output
            time.sleep(check.interval_sec if counts else check.start_interval_sec)

    def _move_to(self, container: Container) -> None:
        """Replace the sandbox with a fresh one, which gets only the task's artifacts."""
        sources = [_ARTIFACTS, *(each.source for each in self._folder.config.artifacts)]
        paths = dict.fromkeys(posixpath.normpath(posixpath.join(self.sandbox.workdir, each)) for each in sources)
        copies = {path: Path(tempfile.mkdtemp(dir=self.workspace), posixpath.basename(path)) for path in paths}
        self.sandbox.end_processes()
        for path, copy in copies.items():
            self.sandbox.download(path, copy.parent)
        found = [path for path, copy in copies.items() if copy.exists()]
        self.sandbox.close()
        self.lent_files = {}
        self._start(container, self._folder.config.verifier_environment.baseline_network)
        if found:
            self.sandbox.run(["rm", "-rf", "--", *found], cwd="/")
        for path in found:
            self.sandbox.upload(copies[path], path)
