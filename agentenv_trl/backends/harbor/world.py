"""Plays one of Harbor's tasks in a sandbox, and runs its tests for the verdict."""

import posixpath
import random
import tempfile
import time
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from agentenv_trl.backends.harbor.config import Healthcheck, Network, resolved
from agentenv_trl.backends.harbor.folders import Container, TaskFolder
from agentenv_trl.backends.harbor.rewards import RewardChoice, score_of
from agentenv_trl.backends.harbor.solution import solution_commands
from agentenv_trl.core.errors import CrashError, WorldError
from agentenv_trl.core.score import Score
from agentenv_trl.core.signatures import tool
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import Move
from agentenv_trl.kit.sandbox import Output, Sandbox, SandboxWorld
from agentenv_trl.kit.sandbox.images import Image

_MB = 2**20
_DEFAULT_SECONDS = 600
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

_Names = Annotated[tuple[str, ...], BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)]


class HarborOptions(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: Annotated[str, Field(min_length=1)] = "Harbor"
    exclude: _Names = ()
    skip_unsupported: bool = False
    network: bool = False
    pass_env: _Names = ()
    reward: RewardChoice = None


class HarborWorld(SandboxWorld):
    def __init__(
        self,
        folders: Mapping[str, TaskFolder],
        images: Mapping[Path | str, Image],
        options: HarborOptions,
        command_timeout: float | None,
    ) -> None:
        super().__init__()
        self._folders, self._images, self._options = folders, images, options
        self._command_timeout = command_timeout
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
        started = time.monotonic()
        output = self.sandbox.run(command, timeout=min(limits, default=_DEFAULT_SECONDS), env=self._variables)
        if self._seconds_left is not None:
            self._seconds_left -= time.monotonic() - started
            if self._seconds_left <= 0:  # Harbor, too, grades what an agent had done when its time ran out.
                self.finish()
        return str(output) or "(no output)"

    def score(self, reply: str) -> Score:
        config = self._folder.config
        if (container := self._folder.verifier_container) is not None:
            self._move_to(container)
        output = self.sandbox.verify(
            _VERDICT,
            files={} if self._folder.verifier_image else {"/tests": self._folder.path / "tests"},
            results="/logs/verifier",
            timeout=config.verifier.timeout_sec,
            env=resolved(config.verifier.env, self._options.pass_env),
            network=config.verifier_network,
        )
        if output.cut_off:
            raise CrashError(f"the tests were cut off: {output[-1000:]}", f"verifier_{output.cut_off}")
        return score_of(output.files, self._options.reward, str(output))

    def expert(self, rng: random.Random) -> Generator[Move, str, None]:
        self._command_timeout = None  # A solution does the work of many commands in one.
        # These may be secrets, so they stay out of the commands.
        self._variables = {"DEBIAN_FRONTEND": "noninteractive"}
        self._variables |= resolved(self._folder.config.solution.env, self._options.pass_env)
        for command in solution_commands(self._folder.path / "solution"):
            yield "bash", {"command": command}
        yield "Done."

    def _start(self, container: Container, network: Network) -> None:
        settings, image = container.settings, self._images[container.image]
        limits: dict[str, Any] = {
            "memory": max(settings.memory_mb or 2048, 32) * _MB,
            "disk": (settings.storage_mb or 10_240) * _MB,
            "processes": 512,
            "timeout": _DEFAULT_SECONDS,
        }
        variables = resolved(settings.env, self._options.pass_env)
        self.sandbox = Sandbox(image=image, env=variables, workdir=settings.workdir, network=network, **limits)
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
