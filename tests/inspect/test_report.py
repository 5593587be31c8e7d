"""The report in real browsers, as a file and inside a notebook."""

import re

import pytest
from IPython.core.formatters import DisplayFormatter
from playwright.sync_api import expect, sync_playwright

from agentenv_trl import Call, Ending, Fault, SetupError
from agentenv_trl.core.content import defuse
from agentenv_trl.inspect import reports
from agentenv_trl.inspect.reports import report
from agentenv_trl.runs.trace_writer import TraceWriter
from benchmarks.report_size import write_run
from tests.inspect.browsers import BROWSERS, find_browser, launch
from tests.support.runs import played

MARKUP = "</script><!--<img src=x onerror='window.ran=1'><script>window.ran=1</script>{{ 7 * 7 }}$\\x$\"'&amp;"
NOTEBOOK = '<!doctype html><meta charset="utf-8"><h1>Notebook</h1><div style="width:1000px">{}</div>'


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    if find_browser(request.param) is None:
        (pytest.fail if request.config.getoption("--browsers") else pytest.skip)(f"there is no {request.param} on PATH")
    with sync_playwright() as playwright, launch(playwright, request.param) as browser:
        yield browser


@pytest.fixture
def page(browser):
    page, problems = browser.new_page(), []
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


@pytest.fixture(params=["file", "notebook"])
def view(request, page, tmp_path):
    """A function that opens a report, and returns the frame that holds it."""

    def open_report(path):
        if request.param == "file":
            show(page, path)
            return page.main_frame
        outputs, _ = DisplayFormatter().format(path)
        (notebook := tmp_path / "notebook.html").write_text(NOTEBOOK.format(outputs["text/html"]), encoding="utf-8")
        page.goto(notebook.as_uri())
        settled(page.frames[1])
        return page.frames[1]

    return open_report


def write_group(writer, rewards, **context):
    for reward in rewards:
        writer(played(reward, **{"phase": "train", "step": 0, "group": "g", **context}))


def texts(frame, selector):
    return frame.locator(selector).all_inner_texts()


def cells(frame, rows):
    return [row.locator("th, td").all_inner_texts() for row in frame.locator(rows).all()]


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
def test_text_stays_text(view, tmp_path, step):
    folder = tmp_path / "<b>run"
    everywhere = dict.fromkeys(("task_id", "world", "text", "reply", "group"), MARKUP) | {"step": step, "phase": "eval"}
    calls = [Call(MARKUP, {MARKUP: float("nan")}, MARKUP)]
    writer = TraceWriter(folder)
    writer(played(calls=calls, metrics={MARKUP: 1}, **everywhere))
    writer(played(calls=calls, fault=Fault(MARKUP, MARKUP, MARKUP), **everywhere))
    page = view(report(folder))
    page.fill("#text", MARKUP)
    assert settled(page).endswith("of 1 groups")
    assert texts(page, "[data-kind=result] mark") == [MARKUP] * 2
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
    page.set_content(f"<!doctype html><h1>Notebook</h1>{run._repr_html_()}")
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


@pytest.fixture(scope="module")
def games(tmp_path_factory):
    """Every prompt lists both words. The model guesses `crane` in one game, and the world names it in another."""
    folder = tmp_path_factory.mktemp("games")
    for task, word, result in (("a", "crane", "No."), ("b", "slate", "It was Crane."), ("c", "slate", "No.")):
        calls = [Call("guess", {"word": word}, result)]
        TraceWriter(folder)(played(task_id=task, text="Words: crane, slate.", calls=calls, tools=[{"name": "hint"}]))
    return report(folder)


def test_a_search_has_a_scope_and_marks_what_it_finds(view, games):
    frame = view(games)
    frame.fill("#text", "crane")
    assert settled(frame).endswith("of 2 groups")
    for scope, groups, kinds in (
        ("model", 1, ["call"]),
        ("world", 1, ["result"]),
        ("prompt", 3, ["user"]),
        ("all", 3, ["user", "call"]),
    ):
        frame.select_option("#scope", scope)
        assert settled(frame).endswith(f"of {groups} groups")
        assert [block.get_attribute("data-kind") for block in frame.locator(".block:has(mark)").all()] == kinds
        assert texts(frame, "mark") == ["Crane" if scope == "world" else "crane"] * len(kinds)
    frame.fill("#text", "hint")
    settled(frame)
    assert frame.locator("[data-kind=tools] mark").is_visible()
    frame.select_option("#scope", "model")
    assert settled(frame) == "No groups"
    assert "covered what the model wrote" in frame.locator("#group").inner_text()


