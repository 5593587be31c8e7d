"""One run of a program, in the sandbox of a world that sets up the task and scores it."""

import asyncio
import math
from collections.abc import Awaitable
from typing import Any
from urllib.parse import urlsplit

from agentenv_trl.agent.endpoint import Endpoint
from agentenv_trl.agent.running import AgentRunner, RunResult
from agentenv_trl.backends.command.lending import LentProgram
from agentenv_trl.backends.command.programs import Program
from agentenv_trl.core import runtime
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.failures import Crash, FailureRule
from agentenv_trl.core.score import Score
from agentenv_trl.core.task import Task
from agentenv_trl.core.world import attach
from agentenv_trl.kit.sandbox import Output, SandboxWorld
from agentenv_trl.workers.capacity import Places

_TAIL_CHARS = 2000
_INTERRUPT_SECONDS = 0.5
_INTERRUPTS = 20


class ProgramRunner(AgentRunner):
    def __init__(
        self, world: SandboxWorld, program: Program, lent: LentProgram | None, places: Places, rule: FailureRule
    ) -> None:
        self.world, self._program, self._lent, self._places = world, program, lent, places
        self._rule, self._has_place = rule, False
        self._running: asyncio.Future[Output | Exception] | None = None
        self.output: Output | None = None

    @property
    def report(self) -> str:
        """How the program ended, and the end of what it printed."""
        if (output := self.output) is None:
            return ""
        how = f"was cut off ({output.cut_off})" if output.status is None else f"exited with status {output.status}"
        return f"{self._program.argv[0]} {how}. Its output ended:\n{output[-_TAIL_CHARS:]}"

    async def take_place(self) -> None:
        await self._places.take(self._context.can_wait)
        self._has_place = True

    def reset(self, task: Task) -> None:
        if task.turns or task.pictures:
            raise SetupError(f"A program gets one text, but task {task.id!r} has later turns or images.")
        attach(self.world, self._context)
        if self._lent is not None:
            self.world.lent_files = self._lent.files
        self.world.reset(task)
        name, sandbox = self._program.argv[0], self.world.sandbox
        # A program that the sandbox has is the one that its task was made for.
        is_inside = sandbox.run(["/bin/sh", "-c", 'command -v "$0"', name], env=self._path).status == 0
        if not is_inside and self._lent is None:
            fix = f"Run `{self._program.install}`." if self._program.install else "Install it, or give its whole path."
            raise SetupError(f"There is no program {name!r}, neither on this machine nor in the sandbox. {fix}")
        self._launcher = [name] if is_inside or self._lent is None else self._lent.argv

    async def run(self, task: Task, endpoint: Endpoint) -> RunResult:
        self._running = asyncio.ensure_future(asyncio.to_thread(self._try_to_run, task, endpoint))
        output = await asyncio.shield(self._running)
        if isinstance(output, Exception):
            return RunResult(self._rule.classify(output, "agent"), False)
        # The model's commands can reach the endpoint too, so a client that hung up is no proof of a timeout.
        return RunResult(Crash(output.cut_off or "exit", self.report, phase="agent"), False)

    async def stop(self) -> None:
        """End the program if it still runs, and keep what it has printed."""
        for _ in range(_INTERRUPTS):  # The first may come before the program has started.
            if self._running is None or self._running.done():
                break
            self.world.sandbox.interrupt()
            await asyncio.wait([self._running], timeout=_INTERRUPT_SECONDS)

    def score(self, reply: str) -> Awaitable[Score | float] | Score | float:
        return self.world.score(reply)

    def close(self) -> Any:
        if self._has_place:
            self._has_place = False
            runtime.post(self._places.give_back)
        return self.world.close()

    @property
    def _path(self) -> dict[str, str]:
        return {name: value for name, value in self._program.env.items() if name == "PATH"}

    def _try_to_run(self, task: Task, endpoint: Endpoint) -> Output | Exception:
        """It never raises, since its episode may have ended and left nobody to hear of it."""
        try:
            self.output = self._run(task, endpoint)
        except Exception as error:
            return error
        return self.output

    def _run(self, task: Task, endpoint: Endpoint) -> Output:
        sandbox, prompt = self.world.sandbox, "\n\n".join(message["content"] for message in task.messages)
        with sandbox.forward(urlsplit(endpoint.base_url).port or 0) as port:
            address = f"http://127.0.0.1:{port}"
            values = {"base_url": f"{address}/v1", "anthropic_base_url": address, "prompt": prompt}
            argv, env = self._program.filled(values | {"api_key": endpoint.api_key, "model": endpoint.model})
            if sandbox.image is None and sandbox.isolated:  # Its caches and logs are no part of the model's work.
                env.setdefault("HOME", "/tmp")
            given = prompt if self._program.reads_input else None
            # The episode keeps the time, since it knows how long the program has waited for the policy.
            return sandbox.run([*self._launcher, *argv[1:]], timeout=math.inf, env=env, input=given)
