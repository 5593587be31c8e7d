"""`task.toml`, as Harbor 0.26 defines it. Like Harbor, we pass over fields that we do not know."""

import os
import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from agentenv_trl.core.errors import SetupError

Network = bool | list[str]
"""All hosts, none, or those that are listed."""

_Seconds = Annotated[float, Field(gt=0)]
_Megabytes = Annotated[int, Field(gt=0)]
_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_MEGABYTES = {"G": 1024, "M": 1, "K": 1 / 1024}


def resolved(variables: dict[str, str], passed: Collection[str]) -> dict[str, str]:
    """A whole value of `${NAME}` or `${NAME:-default}` comes from this process, if the user has passed that name."""
    values = dict(variables)
    for key, value in variables.items():
        if match := _VARIABLE.fullmatch(value):
            name, default = match.groups()
            if (found := os.environ.get(name, default) if name in passed else default) is None:
                raise SetupError(f"It asks for your variable {name}. Set that, and allow it with pass_env=[{name!r}].")
            values[key] = found
    return values


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class _WithNetwork(_Table):
    network_mode: Literal["no-network", "public", "allowlist"] | None = None
    allowed_hosts: list[str] | None = None

    @model_validator(mode="after")
    def _hosts_need_their_mode(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('`allowed_hosts` needs network_mode = "allowlist"')
        return self

    def network(self, otherwise: Network) -> Network:
        if self.network_mode == "allowlist":
            return [host.strip().lower().rstrip(".") for host in self.allowed_hosts or ()] or False
        return otherwise if self.network_mode is None else self.network_mode == "public"


class Healthcheck(_Table):
    command: str
    interval_sec: float = 5
    timeout_sec: _Seconds = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class Environment(_WithNetwork):
    build_timeout_sec: _Seconds = 600
    docker_image: str | None = None
    os: Annotated[Literal["linux", "windows"], BeforeValidator(lambda name: str(name).lower())] = "linux"
    memory_mb: _Megabytes | None = None
    storage_mb: _Megabytes | None = None
    gpus: int | None = None
    tpu: Any = None
    mcp_servers: list[Any] = []
    skills_dir: str | None = None
    env: dict[str, str] = {}
    healthcheck: Healthcheck | None = None
    workdir: str | None = None
    allow_internet: bool = True

    @model_validator(mode="before")
    @classmethod
    def _older_sizes(cls, table: Any) -> Any:
        """Older tasks say `memory = "2G"`."""
        for name in ("memory", "storage"):
            if isinstance(table, dict) and isinstance(size := table.get(name), str):
                if not (match := re.fullmatch(r"(\d*\.?\d+)\s*([GMK])", size.strip().upper())):
                    raise ValueError(f'`{name}` takes a size such as "2G" or "512M", not {size!r}')
                megabytes = int(float(match[1]) * _MEGABYTES[match[2]])
                if table.get(f"{name}_mb", megabytes) != megabytes:
                    raise ValueError(f"`{name}` and `{name}_mb` differ, so remove one")
                table = table | {f"{name}_mb": megabytes}
        return table

    @property
    def baseline_network(self) -> Network:
        return self.network(otherwise=self.allow_internet)


class Agent(_WithNetwork):
    timeout_sec: _Seconds | None = None
    user: str | int | None = None


class Verifier(_WithNetwork):
    timeout_sec: _Seconds = 600
    env: dict[str, str] = {}
    user: str | int | None = None
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None
    collect: list[Any] = []

    @model_validator(mode="after")
    def _one_mode(self) -> Self:
        if self.environment_mode == "shared" and self.environment is not None:
            raise ValueError('[verifier.environment] cannot go with environment_mode = "shared"')
        return self

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None


class Solution(_Table):
    env: dict[str, str] = {}


def _without_dots(path: str) -> str:
    if ".." in PurePosixPath(path).parts:
        raise ValueError("a path may not contain '..'")
    return path


class Artifact(_Table):
    source: Annotated[str, AfterValidator(_without_dots)]
    exclude: list[str] = []


def _as_table(artifact: Any) -> Any:
    return {"source": artifact} if isinstance(artifact, str) else artifact


class TaskConfig(_Table):
    environment: Environment = Environment()
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    solution: Solution = Solution()
    artifacts: list[Annotated[Artifact, BeforeValidator(_as_table)]] = []
    steps: list[Any] = []

    @property
    def verifier_environment(self) -> Environment:
        return self.verifier.environment or self.environment

    @property
    def agent_network(self) -> Network:
        return self.agent.network(otherwise=self.environment.baseline_network)

    @property
    def verifier_network(self) -> Network:
        return self.verifier.network(otherwise=self.verifier_environment.baseline_network)
