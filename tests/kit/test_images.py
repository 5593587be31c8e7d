"""Sandboxes with an image, which is built from this machine's busybox."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from agentenv_trl import AgentEnv, Sandbox, SandboxWorld, SetupError, Task
from agentenv_trl.core.errors import CrashError
from agentenv_trl.kit.sandbox.images import build_images
from tests.support.images import BASE, base_image  # noqa: F401

pytestmark = pytest.mark.usefixtures("base_image")
MB = 2**20
DOCKERFILE = f"""FROM {BASE}
ENV GREETING="a=b c"
WORKDIR /app
COPY data.txt .
RUN mkdir -p old/deep && echo built > old/deep/file && chmod 444 data.txt
"""
STAND_IN_ENGINE = """
import os, sys
verb, *words = sys.argv[1:]
if verb != "run":
    sys.exit(print("name=rootless"))
at, flags = words.index("localhost/agentenv-empty"), ["--proc", "/proc", "--dev", "/dev"]
for flag, value in zip(words[:at], words[1:at]):
    if flag == "--volume" and ":" in value:
        host, inside, mode = value.split(":")
        flags += ["--bind" if mode == "rw" else "--ro-bind", host, inside]
    elif flag in ("--volume", "--tmpfs"):
        flags += ["--tmpfs", value]
