"""Tells TRL's generation engines, vLLM and transformers, which rows to sample and where to stop."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from transformers import StoppingCriteriaList

from agentenv_trl.core.errors import logger
from agentenv_trl.rollout.reading import STOP
from agentenv_trl.trl.turns import Turn, TurnFormat, TurnStopper

_MAX_NESTING = 100  # whoever logs or copies a message recurses through it too


def configure_stops(trainer: Any, turn_format: TurnFormat) -> None:
    """Make `</tool_call>` the only stop string, and keep the model's own end tokens."""
    options = trainer.vllm_generation.generation_kwargs if trainer.use_vllm else trainer.generation_kwargs
    for name in ("stop", "stop_strings"):
        theirs = options.pop(name, None)
        if theirs and theirs not in (STOP, [STOP]):
            logger.warning(
                "Ignoring generation_kwargs[%r]=%r: a turn cut there would be malformed. "
                "Turns end at %s or the model's end-of-turn token, and <done> is found without stopping.",
                *(name, theirs, STOP),
            )
    if not trainer.use_vllm:
        trainer.generation_config.stop_strings = None
        return
    # A user's list replaces TRL's.
    options["stop_token_ids"] = list(dict.fromkeys([*trainer.eos_token_ids, *(options.get("stop_token_ids") or ())]))
    if turn_format.stops:
        # vLLM looks for a stop string in decoded text, from which it would drop a tag that is a special token.
        options.update(stop=[STOP], skip_special_tokens=False)


@contextmanager
def limited(trainer: Any, turns: Sequence[Turn], turn_format: TurnFormat, most_tokens: int) -> Iterator[None]:
    """For one call, sample no further than the turns have room for, nor past a call."""
    if trainer.use_vllm:
        with _replaced(trainer.vllm_generation, "max_completion_length", most_tokens):
            yield
        return
    # TRL passes `generate` only a config, and stop strings in a config need a tokenizer that it does not pass.
    model = trainer.accelerator.unwrap_model(trainer.model_wrapped, keep_torch_compile=False)
    criteria = StoppingCriteriaList([TurnStopper(turns, turn_format)])
    with _replaced(model, "generate", partial(model.generate, stopping_criteria=criteria)):
        yield


def tolerant_parser(tokenizer: Any) -> AbstractContextManager[None]:
    """A repetition loop of brackets overflows the parser's stack. That is a malformed call, not the end of a run."""
    parse = tokenizer.parse_response

    def parse_response(*args: Any, **kwargs: Any) -> Any:
        try:
            message = parse(*args, **kwargs)
        except RecursionError:
            raise ValueError("nested too deeply") from None
        if _depth_exceeds(message, _MAX_NESTING):
            raise ValueError("nested too deeply")
        return message

    return _replaced(tokenizer, "parse_response", parse_response)


def _depth_exceeds(value: Any, limit: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return limit < 0 or any(_depth_exceeds(item, limit - 1) for item in items)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def context_length(trainer: Any) -> int:
    if trainer.use_vllm and trainer.vllm_mode == "colocate":
        return int(trainer.vllm_generation.llm.llm_engine.model_config.max_model_len)
    return int(trainer.model.config.get_text_config().max_position_embeddings)


def select_rows(
    turns: Sequence[Turn], wanted: list[int], images: Any, fields: dict[str, Any], keep_all: bool
) -> tuple[list[int], tuple[Any, ...]]:
    """The rows to sample, and their prompts, images and multimodal fields.

    Pixels come as one tensor for the batch, so with them every row is sampled, and those not wanted are dropped.
    """
    per_token = {name for name, field in fields.items() if isinstance(field, list) and name.endswith("token_type_ids")}
    rows = list(range(len(turns))) if keep_all or (wanted and set(fields) - per_token) else wanted
    going_on = set(wanted)
    prompts = [turns[row].prompt + (turns[row].ids if row in going_on else []) for row in rows]
    selected = dict(fields) if rows else {}
    for name in per_token & set(selected):
        given = [fields[name][row] for row in rows]
        selected[name] = [types + [0] * (len(ids) - len(types)) for types, ids in zip(given, prompts, strict=True)]
    return rows, (prompts, images and [images[row] for row in rows], selected)
