"""What the commands are given: an `AgentEnv` or its name, and a model or its name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from agentenv_trl.data.bundles import LocalSource
from agentenv_trl.env import AgentEnv
from agentenv_trl.runs.as_trained import over_trained, require_final_model

if TYPE_CHECKING:
    from agentenv_trl.chat.renderer import Renderer

EnvOrSource = AgentEnv | LocalSource


@contextmanager
def opened(source: EnvOrSource) -> Iterator[AgentEnv]:
    """A caller's own environment stays open."""
    if isinstance(source, AgentEnv):
        yield source
    else:
        with AgentEnv.open(source) as env:
            yield env


def renderer_of(model: Any, template_kwargs: Mapping[str, Any] | None) -> "Renderer | None":
    if model is None:
        return None
    from agentenv_trl.chat.renderer import Renderer

    require_final_model(model)
    return Renderer.load(model, over_trained(model, chat_template_kwargs=template_kwargs)["chat_template_kwargs"])
