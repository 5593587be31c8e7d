"""A model's tokenizer and template, set up as `AgentGRPOTrainer` would. Importing this loads transformers and TRL."""

import copy
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase
from trl import chat_template_utils

from agentenv_trl.core.errors import SetupError
from agentenv_trl.inspect.records import Messages
from agentenv_trl.rollout.models import base_model
from agentenv_trl.trl.templates import control_token_defuser, ensure_tool_template, training_template
from agentenv_trl.trl.warm_start import sft_dataset

Tools = list[dict[str, Any]]


class Chat:
    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None, config: Any = None) -> None:
        self.tokenizer = tokenizer
        self.borrowed_template = ensure_tool_template(tokenizer)
        self.defuse = control_token_defuser(tokenizer)
        self.context_length: int | None = config and getattr(config.get_text_config(), "max_position_embeddings", None)
        self._template_kwargs = dict(template_kwargs or {})

    @classmethod
    def of(cls, model: Any, template_kwargs: Mapping[str, Any] | None = None, tokenizer: Any = None) -> Self:
        """From a name or a folder (of a model or an adapter), a loaded model, or a tokenizer, which is copied."""
        if isinstance(model, PreTrainedTokenizerBase):
            return cls(copy.deepcopy(model), template_kwargs)
        is_name = isinstance(model, str | os.PathLike)
        name = os.fspath(model) if is_name else model.config.name_or_path
        try:
            base = base_model(name) if is_name else None
            config = AutoConfig.from_pretrained(base or name) if is_name else model.config
            return cls(copy.deepcopy(tokenizer) or _load_tokenizer(name, base), template_kwargs, config)
        except SetupError:
            raise
        except (OSError, ValueError) as error:
            raise SetupError(
                f"Cannot load the model {name!r}: {str(error).partition(chr(10))[0]}\n"
                "Give a model's name on the Hub, or a folder with a model or an adapter, and its tokenizer."
            ) from error

    @cached_property
    def template(self) -> str:
        """The template that training renders with."""
        tokenizer = self.tokenizer
        try:
            if not (getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None)):
                chat_template_utils.add_response_schema(tokenizer)
            return str(training_template(tokenizer) or tokenizer.chat_template)
        except ValueError as error:
            raise SetupError(f"TRL cannot train on this model's chat template with tools: {error}") from error

    def end_ids(self, declared: int | list[int] | None) -> list[int]:
        """The tokens that end a turn: the tokenizer's, the template's, and those that the model declares."""
        of_turn = chat_template_utils.get_chat_template_end_of_turn_token_id(
            self.tokenizer, chat_template=self.template
        )
        ids = [self.tokenizer.eos_token_id, of_turn, *(declared if isinstance(declared, list) else [declared])]
        return [token for token in dict.fromkeys(ids) if token is not None]

    def prompt_ids(self, messages: Messages, tools: Tools) -> list[int]:
        return self._render(messages, tools=tools or None, add_generation_prompt=True)

    def result_ids(self, results: Messages) -> list[int]:
        """What follows a turn's end token: the results of its calls, and the opening of the next turn."""
        call = {"type": "function", "function": {"name": results[0]["name"], "arguments": {}}}
        turn: Messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        before, after = self._render(turn), self._render(turn + results, add_generation_prompt=True)
        while not self.tokenizer.decode(before[-1:]).strip():
            before.pop()
        if after[: len(before)] != before:
            raise SetupError("This chat template rewrites a turn once its result follows, so it cannot be trained on.")
        return after[len(before) :]

    def parse(self, ids: list[int], prompt: list[int], tools: Tools) -> dict[str, Any]:
        return dict(chat_template_utils.parse_response(self.tokenizer, ids, prefix=prompt, tools=tools))

    def encode(self, messages: Messages, tools: Tools) -> tuple[list[int], list[int]]:
        """A whole game's tokens and labels."""
        row = sft_dataset([{"messages": messages, "tools": tools}], self.tokenizer, self._template_kwargs)[0]
        return row["input_ids"], row["labels"]

    def _render(self, messages: Messages, **options: Any) -> list[int]:
        options |= {"chat_template": self.template, "return_dict": False, **self._template_kwargs}
        return list(self.tokenizer.apply_chat_template(messages, **options))


def _load_tokenizer(name: str, base: str | None) -> Any:
    if base is not None and os.path.isdir(name) and not os.path.isfile(os.path.join(name, "tokenizer_config.json")):
        name = base
    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError):
        if base is None:
            raise
        return AutoTokenizer.from_pretrained(base)
