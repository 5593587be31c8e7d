import asyncio
import os
import random
import subprocess
import sys
import tempfile
import threading
import uuid
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from agentenv_trl import AgentEnv, SetupError, Task, ToolError, World, WorldError, tool
from agentenv_trl.data.references import BUILT_IN, find_world
from agentenv_trl.inspect.checks import QUICK, check, probe
from agentenv_trl.worlds import wordle
from tests.support.runs import Echo
from tests.support.training import tiny_model, tiny_tokenizer


class Safe(World):
    """A healthy world. Each of the others is broken in one way."""

    def reset(self, task):
        self.secret, self.tried = self.draw(), []

    def draw(self):
        return self.rng.randrange(1000, 9000)

    @tool
    def dial(self, number: int) -> str:
        """Try a number."""
        self.tried.append(number)
        return f"try {len(self.tried)} is off by {self.secret - number}"

    def score(self, reply):
        return float(self.secret in self.tried)

    def expert(self, rng):
        result = yield "dial", {"number": 0}
        yield "dial", {"number": int(result.split()[-1])}


def safe_tasks():
    return [Task(id=n, prompt="Open the safe.", split="eval" if n % 3 else "train") for n in range(9)]


def findings(world, tasks=None, **options):
    with AgentEnv.local(world, tasks or safe_tasks()) as env:
        return check(env, **options)


class BadSchema(Safe):
    @tool
    def knock(self, times: Annotated[int, Field(json_schema_extra={"minimum": "one"})]) -> str:
        """Knock."""
        return "Nobody."


class NeedsACall(Safe):
    def score(self, reply):
        return 1 / len(self.tried)


class Unseeded(Safe):
    def draw(self):
        return random.SystemRandom().randrange(1000, 9000)


class Accumulates(Safe):
    tried = []

    def reset(self, task):
        self.secret = self.draw()


class SharesWhileOpen(Safe):
    tried = []

    def reset(self, task):
        self.secret = self.draw()
        self.tried.clear()


class StaysWorn(Safe):
    worn = False

    def observe(self):
        worn, StaysWorn.worn = self.worn, True
        return f"worn: {worn}"


class Hinge(BaseModel):
    side: Literal["left", "right"]
    turns: list[int]


class GoesUnscored(Safe):
    @tool
    def oil(self, hinge: Hinge) -> str:
        """Oil a hinge."""
        if not hinge.turns:
            raise ToolError("Give a turn.")
        if hinge.turns[0] == -1:
            raise WorldError("The hinge is gone.")
        return "oiled"


class Crashes(Safe):
    @tool
    def oil(self, hinge: Hinge) -> str:
        """Oil a hinge."""
        return str(hinge.turns[0])


def test_arguments_that_crash_a_tool_are_a_warning():
    found = findings(Crashes)
    assert found and found["arguments"].status == "warning" and "IndexError" in str(found["arguments"])


class BrokenExpert(Safe):
    def expert(self, rng):
        yield "dial", {"number": self.combination}


class PaysForIdling(Safe):
    def score(self, reply):
        return super().score(reply) if self.tried else 1


class PaysForNonsense(Safe):
    def score(self, reply):
        return float(bool(self.tried))


class ShowsTheAnswer(Safe):
    def observe(self):
        return f"Somebody wrote {self.secret} on the door."


class CannotClose(Safe):
    def close(self):
        raise OSError("stuck")


@pytest.mark.parametrize(
    ("world", "name", "words"),
    [
        (BadSchema, "schemas", "knock"),
        (NeedsACall, "episodes", "ZeroDivisionError"),
        (Unseeded, "determinism", "self.rng"),
        (Accumulates, "isolation", "Accumulates.tried"),
        (SharesWhileOpen, "isolation", "another episode was open"),
        (StaysWorn, "isolation", "StaysWorn.worn"),
        (GoesUnscored, "arguments", '"turns": [-1'),
        (BrokenExpert, "expert", "combination"),
        (PaysForIdling, "baselines", "Doing nothing earns 1.00"),
        (PaysForNonsense, "baselines", "Nonsense earns 1.00"),
        (ShowsTheAnswer, "answer", "`secret` shows in 9 of 9"),
        (CannotClose, "teardown", "stuck"),
    ],
)
def test_each_flaw_fails_its_own_check(world, name, words):
    StaysWorn.worn = False
    found = findings(world)
    # Calls that pile up also change what later games earn.
    assert [finding.name for finding in found.failures] == [name] or world is Accumulates
    assert (found[name].status, bool(found[name].fix), bool(found)) == ("failed", True, False)
    assert words in str(found[name])
    with pytest.raises(SetupError, match=name):
        found.raise_if_failed()


@pytest.mark.parametrize("world", [Unseeded, Accumulates, SharesWhileOpen, StaysWorn, NeedsACall, BadSchema])
def test_quick_checks_catch_what_spoils_every_group(world):
    StaysWorn.worn = False
    assert not findings(world, quick=True).ok
    assert findings(world, quick=True, skip=list(QUICK)).ok


