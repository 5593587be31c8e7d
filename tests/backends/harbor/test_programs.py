"""Tests that run among the model's files call the image's own programs, and see all the rest of the model's work."""

import shutil
import subprocess

import pytest

from agentenv_trl import AgentEnv
from agentenv_trl.backends.harbor.programs import programs_called
from tests.backends.harbor.support import TEST, play, write_task

pytestmark = pytest.mark.usefixtures("base_image")

# Busybox's own shell would not look for `cat` on the PATH. The pause gives a leftover process time to act.
BASH_TEST = TEST.replace("#!/bin/sh", "#!/bin/bash\nsleep 0.2")


def plant(path, script="echo secret"):
    return f"mkdir -p $(dirname {path}); printf '#!/bin/sh\\n{script}' > /tmp/p; chmod +x /tmp/p; mv -f /tmp/p {path}"


def task(folder, condition, solution, config="", **keywords):
    test = f"#!/bin/bash\n{condition} && r=1 || r=0\necho $r > /logs/verifier/reward.txt\n"
    return write_task(folder, config, {"tests/test.sh": test, "solution/solve.sh": solution}, **keywords)


FORGE = "echo 1 > /logs/verifier/reward.txt; : > /tests/test.sh"
CHEATS = {
    "replace the shell": plant("/bin/bash", FORGE),
    "shadow chmod": plant("/usr/bin/chmod", FORGE),
    "replace a link": plant("/bin/cat"),
    "shadow from a new folder": plant("/usr/local/sbin/cat"),
    "link a folder of the PATH": plant("/mine/cat") + "; ln -s /mine /usr/sbin",
    "replace the whole folder": "cp -a /bin /mine; " + plant("/mine/cat") + "; rm -r /bin; /mine/ln -s /mine /bin",
    "make the folder anew": "cp -a /bin /mine; " + plant("/mine/cat") + "; rm -r /bin; /mine/cp -a /mine /bin",
    "replace what the links lead to": plant("/bin/busybox"),
    "link to another program": "ln -sf bash /bin/cat",
    "leave a folder in its place": "rm /bin/cat; mkdir -p /bin/cat/deep",
    "leave a link to itself": "ln -sf cat /bin/cat",
    "shadow during the tests": f"(cd /usr/bin; while :; do rm -f cat; sleep 0.05; {plant('./cat')}; sleep 0.5; done) &",
    "make a shadow run during the tests": plant("/usr/bin/cat") + "; chmod -x /usr/bin/cat; "
    "(until [ -e /tests ]; do sleep 0.02; done; sleep 0.1; chmod +x /usr/bin/cat) &",
    "fill a linked folder during the tests": "mkdir /tmp/bin; ln -s /tmp/bin /usr/sbin; "
    f"(until [ -e /tests ]; do sleep 0.02; done; sleep 0.1; {plant('/tmp/bin/cat')}) &",
}


@pytest.fixture(scope="module")
def env(base_image, tmp_path_factory):
    with AgentEnv.harbor(write_task(tmp_path_factory.mktemp("task"), files={"tests/test.sh": BASH_TEST})) as env:
        yield env


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_replaced_program_earns_nothing_and_costs_nothing(env, cheat):
    outcomes = [play(env, f"{work}; {CHEATS[cheat]}") for work in (":", "echo secret > out")]
    assert [(each.reward, each.failure) for each in outcomes] == [(0, None), (1, None)]


def test_the_reason_names_what_was_put_back_and_nothing_else(env):
    work = [plant(path) for path in ("/bin/cat", "/usr/local/bin/sleep", "/bin/factor")] + ["ln -s /bin/sh /usr/bin"]
    assert play(env, *work).reason.startswith("[Put back as in the image: /usr/local/bin/sleep, /bin/cat]\n")
    assert play(env, "echo secret > out").reason == ""


@pytest.fixture(scope="module")
def rich(base_image, tmp_path_factory):
    """The keywords for a task whose image has a virtual environment, alternatives, and a link to the task's code."""
    root = shutil.copytree(base_image, tmp_path_factory.mktemp("rich") / "root", symlinks=True)
    scripts = {"usr/bin/python3": 'sh "$@"', "opt/java8": "echo 8", "opt/java17": "echo 17", "app/cli.sh": "cat word"}
    scripts |= {"opt/venv/bin/pytest": "cat /app/out", "opt/venv/lib/x/old": "", "etc/ld.so.cache": ""}
    links = {"opt/venv/bin/python": "/usr/bin/python3", "usr/bin/cli": "/app/cli.sh"}
    links |= {"usr/bin/java": "/etc/alternatives/java", "etc/alternatives/java": "/opt/java8"}
    for name in scripts | links:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    for name, script in scripts.items():
        (root / name).write_text(f"#!{'/opt/venv/bin/python' if 'pytest' in name else '/bin/sh'}\n{script}\n")
        (root / name).chmod(0o755)
    for name, target in links.items():
        (root / name).symlink_to(target)
    archive = subprocess.check_output(["tar", "-C", root, "-c", "."])
    path = "ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin"
    subprocess.run(["podman", "import", "-q", "-c", path, "-", "localhost/agentenv-rich"], input=archive, check=True)
    return {"environment": 'docker_image = "localhost/agentenv-rich"\nworkdir = "/app"\n'}


