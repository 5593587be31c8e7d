"""The state of a recurrent layer."""

from typing import Any

import torch


class RecurrentState:
    """What one recurrent layer remembers of each row. It is passed to the layer in place of transformers' `Cache`.

    That cache overwrites its tensors, so no gradient could flow back through it. A missing state counts as zeros.
    """

    def __init__(self, tensors: dict[tuple[str, int], torch.Tensor] | None = None) -> None:
        self.tensors = tensors or {}
        """The first dimension of each is the row."""

    def of_rows(self, rows: torch.Tensor) -> "RecurrentState":
        return RecurrentState({name: each.index_select(0, rows) for name, each in self.tensors.items()})

    # The rest is the part of `Cache` that recurrent layers call.

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        return self.tensors.get(("conv", state_idx))

    def update_conv_state(self, inputs: Any, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Any:
        """Returns the convolution's inputs, led by those that came before them."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        earlier = inputs.new_zeros(*inputs.shape[:-1], conv_kernel_size) if earlier is None else earlier
        inputs = torch.cat([earlier, inputs], dim=-1)
        self.tensors["conv", state_idx] = inputs[..., -conv_kernel_size:]
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        return self.tensors.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: torch.Tensor, layer_idx: int, state_idx: int = 0) -> torch.Tensor:
        self.tensors["recurrent", state_idx] = state
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """Our callers count the tokens themselves."""
