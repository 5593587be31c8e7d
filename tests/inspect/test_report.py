"""The report in real browsers, as a file and inside a notebook."""

import json
import re
from urllib.parse import urlsplit

import pytest
from IPython.core.formatters import DisplayFormatter
from playwright.sync_api import expect, sync_playwright

from agentenv_trl import AgentEnv, Call, Ending, Fault, SetupError, Task, World, WorldError, evaluate, tool
from agentenv_trl.core.content import defuse
from agentenv_trl.inspect import reports
from agentenv_trl.inspect.reports import report
from agentenv_trl.inspect.reports.live import LiveWriter
from agentenv_trl.inspect.reports.memo import Memo
from agentenv_trl.inspect.reports.page import write_live_page
from agentenv_trl.runs import summaries
from agentenv_trl.runs.identity import Identity
from agentenv_trl.runs.trace_writer import TraceWriter
from benchmarks.report_size import write_run
from tests.inspect.browsers import BROWSERS, find_browser, launch
from tests.support.chat_server import chat_server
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
    page.on("request", lambda request: urlsplit(request.url).path.endswith(".html") or problems.append(request.url))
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
    assert "62.5%" in page.locator("tr", has_text="train, steps 28 to 30").inner_text()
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
    page.locator("#from").press_sequentially("26")
    show(page, games)
    page.go_back()
    assert (settled(page), page.input_value("#signal"), page.input_value("#from")) == (
        "1\u20135 of 5 groups",
        "equal",
        "26",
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
    assert "train, step 30" in frame.locator("#group h3").inner_text()
    frame.select_option("#order", "earliest")
    settled(frame)
    assert "train, step 1" in frame.locator("#group h3").inner_text()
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
    for key, title in (("ArrowUp", "t0 .* 30"), ("ArrowDown", "t1 .* 30"), ("End", "t1 .* 6"), ("Home", "t0 .* 30")):
        page.keyboard.press(key)
        expect(frame.locator("#group h3")).to_have_text(re.compile(f"{title}$"))
    frame.click("#next")
    expect(frame.locator("#group h3")).to_contain_text("step 5")
    assert frame.locator("#groups button[tabindex='0']").count() == 1


def test_the_first_training_step_is_step_1(page, run):
    show(page, run)
    assert texts(page, ".result td:first-child") == [
        *("train, steps 1 to 3", "train, steps 28 to 30", "eval, step 0", "eval, step 30")
    ]


CODE = 'for char in text:\n    if char == "(":\n        depth += 1'


class Shop(World):
    needs_reply = True

    @tool
    def run(self, code: str = "", edits: list[str] = ()) -> str:
        """Run code."""
        if self.task.id.startswith("down"):
            raise WorldError("KeyError: 'sku'" if self.task.id < "down-2" else "database down")
        return "line\n" * 200 if self.task.id == "long" else str(10 // len(code))

    def score(self, reply):
        return 1


def shop_model(request):
    """It plays by the first message, which is the task's id."""
    prompt, turn = request["messages"][0]["content"], len(request["messages"]) // 2
    if prompt == "malformed":
        return '<tool_call>\n{"name": "run" "arguments": {}}\n</tool_call>'
    arguments = {"code": CODE, "edits": ['say("hi")']} if prompt == "train-1" else {"code": "x" * (prompt != "crash")}
    name, arguments = ("end_turn", {"response": "Done."}) if turn else ("run", arguments)
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Two real evaluations of a served model. The second plays one task, at another temperature."""
    folder = tmp_path_factory.mktemp("shop")
    ids = ["train-1", "train-10", "long", "crash", "malformed", *(f"down-{number}" for number in range(8))]
    tasks = [Task(id=each, prompt=each, turns=["And my refund?"]) for each in ids]
    with chat_server(shop_model) as server, AgentEnv.local(Shop, tasks, max_fault_rate=None) as env:
        options = {"rollouts": 1, "progress": False, **server.options}
        evaluate(env, output=folder / "base", **options)
        evaluate(env, output=folder / "tuned", **options | {"model": "better", "temperature": 0.5, "limit": 1})
    evaluate("wordle", policy="expert", limit=2, output=folder / "words", progress=False)
    report(folder / "base")
    return report(folder)


@pytest.fixture
def task(page, shop):
    """A function that opens one task of the first evaluation."""

    def open_task(task_id):
        show(page, shop.parent / "base/report.html")
        page.fill("#task", task_id)
        return settled(page)

    return open_task


def blocks(page):
    found = page.locator(".rollout .block:visible").all()
    return [(each.get_attribute("data-kind"), each.inner_text()) for each in found]


def test_several_runs_open_with_a_table_of_worlds_and_the_settings_that_differ(page, shop):
    show(page, shop)
    assert page.locator("section").first.get_attribute("id") == "overview"
    header, shops, wordles, *settings = cells(page, "#overview tr")
    assert (header, shops[0], wordles[:3]) == (
        ["World", "base", "tuned", "words"],
        "Shop",
        ["Wordle", *["not played"] * 2],
    )
    assert "solved 80.0%" in shops[1] and "solved 100.0%" in shops[2]
    values = {name: its for name, *its in settings}
    assert (values["policy"], values["temperature"][:2]) == (["mock", "better", "expert"], ["1.0", "0.5"])
    assert "seed" not in values
    show(page, shop.parent / "base/report.html")
    assert page.locator("#overview").count() == 0


def test_each_error_message_has_its_own_count(page, task):
    task("")
    row = page.locator("#outcomes tr", has_text="Unscored")
    assert [" ".join(text.split()) for text in row.locator("li").all_text_contents()] == [
        *("6 database down", "2 KeyError: 'sku'")
    ]
    row.get_by_role("button", name="2", exact=True).click()
    assert settled(page).endswith("of 2 groups")
    assert blocks(page)[-1] == ("fault", "KeyError: 'sku'")


@pytest.mark.parametrize(
    ("task_id", "last"),
    [
        ("down-5", ("fault", "database down")),
        ("crash", ("crash", "ZeroDivisionError: integer division or modulo by zero")),
    ],
)
def test_an_errors_message_comes_first_and_its_traceback_is_folded(page, task, task_id, last):
    task(task_id)
    assert blocks(page)[-1] == last
    page.click(".rollout summary")
    assert blocks(page)[-2] == last and blocks(page)[-1][1].startswith("Traceback (most recent call last)")


def test_a_malformed_call_is_marked_with_what_was_wrong(page, task):
    task("malformed")
    (kind, written), (_, flaw) = blocks(page)
    assert kind == "malformed" and '{"name": "run" "arguments": {}}' in written
    assert "not valid JSON: Expecting ',' delimiter" in flaw and '"run" \u25b6"arguments"' in flaw
    assert "not valid JSON" in page.locator("#outcomes tr", has_text="A malformed call").inner_text()


def test_text_arguments_are_shown_and_searched_as_text(page, task):
    task("")
    for typed in ('if char == "("', 'say("hi")'):
        page.fill("#text", typed)
        assert (settled(page), texts(page, "mark")) == ("1\u20131 of 1 groups", [typed])
    assert blocks(page)[0] == ("call", f'run\ncode:\n{CODE}\nedits[0]:\nsay("hi")')


def test_a_customers_turn_is_no_tools_result(page, task):
    task("train-10")
    assert [kind for kind, _ in blocks(page)] == ["call", "result", "call", "user", "call", "result"]
    assert blocks(page)[3] == ("user", "And my refund?")


def test_a_long_rollout_says_that_it_has_more(page, task):
    task("train-10")
    expect(page.locator(".rollout .more")).to_be_hidden()
    task("long")
    more, rollout = page.locator(".rollout .more"), page.locator(".rollout")
    expect(more).to_be_visible()
    sign, box = more.bounding_box(), rollout.bounding_box()
    assert box["y"] < sign["y"] < box["y"] + box["height"]
    more.click()
    expect(more).to_be_hidden()
    assert rollout.evaluate("box => box.scrollHeight - box.clientHeight") == 0


@pytest.mark.parametrize("width", [400, 800, 1280])
def test_the_tool_table_shows_its_times(page, shop, width):
    page.set_viewport_size({"width": width, "height": 720})
    show(page, shop)
    assert page.locator("#tools").evaluate("panel => panel.scrollWidth - panel.clientWidth") == 0
    slowest = page.locator("#tools td:last-child").first
    assert slowest.inner_text().endswith("s") and slowest.is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_trainers_waiting_has_one_total(page, tmp_path):
    writer = TraceWriter(tmp_path)
    write_group(writer, [0.0, 1.0], waited=3.0)
    write_group(writer, [0.0, 1.0], waited=4.0, phase="eval")
    writer.write_step(0, {"generation": 1, "waiting": 6, "learning": 1})
    show(page, report(tmp_path))
    assert re.findall(r"(?i)waiting for worlds\s+(?:for )?([\d.]+ s)", page.inner_text("body")) == ["6.0 s"]


@pytest.mark.parametrize("name", ["shop", "run"])
def test_every_count_of_episodes_is_a_link_to_those_episodes(page, request, name):
    show(page, request.getfixturevalue(name))
    counts = "td:is([data-label=Episodes], [data-label=Unscored], [data-label=Faults], [data-label=Calls])"
    assert set(texts(page, f"{counts}:not(:has(button))")) <= {"0"}
    links = page.locator("#figures button:not([data-label=Calls] *)").filter(has_text=re.compile(r"^\d+( \w+)?$")).all()
    assert len(links) > 10
    for link in links:
        link.dispatch_event("click")
        settled(page)
        assert page.inner_text("#matched").split()[0] == link.inner_text().split()[0]


def test_a_tools_counts_list_the_episodes_that_called_it(page, tmp_path):
    for task_id, name, is_mistake in (("a", "read", False), ("b", "read", True), ("c", "read_all", True)):
        TraceWriter(tmp_path)(played(task_id=task_id, calls=[Call(name, {}, "", is_mistake, len(name) ** 2)]))
    show(page, report(tmp_path))
    for column, tasks in (("Calls", ["a", "b"]), ("Mistakes", ["b"])):
        page.locator(f"#tools [data-label={column}] button").last.click()
        settled(page)
        assert [text.split()[0] for text in texts(page, "#groups button")] == tasks


def test_the_task_filter_is_exact(task):
    assert [task(typed).split()[2] for typed in ("train-1", "train-1*")] == ["1", "2"]
    assert task("train-.") == "No groups"


def test_filters_and_the_open_group_survive_a_reload(page, run):
    show(page, run)
    page.select_option("#signal", "unequal")
    wanted = {"#task": "t1", "#from": "10", "#text": "amount: 3"}
    for control, value in wanted.items():
        page.fill(control, value)
    before = settled(page)
    page.locator("#groups button").nth(3).click()
    expect(page.locator("#group h3")).to_contain_text("step 27")
    page.reload()
    assert (settled(page), page.input_value("#signal")) == (before, "unequal")
    assert {control: page.input_value(control) for control in wanted} == wanted
    assert "step 27" in page.inner_text("#group h3")


TOPS = """() => ["#group", "[aria-current=true]"].map((it) => document.querySelector(it).getBoundingClientRect().top)"""
PLACE = """() => ({
    rollout: document.querySelector(".rollout").scrollTop,
    group: document.querySelector("#group h3").textContent,
    open: [...document.querySelectorAll("details")].map((each) => each.open),
    typing: [document.activeElement.id, document.activeElement.value, document.activeElement.selectionStart],
    filters: location.hash,
})"""


def wait_for_total(page, episodes):
    expect(page.locator("#totals")).to_contain_text(f"{episodes} episodes", timeout=60_000)
    settled(page)


def test_a_live_report_follows_its_run_and_keeps_the_readers_place(page, tmp_path):
    traces, live = TraceWriter(tmp_path / "traces"), LiveWriter(tmp_path)

    def train(steps, **context):
        for step in steps:
            write_group(traces, [0.0, 1.0], step=step, calls=[Call("read", {}, "line\n" * 200)], **context)

    def refresh(episodes):
        live.refresh()
        wait_for_total(page, episodes)

    write_live_page(tmp_path, [], Memo())
    assert show(page, tmp_path / "report.html") == "No groups"
    assert "Live" in page.inner_text("#live")
    train(range(30))
    for number in range(7):
        traces(played(fault=Fault("tool_error", f"error {number}"), phase="train", step=29, group="f"))
    refresh(67)
    page.click("text=Rarer messages")
    page.select_option("#phase", "train")
    page.locator("#text").press_sequentially("lin")
    settled(page)
    page.locator("#groups button").nth(20).click()
    expect(page.locator("#group h3")).to_contain_text("step 10")
    page.click("summary:text('Prompt')")
    page.focus("#text")
    page.evaluate("scrollTo(0, document.body.scrollHeight - innerHeight - 60)")
    page.evaluate("document.querySelector('.rollout').scrollTop = 300; window.isTheSamePage = true")
    place, tops = page.evaluate(PLACE), pytest.approx(page.evaluate(TOPS), abs=1.5)  # Scrolling is by whole pixels.
    assert (place["rollout"], place["open"], place["typing"]) == (300, [True, False], ["text", "lin", 3])
    train(range(30, 35))
    train([34], world="Another")  # It adds a section above the reader, and comes first in the filter of worlds.
    refresh(79)
    assert (page.evaluate(PLACE), page.evaluate(TOPS)) == (place, tops) and settled(page).endswith("of 36 groups")
    train([35])
    report(tmp_path)
    wait_for_total(page, 81)
    assert (page.evaluate(PLACE), page.evaluate(TOPS)) == (place, tops) and page.evaluate("window.isTheSamePage")
    assert page.locator("#live").count() == 0
    train([36])  # The run is resumed.
    refresh(83)
    assert "Live" in page.inner_text("#live") and page.evaluate(PLACE) == place


LONG_CALL = Call("read", {}, "line\n" * 4000)
"""A live page has room for about a dozen groups of two such rollouts, however well they compress."""


def test_the_open_group_stays_when_a_live_pages_sample_drops_it(page, tmp_path):
    traces, live = TraceWriter(tmp_path / "traces"), LiveWriter(tmp_path)
    for step in range(4):
        write_group(traces, [0.0, 1.0], step=step, calls=[LONG_CALL])
    live.refresh()
    show(page, tmp_path / "report.html")
    page.locator("#groups button").nth(2).click()
    expect(page.locator("#group h3")).to_contain_text("step 2")
    page.evaluate("document.querySelector('.rollout').scrollTop = 300")
    place = page.evaluate(PLACE)
    for group in range(40):
        write_group(traces, [0.0, 1.0], step=4, group=str(group), calls=[LONG_CALL])
    live.refresh()
    wait_for_total(page, 88)
    assert page.evaluate(PLACE) == place and place["rollout"] == 300
    page.reload()
    settled(page)
    steps = texts(page, "#groups button")
    assert 5 < len(steps) < 20 and not any("step 2" in text for text in steps)


def test_a_sample_holds_an_example_of_each_listed_error(page, tmp_path):
    traces = TraceWriter(tmp_path / "traces")
    for number in range(60):
        fault = Fault("tool_error", "database down" if number % 15 else f"rare {number}")
        traces(played(fault=fault, phase="train", step=0, group=str(number), calls=[LONG_CALL]))
        traces(played(phase="train", step=1, group=str(number), calls=[LONG_CALL]))
    LiveWriter(tmp_path).refresh()
    show(page, tmp_path / "report.html")
    assert "of 120 transcripts" in page.inner_text("#sample")
    links = page.locator(".errors li", has_text="rare").locator("button").all()
    assert len(links) == 4
    for link in links:
        link.dispatch_event("click")
        assert settled(page).endswith("of 1 groups")


def test_errors_that_all_differ_leave_room_for_the_last_step(page, tmp_path):
    traces = TraceWriter(tmp_path / "traces")
    for number in range(60):
        fault = Fault("tool_error", f"request {number} failed")
        traces(played(fault=fault, phase="train", step=0, group=str(number), calls=[LONG_CALL]))
    for number in range(5):
        traces(played(phase="train", step=1, group=str(number), calls=[LONG_CALL]))
    LiveWriter(tmp_path).refresh()
    show(page, tmp_path / "report.html")
    assert "of 65 transcripts" in page.inner_text("#sample")
    page.fill("#from", "2")
    assert settled(page).endswith("of 5 groups")


def test_runs_that_differ_in_length_alone_say_so_and_their_steps_add_up(page, tmp_path):
    for name, steps in (("long", 3), ("short", 2)):
        summaries.write_summary(tmp_path / name, summaries.as_stored(Identity({"seed": 1})))
        for step in range(steps):
            write_group(TraceWriter(tmp_path / name / "traces"), [0.0, 1.0], step=step, run=name, attempt=name)
    show(page, report(tmp_path))
    assert cells(page, "#overview .setting") == [["steps", "3", "2"]]
    assert "5 training steps" in page.inner_text("#totals")
