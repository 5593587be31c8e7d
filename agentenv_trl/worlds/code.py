"""Code: repair a small program until hidden tests pass.

The expected results never enter a sandbox. A new one runs the repaired file on the tests' arguments, and its results
are compared here, so the only way to print a passing result is to compute it.
"""

import json
import random
import tomllib
from collections.abc import Generator, Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from agentenv_trl import Move, Sandbox, SandboxWorld, Score, SetupError, Task, ToolError, Workspace, tool

FILE = "solution.py"
_PROMPT = "`{file}` has a bug. Repair the file, so that it does what its docstring says.\n\n```python\n{program}```"
_RUN_TESTS = """
import contextlib, io, json
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    from solution import {function} as function
    results = []
    for arguments in json.loads({arguments!r}):
        try:
            results.append(json.dumps(function(*arguments), sort_keys=True))
        except Exception:
            results.append(None)
print(json.dumps(results))
"""
_FORGET_IMPORT = "(lambda modules: modules.pop('solution', None) and None)(__import__('sys').modules)"
_MAX_RESULT_BYTES = 1_000_000
_EVAL_EVERY = 4


class Code(SandboxWorld):
    """A task's config has a `program`, its `function`, and `tests`: pairs of arguments and a result, in JSON.

    A test of `add` would be `[[1, 2], 3]`.
    The score is 1 if all tests pass. The expert needs a repaired program, as `solution`.
    """

    @classmethod
    def default_tasks(cls) -> Iterable[Task]:
        """Each program has several bugs, one to a task. The splits share no program."""
        programs = tomllib.loads((resources.files(__package__) / "data/programs.toml").read_text(encoding="utf-8"))
        for number, (function, entry) in enumerate(programs.items(), 1):
            for index, (right, wrong) in enumerate(entry["bugs"]):
                program = entry["program"].replace(right, wrong)
                config = {"program": program, "function": function, "solution": entry["program"]}
                yield Task(
                    id=f"{function}-{index}",
                    split="train" if number % _EVAL_EVERY else "eval",
                    prompt=_PROMPT.format(file=FILE, program=program),
                    config=config | {"tests": json.loads(entry["tests"])},
                    max_calls=8,
                )

    def reset(self, task: Task) -> None:
        match task.config:
            case {"program": str(program), "function": str(name), "tests": [_, *_] as tests} if (
                name.isidentifier()
                and all(
                    isinstance(test, list | tuple) and len(test) == 2 and isinstance(test[0], list | tuple)
                    for test in tests
                )
            ):
                (self.workspace / FILE).write_text(program, encoding="utf-8")
            case _:
                raise SetupError(
                    f"Task {task.id!r} needs config.program, config.function, and config.tests such as [[[1, 2], 3]]: "
                    "pairs of a list of arguments and the result."
                )
        super().reset(task)

    @tool(timeout=3600)
    def python(self, code: str) -> str:
        """Run Python code, and see what it prints. Variables last between calls."""
        # After a repair, `import solution` would otherwise give the module with the bug again.
        notice = self.sandbox.python(_FORGET_IMPORT)
        return f"{notice}\n{super().python(code)}".removeprefix("\n")

    @tool
    def write(self, program: str) -> str:
        """Replace all of solution.py."""
        # The model may have made the file a link, and outside the sandbox that could lead anywhere.
        try:
            (self.workspace / FILE).unlink(missing_ok=True)
            with open(self.workspace / FILE, "x", encoding="utf-8") as file:
                file.write(program)
        except (IsADirectoryError, PermissionError, FileExistsError) as error:
            raise ToolError(f"{FILE} cannot be replaced: {error.strerror}.") from None
        return "Written."

    def score(self, reply: str) -> Score:
        self.sandbox.close()
        tests = self.task.config["tests"]
        results = self._results([arguments for arguments, _ in tests])
        passed = sum(_is_equal(result, expected) for result, (_, expected) in zip(results, tests, strict=False))
        return Score(float(passed == len(tests)), metrics={"tests_passed": passed / len(tests)})

    def _results(self, arguments: list[Any]) -> list[Any]:
        files = Workspace(self.workspace).collect(FILE, content=True)
        options: Any = self.sandbox_options | {"max_output": _MAX_RESULT_BYTES}
        with Workspace() as fresh, Sandbox(fresh.path, **options) as sandbox:
            Path(fresh.path, FILE).write_bytes(b"".join(file.content or b"" for file in files))
            output = sandbox.python(
                _RUN_TESTS.format(function=self.task.config["function"], arguments=json.dumps(arguments))
            )
        try:
            results = json.loads(output.rpartition("\n")[2])
        except (ValueError, RecursionError):
            return []
        return results if isinstance(results, list) else []

    def expert(self, rng: random.Random) -> Generator[Move, str, None]:
        yield "write", {"program": self.task.config.get("solution", self.task.config["program"])}
        yield "It is repaired."


def _is_equal(result: Any, expected: Any) -> bool:
    try:
        return bool(json.loads(result) == json.loads(json.dumps(expected)))
    except (TypeError, ValueError, RecursionError):
        return False
