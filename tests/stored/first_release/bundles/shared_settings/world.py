from agentenv_trl import Task, World, tool

from . import helpers


class Notes(World):
    def __init__(self, longest: int = 10) -> None:
        self.longest = longest

    def reset(self, task: Task) -> None:
        self.note = helpers.EMPTY

    @tool
    def read(self) -> str:
        """Read the note."""
        return self.note

    @tool
    def write(self, text: str) -> str:
        """Replace the note."""
        self.note = text[: self.longest]
        return "Saved."

    def score(self, reply: str) -> float:
        return float(self.note == "done")
