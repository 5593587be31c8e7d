"""Makes tasks from a table of questions. Only the columns that make the prompt are shown to the model."""

import itertools
import math
import re
import string
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from agentenv_trl.core.content import Messages, as_text, joined
from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.images import picture_in, pictures_of, with_pictures
from agentenv_trl.core.task import Task
from agentenv_trl.data.choices import READINGS, as_lines, choice_columns, choices_of, label_of, readings_that_fit
from agentenv_trl.data.csv_files import AmbiguousNumber
from agentenv_trl.data.files import QUESTION_COLUMNS, Place, Row, split_name
from agentenv_trl.data.json_files import json_in_cell
from agentenv_trl.data.rows import class_labels
from agentenv_trl.data.streams import streamed_id
from agentenv_trl.data.tasks import Loader, validated
from agentenv_trl.utils.keywords import did_you_mean

Prompt = str | Callable[[dict[str, Any]], str | Messages] | None
AnswerColumn = str | Callable[[dict[str, Any]], Any] | None
_Parts = list[tuple[str, str | None]]
"""A template, as each piece of text and the column that follows it."""

_CONTEXTS = ("body", "context", "passage", "story")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from)["']""")
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,100}(?:\.[0-9]{1,100})?")
_SPREADSHEET_ERRORS = ("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
_NO_NUMBER = (
    "{:.40} is no number, so a reply must match it as text. Other rows may be the same. If it is meant as a number, "
    "write it as in 10000.5; if it stands for a missing answer, remove the row."
)
# A worked solution counts as the answer only where no column holds the bare answer.
_ANSWERS = (("answer",), ("answers", "final_answer", "ground_truth", "target", "label"), ("solution",))


class _Layout(NamedTuple):
    """Which columns of a table hold what."""

    prompt: _Parts
    answer: str | None
    labels: list[str]
    """The names that the answers stand for, if they are the numbers of a `ClassLabel`."""
    choices: list[str]
    images: list[str]
    split: str | None


@dataclass
class TableLoader(Loader):
    """The arguments are those of `AgentEnv.from_dataset`. A task's id is its split and its number there."""

    prompt: Prompt = None
    answer: AnswerColumn = None
    system_prompt: str | None = None
    max_calls: int | None = None
    needs_answers: bool = False
    is_number: Callable[[Any], bool] | None = None
    """Set where the answers should be numbers."""
    is_multiple_choice: bool = False

    is_table = True

    def __post_init__(self) -> None:
        super().__init__()
        self._columns: dict[str, None] = {}
        self._reading: str | None = None
        self._numbers = defaultdict[str, Iterator[int]](itertools.count)

    def make(self, rows: deque[Row], source: Any, split: str | None, is_streamed: bool = False) -> Iterator[Task]:
        if not (rows := _by_row(rows)):
            return
        for place, data, _ in rows:
            if not isinstance(data, Mapping):
                raise place.error(f"A row has named columns, such as `question`, but this is {data!r:.60}.")
        self._columns |= dict.fromkeys(itertools.chain.from_iterable(row.data for row in rows))
        layout = self._layout(list(self._columns), source, rows[0].place)
        if self.needs_answers and layout.choices and self._reading is None:
            self._reading = self._choose_reading(rows, layout)
        while rows:
            place, data, listed_under = row = rows.popleft()
            cells = {**self._columns, **data}  # Arrow and CSV leave out empty cells, which become `None` here.
            messages = self._messages(cells, layout, place)
            own_split = split_name(named) if isinstance(named := cells.get(layout.split or ""), str) else "train"
            task_split = split or listed_under or own_split
            task_id = streamed_id(row) if is_streamed else f"{task_split}-{next(self._numbers[task_split])}"
            fields: dict[str, Any] = {"id": task_id, "prompt": messages, "config": cells, "split": task_split}
            fields["max_calls"] = self.max_calls
            yield validated(fields, place)

    def _layout(self, columns: list[str], source: Any, place: Place) -> _Layout:
        answer, choices = self._answer_column(columns, place), choice_columns(columns)
        if self.is_multiple_choice and not choices:
            raise place.error("The grader `choice` needs a column `choices` or `options`, or columns `A`, `B`, `C`...")
        labels = class_labels(source, answer) if self.needs_answers and answer else []
        images = [] if callable(self.prompt) else _among(("image", "images"), columns)
        split = next(iter(_among(["split"], columns)), None)
        return _Layout(self._prompt_parts(columns, answer, choices, place), answer, labels, choices, images, split)

    def _messages(self, cells: dict[str, Any], layout: _Layout, place: Place) -> Messages:
        """The row's prompt. This also sets `cells["answer"]`, and takes the images out of `cells`."""
        shown = cells
        if self.is_multiple_choice:  # The model has to see the letters that it may answer with.
            lines = as_lines(choices_of(cells))
            shown = cells | {"choices": lines} | ({layout.choices[0]: lines} if len(layout.choices) == 1 else {})
        prompt = self.prompt(cells) if callable(self.prompt) else _filled(layout.prompt, shown, place)
        messages = _as_messages(prompt, place)
        if callable(self.answer) or layout.answer is not None:
            cells["answer"] = self._answer_of(cells, layout, place)
        elif messages[-1]["role"] == "assistant":
            cells["answer"] = messages[-1]["content"]
        while messages[-1]["role"] in ("assistant", "tool"):  # A conversation may end in its answer and the way to it.
            messages.pop()
        if self.needs_answers:
            self._check_answer(cells.get("answer"), place, layout.answer)
        if self.is_multiple_choice:
            cells["answer"] = self._labels_of(cells, place, layout.answer)
            _add_choices(messages[-1], choices_of(cells))
        for column in layout.images:
            _add_images(messages, cells.pop(column), column, place, f"{{{column}}}" in str(self.prompt))
        return _with_system_prompt(self.system_prompt, messages) if self.system_prompt else messages

    def _check_answer(self, value: Any, place: Place, column: str | None) -> None:
        if type(value) in (int, float, str) and _PLAIN_NUMBER.fullmatch(str(value)):
            return  # The checks below take longer than all the rest of a row.
        if isinstance(value, AmbiguousNumber):
            fix = "Write numbers like -1234.5, and save the file with commas between its cells."
            raise place.error(f"{value!r:.40} can be read as two different numbers. {fix}", column)
        if value in (None, "", [], *_SPREADSHEET_ERRORS) or (isinstance(value, float) and math.isnan(value)):
            fix = "Fill it in, or remove the row." if column else 'Name its column, with `answer="..."`.'
            raise place.error(f"The grader needs an answer, and this row has none. {fix}", column)
        if any(isinstance(each, Mapping | list) for each in (value if isinstance(value, list) else [value])):
            raise place.error(
                f"A grader takes a text, a number or a list of them, not {value!r:.60}. Make a column of those, or "
                "write a reward function.",
                column,
            )
        if self.is_number is not None and not self.is_number(value):
            self.is_number = None  # One warning is enough for a table.
            warnings.warn(str(place.error(_NO_NUMBER.format(repr(value)), column)), stacklevel=2)

    def _answer_of(self, cells: dict[str, Any], layout: _Layout, place: Place) -> Any:
        if callable(self.answer):
            return self.answer(cells)
        return layout.answer and _labelled(_cell(cells, layout.answer, place), layout.labels)

    def _choose_reading(self, rows: deque[Row], layout: _Layout) -> str:
        """How the column of answers names the choices. One row cannot tell the index 2 from the number 2."""
        filled = [({**self._columns, **row.data}, row.place) for row in rows]
        answers = [(self._answer_of(cells, layout, place), choices_of(cells)) for cells, place in filled]
        pairs = [(each, choices) for answer, choices in answers for each in _listed_answers(answer)]
        fitting, place = readings_that_fit(pairs), rows[0].place
        if not self.is_multiple_choice:
            has_words = any(re.search(r"[^\W\d]", text) for _, choices in pairs for text in choices.values())
            if pairs and fitting.keys() == {"index"} and has_words:
                raise place.error('It holds the indexes of the choices. Pass `reward="choice"`.', layout.answer)
            return "text"
        if "label" not in fitting and len(set(map(tuple, fitting.values()))) > 1:
            problem = "It could hold the choices' indexes or their texts."
            raise place.error(f"{problem} As `answer`, pass a function that gives the row's letter.", layout.answer)
        # If none fits, the likeliest one shows which row is at fault.
        return max(fitting or READINGS, key=lambda name: sum(bool(label_of(*pair, name)) for pair in pairs))

    def _labels_of(self, cells: dict[str, Any], place: Place, column: str | None) -> Any:
        choices, reading = choices_of(cells), self._reading or "label"
        labels = [label_of(each, choices, reading) for each in _listed_answers(cells["answer"])]
        if not all(labels):
            raise place.error(
                f"{cells['answer']!r:.60} names none of its choices. The answers must be all letters, all indexes "
                "from 0, or all texts. For anything else, pass a function of the row as `answer`.",
                column,
            )
        return labels if isinstance(cells["answer"], list) else labels[0]

    def _answer_column(self, columns: list[str], place: Place) -> str | None:
        if callable(self.answer):
            return None
        if self.answer is not None:
            _existing(_column_of(self.answer, columns), columns, place)
            return self.answer
        found = next(filter(None, (_among(names, columns) for names in _ANSWERS)), [None])
        if found == _among(["label"], columns):  # Beside a solution, a label is as likely to be the topic.
            found = [*found, *_among(["solution"], columns)]
        if len(found) > 1 and self.needs_answers:
            raise place.error(f'The answer could be {_listed(found)}. Choose one, as in `answer="{found[0]}"`.')
        return found[0] if len(found) == 1 else None

    def _prompt_parts(self, columns: list[str], answer: str | None, choices: list[str], place: Place) -> _Parts:
        if callable(prompt := self.prompt):
            return []
        if prompt is None:
            parts = _usual_prompt(columns, [] if self.is_multiple_choice else choices, place)
        else:
            parts = [("", prompt)] if prompt in columns or "{" not in prompt else _template_parts(prompt)
        known = [*columns, "choices"] if self.is_multiple_choice else columns
        for name in filter(None, (name for _, name in parts)):
            if _existing(name, known, place) == _column_of(answer or "", columns):
                raise SetupError(f"`prompt` names `{name}`, which would show the model its answer. Leave it out.")
        return parts


def _by_row(rows: deque[Row]) -> deque[Row]:
    """By default, pandas writes JSON by column: `{"question": {"0": ..., "1": ...}, "answer": {"0": ...}}`."""
    columns = rows[0].data if len(rows) == 1 and isinstance(rows[0].data, Mapping) else {}
    keys = {tuple(cells) if isinstance(cells, Mapping) else () for cells in columns.values()}
    if len(keys) != 1 or not (indices := keys.pop()) or not all(str(index).isdigit() for index in indices):
        return rows
    return deque(rows[0]._replace(data={name: cells[index] for name, cells in columns.items()}) for index in indices)


def _column_of(name: str, columns: Collection[str]) -> str:
    """A dotted name such as `reward_model.ground_truth` leads into a column, unless it is a column's own name."""
    return name if name in columns else name.partition(".")[0]


def _cell(cells: dict[str, Any], name: str, place: Place) -> Any:
    value = cells[column := _column_of(name, cells)]
    for key in name.removeprefix(column).split(".")[1:]:
        value = json_in_cell(value, place, column) if isinstance(value, str) else value
        if not (isinstance(value, Mapping) and key in value):
            raise place.error(f"There is no `{key}` in {value!r:.60}.", name)
        value = value[key]
    return value


def _listed_answers(answer: Any) -> list[Any]:
    return answer if isinstance(answer, list) else [] if answer is None else [answer]


def _add_choices(message: dict[str, Any], choices: Mapping[str, str]) -> None:
    """A model that is not shown the choices can only guess."""
    shown = as_text(message["content"])
    if not all(text.strip() in shown for text in choices.values()) or not re.search(rf"\b{[*choices][-1]}\b", shown):
        message["content"] = joined([message["content"], as_lines(choices)], "\n\n")


def _labelled(value: Any, labels: list[str]) -> Any:
    """A `ClassLabel` of -1 marks a row whose answer is withheld."""
    if labels and type(value) is int:
        return labels[value] if 0 <= value < len(labels) else None
    return value


def _usual_prompt(columns: list[str], choices: list[str], place: Place) -> _Parts:
    questions, contexts = _among(QUESTION_COLUMNS, columns), _among(_CONTEXTS, columns)
    if not questions:
        raise place.error(f'No column is named like a question. Choose from {_listed(columns)}, with `prompt="..."`.')
    if len(questions) > 1 or len(contexts) > 1 or choices:
        found = [*contexts, *questions, *choices]
        template = "\\n\\n".join(f"{{{name}}}" for name in found)
        raise place.error(
            f'The prompt could be made from {_listed(found)}. Choose one, as in `prompt="{questions[0]}"`, or give '
            f'a template, such as `prompt="{template}"`.'
            + (' For multiple choice, `reward="choice"` shows the choices with letters.' if choices else "")
        )
    return [("", contexts[0]), ("\n\n", questions[0])] if contexts else [("", questions[0])]


def _template_parts(template: str) -> _Parts:
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise SetupError(f"`prompt` is not a valid template: {error}. Write a plain brace twice.") from None
    if any(spec or conversion for _, _, spec, conversion in parts):
        raise SetupError("A template only names columns, as in `{question}`. To format them, make `prompt` a function.")
    return [(text, name) for text, name, _, _ in parts]


def _filled(parts: _Parts, row: dict[str, Any], place: Place) -> Any:
    if len(parts) == 1 and not parts[0][0] and (cell := row.get(parts[0][1] or "")) not in (None, ""):
        return cell  # A lone column may hold messages or images, so it is not made into text.
    cells = {name: row[name] for _, name in parts if name and row[name] not in (None, "")}
    questions = [name for _, name in parts if name and name.lower() not in _CONTEXTS]
    if questions and cells.keys().isdisjoint(questions):
        raise place.error("It is empty. Fill it in, or remove the row.", questions[0])
    texts = {name: as_text(cell) for name, cell in cells.items()}
    for name in filter(lambda name: _MESSAGES_AS_TEXT.match(texts[name]), texts):
        raise place.error(f'Messages may hold the answer, so they cannot go into a text. Use `prompt="{name}"`.', name)
    filled = joined((each for text, name in parts for each in (text, texts.get(name or "", ""))), "")
    return with_pictures(filled.strip(), pictures_of(filled))


def _as_messages(prompt: Any, place: Place) -> Messages:
    if isinstance(prompt, str) and _MESSAGES_AS_TEXT.match(prompt):
        prompt = json_in_cell(prompt.strip(), place, "prompt")
    is_illustrated = isinstance(prompt, list) and any(map(picture_in, prompt))
    if isinstance(prompt, str) or is_illustrated or not isinstance(prompt, list | Mapping):
        return [{"role": "user", "content": as_text(prompt)}]
    if not all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in prompt) or not any(
        each["role"] == "user" for each in prompt
    ):
        raise place.error(f"A prompt is text, or messages with `role` and `content`, one from the user: {prompt!r:.60}")
    return [{"role": each["role"], "content": each["content"]} for each in prompt]


