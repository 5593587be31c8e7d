"""The report, in a real browser."""

import shutil

import pytest

from agentenv_trl import Call, Ending, Fault, SetupError
from agentenv_trl.inspect import reports
from agentenv_trl.inspect.reports import report
from agentenv_trl.rollout.traces import TraceWriter
from benchmarks.report_size import write_run
from tests.inspection.runs import played

MARKUP = "</script><!--<img src=x onerror='window.ran=1'><script>window.ran=1</script>{{ 7 * 7 }}$\\x$\"'&amp;"


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("there is no Chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.endswith(".html") or problems.append(request.url))
    yield page
    page.close()
    assert problems == []


def settled(page):
    page.locator("#transcripts[aria-busy=false]").wait_for()
    return page.locator("#count").inner_text()


def show(page, path):
    page.goto(path.as_uri())
    return settled(page)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    writer = TraceWriter(folder / "traces")
    for step in range(30):
        for task in range(2):
            for rollout in range(4):
                context = {"phase": "train", "step": step, "group": f"{step}-{task}", "task_id": f"t{task}"}
                calls = [Call("add", {"amount": rollout}, f"seen-{step}-{task}-{rollout}.", seconds=0.25)]
                writer(played(float(task == 0 or rollout == 3), calls=calls, waited=0.5, **context))
    for step, reward in ((0, 0.0), (30, 1.0)):
        writer(played(reward, phase="eval", step=step, group="e", ending=Ending.MALFORMED))
    writer(played(fault=Fault("tool_timeout", "too slow", "add"), phase="train", step=29, group="29-1", task_id="t1"))
    return report(folder)


def test_figures_count_every_episode(page, run):
    assert show(page, run) == "1\u201350 of 62 groups"
    assert page.locator("#totals").inner_text().startswith("243 episodes (241 train, 2 eval)")
    assert page.locator(".card p").first.inner_text() == "0.0% \u2192 100.0%"
    assert "62.5%" in page.locator("tr", has_text="train, steps 27 to 29").inner_text()
    assert page.locator("#charts svg").count() == 6
    assert "too slow" in page.locator("tr", has_text="Unscored: tool_timeout in add").inner_text()
    assert "50.0%" in page.locator("tr", has_text="Reset").last.inner_text()
    assert "2.0 min" in page.locator("#waiting .note").inner_text()


def test_a_groups_rollouts_stand_side_by_side(page, run):
    show(page, run)
    page.fill("#text", "SEEN-7-1-2.")
    assert settled(page) == "1\u20131 of 1 groups"
    boxes = [column.bounding_box() for column in page.locator(".rollout").all()]
    assert (len({box["x"] for box in boxes}), len({box["y"] for box in boxes})) == (4, 1)
    assert "seen-7-1-2." in page.locator(".rollout:not(.unmatched)").inner_text()


def test_filters_narrow_the_list(page, run):
    show(page, run)
    page.click("#next")
    assert page.locator("#groups button").count() == 12
    page.select_option("#signal", "equal")
    assert settled(page).endswith("of 30 groups")
    page.fill("#from", "10")
    page.fill("#to", "14")
    assert settled(page).endswith("of 5 groups")
    page.locator("#groups button").last.click()
    page.locator("#group h3", has_text="step 10").wait_for()
    page.select_option("#result", "unsolved")
    assert settled(page) == "No groups"
    show(page, run)
    page.click("text=Unscored: tool_timeout in add")
    assert settled(page).endswith("of 1 groups")
    assert "too slow" in page.locator(".rollout.unscored").inner_text()


@pytest.mark.parametrize("step", [None, 1])
def test_text_stays_text(page, tmp_path, step):
    folder = tmp_path / "<b>run"
    everywhere = dict.fromkeys(("task_id", "world", "text", "reply", "group"), MARKUP) | {"step": step, "phase": "eval"}
    calls = [Call(MARKUP, {MARKUP: float("nan")}, MARKUP)]
    writer = TraceWriter(folder)
    writer(played(calls=calls, metrics={MARKUP: 1}, **everywhere))
    writer(played(calls=calls, fault=Fault(MARKUP, MARKUP, MARKUP), **everywhere))
    show(page, report(folder))
    assert page.evaluate("window.ran") is None
    assert page.locator("img").count() == 0
    assert page.locator("h1").inner_text() == "<b>run"
    assert page.locator("[data-kind=result] pre").all_inner_texts() == [MARKUP] * 2
    assert page.locator(".result h2").inner_text() == MARKUP


def test_a_long_run_keeps_whole_groups_and_its_rare_faults(page, tmp_path, monkeypatch):
    write_run(tmp_path, 2400)
    TraceWriter(tmp_path / "traces")(played(fault=Fault("rare", "once"), world="Wordle"))
    path = report(tmp_path, max_megabytes=0.1)
    assert path.stat().st_size < 300_000
    show(page, path)
    assert "of 2,401 transcripts" in page.locator("#sample").inner_text()
    assert page.locator(".rollout").count() == 8
    page.select_option("#outcome", "unscored: rare")
    assert settled(page).endswith("of 1 groups")
    monkeypatch.setattr(reports, "_NOTEBOOK_BYTES", 1)
    assert path._repr_html_().count("class=&quot;chunk&quot;") == 1


def test_it_shows_in_a_notebook(page, run):
    page.set_content(f"<h1>Notebook</h1>{run._repr_html_()}")
    assert settled(page.frame_locator("iframe")).endswith("of 62 groups")
    assert run.parent._repr_html_() is None


def test_runs_in_different_folders_are_not_averaged(page, tmp_path):
    TraceWriter(tmp_path / "base")(played(0.0))
    TraceWriter(tmp_path / "tuned")(played(fault=Fault("reset_error", "no")))
    show(page, report(tmp_path))
    assert page.locator(".result h2").all_inner_texts() == ["W (base)", "W (tuned)"]


def test_a_folder_without_episodes_is_refused(tmp_path):
    (tmp_path / "episodes-rank0.jsonl").write_text('{"torn')
    with pytest.raises(SetupError, match="no whole episode"):
        report(tmp_path)


@pytest.mark.parametrize("rewards", [(0.3, 0.1 + 0.2), (1e15,), (None,)])
def test_rewards_that_barely_differ_are_drawn(tmp_path, rewards):
    for reward in rewards:
        TraceWriter(tmp_path)(played(reward))
    assert ("Episodes by reward" in report(tmp_path).read_text()) == (None not in rewards)
