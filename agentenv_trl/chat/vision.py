"""Turns images into a vision model's tokens and tensors. Its processor is loaded when the first image comes."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from PIL import Image
from transformers import AutoProcessor, ProcessorMixin

from agentenv_trl.core.errors import SetupError

_FIX = (
    "Use a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct or Qwen/Qwen3-VL-2B-Instruct. Or have the world "
    "give text, or disable the tool that gives images."
)


class Vision:
    def __init__(self, tokenizer: Any, config: Any = None, processor: Any = None) -> None:
        """Without the model's `config`, it counts as a vision model if there is a processor beside its tokenizer."""
        self._tokenizer, self._config, self._given = tokenizer, config, processor
        self._name = str(getattr(config, "name_or_path", "") or tokenizer.name_or_path)
        ids = [getattr(config, name, None) for name in ("image_token_id", "video_token_id")]
        if ids != [None, None]:  # Gemma's text models share their tokenizer with its vision models.
            ids.append(getattr(tokenizer, "boi_token_id", None))
        self.token_ids: set[int] = {token for token in ids if token is not None}
        """The tokens that stand for an image or a video. The model or its processor fails on one with no image."""
        self._remembered_ids = lru_cache(maxsize=1024)(self._ids)

    @cached_property
    def _loaded(self) -> Any:
        """The processor, or a text that says why there is none."""
        reads_only_text = f"{self._name or 'this model'} reads only text. {_FIX}"
        if self._config is not None and not hasattr(self._config, "vision_config"):
            return reads_only_text
        try:
            processor = self._given or AutoProcessor.from_pretrained(self._name)
        except (OSError, ValueError, ImportError) as error:
            problem = " ".join(str(error).split())[:300]
            fix = "Install what it asks for, or pass the processor as the trainer's `processing_class`."
            return reads_only_text if self._config is None else f"its processor does not load: {problem} {fix}"
        return processor if isinstance(processor, ProcessorMixin) else reads_only_text

    @property
    def can_see(self) -> bool:
        return not isinstance(self._loaded, str)

    @property
    def is_in_use(self) -> bool:
        return self._given is not None or ("_loaded" in vars(self) and self.can_see)

    def require(self) -> None:
        if not self.can_see:
            raise SetupError(f"The world shows the model images, but {self._loaded}")

    @property
    def processor(self) -> Any:
        self.require()
        return self._loaded

    @property
    def token(self) -> str:
        """What a chat template writes for an image, and the processor then expands."""
        return str(self.processor.image_token)

    @property
    def placeholder(self) -> str:
        """The same, for a template that cannot write images. Qwen's processors leave the brackets to the template."""
        has_brackets = "<|vision_start|>" in self._tokenizer.get_added_vocab()
        return f"<|vision_start|>{self.token}<|vision_end|>" if has_brackets else self.token

    def ids(self, text: str, images: Sequence[Any]) -> list[int]:
        return list(self._remembered_ids(text, tuple(image.size for image in images)))

    def _ids(self, text: str, sizes: Sequence[tuple[int, int]]) -> list[int]:
        """An image's tokens depend only on its size."""
        blank = [Image.new("RGB", size) for size in sizes]
        ids = self.processor(text=[text], images=[blank], add_special_tokens=False)["input_ids"][0]
        return [int(token) for token in ids]

    def inputs(self, input_ids: Any, images: Sequence[Sequence[Any]]) -> dict[str, Any]:
        """The model's further inputs for these rows of tokens, with each row's images. They are on the CPU."""
        if not any(images):
            return {}
        processor, names = self.processor, self.processor.model_input_names
        pixels = processor.image_processor(images=[list(row) for row in images if row], return_tensors="pt")
        inputs = {name: value for name, value in pixels.items() if name in names}
        for name in {"token_type_ids", "mm_token_type_ids"}.intersection(names):
            is_padded = torch.is_tensor(input_ids)
            types = processor.create_mm_token_type_ids(input_ids.tolist() if is_padded else input_ids)
            inputs[name] = torch.tensor(types) if is_padded else types
        return inputs

    def inputs_on_device(self, input_ids: Any, images: Sequence[Sequence[Any]]) -> dict[str, Any]:
        return {name: value.to(input_ids.device) for name, value in self.inputs(input_ids, images).items()}
