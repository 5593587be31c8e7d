"""Optional dependencies, and the error that says how to get one."""

import importlib.metadata
import importlib.util

from agentenv_trl.core.errors import SetupError


class MissingExtraError(SetupError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is not None:
        return
    message = (
        f"This needs `{module}`, from the `{extra}` extra. Install it with:\n"
        f"    pip install {_requirements(extra)}\n"
        f'or, in a checkout of agentenv_trl: pip install ".[{extra}]"'
    )
    rival = {"serve": "vllm", "vllm": "openenv"}.get(extra)
    if rival and importlib.util.find_spec(rival) is not None:
        message += "\nUse a second virtual environment: `openenv` needs mcp<2, and a current vLLM needs mcp>=2."
    raise MissingExtraError(message)


def _requirements(extra: str) -> str:
    """The extra's own packages: this package is not on PyPI, so its name is no use to pip."""
    try:
        declared = importlib.metadata.requires("agentenv-trl") or []
    except importlib.metadata.PackageNotFoundError:
        declared = []
    wanted = [line.partition(";")[0].strip() for line in declared if line.endswith(f'extra == "{extra}"')]
    return " ".join(f'"{requirement}"' for requirement in wanted or [f".[{extra}]"])
