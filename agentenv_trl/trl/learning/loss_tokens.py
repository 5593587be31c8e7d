"""Computes the log-probabilities of the tokens that carry loss, and of no others.

The output layer stays TRL's own, with its temperature and its sampling mask. It is only given fewer hidden states.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from agentenv_trl.chat.models import evaluation_mode
from agentenv_trl.modeling.mixing import TokenMixers
from agentenv_trl.modeling.trials import is_within_rounding, ordinary_tokens
from agentenv_trl.trl.adapter import TokenScores, score_targets
from agentenv_trl.trl.distributed import is_sharded, on_any_rank
from agentenv_trl.trl.learning.prefix_tree import PrefixTree
from agentenv_trl.trl.learning.regrouping import why_batches_matter
from agentenv_trl.utils.attributes import replaced

ALL_OFF = "Learning as TRL does, from every token, because {}."


class Targets(NamedTuple):
    """The tokens that carry loss, in order. If none does, one stands in, since the backward pass needs a graph."""

    rows: Any
    columns: Any
    """Their places in the completions."""
    places: Any
    """Their places in the whole rows."""
    is_real: Any

    @classmethod
    def of(cls, attention_mask: Any, loss_mask: Any) -> "Targets":
        start = attention_mask.size(1) - loss_mask.size(1)
        wanted = (loss_mask > 0) & attention_mask[:, start:].bool()
        rows, columns = wanted.nonzero(as_tuple=True)
        if not len(rows):
            rows = columns = rows.new_zeros(1)
        return cls(rows, columns, columns + start, wanted[rows, columns])


class LossTokenScorer:
    """With `shares_prefixes`, it also runs the rows as a tree of their prefixes."""

    def __init__(self, trainer: Any, model: Any) -> None:
        self.shares_prefixes = False
        self._accelerator = trainer.accelerator
        language_model = _language_model(self._accelerator, model)
        self._implementation: str = language_model.config.get_text_config()._attn_implementation
        # One more call of a recurrent layer costs a CPU as much as a few tokens, and a GPU as much as many.
        self._spare_tokens: float = 64 if trainer.args.device.type == "cpu" else 4096
        # Sharded ranks must make the same calls, so they make one. That one needs no state.
        if is_sharded(trainer) or not TokenMixers(language_model).take_states:
            self._spare_tokens = math.inf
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
        self,
        model: Any,
        input_ids: Any,
        attention_mask: Any,
        width: int,
        *,
        loss_mask: Any,
        candidates: Any = None,
        balances_experts: bool = False,
    ) -> TokenScores:
        """The figures of the last `width` tokens of each row. They are 0 for a token that carries no loss."""
        targets = Targets.of(attention_mask, loss_mask[:, :width])
        rows, columns, places, is_real = targets
        candidates = candidates[rows, columns][None] if candidates is not None and is_real.any() else None
        with self._keeping(model, input_ids, attention_mask, targets, reads_all=balances_experts) as inputs:
            scores = score_targets(model, inputs, input_ids[rows, places][None], candidates, balances_experts)

        def in_place(figure: Any) -> Any:
            return figure.new_zeros(len(input_ids), width).index_put((rows, columns), figure[0] * is_real)

        logprobs, entropies, balancing_loss = scores
        return in_place(logprobs), None if entropies is None else in_place(entropies), balancing_loss

    def hidden_states(
        self, model: Any, input_ids: Any, attention_mask: Any, targets: Targets, images: Mapping[str, Any]
    ) -> Any:
        """The last hidden state that predicts each target. `images` are the model's inputs for them."""
        kept = []
        with (
            replaced(self, shares_prefixes=self.shares_prefixes and not images),
            self._keeping(model, input_ids, attention_mask, targets) as inputs,
            backbone(self._accelerator, model).register_forward_hook(
                lambda *call: kept.append(call[-1].last_hidden_state)
            ),
        ):
            model(**inputs, **images, use_cache=False, logits_to_keep=input_ids.new_zeros(1))
        return kept[0][0]

    @contextmanager
    def _keeping(
        self, model: Any, input_ids: Any, attention_mask: Any, targets: Targets, reads_all: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Gives the inputs for one call of the model, whose output layer then gets a hidden state for each target."""
        rows, places = targets.rows, targets.places
        with ExitStack() as until_forward:
            until_done = self._until_backward if torch.is_grad_enabled() else until_forward
            if self.shares_prefixes and until_done is not None:
                included = attention_mask.bool()
                if not reads_all:
                    ends = places.new_zeros(len(input_ids)).scatter_reduce(0, rows, places, "amax")
                    included = included & (torch.arange(input_ids.size(1), device=ends.device) < ends[:, None])
                tree = PrefixTree(input_ids, included, self._implementation, self._spare_tokens)
                inputs = {"input_ids": tree.input_ids, "position_ids": tree.position_ids, "mixing": tree}
                hook, self._windows = _selecting(tree.nodes[rows, places - 1], tree.occurrences), tree.windows
                until_done.enter_context(TokenMixers(_language_model(self._accelerator, model)).taken_over(tree))
            else:
                inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
                hook = _selecting(rows * input_ids.size(1) + places - 1)
            until_forward.enter_context(backbone(self._accelerator, model).register_forward_hook(hook, prepend=True))
            with self._accelerator.autocast():
                yield inputs

    def zero_loss(self, model: Any) -> Any:
        """A loss of 0 that has gone through the model, on as few tokens as can."""
        ones = torch.ones(1, 3, dtype=torch.long, device=self._accelerator.device)
        return self.score(model, ones, ones, 1, loss_mask=ones[:, :1])[0].sum() * 0

    def why_wrong(self, model: Any, trl_scorer: Callable[..., TokenScores]) -> str | None:
        """Score a few rows beside TRL's own way, and say what went wrong."""

        def ours(input_ids: Any, attention_mask: Any, mask: Any) -> Any:
            return self.score(model, input_ids, attention_mask, mask.size(1), loss_mask=mask)[0][mask.bool()]

        def trls(input_ids: Any, attention_mask: Any, mask: Any) -> Any:
            return trl_scorer(model, input_ids, attention_mask, mask.size(1))[0][mask.bool()]

        return self._trial(model, ours, trls)

    def why_no_tree(self, model: Any) -> str | None:
        """The same for `hidden_states`, with shared prefixes beside without."""

        def states(shares_prefixes: bool, input_ids: Any, attention_mask: Any, mask: Any) -> Any:
            with replaced(self, shares_prefixes=shares_prefixes):
                return self.hidden_states(
                    model, input_ids, attention_mask, Targets.of(attention_mask, mask), {}
                ).float()

        with replaced(self, shares_prefixes=True):
            reason = why_batches_matter(_language_model(self._accelerator, model))
            return reason or self._trial(model, partial(states, True), partial(states, False))

    def _trial(self, model: Any, ours: Callable[..., Any], plain: Callable[..., Any]) -> str | None:
        input_ids = ordinary_tokens(_language_model(self._accelerator, model), 24).repeat(3, 1)
        input_ids = input_ids.to(self._accelerator.device)
        input_ids[1, 12:] += 20
        input_ids[2] = input_ids[2].flip(0)
        attention_mask = torch.ones_like(input_ids)
        attention_mask[2, :3] = attention_mask[1, -2:] = 0
        rows = input_ids, attention_mask, attention_mask[:, -16:]
        # With no tokens to spare, even these few rows take a recurrent layer through several stages.
        spare_tokens = self._spare_tokens if math.isinf(self._spare_tokens) else 0
        with evaluation_mode(model), replaced(self, _spare_tokens=spare_tokens):
            expected = plain(*rows)
            try:
                if self.shares_prefixes:
                    (mixers := TokenMixers(_language_model(self._accelerator, model))).require_known_layers()
                found = ours(*rows)
                if self.shares_prefixes:
                    mixers.require_same_windows(self._windows)
            except Exception as error:
                return f"this model does not allow it ({error})"
        is_float32 = model.dtype == torch.float32 and self._accelerator.mixed_precision == "no"
        is_same = is_within_rounding(found, expected, is_float32)
        return None if is_same else "this model's results would differ from TRL's"


def _language_model(accelerator: Any, model: Any) -> Any:
    unwrapped = accelerator.unwrap_model(model)
    return unwrapped.get_base_model() if hasattr(unwrapped, "get_base_model") else unwrapped


def backbone(accelerator: Any, model: Any) -> Any:
    """The model without its wrappers and its output layer."""
    return _language_model(accelerator, model).base_model


def _selecting(sources: torch.Tensor, occurrences: torch.Tensor | None = None) -> Callable[..., None]:
    """A hook that keeps the hidden states at `sources`. A tree's node counts for the routers as often as it occurs."""

    def hook(module: Any, arguments: Any, output: Any) -> None:
        states = output.last_hidden_state.flatten(0, 1)
        output.last_hidden_state = states.index_select(0, sources.to(states.device))[None]
        if occurrences is not None and getattr(output, "router_logits", None):
            by_node = (logits.flatten(0, -2) for logits in output.router_logits)
            output.router_logits = tuple(logits.index_select(0, occurrences.to(logits.device)) for logits in by_node)

    return hook


def choose_scorer(
    trainer: Any, trl_scorer: Callable[..., TokenScores], override: str | None, say: Callable[[str], None]
) -> LossTokenScorer | None:
    """The fastest scorer that gives TRL's gradient. Every rank must call this, and gets the same answer.

    `override` says how the user has changed the loss, if they have.
    """
    scorer = LossTokenScorer(trainer, trainer.model)
    if reason := override or _why_not_at_all(trainer) or on_any_rank(scorer.why_wrong(trainer.model, trl_scorer)):
        say(ALL_OFF.format(reason))
        return None
    scorer.shares_prefixes = True
    if reason := why_batches_matter(trainer.model) or on_any_rank(scorer.why_wrong(trainer.model, trl_scorer)):
        say(f"Computing a shared prompt again for each rollout, because {reason}.")
        scorer.shares_prefixes = False
    return scorer


def _why_not_at_all(trainer: Any) -> str | None:
    args = trainer.args
    if args.n_gpu > 1 or getattr(trainer.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1:
        return "a batch or the model is split across devices"
    if args.torch_compile:
        return "`torch_compile` would compile the model again for each batch"
    return None
