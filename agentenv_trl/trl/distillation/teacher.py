"""What the learning step asks of a teacher."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from agentenv_trl.trl.learning.loss_tokens import Targets

Divergence = Callable[[Any], Any]
"""Given the student's hidden state for each target, it gives the sum of the reverse KL over the real targets."""


class Teacher(Protocol):
    def share_prefixes(self, say: Callable[[str], None]) -> None:
        """Have it read each shared prefix once, or say why it cannot. Every rank must call this."""

    def read(self, input_ids: Any, attention_mask: Any, targets: Targets, images: Mapping[str, Any]) -> Divergence:
        """Have the teacher predict the targets. Every rank must call this."""