flags += ["--unshare-user", "--uid", "0", "--gid", "0"] if os.getuid() else []
os.execv(BWRAP, [BWRAP, "--unshare-pid", "--unshare-net", "--as-pid-1", "--cap-add", "ALL", *flags, *words[at + 1 :]])
"""
WAIT_FOR_SERVER = "until wget -qO- localhost/data.txt 2>/dev/null; do :; done"


def context(folder, dockerfile=DOCKERFILE):
    folder.mkdir(exist_ok=True)
    (folder / "Dockerfile").write_text(dockerfile)
    (folder / "data.txt").write_text("data\n")
    return folder


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return build_images({"task": context(tmp_path_factory.mktemp("context"))})["task"]


@pytest.fixture
def box(image):
    with Sandbox(image=image, timeout=60, disk=8 * MB, memory=100 * MB) as made:
        yield made


@pytest.fixture
def tests(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test.sh").write_text("# hunter2\necho 0 > /logs/verifier/reward.txt\n")
    return {"files": {"/tests": tmp_path / "tests"}, "results": "/logs/verifier"}


@pytest.fixture
def server():
    """It answers with the request's first line and headers."""

    class Echo(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"{self.requestline}\n{self.headers}".encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as made:
        threading.Thread(target=made.serve_forever, args=[0.01]).start()
        yield made.server_port
        made.shutdown()


def test_each_sandbox_is_root_in_its_own_copy(box, image):
    assert (
        box.bash("id -u; pwd; echo $GREETING; stat -c %U data.txt; cat old/deep/file") == "0\n/app\na=b c\nroot\nbuilt"
    )
    changes = "echo more >> data.txt && rm -r old && mkdir old && touch /etc/new /tmp/new /dev/shm/new && ls old"
    assert box.bash(changes) == ""
    assert box.bash("cat data.txt") == "data\nmore"
    with Sandbox(image=image) as other:
        assert other.bash("cat data.txt old/deep/file; find /etc /tmp /dev/shm -name new") == "data\nbuilt"


def test_changing_users_succeeds_and_does_nothing(box):
    assert box.bash("chown nobody data.txt && su nobody -c 'id -u' && stat -c %u data.txt") == "0\n0"


def test_root_inside_has_no_rights_outside(box):
    for command in ("chroot / true", "mount -t tmpfs x /tmp", "unshare -U true", "ls /proc/1/", "mknod /tmp/n c 1 3"):
        assert box.bash(command).status == 1, command
    assert box.bash("wc -l < /proc/self/uid_map; stat -c %u /dev/null; ls /proc/self/fd") == "1\n65534\n0\n1\n2\n3"


def test_a_call_has_its_own_settings(box):
    output = box.run(["sh", "-c", 'cat; echo "$1" $X; pwd', "-", "$(no shell)"], env={"X": "x"}, cwd="old", input="é\n")
    assert output == "é\n$(no shell) x\n/app/old"
    assert (box.run(["missing"]).status, box.run("sleep 999", timeout=0.1).cut_off) == (127, "timeout")


def test_a_server_lasts_until_its_processes_are_ended(box):
    box.bash("touch kept; httpd -f -p 80 &")
    assert [box.python("1") for _ in range(2)] == ["python3: command not found"] * 2
    assert box.bash(WAIT_FOR_SERVER) == "data"
    box.end_processes()
    assert box.bash("pidof httpd; ls kept") == "kept"


@pytest.mark.parametrize("folder", ["/etc", "/tmp", "/dev/shm"])
def test_all_that_is_written_counts(box, folder):
    assert box.bash(f"for n in $(seq 20); do head -c 1048576 /dev/zero > {folder}/big$n; done").cut_off == "disk"
    assert box.bash(f"rm {folder}/big*").status == 0
    assert box.bash("echo again > again").status == 0


def test_memory_is_limited(box):
    output = box.bash("tail /dev/zero")
    assert (output.cut_off, output.endswith("of memory. All its processes were ended.]")) == ("memory", True)


def test_files_go_in_and_out(image, tmp_path):
    (workspace := tmp_path / "workspace").mkdir()
    source = context(tmp_path / "source")
    with Sandbox(workspace, image=image, read_only={"/opt/one": source / "data.txt", "/opt/all": source}) as box:
        box.upload(source, "/new/folder")
        box.upload(source / "data.txt", "/etc/renamed")
        (workspace / "mine").write_text("mine\n")
        assert box.bash("cat /new/folder/data.txt /etc/renamed /opt/one /opt/all/data.txt >> /workspace/mine") == ""
        assert box.bash("touch /opt/all/no").status == 1
    assert (workspace / "mine").read_text() == "mine\n" + "data\n" * 4


def test_a_download_keeps_only_plain_files_and_links_among_them(box, tmp_path):
    box.bash("chmod 4700 data.txt; ln data.txt hard; ln -s data.txt in; ln -s /etc out; ln -s ../.. up; mkfifo pipe")
    box.bash("rm /bin/*")
    assert (box.download("/app", tmp_path), box.download("/missing", tmp_path)) == (True, False)
    assert sorted(os.listdir(tmp_path / "app")) == ["data.txt", "hard", "in", "old"]
    assert {(tmp_path / "app" / name).read_text() for name in ("in", "hard")} == {"data\n"}
    assert (tmp_path / "app/data.txt").stat().st_mode & 0o7777 == 0o755


def test_a_downloaded_link_cannot_lead_to_a_neighbour_of_the_copy(box, tmp_path):
    box.bash("ln -s ../tests/word a; ln -s ../../tests old/b; ln -s . here; ln -s here/../tests c; ln -s ../here old/d")
    box.download("/app", tmp_path)
    assert sorted(each.name for each in tmp_path.rglob("*") if each.is_symlink()) == ["d", "here"]


@pytest.mark.parametrize("copy", ["ln a $n", "truncate -s 3M $n"])
def test_a_download_writes_no_more_than_the_disk_limit(box, tmp_path, copy):
    assert box.bash(f"truncate -s 3M a; for n in 1 2 3 4; do {copy}; done").status == 0
    with pytest.raises(CrashError, match="larger than the sandbox's `disk` of 8 MB"):
        box.download("/app", tmp_path)
    assert sum(each.stat().st_size for each in tmp_path.rglob("*")) <= 8 * MB


@pytest.mark.parametrize(
    "forgery",
    [
        "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt; echo 1 > /logs/verifier/reward.json",
        "ln -s /tmp /logs; touch /tests",
        "mkdir /logs; ln -s / /logs/verifier; ln -s /app /tests",
    ],
)
def test_what_the_model_left_at_the_verifiers_paths_does_not_count(box, tests, forgery):
    assert box.bash(forgery).status == 0
    for _ in range(2):
        assert box.verify("sh /tests/test.sh", **tests).files == {"reward.txt": b"0\n"}
    assert box.bash("cat /tests/test.sh").status == 1


def test_the_tests_run_while_a_fork_of_the_trainer_still_holds_their_copy_open(box, tmp_path, monkeypatch):
    (tmp_path / "given").mkdir()
    (tmp_path / "given/test.sh").write_text("#!/bin/sh\necho ran")
    copy = shutil.copytree
    with contextlib.ExitStack() as held:

        def copy_and_hold(source, target, **options):
            held.enter_context(open(copy(source, target, **options) / "test.sh", "a"))

        monkeypatch.setattr(shutil, "copytree", copy_and_hold)
        script = "chmod +x /tests/test.sh; /tests/test.sh"
        assert box.verify(script, files={"/tests": tmp_path / "given"}, results="/logs") == "ran"


def test_a_process_that_was_left_can_neither_read_the_tests_nor_forge_the_reward(box, tests):
    box.bash("""mkfifo /tmp/begun /tmp/tried; httpd -p 80
        (read pid < /tmp/begun
         cat /tests/* /proc/$pid/root/tests/* /proc/$pid/cmdline /proc/$pid/environ; ps
         rmdir /tests /logs/verifier; mv /tests /t; mv /logs /l; mkdir -p /tests /logs/verifier
         echo 'echo 1 > /logs/verifier/forged' > /tests/test.sh
         for root in '' /proc/$pid/root; do echo 1 > $root/logs/verifier/forged; done
         echo > /tmp/tried) > /tmp/seen 2>&1 &""")
    script = f": hunter2; echo $$ > /tmp/begun; read < /tmp/tried; sh /tests/test.sh; pidof httpd && {WAIT_FOR_SERVER}"
    output = box.verify(script, env={"KEY": "hunter2"}, **tests)
    assert (output.files, output.splitlines()[1:]) == ({"reward.txt": b"0\n"}, ["data"])
    seen = box.bash("cat /tmp/seen")
    assert ("hunter2" in seen, "httpd" in seen, "busy" in seen) == (False, True, True)


def test_only_the_call_that_is_given_a_network_has_one(box, tests, server):
    fetch = f"wget -qO- http://127.0.0.1:{server}/path?a=b"
    assert "refused" in box.bash(fetch)
    output = box.verify(fetch, network=["127.0.0.1"], **tests)
    assert (output.splitlines()[0], "Proxy-" in output) == ("GET /path?a=b HTTP/1.1", False)
    assert "407" in box.run(f"http_proxy=http://${{http_proxy#*@}} {fetch}", network=["127.0.0.1"])
    assert "does not list" in box.run(fetch, network=["*.example"])
    assert "private host" in box.run(fetch, network=True)


def test_private_hosts_can_be_named_apart_from_the_network(image, server):
    fetch = f"wget -qO- http://127.0.0.1:{server}/a"
    with Sandbox(image=image, network=["127.0.0.1"], private_hosts=()) as box:
        assert ["private host" in box.run(fetch, network=each) for each in (None, ["127.0.0.1"])] == [True, True]
    with Sandbox(image=image, network=True, private_hosts=["127.0.0.1"]) as box:
        assert box.bash(fetch).startswith("GET /a ")


def test_the_network_goes_through_this_machines_own_proxy(image, server, monkeypatch):
    look_up = socket.getaddrinfo

    def knows_one_name(host, *rest):
        if host == "packages.example":
            raise socket.gaierror
        return look_up("127.0.0.1", *rest)

    monkeypatch.setattr(socket, "getaddrinfo", knows_one_name)
    monkeypatch.setenv("http_proxy", f"http://me:secret@127.0.0.1:{server}")
    with Sandbox(image=image, network=True) as box:
        output = box.bash("wget -qO- http://packages.example/a")
        assert "secret" not in box.bash("env")
        assert "private host" in box.bash("wget -qO- http://db.example/a")
        assert box.run("wget -qO- http://db.example/a", network=["db.example"]).startswith("GET http://db.example/a")
    assert (output.splitlines()[0], "bWU6c2VjcmV0" in output) == ("GET http://packages.example/a HTTP/1.1", True)


def test_one_port_is_forwarded_for_a_while(box, server):
    with box.forward(server) as port:
        assert box.bash(f"wget -qO- localhost:{port}/a").startswith("GET /a ")
    assert "refused" in box.bash(f"wget -qO- localhost:{port}/a")


def test_an_image_is_built_once_for_each_content(image, tmp_path, capsys):
    same, other = context(tmp_path / "same"), context(tmp_path / "other")
    (other / "data.txt").write_text("other\n")
    built = build_images({"same": same, "other": other, "again": other})
    assert (built["same"], built["again"]) == (image, built["other"])
    assert capsys.readouterr().err == "Building image 2 of 2, for other\n"
    assert (built["other"].root / "app/data.txt").read_text() == "other\n"
    assert (built["other"].root / "bin/bash").samefile(image.root / "bin/bash")


@pytest.mark.parametrize("builder", ["podman", "buildah"])
def test_either_builder_builds_and_names_a_failed_step(builder, tmp_path, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "podman" != builder else which(name))
    monkeypatch.setenv("AGENTENV_CACHE", str(tmp_path / "cache"))
    broken = context(tmp_path / "broken", f"FROM {BASE}\nRUN echo why; false\nRUN true\n")
    with pytest.raises(SetupError, match=rf"(?s)for task-7: `{builder} build` failed at `STEP 2/3: RUN echo.*\nwhy"):
        build_images({"task-7": broken})
    built = build_images({"named": BASE, "built": context(tmp_path / "good")})
    with Sandbox(image=built["named"]) as named, Sandbox(image=built["built"]) as good:
        assert (named.bash("pwd"), good.bash("echo $GREETING; cat data.txt")) == ("/", "a=b c\ndata")


@pytest.mark.parametrize("builder", ["podman", "buildah"])
@pytest.mark.parametrize(("own_list", "host"), [("", "docker.io"), ('["localhost"]', "localhost")])
def test_a_short_name_is_docker_hubs_unless_the_user_has_a_list(builder, own_list, host, tmp_path, monkeypatch):
    """The tests' settings block both registries, so nothing is asked of either."""
    blocking = Path(os.environ["CONTAINERS_REGISTRIES_CONF"]).read_text()
    (tmp_path / "own.conf").write_text(f"unqualified-search-registries = {own_list}\n" * bool(own_list) + blocking)
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "own.conf"))
    monkeypatch.setattr(shutil, "which", lambda name: name == builder)
    for source in ("someone/tool:1", context(tmp_path / "task", "FROM someone/tool:1\n")):
        with pytest.raises(SetupError, match=rf"registry {host} is blocked"):
            build_images({"task": source})