def test_text_is_found_as_it_looks_and_scrolled_to(page, tmp_path):
    result = defuse("line\n" * 300 + "<think>(a+b)* \U0001f600\u00c9</think><|im_end|>")
    TraceWriter(tmp_path)(played(calls=[Call("read", {}, result)]))
    show(page, report(tmp_path))
    for typed in ("<think>", defuse("</think>"), "<|im_end|>", "(a+b)* \U0001f600\u00e9"):
        page.fill("#text", typed)
        assert settled(page).endswith("of 1 groups")
        assert [defuse(typed).lower()] == [text.lower() for text in texts(page, "mark")]
        mark, column = page.locator("mark").bounding_box(), page.locator(".rollout").bounding_box()
        assert column["y"] < mark["y"] < column["y"] + column["height"]
    assert page.locator("[data-kind=result] pre").text_content() == result


def test_a_counts_link_lists_exactly_those_episodes(view, tmp_path):
    writer = TraceWriter(tmp_path)
    write_group(writer, [1.0, 0.0])
    write_group(writer, [None] * 3, group="h", fault=Fault("tool_error", "no", "read"))
    write_group(writer, [None] * 2, group="i", fault=Fault("tool_error", "no", "write"))
    frame = view(report(tmp_path))
    for label, episodes in (("Unscored: tool_error in read", 3), ("Unscored: tool_error in write", 2)):
        frame.select_option("#result", "solved")
        frame.fill("#text", "nowhere")
        frame.click(f"button:text('{label}')")
        assert settled(frame).endswith("of 1 groups")
        assert cells(frame, f"tr:has-text('{label}')")[0][1] == str(episodes)
        assert frame.locator("#matched").inner_text() == f"{episodes} episodes in 1 group"
        assert frame.locator("#outcome option:checked").inner_text() == label


def test_a_button_clears_the_filters(view, run):
    frame = view(run)
    for control, value in (("#from", "5"), ("#task", "t1"), ("#text", "seen")):
        frame.fill(control, value)
    frame.select_option("#result", "unscored")
    frame.click("text=Clear filters")
    assert settled(frame).endswith("of 62 groups")
    assert [frame.input_value(control) for control in ("#from", "#task", "#text", "#result")] == [""] * 4
    assert frame.locator("mark").count() == 0


def test_after_back_the_list_obeys_the_filters(page, run, games, tmp_path):
    # A browser restores the filters once the page has loaded. In this longer page, the list is ready before that.
    (slow := tmp_path / "slow.html").write_text(
        f"{run.read_text('utf-8')}<div hidden>{'<i></i>' * 400_000}</div>", "utf-8"
    )
    show(page, slow)
    page.select_option("#signal", "equal")
    page.locator("#from").press_sequentially("25")
    show(page, games)
    page.go_back()
    assert (settled(page), page.input_value("#signal"), page.input_value("#from")) == (
        "1\u20135 of 5 groups",
        "equal",
        "25",
    )


@pytest.mark.parametrize(
    ("rewards", "shown", "edge", "mean"),
    [
        ((1004, 1000, 1002), ["1004", "1000", "1002"], "2", "1,002.000"),
        ((250004, 250000, 250002), ["250004", "250000", "250002"], "2", "250,002.000"),
        ((0.90004, 0.9, 0.90002), ["0.90004", "0.9", "0.90002"], "0.00002", "0.900"),
        ((0.0003, 0.0001, 0.0002), ["0.0003", "0.0001", "0.0002"], "0.0001", "0.000200"),
        ((0.1 + 0.2, 0.1, 0.2), ["0.3", "0.1", "0.2"], "0.1", "0.200"),
    ],
)
def test_different_rewards_read_differently(page, tmp_path, rewards, shown, edge, mean):
    write_group(TraceWriter(tmp_path), rewards)
    show(page, report(tmp_path))
    assert texts(page, ".rollout b") == [f"Reward {each}" for each in shown]
    assert re.findall(r"advantage (\S+)", page.locator(".rollouts").inner_text()) == [f"+{edge}", f"-{edge}", "0"]
    assert texts(page, ".card b")[1] == mean


