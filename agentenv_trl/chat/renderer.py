"""The one place that turns messages into tokens, and sampled tokens into a message. Importing it loads TRL."""

import contextlib
import copy
import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from typing import Any, Self

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl import prepare_multimodal_messages

from agentenv_trl.chat.messages import images_in, text_of, with_blocks, without_optional_images, without_text_blocks
from agentenv_trl.chat.models import load_config_and_tokenizer
from agentenv_trl.chat.parsers import turn_opening
from agentenv_trl.chat.pieces import Cuts, Pieces
from agentenv_trl.chat.schemas import as_parameters, shown_schema
from agentenv_trl.chat.stops import TurnFormat
from agentenv_trl.chat.templates import (
    borrow_tool_template,
    control_token_defuser,
    has_parser,
    has_tool_template,
    set_parser,
    token_defuser,
    training_template,
)
from agentenv_trl.chat.tokens import Tools
from agentenv_trl.chat.vision import Vision
from agentenv_trl.core.content import Messages, assistant_message, portable_messages
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.images import pictures_of
from agentenv_trl.core.signatures import map_texts
from agentenv_trl.utils.trl_helpers import parse_response

_OPENING_TOKENS = 64  # This is enough to spell the opening of a turn a character at a time.
_QUESTION = {"role": "user", "content": "?"}
_PROBE = assistant_message(calls=[("probe", {})])
_RESULT = {"role": "tool", "name": "probe", "content": "?"}
_TOOL = shown_schema("probe", "?", as_parameters({}))


class RefusedMessagesError(SetupError):
    """The chat template cannot show messages of these roles in this order, whatever they say."""