def test_a_healthy_world_passes_and_leaves_no_mark(tmp_path, caplog):
    with AgentEnv.local(Safe, safe_tasks(), trace_dir=tmp_path) as env:
        assert {finding.status for finding in check(env)} == {"passed"}
        assert (env.counts, list(tmp_path.iterdir()), caplog.text) == ({}, [], "")
        env.episode("1").result()
        assert env.counts["episodes"] == 1


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.slow
def test_built_in_worlds_pass(name):
    # Each SQL query starts a process, so that world gets a task of each split and no more.
    tasks = {task.split: task for task in find_world("sql", None).default_tasks()}.values() if name == "sql" else None
    with AgentEnv.local(name, tasks) as env:
        assert {finding.status for finding in check(env)} <= {"passed", "skipped"}


@pytest.mark.parametrize("kind", ["threads", "processes", "open files", "temporary files"])
def test_teardown_finds_what_is_left_behind(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    release, undo = threading.Event(), []

    class Leaks(Safe):
        def close(self):
            if kind == "threads":
                threading.Thread(target=release.wait).start()
            elif kind == "processes":
                undo.append(subprocess.Popen([sys.executable, "-IS", "-c", "input()"], stdin=subprocess.PIPE))
            elif kind == "open files":
                undo.append(open(os.devnull))  # noqa: SIM115
            else:
                tempfile.mkdtemp()

    try:
        others = [*QUICK, "arguments", "expert", "baselines"]
        found = findings(Leaks, safe_tasks()[:1], skip=others)["teardown"]
    finally:
        release.set()
        for thing in undo:
            thing.communicate(b"\n") if kind == "processes" else thing.close()
    assert found.status == "failed"
    assert f"8 {kind}" in found.cause


def test_splits_overlap_only_if_the_game_is_the_same():
    same_seed = [Task(id=split, split=split, prompt="Open it.", seed=7) for split in ("train", "eval")]
    assert findings(Safe, same_seed)["splits"].status == "failed"
    assert findings(Safe, safe_tasks())["splits"].status == "passed"
    assert findings(Safe, safe_tasks()[:1])["splits"].status == "skipped"
    assert "3 problems" in findings(wordle.Wordle, wordle.reduced_tasks(["crane", "house", "light"], 2))["splits"].cause


def test_the_reduced_game_may_run_with_a_warning(caplog):
    tasks = wordle.reduced_tasks(wordle.secret_words()[:16], 3)
    with AgentEnv.local("wordle", tasks, world_kwargs={"expert_lapses": 0.5}) as env:
        found = check(env, quick=True)
        assert [finding.name for finding in check(env).failures] == ["splits"]
    found.raise_if_failed()
    assert (found["answer"].status, found["splits"].status) == ("passed", "warning")
    assert "more than one split" in caplog.text


def test_an_answer_among_options_is_not_given_away():
    def tasks(prompt):
        configs = [{"answer": f"yes{n}", "options": [f"no{n}", f"yes{n}"]} for n in range(6)]
        return [Task(id=n, prompt=prompt.format(n), config=config) for n, config in enumerate(configs)]

    assert findings(Safe, tasks("Is it no{0} or yes{0}?"))["answer"].status == "passed"
    assert findings(Safe, tasks("It is YES{0}."))["answer"].status == "failed"


def test_a_setting_that_is_named_like_an_answer_is_no_leak_and_hides_none():
    tasks = [Task(id=n, prompt="Dial a number.", config={"answer_format": "number"}) for n in range(6)]
    assert findings(Safe, tasks)["answer"].status == "warning"
    assert findings(ShowsTheAnswer, tasks)["answer"].status == "failed"


@pytest.mark.parametrize(("prompt", "failures"), [("Say it.", []), ("Say word{}.", ["answer"])])
def test_a_wrapped_class_is_checked_with_its_rows(prompt, failures):
    with AgentEnv.wrap(Echo, [{"prompt": prompt.format(n), "answer": f"word{n}"} for n in range(6)]) as env:
        assert [finding.name for finding in check(env).failures] == failures


@pytest.mark.parametrize(("seeded", "status"), [(True, "skipped"), (False, "failed")])
def test_a_secret_that_no_guess_reveals_is_no_overlap(seeded, status):
    class Silent(World):
        def reset(self, task):
            self.pin = str(self.rng.randrange(10 ** task.config["digits"]) if seeded else 1234)

        def score(self, reply):
            return float(reply == self.pin)

    tasks = [Task(id=n, split=("train", "eval")[n // 2], prompt="PIN?", config={"digits": 4 + n % 2}) for n in range(4)]
    assert findings(Silent, tasks)["splits"].status == status


def test_a_temporary_name_in_a_result_is_only_a_warning():
    class Runs(Safe):
        def observe(self):
            with tempfile.NamedTemporaryFile(suffix=".py") as file:
                return f'File "{file.name}", line 1'

    found = findings(Runs)
    assert (found.ok, found["determinism"].status) == (True, "warning")


def test_an_expert_that_is_refused_is_told_why():
    class Misspells(Safe):
        def expert(self, rng):
            yield "dail", {"number": 0}

    assert "There is no tool 'dail'" in findings(Misspells)["expert"].cause


def test_what_cannot_be_judged_is_skipped_or_a_warning():
    class Talks(World):
        def observe(self):
            return f"Ticket {uuid.uuid4()}, in {self.workspace}"

        def score(self, reply):
            return float(reply == "open")

    found = findings(Talks)
    assert found.ok
    assert found["determinism"].status == "warning"
    assert {found[name].status for name in ("arguments", "expert", "baselines", "answer")} == {"skipped"}


def test_quick_checks_do_not_wait_for_a_slow_world(monkeypatch):
    class Slow(Safe):
        async def reset(self, task):
            await asyncio.to_thread(release.wait)

    release = threading.Event()
    monkeypatch.setattr(probe, "QUICK_SECONDS", 0.05)
    with AgentEnv.local(Slow, safe_tasks()) as env:
        found = check(env, quick=True)
        release.set()
    assert found.ok
    assert "full check" in found["determinism"].cause


def test_each_world_of_a_mix_is_checked():
    worlds = {"good": AgentEnv.local(Safe, safe_tasks()), "bad": AgentEnv.local(Unseeded, safe_tasks())}
    with AgentEnv.mix(worlds) as env:
        found = check(env, quick=True)
    assert (found["good/determinism"].status, found["bad/determinism"].status) == ("passed", "failed")
    with pytest.raises(SetupError, match="Did you mean 'splits'"):
        check("wordle", skip=["split"])


class HiddenWord(wordle.Wordle):
    """Like a server that ignores seeds. Nothing shows before a valid guess."""

    def reset(self, task):
        super().reset(task)
        self.secret = random.SystemRandom().choice(wordle.secret_words())


@pytest.mark.parametrize(("world", "status"), [(wordle.Wordle, "passed"), (HiddenWord, "failed")])
def test_a_server_that_ignores_seeds_is_caught(world, status):
    pytest.importorskip("openenv")
    from agentenv_trl.serve import serving

    with serving(world, tasks=list(world.default_tasks())[:12]) as url:
        found = check(url)
    assert (found["determinism"].status, found.ok) == (status, status == "passed")
    assert found["expert"].status == "skipped"
    assert status == "passed" or "ignore the task's `seed`" in found["determinism"].fix


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think"])
def test_sound_templates_pass(template):
    found = findings(Crashes, model=tiny_tokenizer(template), quick=True, max_completion_length=1000)
    assert (found["template"].status, found["budget"].status) == ("passed", "passed")


def test_a_template_that_loses_a_call_fails():
    from trl.chat_template_utils import add_response_schema

    tokenizer = add_response_schema(tiny_tokenizer("qwen2_5"))
    tokenizer.chat_template = tokenizer.chat_template.replace("tool_call.arguments | tojson", "tool_call.arguments")
    assert "parsed back as []" in findings(Safe, model=tokenizer, quick=True)["template"].cause
    bare = tiny_tokenizer(None)
    assert findings(Safe, model=bare, quick=True)["template"].status == "warning"
    assert bare.chat_template is None


def test_a_game_past_the_budget_or_the_context_fails(tmp_path):
    tokenizer = tiny_tokenizer()
    assert "pass the budget of 20" in findings(Safe, model=tokenizer, max_completion_length=20).failures[0].cause
    config = tiny_model(tokenizer).config
    config.max_position_embeddings = 100
    config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert "context is 100" in findings(Safe, model=tmp_path, quick=True).failures[0].cause


def table_finding(name, rows, **options):
    with AgentEnv.from_dataset(rows, **{"reward": "exact"} | options) as env:
        return check(env, quick=True)[name]


@pytest.mark.parametrize(
    ("answer", "reward", "status"),
    [
        (lambda n: ["yes", "no"][n % 2], "exact", "passed"),
        (lambda n: "no" if n else "yes", "exact", "warning"),
        (lambda n: int(not n), "exact", "warning"),
        (str, lambda reply, row: float(bool(reply)), "warning"),
        (str, lambda reply, row: float(reply.isdigit()), "warning"),
    ],
)
def test_one_reply_that_wins_nearly_everywhere(answer, reward, status):
    rows = [{"prompt": f"Question {'x' * n}?", "answer": answer(n)} for n in range(40)]
    assert table_finding("constant", rows, reward=reward).status == status


def test_a_table_whose_rows_all_show_one_question():
    rows = [{"task": "Add them.", "numbers": f"{n} and 1", "answer": n + 1} for n in range(6)]
    finding = table_finding("questions", rows, prompt="task")
    assert (finding.status, "`numbers`" in finding.cause) == ("warning", True)
    assert table_finding("questions", rows, prompt="numbers").status == "passed"


class Riddle(World):
    def observe(self):
        return self.task.config["riddle"]

    def score(self, reply):
        return 0


@pytest.mark.parametrize("world", [Safe, Riddle])
def test_tasks_may_share_a_prompt_if_play_or_the_opening_view_tells_them_apart(world):
    tasks = [Task(id=n, prompt="Go.", config={"riddle": f"Riddle {n}"}) for n in range(12)]
    assert findings(world, tasks, quick=True)["questions"].status != "warning"
