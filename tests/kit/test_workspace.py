import os
import subprocess
import sys
import tempfile
import tracemalloc

import pytest

from agentenv_trl import AgentEnv, SetupError, Task, Workspace, World, WorldError, tool
from agentenv_trl.core.task import TaskFile
from agentenv_trl.kit.workspace import matches
from tests.support.killed import workspace_of_a_killed_process

WRONG = "sha256:" + "0" * 64


def write(path, text="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def contents(workspace):
    return {artifact.path: artifact.text for artifact in workspace.collect(content=True)}


@pytest.fixture
def workspace():
    with Workspace() as made:
        yield made


class Desk(World):
    def __init__(self, baseline=None):
        self.baseline = baseline

    @tool
    def put(self, name: str, text: str) -> str:
        """Write a file."""
        write(self.workspace / name, text)
        return str(self.workspace)

    @tool
    def look(self) -> str:
        """Read every file."""
        return " ".join(f"{path}={text}" for path, text in contents(Workspace(self.workspace)).items())

    def score(self, reply):
        return 1.0


def test_episodes_start_pristine_and_see_only_their_own_files(tmp_path):
    baseline = write(tmp_path / "base/notes.txt", "clean").parent
    sources = {name: write(tmp_path / name, name.upper()) for name in "ab"}
    tasks = [
        Task(id=name, prompt="", files=[{"src": src, "dest": "in/", "checksum": Workspace.checksum(src)}])
        for name, src in sources.items()
    ]
    with AgentEnv.local(Desk, tasks, world_kwargs={"baseline": baseline}) as env:
        first, second = env.episode("a"), env.episode("b")
        folder = first.call("put", name="notes.txt", text="dirty")
        first.call("put", name="in/a", text="dirty")
        assert second.call("look") == "in/b=B notes.txt=clean"
        first.result()
        assert not os.path.exists(folder)
        assert env.episode("a").call("look") == "in/a=A notes.txt=clean"
    assert sources["a"].read_text() == "A"


@pytest.mark.parametrize(("exists", "cause"), [(True, "checksum_mismatch"), (False, "missing_file")])
def test_a_bad_file_is_a_fault_that_names_it(tmp_path, exists, cause):
    src = write(tmp_path / "orders.csv") if exists else tmp_path / "orders.csv"
    task = Task(id="t", prompt="", files=[{"src": src, "checksum": WRONG}])
    with AgentEnv.local(Desk, [task], reset_retries=0) as env:
        outcome = env.episode("t").result()
    assert (outcome.reward, outcome.fault.cause) == (None, cause)
    assert "orders.csv" in outcome.fault.message


def test_a_mismatch_leaves_nothing_behind(tmp_path, workspace):
    with pytest.raises(WorldError):
        workspace.stage([{"src": write(tmp_path / "a"), "checksum": WRONG}])
    assert list(workspace.path.iterdir()) == []


def test_a_checksum_may_be_in_capitals(tmp_path, workspace):
    src = write(tmp_path / "a")
    workspace.stage([{"src": src, "checksum": "sha256:" + Workspace.checksum(src)[7:].upper()}])
    assert contents(workspace) == {"a": "x"}


@pytest.mark.parametrize("dest", ["../out", "a/../../out", "{tmp}/out", "..\\out", "C:\\out", "a\0b"])
def test_no_dest_leads_out(tmp_path, dest):
    file = TaskFile.model_construct(src=str(write(tmp_path / "a")), dest=dest.format(tmp=tmp_path), checksum=None)
    with pytest.raises(SetupError, match="leads out"):
        Workspace(tmp_path / "work").stage([file])
    assert not (tmp_path / "out").exists()


def test_staging_never_writes_through_a_link(tmp_path, workspace):
    outside, src = write(tmp_path / "outside/kept", "kept"), write(tmp_path / "a", "new")
    (workspace.path / "door").symlink_to(outside.parent)
    (workspace.path / "file").symlink_to(outside)
    with pytest.raises(SetupError, match="through a link"):
        workspace.stage([{"src": src, "dest": "door/deep/kept"}])
    workspace.stage([{"src": src, "dest": "file"}])
    assert list(outside.parent.iterdir()) == [outside]
    assert (outside.read_text(), contents(workspace)) == ("kept", {"file": "new"})


def test_links_in_a_baseline_lead_to_the_copy_or_are_refused(tmp_path, workspace):
    original = write(tmp_path / "base/data/real", "clean")
    (tmp_path / "base/absolute").symlink_to(original)
    (tmp_path / "base/roundabout").symlink_to("../base/data/real")
    workspace.restore(tmp_path / "base")
    (workspace.path / "absolute").write_text("dirty")
    assert (original.read_text(), (workspace.path / "roundabout").read_text()) == ("clean", "dirty")
    (tmp_path / "base/out").symlink_to(write(tmp_path / "secret"))
    with pytest.raises(SetupError, match="leads out"):
        workspace.restore(tmp_path / "base")


def test_a_folder_is_staged_whole_and_modes_survive(tmp_path, workspace):
    write(tmp_path / "repo/bin/run").chmod(0o555)
    (tmp_path / "repo/empty").mkdir()
    workspace.stage([{"src": tmp_path / "repo"}])
    assert (workspace.path / "repo/bin/run").stat().st_mode & 0o777 == 0o755
    assert (workspace.path / "repo/empty").is_dir()


def test_what_cannot_be_staged_is_refused_in_words(tmp_path, workspace):
    src = write(tmp_path / "folder/a")
    os.mkfifo(tmp_path / "pipe")
    workspace.stage([{"src": src, "dest": "d/a"}])
    for file, words in [
        ({"src": tmp_path / "pipe"}, "neither a plain file"),
        ({"src": src.parent, "checksum": WRONG}, "no checksum"),
        ({"src": src, "dest": "d"}, "is a folder"),
        ({"src": src, "dest": "d/a/b"}, "where a file is"),
        ({"src": workspace.path.parent}, "one inside the other"),
    ]:
        with pytest.raises(SetupError, match=words):
            workspace.stage([file])


def test_restoring_clears_whatever_was_left_and_nothing_else(tmp_path):
    kept = write(tmp_path / "outside/kept")
    workspace = Workspace(tmp_path / "work")
    write(workspace.path / "locked/file").parent.chmod(0o500)
    (workspace.path / "door").symlink_to(kept.parent)
    workspace.restore(write(tmp_path / "base/a").parent)
    assert [path.name for path in workspace.path.iterdir()] == ["a"]
    assert kept.exists()


def test_restoring_refuses_to_delete_what_matters(tmp_path, monkeypatch):
    kept = write(tmp_path / "work/base/kept")
    with pytest.raises(SetupError, match="one inside the other"):
        Workspace(tmp_path / "work").restore(kept.parent)
    with pytest.raises(SetupError, match="not a folder"):
        Workspace(tmp_path / "work").restore(tmp_path / "typo")
    monkeypatch.chdir(kept.parent)
    with pytest.raises(SetupError, match="Refusing"):
        Workspace(tmp_path / "work").restore()
    with Workspace(kept.parent):
        pass
    assert kept.exists()


def test_collecting_gives_sizes_and_content_only_on_request(workspace):
    for name in ("out/a.csv", "out/b.csv", "out/c.txt"):
        write(workspace.path / name, "0123456789")
    listed = workspace.collect("out/*.csv")
    assert [(it.path, it.size, it.content) for it in listed] == [("out/a.csv", 10, None), ("out/b.csv", 10, None)]
    with pytest.raises(SetupError, match="content=True"):
        assert listed[0].text
    cut = workspace.collect(content=True, max_bytes=4, max_total_bytes=6)
    assert [(it.content, it.size, it.truncated) for it in cut] == [
        (b"0123", 10, True),
        (b"01", 10, True),
        (b"", 10, True),
    ]
    assert not workspace.collect(content=True, max_bytes=10)[0].truncated


def test_collecting_skips_pipes_and_links_that_lead_out(tmp_path, workspace):
    (workspace.path / "file").symlink_to(write(tmp_path / "secret"))
    (workspace.path / "folder").symlink_to(tmp_path)
    (workspace.path / "loop").symlink_to("loop")
    os.mkfifo(workspace.path / "pipe")
    assert workspace.collect(content=True) == workspace.collect("folder/*") == []
    with pytest.raises(SetupError, match="inside the workspace"):
        workspace.collect("../*")


def chain_of_links(folder, last="link-1100"):
    for number in range(1100):
        (folder / (f"link-{number + 1}" if number < 1099 else last)).symlink_to(f"link-{number}")


def deep_folder(folder):
    """The path of its last level is several times as long as the system takes."""
    descriptor = os.open(folder, os.O_RDONLY)
    for _ in range(1500):
        os.mkdir("deeper", dir_fd=descriptor)
        parent, descriptor = descriptor, os.open("deeper", os.O_RDONLY, dir_fd=descriptor)
        os.close(parent)
    os.close(os.open("last", os.O_CREAT, dir_fd=descriptor))
    os.close(descriptor)


def file_in_its_place(folder):
    folder.rmdir()
    folder.touch()


def links_in_its_place(folder):
    folder.rmdir()
    chain_of_links(folder.parent, last=folder.name)


@pytest.mark.parametrize("mess", [chain_of_links, deep_folder, file_in_its_place, links_in_its_place])
def test_whatever_a_model_leaves_is_scored_and_cleaned_up(mess, tmp_path, monkeypatch):
    class Messy(World):
        @tool
        def run(self) -> str:
            """Stands for the model's own code."""
            mess(self.workspace)
            return str(self.workspace)

        def score(self, reply):
            return len(Workspace(self.workspace).collect("**/*.csv", content=True))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with AgentEnv.local(Messy, [Task(id="t", prompt="")]) as env:
        episode = env.episode("t")
        folder = episode.call("run")
        assert (episode.result().reward, env.counts["failed_teardowns"]) == (0, 0)
    assert not os.path.lexists(folder)


def test_a_killed_process_leaves_no_workspace_and_what_it_linked_to_stays(tmp_path):
    assert not workspace_of_a_killed_process(tmp_path).exists()
    assert (tmp_path / "workspace.txt").exists()


def test_collecting_follows_links_that_stay_inside_and_reaches_deep_files(workspace):
    deep = workspace.path
    for _ in range(1500):
        (deep := deep / "d").mkdir()
    (workspace.path / "link").symlink_to(write(deep / "real", "found"))
    assert contents(workspace) == {"d/" * 1500 + "real": "found", "link": "found"}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("*.csv", ["a.csv"]), ("**/*.csv", ["a.csv", "x/b.csv", "x/y/c.csv"]), ("x/*", ["x/b.csv"]), ("q/**", [])],
)
def test_patterns_follow_glob_rules(pattern, expected):
    assert [path for path in ("a.csv", "x/b.csv", "x/y/c.csv") if matches(path, pattern)] == expected


def test_a_file_is_never_whole_in_memory(tmp_path, workspace):
    with (src := tmp_path / "big").open("wb") as file:
        file.truncate(32 << 20)
    files = [{"src": src, "checksum": Workspace.checksum(src)}]
    tracemalloc.start()
    try:
        workspace.stage(files)
        [artifact] = workspace.collect(content=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert artifact.size == 32 << 20
    assert peak < 4 << 20


def test_sql_and_a2e_load_no_numpy():
    code = "import sys, agentenv_trl.worlds.sql, agentenv_trl.backends.a2e; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
