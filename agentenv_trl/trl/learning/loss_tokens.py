"""Computes the log-probabilities of the tokens that carry loss, and of no others.

The output layer stays TRL's own, with its temperature and its sampling mask. It is only given fewer hidden states.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from agentenv_trl.chat.models import attention_implementation, evaluation_mode
from agentenv_trl.sampling.kv_cache import require_attention_layers, require_same_windows
from agentenv_trl.trl.adapter import TokenScores, TRLScorer, score_targets
from agentenv_trl.trl.distributed import on_any_rank
from agentenv_trl.trl.learning.prefix_tree import ATTENTION, PrefixTree
from agentenv_trl.trl.learning.regrouping import why_batches_matter

ALL_OFF = "Learning as TRL does, from every token, because {}."


class LossTokenScorer:
    """With `shares_prefixes`, it also runs the rows as a tree of their prefixes."""

    def __init__(self, accelerator: Any, pad_to_multiple_of: int | None) -> None:
        self.shares_prefixes = False
        self._accelerator, self._pad_to_multiple_of = accelerator, pad_to_multiple_of
        self._until_backward: ExitStack | None = None
        self._windows: dict[Any, int | None] = {}

    @contextmanager
    def training_step(self) -> Iterator[None]:
        """Gradient checkpointing runs each layer again in the backward pass, which needs the same attention."""
        try:
            with ExitStack() as self._until_backward:
                yield
        finally:
            self._until_backward = None

    def score(
        self, model: Any, input_ids: Any, attention_mask: Any, width: int, *, loss_mask: Any, candidates: Any = None
    ) -> TokenScores:
        """The figures of the last `width` tokens of each row. They are 0 for a token that carries no loss."""
        wanted = (loss_mask > 0) & attention_mask[:, -width:].bool()
        rows, columns = wanted.nonzero(as_tuple=True)
        if not len(rows):  # The backward pass still needs a graph.
            rows = columns = rows.new_zeros(1)
            candidates = None
        places = columns + input_ids.size(1) - width
        targets = input_ids[rows, places][None]
        candidates = None if candidates is None else candidates[rows, columns][None]
        language_model = self._language_model(model)
        with ExitStack() as until_forward:
            until_done = self._until_backward if torch.is_grad_enabled() else until_forward
            if self.shares_prefixes and until_done is not None:
                ends = places.new_zeros(len(input_ids)).scatter_reduce(0, rows, places, "amax")
                is_read = torch.arange(input_ids.size(1), device=ends.device) < ends[:, None]
                tree = PrefixTree(input_ids, attention_mask.bool() & is_read, self._pad_to_multiple_of)
                inputs = {"input_ids": tree.input_ids, "position_ids": tree.position_ids, "tree": tree}
                sources, self._windows = tree.nodes[rows, places - 1], tree.windows
                until_done.enter_context(attention_implementation(language_model, ATTENTION))
            else:
                inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
                sources = rows * input_ids.size(1) + places - 1
            until_forward.enter_context(language_model.base_model.register_forward_hook(_keeping(sources)))
            with self._accelerator.autocast():
                logprobs, entropies = score_targets(model, inputs, targets, candidates)

        def in_place(figure: Any) -> Any:
            return figure.new_zeros(wanted.shape).index_put((rows, columns), figure[0]) * wanted

        return in_place(logprobs), None if entropies is None else in_place(entropies), None

    def _language_model(self, model: Any) -> Any:
        unwrapped = self._accelerator.unwrap_model(model)
        return unwrapped.get_base_model() if hasattr(unwrapped, "get_base_model") else unwrapped

    def why_wrong(self, model: Any, trl_scorer: TRLScorer) -> str | None:
        """Score a few rows that share prefixes, beside TRL's own way, and say what went wrong."""
        input_ids = torch.arange(10, 34, device=self._accelerator.device).repeat(3, 1)
        input_ids[1, 12:] += 20
        input_ids[2] = input_ids[2].flip(0)
        attention_mask, width = torch.ones_like(input_ids), 16
        attention_mask[2, :3] = attention_mask[1, -2:] = 0
        loss_mask, config = attention_mask[:, -width:], model.config.get_text_config()
        with evaluation_mode(model):
            expected = trl_scorer(model, input_ids, attention_mask, width)[0][loss_mask.bool()]
            try:
                if self.shares_prefixes:
                    require_attention_layers(config)
                found = self.score(model, input_ids, attention_mask, width, loss_mask=loss_mask)[0][loss_mask.bool()]
                if self.shares_prefixes:
                    require_same_windows(config, len(self._windows), set(self._windows.values()))
            except Exception as error:
                return f"this model does not allow it ({error})"
        is_exact = model.dtype == torch.float32 and self._accelerator.mixed_precision == "no"
        is_exact = is_exact and not (input_ids.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32")
        # Rounding alone gives 0.03 for SmolLM2 in bf16.
        allowed = (1e-3 if is_exact else 0.1) * (expected - expected.mean()).norm()
        return None if (found - expected).norm() <= allowed else "this model's results would differ from TRL's"


def _keeping(sources: torch.Tensor) -> Callable[..., None]:
    def hook(module: Any, arguments: Any, output: Any) -> None:
        states = output.last_hidden_state.flatten(0, 1)
        output.last_hidden_state = states.index_select(0, sources.to(states.device))[None]

    return hook


def choose_scorer(
    trainer: Any, trl_scorer: TRLScorer, override: str | None, say: Callable[[str], None]
) -> LossTokenScorer | None:
    """The fastest scorer that gives TRL's gradient. Every rank must call this, and gets the same answer.

    `override` says how the user has changed the loss, if they have.
    """
    scorer = LossTokenScorer(trainer.accelerator, trainer.pad_to_multiple_of)
    if reason := override or _why_not_at_all(trainer) or on_any_rank(scorer.why_wrong(trainer.model, trl_scorer)):
        say(ALL_OFF.format(reason))
        return None
    scorer.shares_prefixes = True
    if reason := why_batches_matter(trainer) or on_any_rank(scorer.why_wrong(trainer.model, trl_scorer)):
        say(f"Computing a shared prompt again for each rollout, because {reason}.")
        scorer.shares_prefixes = False
    return scorer


def _why_not_at_all(trainer: Any) -> str | None:
    args = trainer.args
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return "FSDP or DeepSpeed is in use"
    if args.n_gpu > 1 or getattr(trainer.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1:
        return "a batch or the model is split across devices"
    if args.torch_compile:
        return "`torch_compile` would compile the model again for each batch"
    if trainer.aux_loss_enabled:
        return "the loss that balances the experts counts every token"
    return None
