"""Text that carries images. Each image stands in the text as a label, such as `[image 3fa9c2d1]`.

Whatever reads only text sees the labels. No text can bring an image with it, since the images are not in the text.
"""

import base64
import hashlib
import io
from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_PIXELS = 25_000_000
_MAX_ASPECT = 100  # Some models' processors raise an error for a thinner image.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


class Picture(NamedTuple):
    data: bytes
    """The content of an image file."""
    is_optional: bool = False
    """Whether a model that cannot see goes on without it."""

    @property
    def label(self) -> str:
        return f"[image {hashlib.sha256(self.data).hexdigest()[:8]}]"

    def open(self) -> Any:
        """It as a PIL image in RGB. A `ValueError` says why it cannot be shown to a model."""
        return _in_rgb(self.data)


def _in_rgb(source: Any) -> Any:
    """A file's content or a PIL image, turned upright and laid on white."""
    from PIL import Image, ImageOps

    try:
        image = Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
        if image.width * image.height > MAX_PIXELS or max(image.size) > _MAX_ASPECT * min(image.size):
            raise ValueError(f"an image of {image.width} by {image.height} pixels is too large or too thin")
        rgba = ImageOps.exif_transpose(image).convert("RGBA")
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise ValueError(f"an image is not a whole file of one of the kinds {', '.join(_FORMATS)}") from None
    return Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba).convert("RGB")


class TextWithPictures(str):
    pictures: dict[str, Picture]


def pictures_of(text: object) -> dict[str, Picture]:
    return text.pictures if isinstance(text, TextWithPictures) else {}


def with_pictures(text: str, pictures: Mapping[str, Picture]) -> str:
    if not pictures:
        return text
    illustrated = TextWithPictures(text)
    illustrated.pictures = dict(pictures)
    return illustrated


def add_picture(pictures: dict[str, Picture], picture: Picture) -> str:
    """Returns its label. An image that comes twice must be shown twice, so an added last byte sets it apart."""
    while (label := picture.label) in pictures:
        picture = picture._replace(data=picture.data + b"\0")
    pictures[label] = picture
    return label


def picture_in(value: Any) -> Picture | None:
    """Reads a PIL image, and an image block of transformers, MCP or OpenAI. It opens no path and no address."""
    if isinstance(value, dict) and value.get("type") in ("image", "image_url"):
        is_base64 = "mimeType" in value and "data" in value
        keys = ("data",) if is_base64 else ("image", "image_url", "url")
        value = next((value[key] for key in keys if value.get(key) is not None), None)
        value = value.get("url") if isinstance(value, dict) else value
        if isinstance(value, str) and (value.startswith("data:image/") or is_base64):
            value = base64.b64decode(value.rpartition(",")[2])
        if isinstance(value, bytes):
            Picture(value).open()
            return Picture(value)
    if not (hasattr(value, "getbands") and hasattr(value, "save")):
        return None
    _in_rgb(value).save(file := io.BytesIO(), "PNG", compress_level=1)
    return Picture(file.getvalue())