def _add_images(messages: Messages, cell: Any, column: str, place: Place, is_in_template: bool) -> None:
    """As in TRL, the images of a column `image` or `images` go before the user's first message."""
    images = [_image_block(each, place, column) for each in (cell if isinstance(cell, list) else [cell]) if each]
    first = next(message for message in messages if message["role"] == "user")
    if is_in_template and pictures_of(first["content"]):
        return
    content = first["content"] if isinstance(first["content"], list) else [first["content"]]
    # TRL's datasets may mark the places of their images with blocks that hold none.
    parts = [images.pop(0) if part == {"type": "image"} and images else part for part in content]
    first["content"] = [*images, *parts] if images or parts != content else first["content"]


def _image_block(image: Any, place: Place, column: str) -> dict[str, Any]:
    image = (image.get("bytes") or image.get("path")) if isinstance(image, Mapping) else image
    try:
        data = (Path(place.source).parent / image).read_bytes() if isinstance(image, str) else image
    except (OSError, ValueError):
        raise place.error(
            f"{image!r:.80} is no file. Give a path from the table's folder, or rename the column.", column
        ) from None
    return {"type": "image", "image": data}


def _with_system_prompt(text: str, messages: Messages) -> Messages:
    """Many chat templates take one system message."""
    if messages[0]["role"] == "system":
        text, messages = f"{text}\n\n{messages[0]['content']}", messages[1:]
    return [{"role": "system", "content": text}, *messages]


def _among(names: Collection[str], columns: list[str]) -> list[Any]:
    return [column for column in columns if str(column).strip().lower().replace(" ", "_") in names]


def _existing(name: str, columns: list[str], place: Place) -> str:
    if name not in columns:
        raise place.error(f"There is no such column.{did_you_mean(name, map(str, columns))}", name)
    return name


def _listed(columns: list[Any]) -> str:
    return ", ".join(f"`{column!s:.40}`" for column in columns[:20])
