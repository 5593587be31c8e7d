"""A taskset for verifiers, with weighted rewards, a shared tool server, and replies that break its score."""

import asyncio
import itertools
import os

import verifiers.v1 as vf

__all__ = ["SumsTaskset"]


class SumsData(vf.TaskData):
    answer: int


class SumsTask(vf.Task[SumsData]):
    @vf.reward(weight=1.0)
    async def right(self, trace: vf.Trace) -> float:
        if trace.last_reply == "hang":
            await asyncio.Event().wait()
        return float(int(trace.last_reply.rstrip("!")) == self.data.answer)

    @vf.reward(weight=0.25)
    async def keen(self, trace: vf.Trace) -> float:
        return float(trace.last_reply.endswith("!"))

    @vf.metric
    async def worker(self, trace: vf.Trace) -> float:
        return os.getpid()


class ProcessTools(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "server"

    @vf.tool
    def process(self) -> str:
        """The id of this server's process."""
        return str(os.getpid())


class SumsConfig(vf.TasksetConfig):
    first: int = 0
    size: int | None = 3
    has_tools: bool = False


class SumsTaskset(vf.Taskset[SumsTask, SumsConfig]):
    def __init__(self, config):
        super().__init__(config)
        self.INFINITE = config.size is None

    @classmethod
    def toolsets(cls, config):
        return [ProcessTools(vf.ToolsetConfig())] if config.has_tools else []

    def load(self):
        for number in itertools.islice(itertools.count(self.config.first), self.config.size):
            data = SumsData(prompt=f"What is {number} + 1?", system_prompt="Be brief.", answer=number + 1)
            yield SumsTask(data, self.config.task)


if __name__ == "__main__":
    ProcessTools.run()
