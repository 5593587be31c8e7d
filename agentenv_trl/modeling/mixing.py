"""Takes over the layers in which tokens see each other: attention, and the recurrent layers of a hybrid.

Every other layer treats each token alone. So the model can be given any tokens in one row, with their positions, and a
`TokenMixing` that knows which of them follows which.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface

from agentenv_trl.modeling.attention import AttentionOptions, attention_implementation
from agentenv_trl.modeling.recurrence import RecurrentState
from agentenv_trl.utils.attributes import replaced

_ATTENTION = "agentenv_trl"
_WITH_ATTENTION = {"full_attention", "sliding_attention", "hybrid"}
_WITH_RECURRENCE = {"linear_attention", "conv", "hybrid"}

Recur = Callable[[torch.Tensor, RecurrentState], torch.Tensor]
"""Runs a recurrent layer on hidden states of shape (rows, tokens, size), and moves the state on to their ends."""


class UnsupportedModelError(Exception):
    """The model mixes tokens in a way that we cannot take over."""


class TokenMixing:
    """How the tokens of one forward pass see each other."""

    def __init__(self) -> None:
        self.windows: dict[Any, int | None] = {}
        """Each attention module that has run, with its sliding window."""

    def attend(self, module: Any, query: Any, key: Any, value: Any, options: AttentionOptions) -> torch.Tensor:
        """The tensors and the result have the shape (tokens, heads, head size)."""
        raise NotImplementedError

    def recur(self, module: Any, run: Recur, hidden_states: Any) -> torch.Tensor:
        """The hidden states and the result have the shape (tokens, size)."""
        raise NotImplementedError


class TokenMixers:
    """The layers of one model that mix tokens."""

    def __init__(self, model: Any) -> None:
        self._config = model.config.get_text_config()
        self.recurrent = _recurrent_layers(model.get_decoder())
        kinds = {type(module) for module in self.recurrent}
        self.take_states = all("cache" in inspect.signature(kind.forward).parameters for kind in kinds)
        """Whether the recurrent layers go on from a `RecurrentState`. They do so from transformers 5.24 on."""

    @contextmanager
    def taken_over(self, mixing: TokenMixing) -> Iterator[None]:
        """While this is open, the model must be called with `mixing=mixing`, which reaches its attention.

        Not every model passes keywords on to its recurrent layers, so those are given it here.
        """
        with ExitStack() as stack:
            stack.enter_context(attention_implementation(self._config, _ATTENTION))
            for module in self.recurrent:
                forward = partial(_recurrence, module, module.forward, self.take_states, mixing)
                stack.enter_context(replaced(module, forward=forward))
            yield

    def require_known_layers(self) -> None:
        if others := set(self._kinds) - _WITH_ATTENTION - _WITH_RECURRENCE - {"dummy"}:
            raise UnsupportedModelError(f"the model has layers of the kind {min(others)}")
        if len(self.recurrent) != sum(kind in _WITH_RECURRENCE for kind in self._kinds):
            raise UnsupportedModelError("some layers carry a state in a way of their own")

    def require_same_windows(self, windows: dict[Any, int | None]) -> None:
        """A trial on a few tokens cannot show a window, so we check that each layer has told us of its own."""
        is_complete = len(windows) == sum(kind in _WITH_ATTENTION for kind in self._kinds)
        if not is_complete or ("sliding_attention" in self._kinds) != any(windows.values()):
            raise UnsupportedModelError("some layers attend in a way of their own")

    @property
    def _kinds(self) -> list[str]:
        usual = "full_attention" if getattr(self._config, "sliding_window", None) is None else "sliding_attention"
        return list(getattr(self._config, "layer_types", None) or [usual] * self._config.num_hidden_layers)


def _recurrent_layers(module: Any) -> list[Any]:
    """Each has a short convolution, and the number of the layer under which transformers would keep its state."""
    if inner := [layer for child in module.children() for layer in _recurrent_layers(child)]:
        return inner
    is_layer = "layer_idx" in vars(module) and any(isinstance(each, torch.nn.Conv1d) for each in module.modules())
    return [module] if is_layer else []


def _attention(module: Any, query: Any, key: Any, value: Any, *_: Any, mixing: TokenMixing, **given: Any) -> Any:
    options = AttentionOptions(
        scale=given.get("scaling") or query.size(-1) ** -0.5,
        window=given.get("sliding_window"),
        softcap=given.get("softcap"),
        sinks=given.get("s_aux"),
        dropout=given.get("dropout", 0.0),
    )
    mixing.windows[module] = options.window
    # In mixed precision, norms and rotary angles leave queries and keys in float32.
    query, key, value = [states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value)]
    return mixing.attend(module, query, key, value, options)[None], None


def _recurrence(
    module: Any, forward: Any, takes_state: bool, mixing: TokenMixing, /, hidden_states: Any, *_: Any, **__: Any
) -> torch.Tensor:
    def run(states: torch.Tensor, state: RecurrentState) -> torch.Tensor:
        return forward(states, cache=state) if takes_state else forward(states)

    return mixing.recur(module, run, hidden_states[0])[None]


AttentionInterface.register(_ATTENTION, _attention)
