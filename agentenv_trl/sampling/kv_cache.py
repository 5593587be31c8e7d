"""A cache with a row for each rollout, in which every row has its own length.

transformers' own caches keep all rows at one length, so a rollout could neither join a batch late nor keep its history
while its tool runs. Here the model gets the rows' new tokens end to end, and each row may bring any number of them.
"""

import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from agentenv_trl.modeling.attention import AttentionOptions, attend, causal_mask, without_cudnn
from agentenv_trl.modeling.mixing import Recur, TokenMixers, TokenMixing
from agentenv_trl.modeling.recurrence import RecurrentState
from agentenv_trl.modeling.trials import is_within_rounding, ordinary_tokens

_GROWTH_TOKENS = 128
_READ_TOKENS = 64
"""A history is read in multiples of this, so that kernels meet few shapes."""


class Chunk(NamedTuple):
    """The new tokens of one row."""

    row: int
    start: int
    ids: list[int]
    logits: int = 0
    """After how many of its last tokens the logits are wanted."""


class KVCache:
    def __init__(self, model: Any) -> None:
        self.mixers = TokenMixers(model)
        self.layers: dict[Any, list[torch.Tensor]] = {}
        """For each attention module, its keys and its values, of shape (rows, heads, tokens, head size)."""
        self.states: dict[Any, RecurrentState] = {module: RecurrentState() for module in self.mixers.recurrent}
        """For each recurrent module, its state. Row `n` has the current one at `2 * n`, then a saved one."""
        self._model = model
        self._rows = self._tokens = 0

    def clear(self) -> None:
        self.layers.clear()
        self.states.clear()

    def reserve(self, rows: int, tokens: int) -> None:
        more_rows, more_tokens = max(0, rows - self._rows), max(0, tokens - self._tokens)
        more_tokens += -more_tokens % _GROWTH_TOKENS
        if not (more_rows or more_tokens):
            return
        for pair in self.layers.values():
            pair[:] = [functional.pad(tensor, (0, 0, 0, more_tokens, 0, 0, 0, more_rows)) for tensor in pair]
        for state in self.states.values() if more_rows else ():
            for name, tensor in state.tensors.items():
                state.tensors[name] = torch.cat([tensor, tensor.new_zeros(2 * more_rows, *tensor.shape[1:])])
        self._rows, self._tokens = self._rows + more_rows, self._tokens + more_tokens

    def copy_rows(self, sources: list[int], targets: list[int], tokens: int) -> None:
        _copy([tensor[:, :, :tokens] for pair in self.layers.values() for tensor in pair], sources, targets)
        _copy([tensor.unflatten(0, (-1, 2)) for tensor in self._state_tensors], sources, targets)

    def save_states(self, rows: list[int]) -> None:
        """Keys and values can be cut at any token, but a recurrent state can only go back to one that was saved."""
        _copy(self._state_tensors, [2 * row for row in rows], [2 * row + 1 for row in rows])

    def restore_states(self, rows: list[int]) -> None:
        _copy(self._state_tensors, [2 * row + 1 for row in rows], [2 * row for row in rows])

    @property
    def _state_tensors(self) -> list[torch.Tensor]:
        return [tensor for state in self.states.values() for tensor in state.tensors.values()]

    def forward(self, chunks: Sequence[Chunk]) -> tuple[torch.Tensor, TokenMixing]:
        """Run the chunks, which come in the order of their rows. Returns the logits that they ask for, end to end."""
        self.reserve(chunks[-1].row + 1, max(chunk.start + len(chunk.ids) for chunk in chunks))
        for row in (chunk.row for chunk in chunks if chunk.start == 0):
            for tensor in self._state_tensors:
                tensor[2 * row] = 0
        step = _Step(self, chunks, self._model.device)
        with self.mixers.taken_over(step), without_cudnn():
            wanted = step.tensor(step.wanted)
            output = self._model(
                input_ids=step.ids,
                position_ids=step.positions[None],
                use_cache=False,
                logits_to_keep=wanted,
                mixing=step,
            )
        return output.logits[0], step

    def storage(self, module: Any, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        if module not in self.layers:
            shapes = [(self._rows, tensor.shape[1], self._tokens, tensor.shape[2]) for tensor in (key, value)]
            self.layers[module] = [value.new_zeros(shape) for shape in shapes]
        return self.layers[module]

    def store_state(self, module: Any, rows: torch.Tensor, state: RecurrentState) -> None:
        stored = self.states[module].tensors
        for name, tensor in state.tensors.items():
            if name not in stored:
                stored[name] = tensor.new_zeros(2 * self._rows, *tensor.shape[1:])
            stored[name][rows] = tensor


def _copy(tensors: Sequence[torch.Tensor], sources: list[int], targets: list[int]) -> None:
    if tensors and sources:
        source_rows, target_rows = torch.tensor([sources, targets], device=tensors[0].device)
        for tensor in tensors:
            tensor[target_rows.to(tensor.device)] = tensor[source_rows.to(tensor.device)]


class _Block(NamedTuple):
    """Neighbouring rows that attend in one call. Their history is read as a view, and never copied."""

    rows: slice
    tokens: torch.Tensor
    """For each row, its places in the step. A shorter chunk is padded with its last."""
    start: int
    end: int
    """The positions between which all its chunks lie."""

    def seen(self, window: int | None) -> slice:
        first = max(0, self.start - window + 1) if window else 0
        return slice(first - first % _READ_TOKENS, self.end + -self.end % _READ_TOKENS)


class _Step(TokenMixing):
    """One forward pass: where its tokens go in the cache, and which cached tokens each of them sees."""

    def __init__(self, cache: KVCache, chunks: Sequence[Chunk], device: torch.device) -> None:
        super().__init__()
        self._cache, self._chunks, self._device = cache, chunks, device
        self._places: dict[int, range] = {}
        self.wanted: list[int] = []
        ids: list[int] = []
        for chunk in chunks:
            self._places[chunk.row] = range(len(ids), len(ids) + len(chunk.ids))
            ids += chunk.ids
            self.wanted += range(len(ids) - chunk.logits, len(ids))
        self.ids = self.tensor([ids])
        self.positions = self.tensor([chunk.start + at for chunk in chunks for at in range(len(chunk.ids))])
        self._rows = self.tensor([chunk.row for chunk in chunks for _ in chunk.ids])
        self._masks: dict[tuple[Any, ...], torch.Tensor] = {}
        self._stored: dict[tuple[Any, ...], tuple[Any, list[torch.Tensor]]] = {}

    def tensor(self, numbers: list[Any]) -> torch.Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self._device)

    def attend(self, module: Any, query: Any, key: Any, value: Any, options: AttentionOptions) -> torch.Tensor:
        (blocks, places), (keys, values) = self._blocks, self._store(module, key, value)
        key_heads, groups, outputs = key.size(1), query.size(1) // key.size(1), []
        for block in blocks:
            rows, width = block.tokens.shape
            seen = block.seen(options.window)
            # Query heads that share a key head are laid end to end, so the keys are read once for all of them.
            queries = query[block.tokens.to(query.device)].transpose(1, 2).reshape(rows, key_heads, groups * width, -1)
            sinks = None if options.sinks is None else options.sinks.repeat_interleave(width).view(key_heads, -1, 1)
            output = attend(
                *(queries, keys[block.rows, :, seen], values[block.rows, :, seen]),
                self._mask(block, seen, groups, options.window, query),
                options._replace(sinks=sinks),
            )
            outputs.append(output.reshape(rows, query.size(1), width, -1).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)[places.to(query.device)]

    def _store(self, module: Any, key: Any, value: Any) -> list[torch.Tensor]:
        """Gemma 4's later layers are given the values of an earlier one, and then share its part of the cache."""
        if (same := (value.device, value.data_ptr())) not in self._stored:
            pair = self._cache.storage(module, key, value)
            for stored, new in zip(pair, (key, value), strict=True):
                stored[self._rows.to(key.device), :, self.positions.to(key.device)] = new
            self._stored[same] = value, pair  # Holding `value` keeps another tensor from taking its address.
        return self._stored[same][1]

    def _mask(self, block: _Block, seen: slice, groups: int, window: int | None, query: Any) -> torch.Tensor:
        if (kind := (block.rows.start, groups, window, query.device)) not in self._masks:
            places = self.positions[block.tokens].repeat(1, groups)[:, None].to(query.device) - seen.start
            self._masks[kind] = causal_mask(places, seen.stop - seen.start, window, query.dtype)
        return self._masks[kind]

    @cached_property
    def _blocks(self) -> tuple[list[_Block], torch.Tensor]:
        """The blocks, and where each token's result lies once their results are laid end to end."""
        blocks, places, results = [], list[int](), 0
        for run in _runs(self._chunks, self._device):
            width, padded = max(len(chunk.ids) for chunk in run), []
            for own in (self._places[chunk.row] for chunk in run):
                padded.append([*own, *[own[-1]] * (width - len(own))])
                places += range(results, results + len(own))
                results += width
            start, end = min(chunk.start for chunk in run), max(chunk.start + len(chunk.ids) for chunk in run)
            blocks.append(_Block(slice(run[0].row, run[-1].row + 1), self.tensor(padded), start, end))
        return blocks, self.tensor(places)

    def recur(self, module: Any, run: Recur, hidden_states: Any) -> torch.Tensor:
        output = None
        for rows, tokens in ((each.to(hidden_states.device) for each in stage) for stage in self._stages):
            state = self._cache.states[module].of_rows(rows)
            result = run(hidden_states[tokens], state)
            self._cache.store_state(module, rows, state)
            output = result.new_empty(len(hidden_states), result.size(-1)) if output is None else output
            output[tokens] = result
        return output

    @cached_property
    def _stages(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The rows of the state and the tokens for each call of a recurrent layer, whose state padding would spoil."""
        stages, left = [], dict(self._places)
        while left:
            # The middle length takes few calls, whether the rows have one length or many.
            width = statistics.median_high(set(map(len, left.values())))
            taken = {row: places[:width] for row, places in left.items() if len(places) >= width}
            rows = list(taken)
            if width > 1 and self._device.type == "cuda":  # Their kernels are compiled for each number of rows.
                rows += rows[-1:] * (2 ** (len(rows) - 1).bit_length() - len(rows))
            stages.append((self.tensor([2 * row for row in rows]), self.tensor([list(taken[row]) for row in rows])))
            left = {row: rest for row, places in left.items() if (rest := places[width * (row in taken) :])}
        return stages


def _runs(chunks: Sequence[Chunk], device: torch.device) -> list[list[Chunk]]:
    """Groups the chunks of neighbouring rows, as long as padding them to one width costs less than another call."""
    most_padding = 8 if device.type == "cpu" else 1024
    runs: list[list[Chunk]] = []
    width = tokens = 0
    for chunk in chunks:
        width, tokens = max(width, len(chunk.ids)), tokens + len(chunk.ids)
        is_neighbour = runs and runs[-1][-1].row == chunk.row - 1
        if not is_neighbour or (len(runs[-1]) + 1) * width - tokens > most_padding:
            runs.append([])
            width = tokens = len(chunk.ids)
        runs[-1].append(chunk)
    return runs


def why_unsupported(model: Any) -> str | None:
    """Try the cache on a few tokens, beside a plain forward pass. This needs evaluation mode, with no gradients."""
    try:
        ids = ordinary_tokens(model, 12).tolist()
        cache = KVCache(model)
        cache.mixers.require_known_layers()
        if not cache.mixers.take_states:
            return "this model's recurrent layers need transformers 5.24 or later to use our cache"
        cache.forward([Chunk(0, 0, ids[:-3]), Chunk(1, 0, ids[:4])])
        ours, step = cache.forward([Chunk(0, len(ids) - 3, ids[-3:], logits=1), Chunk(1, 4, ids[4:5], logits=1)])
        plain = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0, [-1, 4]].float()
        cache.mixers.require_same_windows(step.windows)
    except Exception as error:
        return f"the model cannot use our cache ({error})"
    # Logits share an offset that changes no probability, and that rounding moves a long way.
    is_same = is_within_rounding(ours.float().log_softmax(-1), plain.log_softmax(-1))
    return None if is_same else "the model's results differ with our cache"