class Renderer:
    """A model's tokenizer and chat template, set up as `GRPOTrainer` does. An unusable template is refused here."""

    def __init__(
        self,
        processing_class: Any,
        template_kwargs: Mapping[str, Any] | None = None,
        *,
        context_length: int | None = None,
        stop_at_tool_call: bool = True,
        parses_calls: bool = True,
        model_config: Any = None,
        processor: Any = None,
    ) -> None:
        """Without `parses_calls`, as for supervised data or a world with no tools, a template needs no parser.

        `processor` is for images alone, where `processing_class` is a tokenizer.
        """
        self._processor = processing_class if isinstance(processing_class, ProcessorMixin) else None
        self.tokenizer = processing_class if self._processor is None else processing_class.tokenizer
        self.context_length = context_length
        self.vision = Vision(self.tokenizer, model_config, self._processor or processor)
        self.borrowed_template = self._processor is None and borrow_tool_template(self.tokenizer)
        self.defuse = control_token_defuser(self.tokenizer)
        self._image_tokens = [text for token in self.vision.token_ids if (text := self.tokenizer.decode([token]))]
        self._defuse_image_tokens = token_defuser(self._image_tokens)
        self._pieces: Pieces | None = None
        self._template: str | None = None
        self._template_kwargs = dict(template_kwargs or {})
        self.why_no_calls = ""
        """An agent's tools are known only once it asks, and so this refusal has to wait."""
        for set_up in (set_parser, self._choose_template):
            try:
                set_up(processing_class)
            except SetupError as error:
                if parses_calls:
                    raise
                self.why_no_calls = self.why_no_calls or str(error)
        # The rollouts of a group share their prompt, and most worlds have few different results.
        self._remembered_prompt = lru_cache(maxsize=256)(lambda key: self._prompt_ids(*json.loads(key)))
        self._remembered_results = lru_cache(maxsize=4096)(lambda key: self._result_ids(json.loads(key)))
        self._remembered_turn = lru_cache(maxsize=4096)(lambda key: self._turn_ids(json.loads(key)))
        self._remembered_problem = lru_cache(maxsize=1024)(self._problem_with)
        self._after_call, self._after_reply = self._end_tokens()
        end_ids = {self.tokenizer.eos_token_id, *self._after_call, *self._after_reply} - {None}
        self.turns = TurnFormat(self.tokenizer, self._turn_text(_PROBE), end_ids, stop_at_tool_call)
        self._cuts, self._turn_opening = Cuts(self.tokenizer, end_ids), turn_opening(self.tokenizer)

    @classmethod
    def load(
        cls, model: Any, template_kwargs: Mapping[str, Any] | None = None, tokenizer: Any = None, **options: Any
    ) -> Self:
        """From a name or a folder, of a model or an adapter; a loaded model; or a tokenizer. No weights are loaded."""
        if isinstance(model, PreTrainedTokenizerBase):
            return cls(copy.deepcopy(model), template_kwargs, **options)
        config, tokenizer = load_config_and_tokenizer(model, copy.deepcopy(tokenizer))
        context_length = getattr(config.get_text_config(), "max_position_embeddings", None)
        processor = tokenizer if isinstance(tokenizer, ProcessorMixin) else None
        tokenizer = tokenizer if processor is None or has_tool_template(processor) else processor.tokenizer
        options |= {"context_length": context_length, "model_config": config, "processor": processor}
        return cls(tokenizer, template_kwargs, **options)

    @property
    def template(self) -> str | dict[str, str]:
        """The chat template that training renders with, which may be TRL's variant of the model's own."""
        template: str | dict[str, str] = self._template or (self._processor or self.tokenizer).chat_template
        return template

    def for_rollout(self) -> Self:
        """The same renderer, which remembers what it encodes and decodes for as long as the caller keeps it."""
        other, pieces = copy.copy(self), Pieces(self._cuts)
        other._pieces, other.turns = pieces, self.turns.decoding_with(pieces.decode)
        return other

    def add_end_ids(self, declared: int | Iterable[int] | None) -> None:
        """Also end turns at the tokens that the model's generation config names."""
        self.turns.end_ids |= {declared} if isinstance(declared, int) else set(declared or ())

    def shown(self, messages: Messages) -> Messages:
        """The messages with their images as blocks. A model that cannot see is spared those that are optional."""
        if self._image_tokens:  # A task, or the model in ordinary tokens, may have spelled one.
            with contextlib.suppress(RecursionError):  # The model can nest a call's arguments to any depth.
                messages = map_texts(self._defuse_image_tokens, messages)
        if not any(pictures_of(message.get("content")) for message in messages):
            return messages
        return with_blocks(messages if self.vision.can_see else without_optional_images(messages))

    def prompt_ids(self, messages: Messages, tools: Tools) -> list[int]:
        messages = self.shown(messages)
        try:
            return list(self._remembered_prompt(json.dumps([messages, tools])))
        except TypeError:  # JSON holds neither an image nor a tool that is a function.
            return self._prompt_ids(messages, tools)

    def result_ids(self, results: Messages) -> list[int]:
        """What follows a turn's end token: the results of its calls, and the opening of the next turn."""
        is_text = all(isinstance(result["content"], str) for result in results)
        ids = self._remembered_results(json.dumps(results)) if is_text else self._result_ids(results)
        return ids[ids[0] in self.turns.end_ids :]  # GLM opens a result with the token that the model stopped on.

    def served_text(self, messages: Messages, tools: Tools) -> str:
        """The context that an inference server would give the model, by the model's own template."""
        self._check_shown(messages, tools)
        if images_in(messages):
            return self.turns.decode(self._ids_with_images(messages, tools, None, add_generation_prompt=True))
        try:
            return str(self._apply(messages, tools, None, add_generation_prompt=True, tokenize=False))
        except TypeError:  # DeepSeek's own templates cannot render a call's arguments, which TRL's version mends.
            return self._text(messages, tools, add_generation_prompt=True)

    def turn_ids(self, message: dict[str, Any]) -> list[int]:
        """The tokens that a model would sample to write `message`, up to its end token."""
        return self._remembered_turn(json.dumps(message))

    def encode(self, text: str) -> list[int]:
        if self._pieces is not None:
            return self._pieces.encode(text)
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def parse(self, ids: list[int], prompt: list[int], tools: Tools) -> dict[str, Any]:
        """The message that the model wrote. A call that cannot be parsed stays in its text."""
        if ids and has_parser(self.tokenizer):  # The parser would take no tokens for an empty batch.
            return dict(parse_response(self.tokenizer, ids, prefix=self._prefix_to_parse(prompt), tools=tools))
        return assistant_message(
            self.tokenizer.decode(ids[: -1 if self.turns.is_ended(ids) else None], skip_special_tokens=True)
        )

    def _prefix_to_parse(self, prompt: list[int]) -> list[int]:
        """The parser decodes all its prefix, and reads only what follows the last opening of a turn.

        The tokens after the last end token are the template's, so an opening there is not one that the model spelled.
        """
        tail = prompt[-_OPENING_TOKENS:]
        tail = tail[self.turns.last_end(tail) :]
        return tail if self._turn_opening is None or self._turn_opening.search(self.turns.decode(tail)) else prompt

    def _choose_template(self, processing_class: Any) -> None:
        self._template = training_template(processing_class)
        try:
            self._result_ids([_RESULT])
        except (TypeError, ValueError) as error:
            raise SetupError(
                f"This chat template cannot be trained on with tools: {error}. If you edited it, make that edit in "
                "what `trl.get_training_chat_template(tokenizer)` gives for the original."
            ) from error

    def _check_shown(self, messages: Messages, tools: Tools) -> None:
        shape = tuple((each["role"], len(each.get("tool_calls") or ())) for each in portable_messages(messages))
        if problem := self._remembered_problem(shape, bool(tools)):
            roles = ", ".join(role for role, _ in shape[:20])
            raise RefusedMessagesError(
                f"The chat template {problem}. The messages have the roles {roles}. Change them, or the model."
            )

    def _problem_with(self, shape: tuple[tuple[str, int], ...], has_tools: bool) -> str:
        """We render stand-ins, since a template may trim a real text, or refuse what the model wrote."""
        messages, marks = [], dict[str, str]()
        for at, (role, count) in enumerate(shape):
            its = [f"mark{at}x{index}x" for index in range(count or 1)]
            marks |= dict.fromkeys(its, f"a {'call' if count else 'message'} of the role {role!r}")
            calls = assistant_message(calls=[("probe", {"key": mark}) for mark in its])
            messages.append(calls if count else (_RESULT if role == "tool" else {"role": role}) | {"content": its[0]})
        try:
            text = self._text(messages, [_TOOL] * has_tools, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and can raise anything.
            return f"refuses these messages ({error})"
        shown = set(re.findall(r"mark\d+x\d+x", text))
        return next((f"would leave out {what}" for mark, what in marks.items() if mark not in shown), "")

    def _prompt_ids(self, messages: Messages, tools: Tools) -> list[int]:
        self._check_shown(messages, tools)
        return self._ids(messages, tools, add_generation_prompt=True)

    def _result_ids(self, results: Messages) -> list[int]:
        turn = [_QUESTION, assistant_message(calls=[(results[0]["name"], {})])]
        before, after = self._ids(turn, []), self._ids(turn + results, [], add_generation_prompt=True)
        while not self.tokenizer.decode(before[-1:]).strip():
            before.pop()
        if after[: len(before)] == before:
            return after[len(before) :]
        # Qwen3's own template drops an empty `<think>` once a result follows. The turn still ends on the same token.
        ends = [index for index, token in enumerate(after) if token == before[-1]][before.count(before[-1]) - 1 :]
        if not ends or before[-1] not in self.tokenizer.added_tokens_decoder:
            raise SetupError("it rewrites the end of a turn once its result follows")
        return after[ends[0] + 1 :]

    def _turn_ids(self, message: dict[str, Any]) -> list[int]:
        ids = self.encode(self._turn_text(message))
        end = self._after_call if message.get("tool_calls") else self._after_reply
        return ids if self.turns.is_ended(ids) else ids + end

    def _turn_text(self, message: dict[str, Any]) -> str:
        opening = self._text([_QUESTION], [], add_generation_prompt=True)
        closed = self._text([_QUESTION, message], []).rstrip()
        shared = os.path.commonprefix([opening, closed])  # noqa: RUF071
        if shared == opening:
            return closed[len(opening) :]
        # Some templates open `<think>` for the model, but leave it out of a finished turn that has no reasoning.
        text = closed[len(re.sub(r"<[^<>]*$", "", shared)) :]
        return f"</think>{text}" if opening.rstrip().endswith("<think>") and "</think>" not in text else text

    def _end_tokens(self) -> tuple[list[int], list[int]]:
        """The added token that ends a turn with a call, and the one that ends a reply. Each list holds one at most."""
        reply = assistant_message("probe")
        if not self._turn_text(reply).endswith("probe"):
            ends = [self.encode(self._turn_text(message))[-1] for message in (_PROBE, reply)]
        else:  # GLM closes no turn. Its model stops on the token that opens the next message.
            after_reply = self._text([_QUESTION, reply, _QUESTION], []).rpartition("probe")[2]
            ends = [self._result_ids([_RESULT])[0], self.encode(after_reply)[0]]
        added = set(self.tokenizer.get_added_vocab().values())
        return [ends[0]] * (ends[0] in added), [ends[1]] * (ends[1] in added)

    def _text(self, messages: Messages, tools: Tools, **options: Any) -> str:
        return str(self._apply(messages, tools, self._template, tokenize=False, **options))

    def _ids(self, messages: Messages, tools: Tools, **options: Any) -> list[int]:
        if images_in(messages):
            return self._ids_with_images(messages, tools, self._template, **options)
        ids = self._apply(messages, tools, self._template, tokenize=True, return_dict=False, **options)
        return list(ids) if self._processor is None else [int(token) for token in ids[0]]

    def _ids_with_images(self, messages: Messages, tools: Tools, template: str | None, **options: Any) -> list[int]:
        """A template that does not write every image, as many do not in a tool's result, gets them as text."""
        images, token = images_in(messages), self.vision.token
        render: Any = partial(self._apply, tools=tools, template=template, tokenize=False, **options)
        try:
            text = render(messages)
        except (TypeError, TemplateError):
            text = ""
        if text.count(token) != len(images):
            placeholder = self.vision.placeholder
            text = render([each | {"content": text_of(each.get("content"), placeholder)} for each in messages])
        if text.count(token) != len(images):
            raise SetupError(
                f"A prompt has {len(images)} images and {text.count(token)} {token}. Remove that from its text."
            )
        return self.vision.ids(text, images)

    def _apply(self, messages: Messages, tools: Tools, template: str | None, **options: Any) -> Any:
        # Given an empty list, Llama's template would still write its text about tools.
        options |= {"tools": map_texts(self.defuse, tools) or None, "chat_template": template, **self._template_kwargs}
        messages = portable_messages(messages)
        if self._processor is None:
            return self.tokenizer.apply_chat_template(without_text_blocks(messages), **options)
        return self._processor.apply_chat_template(prepare_multimodal_messages(messages), **options)
