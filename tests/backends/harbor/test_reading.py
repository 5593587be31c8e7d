"""What we make of a task's folder, before anything runs."""

import shutil

import pytest

from agentenv_trl import AgentEnv, SetupError
from agentenv_trl.backends.harbor.folders import TaskFolder, find_tasks
from agentenv_trl.backends.harbor.rewards import score_of
from agentenv_trl.core.errors import CrashError
from agentenv_trl.runs.identity import describe_worlds
from tests.backends.harbor.support import write_task

pytestmark = pytest.mark.usefixtures("base_image")


def read(folder, config="", files=None):
    return TaskFolder.read("task", write_task(folder, config, files))


def test_ids_are_paths_and_a_top_folder_names_the_split(tmp_path):
    for name in ("a", "train/b", "Test/c", "misc/eval/d", "eval", ".git/e", "a/tests/inner"):
        write_task(tmp_path / name)
    (tmp_path / "misc/loop").symlink_to(tmp_path)
    with AgentEnv.open(f"harbor:{tmp_path}", exclude="misc/*") as env:
        splits = {task.id: task.split for task in env.tasks.values()}
        assert [tool["function"]["name"] for tool in env.suites[0].toolset(env.tasks["a"]).schemas] == ["bash"]
    assert splits == {"Test/c": "test", "a": "train", "eval": "train", "train/b": "train"}
    assert list(find_tasks(tmp_path / "a")) == ["a"]


def test_the_canary_is_hidden_and_the_rest_is_kept(tmp_path):
    text = "\ufeff<!-- harbor-canary GUID 1 -->\r\n# CANARY\r\n\r\n# Title\r\n# canary again\r\n"
    assert read(tmp_path, files={"instruction.md": text}).instruction == "# Title\n# canary again\n"


def test_older_fields_mean_what_they_do_in_harbor(tmp_path):
    config = read(tmp_path, 'memory = "1.5G"\nstorage = "512m"\nallow_internet = false\ncolour = 1\n').config
    assert (config.environment.memory_mb, config.environment.storage_mb, config.verifier_network) == (1536, 512, False)


@pytest.mark.parametrize(
    ("config", "agent", "verifier"),
    [
        ("", True, True),
        ('allow_internet = false\nnetwork_mode = "public"\n', True, True),
        ('network_mode = "no-network"\n[verifier]\nnetwork_mode = "public"\n', False, True),
        ('[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["PyPI.org."]\n', ["pypi.org"], True),
        ('network_mode = "allowlist"\n', False, False),
        ('network_mode = "no-network"\n[verifier.environment]\n', False, True),
    ],
)
def test_each_phase_has_its_network(tmp_path, config, agent, verifier):
    config = read(tmp_path, config).config
    assert (config.agent_network, config.verifier_network) == (agent, verifier)


@pytest.mark.parametrize(
    ("config", "files", "words"),
    [
        ("", {"environment/docker-compose.yaml": ""}, "Docker Compose"),
        ('[[steps]]\nname = "one"\n', {"instruction.md": None}, "several steps"),
        ('os = "Windows"\n', {}, "Windows"),
        ("gpus = 1\n", {}, "a GPU"),
        ('[[environment.mcp_servers]]\nname = "m"\n', {}, "MCP servers"),
        ('skills_dir = "/skills"\n', {}, "skills"),
        ('[agent]\nuser = "guest"\n', {}, "a user other than root"),
        ("", {"tests/.harborignore": "*.pyc"}, ".harborignore"),
    ],
)
def test_what_we_do_not_run_is_refused_by_name(tmp_path, config, files, words, caplog):
    write_task(tmp_path / "odd", config, files)
    write_task(tmp_path / "plain", "gpus = 0\nmcp_servers = []\n[agent]\nuser = 0\n")
    with pytest.raises(SetupError, match=f"(?s)1 of 2 tasks.*odd: {words}.*skip_unsupported=True"):
        AgentEnv.harbor(tmp_path)
    if "Compose" in words:
        with AgentEnv.harbor(tmp_path, skip_unsupported=True) as env:
            assert list(env.tasks) == ["plain"] and words in caplog.text


