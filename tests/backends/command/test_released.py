"""mini-swe-agent, Codex CLI and opencode, as released, train on our Harbor tasks. `make test-programs` installs them.

The image has only busybox and bash, so each program is lent from this machine. None has a network.
"""

import pytest

from agentenv_trl import AgentEnv
from tests.backends.harbor.support import write_our_tasks
from tests.support.images import base_image  # noqa: F401
from tests.support.recipes import ROOT
from tests.support.training import TAGS, call, tiny_tokenizer, train

SHELL_TOOLS = {"mini-swe-agent": ("bash", "command"), "codex": ("exec_command", "cmd"), "opencode": ("bash", "command")}
SUBMIT = call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")


@pytest.fixture(scope="module", autouse=True)
def _only_on_request(request):
    if not request.config.getoption("--programs"):
        pytest.skip("needs the released programs: run `make test-programs`")


@pytest.fixture(scope="module")
def folder(base_image, tmp_path_factory):  # noqa: F811
    """Two steps play two tasks, so we build no more."""
    every, two = write_our_tasks(tmp_path_factory.mktemp("all"), variants=4), tmp_path_factory.mktemp("two")
    tasks = sorted((every / "train").iterdir())
    for task in (tasks[0], tasks[-1]):
        task.rename(two / task.name)
    return two


@pytest.fixture(scope="module")
def tokenizer():
    """These programs' prompts are long, so it has learned some English."""
    pages = [page.read_text("utf-8") for page in sorted((ROOT / "docs").rglob("*.md"))]
    made = tiny_tokenizer().train_new_from_iterator(pages, 4000, show_progress=False)
    made.add_tokens(TAGS)
    made.chat_template = tiny_tokenizer().chat_template
    return made


@pytest.mark.parametrize("program", SHELL_TOOLS)
def test_it_plays_our_tasks_and_trains_for_two_steps(program, folder, tokenizer):
    tool, argument = SHELL_TOOLS[program]

    def script(view):
        """One rollout of each group runs the task's solution, and the other does nothing."""
        if view.text.endswith("</tool_call>"):  # An agent's turn may have further calls.
            return ""
        if view.turn:
            return SUBMIT if program == "mini-swe-agent" else "Done."
        (task,) = (each for each in env.tasks.values() if each.prompt.strip() in view.text)
        solution = (folder / task.id / "solution/solve.sh").read_text()
        return call(tool, **{argument: "true" if view.row % 2 else solution})

    with AgentEnv.harbor(folder, agent=program) as env:
        run = train(env, script, path="eager", tokenizer=tokenizer, rollouts=2, steps=2, max_completion_length=2048)
    assert run.rewards == [1, 0, 1, 0]
    assert dict(env.counts) == {"episodes": 4}
    assert all(entry["grad_norm"] > 0 for entry in run.trainer.state.log_history[:2])
    assert not any("segment_labels" in batch and batch["segment_labels"].abs().max() > 0 for batch in run.batches)