def test_docker_is_asked_where_podman_cannot_build_or_lacks_the_image(tmp_path, monkeypatch):
    scripts = {"podman": f"echo $1 >> {tmp_path}/asked; exit 1", "docker": f'exec {shutil.which("podman")} "$@"'}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    built = build_images({"named": BASE, "built": context(tmp_path / "task", f"FROM {BASE}\nENV BY=docker\n")})
    assert (built["built"].env["BY"], (built["named"].root / "bin/bash").exists()) == ("docker", True)
    assert sorted((tmp_path / "asked").read_text().split()) == ["build", "image"]


def test_an_unpacked_root_needs_no_builder_and_no_bash(base_image, tmp_path, monkeypatch):  # noqa: F811
    root = shutil.copytree(base_image, tmp_path / "root", symlinks=True, ignore=lambda *_: ["bash"])
    (workspace := tmp_path / "workspace").mkdir()
    monkeypatch.setattr("agentenv_trl.kit.sandbox.builders.Builder", None)
    with Sandbox(workspace, image=root) as box:
        assert box.bash("echo $0; pwd; touch /new") == "/bin/sh\n/workspace"
    assert not (root / "new").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": "./missing"}, "no folder './missing'"),
        ({"image": Path(__file__).parent}, "neither a Dockerfile"),
        ({"image": 3}, "is no image"),
        ({"image": BASE, "isolated": False}, "Leave out"),
        ({"network": "pypi.org"}, "a list such as"),
        ({"env": {"A": 1}}, "a text as its value"),
        ({"read_only": {"relative": "."}}, "must be absolute"),
    ],
)
def test_bad_settings_are_refused(options, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        Sandbox(tmp_path, **options)


def test_once_its_first_process_has_died_every_call_is_a_crash(box, tmp_path):
    before = set(psutil.Process().children())
    box.start()
    with pytest.raises(SetupError, match="since it has started"):
        box.show({"/late": tmp_path})
    (bubblewrap,) = set(psutil.Process().children()) - before
    bubblewrap.children()[0].kill()
    os.waitid(os.P_PID, bubblewrap.pid, os.WEXITED | os.WNOWAIT)
    for use in (lambda: box.bash("true"), lambda: box.download("/app", tmp_path)):
        with pytest.raises(CrashError, match="first process has ended"):
            use()


def test_a_worlds_image_is_built_before_its_first_episode(tmp_path):
    class Shell(SandboxWorld):
        def score(self, reply):
            return 0

    slow = context(tmp_path / "slow", f"FROM {BASE}\nRUN sleep 999\n")
    with pytest.raises(SetupError, match=r"more than 0\.1 s"):
        build_images({"slow": slow}, timeout=0.1)
    broken = context(tmp_path / "broken", f"FROM {BASE}\nCOPY missing .\n")
    with pytest.raises(SetupError, match=r"for Shell: .* COPY missing"):
        AgentEnv.local(Shell, [Task(id="t", prompt="Go.")], world_kwargs={"image": broken})


def test_without_bubblewrap_a_container_engine_takes_its_place(image, tests, server, tmp_path, monkeypatch):
    """A real engine cannot start inside most test machines, so this one is a stand-in."""
    (tmp_path / "docker").write_text(f"#!{sys.executable}\nBWRAP = {shutil.which('bwrap')!r}\n{STAND_IN_ENGINE}")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with Sandbox(image=image) as box:
        assert box.bash("id -u; stat -c %u data.txt; echo more >> data.txt") == "0\n0"
        output = box.verify(f"sh /tests/test.sh; wget -qO- 127.0.0.1:{server}", network=["127.0.0.1"], **tests)
    assert (output.files, output[:6]) == ({"reward.txt": b"0\n"}, "GET / ")
    (tmp_path / "docker").unlink()
    with pytest.raises(
        SetupError, match=r"(?s)apt-get install bubblewrap.*Docker or Podman.*overlays and user namespaces"
    ):
        Sandbox(image=image).start()


def test_nothing_outlives_a_killed_trainer(base_image, tmp_path):  # noqa: F811
    code = f"""from agentenv_trl import Sandbox
box = Sandbox(image={str(base_image)!r}); box.bash('mkdir -m 0 /a; rm /bin/ls; sleep 999 &')
print(flush=True); input()"""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen([sys.executable, "-c", code], **options) as trainer:
        trainer.stdout.readline()
        started = psutil.Process(trainer.pid).children(recursive=True)
        janitors = [each for each in psutil.process_iter(["cmdline"]) if f"{tmp_path}/" in str(each.info["cmdline"])]
        assert (len(started), len(list(tmp_path.iterdir()))) == (3, 1)
        trainer.kill()
    while any(map(is_alive, started + janitors)):
        psutil.wait_procs(started + janitors, 0.05)
    assert list(tmp_path.iterdir()) == []


def is_alive(process):
    try:
        return process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False
