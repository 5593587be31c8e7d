"""Tells before any play whether a world shows images, so that a model that reads only text is refused at start-up."""

import re

from agentenv_trl.rollout.source import Source

# An annotation that also allows text, such as `Image | str`, promises no image.
_IMAGE = re.compile(r"(?:<class ')?(?:PIL\.)?(?:Image\.)?Image(?:'>)?")


def declared_images(source: Source) -> bool:
    """Whether a task's prompt holds an image, or a method that a task can reach is declared to return one."""
    tasks = source.tasks.values()
    toolsets = {(toolset := source.toolset(task)).key: toolset for task in tasks}.values()
    methods: list[object] = [tool.function for toolset in toolsets for tool in toolset.values()]
    methods.append(getattr(getattr(source.backend, "world", None), "observe", None))
    returned = (getattr(method, "__annotations__", {}).get("return") for method in methods)
    return any(task.pictures for task in tasks) or any(_IMAGE.fullmatch(str(kind)) for kind in returned)
