"""A key-value cache with a row for each rollout, in which every row has its own length.

transformers' own caches keep all rows at one length, so a rollout could neither join a batch late nor keep its history
while its tool runs. This cache works through an attention function, which transformers lets a caller register.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface

from agentenv_trl.chat.models import attention_implementation

_ATTENTION = "agentenv_trl_cached"
_GROWTH_TOKENS = 128


class UnsupportedModelError(Exception):
    """The model needs something that our attention functions do not do."""


class KVCache:
    def __init__(self, model: Any) -> None:
        self.layers: dict[Any, list[torch.Tensor]] = {}
        """For each attention module, its keys and its values, of shape (rows, heads, tokens, head size)."""
        self.windows: set[int | None] = set()
        """The sliding windows that the model's layers have asked for."""
        self._model = model
        self._rows = self._tokens = 0

    def reserve(self, rows: int, tokens: int) -> None:
        more_rows, more_tokens = max(0, rows - self._rows), max(0, tokens - self._tokens)
        more_tokens += -more_tokens % _GROWTH_TOKENS
        if more_rows or more_tokens:
            for pair in self.layers.values():
                pair[:] = [functional.pad(tensor, (0, 0, 0, more_tokens, 0, 0, 0, more_rows)) for tensor in pair]
            self._rows, self._tokens = self._rows + more_rows, self._tokens + more_tokens

    def copy_rows(self, sources: list[int], targets: list[int], tokens: int) -> None:
        source_rows, target_rows = torch.tensor([sources, targets], device=self._model.device)
        for tensor in (tensor for pair in self.layers.values() for tensor in pair):
            tensor[target_rows.to(tensor.device), :, :tokens] = tensor[source_rows.to(tensor.device), :, :tokens]

    def forward(self, rows: list[int], starts: list[int], chunks: Sequence[list[int]]) -> torch.Tensor:
        """Run each chunk from its start in its row, and return the logits after the longest chunk's last place.

        Shorter chunks are padded on the right. The padding lies beyond their rows' ends, where no token looks.
        """
        device, width = self._model.device, max(map(len, chunks))
        self.reserve(max(rows) + 1, max(starts) + width)
        ids = torch.tensor([chunk + chunk[-1:] * (width - len(chunk)) for chunk in chunks], device=device)
        first, lengths = torch.tensor([starts, [len(chunk) for chunk in chunks]], device=device)[:, :, None]
        places = first + torch.arange(width, device=device)
        step = _Step(self, rows, places, max(starts) + width)
        with attention_implementation(self._model, _ATTENTION):
            positions = places.minimum(first + lengths - 1)
            output = self._model(input_ids=ids, position_ids=positions, use_cache=False, logits_to_keep=1, step=step)
        return output.logits[:, -1]

    def storage(self, module: Any, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        if module not in self.layers:
            shapes = [(self._rows, tensor.shape[1], self._tokens, tensor.shape[3]) for tensor in (key, value)]
            self.layers[module] = [value.new_zeros(shape) for shape in shapes]
        return self.layers[module]


class _Step:
    """One forward pass: where its tokens go in the cache, and which cached tokens each of them sees."""

    def __init__(self, cache: KVCache, rows: list[int], places: torch.Tensor, length: int) -> None:
        self._cache, self._places, self._length = cache, places, length
        self._rows = torch.tensor(rows, device=places.device)
        # Neighbouring rows are read as a view, which saves copying their whole history for every token.
        neighbours = rows == list(range(rows[0], rows[0] + len(rows)))
        self._view = slice(rows[0], rows[0] + len(rows)) if neighbours else None
        self._masks: dict[tuple[Any, ...], torch.Tensor] = {}

    def attend(self, module: Any, query: Any, key: Any, value: Any, scale: float | None, window: int | None) -> Any:
        rows, places, history = self._rows.to(key.device), self._places.to(key.device), []
        for stored, new in zip(self._cache.storage(module, key, value), (key, value), strict=True):
            stored[rows[:, None], :, places] = new.transpose(1, 2).to(stored.dtype)
            history.append(stored[rows if self._view is None else self._view, :, : self._length])
        keys, values = history
        # Query heads that share a key head are laid end to end, so the keys need not be repeated for each of them.
        batch, heads, width, _ = query.shape
        groups = heads // key.shape[1]
        query = query.reshape(batch, key.shape[1], groups * width, -1).to(value.dtype)
        output = functional.scaled_dot_product_attention(
            query, keys, values, self._mask(places, groups, window), scale=scale
        )
        return output.reshape(batch, heads, width, -1).transpose(1, 2).contiguous()

    def _mask(self, places: torch.Tensor, groups: int, window: int | None) -> torch.Tensor:
        if (kind := (places.device, groups, window)) not in self._masks:
            distance = places[:, :, None] - torch.arange(self._length, device=places.device)
            visible = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
            self._masks[kind] = visible.repeat(1, groups, 1)[:, None]
            self._cache.windows.add(window)
        return self._masks[kind]


def _attention(module: Any, query: Any, key: Any, value: Any, *_: Any, step: _Step, **options: Any) -> tuple[Any, None]:
    require_plain_attention(options)
    return step.attend(module, query, key, value, options.get("scaling"), options.get("sliding_window")), None


AttentionInterface.register(_ATTENTION, _attention)


def require_plain_attention(options: Mapping[str, Any]) -> None:
    for name, meaning in (("softcap", "soft-capped attention"), ("s_aux", "attention sinks")):
        if options.get(name) is not None:
            raise UnsupportedModelError(f"the model has {meaning}")


def require_attention_layers(config: Any) -> None:
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise UnsupportedModelError(f"the model has layers of the kind {min(others)}")


def require_same_windows(config: Any, layers: int, windows: set[int | None]) -> None:
    """A trial on a few tokens cannot show a window, so we check that each layer has told our function of its own."""
    kinds = getattr(config, "layer_types", None)
    slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None) is not None
    if layers != config.num_hidden_layers or slides != (windows != {None}):
        raise UnsupportedModelError("some layers attend in a way of their own")


def why_unsupported(model: Any) -> str | None:
    """Try the cache on a few tokens, beside a plain forward pass. This needs evaluation mode, with no gradients."""
    config, cache, ids = model.config.get_text_config(), KVCache(model), list(range(10, 22))
    try:
        require_attention_layers(config)
        cache.forward([0, 1], [0, 0], [ids[:-1], ids[:4]])
        ours = cache.forward([0, 1], [len(ids) - 1, 4], [ids[-1:], ids[4:5]]).float()
        plain = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0, [-1, 4]].float()
        require_same_windows(config, len(cache.layers), cache.windows)
    except Exception as error:
        return f"the model cannot use our cache ({error})"
    # Rounding in 16 bits moves the logits by about a hundredth.
    return None if (ours - plain).norm() <= 0.05 * plain.norm() else "the model's results differ with our cache"