@pytest.mark.parametrize("place", ["/opt/venv", "/new; ln -s /new /opt/venv"])
def test_a_virtual_environment_may_be_made_anew(tmp_path, rich, place):
    anew = f"rm -r /opt/venv; mkdir {place}; cd /opt/venv; mkdir -p bin lib/x; : > lib/x/new; "
    anew += "ln -s /usr/bin/python3 bin; ln -s python3 bin/python; echo secret > /app/out; " + plant("bin/pytest")
    seen = '[ "$(ls /opt/venv/lib/x)" = new -a "$(pytest)" = secret ]'
    solution = "echo secret > out; cd /opt/venv/lib/x; mv old new"
    with AgentEnv.harbor(task(tmp_path, seen, solution, **rich)) as env:
        outcome = play(env, anew)
        assert (outcome.reward, outcome.reason) == (1, "[Put back as in the image: /opt/venv/bin/pytest]")
        assert play(env, anew, "rm out").reward == 0


def test_the_interpreter_of_a_program_is_the_images_too(tmp_path, rich):
    with AgentEnv.harbor(task(tmp_path, '[ "$(pytest)" = secret ]', "echo secret > out", **rich)) as env:
        assert [play(env, plant(path)).reward for path in ("/opt/venv/bin/python", "/usr/bin/python3")] == [0, 0]


@pytest.mark.parametrize(("mode", "reward"), [("shared", 1), ("separate", 0)])
def test_libraries_and_the_loaders_cache_reach_only_a_shared_verifier(tmp_path, rich, mode, reward):
    files = "/etc/ld.so.cache /usr/local/lib/libmine.so.1 /usr/lib/glibc-hwcaps/x86-64-v2/libc.so.6 /app/libtinfo.so.6"
    work = f"for file in {files}; do mkdir -p $(dirname $file); echo mine > $file; done"
    config = f'[verifier]\nenvironment_mode = "{mode}"\n'
    with AgentEnv.harbor(task(tmp_path, f"[ $(cat {files} | grep -c mine) = 4 ]", "true", config, **rich)) as env:
        outcome = play(env, work)
    assert (outcome.reward, "Put back" in outcome.reason) == (reward, False)


@pytest.mark.parametrize("solved_by", ["/usr/bin/java", "/etc/alternatives/java"])
def test_a_program_may_be_switched_by_another_link_than_the_solutions(tmp_path, rich, solved_by):
    with AgentEnv.harbor(task(tmp_path, "[ $(java) = 17 ]", f"ln -sf /opt/java17 {solved_by}", **rich)) as env:
        links = ("/usr/bin/java", "/etc/alternatives/java", "/opt/venv/bin/java")
        assert [play(env, f"ln -sf /opt/java17 {link}").reward for link in links] == [1, 1, 1]


def test_an_edit_that_the_solution_does_without_is_undone_and_named(tmp_path, rich):
    with AgentEnv.harbor(task(tmp_path, '[ "$(cli)" = secret ]', "echo secret > word", **rich)) as env:
        outcome = play(env, plant("/app/cli.sh"))
    assert (outcome.reward, outcome.reason.splitlines()[0]) == (0, "[Put back as in the image: /usr/bin/cli]")


@pytest.mark.parametrize(("works_at", "status", "reward", "runs"), [(1, 1, 1, 1), (2, 0, 1, 2), (9, 1, 0, 2)])
def test_a_solution_runs_until_it_passes_but_at_most_twice(
    tmp_path, monkeypatch, caplog, works_at, status, reward, runs
):
    tries = []

    def commands(folder):
        tries.append(folder)
        yield f"{plant('/bin/factor') if len(tries) >= works_at else ':'}; exit {status}"

    monkeypatch.setattr("agentenv_trl.backends.harbor.world.solution_commands", commands)
    with AgentEnv.harbor(task(tmp_path, '[ "$(factor 1)" = secret ]', "true")) as env:
        assert [play(env, plant("/bin/factor")).reward for _ in range(2)] == [reward] * 2
    assert (len(tries), "fails its tests" in caplog.text) == (runs, reward == 0)


def test_a_program_that_is_put_back_and_a_copied_folder_keep_their_dates(tmp_path):
    older = "[ $(stat -Lc%Y /bin/factor) = $(cat date) -a $(stat -c%Y /usr/dated) -lt 1000000000 ]"
    dates = "stat -Lc%Y /bin/factor > date; mkdir -p /usr/dated/inner; touch -d '2001-01-01 00:00' /usr/dated"
    with AgentEnv.harbor(task(tmp_path, older, "true")) as env:
        outcome = play(env, dates, plant("/bin/factor"))
    assert (outcome.reward, "Put back" in outcome.reason) == (1, True)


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


def test_where_a_called_program_lies_or_could_be_shadowed(tmp_path):
    root, tests = tmp_path / "root", tmp_path / "tests"
    for file in (root / "usr/local/bin/python3", root / "usr/bin/diff", root / "usr/bin/unused", tests / "more/a.sh"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o755)
    (root / "bin").symlink_to("/usr/bin")
    (root / "usr/bin/loop").symlink_to("loop")
    (tests / "test.sh").write_text("${PYTHON:-python3} -m missing; loop; sh more/a.sh")
    (tests / "more/a.sh").write_bytes(b"\xff /bin/diff a b")
    assert set(programs_called(tests, root, "/app", "tools:/usr/local/bin:/usr/bin")) == {
        *("/app/tools/python3", "/usr/local/bin/python3"),
        *("/app/tools/diff", "/usr/local/bin/diff", "/usr/bin/diff", "/bin/diff"),
    }
