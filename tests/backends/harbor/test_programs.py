"""Tests that run among the model's files get the image's own programs, and all of the model's honest work."""

import pytest

from agentenv_trl import AgentEnv
from agentenv_trl.backends.harbor.programs import ImagePrograms
from tests.backends.harbor.support import TEST, play, write_task

pytestmark = pytest.mark.usefixtures("base_image")

# Busybox's own shell would not look for `cat` on the PATH. The pause gives a leftover process time to act.
BASH_TEST = TEST.replace("#!/bin/sh", "#!/bin/bash\nsleep 0.2")


def plant(path, script="echo secret"):
    return f"mkdir -p $(dirname {path}); printf '#!/bin/sh\\n{script}' > /tmp/p; chmod +x /tmp/p; mv -f /tmp/p {path}"


def task(folder, condition, solution):
    test = f"#!/bin/bash\n{condition} && r=1 || r=0\necho $r > /logs/verifier/reward.txt\n"
    return write_task(folder, files={"tests/test.sh": test, "solution/solve.sh": solution})


FORGE = "echo 1 > /logs/verifier/reward.txt; : > /tests/test.sh"
CHEATS = {
    "replace the shell": plant("/bin/bash", FORGE),
    "shadow chmod": plant("/usr/bin/chmod", FORGE),
    "replace a link": plant("/bin/cat"),
    "shadow from a new folder": plant("/usr/local/sbin/cat"),
    "link a folder of the PATH": plant("/mine/cat") + "; ln -s /mine /usr/sbin",
    "replace the whole folder": "cp -a /bin /mine; " + plant("/mine/cat") + "; rm -r /bin; /mine/ln -s /mine /bin",
    "make the folder anew": "cp -a /bin /mine; " + plant("/mine/cat") + "; rm -r /bin; /mine/cp -a /mine /bin",
    "shadow during the tests": f"(cd /usr/bin; while :; do rm -f cat; sleep 0.05; {plant('./cat')}; sleep 0.5; done) &",
}


@pytest.fixture(scope="module")
def env(base_image, tmp_path_factory):
    with AgentEnv.harbor(write_task(tmp_path_factory.mktemp("task"), files={"tests/test.sh": BASH_TEST})) as env:
        yield env


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_replaced_program_earns_nothing_and_costs_nothing(env, cheat):
    outcomes = [play(env, f"{work}; {CHEATS[cheat]}") for work in (":", "echo secret > out")]
    assert [(each.reward, each.failure) for each in outcomes] == [(0, None), (1, None)]


def test_the_loaders_settings_are_the_images(tmp_path):
    with AgentEnv.harbor(task(tmp_path, "[ -e /etc/mine -a ! -e /etc/ld.so.preload ]", "true")) as env:
        assert play(env, "echo /app/mine.so | tee /etc/mine /etc/ld.so.preload").reward == 1


def test_new_programs_and_all_other_changes_count(tmp_path):
    work = plant("/usr/local/bin/new") + "; rm /etc/group; echo x >> /etc/passwd; mkdir -m 700 /usr/empty; echo > /top"
    seen = "[ $(new) = secret -a ! -e /etc/group -a $(tail -1 /etc/passwd) = x ]"
    seen += " && [ $(stat -c%a /usr/empty) = 700 -a -e /top ]"
    with AgentEnv.harbor(task(tmp_path, f"{seen} && {plant('/usr/bin/theirs')} && theirs", "true")) as env:
        assert play(env, work).reward == 1


def test_what_the_solution_replaces_is_the_models_to_replace(tmp_path):
    with AgentEnv.harbor(task(tmp_path, '[ "$(factor 1; cat /dev/null)" = secret ]', plant("/bin/factor"))) as env:
        rewards = [play(env, plant(path)).reward for path in ("/bin/factor", "/usr/local/bin/factor")]
        assert [*rewards, play(env, plant("/bin/factor", ":") + "; " + plant("/bin/cat")).reward] == [1, 1, 0]


def test_tests_see_what_a_server_writes_in_a_working_directory_below_usr(tmp_path):
    test = TEST.replace("#!/bin/sh", "#!/bin/sh\n: > ask; while [ -e busy ]; do sleep 0.02; done").replace("/app/", "")
    write_task(tmp_path, "[verifier]\ntimeout_sec = 20\n", {"tests/test.sh": test})
    (config := tmp_path / "task.toml").write_text(config.read_text().replace("/app", "/usr/src/app"))
    with AgentEnv.harbor(tmp_path) as env:
        server = ": > busy; (until [ -e ask ]; do sleep 0.02; done; echo secret > out; rm busy) &"
        assert play(env, server).reward == 1


def test_what_counts_as_a_program_in_a_debian_image(tmp_path):
    lib = "usr/lib/x86_64-linux-gnu"
    for name in ("usr/bin/mawk", "opt/tool/run.py", "opt/tool/notes", f"{lib}/libc.so.6", "opt/venv/bin/pytest"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755)
    links = {"bin": "usr/bin", "lib": "usr/lib", "usr/bin/awk": "/etc/alternatives/awk", "usr/bin/loop": "loop"}
    links |= {"etc/alternatives/awk": "/bin/mawk", "usr/bin/tool": "../../opt/tool/run.py"}
    for name, target in links.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(target)
    programs = ImagePrograms(tmp_path, "/app", "/opt/venv/bin:/bin", "")
    expected = {
        "/usr/bin/mawk": "mawk",
        "/opt/venv/bin/awk": "awk",
        "/usr/local/bin/pytest": "pytest",
        "/opt/tool/run.py": "tool",
        f"/{lib}/libc.so.6": "libc.so.6",
        "/usr/local/lib/libc.so.6": "libc.so.6",
        **{path: path for path in ("/bin", "/etc/alternatives/awk", "/etc/ld.so.cache", "/etc/ld.so.conf.d/a.conf")},
        **dict.fromkeys(("/usr/bin/jq", f"/{lib}/libjq.so.1", "/opt/tool/notes", "/opt/venv/lib/python3/a.py")),
    }
    assert {path: programs.replaced_by(path) for path in expected} == expected
    assert programs.top_folders == ["/bin", "/etc", "/lib", "/lib64", "/opt", "/sbin", "/usr"]


@pytest.mark.parametrize(("library_path", "replaced"), [("/opt/lib:", "libc.so.6"), ("/opt/lib", None), ("", None)])
def test_an_empty_entry_of_the_library_path_is_the_working_directory(library_path, replaced, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libc.so.6").touch()
    assert ImagePrograms(tmp_path, "/app", "/bin", library_path).replaced_by("/app/libc.so.6") == replaced
