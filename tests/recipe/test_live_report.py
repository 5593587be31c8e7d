"""The writer's side of the live report. What a reader sees of it is in `tests/inspect/test_report.py`."""

import os
import re
import subprocess
import sys
import time

import psutil
import pytest

from agentenv_trl import AgentEnv, Fault, read_traces
from agentenv_trl.cli import main
from agentenv_trl.inspect.reports import live
from agentenv_trl.recipe import live_report
from agentenv_trl.recipe.live_report import LiveReport
from agentenv_trl.runs import trace_reader
from agentenv_trl.runs.trace_writer import TraceWriter
from tests.support.recipes import ROOT, SMALL
from tests.support.runs import played
from tests.support.worlds import Counter

IS_LIVE = " data-live>"


@pytest.fixture
def env(tmp_path):
    with AgentEnv.local(Counter, [{"id": "t", "prompt": "Count."}], trace_dir=tmp_path / "traces") as env:
        yield env


def write_step(folder, step):
    TraceWriter(folder / "traces")(played(phase="train", step=step, group=str(step), run="run", attempt="first"))


def page_in(folder):
    return (folder / "report.html").read_text("utf-8")


def wait_for(folder, text):
    deadline = time.monotonic() + 240
    while not ((folder / "report.html").exists() and text in page_in(folder)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def writers(folder):
    children = (each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE)
    return [each for each in children if each.cmdline()[-2:] == [live.__name__, str(folder)]]


def test_the_page_is_there_at_once_fills_itself_in_and_ends_as_one_file(env, tmp_path, monkeypatch):
    monkeypatch.setattr(live_report, "_WRITER_DELAY", 0)
    report = LiveReport(env, tmp_path)
    assert (report.start(), report.start()) == (tmp_path / "report.html", None)
    assert IS_LIVE in page_in(tmp_path)
    write_step(tmp_path, 0)
    wait_for(tmp_path, "1 training step")
    assert IS_LIVE in page_in(tmp_path) and len(writers(tmp_path)) == 1
    write_step(tmp_path, 1)
    report.close()
    assert IS_LIVE not in page_in(tmp_path) and "2 training steps" in page_in(tmp_path)
    assert (writers(tmp_path), sorted(os.listdir(tmp_path))) == ([], ["report.html", "traces"])


def test_train_has_a_live_page_at_its_first_step(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(TraceWriter, "write_step", lambda *_: seen.append(IS_LIVE in page_in(tmp_path)))
    settings = SMALL | {"output_dir": tmp_path, "max_steps": 1}
    with pytest.raises(SystemExit, match="0"):
        main(["train", str(ROOT / "examples/counter"), *(f"--{name}={value}" for name, value in settings.items())])
    assert (seen, writers(tmp_path)) == ([True], [])
    assert IS_LIVE not in page_in(tmp_path) and "1 training step" in page_in(tmp_path)


def test_the_writer_of_a_killed_run_exits_and_leaves_the_next_runs_page_alone(tmp_path):
    write_step(tmp_path, 0)
    with subprocess.Popen([sys.executable, "-m", live.__name__, tmp_path], stdin=subprocess.PIPE) as writer:
        wait_for(tmp_path, "1 training step")
        (tmp_path / "report.html").write_text("the next run's")
        writer.communicate(timeout=240)
    assert (writer.returncode, page_in(tmp_path)) == (0, "the next run's")


def test_a_resumed_run_starts_with_its_episodes_so_far(env, tmp_path):
    write_step(tmp_path, 0)
    report = LiveReport(env, tmp_path)
    report.start()
    page = page_in(tmp_path)
    report.close()
    assert IS_LIVE in page and "1 training step" in page


@pytest.mark.parametrize(("reading", "writing"), [(0.0, 0.3), (0.3, 0.3), (0.6, 0.3), (0.001, 0.001)])
def test_a_rest_pays_for_reading_as_well_as_writing(reading, writing):
    assert (reading + writing) / live.rest_after(reading, writing) < live.TARGET


def test_rests_do_not_grow_for_ever_where_reading_alone_takes_the_share():
    assert live.rest_after(10, 0.3) == live.rest_after(100, 0.3) < 90


def test_a_live_page_reads_only_the_transcripts_of_new_steps(tmp_path, monkeypatch):
    traces, writer, read = TraceWriter(tmp_path / "traces"), live.LiveWriter(tmp_path), set()
    for step in range(20):
        traces(played(fault=Fault("tool_error", f"error {step}"), phase="train", step=step, group=str(step)))
    writer.refresh()
    traces(played(phase="train", step=20, group="20"))
    transcript = trace_reader.Trace.transcript
    monkeypatch.setattr(trace_reader.Trace, "transcript", lambda trace: read.add(trace.step) or transcript(trace))
    writer.refresh()
    assert read == {20}


def test_a_page_that_reuses_work_equals_one_that_does_not(tmp_path):
    traces, writer = TraceWriter(tmp_path / "traces"), live.LiveWriter(tmp_path)
    # The second batch adds to a group, and the third plays two steps again.
    for attempt, steps, reward in (("a", range(4), 0.0), ("a", range(3, 6), 1.0), ("b", range(4, 7), 0.5)):
        for step in steps:
            traces(played(reward, phase="train", step=step, group=str(step), run="run", attempt=attempt))
        pages = []
        for each in (writer, live.LiveWriter(tmp_path)):
            each.refresh()
            pages.append(re.sub(r'data-written="\d+"', "", page_in(tmp_path)))
        assert pages[0] == pages[1]


def test_a_report_that_cannot_be_written_stops_nothing(env, tmp_path, caplog):
    (tmp_path / "report.html").mkdir()
    write_step(tmp_path, 0)
    report, writer = LiveReport(env, tmp_path), live.LiveWriter(tmp_path)
    assert (report.start(), report.finish()) == (None, None)
    assert "Could not write the report" in caplog.text
    writer.refresh()
    writer.refresh()
    assert caplog.text.count("Could not update the report") == 1
    (tmp_path / "report.html").rmdir()
    writer.refresh()
    assert "1 training step" in page_in(tmp_path) and sorted(os.listdir(tmp_path)) == ["report.html", "traces"]


def test_other_ranks_and_a_run_without_episodes_leave_no_page(env, tmp_path):
    other = LiveReport(env, tmp_path, writes=False)
    assert (other.start(), other.finish()) == (None, None)
    report = LiveReport(env, tmp_path)
    report.start()
    report.close()
    assert not (tmp_path / "report.html").exists()


def test_a_page_is_replaced_whole_and_only_for_news(tmp_path):
    writer = live.LiveWriter(tmp_path)
    write_step(tmp_path, 0)
    writer.refresh()
    first = page_in(tmp_path)
    writer.refresh()
    assert page_in(tmp_path) == first
    with (tmp_path / "report.html").open(encoding="utf-8") as being_read:
        write_step(tmp_path, 1)
        writer.refresh()
        assert being_read.read() == first != page_in(tmp_path)


def test_a_follower_does_not_parse_old_episodes_again(tmp_path, monkeypatch):
    follower, parse, parsed = trace_reader.TraceFollower(tmp_path), trace_reader._parse, []
    assert follower.read() == []
    for step in range(20):
        write_step(tmp_path, step)
    with next(tmp_path.rglob("*.jsonl")).open("a") as file:
        file.write('{"torn')
    assert len(follower.read()) == 20
    write_step(tmp_path, 20)
    expected = read_traces(tmp_path)
    monkeypatch.setattr(trace_reader, "_parse", lambda *line: parsed.append(line) or parse(*line))
    assert follower.read() == expected and len(parsed) <= 2