@pytest.mark.parametrize(
    ("config", "files", "words"),
    [
        ("memory_mb = ", {}, "task.toml: This is not valid TOML"),
        ('memory = "lots"\n', {}, 'a size such as "2G"'),
        ("[verifier]\ntimeout_sec = -1\n", {}, "field `verifier.timeout_sec`"),
        ('allowed_hosts = ["a.org"]\n', {}, "needs network_mode"),
        ('artifacts = ["../x"]\n# [environment]\n', {}, "may not contain"),
        ('[verifier.env]\nKEY = "${HOME}"\n', {}, r"pass_env=\['HOME'\]"),
        ("", {"task.toml": ""}, "needs environment/Dockerfile"),
        ("", {"task.toml": '[environment]\ndocker_image = "."\n'}, "is a path here"),
        ("", {"task.toml": None}, "has no task.toml"),
        ("", {"instruction.md": None}, "instruction.md: There is no such file"),
        ("", {"instruction.md": "\n"}, "is empty"),
        ("", {"tests/test.sh": None}, "needs tests/test.sh"),
        ("", {"tests/test.sh": "#!/bin/sh\r\ntrue\r\n"}, "Windows line endings"),
    ],
)
def test_a_broken_task_names_its_file_and_the_fix(tmp_path, config, files, words):
    with pytest.raises(SetupError, match=words):
        AgentEnv.harbor(write_task(tmp_path, config, files))


def test_other_mistakes_are_named(tmp_path):
    with pytest.raises(SetupError, match="holds no task"):
        AgentEnv.harbor(tmp_path)
    with pytest.raises(SetupError, match="no folder"):
        AgentEnv.harbor(tmp_path / "gone")
    task = write_task(tmp_path / "task")
    with pytest.raises(SetupError, match="fits no task"):
        AgentEnv.harbor(task, exclude=["tusk"])
    with pytest.raises(TypeError, match="Did you mean 'network'"):
        AgentEnv.harbor(task, netwrok=True)
    (tmp_path / "private").write_text("not the task's")
    (task / "solution/key").symlink_to(tmp_path / "private")
    with pytest.raises(SetupError, match="leaves solution/"):
        AgentEnv.harbor(task)


@pytest.mark.parametrize("name", ["task.toml", "instruction.md", "environment", "environment/Dockerfile", "tests"])
def test_a_link_cannot_bring_in_this_machines_files(tmp_path, name):
    task = write_task(tmp_path / "task", files={"environment/Dockerfile": ""})
    (task / name).symlink_to((task / name).rename(tmp_path / "private"))
    with pytest.raises(SetupError, match=f"{name}: This is a link that leaves its task"):
        AgentEnv.harbor(task)


def test_a_run_knows_its_tasks_by_content_and_not_by_place(tmp_path):
    def identity(folder):
        with AgentEnv.harbor(folder) as env:
            return describe_worlds(env.suites)

    first = identity(write_task(tmp_path / "here/task"))
    moved = shutil.copytree(tmp_path / "here/task", tmp_path / "there/task")
    assert identity(moved) == first
    (moved / "tests/test.sh").write_text("true")
    assert identity(moved) != first


@pytest.mark.parametrize(
    ("files", "choice", "expected"),
    [
        ({"reward.txt": b" 0.5\n"}, None, 0.5),
        ({"reward.json": b'{"reward": 1, "speed": 0.25}'}, None, 1),
        ({"reward.json": b'{"accuracy": 0.75}'}, None, 0.75),
        ({"reward.json": b'{"a": 1, "b": 0.5}'}, "b", 0.5),
        ({"reward.json": b'{"a": 1, "b": 0.5}'}, {"a": 0.5, "b": 0.5}, 0.75),
        ({"reward.json": b'{"reward": 1}', "reward.txt": b"0"}, None, 0),
        ({"reward.json": b'{"other": 1}', "reward.txt": b"0"}, None, 0),
        ({"reward.json": b'{"accuracy": 0}', "reward.txt": b"1"}, None, 0),
        ({"reward.json": b'{"a": 0, "b": 0}', "reward.txt": b"1"}, None, "no_reward"),
        ({"reward.json": b'{"a": 1, "b": 0.5}', "reward.txt": b"0"}, "b", 0.5),
        ({"reward.json": b'{"reward": 1}', "reward.txt": b"0"}, {"reward": 2}, 0),
        ({"reward.json": b'{"a": 1, "b": 0.5}'}, None, "no_reward"),
        ({"test-stdout.txt": b"1"}, None, "no_reward"),
        *(({"reward.txt": text}, None, "invalid_score") for text in (b"", b"nan", b"passed", b"\xff")),
        *(({"reward.json": text}, None, "invalid_score") for text in (b"1", b'{"a": "1"}', b'{"a": 1e999}', b"{")),
    ],
)
def test_rewards(files, choice, expected):
    if isinstance(expected, str):
        with pytest.raises(CrashError) as raised:
            score_of(files, choice, "")
        assert raised.value.cause == expected
    else:
        assert score_of(files, choice, "").reward == expected
