"""The manual's examples run, and its links lead somewhere."""

import re
import sys
import types

import pytest

import agentenv_trl
from agentenv_trl.core.settings import Settings
from tests.support.chat_server import by_last_words, chat_server
from tests.support.recipes import ROOT
from tests.support.training import tiny_model, tiny_tokenizer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```python\n(.*?)```", re.DOTALL)


@pytest.fixture
def endpoint(monkeypatch):
    with chat_server(lambda request: by_last_words(request) if "response_format" in request else "Yes.") as server:
        monkeypatch.setenv("ENDPOINT_URL", server.options["base_url"])
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        yield


def test_a_question_file_a_calculator_and_a_grader_train_in_ten_lines(tmp_path, monkeypatch):
    source = BLOCK.search((ROOT / "docs/guide/table.md").read_text("utf-8"))[2]
    assert len([line for line in source.splitlines() if line]) <= 10
    monkeypatch.chdir(tmp_path)
    (tmp_path / "questions.jsonl").write_text('{"question": "What is 6 * 7?", "answer": "#### 42"}\n')
    tiny_model(tokenizer := tiny_tokenizer()).save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    on_a_cpu = '"tiny", use_cpu=True, max_steps=1, max_completion_length=8'
    exec(source.replace('"Qwen/Qwen3-1.7B"', on_a_cpu), names := {})
    assert (names["run"].summary["steps"], names["env"].counts["unscored"]) == (1, 0)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch, endpoint):
    """Blocks share a namespace, in order. One that is marked as not run must still compile."""
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"example_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    blocks = BLOCK.findall(page.read_text("utf-8"))
    assert blocks
    for not_run, source in blocks:
        code = compile(source, str(page), "exec")
        if not not_run:
            exec(code, vars(module))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    readme, api = PAGES[0].read_text("utf-8"), (ROOT / "docs/reference/api.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in readme] == []
    assert [
        name for name in [*agentenv_trl.__all__, *Settings.model_fields] if not re.search(rf"`@?{name}\b", api)
    ] == []
    assert all(getattr(agentenv_trl, name) for name in agentenv_trl.__all__)
