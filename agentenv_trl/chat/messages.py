"""Messages and their images, in the forms that chat templates, endpoints and traces take."""

import base64
import functools
import io
import re
from collections.abc import Mapping
from typing import Any

from agentenv_trl.core.content import Messages, shorten
from agentenv_trl.core.errors import logger
from agentenv_trl.core.images import Picture, pictures_of

LEFT_OUT = "[image left out]"

_opened = functools.lru_cache(64)(Picture.open)


def as_blocks(content: Any) -> Any:
    """Text that carries images becomes a list of transformers' blocks. Any other content is returned as it is."""
    if not (pictures := pictures_of(content)):
        return content
    parts = re.split(f"({'|'.join(map(re.escape, pictures))})", content)
    # A cut may have taken an image's label. A repeated label stays text, so that no image is shown twice.
    unseen, blocks = dict(pictures), list[dict[str, Any]]()
    for part in filter(None, [*parts, *(label for label in pictures if label not in parts)]):
        picture = unseen.pop(part, None)
        blocks.append(
            {"type": "text", "text": part} if picture is None else {"type": "image", "image": _opened(picture)}
        )
    return blocks


def with_blocks(messages: Messages) -> Messages:
    return [
        each | {"content": as_blocks(each["content"])} if pictures_of(each.get("content")) else each
        for each in messages
    ]


def images_in(messages: Messages) -> list[Any]:
    contents = (message.get("content") for message in with_blocks(messages))
    return [
        block.get("image") for blocks in contents if isinstance(blocks, list) for block in blocks if is_image(block)
    ]


def is_image(block: object) -> bool:
    return isinstance(block, Mapping) and block.get("type") == "image"


def text_of(content: Any, image: str = "[image]") -> str:
    """Content as text, with `image` in the place of each image."""
    if not (isinstance(blocks := as_blocks(content), list) and any(map(_is_block, blocks))):
        return str(blocks or "")
    return "".join(image if is_image(block) else _text_in(block) for block in blocks)


def has_only_text(content: Any) -> bool:
    return not isinstance(content, list) or all(_is_block(block) and block["type"] == "text" for block in content)


def without_text_blocks(messages: Messages) -> Messages:
    """Blocks that are all text become one text. Qwen3's template, like many, shows nothing for a list."""
    return [
        each | {"content": text_of(content)}
        if isinstance(content := each.get("content"), list) and has_only_text(content)
        else each
        for each in messages
    ]


def _is_block(block: object) -> bool:
    return isinstance(block, Mapping) and "type" in block


def _text_in(block: Any) -> str:
    """A trainer's own tool may return any list, which TRL takes for blocks."""
    return str(block.get("text") or "") if _is_block(block) else str(block)


def without_optional(content: Any) -> Any:
    """The content for a model that cannot see, if it can do without all its images."""
    pictures = pictures_of(content).values()
    if not pictures or not all(picture.is_optional for picture in pictures):
        return content
    _warn_of_leaving_out()
    return text_of(content, LEFT_OUT)


def without_optional_images(messages: Messages) -> Messages:
    return [message | {"content": without_optional(message.get("content"))} for message in messages]


@functools.cache
def _warn_of_leaving_out() -> None:
    logger.warning(
        "The server sends images, and the model is shown %s. For it to see them, use a vision model, with "
        "AgentGRPOTrainer or `evaluate`.",
        LEFT_OUT,
    )


def with_old_results_shortened(messages: Messages, chars: int) -> Messages:
    """The results from before the model's last turn lose their images, and all but their first characters."""
    last_turn = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=0)

    def shortened(message: dict[str, Any]) -> dict[str, Any]:
        text = text_of(message["content"])
        return message | {"content": min(text, shorten(text, chars), key=len)}

    return [shortened(each) if each["role"] == "tool" and at < last_turn else each for at, each in enumerate(messages)]


def data_url(image: Any, longest_side: int | None = None) -> str:
    if longest_side is not None:
        (image := image.copy()).thumbnail((longest_side, longest_side))
    image.convert("RGB").save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def for_endpoint(messages: Messages) -> Messages:
    """OpenAI's API takes images only from the user, so those in a turn's results follow in a message of their own."""
    sent: Messages = []
    waiting: list[dict[str, Any]] = []
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        if isinstance(blocks := as_blocks(message.get("content")), list):
            blocks = [
                {"type": "image_url", "image_url": {"url": data_url(block["image"])}} if is_image(block) else block
                for block in blocks
            ]
            is_result = message["role"] == "tool"
            waiting += [block for block in blocks if is_result and block["type"] == "image_url"]
            message = message | {"content": text_of(message["content"]) if is_result else blocks}
        sent.append(message)
        if waiting and following.get("role") != "tool":
            sent.append({"role": "user", "content": waiting})
            waiting = []
    return sent
