"""What the model is shown: sound schemas, its task, no answer, and a test set that it was not trained on."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from agentenv_trl.backends.dataset import Questions
from agentenv_trl.backends.wrap.backend import RowTask, unshown_question
from agentenv_trl.core.episode import Episode
from agentenv_trl.core.task import Task
from agentenv_trl.core.tools import END_TURN
from agentenv_trl.inspect.checks.probe import NONSENSE, PLAIN_TYPES, CannotJudgeError, Probe, Verdict
from agentenv_trl.inspect.checks.repeats import differs, is_telling
from agentenv_trl.runs.digests import task_content
from agentenv_trl.runs.stats import grouped

_PORTABLE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_ANSWER_KEY = re.compile(r"(?i)(?:^|_)(?:answers?|secret|solution|expected|gold|ground_truth|label)(?:$|_)")
_OTHER_SEEDS = 8
_FEWEST_TASKS, _MOST_TASKS = 10, 20


def schemas(probe: Probe) -> Verdict:
    from jsonschema import Draft202012Validator, SchemaError, validators

    toolsets = {id(toolset): toolset for toolset in map(probe.suite.toolset, probe.suite.tasks.values())}
    tools = list(dict.fromkeys(tool for toolset in toolsets.values() for tool in toolset.values()))
    for tool in tools:
        try:
            json.dumps(tool.schema, allow_nan=False, ensure_ascii=False).encode()
            validators.validator_for(tool.parameters, Draft202012Validator).check_schema(tool.parameters)
        except (SchemaError, TypeError, ValueError) as error:
            cause = f"The schema of {tool.name} is not valid: {getattr(error, 'message', error)}."
            return Verdict("failed", cause, "Use types, bounds and defaults that JSON Schema can hold.")
    if bare := [tool.name for tool in tools if not tool.description]:
        return Verdict("warning", f"No description for: {', '.join(bare)}.", "Say what a tool does in its docstring.")
    if odd := [tool.name for tool in tools if not _PORTABLE_NAME.fullmatch(tool.name)]:
        fix = "Use at most 64 letters, digits, `_` and `-`."
        return Verdict("warning", f"Some servers and parsers refuse names such as {odd[0]!r}.", fix)
    return Verdict("passed", f"Tools with valid schemas: {', '.join(sorted({t.name for t in tools})) or 'none'}.")


def prompt(probe: Probe) -> Verdict:
    """A task with no prompt needs an opening view, or the model is not told what to do."""
    bare = [task for task in probe.suite.tasks.values() if not _has_question(task)]
    asking = ((task, column) for task in bare if (column := unshown_question(_data(probe, task))) is not None)
    task, column = next(asking, (bare[0] if bare else None, None))
    if task is None or _opening_view(probe, task):
        return Verdict("passed", "Tasks have a prompt or an opening view.")
    cause = f"Task {task.id!r} has no text from the user, and no opening view."
    if column is None:
        return Verdict("warning", cause, "Say in its `prompt` what the model should do.")
    is_blank = isinstance(task, RowTask) and not any(message["content"].strip() for message in task.messages)
    # With a system prompt, or a world of its own, the model may be meant to fetch the question with a tool.
    return Verdict(
        "failed" if is_blank else "warning",
        f"{cause} The model is not shown `{column}`.",
        f"Rename `{column}` to `prompt`.",
    )


def _has_question(task: Task) -> bool:
    return any(message["role"] == "user" and message["content"].strip() for message in task.messages)


def _opening_view(probe: Probe, task: Task) -> str:
    with probe.episode(task) as episode:
        view = probe.wait(episode.opened)
        if episode.over:
            raise CannotJudgeError(f"Task {task.id!r} ended at its reset.")
    return view.strip()


def questions(probe: Probe) -> Verdict:
    """Tasks may share their opening where the model can tell them apart as it plays, as in Wordle."""
    suite, sample = probe.suite, probe.tasks(4)
    first, is_table = sample[0], probe.world_class is Questions
    if any(task.messages != first.messages or task.turns != first.turns for task in suite.tasks.values()):
        return Verdict("passed", "Tasks differ in their prompts.")
    if suite.backend.hears_replies or not (is_table or set(suite.toolset(first)) <= {END_TURN}):
        return Verdict("passed", "Tasks share a prompt, and the model can learn more of each as it plays.")
    rows = [_data(probe, task) for task in probe.tasks(_MOST_TASKS)]
    varied = [f"`{name}`" for name in rows[0] if len({repr(row.get(name)) for row in rows}) > 1]
    if not varied and not (is_table and len(sample) > 1):
        return Verdict("passed", "There is one task, or tasks differ in their seeds alone.")
    if len({_opening_view(probe, task) for task in probe.tasks(_MOST_TASKS if varied else 1)}) > 1:
        return Verdict("passed", "Tasks differ in their opening views.")
    cause = f"All {len(suite.tasks):,} tasks show one question: {first.messages[-1]['content']!r:.80}."
    unseen = f" They differ in {', '.join(varied)}, which the model is not shown." if varied else ""
    fix = "Put each task's own question in its prompt. For a table, name that column with `prompt=`."
    return Verdict("warning", cause + unseen, fix)


def constant(probe: Probe) -> Verdict:
    """A reply is tried until it has lost twice. That is cheap, and a balanced yes or no seldom gets through."""
    sample = probe.tasks(_MOST_TASKS)
    spare = int(len(sample) >= _FEWEST_TASKS)  # A few tasks may share an answer by luck, so they get only nonsense.
    answers = Counter(_spelled(value) for task in sample for _, value in _answers(_data(probe, task)))
    for reply in (NONSENSE, *(text for text, _ in answers.most_common(spare))):
        losses = (task for task in sample if not probe.play(task, [], reply).solved)
        if (lost := len(list(itertools.islice(losses, spare + 1)))) <= spare:
            cause = f"The reply {reply!r:.60} solves {len(sample) - lost} of {len(sample)} tasks, with no call."
            fix = (
                "A model would learn to give it every time. Mend the score, or balance the tasks' answers. Of several "
                "rewards, put first the one that says whether a task is solved."
            )
            return Verdict("warning", cause, fix)
    return Verdict("passed", "No reply that was tried wins nearly everywhere.")


def answer(probe: Probe) -> Verdict:
    views = [_view(probe, task) for task in probe.tasks(4 if probe.quick else 24)]
    keys = sorted({key for _, _, answers in views for key in answers})
    if not keys:
        raise CannotJudgeError(
            "No value in a task's config or row, or on a world in this process, is named like an answer."
        )
    fix = "Keep the answer out of the prompt, the opening view and the tools' descriptions."
    warning = None
    for key in keys:
        held = [(task, shown, answers[key]) for task, shown, answers in views if key in answers]
        every = {value for _, _, value in held}
        given = [
            (task, value)
            for task, shown, value in held
            if _shows(value, shown) and not _is_an_option(value, shown, every, _data(probe, task))
        ]
        # A short answer may turn up by chance, and a lone task proves nothing.
        always = len(given) == len(held) and (len(every) > 2 or min(map(len, every)) > 2)
        if always or 4 * sum(len(value) > 2 for _, value in given) > len(held):
            task, value = given[0]
            cause = f"`{key}` shows in {len(given)} of {len(held)} prompts: {value!r:.60} in task {task.id!r}."
            # What all tasks share is more often a setting, such as `answer_format`.
            if always and not probe.quick and (len(every) > 1 or len(held) == 1):
                return Verdict("failed", cause, fix)
            warning = warning or Verdict("warning", cause, fix)
    named = ", ".join(f"`{key}`" for key in keys)
    return warning or Verdict("passed", f"{len(views)} prompts do not give away {named}.")


def _view(probe: Probe, task: Task) -> tuple[Task, str, dict[str, str]]:
    with probe.episode(task) as episode:
        shown = probe.shown(task, probe.wait(episode.opened))
        state = _state(probe, episode)
    found = [*_answers(state), *_answers(_data(probe, task))]
    # An empty answer is one that the model has yet to hand in.
    return task, shown.lower(), {key: _spelled(value).lower() for key, value in found if value and value is not True}


def _data(probe: Probe, task: Task) -> dict[str, Any]:
    """A wrapped class keeps its data in the row."""
    return {**probe.suite.backend.row(task), **task.config}


def _state(probe: Probe, episode: Episode) -> dict[str, Any]:
    """The plain attributes of a world in this process."""
    state = probe.wait(episode.with_world(lambda world: dict(vars(world)))) if probe.world_class else None
    return {name: value for name, value in (state or {}).items() if isinstance(value, PLAIN_TYPES)}


def _answers(values: Mapping[Any, Any], depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if _ANSWER_KEY.search(str(key)) and isinstance(value, str | int | float | list | tuple):
            yield str(key), value
        elif isinstance(value, dict) and depth < 3:
            yield from _answers(value, depth + 1)


def _spelled(value: Any) -> str:
    return str(value[0] if isinstance(value, list | tuple) and len(value) == 1 else value)


def _shows(value: str, shown: str) -> bool:
    return value in shown and re.search(rf"(?<!\w){re.escape(value)}(?!\w)", shown) is not None


def _is_an_option(value: str, shown: str, every: set[str], config: Mapping[str, Any]) -> bool:
    """Whether the answer stands among wrong ones, as in a list of words or a multiple choice."""
    lists = [{str(item).lower() for item in items} for items in config.values() if isinstance(items, list | tuple)]
    rivals = [options - {value} for options in (every, *lists) if value in options and len(options) > 1]
    return any(2 * sum(_shows(other, shown) for other in others) >= len(others) for others in rivals)


def splits(probe: Probe) -> Verdict:
    tasks = list(probe.suite.tasks.values())
    if len(names := sorted({task.split for task in tasks})) < 2:
        raise CannotJudgeError(f"All tasks are in the split {names[0]!r}.")
    twins = _across_splits(grouped(tasks, task_content))
    if twins and (probe.suite.is_agent or _seed_matters(probe, twins[0][0])):
        twins = [same for alike in twins for same in _across_splits(grouped(alike, lambda task: task.seed))]
    if not twins:
        return Verdict("passed", f"No task is in more than one of {', '.join(names)}.")
    one = twins[0][0]
    other = next(task for task in twins[0] if task.split != one.split)
    cause = f"{len(twins)} problems are in more than one split, such as {one.id!r} and {other.id!r}."
    fix = "Give each problem to one split, or evaluation measures memory."
    return Verdict("warning" if probe.quick else "failed", cause, fix)


def _across_splits(groups: Mapping[Any, list[Task]]) -> list[list[Task]]:
    return [tasks for tasks in groups.values() if len({task.split for task in tasks}) > 1]


def _seed_matters(probe: Probe, task: Task) -> bool:
    """Tasks that differ in their seeds alone are different problems only if the world uses the seed."""
    if probe.suite.backend.has_expert:
        game = probe.replay(probe.expert(task))
    else:
        game = probe.replay(next(filter(is_telling, probe.scripts), probe.random_games[0]), task)
    others = [task.model_copy(update={"seed": seed}) for seed in range(_OTHER_SEEDS)]
    if any(differs(game, probe.replay(game, other)) for other in others):
        return True
    varied = len({*map(task_content, probe.tasks(8))}) > 1
    if task.config and game.failure is None and (game.solved or (varied and _start_alike(probe, others))):
        return False
    raise CannotJudgeError("Splits differ in their seeds alone, and no made-up call showed what a seed changes.")


def _start_alike(probe: Probe, tasks: list[Task]) -> bool:
    """A seed may draw a secret that no wrong guess reveals."""
    states = set()
    for task in tasks:
        with probe.episode(task) as episode:
            states.add(repr(_state(probe, episode)))
    return len(states) == 1
