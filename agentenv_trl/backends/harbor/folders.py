"""Finds the tasks below a folder, reads each one, and names what it needs that we do not run."""

import itertools
import os
import re
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from agentenv_trl.backends.harbor.config import Environment, TaskConfig, resolved
from agentenv_trl.core.errors import SetupError
from agentenv_trl.data.files import COMMON_SPLITS, Place, read_text, split_name
from agentenv_trl.data.tasks import explain

_CANARY = re.compile(r"<!--.*canary.*-->|#.*canary.*", re.IGNORECASE)
_COMPOSE = "docker-compose.yaml"
_FOLLOWED = ("task.toml", "instruction.md", "environment", "environment/Dockerfile", "tests", "solution")
"""A link here would be followed on this machine. Further down in environment/, a link is copied as a link."""


@dataclass(frozen=True)
class Container:
    """What one sandbox starts from."""

    settings: Environment
    image: Path | str
    """A Dockerfile's folder, or an image's name."""
    files: Path | None = None
    """A folder whose content goes into the working directory."""


@dataclass(frozen=True)
class TaskFolder:
    id: str
    path: Path
    config: TaskConfig

    @classmethod
    def read(cls, task_id: str, path: Path) -> "TaskFolder":
        for name in _FOLLOWED:
            if not Path(os.path.realpath(path / name)).is_relative_to(path.resolve()):
                raise Place(str(path / name)).error("This is a link that leaves its task. Put a copy in its place.")
        place = Place(str(file := path / "task.toml"))
        try:
            return cls(task_id, path, TaskConfig.model_validate(tomllib.loads(read_text(file))))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise place.error(f"This is not valid TOML: {error}.") from None
        except ValidationError as error:
            raise place.error(*explain(error)) from None

    @property
    def split(self) -> str:
        top, slash, _ = self.id.partition("/")
        return split_name(top) if slash and split_name(top) in COMMON_SPLITS else "train"

    @property
    def instruction(self) -> str:
        return without_canary(read_text(self.path / "instruction.md"))

    @property
    def has_solution(self) -> bool:
        return (self.path / "solution/solve.sh").is_file()

    @property
    def container(self) -> Container:
        """Where the model plays."""
        settings, folder = self.config.environment, self.path / "environment"
        has_files = settings.docker_image and folder.is_dir() and not (folder / "Dockerfile").exists()
        return Container(settings, settings.docker_image or folder, folder if has_files else None)

    @property
    def verifier_container(self) -> Container | None:
        """Where the verdict runs, if not where the model played."""
        if not self.config.verifier.is_separate:
            return None
        if (own := self.verifier_image) is not None:
            return Container(self.config.verifier_environment, own)
        return Container(self.config.verifier_environment, self.container.image, self.container.files)

    @property
    def verifier_image(self) -> Path | str | None:
        """A separate verifier may have an image of its own, which then holds the tests."""
        verifier, tests = self.config.verifier, self.path / "tests"
        if verifier.environment is not None and verifier.environment.docker_image:
            return verifier.environment.docker_image
        return tests if verifier.is_separate and (tests / "Dockerfile").is_file() else None

    def unsupported(self) -> list[str]:
        config, path = self.config, self.path
        environments, is_separate = (config.environment, config.verifier_environment), config.verifier.is_separate
        needs = {
            "Docker Compose": (path / "environment" / _COMPOSE).exists()
            or (is_separate and (path / "tests" / _COMPOSE).exists()),
            "several steps": config.steps,
            "Windows": any(each.os == "windows" for each in environments),
            "a GPU or a TPU": any(each.gpus or each.tpu for each in environments),
            "MCP servers": config.environment.mcp_servers,
            "skills": config.environment.skills_dir,
            "an earlier trajectory": (path / "trajectory.json").exists(),
            "a user other than root": not (is_root(config.agent.user) and is_root(config.verifier.user)),
            "a range of addresses in `allowed_hosts`": "/" in str([config.agent_network, config.verifier_network]),
            "[[verifier.collect]]": config.verifier.collect,
            "an artifact's `exclude`": is_separate and any(each.exclude for each in config.artifacts),
            ".harborignore": any(each.name == ".harborignore" for each in self._hidden_files()),
        }
        return [name for name, is_needed in needs.items() if is_needed]

    def check(self, passed_variables: Collection[str]) -> None:
        """Raise for what would otherwise fail only once an episode has begun."""
        place = Place(str(self.path))
        if not self.instruction.strip():
            raise place.error("Its instruction.md is empty.")
        for container in filter(None, (self.container, self.verifier_container)):
            if isinstance(container.image, Path) and not (container.image / "Dockerfile").is_file():
                raise place.error("It needs environment/Dockerfile, or a `docker_image` under [environment].")
            # A sandbox would take such a name for an unpacked root, and show the model this machine's files.
            if isinstance(container.image, str) and os.path.exists(os.path.expanduser(container.image)):
                raise place.error(f"Its `docker_image` must name an image, and {container.image!r} is a path here.")
        if self.verifier_image is None and not (self.path / "tests/test.sh").is_file():
            raise place.error("It needs tests/test.sh, which writes the reward to /logs/verifier/reward.txt.")
        for file in self._hidden_files():
            if not file.resolve().is_relative_to(home := self.path / file.relative_to(self.path).parts[0]):
                raise Place(str(file)).error(f"This is a link that leaves {home.name}/. Put a copy in its place.")
            if file.name in ("test.sh", "solve.sh") and re.match(rb"#!.*\r\n", file.read_bytes()):
                raise Place(str(file)).error("It has Windows line endings, so Linux cannot run it. Save it with LF.")
        tables = (self.config.environment, self.config.verifier_environment, self.config.verifier, self.config.solution)
        try:
            for table in tables:
                resolved(table.env, passed_variables)
        except SetupError as error:
            raise place.error(str(error)) from None

    def _hidden_files(self) -> Iterator[Path]:
        for name in ("tests", "solution"):
            yield from (self.path / name).rglob("*")


def is_root(user: str | int | None) -> bool:
    return str(user or "root").partition(":")[0] in ("root", "0")


def without_canary(text: str) -> str:
    """Benchmarks begin their files with a comment that marks them as no training data. Harbor hides it from agents."""
    lines = itertools.dropwhile(lambda line: _CANARY.fullmatch(line.strip()), text.split("\n"))
    return "\n".join(itertools.dropwhile(lambda line: not line.strip(), lines))


def find_tasks(folder: str | os.PathLike[str]) -> dict[str, Path]:
    """Each folder that has a `task.toml`, by its path from `folder`. A task holds no other tasks."""
    top = Path(folder).expanduser().resolve()
    if not top.is_dir():
        raise SetupError(f"There is no folder {os.fspath(folder)}. Name one of Harbor's tasks, or a folder of them.")
    found, seen = {}, set()
    for parent, folders, files in os.walk(top, followlinks=True):
        path = Path(parent)
        if "task.toml" in files:
            found[top.name if path == top else path.relative_to(top).as_posix()] = path.resolve()
        elif "instruction.md" in files:
            raise Place(parent).error("This task has no task.toml. Add one, which may be empty.")
        is_done = "task.toml" in files or path.resolve() in seen
        seen.add(path.resolve())
        folders[:] = [] if is_done else sorted(name for name in folders if not name.startswith((".", "__")))
    if not found:
        raise SetupError(f"{top} holds no task in Harbor's format: no folder in it has a task.toml.")
    return found
