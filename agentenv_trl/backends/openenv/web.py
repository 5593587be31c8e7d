"""What an OpenEnv server tells over HTTP: its name, its tasks and the schema of its action."""

from typing import Any
from urllib.parse import quote

from agentenv_trl.backends.connections import Http
from agentenv_trl.core.errors import SetupError


class Web(Http):
    def name(self) -> str | None:
        names = self.json("/list_environments")
        return names[0] if isinstance(names, list) and names and isinstance(names[0], str) else None

    def action_schema(self) -> dict[str, Any]:
        match self.json("/schema"):
            case {"action": dict(schema)} if isinstance(schema.get("properties", {}), dict):
                return schema
        raise SetupError(f"{self.address.url} lists no tools, and gives no schema of its action at /schema.")

    def tasks(self, name: str) -> dict[str, list[Any]]:
        """Each split's tasks. Nothing, if the server has no Task API."""
        root = f"/{quote(name, safe='')}"
        splits = self.json(f"{root}/splits")
        if not isinstance(splits, list):
            return {}
        names = [str(split.get("name") if isinstance(split, dict) else split) for split in splits]
        return {split: tasks for split in names if (tasks := self._split(root, split))}

    def _split(self, root: str, split: str) -> list[Any]:
        for route in ("tasks", "task_range"):
            match self.json(f"{root}/{route}", {"split": split}):
                case {"tasks": list(tasks)}:
                    return tasks
        match self.json(f"{root}/num_tasks", {"split": split}):
            case {"num_tasks": int(count)}:
                answers = (self.json(f"{root}/task", {"split": split, "index": index}) for index in range(count))
                return [answer.get("task") if isinstance(answer, dict) else None for answer in answers]
        return []