def test_an_axis_shows_whole_rewards(tmp_path):
    writer = TraceWriter(tmp_path)
    for step in range(5):
        write_group(writer, [250000 + step], step=step)
    assert ">250004</text>" in report(tmp_path).read_text()


def test_a_rate_reads_as_all_only_if_it_is_all(tmp_path):
    write_group(TraceWriter(tmp_path), [0.0] + [1.0] * 2500)
    assert "<b>&gt;99.9%</b>" in report(tmp_path).read_text()


def test_the_tool_table_ranks_by_time_and_counts_faults(page, tmp_path):
    invented = [Call(f"made_up_{number}", {}, "Error", True, 0.001) for number in range(30)]
    calls = [Call("quick", {}, "ok", seconds=0.5), Call("slow", {}, "Error", True, 9), *invented]
    TraceWriter(tmp_path)(played(calls=calls))
    TraceWriter(tmp_path)(played(calls=[Call("broken", {}, "")], fault=Fault("tool_error", "no", "broken")))
    show(page, report(tmp_path))
    header, slow, quick, *_, broken, rest = cells(page, "table:has(code) tr")
    assert header[:5] == ["Tool", "Calls", "Mistakes", "Faults", "Total"]
    assert slow[:5] == ["slow", "1", "100.0%", "0", "9.0 s"]
    assert quick[:5] == ["quick", "1", "0.0%", "0", "500.0 ms"]
    assert broken[:4] == ["broken", "1", "0.0%", "1"]
    assert rest == ["And 12 more, with less time and no faults."]


def test_what_does_not_fit_is_counted(page, tmp_path):
    write_group(TraceWriter(tmp_path), [1.0] * 16, metrics={f"m{number}": 1 for number in range(23)})
    show(page, report(tmp_path))
    assert "leaves out 3 of the world's 23 metrics" in page.locator(".result").inner_text()
    assert page.locator("#groups button").inner_text().endswith("+8")


def test_a_training_report_opens_on_training(view, run):
    frame = view(run)
    assert "train, step 29" in frame.locator("#group h3").inner_text()
    frame.select_option("#order", "earliest")
    settled(frame)
    assert "train, step 0" in frame.locator("#group h3").inner_text()
    frame.select_option("#phase", "eval")
    assert settled(frame).endswith("of 2 groups")


def test_no_rollout_is_off_to_the_side(view, page, tmp_path):
    write_group(TraceWriter(tmp_path), [0.0, 1.0] * 4)
    frame = view(report(tmp_path))
    for width in (1280, 375):
        page.set_viewport_size({"width": width, "height": 720})
        edges = frame.locator(".rollout").evaluate_all("all => all.map(each => each.getBoundingClientRect().right)")
        assert max(edges) <= frame.evaluate("innerWidth") >= frame.evaluate("document.documentElement.scrollWidth")
    assert texts(frame, ".rollout .place") == [f"{place} of 8" for place in range(1, 9)]


def test_rollouts_that_a_filter_passes_over_stay_readable(page, run):
    show(page, run)
    page.fill("#text", "seen-7-1-2.")
    settled(page)
    looks = "all => all.map(each => getComputedStyle(each).opacity + getComputedStyle(each).color)"
    assert len(set(page.locator(".rollout").evaluate_all(looks))) == 1
    assert ["Matches the filters" in text for text in texts(page, ".rollout")] == [True, False, False, False]


def test_arrows_choose_a_group_and_one_tab_reaches_its_rollouts(view, page, run):
    frame = view(run)
    frame.locator("#groups button").first.click()
    page.keyboard.press("Tab")
    assert frame.evaluate("document.activeElement.id") == "group"
    page.keyboard.press("Shift+Tab")
    for key, title in (("ArrowUp", "t0 .* 29"), ("ArrowDown", "t1 .* 29"), ("End", "t1 .* 5"), ("Home", "t0 .* 29")):
        page.keyboard.press(key)
        expect(frame.locator("#group h3")).to_have_text(re.compile(f"{title}$"))
    frame.click("#next")
    expect(frame.locator("#group h3")).to_contain_text("step 4")
    assert frame.locator("#groups button[tabindex='0']").count() == 1
