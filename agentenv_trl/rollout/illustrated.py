"""Tells before any play whether a world shows images, so that a model that reads only text is refused at start-up."""

import contextlib
import typing

from agentenv_trl.rollout.source import Source


def declared_images(source: Source) -> bool:
    """Whether a task's prompt holds an image, or a method that a task can reach is declared to return one."""
    tasks = source.tasks.values()
    toolsets = {(toolset := source.toolset(task)).key: toolset for task in tasks}.values()
    methods: list[object] = [tool.function for toolset in toolsets for tool in toolset.values()]
    methods.append(getattr(getattr(source.backend, "world", None), "observe", None))
    return any(task.pictures for task in tasks) or any(map(_returns_image, methods))


def _returns_image(method: object) -> bool:
    """An annotation that also allows text, such as `Image | str`, promises no image."""
    with contextlib.suppress(NameError, TypeError, AttributeError, SyntaxError):  # It may name what is not imported.
        return repr(typing.get_type_hints(method).get("return")) == "<class 'PIL.Image.Image'>"
    return False
